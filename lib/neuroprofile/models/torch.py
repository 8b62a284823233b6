"""The backend for PyTorch modules, whose layers are tapped with forward hooks."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, reduce
from itertools import chain, product
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from neuroprofile.arrays import evenly, lock_for_a_module
from neuroprofile.checks import needing
from neuroprofile.models.base import Backend, Gradient, OnnxNetwork
from neuroprofile.models.plan import InputLayout, PooledTap, Readout, TapPlan
from neuroprofile.models.pooling import summarised
from neuroprofile.models.probe import (
    CallFailed,
    Operation,
    ProbeCall,
    ProbedTensor,
    Tap,
    is_matrix,
    rounding_error,
)

# Called with each tensor that passes a tap. It must use or copy it at once: a later operation may work in place.
OnTap = Callable[[Tap, torch.Tensor], None]

# Values in the largest tensor of a batch.
CPU_BATCH_VALUES = 2**19  # chosen by trial
MAX_GPU_BATCH_VALUES = 2**27  # 512 MiB of float32; not tried on a GPU
GPU_BYTES_PER_VALUE = 256  # a rough allowance: a pass holds several tensors at once, and a backward pass all
ONNX_OPSET = 18  # the one that PyTorch's exporter writes without converting

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)
_CHANNELS_FIRST = (*_CONVOLUTIONS, nn.BatchNorm2d, nn.GroupNorm, nn.MaxPool2d, nn.AvgPool2d)
# Hooks and modes belong to the module, which several classifiers may share.
_ONE_CALL_AT_A_TIME = lock_for_a_module()


class ModuleBackend(Backend):
    """A `torch.nn.Module`, whatever it takes. It runs in evaluation mode, and is left as it was after every call."""

    def __init__(self, source: nn.Module, *, trust: bool) -> None:
        self.native = source
        while isinstance(source, nn.DataParallel | nn.parallel.DistributedDataParallel):
            source = source.module
        self._module = getattr(source, "_orig_mod", source)  # from under torch.compile
        if any(isinstance(module, torch.jit.ScriptModule) for module in self._module.modules()):
            raise ValueError(
                "The activations of a TorchScript model cannot be read. Pass the module that it was made from."
            )
        self.name = type(self._module).__name__
        self._layers = {name: module for name, module in self._module.named_modules() if name}
        self._fit_batch_to_gpu()

    def use_gpu(self) -> None:
        if torch.cuda.is_available():
            self._module.cuda()
            self._fit_batch_to_gpu()

    def after_fork(self) -> None:
        if self._first_weight().is_cuda:
            super().after_fork()
        torch.set_num_threads(1)  # OpenMP would wait for threads that only the parent has

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        # A state_dict lacks the buffers that are not persistent.
        for name, entry in (dict(self._module.named_buffers()) | self._module.state_dict()).items():
            for tensor in _tensors_in(entry).values():
                yield name, _as_numpy(tensor)

    def sample_weights(self) -> Any:
        # Looked up by path each time, so that a weight or layer that was replaced is noticed too.
        weights = (reduce(_child, path, self._module) for path in self._sampled_paths)
        return [weight.data.ravel()[:8].tolist() for weight in weights if weight is not None]

    @cached_property
    def _sampled_paths(self) -> list[list[str]]:
        """Those of a few parameters and buffers. Listing them all takes as long as a small model's forward pass."""
        parameters = list(dict(self._module.named_parameters()))
        buffers = list(dict(self._module.named_buffers()))
        return [name.split(".") for name in evenly(parameters, 8) + evenly(buffers, 2)]

    def _fit_batch_to_gpu(self) -> None:
        weight = self._first_weight()
        if weight.is_cuda:
            free_bytes, _ = torch.cuda.mem_get_info(weight.device)
            self.batch_values = min(MAX_GPU_BATCH_VALUES, free_bytes // GPU_BYTES_PER_VALUE)

    def _first_weight(self) -> torch.Tensor:
        weights = chain(self._module.parameters(), self._module.buffers())
        return next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))

    @contextmanager
    def _tapping(self, taps: Iterable[Tap], on_tap: OnTap) -> Iterator[Counter[tuple[str, str]]]:
        """Put the model into evaluation mode, and hook these taps' layers, for all of their calls.

        Yields the number of calls so far, by layer and side. Afterwards the model is as it was.
        """
        n_calls: Counter[tuple[str, str]] = Counter()

        def hook(layer: str, side: str, module: nn.Module, *passed: Any) -> None:
            # An input hook is passed the arguments and the keywords, and an output hook the arguments and the result.
            if tensors := _tensors_in(passed if side == "input" else passed[-1]):
                on_tap(Tap(layer, side, n_calls[layer, side]), next(iter(tensors.values())))
                n_calls[layer, side] += 1

        with _ONE_CALL_AT_A_TIME, ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # a compiled part would trace our hooks
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if any(module.training for module in (self._module, *self._layers.values())):
                stack.enter_context(_evaluating(self._module))
            for layer, side in {(tap.layer, tap.side) for tap in taps}:
                module = self._layers[layer]
                if side == "input":
                    handle = module.register_forward_pre_hook(partial(hook, layer, side), with_kwargs=True)
                else:
                    handle = module.register_forward_hook(partial(hook, layer, side))
                stack.callback(handle.remove)
            yield n_calls


