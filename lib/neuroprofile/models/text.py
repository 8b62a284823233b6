"""The backend for Hugging Face sequence classifiers: a transformers model with its tokenizer."""

import hashlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from neuroprofile.arrays import evenly
from neuroprofile.data.labels import distinct_names
from neuroprofile.models.base import on_one_line
from neuroprofile.models.onednn import fast_linear_layers
from neuroprofile.models.probe import Shape, Tap, rounding_error
from neuroprofile.models.tokens import PROBE_TEXTS, Encoder, Encoding, batches_by_length, padded
from neuroprofile.models.torch import ModuleBackend, OnTap, is_weighted
from neuroprofile.models.tracing import TracingBackend
from neuroprofile.trace import Trace

# By name, so that this package imports no kind of input.
_PREPROCESSOR = "neuroprofile.text.preprocess:TextPreprocess"
_WANTED = "Give a sequence classifier, which assigns one class to a whole text."
_OWN_TRACE = "Or wrap it in an object whose trace(texts) method returns a Trace."

MAX_AUTO_LAYERS = 6  # each is as wide as the model, and neighbours differ little
# For a model and a tokenizer that state no limit. Attention's memory grows with the square of the length.
DEFAULT_MAX_TOKENS = 2048
UNSET_MAX_TOKENS = 10**9  # transformers gives a tokenizer without a limit a number above this
CPU_BATCH_VALUES = 2**22  # in the largest tensor of a batch; chosen by trial
# Of a full batch's tokens. Computing more padding than this costs more than another call; chosen by trial.
MAX_PADDING_SHARE = 1 / 32
TEXTS_AT_ONCE = 4096  # are tokenized and sorted by length together, which bounds the memory
BATCHING_TOLERANCE = 1e-4  # of a vector's norm; float32 sums in another order differ by about 1e-6
# The probe call's shape. Its axes differ, and are unlike a model's other sizes, so that they can be told apart.
PROBE_ROWS = 3
PROBE_TOKENS = 7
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
        model, tokenizer, max_length = _parts_of(source)
        super().__init__(model, trust=trust)
        self._config = self._module.config.get_text_config()
        self._encoder = Encoder(tokenizer, max_length or _max_tokens(self._module, tokenizer))
        self._pad_id = getattr(self._config, "pad_token_id", None)
        has_cache = "use_cache" in inspect.signature(self._module.forward).parameters
        self._options = {"use_cache": False} if has_cache else {}
        self._head, self._readable, self._n_classes = self._probed()
        self.class_names = _class_names(self._module.config, self._n_classes)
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
        logits, profile, *summaries = results
        return Trace(profile, logits, layers=dict(zip(names, summaries, strict=True)))

    def _layer(self, name: str) -> _Layer:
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
        prefixes = tuple(f"{name}." for name in blocks)
        return evenly([name for name in blocks if not name.startswith(prefixes)], MAX_AUTO_LAYERS)

    def _batches(self, encodings: dict[int, Encoding]) -> Iterator[list[int]]:
        """The rows of each batch. No text is put with others that would change its results."""
        max_tokens = self.batch_values // self._widest if self._takes_batches else 0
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
        text, *others = self._probe_rows()
        return self._first_texts_agree([text] * PROBE_ROWS, [text, *others])

    @cached_property
    def _takes_padding(self) -> bool:
        """Whether padding leaves a text's results alone. Models that convolve or pool over tokens let it in."""
        if self._pad_id is None or self._pad_id < 0:
            return False
        short, long, _ = self._encoder.encodings(PROBE_TEXTS)
        return self._first_texts_agree([short], [short, long])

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

    def _probe_rows(self) -> list[Encoding]:
        """Different texts of `PROBE_TOKENS` tokens each, which start and end as the tokenizer's texts do."""
        encodings = self._encoder.encodings([text * PROBE_TOKENS for text in PROBE_TEXTS])
        return [encoding[:, np.r_[: PROBE_TOKENS - 1, -1]] for encoding in encodings]

    def _probed(self) -> tuple[_Layer, dict[str, _Layer], int]:
        """From a call with hooks everywhere: the head's input, the layers by name, and the number of classes."""
        seen = {}

        def note(tap: Tap, tensor: torch.Tensor) -> None:
            if layer := _as_layer(tap, tensor):
                seen[tap] = layer

        everywhere = [Tap(layer, side) for layer, side in product(self._layers, ("input", "output"))]
        logits = self._forward(self._probe_rows(), everywhere, note)
        if logits is None or logits.shape[:-1] != (PROBE_ROWS,):
            raise ValueError(f"A {self.name} gives no class scores for a text as a whole. {_WANTED}")
        n_classes = logits.shape[1]
        outputs = [layer for layer in seen.values() if layer.tap.side == "output"]
        heads = [
            layer.tap._replace(side="input")
            for layer in outputs
            if layer.width == n_classes and is_weighted(self._layers[layer.tap.layer])
        ]
        if not heads or heads[-1] not in seen:
            raise ValueError(f"No linear layer gives the logits of this {self.name}. {_WANTED} {_OWN_TRACE}")
        return seen[heads[-1]], _by_name(outputs), n_classes

    def _read(self, encodings: list[Encoding], wanted: list[_Layer]) -> list[np.ndarray]:
        """For one batch, the logits and then an array (texts, width) for each wanted layer."""
        lengths = torch.tensor(
            [encoding.shape[1] for encoding in encodings], device=self._first_weight().device
        )
        is_real = torch.arange(max(encoding.shape[1] for encoding in encodings), device=lengths.device)
        is_real = is_real < lengths[:, None]
        layers = {layer.tap: layer for layer in wanted}
        scores_tap = self._head.tap._replace(side="output")
        classifies_tokens = self._head in wanted and self._head.token_axis is not None
        if classifies_tokens:
            layers.setdefault(scores_tap, self._head._replace(tap=scores_tap))
        vectors = {}
        by_token = {}

        def pool(tap: Tap, tensor: torch.Tensor) -> None:
            if tap not in layers:
                return  # another call of the same layer
            token_axis = layers[tap].token_axis
            if token_axis is None:
                vectors[tap] = tensor.to(torch.float32, copy=True)
                return
            # Longformer and BigBird add padding of their own, on the right.
            states = tensor.movedim(token_axis, 1)[:, : is_real.shape[1]].float()
            vectors[tap] = states.where(is_real[..., None], 0).sum(1) / lengths[:, None]
            if tap in (self._head.tap, scores_tap):
                by_token[tap] = states.clone()

        with fast_linear_layers(self._widest) if lengths.is_cpu else nullcontext():
            logits = self._forward(encodings, list(layers), pool)
        if classifies_tokens:
            positions = self._classifying_tokens(by_token[scores_tap], logits, is_real)
            vectors[self._head.tap] = by_token[self._head.tap][torch.arange(len(encodings)), positions]
        return [values.float().cpu().numpy() for values in (logits, *(vectors[each.tap] for each in wanted))]

    def _classifying_tokens(
        self, scores: torch.Tensor, logits: torch.Tensor, is_real: torch.Tensor
    ) -> torch.Tensor:
        """(texts,): the token whose `scores` (texts, tokens, classes) a decoder gave as the text's logits."""
        is_match = (
            torch.isclose(scores, logits.float()[:, None], rtol=0, atol=0, equal_nan=True).all(2) & is_real
        )
        if not is_match.any(1).all():
            raise ValueError(
                f"The logits of this {self.name} are those of no one token. {_WANTED} {_OWN_TRACE}"
            )
        return is_match.cumsum(1).argmax(
            1
        )  # the last match, since rounding can make an earlier token's equal

    def _forward(self, encodings: Sequence[Encoding], taps: list[Tap], on_tap: OnTap) -> Any:
        batch, is_real = padded(encodings, self._pad_id or 0)
        device = self._first_weight().device
        arguments = dict(zip(self._encoder.fields, torch.from_numpy(batch).to(device), strict=True))
        arguments["attention_mask"] = torch.from_numpy(is_real).to(device, torch.int64)
        with torch.no_grad(), self._tapping(taps, on_tap), self._with_a_pad_id():
            try:
                result = self._module(**arguments, **self._options, return_dict=True)
            except (IndexError, TypeError, ValueError) as error:
                raise ValueError(
                    f"{self.name} fails on its tokenizer's output: {on_one_line(error)[:300]}. "
                    "Give a sequence classifier with the tokenizer that it was trained with."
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


def _parts_of(source: Any) -> tuple[nn.Module, Any, int | None]:
    """The model, the tokenizer, and the number of tokens to which a pipeline was told to truncate."""
    if isinstance(source, tuple | list):
        if len(source) != 2 or not isinstance(source[0], nn.Module) or not hasattr(source[1], "get_vocab"):
            given = ", ".join(type(part).__name__ for part in source[:3])
            raise ValueError(f"A pair must be (model, tokenizer), both from transformers, not ({given}).")
        if not hasattr(getattr(source[0], "module", source[0]), "config"):
            raise ValueError(
                f"A {type(source[0]).__name__} is not a transformers model. {_WANTED} {_OWN_TRACE}"
            )
        return source[0], source[1], None
    if "TextClassificationPipeline" not in [each.__name__ for each in type(source).__mro__]:
        raise ValueError(f"A {type(source).__name__} cannot be opened, only a text-classification pipeline.")
    options = source._preprocess_params
    if unknown := sorted(options.keys() - {"max_length", "truncation", "padding"}):
        raise ValueError(
            f"The pipeline's option {unknown[0]} cannot be followed. Make the pipeline without it."
        )
    return source.model, source.tokenizer, options.get("max_length")


def _max_tokens(model: nn.Module, tokenizer: Any) -> int:
    """The lowest of the limits of the tokenizer, the configuration and the table of position embeddings."""
    limits = [
        tokenizer.model_max_length,
        getattr(model.config.get_text_config(), "max_position_embeddings", None),
    ]
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            # RoBERTa and its relatives number the positions from just after the padding id.
            limits.append(len(module.weight) - module.padding_idx - 1)
    stated = [int(limit) for limit in limits if limit and 0 < limit < UNSET_MAX_TOKENS]
    return min(stated, default=DEFAULT_MAX_TOKENS)


def _class_names(config: Any, n_classes: int) -> list[str] | None:
    """None for transformers' placeholders. A model that does not pick one class for one text is refused."""
    problem_type = getattr(config, "problem_type", None)
    if problem_type == "multi_label_classification":
        raise ValueError(
            f"This is a multi-label model, for which several classes can hold at once. {_WANTED}"
        )
    if problem_type == "regression" or n_classes == 1:
        raise ValueError(f"This is a regression model, which gives a score and no class. {_WANTED}")
    names = [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(n_classes)]
    if "entailment" in map(str.lower, names):
        raise ValueError(
            f"This is an entailment (zero-shot) model, which takes pairs of texts. {_WANTED} {_OWN_TRACE}"
        )
    are_placeholders = names == [f"LABEL_{index}" for index in range(n_classes)]
    return None if are_placeholders else distinct_names(names)


def _as_layer(tap: Tap, tensor: torch.Tensor) -> _Layer | None:
    """How to read a tensor of the probe call. None unless it has a vector for each text or for each token."""
    if not tensor.is_floating_point() or tensor.ndim not in (2, 3):
        return None
    *leading, width = tensor.shape
    if leading == [PROBE_ROWS]:
        return _Layer(tap, None, width)
    if leading == [PROBE_TOKENS, PROBE_ROWS]:  # as in XLNet
        return _Layer(tap, 0, width)
    if leading[0] == PROBE_ROWS and leading[1] >= PROBE_TOKENS:
        return _Layer(tap, 1, width)
    return None


def _by_name(layers: list[_Layer]) -> dict[str, _Layer]:
    run_again = {layer.tap.layer for layer in layers if layer.tap.call}
    named = {}
    for layer in layers:
        name, _, call = layer.tap
        named[f"{name}#{call + 1}" if name in run_again else name] = layer
    return named
