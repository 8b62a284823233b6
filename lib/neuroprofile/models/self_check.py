"""Refusing a model whose trace would be wrong without showing it."""

from collections.abc import Callable

import numpy as np

from neuroprofile.models.base import Model
from neuroprofile.models.outputs import Scores, agree
from neuroprofile.models.plan import Plan, Readout
from neuroprofile.models.survey import Survey, probe_images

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
