"""All that an error model has learnt, and the validation that decides whether it is better than confidence."""

import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows, as_images, as_many_as_fit, child_seed, sample_rows
from neuroprofile.changes.catalogue import NATURAL
from neuroprofile.changes.families import Family
from neuroprofile.changes.geometric import Fill, fill_for, require_fill
from neuroprofile.checks import output_indices, require_count, require_number
from neuroprofile.data.arrays import MAX_CHANNELS
from neuroprofile.data.dataset import Split, pixel_range_of, scale_caution
from neuroprofile.detectors.calibration import FEWEST_WRONG, Accuracy, Record
from neuroprofile.detectors.cross_fitting import (
    CONFIDENCE,
    FOLDS,
    UNCHANGED_SHARE,
    Examples,
    Learner,
    Lessons,
    evidence,
    oddness,
)
from neuroprofile.detectors.features import (
    AS_GIVEN,
    VIEWS,
    Gaussians,
    Opinions,
    Reading,
    Sketch,
    Viewer,
    helpful_views,
)
from neuroprofile.display import Summarised
from neuroprofile.files import PathLike, fields_from, fields_of, opened_archive, save_archive
from neuroprofile.models.classifier import Classifier, as_inputs, with_layers, with_some_layers
from neuroprofile.stats.detection import auroc
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.trace import Signature, Trace, Traceable, require_traceable


class Judge(NamedTuple):
    """`fallback` is why the risk is only calibrated confidence, or empty."""

    viewer: Viewer
    views: list[str]
    opinions: Opinions
    learner: Learner
    record: Record
    validation: pd.DataFrame
    fallback: str

    @classmethod
    def fit(cls, held: Examples, train: Examples | None, most_views: int, seed: int) -> "Judge":
        tried = {view: held.trial_logits(view) for view in (AS_GIVEN, *VIEWS)} if most_views else {}
        views = helpful_views(tried, held.trial_labels, most_views)
        lessons = Lessons(held, train, views, seed)
        columns, learn_from = lessons.evidence(), np.ones(len(held.labels), bool)
        risks, odd = lessons.unseen_risk(columns, learn_from), oddness(columns)
        for rows, without in lessons.left_out_in_turn():
            risks[rows] = lessons.unseen_risk(without, ~rows)[rows]
        validation = _validation(held.families, lessons.wrong, risks, columns[:, CONFIDENCE])
        if fallback := _why_not(validation, len(np.unique(held.sources[lessons.wrong]))):
            odd = oddness(Lessons(held, train, [], seed).evidence()) if views else odd
            views, columns, learn_from = [], columns[:, [CONFIDENCE]], lessons.unchanged
            risks = lessons.unseen_risk(columns, learn_from)
        families = [np.flatnonzero(held.families == name) for name in validation.change[1:]]
        record = Record.of(risks, lessons.wrong, odd, families)
        learner = lessons.learner(columns, learn_from)
        return cls(held.viewer, views, lessons.opinions(), learner, record, validation, fallback)

    def risk_and_oddness(self, images: Array) -> tuple[np.ndarray, np.ndarray]:
        risks, odd = np.empty(len(images)), np.empty((len(images), len(self.viewer.sketches)))
        for part in self.viewer.signature.batches(images.shape):
            batch = images[part]
            own = self.viewer.read_batch(batch, AS_GIVEN, part.start)
            risks[part], odd[part] = self.weigh(batch, own, part.start)
        return risks, odd

    def weigh(self, batch: np.ndarray, own: Reading, first_row: int) -> tuple[np.ndarray, np.ndarray]:
        """The risk and the oddness of a batch that has been read as given."""
        views = [self.viewer.read_batch(batch, view, first_row) for view in self.views]
        columns = evidence(own, views, self.opinions)
        return self.learner.risk(columns), oddness(columns)


def _validation(
    families: np.ndarray, wrong: np.ndarray, risks: np.ndarray, doubts: np.ndarray
) -> pd.DataFrame:
    table = []
    for name in dict.fromkeys([UNCHANGED, *families.tolist()]):
        rows = families == name
        aurocs = [auroc(scores[rows & ~wrong], scores[rows & wrong]) for scores in (risks, doubts)]
        table.append((name, int(rows.sum()), wrong[rows].mean(), risks[rows].mean(), *aurocs))
    return pd.DataFrame(table, columns=["change", "n", "wrong", "mean_risk", "auroc", "confidence_auroc"])


