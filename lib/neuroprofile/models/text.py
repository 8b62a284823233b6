"""The backend for Hugging Face sequence classifiers: a transformers model with its tokenizer."""

import hashlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from neuroprofile.arrays import evenly
from neuroprofile.models.base import on_one_line
from neuroprofile.models.heap import release_freed_memory
from neuroprofile.models.onednn import fast_linear_layers
from neuroprofile.models.probe import Shape, Tap, rounding_error
from neuroprofile.models.text_parts import OWN_TRACE, WANTED, class_names, parts_of, token_limit
from neuroprofile.models.tokens import PROBE_TEXTS, Encoder, Encoding, batches_by_length, padded
from neuroprofile.models.torch import ModuleBackend, OnTap, is_weighted
from neuroprofile.models.tracing import TracingBackend
from neuroprofile.trace import Trace

# By name, so that this package imports no kind of input.
_PREPROCESSOR = "neuroprofile.text.preprocess:TextPreprocess"
_ITS_TOKENIZER = "Give a sequence classifier with the tokenizer that it was trained with."

MAX_AUTO_LAYERS = 6  # each is as wide as the model, and neighbours differ little
CPU_BATCH_VALUES = 2**22  # in the largest tensor of a batch; chosen by trial
MIN_VALUES_PER_TOKEN = 1024  # for a narrow model, whose attention weights outgrow its layers' outputs
# Of a full batch's tokens. Computing more padding than this costs more than another call; chosen by trial.
MAX_PADDING_SHARE = 1 / 32
TEXTS_AT_ONCE = 4096  # are tokenized and sorted by length together, which bounds the memory
MIN_TEXTS_TO_RELEASE = 256  # after fewer, getting the memory back would noticeably slow the next call
BATCHING_TOLERANCE = 1e-4  # of a vector's norm; float32 sums in another order differ by about 1e-6
# The probe calls' shapes. They are unlike each other and a model's other sizes, so that axes can be told apart.
PROBE_ROWS = len(PROBE_TEXTS)
PROBE_LENGTHS = (7, 10)
NO_TOKEN = -1  # as a padding id, it matches no token


class _Layer(NamedTuple):
    """An output that can be read. `token_axis` is None if it has one vector for a whole text."""

    tap: Tap
    token_axis: int | None
    width: int


