"""A model made ready for images of one shape."""

import math
import warnings

import numpy as np

from neuroprofile.arrays import MOST_VALUES_HELD
from neuroprofile.models import self_check
from neuroprofile.models.anatomy import Anatomy
from neuroprofile.models.base import Model
from neuroprofile.models.layouts import Layout, ShapeMismatch, layouts_for
from neuroprofile.models.outputs import classifying_output, read_scores
from neuroprofile.models.plan import Plan, Readout, Spot
from neuroprofile.models.survey import Shape, Survey, Tap, probe_images

Layers = str | list[str] | None  # "auto", names, or none
_CONVERT = "Pictures are converted to another size or number of channels by shape= (--set image_shape=H,W,C)."
_FEWEST = 4  # images in a batch, where memory allows: fewer leave the last layers waiting for their weights


class Reader:
    """`plan` says where the model is read, and `batch_size` how many images it takes at a time."""

    def __init__(self, model: Model, image_shape: Shape, layer: str | None, layers: Layers) -> None:
        layout, survey = _surveyed(model, image_shape)
        self_check.require_numbers(model)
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
            self_check.check_first_batch(self._model, self.plan, self._read, batch)
            self._checked = True
        readout = self._read_padded(batch) if self._model.keeps_buffers else self._read(batch)
        self_check.require_own_outputs(self.plan.scores, readout)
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
