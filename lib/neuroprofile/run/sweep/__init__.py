"""A grid of settings, each cell an ordinary run. Dask is imported only when a sweep starts."""
