"""The `Backend` interface for PyTorch."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from neuroprofile.arrays import evenly, lock_for_a_module
from neuroprofile.checks import needing
from neuroprofile.models.base import (
    Backend,
    Gradient,
    InputLayout,
    OnnxNetwork,
    PooledTap,
    Readout,
    TapPlan,
    summarised,
)
from neuroprofile.models.probe import (
    CallFailed,
    Operation,
    ProbeCall,
    ProbedTensor,
    Tap,
    is_matrix,
    rounding_of,
)

Note = Callable[[Tap, torch.Tensor], None]
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)
_CHANNELS_FIRST = (*_CONVOLUTIONS, nn.BatchNorm2d, nn.GroupNorm, nn.MaxPool2d, nn.AvgPool2d)
# Hooks and modes belong to the module, which several classifiers may share.
_ONE_CALL_AT_A_TIME = lock_for_a_module()


class TorchBackend(Backend):
    channels_first = True
    batch_values = 2**19

    def __init__(self, source: nn.Module, *, trust: bool) -> None:
        self.native = self._module = source
        while isinstance(self._module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            self._module = self._module.module
        self._module = getattr(self._module, "_orig_mod", self._module)  # from under torch.compile
        if any(isinstance(module, torch.jit.ScriptModule) for module in self._module.modules()):
            raise ValueError("TorchScript's layers cannot be watched. Pass the module that it was made from.")
        self._layers = {name: module for name, module in self._module.named_modules() if name}
        self.name, self._needs_contiguous = type(self._module).__name__, False
        self._fit_batch_to_gpu()

    def use_gpu(self) -> None:
        if torch.cuda.is_available():
            self._module.cuda()
            self._fit_batch_to_gpu()

    def layer_names(self) -> list[str]:
        return list(self._layers)

    def survey(self, images: np.ndarray, layout: InputLayout) -> ProbeCall:
        try:
            return self._survey(images, layout)
        except Exception as error:  # a forward method may raise anything
            if self._needs_contiguous or "view" not in str(error):
                raise CallFailed(str(error)) from error
        # Convolutions are faster with the channels last in memory, as they come, but `view` cannot flatten that.
        self._needs_contiguous = True
        return self.survey(images, layout)

    def reader(self, plan: TapPlan) -> Callable[[np.ndarray], Readout]:
        layers = {spot.tap: spot for spot in plan.layers.values()}

        def read(batch: np.ndarray) -> Readout:
            profile, summaries = [], {}

            # At once, since a later operation may work in place.
            def note(tap: Tap, tensor: torch.Tensor) -> None:
                if tap == plan.profile.tap:
                    values = tensor.reshape(-1, *plan.profile.shape).float()
                    values = values.mean(plan.profile.axes) if plan.profile.axes else values.clone()
                    profile.append(values.reshape(len(batch), -1).cpu().numpy())
                if tap in layers:
                    summaries[tap] = _summarised(tensor, layers[tap])

            with torch.no_grad():
                logits, output = self._logits(torch.from_numpy(batch), plan, note)
            return Readout(profile[0], _on_host(logits), _on_host(output), [summaries[tap] for tap in layers])

        return read

    def untouched(self, plan: TapPlan) -> Callable[[np.ndarray], np.ndarray]:
        def call(batch: np.ndarray) -> np.ndarray:
            with torch.no_grad(), self._watching((), lambda tap, tensor: None):
                result = self._module(self._as_input(torch.from_numpy(batch), plan.layout))
            return _on_host(_tensors_in(result)[plan.scores.name])

        return call

    def as_onnx(self, plan: TapPlan) -> OnnxNetwork:
        def forward(batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
            tensors.clear()
            calls.clear()
            output = _tensors_in(self._module(batch))[plan.scores.name]
            before = tensors[plan.scores.before] if plan.scores.before else output.clone()
            return output, before, *(tensors[x.tap].reshape(-1, *x.shape).clone() for x in plan.spots)

        def note(tap: Tap, tensor: torch.Tensor) -> None:
            tensors[tap] = tensor.clone()  # since a later operation may work in place

        tensors: dict[Tap, torch.Tensor] = {}
        tapped = nn.ModuleList([self._module])
        tapped.forward, tapped.training = forward, False
        example = self._as_input(torch.zeros(2, *plan.image_shape), plan.layout).contiguous()
        with needing("export"):
            import onnxscript  # noqa: F401
        with self._watching({tap.layer for tap in plan.taps}, note) as calls, torch.no_grad():
            options = {"dynamic_shapes": ({0: torch.export.Dim("n")},), "opset_version": 18, "verbose": False}
            model = torch.onnx.export(tapped, (example,), dynamo=True, **options).model_proto
        size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value  # which len(batch) fixes
        return OnnxNetwork(model, [each.name for each in model.graph.output], fixed_batch=size or None)

    def after_fork(self) -> None:
        if self._first_weight().is_cuda:
            super().after_fork()
        torch.set_num_threads(1)  # OpenMP would wait for threads that only the parent has

    def gradient(self, plan: TapPlan) -> Gradient | None:
        def gradient(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
            with torch.enable_grad():
                batch = torch.tensor(images, requires_grad=True)
                logits = self._logits(batch, plan, lambda tap, tensor: None)[0]
                own = nn.functional.one_hot(torch.tensor(labels), logits.shape[1]).bool().to(logits.device)
                # Cross-entropy is the softplus of this. Its gradient points the same way, but underflows.
                odds = logits.masked_fill(own, -np.inf).logsumexp(1) - logits[own]
                return torch.autograd.grad(odds.sum(), batch)[0].numpy()

        try:
            gradient(np.ones((1, *plan.image_shape), np.float32), np.zeros(1, np.int64))
        except RuntimeError:
            return None
        return gradient

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        for name, entry in (dict(self._module.named_buffers()) | self._module.state_dict()).items():
            for tensor in _tensors_in(entry).values():
                yield name, _on_host(tensor)

    def sample_weights(self) -> Any:
        weights = evenly([*self._module.parameters()], 8) + evenly([*self._module.buffers()], 2)
        return repr([weight.detach().flatten()[:8].tolist() for weight in weights])

    def _fit_batch_to_gpu(self) -> None:
        """A pass holds several tensors at once, and a backward pass all of them."""
        if (weight := self._first_weight()).is_cuda:
            self.batch_values = min(2**27, torch.cuda.mem_get_info(weight.device)[0] // 256)

    def _survey(self, images: np.ndarray, layout: InputLayout) -> ProbeCall:
        recorder, taps = _Recorder(), {}

        def seen(tensor: torch.Tensor, channels_first: bool | None = None) -> ProbedTensor:
            rounding = rounding_of(tensor.element_size(), tensor.is_quantized)
            return ProbedTensor(recorder.name(tensor), _on_host(tensor), rounding, channels_first)

        def has_rows(tensor: torch.Tensor) -> bool:
            return tensor.shape[:1] == (len(images),) and (tensor.is_floating_point() or tensor.is_quantized)

        def note(tap: Tap, tensor: torch.Tensor) -> None:
            if has_rows(tensor):
                taps[tap] = seen(tensor, isinstance(self._layers[tap.layer], _CHANNELS_FIRST) or None)

        with torch.no_grad():
            batch = self._as_input(torch.tensor(images), layout)
            image = recorder.name(batch)
            with self._watching(self._layers, note), recorder:
                result = self._module(batch)
        outputs = {name: seen(tensor) for name, tensor in _tensors_in(result).items() if has_rows(tensor)}
        weighted = {name for name, module in self._layers.items() if _is_weighted(module)}
        return ProbeCall(image, recorder.operations, taps, outputs, weighted)

    def _logits(self, batch: torch.Tensor, plan: TapPlan, note: Note) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and the model's own output."""
        before = []

        def note_logits_too(tap: Tap, tensor: torch.Tensor) -> None:
            note(tap, tensor := _real(tensor))
            if tap == plan.scores.before:
                before.append(tensor.float().clone())

        with self._watching({tap.layer for tap in plan.taps}, note_logits_too):
            result = self._module(self._as_input(batch, plan.layout))
        output = _real(_tensors_in(result)[plan.scores.name]).float().reshape(len(batch), -1)
        return plan.scores.logits(before[0] if before else output, torch), output

    def _as_input(self, batch: torch.Tensor, layout: InputLayout) -> torch.Tensor:
        """A copy, since a model may normalise its input in place."""
        weight, arranged = self._first_weight(), layout.arranged(batch, torch)
        memory = torch.contiguous_format if self._needs_contiguous else torch.preserve_format
        return arranged.to(weight.device, weight.dtype, copy=True, memory_format=memory)

    def _first_weight(self) -> torch.Tensor:
        weights = chain(self._module.parameters(), self._module.buffers())
        return next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))

    @contextmanager
    def _watching(self, names: Iterable[str], note: Note) -> Iterator[Counter[tuple[str, str]]]:
        """In evaluation mode, with hooks on these layers. Afterwards the module is as it was."""
        calls: Counter[tuple[str, str]] = Counter()

        def passing(name: str, side: str, *hooked: Any) -> None:
            if tensors := _tensors_in(hooked[1:] if side == "input" else hooked[-1]):
                note(Tap(name, side, calls[name, side]), next(iter(tensors.values())))
                calls[name, side] += 1

        with _ONE_CALL_AT_A_TIME, ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # a compiled part would trace our hooks
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if any(each.training for each in (self._module, *self._layers.values())):
                stack.enter_context(_evaluating(self._module))
            for name in names:
                before, after = (partial(passing, name, side) for side in ("input", "output"))
                stack.enter_context(self._layers[name].register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(self._layers[name].register_forward_hook(after))
            yield calls


@contextmanager
def _evaluating(root: nn.Module) -> Iterator[None]:
    """A `train` method of a layer's own may move its weights, as LoRA's does, and not quite move them back."""
    modes = {module: module.training for module in root.modules()}
    own = (module for module in modes if type(module).train is not nn.Module.train)
    weights = [(weight, weight.data.clone()) for module in own for weight in module.parameters(recurse=False)]
    root.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():  # each before its children
            if module.training != mode:
                module.train(mode)
        for weight, before in weights:
            weight.data.copy_(before)


class _Recorder(TorchFunctionMode):
    """Notes each operation of a call, including those that are no layer, such as `out += skip`."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._names: dict[int, int] = {}
        self._alive: list[torch.Tensor] = []  # or Python would use their ids again

    def name(self, tensor: torch.Tensor) -> int:
        return self._names[id(tensor)] if id(tensor) in self._names else self._rename(tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        kind = getattr(function, "__name__", "")
        written = list(_tensors_in(args[0] if kind == "__setitem__" else result).values())
        read = list(_tensors_in([args, kwargs]).values())
        if written and read and written[0] is read[0] and written[0]._base is not None:  # through a view
            read, written = [*read, written[0]._base], [*written, written[0]._base]
        inputs = [self.name(tensor) for tensor in read]
        self.operations.append(Operation(kind, inputs, [self._rename(tensor) for tensor in written]))
        return result

    def _rename(self, tensor: torch.Tensor) -> int:
        self._alive.append(tensor)
        self._names[id(tensor)] = len(self._alive)
        return len(self._alive)


def _tensors_in(value: Any, name: str = "") -> dict[str, torch.Tensor]:
    """By their keys or places, at any depth."""
    if isinstance(value, torch.Tensor):
        return {name or "output": value}
    if hasattr(value, "logits"):
        value = {"logits": value.logits}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    found: dict[str, torch.Tensor] = {}
    for key, part in value.items() if isinstance(value, dict) else ():
        found |= _tensors_in(part, f"{name}.{key}" if name else str(key))
    return found


def _is_weighted(module: nn.Module) -> bool:
    own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
    is_packed = hasattr(module, "_packed_params") and callable(getattr(module, "weight", None))  # quantised
    is_usual = isinstance(module, (nn.Linear, *_CONVOLUTIONS))
    return is_usual or is_packed or any(is_matrix(each.shape) for each in own)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    tensor = _real(tensor.detach().cpu())
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _summarised(tensor: torch.Tensor, spot: PooledTap) -> np.ndarray:
    tensor = tensor.reshape(-1, *spot.shape)
    if tensor.is_cpu or not spot.axes:
        return summarised(_on_host(tensor), spot)
    return torch.cat(torch.std_mean(tensor.float(), spot.axes, correction=0)[::-1], 1).cpu().numpy()