class TextBackend(TracingBackend, ModuleBackend):
    """A text-classification pipeline, or a pair (model, tokenizer). Both are left as they were after every call.

    The profile is the input of the head. Any other layer is summarised by its mean over a text's real tokens.
    """

    input_kind = "text"
    batch_values = CPU_BATCH_VALUES

    def __init__(self, source: Any, *, trust: bool) -> None:
        model, tokenizer, max_length = parts_of(source)
        super().__init__(model, trust=trust)
        if not hasattr(self._module, "config"):
            raise ValueError(f"A {self.name} is not a transformers model. {WANTED} {OWN_TRACE}")
        self._config = self._module.config.get_text_config()
        self._encoder = Encoder(tokenizer, token_limit(self._module, tokenizer, max_length))
        self._pad_id = getattr(self._config, "pad_token_id", None)
        has_cache = "use_cache" in inspect.signature(self._module.forward).parameters
        self._options = {"use_cache": False} if has_cache else {}
        self._head, self._readable, self._n_classes = self._probed()
        self.class_names = class_names(self._module.config, self._n_classes)
        self.graph_hash = self._encoder.digest()
        self.preprocess = pkgutil.resolve_name(_PREPROCESSOR)(max_characters=self._encoder.max_characters)

    @property
    def rounding(self) -> float:  # type: ignore[override]
        return rounding_error(self._first_weight().element_size())

    def layer_names(self) -> list[str]:
        """In the order in which they finish. The calls of a layer that runs again are "name#1", "name#2" and so on."""
        return list(self._readable)

    def are_truncated(self, inputs: np.ndarray) -> np.ndarray:
        return self._encoder.are_truncated(inputs)

    def probe_logits(self, shape: Shape) -> np.ndarray:
        return self.trace(np.array(PROBE_TEXTS, object), layer=None, layers=None).logits

    def trace(self, inputs: np.ndarray, *, layer: str | None, layers: str | list[str] | None) -> Trace:
        names = self._auto_layers if layers == "auto" else list(layers or ())
        profile_layer = self._layer(layer) if layer else self._head
        wanted = [profile_layer, *map(self._layer, names)]
        widths = [self._n_classes, *(each.width for each in wanted)]
        results = [np.empty((len(inputs), width), np.float32) for width in widths]
        first_rows: dict[bytes, int] = {}  # by a hash of the tokens, so that equal texts are traced once
        for start in range(0, len(inputs), TEXTS_AT_ONCE):
            new = {}
            duplicates = {}
            for row, encoding in enumerate(
                self._encoder.encodings(inputs[start : start + TEXTS_AT_ONCE]), start
            ):
                first_row = first_rows.setdefault(hashlib.sha256(encoding.tobytes()).digest(), row)
                if first_row == row:
                    new[row] = encoding
                else:
                    duplicates[row] = first_row
            for rows in self._batches(new):
                for result, values in zip(
                    results, self._read([new[row] for row in rows], wanted), strict=True
                ):
                    result[rows] = values
            for result in results:
                result[list(duplicates)] = result[list(duplicates.values())]
            if len(new) >= MIN_TEXTS_TO_RELEASE:
                release_freed_memory()
        logits, profile, *summaries = results
        return Trace(profile, logits, layers=dict(zip(names, summaries, strict=True)))

    def _layer(self, name: str) -> _Layer:
        """`Classifier` lets the number of any call through, as in "name#9"."""
        if name not in self._readable:
            raise ValueError(
                f"The model has no layer named {name!r}. Choose from: {', '.join(self._readable)}."
            )
        return self._readable[name]

    @cached_property
    def _auto_layers(self) -> list[str]:
        """Evenly spaced transformer blocks, which are the members of the outermost lists of modules."""
        lists = [name for name, module in self._layers.items() if isinstance(module, nn.ModuleList)]
        blocks = [
            name
            for name, layer in self._readable.items()
            if layer.token_axis is not None and layer.tap.layer.rpartition(".")[0] in lists
        ]
        prefixes = tuple(f"{self._readable[name].tap.layer}." for name in blocks)
        return evenly([name for name in blocks if not name.startswith(prefixes)], MAX_AUTO_LAYERS)

    def _batches(self, encodings: dict[int, Encoding]) -> Iterator[list[int]]:
        """The rows of each batch. No text is put with others that would change its results."""
        max_tokens = (
            self.batch_values // max(self._widest, MIN_VALUES_PER_TOKEN) if self._takes_batches else 0
        )
        max_padding = int(MAX_PADDING_SHARE * max_tokens) if self._takes_padding else 0
        # BART and T5 refuse a batch whose texts differ in their number of end tokens, and a text can spell one out.
        end_id = self._config.eos_token_id if getattr(self._config, "is_encoder_decoder", False) else NO_TOKEN
        lengths_by_ends: dict[int, dict[int, int]] = defaultdict(dict)
        for row, encoding in encodings.items():
            lengths_by_ends[int(np.count_nonzero(encoding[0] == end_id))][row] = encoding.shape[1]
        for lengths in lengths_by_ends.values():
            yield from batches_by_length(lengths, max_tokens, max_padding)

    @cached_property
    def _widest(self) -> int:
        return max(layer.width for layer in (self._head, *self._readable.values()))

    @cached_property
    def _takes_batches(self) -> bool:
        """Whether a text's results are independent of its batch. Dynamic quantisation scales by the whole batch."""
        text, *others = self._probe_rows(PROBE_LENGTHS[0])
        return self._first_texts_agree([text] * PROBE_ROWS, [text, *others])

    @cached_property
    def _takes_padding(self) -> bool:
        """Whether padding leaves a text's results alone. Models that convolve or pool over tokens let it in."""
        if self._pad_id is None or self._pad_id < 0:
            return False
        longest = self._probe_rows(2 * max(PROBE_LENGTHS))[1]
        # Of an odd and an even length, since a model that pools pairs of tokens may mix padding into only one.
        texts = [self._probe_rows(length)[0] for length in PROBE_LENGTHS]
        return all(self._first_texts_agree([text], [text, longest]) for text in texts)

    def _first_texts_agree(self, one_batch: list[Encoding], other_batch: list[Encoding]) -> bool:
        wanted = [self._head, *map(self._layer, self._auto_layers)]
        _, *expected = self._read(one_batch, wanted)
        try:
            _, *found = self._read(other_batch, wanted)
        except ValueError:
            return False
        tolerance = BATCHING_TOLERANCE + self.rounding
        return all(
            np.linalg.norm(one[0] - other[0]) <= tolerance * np.linalg.norm(one[0])
            for one, other in zip(expected, found, strict=True)
        )

    def _probe_rows(self, length: int) -> list[Encoding]:
        """Different texts of this many tokens, which start and end as the tokenizer's texts do."""
        encodings = self._encoder.encodings([text * length for text in PROBE_TEXTS])
        return [np.hstack([encoding[:, : length - 1], encoding[:, -1:]]) for encoding in encodings]

    def _probe_call(self, length: int) -> tuple[list[_Layer], int]:
        """With hooks everywhere: the tensors that seem readable, in order, and the number of classes."""
        layers = []

        def note(tap: Tap, tensor: torch.Tensor) -> None:
            if layer := _as_layer(tap, tensor, length):
                layers.append(layer)

        everywhere = [Tap(layer, side) for layer, side in product(self._layers, ("input", "output"))]
        logits = self._logits(self._arguments(self._probe_rows(length)), everywhere, note)
        if logits is None or logits.shape[:-1] != (PROBE_ROWS,):
            raise ValueError(f"A {self.name} gives no class scores for a text as a whole. {WANTED}")
        return layers, logits.shape[1]

    def _probed(self) -> tuple[_Layer, dict[str, _Layer], int]:
        """The head's input, the layers by name, and the number of classes."""
        (first, n_classes), (second, _) = map(self._probe_call, PROBE_LENGTHS)
        # If a width changes with the length of the texts, its axis is not one of features.
        steady = set(second)
        layers = {layer.tap: layer for layer in first if layer in steady}
        outputs = [layer for layer in layers.values() if layer.tap.side == "output"]
        heads = [
            layer.tap._replace(side="input")
            for layer in outputs
            if layer.width == n_classes and is_weighted(self._layers[layer.tap.layer])
        ]
        if not heads or heads[-1] not in layers:
            raise ValueError(f"No linear layer gives the logits of this {self.name}. {WANTED} {OWN_TRACE}")
        return layers[heads[-1]], _by_name(outputs), n_classes

    def _read(self, encodings: list[Encoding], wanted: list[_Layer]) -> list[np.ndarray]:
        """For one batch, the logits and then an array (texts, width) for each wanted layer."""
        arguments = self._arguments(encodings)
        is_real = arguments["attention_mask"].bool()
        token_axes = {layer.tap: layer.token_axis for layer in wanted}
        # A decoder's head scores every token, and the model then picks one token's scores.
        is_by_token = self._head in wanted and self._head.token_axis is not None
        head_input = self._head.tap
        head_output = head_input._replace(side="output")
        if is_by_token:
            token_axes[head_output] = self._head.token_axis
        vectors = {}
        head_states = {}

        def pool(tap: Tap, tensor: torch.Tensor) -> None:
            if tap not in token_axes:
                return  # another call of the same layer
            if token_axes[tap] is None:
                vectors[tap] = tensor.to(torch.float32, copy=True)
                return
            # Longformer and BigBird add padding of their own, on the right.
            states = tensor.movedim(token_axes[tap], 1)[:, : is_real.shape[1]].float()
            vectors[tap] = states.where(is_real[..., None], 0).sum(1) / is_real.sum(1, keepdim=True)
            if tap in (head_input, head_output):
                head_states[tap] = states.clone()

        with fast_linear_layers(self._widest) if is_real.is_cpu else nullcontext():
            logits = self._logits(arguments, list(token_axes), pool).float()
        if is_by_token:
            positions = self._classifying_tokens(head_states[head_output], logits, is_real)
            vectors[head_input] = head_states[head_input][torch.arange(len(encodings)), positions]
        return [values.cpu().numpy() for values in (logits, *(vectors[layer.tap] for layer in wanted))]

    def _classifying_tokens(
        self, scores: torch.Tensor, logits: torch.Tensor, is_real: torch.Tensor
    ) -> torch.Tensor:
        """(texts,): the token whose `scores` (texts, tokens, classes) a decoder gave as the text's logits."""
        is_equal = torch.isclose(scores, logits[:, None], rtol=0, atol=0, equal_nan=True)
        is_match = is_equal.all(2) & is_real
        if not is_match.any(1).all():
            raise ValueError(
                f"The logits of this {self.name} do not come from a single token. {WANTED} {OWN_TRACE}"
            )
        return is_match.cumsum(1).argmax(
            1
        )  # the last match, since rounding can make an earlier token's equal

    def _arguments(self, encodings: list[Encoding]) -> dict[str, torch.Tensor]:
        """A batch as the model takes it, on its device."""
        batch, is_real = padded(encodings, self._pad_id or 0)
        # Checked here, since on a GPU the model's own error would break every later call.
        if batch[0].max() >= getattr(self._config, "vocab_size", np.inf):
            raise ValueError(
                f"The tokenizer returns the id {batch[0].max()}, which is not in the "
                f"model's vocabulary. {_ITS_TOKENIZER}"
            )
        fields = dict(zip(self._encoder.fields, batch, strict=True), attention_mask=is_real.astype(np.int64))
        device = self._first_weight().device
        return {name: torch.from_numpy(values).to(device) for name, values in fields.items()}

    def _logits(self, arguments: dict[str, torch.Tensor], taps: list[Tap], on_tap: OnTap) -> Any:
        """Call the model. None if its result has no logits."""
        with torch.no_grad(), self._tapping(taps, on_tap), self._with_a_pad_id():
            try:
                result = self._module(**arguments, **self._options, return_dict=True)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a forward method may raise anything
                raise ValueError(
                    f"{self.name} fails on texts of {arguments['input_ids'].shape[1]} tokens "
                    f"({on_one_line(error)[:300]}). {_ITS_TOKENIZER}"
                ) from error
        return getattr(result, "logits", None)

    @contextmanager
    def _with_a_pad_id(self) -> Iterator[None]:
        """A decoder without a padding id refuses every batch, even one that needs no padding."""
        if getattr(self._config, "pad_token_id", NO_TOKEN) is not None:
            yield
            return
        self._config.pad_token_id = NO_TOKEN
        try:
            yield
        finally:
            self._config.pad_token_id = None


def _as_layer(tap: Tap, tensor: torch.Tensor, n_tokens: int) -> _Layer | None:
    """How to read a tensor of a probe call. None unless it has a vector for each text or for each token."""
    if not tensor.is_floating_point() or tensor.ndim not in (2, 3):
        return None
    *leading, width = tensor.shape
    if leading == [PROBE_ROWS]:
        return _Layer(tap, None, width)
    if leading == [n_tokens, PROBE_ROWS]:  # as in XLNet
        return _Layer(tap, 0, width)
    if leading[0] == PROBE_ROWS and leading[1] >= n_tokens:
        return _Layer(tap, 1, width)
    return None


def _by_name(layers: list[_Layer]) -> dict[str, _Layer]:
    run_again = {layer.tap.layer for layer in layers if layer.tap.call}
    named = {}
    for layer in layers:
        name, _, call = layer.tap
        named[f"{name}#{call + 1}" if name in run_again else name] = layer
    return named
