"""The probability that a prediction is wrong, learnt from held-out images and changed copies of them."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, Self

import numpy as np
import pandas as pd

from neuroprofile import arrays, display
from neuroprofile.arrays import Array, as_many_as_fit, child_seed, sample_rows
from neuroprofile.changes.catalogue import NATURAL
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.families import Family
from neuroprofile.changes.geometric import Fill, fill_for, require_fill
from neuroprofile.checks import output_indices, require_count, require_number
from neuroprofile.data.arrays import MAX_CHANNELS
from neuroprofile.data.dataset import Split, pixel_range_of, scale_problem
from neuroprofile.data.duplicates import find_duplicates
from neuroprofile.detectors import features
from neuroprofile.detectors.cross_fitting import FOLDS, Examples, Fitted, fit_and_validate, with_copies
from neuroprofile.detectors.features import Embedding, Extractor, Features, Gaussians, Probes
from neuroprofile.detectors.shift import Accuracy, Baseline, Evidence
from neuroprofile.display import Summarised
from neuroprofile.files import PathLike, fields_from, fields_of, opened_archive, save_archive
from neuroprofile.models import classifier
from neuroprofile.models.classifier import Classifier, as_inputs, with_some_layers
from neuroprofile.stats.acceptance import images_needed
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.trace import Signature, Trace, Traceable, joined, require_traceable

FORMAT, FORMAT_VERSION = "neuroprofile error model", 3
Pair = tuple[Any, Any]  # images and labels
_USUAL_SIZE, _MOST_FOR_EMBEDDINGS = 2000, 500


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
            raise ValueError(f'changes must map names to families, as in {{"blur": Blur()}}: {changes!r}.')
        if UNCHANGED in changes:
            raise ValueError(f"{UNCHANGED!r} stands for the images as given. Call the family otherwise.")
        self.net, self.views, self.seed = net, int(views), int(seed)
        self.changes, self.size = {str(name): each for name, each in changes.items()}, size and int(size)
        self.fill = fill if fill is None or isinstance(fill, str) else float(fill)

    def fit(self, images: Any, labels: Any, *, train: Pair | None = None, progress: bool = False) -> Self:
        """Learn from images that the network was not trained on, and labels that are its output indices.

        `train` is the network's training images and labels. They sharpen the picture of each class.
        """
        with display.progress("error model" if progress else None, 2, "steps") as bar:
            examples = self.examples(images, labels, train=train)
            bar.update()
            self.learn(*examples)
            bar.update()
        if self.fallback_:
            warnings.warn(self.fallback_, FallbackWarning, stacklevel=2)
        return self

    def examples(
        self,
        images: Any,
        labels: Any,
        *,
        train: Pair | None = None,
        traced: Mapping[str, Copies] | None = None,
        train_trace: Trace | None = None,
    ) -> tuple[Examples, Examples | None]:
        """The first half of `fit`: the held-out and the training images, each with changed copies.

        What the caller has traced already is not traced again. `traced` has that of the held-out images, unchanged
        and by family, and `train_trace` that of the training images.
        """
        if train is not None and not (isinstance(train, tuple | list) and len(train) == 2):
            raise ValueError("train must be a pair: (images, labels).")
        if len(images := self._as_inputs(images)) < FOLDS and not traced:
            raise ValueError(f"An error model needs at least {FOLDS} held-out images, not {len(images)}.")
        net = with_some_layers(self.net) if isinstance(self.net, Classifier) else self.net
        shape, traced = images.shape[1:], traced or {}
        rows = sample_rows(np.arange(len(images)), as_many_as_fit(shape, _MOST_FOR_EMBEDDINGS), self.seed)
        sample = traced[UNCHANGED].some(rows).trace if traced else None
        sample = sample or joined([net.trace(images[rows[x]]) for x in arrays.batches((len(rows), *shape))])
        fill = fill_for(images) if self.fill is None else self.fill
        extractor = Extractor.fit(net, sample, fill, self.seed)
        families = {name: family.suited(images) for name, family in self.changes.items()}
        size, held = self.size or as_many_as_fit(shape, _USUAL_SIZE), _labelled(images, labels, sample)
        training = _labelled(self._as_inputs(train[0], shape), train[1], sample) if train else None
        if not traced:
            duplicates = find_duplicates(held, training)
            duplicates.require_unseen_images()
            for note in duplicates.notes():
                warnings.warn(note, stacklevel=3)
            held = held[duplicates.is_kept]
        own = with_copies(extractor, held, families, size, child_seed(self.seed, "held-out images"), traced)
        if not training:
            return own, None
        # Training images add little beside many held-out ones, so they get a small share of the passes.
        rows, seed = sample_rows(training.rows, 2 * size, self.seed), child_seed(self.seed, "training images")
        chosen = training[rows]
        traced = {UNCHANGED: Copies.unchanged(chosen, train_trace and train_trace[rows])}
        return own, with_copies(extractor, chosen, families, (size + 1) // 2, seed, traced)

    def learn(self, held: Examples, train: Examples | None) -> Self:
        """The second half of `fit`."""
        self._fit, self._shape = fit_and_validate(held, train, self.views, self.seed), held.images.shape[1:]
        self._pixels = pixel_range_of(held.originals)
        return self

    def risk(self, images: Any) -> np.ndarray:
        """(images,): the probability that each prediction is wrong. For an image of no class, any is."""
        return self._weigh_all(images).risks

    def accuracy(self, images: Any) -> Accuracy:
        """The share of these images that the network gets right, without their labels: value, low and high."""
        return self.assess(images)[1]

    def assess(self, images: Any) -> tuple[np.ndarray, Accuracy]:
        """`risk` and `accuracy`, for the price of one."""
        if not len((evidence := self._weigh_all(images)).risks):
            raise ValueError("There are no images, so they have no accuracy.")
        return evidence.risks, self.baseline_.accuracy(evidence)

    def weigh(
        self, batch: np.ndarray, trace: Trace | None = None, first_row: int = 0
    ) -> tuple[Evidence, np.ndarray, Trace]:
        """With the batch's logits averaged over the views, and its own trace. It calls the network at most once."""
        fit, n = self.fitted_, len(batch)
        untraced = [features.viewed(batch, view, fit.extractor.fill) for view in fit.views]
        untraced, traces = ([batch, *untraced], []) if trace is None else (untraced, [trace])
        if untraced:
            traces.append(fit.extractor.net.trace(np.concatenate(untraced)))
        seen = Features.joined([fit.extractor.of_trace(each, first_row) for each in traces])
        own, *views = (seen.some(slice(start, start + n)) for start in range(0, len(seen.logits), n))
        trace = traces[0][:n]
        evidence = fit.evidence(features.predictors(own, views, fit.probes), trace.predictions)
        return evidence, np.mean([each.logits for each in (own, *views)], axis=0), trace

    def threshold(self, *, max_error: float = 0.02) -> float:
        """Accept predictions whose risk is at most this, and at most `max_error` of those will be wrong.

        That holds only for images like the held-out ones. It is 0, with a warning, if they are too few to show it.
        """
        require_number("max_error", max_error, above=0, at_most=1)
        if not (threshold := (held := self.baseline_).threshold(max_error)):
            needed = images_needed(held.risks, held.wrong, max_error)
            needed = needed and round(needed * len(held.risks) / len(np.unique(held.groups)))
            remedy = "Even the surest are wrong too often"
            if needed:
                remedy = f"It would take about {needed:,}, or an audit of {2 * needed:,} test images"
            found = f"The {len(held.risks):,} held-out images cannot show an error rate of {max_error:g}"
            remedy = f"so nothing is accepted. {remedy}. Or allow more errors."
            warnings.warn(f"{found} or less at any threshold, {remedy}", stacklevel=2)
        return threshold

    @property
    def baseline_(self) -> Baseline:
        return self.fitted_.baseline

    @property
    def views_(self) -> list[str]:
        """Those that helped on the held-out images."""
        return list(self.fitted_.views)

    @property
    def validation_(self) -> pd.DataFrame:
        """A row for each family, judged by a fit that saw neither it nor the source image, but to choose views."""
        return self.fitted_.validation.copy()

    @property
    def fallback_(self) -> str | None:
        """Why the risk is only calibrated confidence, if it is."""
        reason = self.fitted_.fallback
        return f"The error model falls back to calibrated confidence. {reason}." if reason else None

    def save(self, path: PathLike) -> None:
        """An .npz file, whose arrays docs/errors.md lists."""
        extractor, views, probes, weights, strangers, usual, baseline, validation, fallback = self.fitted_
        options = {"views": self.views, "seed": self.seed, "size": self.size, "fill": self.fill}
        facts: dict[str, Any] = {"signature": extractor.signature, "fill": extractor.fill, "views": views}
        facts |= {"fallback": fallback, "validation": validation.to_dict("list")}
        stored: dict[str, Any] = {"options": json.dumps(options), "facts": json.dumps(facts)}
        stored |= {"shape": self._shape, "pixels": self._pixels}
        stored |= {"repair": probes.repair, "probe": probes.classifier, "learner_weights": weights}
        stored |= {"stranger_weights": strangers, "usual": usual}
        record = {f"record_{name}": values for name, values in asdict(baseline).items()}
        for k, layer in enumerate(zip(extractor.embeddings, probes.gaussians, strict=True)):
            stored |= fields_of(layer[0], f"layer_{k}") | fields_of(layer[1], f"layer_{k}")
        save_archive(path, FORMAT, FORMAT_VERSION, stored | record)

    @classmethod
    def load(cls, path: PathLike, net: Traceable) -> Self:
        """`net` must be the network that it was fitted for."""
        with opened_archive(path, FORMAT, FORMAT_VERSION) as stored:
            model, facts = cls(net, **json.loads(str(stored["options"]))), json.loads(str(stored["facts"]))
            model._shape, model._pixels = (tuple(stored[name].tolist()) for name in ("shape", "pixels"))
            signature = Signature(*facts["signature"])
            if isinstance(net, Classifier):
                signature.require_identity(classifier.known_identity(net), f"the error model in {path}")
                net = classifier.with_layers(net, [*signature.layers])
            layers = [f"layer_{k}" for k in range(len(signature.layers) + 1)]
            embeddings = [fields_from(stored, Embedding, layer) for layer in layers]
            gaussians = [fields_from(stored, Gaussians, layer) for layer in layers]
            extractor = Extractor(net, signature, embeddings, facts["fill"])
            rules: Any = Probes(stored["repair"], stored["probe"], gaussians), stored["learner_weights"]
            if stored["format_version"] < 3:
                usual = np.array([stored["record_usual"][-1], stored["record_spread"][-1]])
                later: Any = np.empty(0), usual, Baseline.from_version_2(stored)
            else:
                baseline = Baseline(*(stored[f"record_{each.name}"] for each in fields(Baseline)))
                later = stored["stranger_weights"], stored["usual"], baseline
            validation = pd.DataFrame(facts["validation"])
            later += validation, facts["fallback"]
            model._fit = Fitted._make([extractor, facts["views"], *rules, *later])
        return model

    def _weigh_all(self, images: Any) -> Evidence:
        extractor = self.fitted_.extractor
        images = self._as_inputs(images, self._shape)
        if problem := scale_problem(images, self._pixels, "the held-out ones"):
            raise ValueError(problem)
        parts = [Evidence(np.empty(0), np.empty(0), np.empty(0, int))]
        for part in extractor.signature.batches(images.shape):
            arrays.require_finite(batch := images[part], "Images", part.start)
            parts.append(self.weigh(batch, first_row=part.start)[0])
        return Evidence.joined(parts)

    def _as_inputs(self, images: Any, shape: tuple[int, ...] | None = None) -> Array:
        images = arrays.as_images(as_inputs(self.net, images) if isinstance(self.net, Classifier) else images)
        given = images.shape[1:]
        if len(given) == 3 and given[0] <= MAX_CHANNELS < given[2]:
            raise ValueError(f"Images of shape {given} have their channels first. Put them last.")
        if shape and (*given, 1)[:3] != (*shape, 1)[:3]:
            raise ValueError(f"These images have the shape {given}, but the held-out ones have {shape}.")
        return images

    @property
    def fitted_(self) -> Fitted:
        if not hasattr(self, "_fit"):
            raise ValueError("This ErrorModel is not fitted. Call fit(images, labels) first.")
        return self._fit

    def _summary(self) -> dict[str, str]:
        if not hasattr(self, "_fit"):
            return {"views": f"at most {self.views}", "fitted": "no"}
        return {
            "risk": "calibrated confidence" if self.fallback_ else "learnt",
            "views": ", ".join(self.views_) or "none",
            "layers": f"{len(self._fit.extractor.embeddings):,}",
            "held-out images": f"{len(self._fit.baseline.risks):,}",
            "changed copies": f"{self._fit.validation.n[1:].sum():,}",
        }


def _labelled(images: Array, labels: Any, like: Trace) -> Split:
    return Split(images, output_indices(labels, len(images), like.logits.shape[1]), np.arange(len(images)))