class TorchBackend(ModuleBackend):
    """A `torch.nn.Module` that takes one tensor of numbers."""

    channels_first = True
    batch_values = CPU_BATCH_VALUES
    # Convolutions are faster with the channels last in memory, as batches come.
    _memory_format = torch.preserve_format

    def layer_names(self) -> list[str]:
        return list(self._layers)

    def probe(self, batch: np.ndarray, layout: InputLayout) -> ProbeCall:
        """`Tensor.view` cannot flatten channels-last memory, so a model that uses it gets contiguous batches."""
        try:
            return self._probe(batch, layout)
        except Exception as error:  # a forward method may raise anything
            if self._memory_format == torch.contiguous_format or "view" not in str(error):
                raise CallFailed(str(error)) from error
        self._memory_format = torch.contiguous_format
        return self.probe(batch, layout)

    def reader(self, plan: TapPlan) -> Callable[[np.ndarray], Readout]:
        """Each tensor is pooled inside its hook, so that no feature map is kept."""
        layers = {pooled.tap: pooled for pooled in plan.layers.values()}

        def read(batch: np.ndarray) -> Readout:
            """Runs without gradients."""
            profiles = []
            summaries = {}

            def pool(tap: Tap, tensor: torch.Tensor) -> None:
                if tap == plan.profile.tap:
                    values = tensor.reshape(-1, *plan.profile.shape).float()
                    values = values.mean(plan.profile.axes) if plan.profile.axes else values.clone()
                    profiles.append(values.reshape(len(batch), -1).cpu().numpy())
                if tap in layers:
                    summaries[tap] = _summarised(tensor, layers[tap])

            with torch.no_grad():
                logits, output = self._forward(torch.from_numpy(batch), plan, pool)
            return Readout(
                profiles[0], _as_numpy(logits), _as_numpy(output), [summaries[tap] for tap in layers]
            )

        return read

    def untapped(self, plan: TapPlan) -> Callable[[np.ndarray], np.ndarray]:
        def call(batch: np.ndarray) -> np.ndarray:
            with torch.no_grad(), self._tapping((), _ignore):
                result = self._module(self._as_input(torch.from_numpy(batch), plan.layout))
            return _as_numpy(_tensors_in(result)[plan.scores.name])

        return call

    def as_onnx(self, plan: TapPlan) -> OnnxNetwork:
        """Export a wrapper that returns the tapped tensors beside the output."""
        with needing("export"):
            import onnxscript  # noqa: F401
        tensors: dict[Tap, torch.Tensor] = {}

        def keep(tap: Tap, tensor: torch.Tensor) -> None:
            tensors[tap] = tensor.clone()

        def forward(batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
            """The exporter may call this several times, and wants each output to be a tensor of its own."""
            tensors.clear()
            n_calls.clear()
            output = _tensors_in(self._module(batch))[plan.scores.name]
            logits = tensors[plan.scores.logits_tap] if plan.scores.logits_tap else output.clone()
            return (
                output,
                logits,
                *(tensors[each.tap].reshape(-1, *each.shape).clone() for each in plan.pooled),
            )

        wrapper = nn.ModuleList([self._module])
        wrapper.forward = forward
        wrapper.training = False
        example = self._as_input(torch.zeros(2, *plan.input_shape), plan.layout).contiguous()
        with self._tapping(plan.taps, keep) as n_calls, torch.no_grad():
            model = torch.onnx.export(
                wrapper,
                (example,),
                dynamo=True,
                dynamic_shapes=({0: torch.export.Dim("n")},),
                opset_version=ONNX_OPSET,
                verbose=False,
            ).model_proto
        # This is 0 unless the model's code fixed it, as len(batch) does.
        batch_size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
        return OnnxNetwork(
            model, [output.name for output in model.graph.output], fixed_batch=batch_size or None
        )

    def gradient(self, plan: TapPlan) -> Gradient | None:
        """That of the log odds against the label.

        Cross-entropy is their softplus. Its gradient points the same way, but underflows for confident predictions.
        """

        def gradient(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
            """It works even where the caller has switched gradients off."""
            with torch.enable_grad():
                batch = torch.tensor(inputs, requires_grad=True)
                logits, _ = self._forward(batch, plan, _ignore)
                is_label = (
                    nn.functional.one_hot(torch.tensor(labels), logits.shape[1]).bool().to(logits.device)
                )
                log_odds = logits.masked_fill(is_label, -np.inf).logsumexp(1) - logits[is_label]
                return torch.autograd.grad(log_odds.sum(), batch)[0].numpy()

        try:
            gradient(np.ones((1, *plan.input_shape), np.float32), np.zeros(1, np.int64))
        except RuntimeError:
            return None
        return gradient

    def _probe(self, inputs: np.ndarray, layout: InputLayout) -> ProbeCall:
        """Call the model with hooks on every layer, while a `_Recorder` notes the operations."""
        recorder = _Recorder()
        taps = {}

        def probed(tensor: torch.Tensor, channels_first: bool | None = None) -> ProbedTensor:
            rounding = rounding_error(tensor.element_size(), tensor.is_quantized)
            return ProbedTensor(recorder.name(tensor), _as_numpy(tensor), rounding, channels_first)

        def is_readable(tensor: torch.Tensor) -> bool:
            return tensor.shape[:1] == (len(inputs),) and (tensor.is_floating_point() or tensor.is_quantized)

        def keep(tap: Tap, tensor: torch.Tensor) -> None:
            if is_readable(tensor):
                taps[tap] = probed(tensor, isinstance(self._layers[tap.layer], _CHANNELS_FIRST) or None)

        everywhere = [Tap(layer, side) for layer, side in product(self._layers, ("input", "output"))]
        with torch.no_grad():
            batch = self._as_input(torch.tensor(inputs), layout)
            input_name = recorder.name(batch)
            with self._tapping(everywhere, keep), recorder:
                result = self._module(batch)
        return ProbeCall(
            input=input_name,
            operations=recorder.operations,
            taps=taps,
            outputs={
                name: probed(tensor) for name, tensor in _tensors_in(result).items() if is_readable(tensor)
            },
            weighted_layers={name for name, module in self._layers.items() if is_weighted(module)},
        )

    def _forward(
        self, batch: torch.Tensor, plan: TapPlan, on_tap: OnTap
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits and the model's own output. `on_tap` gets the tensors at the plan's taps, dequantised."""
        tapped_logits = []

        def keep_logits_too(tap: Tap, tensor: torch.Tensor) -> None:
            tensor = _dequantised(tensor)
            on_tap(tap, tensor)
            if tap == plan.scores.logits_tap:
                tapped_logits.append(tensor.float().clone())

        with self._tapping(plan.taps, keep_logits_too):
            result = self._module(self._as_input(batch, plan.layout))
        output = _dequantised(_tensors_in(result)[plan.scores.name]).float().reshape(len(batch), -1)
        return plan.scores.logits(tapped_logits[0] if tapped_logits else output, torch), output

    def _as_input(self, batch: torch.Tensor, layout: InputLayout) -> torch.Tensor:
        """On the model's device and in its precision. It is a copy, since a model may normalise it in place."""
        weight = self._first_weight()
        arranged = layout.arranged(batch, torch)
        return arranged.to(weight.device, weight.dtype, copy=True, memory_format=self._memory_format)


@contextmanager
def _evaluating(root: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each layer gets its own mode back.

    A layer with a `train` method of its own also gets its weights back. LoRA's merges and unmerges them, inexactly.
    """
    modes = {module: module.training for module in root.modules()}
    custom = [module for module in modes if type(module).train is not nn.Module.train]
    saved = [
        (weight, weight.data.clone()) for module in custom for weight in module.parameters(recurse=False)
    ]
    root.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():  # each before its children, which `train` also sets
            if module.training != was_training:
                module.train(was_training)
        for weight, values in saved:
            weight.data.copy_(values)


class _Recorder(TorchFunctionMode):
    """Notes each operation of a call, including those that are no layer, such as `out += skip`.

    Tensors are named by numbers. One that is written in place gets a new name, so that each name is written once.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._names: dict[int, int] = {}
        self._kept_alive: list[torch.Tensor] = []  # or Python would use their ids again

    def name(self, tensor: torch.Tensor) -> int:
        return self._names.get(id(tensor)) or self._new_name(tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        kind = getattr(function, "__name__", "")
        read = list(_tensors_in([args, kwargs]).values())
        written = list(_tensors_in(args[0] if kind == "__setitem__" else result).values())
        is_in_place = written and read and written[0] is read[0]
        if is_in_place and written[0]._base is not None:  # writing to a view also changes its base
            read.append(written[0]._base)
            written.append(written[0]._base)
        inputs = [self.name(tensor) for tensor in read]
        outputs = [self._new_name(tensor) for tensor in written]
        self.operations.append(Operation(kind, inputs, outputs))
        return result

    def _new_name(self, tensor: torch.Tensor) -> int:
        self._kept_alive.append(tensor)
        self._names[id(tensor)] = len(self._kept_alive)
        return len(self._kept_alive)


def _ignore(tap: Tap, tensor: torch.Tensor) -> None:
    pass


def _child(parent: Any, name: str) -> Any:
    return getattr(parent, name, None)


def _tensors_in(value: Any, name: str = "") -> dict[str, torch.Tensor]:
    """The tensors in nested lists, tuples and dictionaries, by their dotted paths. Of a result with `logits`, those."""
    if isinstance(value, torch.Tensor):
        return {name or "output": value}
    if hasattr(value, "logits"):
        value = {"logits": value.logits}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    found: dict[str, torch.Tensor] = {}
    if isinstance(value, dict):
        for key, part in value.items():
            found |= _tensors_in(part, f"{name}.{key}" if name else str(key))
    return found


def is_weighted(module: nn.Module) -> bool:
    """Whether the module itself, and not only a child of it, holds a weight matrix or a kernel."""
    is_standard = isinstance(module, (nn.Linear, *_CONVOLUTIONS))
    is_quantised = hasattr(module, "_packed_params") and callable(getattr(module, "weight", None))
    weights = chain(module.parameters(recurse=False), module.buffers(recurse=False))
    return is_standard or is_quantised or any(is_matrix(weight.shape) for weight in weights)


def _dequantised(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = _dequantised(tensor.detach().cpu())
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _summarised(tensor: torch.Tensor, pooled: PooledTap) -> np.ndarray:
    """As `pooling.summarised`. On a GPU it is computed there, so that the feature map need not be copied."""
    tensor = tensor.reshape(-1, *pooled.shape)
    if tensor.is_cpu or not pooled.axes:
        return summarised(_as_numpy(tensor), pooled)
    deviations, means = torch.std_mean(tensor.float(), pooled.axes, correction=0)
    return torch.cat([means, deviations], dim=1).cpu().numpy()