def _why_not(validation: pd.DataFrame, n_wrong: int) -> str:
    gains = validation.auroc - validation.confidence_auroc
    if n_wrong < FEWEST_WRONG:
        return f"Only {n_wrong} of the held-out images are ever wrong, changed or not"
    if gains.isna().all():
        return "No family has both right and wrong predictions"
    # An AUROC from few errors, or few right answers, counts for little.
    weights = validation.n * validation.wrong * (1 - validation.wrong)
    weights[0] = min(weights[0], UNCHANGED_SHARE * weights.sum())
    gain = (gains * weights).sum() / weights.sum()
    return "" if gain > 0 else f"In validation its AUROC was {-gain:.3f} under that of the model's confidence"


FEWEST_IMAGES, _USUAL_SIZE, _TRAINING_PER_SIZE = FOLDS, 2000, 2


class FallbackWarning(UserWarning):
    """The error model could not beat the network's confidence, so its risk is that confidence, calibrated."""


class ErrorModel(Summarised):
    """Learns what a wrong prediction looks like in the layers, the logits and a few more forward passes.

    Args:
        net: a `Classifier`, or anything with a `trace(images)` method. A classifier with `layers=None` is read
            with `layers="auto"`.
        views: the most extra forward passes that an image may cost.
        changes: the families to learn from, by name. By default the nine that a camera might cause.
        size: changed copies for each family. By default 2,000, or fewer of large images.
        fill: what a geometric change brings in from outside, a number or "reflect". By default a plain
            background is continued, and any other is reflected.
    """

    def __init__(
        self,
        net: Traceable,
        *,
        views: int = 1,
        seed: int = 0,
        changes: Mapping[str, Family] | None = None,
        size: int | None = None,
        fill: Fill | None = None,
    ) -> None:
        require_traceable(net)
        require_count("views", views, at_least=0)
        require_count("seed", seed, at_least=0)
        require_count("size", _USUAL_SIZE if size is None else size)
        require_fill(0 if fill is None else fill)
        changes = NATURAL if changes is None else changes
        if not isinstance(changes, Mapping) or not all(isinstance(each, Family) for each in changes.values()):
            raise ValueError(
                f'changes must map names to families, such as {{"blur": Blur()}}, not {changes!r}.'
            )
        if UNCHANGED in changes:
            raise ValueError(
                f"The name {UNCHANGED!r} stands for the images as given. Call the family otherwise."
            )
        self.net, self.views, self.seed = net, int(views), int(seed)
        self.changes, self.size = {str(name): each for name, each in changes.items()}, size and int(size)
        self.fill = fill if fill is None or isinstance(fill, str) else float(fill)

    def fit(
        self, images: Any, labels: Any, *, train: tuple[Any, Any] | None = None, progress: bool = False
    ) -> Self:
        """Learn from images that the network was not trained on, and labels that are its output indices.

        `train` is the network's training images and labels. They sharpen the picture of each class.
        """
        held, training = self.examples(images, labels, train=train, progress=progress)
        self._judge = Judge.fit(held, training, self.views, self.seed)
        self._shape = held.images.shape[1:]
        self._pixels = pixel_range_of(Rows(held.images, np.arange(held.n_sources)))
        if self.fallback_:
            warnings.warn(self.fallback_, FallbackWarning, stacklevel=2)
        return self

    def risk(self, images: Any) -> np.ndarray:
        """(images,): the probability that each prediction is wrong."""
        return self._fitted().risk_and_oddness(self._like_the_held_out(images))[0]

    def accuracy(self, images: Any) -> Accuracy:
        """The share of these images that the network gets right, without their labels: value, low and high."""
        return self.assess(images)[1]

    def assess(self, images: Any) -> tuple[np.ndarray, Accuracy]:
        """`risk` and `accuracy`, for the price of one."""
        risks, oddness = self._fitted().risk_and_oddness(self._like_the_held_out(images))
        if len(risks) == 0:
            raise ValueError("There are no images, so they have no accuracy.")
        return risks, self._judge.record.accuracy(risks, oddness)

    def threshold(self, *, max_error: float = 0.02) -> float:
        """Accept predictions whose risk is at most this, and at most `max_error` of those will be wrong.

        That holds for images like the held-out ones. It is 0, with a warning, if they are too few to show it.
        """
        require_number("max_error", max_error, above=0, at_most=1)
        record = self._fitted().record
        if not (threshold := record.threshold(max_error)):
            warnings.warn(
                f"The {len(record.risks):,} held-out images cannot show an error rate of {max_error:g} or less at "
                "any threshold, so nothing is accepted. Fit on more images, or allow more errors.",
                stacklevel=2,
            )
        return threshold

    @property
    def views_(self) -> list[str]:
        """Those that helped on the held-out images."""
        return list(self._fitted().views)

    @property
    def validation_(self) -> pd.DataFrame:
        """A row for each family, judged by a fit that saw neither it nor the source image, but to choose views."""
        return self._fitted().validation.copy()

    @property
    def fallback_(self) -> str | None:
        """Why the risk is only calibrated confidence, if it is."""
        reason = self._fitted().fallback
        return f"The error model falls back to calibrated confidence. {reason}." if reason else None

    def save(self, path: PathLike) -> None:
        arrays = arrays_of(self._fitted())
        options = {"views": self.views, "seed": self.seed, "size": self.size, "fill": self.fill}
        save_archive(
            path,
            FORMAT,
            FORMAT_VERSION,
            arrays | {"options": json.dumps(options), "shape": self._shape, "pixels": self._pixels},
        )

    @classmethod
    def load(cls, path: PathLike, net: Traceable) -> Self:
        """`net` must be the network that it was fitted for."""
        with opened_archive(path, FORMAT, FORMAT_VERSION) as stored:
            model = cls(net, **json.loads(str(stored["options"])))
            model._judge, model._shape = judge_from(stored, net), tuple(stored["shape"].tolist())
            model._pixels = tuple(stored["pixels"].tolist())
        if isinstance(net, Classifier):
            viewer = model._judge.viewer
            viewer.signature.require_identity(net.identity(), f"the error model in {path}")
            model._judge = model._judge._replace(
                viewer=viewer._replace(net=with_layers(net, [*viewer.signature.layers]))
            )
        return model

    def examples(
        self, images: Any, labels: Any, *, train: tuple[Any, Any] | None = None, progress: bool = False
    ) -> tuple[Examples, Examples | None]:
        """What `fit` learns from: the held-out and the training images, each with changed copies."""
        if train is not None and not (isinstance(train, tuple | list) and len(train) == 2):
            raise ValueError("train must be a pair: (images, labels).")
        images = self._as_inputs(images)
        if len(images) < FEWEST_IMAGES:
            raise ValueError(
                f"An error model needs at least {FEWEST_IMAGES} held-out images, not {len(images)}."
            )
        net = with_some_layers(self.net) if isinstance(self.net, Classifier) else self.net
        size, n_classes = (
            self.size or as_many_as_fit(images.shape[1:], _USUAL_SIZE),
            net.trace(images[:1]).logits.shape[1],
        )
        held = _labelled(images, labels, n_classes)
        training = (
            None
            if train is None
            else _labelled(self._as_inputs(train[0], images.shape[1:]), train[1], n_classes)
        )

        def some(split: Split, most: int) -> Split:
            return split[sample_rows(split.rows, most, self.seed)]

        fill = fill_for(images) if self.fill is None else self.fill
        viewer = Viewer.fit(net, some(held, as_many_as_fit(images.shape[1:], 500)).images, fill, self.seed)
        families = {name: family.suited(images) for name, family in self.changes.items()}

        def changed(split: Split, size: int, use: str) -> Examples:
            return Examples(
                viewer, split, families, size, child_seed(self.seed, use), use if progress else None
            )

        # Training images add little beside many held-out ones, so they get a small share of the passes.
        training = some(training, _TRAINING_PER_SIZE * size) if training else None
        lessons = changed(training, (size + 1) // 2, "training images") if training else None
        return changed(held, size, "held-out images"), lessons

    def _like_the_held_out(self, images: Any) -> Array:
        images = self._as_inputs(images, self._shape)
        if caution := scale_caution(images, self._pixels, "the held-out ones"):
            warnings.warn(caution, stacklevel=3)
        return images

    def _as_inputs(self, images: Any, shape: tuple[int, ...] | None = None) -> Array:
        images = as_images(as_inputs(self.net, images) if isinstance(self.net, Classifier) else images)
        given = images.shape[1:]
        if len(given) == 3 and given[0] <= MAX_CHANNELS < given[2]:
            raise ValueError(
                f"Images of shape {given} have their channels first. Pass images.transpose(0, 2, 3, 1)."
            )
        if shape and (*given, 1)[:3] != (*shape, 1)[:3]:
            raise ValueError(f"These images have the shape {given}, but the held-out ones have {shape}.")
        return images

    def _fitted(self) -> Judge:
        if not hasattr(self, "_judge"):
            raise ValueError(
                "This ErrorModel is not fitted. Call fit(held_out_images, held_out_labels) first."
            )
        return self._judge

    def _summary(self) -> dict[str, str]:
        if not hasattr(self, "_judge"):
            return {"views": f"at most {self.views}", "fitted": "no"}
        return {
            "risk": "calibrated confidence" if self.fallback_ else "learnt",
            "views": ", ".join(self.views_) or "none",
            "layers": f"{len(self._judge.viewer.sketches):,}",
            "held-out images": f"{len(self._judge.record.risks):,}",
            "changed copies": f"{self._judge.validation.n[1:].sum():,}",
        }


class Tally:
    """Risks for batches that are traced anyway, one after another, and at the end the accuracy of them all."""

    def __init__(self, model: ErrorModel) -> None:
        self._judge, self._count = model._fitted(), 0
        self._seen: list[tuple[np.ndarray, np.ndarray]] = []

    def risk(self, batch: np.ndarray, trace: Trace) -> np.ndarray:
        own = self._judge.viewer.read_trace(trace, self._count)
        self._seen.append(self._judge.weigh(batch, own, self._count))
        self._count += len(batch)
        return self._seen[-1][0]

    def accuracy(self) -> Accuracy:
        return self._judge.record.accuracy(*map(np.concatenate, zip(*self._seen, strict=True)))


def _labelled(images: Array, labels: Any, n_classes: int) -> Split:
    return Split(images, output_indices(labels, len(images), n_classes), np.arange(len(images)))


FORMAT, FORMAT_VERSION = "neuroprofile error model", 1


def arrays_of(judge: Judge) -> dict[str, Any]:
    viewer, opinions = judge.viewer, judge.opinions
    facts = {
        "signature": viewer.signature,
        "fill": viewer.fill,
        "views": judge.views,
        "fallback": judge.fallback,
        "validation": judge.validation.to_dict("list"),
    }
    arrays = {"facts": json.dumps(facts), "repair": opinions.repair, "probe": opinions.probe}
    for k, (sketch, gaussians) in enumerate(zip(viewer.sketches, opinions.layers, strict=True)):
        arrays |= fields_of(sketch, f"layer_{k}") | fields_of(gaussians, f"layer_{k}")
    return arrays | fields_of(judge.learner, "learner") | fields_of(judge.record, "record")


def judge_from(stored: Mapping[str, np.ndarray], net: Traceable) -> Judge:
    facts = json.loads(str(stored["facts"]))
    signature = Signature(*facts["signature"])
    layers = [f"layer_{k}" for k in range(len(signature.layers) + 1)]
    return Judge(
        Viewer(net, signature, [fields_from(stored, Sketch, name) for name in layers], facts["fill"]),
        facts["views"],
        Opinions(
            stored["repair"], stored["probe"], [fields_from(stored, Gaussians, name) for name in layers]
        ),
        fields_from(stored, Learner, "learner"),
        fields_from(stored, Record, "record"),
        pd.DataFrame(facts["validation"]),
        facts["fallback"],
    )
