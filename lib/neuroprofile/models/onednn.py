"""Faster linear layers on the CPU, in full float32.

PyTorch multiplies matrices with MKL, which uses only half of an AMD processor's AVX-512 speed. It also contains
oneDNN, with which it convolves, and which uses all of it.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

MIN_WIDTH = 384  # of a weight matrix; for a narrower one, converting the input costs more than it saves
# oneDNN keeps about 1 MB for each shape that it has met, up to 1 GB. So the number of rows is rounded up to this many
# significant bits, which adds about 4% to the work.
ROW_COUNT_BITS = 4


def fast_linear_layers(widest: int) -> AbstractContextManager[Any]:
    """Within it, this thread's large linear layers use oneDNN. It is for inference, with layers up to `widest` wide."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_allowed = torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu")
    is_faster = widest >= MIN_WIDTH and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _LinearByOneDnn() if has_both and is_allowed and is_faster else nullcontext()


class _LinearByOneDnn(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs and _is_large_and_plain(*args):
            return _linear(*args)
        return function(*args, **kwargs or {})


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """As PyTorch's own, with rows of zeros added so that few different shapes occur."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    n_rows = len(rows)
    step = 2 ** max(0, n_rows.bit_length() - ROW_COUNT_BITS)
    if n_rows % step:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -n_rows % step))
    outputs = torch.nn.functional.linear(rows.to_mkldnn(), weight, bias).to_dense()
    return outputs[:n_rows].reshape(*inputs.shape[:-1], -1)


def _is_large_and_plain(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    """Quantisation libraries hold their weights in subclasses, which only their own code can multiply."""
    is_plain = all(
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
        for tensor in (inputs, weight)
    )
    return is_plain and inputs.numel() > 0 and min(weight.shape) >= MIN_WIDTH
