"""A model made ready for images of one shape, with the self-check that it is read rightly."""

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from neuroprofile.arrays import MOST_VALUES_HELD
from neuroprofile.models.base import Backend, InputLayout, Readout, TapPlan, agree
from neuroprofile.models.inspection import Architecture, classifying_output, read_scores
from neuroprofile.models.probe import CallFailed, ProbeCall, Shape, probe_images

Layers = str | list[str] | None  # "auto", names, or none
_FEWEST = 4  # images in a batch, where memory allows: fewer leave the last layers waiting for their weights
_COMPARED = 4  # images on which the tapped model must give what the untouched one does
_CONVERT = "Pictures are converted to another size or number of channels by shape= (--set image_shape=H,W,C)."
# No framework has an exception for an input of the wrong size, so only the words of its message tell.
_ABOUT_SIZE = re.compile(
    r"\b((re)?shapes?|sizes?|dim(ension)?s?|channels?|elements|height|width|rank|\dD input|values to unpack)\b",
    re.IGNORECASE,
)
# Faults in a model's own code, whatever they mention, as in "'tuple' object has no attribute 'shape'".
_NEVER_ABOUT_SIZE = (AttributeError, ImportError, KeyError, MemoryError, NameError, TypeError)
# Shares of a tensor's largest value. Another batch size may bring other kernels, and on a GPU coarser ones.
SAME_CALL, _OTHER_BATCH = 1e-4, 1e-2
_SIGMOIDS = (
    "The model gives one sigmoid for each class. The largest is read as its prediction. Probabilities "
    "and confidence are the softmax of the sigmoids' inputs, which sums to 1, and not the model's own."
)


