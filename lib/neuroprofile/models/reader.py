"""A model made ready for images of one shape."""

import math
import warnings
from collections.abc import Callable

import numpy as np

from neuroprofile.arrays import MOST_VALUES_HELD
from neuroprofile.models.base import (
    Layout,
    Model,
    Plan,
    Readout,
    Scores,
    Shape,
    ShapeMismatch,
    Spot,
    Survey,
    Tap,
    layouts_for,
    probe_images,
)
from neuroprofile.models.inspection import Anatomy, agree, classifying_output, read_scores

Layers = str | list[str] | None  # "auto", names, or none
_CONVERT = "Pictures are converted to another size or number of channels by shape= (--set image_shape=H,W,C)."
_FEWEST = 4  # images in a batch, where memory allows: fewer leave the last layers waiting for their weights


class Reader:
    """`plan` says where the model is read, and `batch_size` how many images it takes at a time."""

    def __init__(self, model: Model, image_shape: Shape, layer: str | None, layers: Layers) -> None:
        layout, survey = _surveyed(model, image_shape)
        require_numbers(model)
        name = classifying_output(survey)
        anatomy = Anatomy(survey, survey.outputs[name], model.channels_first)
        profile = anatomy.output_of(layer) if layer else _feeding_head(anatomy, model)
        head = anatomy.taps[anatomy.head or profile]
        scores = read_scores(name, survey.outputs[name], head, anatomy.taps, anatomy.flow)

        def spot(tap: Tap) -> Spot:
            return Spot(tap, anatomy.taps[tap].shape, anatomy.axes(tap), anatomy.width(tap))

        if layers == "auto":
            names = {tap: anatomy.name(tap) for tap in anatomy.block_ends()}
        else:
            names = {anatomy.output_of(each): each for each in layers or ()}
        spots = {names[tap]: spot(tap) for tap in anatomy.taps if tap in names}
        self.plan = Plan(image_shape, layout, spot(profile), scores, spots)
        self.hidden_layers = anatomy.hidden_layers()
        largest = max(4 * math.prod(image_shape), *(math.prod(seen.shape) for seen in survey.taps.values()))
        self.batch_size = max(1, model.batch_values // largest, min(_FEWEST, MOST_VALUES_HELD // largest))
        self._model, self._read, self._checked = model, model.reader(self.plan), False
        if caveat := scores.caveat():
            warnings.warn(caveat, stacklevel=4)

    def read(self, batch: np.ndarray) -> Readout:
        if not self._checked:
            check_first_batch(self._model, self.plan, self._read, batch)
            self._checked = True
        readout = self._read_padded(batch) if self._model.keeps_buffers else self._read(batch)
        require_own_outputs(self.plan.scores, readout)
        return readout

    def _read_padded(self, batch: np.ndarray) -> Readout:
        """With images repeated up to a round number, of which there are four for each doubling."""
        n, step = len(batch), 2 ** max(0, len(batch).bit_length() - 3)
        if (spare := min(-n % step, self.batch_size - n)) <= 0:
            return self._read(batch)
        *arrays, layers = self._read(np.concatenate([batch, batch[:spare]]))
        profile, logits, output, *layers = (np.asarray(values)[:n] for values in (*arrays, *layers))
        return Readout(profile, logits, output, layers)


def resolved_layer(model: Model, name: str) -> str:
    """The full name of a layer, which may be given by the end of its path, and with the number of a call."""
    known = model.layer_names()
    if not isinstance(name, str):
        raise ValueError(f"A layer is given by its name, not as {name!r}.")
    if name in known:
        return name
    stem, mark, call = name.partition("#")
    matches = [stem] if stem in known else [path for path in known if path.endswith((f"/{stem}", f".{stem}"))]
    if len(matches) != 1:
        problem = "has several layers" if matches else "has no layer"
        raise ValueError(f"The model {problem} named {name!r}. Choose from: {', '.join(matches or known)}.")
    return matches[0] + mark + call


def _feeding_head(anatomy: Anatomy, model: Model) -> Tap:
    try:
        return anatomy.feeding_head()
    except ValueError as error:
        raise ValueError(
            f"{error} Make the head a layer, or name the layer to profile, with --layer (in Python, layer=), from: "
            f"{', '.join(model.layer_names()) or 'none'}."
        ) from None


def _surveyed(model: Model, image_shape: Shape) -> tuple[Layout, Survey]:
    failures = []
    for layout in layouts_for(image_shape, model.input_shape, model.channels_first):
        try:
            return layout, model.survey(probe_images(image_shape), layout)
        except ShapeMismatch as error:
            failures.append(" ".join(str(error).split()))
    raise ShapeMismatch(
        f"The model cannot be called on images of shape {image_shape}: {failures[0][:400]} {_CONVERT}"
    )


# Shares of a tensor's largest value. Another batch size may bring other kernels, and on a GPU coarser ones.
_SAME_CALL, _OTHER_BATCH = 1e-4, 1e-2


def require_numbers(model: Model) -> None:
    """A ReLU or a maximum can turn NaN into 0, so the outputs need not show it."""
    for name, values in model.weights():
        if values.dtype.kind in "fV" and np.isnan(values).any():
            raise ValueError(
                f"The model's weight {name} holds NaN, as after training that diverged. Use an earlier checkpoint."
            )


def check_first_batch(
    model: Model, plan: Plan, read: Callable[[np.ndarray], Readout], batch: np.ndarray
) -> None:
    """An image must get the same answer every time, and whatever else is in its batch."""
    images = np.concatenate([batch[:2], probe_images(plan.image_shape)[:1]])
    first, slack = read(images), 30 * plan.scores.rounding
    if _differ(first, read(images), _SAME_CALL):
        where = _where(model.survey(images, plan.layout), model.survey(images, plan.layout), _SAME_CALL)
        raise ValueError(
            f"The model gives one image different answers on two calls, first {where}. Is dropout or an "
            "augmentation forced on? Let it follow the model's inference mode."
        )
    alike = images[[0] * len(images)]
    if _differ(first, read(alike), _OTHER_BATCH + slack, rows=1):
        where = _where(
            model.survey(images, plan.layout), model.survey(alike, plan.layout), _OTHER_BATCH + slack, 1
        )
        raise ValueError(
            f"The model's answer for an image depends on the others in its batch, first {where}. Is a batch "
            "normalisation forced into training mode, or a softmax taken along the batch? Mend that layer."
        )


def require_own_outputs(scores: Scores, readout: Readout) -> None:
    if scores.final is None:
        return
    own = np.asarray(readout.output, np.float64).reshape(-1, scores.count)
    with np.errstate(invalid="ignore"):
        ours = scores.outputs(np.asarray(readout.logits))
    if not agree(ours, own, scores.rounding):
        raise ValueError(
            f"The model's outputs seemed to come from a {scores.final}, but on these images they are up to "
            f"{np.nanmax(abs(ours - own)):.3g} from one. Make it return its logits, or end it in a plain softmax "
            "or sigmoid."
        )


def _differ(first: Readout, second: Readout, share: float, rows: int | None = None) -> bool:
    pairs = ((first.profile, second.profile), (first.output, second.output))
    return any(_apart(np.asarray(one)[:rows], np.asarray(other)[:rows], share) for one, other in pairs)


def _apart(one: np.ndarray, other: np.ndarray, share: float) -> bool:
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return not np.allclose(one, other, rtol=0, atol=1e-6 + share * largest, equal_nan=True)


def _where(first: Survey, second: Survey, share: float, rows: int | None = None) -> str:
    for tap, seen in first.taps.items():
        if tap in second.taps and _apart(seen.values[:rows], second.taps[tap].values[:rows], share):
            return f"{'before' if tap.side == 'input' else 'in'} the layer {tap.layer!r}"
    return "after its last layer"
