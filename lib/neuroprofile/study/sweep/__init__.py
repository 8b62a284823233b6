"""A grid of settings, each cell an ordinary run. Dask is imported only when a sweep starts."""

from neuroprofile.study.sweep.runner import run_sweep

__all__ = ["run_sweep"]