class Reader:
    """`plan` says where the model is read, and `batch_size` how many images it takes at a time."""

    def __init__(self, model: Backend, image_shape: Shape, layer: str | None, layers: Layers) -> None:
        layout, survey = surveyed(model, image_shape)
        for name, values in model.weights():  # a ReLU can turn NaN into 0, so the outputs need not show it
            if values.dtype.kind in "fV" and np.isnan(values).any():
                raise ValueError(f"The model's weight {name} holds NaN. Use an earlier checkpoint.")
        name = classifying_output(survey, first_will_do=model.first_head_will_do)
        anatomy = Architecture(survey, survey.outputs[name], model.channels_first)
        profile = anatomy.output_of(layer) if layer else anatomy.feeding_head(model.layer_names())
        head = anatomy.taps[anatomy.head or profile]
        scores = read_scores(name, survey.outputs[name], head, anatomy.taps, anatomy.flow)
        if layers == "auto":
            names = {tap: anatomy.name(tap) for tap in anatomy.block_ends()}
        else:
            names = {anatomy.output_of(each): each for each in layers or ()}
        spots = {names[tap]: anatomy.spot(tap) for tap in anatomy.taps if tap in names}
        self.plan = TapPlan(image_shape, layout, anatomy.spot(profile), scores, spots)
        self.hidden_layers = anatomy.hidden_layers()
        largest = max(4 * math.prod(image_shape), *(math.prod(seen.shape) for seen in survey.taps.values()))
        self.batch_size = max(1, model.batch_values // largest, min(_FEWEST, MOST_VALUES_HELD // largest))
        self._model, self._read, self._checked = model, model.reader(self.plan), False
        self._untouched: Callable[[np.ndarray], Any] | None = None
        self.has_sigmoids = scores.final == "sigmoid" and scores.count > 1
        if self.has_sigmoids:
            warnings.warn(_SIGMOIDS, stacklevel=4)

    def read(self, batch: np.ndarray) -> Readout:
        if not self._checked:
            self._check(np.concatenate([batch[:2], probe_images(self.plan.image_shape)[:1]]))
            untouched, few = self._model.untouched(self.plan), batch[:_COMPARED]
            if self._model.is_altered_by_taps or _differ(self._read(few).output, untouched(few)).any():
                self._untouched = untouched
            self._checked = True
        readout = self._read_padded(batch) if self._model.keeps_buffers else self._read(batch)
        if (scores := self.plan.scores).final:
            own = np.asarray(readout.output, np.float64).reshape(-1, scores.count)
            with np.errstate(invalid="ignore"):
                ours = scores.outputs(np.asarray(readout.logits))
            if not agree(ours, own, scores.rounding):
                found = f"on these images they are up to {np.nanmax(abs(ours - own)):.3g} from one"
                found = f"The model's outputs seemed to come from a {scores.final}, but {found}."
                raise ValueError(f"{found} Make it return its logits, or end in a plain softmax or sigmoid.")
        if not self._untouched:
            return readout
        own = np.asarray(self._untouched(batch), np.float32)
        worked_back = replace(scores, before=None).logits(own, np)
        logits = np.where(_differ(readout.output, own)[:, None], worked_back, readout.logits)
        return readout._replace(logits=logits, output=own)

    def _read_padded(self, batch: np.ndarray) -> Readout:
        """With images repeated up to a round number, of which there are four for each doubling."""
        n, step = len(batch), 2 ** max(0, len(batch).bit_length() - 3)
        if (spare := min(-n % step, self.batch_size - n)) <= 0:
            return self._read(batch)
        *arrays, layers = self._read(np.concatenate([batch, batch[:spare]]))
        profile, logits, output, *layers = (np.asarray(values)[:n] for values in (*arrays, *layers))
        return Readout(profile, logits, output, layers)

    def _check(self, images: np.ndarray) -> None:
        """An image must get the same answer every time, and whatever else is in its batch."""
        first = self._read(images)

        def difference(others: np.ndarray, share: float, rows: int | None) -> str | None:
            def apart(one: np.ndarray, other: np.ndarray) -> bool:
                one, other = np.asarray(one)[:rows], np.asarray(other)[:rows]
                largest = np.abs(one[np.isfinite(one)]).max(initial=0)
                return not np.allclose(one, other, rtol=0, atol=1e-6 + share * largest, equal_nan=True)

            second = self._read(others)
            if not (apart(first.profile, second.profile) or apart(first.output, second.output)):
                return None
            before, after = (self._model.survey(batch, self.plan.layout).taps for batch in (images, others))
            for tap, seen in before.items():
                if tap in after and apart(seen.values, after[tap].values):
                    return f"{'before' if tap.side == 'input' else 'in'} the layer {tap.layer!r}"
            return "after its last layer"

        if where := difference(images, SAME_CALL, None):
            found = f"The model gives one image different answers on two calls, first {where}."
            raise ValueError(f"{found} Is dropout or an augmentation forced on? Mend that layer.")
        if where := difference(images[[0] * len(images)], _OTHER_BATCH + 30 * self.plan.scores.rounding, 1):
            found = f"The model's answer for an image depends on the others in its batch, first {where}."
            raise ValueError(f"{found} Is a batch normalisation training, or a softmax along the batch?")


def _differ(tapped: Any, own: Any) -> np.ndarray:
    """A flag for each image whose outputs lie further apart than another order of summing explains."""
    tapped, own = (np.asarray(each, np.float64).reshape(len(own), -1) for each in (tapped, own))
    return abs(tapped - own).max(axis=1) > SAME_CALL * abs(own).max(axis=1)


def surveyed(model: Backend, image_shape: Shape) -> tuple[InputLayout, ProbeCall]:
    """The first layout in which the model takes such images, and its watched call on the probes."""
    layouts = layouts_for(model, image_shape)
    if not layouts:
        problem = f"takes inputs of shape {model.input_shape}, but the images have shape {image_shape}."
        raise CallFailed(f"The model {problem} {_CONVERT}")
    errors = []
    for layout in layouts:
        try:
            return layout, model.survey(probe_images(image_shape), layout)
        except CallFailed as failure:
            errors.append(failure.__cause__ or failure)
    # A wrong layout fails on its size before it reaches the model's real fault, so any other error comes first.
    for error in errors:
        if not _may_be_about_size(model, error):
            raise CallFailed(
                f"The model fails when it is called on a batch of images. Check that it runs by itself, "
                f"with the batch as its only input. Its error was {_described(error)}"
            ) from error
    problem = f"cannot be called on images of shape {image_shape}: {_described(errors[0])}"
    raise CallFailed(f"The model {problem} {_CONVERT}") from errors[0]


def _may_be_about_size(model: Backend, error: BaseException) -> bool:
    """Whether images of another size might avoid this error, given that they fit the model's declared input."""
    takes_one_size = model.input_shape is not None and None not in model.input_shape
    if takes_one_size or isinstance(error, _NEVER_ABOUT_SIZE):
        return False
    return _ABOUT_SIZE.search(_described(error)) is not None


def _described(error: BaseException) -> str:
    """An error's kind and message on one line, without the arguments' shapes and the stack that Keras adds."""
    message = str(error).partition("Arguments received by")[0]
    message = re.sub(r"\x1b\[\d+m", "", message)  # Keras's bold type
    message = re.sub(r'(?m)^ *File ".*$', "", message)
    return f"{type(error).__name__}: {' '.join(message.split())[:400]}"


def layouts_for(model: Backend, image_shape: Shape) -> list[InputLayout]:
    """The ways to hand such images to the model that fit its declared input, likeliest first."""
    wanted, size, options = model.input_shape, math.prod(image_shape), [InputLayout(image_shape)]
    if len(image_shape) == 3:
        height, width, channels = image_shape
        move = model.channels_first and not height <= 4 < channels  # unless they are first already
        options.insert(0 if move else 1, InputLayout((channels, height, width), True))
        options += [InputLayout((size,), move), *[InputLayout((height, width))] * (channels == 1)]
    elif len(image_shape) == 2:
        options += [InputLayout((size,)), InputLayout((*image_shape, 1))]
        options.insert(0 if model.channels_first else 3, InputLayout((1, *image_shape)))
    elif wanted and None not in wanted and math.prod(filter(None, wanted)) == size:
        options.append(InputLayout(tuple(filter(None, wanted))))
    if wanted is None:
        return options
    alike = (each for each in options if len(each.shape) == len(wanted))
    return [each for each in alike if all(w in (None, s) for s, w in zip(each.shape, wanted, strict=True))]


def resolved_layer(model: Backend, name: str) -> str:
    """The full name of a layer, which may be given by the end of its path, and with the number of a call."""
    if not isinstance(name, str):
        raise ValueError(f"A layer is given by its name, not as {name!r}.")
    if name in (known := model.layer_names()):
        return name
    stem, mark, call = name.partition("#")
    matches = [stem] if stem in known else [path for path in known if path.endswith((f"/{stem}", f".{stem}"))]
    if len(matches) != 1:
        problem = "has several layers" if matches else "has no layer"
        raise ValueError(f"The model {problem} named {name!r}. Choose from: {', '.join(matches or known)}.")
    return matches[0] + mark + call
