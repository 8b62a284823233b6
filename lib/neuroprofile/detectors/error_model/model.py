"""`ErrorModel`, the public class. The package's docstring says how the method works."""

import copy
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neuroprofile import display
from neuroprofile.arrays import Array, as_many_as_fit, batches, child_seed, require_finite, sample_rows
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.families import Family, Fill, require_fill
from neuroprofile.changes.kinds import InputKind, kind_for
from neuroprofile.checks import missed_limits, output_indices, require_count, require_number
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.error_model.cross_fitting import N_FOLDS
from neuroprofile.detectors.error_model.encoding import Encoder, Encoding
from neuroprofile.detectors.error_model.examples import Examples, with_copies
from neuroprofile.detectors.error_model.fitted import Fitted
from neuroprofile.detectors.error_model.fitting import fit_and_validate
from neuroprofile.detectors.error_model.regression import MAX_RISK
from neuroprofile.detectors.held_out import UNKNOWN_LABEL, HeldOutRecord, RiskScores
from neuroprofile.detectors.shift import Accuracy, Shift
from neuroprofile.models.classifier import Classifier, known_identity, with_layers, with_some_layers
from neuroprofile.stats.acceptance import fewest_to_show, images_needed
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.storage.archives import opened_archive, save_archive
from neuroprofile.storage.files import PathLike
from neuroprofile.storage.migrations.error_model import to_current
from neuroprofile.trace import Trace, Traceable, joined, require_traceable

FORMAT = "neuroprofile error model"
FORMAT_VERSION = 4
DEFAULT_SIZE = 2000  # transformed copies for each family, or fewer of large inputs
EMBEDDING_SAMPLE_SIZE = 500  # inputs, which is plenty for each layer's mean and spread

InputsAndLabels = tuple[ArrayLike | Array, ArrayLike]


class FallbackWarning(UserWarning):
    """The error model could not beat the network's confidence, so it only calibrates that confidence."""


class ScoredBatch(NamedTuple):
    """The result of `ErrorModel.score_batch`.

    Attributes:
        scores: each input's risk, unfamiliarity and prediction.
        mean_logits: (inputs, classes), centred and averaged over the test-time augmentations.
        trace: of the inputs as given.
    """

    scores: RiskScores
    mean_logits: np.ndarray
    trace: Trace


class ErrorModel(display.Summarised):
    """Estimates the *risk* that a network's prediction is wrong, from its layers, its logits and augmented inputs.

    Args:
        net: a `Classifier`, or anything with a `trace(images)` method. A classifier with `layers=None` is read
            with `layers="auto"`.
        views: the most test-time augmentations to use. Each costs one more forward pass for every image.
        seed: seeds the transformed copies and the folds.
        changes: the families of transformations to learn from, by name. They must keep an input's label. By default
            they are the built-in ones: nine for images, six for text, and none for rows.
        size: the number of transformed copies for each family. By default 2,000, or fewer of large images.
        fill: what a geometric transformation brings in from beyond the border, a number or "reflect". By default a
            plain background is continued, and any other is reflected.

    Example:
        >>> errors = ErrorModel(net).fit(held_out_images, held_out_labels)
        >>> accepted = errors.risk(new_images) <= errors.threshold(max_error=0.05)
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
        if size is not None:
            require_count("size", size)
        if fill is not None:
            require_fill(fill)
        given = {} if changes is None else changes
        if not isinstance(given, Mapping) or not all(isinstance(each, Family) for each in given.values()):
            raise ValueError(f'changes must map names to families, as in {{"blur": Blur()}}: {changes!r}.')
        if UNCHANGED in given:
            raise ValueError(
                f"{UNCHANGED!r} stands for the inputs as given. Give the transformation another name."
            )
        # As plain Python values, which `save` writes as JSON.
        self.net = net
        self.views = int(views)
        self.seed = int(seed)
        self.changes = None if changes is None else {str(name): family for name, family in given.items()}
        self.size = size and int(size)
        self.fill = fill if fill is None or isinstance(fill, str) else float(fill)
        self._fitted: Fitted | None = None

    def fit(
        self,
        images: ArrayLike | Array,
        labels: ArrayLike,
        *,
        train: InputsAndLabels | None = None,
        progress: bool = False,
    ) -> Self:
        """Learn from labelled images that the network was not trained on. A few hundred will do.

        Args:
            images: images (n, height, width, channels) as loaded, a list of texts, or rows (n, features). Duplicates
                are left out, with a warning.
            labels: (images,), the network's output indices.
            train: the network's training images and their labels, which describe each class better.
            progress: show a progress bar.

        Warns:
            FallbackWarning: if the chance of an error is only the network's calibrated confidence.
        """
        with display.progress("error model" if progress else None, 2, "steps") as bar:
            held_out, training = self.examples(images, labels, train=train)
            bar.update()
            self.learn(held_out, training)
            bar.update()
        if self.fallback_:
            warnings.warn(self.fallback_, FallbackWarning, stacklevel=2)
        return self

    def examples(
        self,
        images: ArrayLike | Array,
        labels: ArrayLike,
        *,
        train: InputsAndLabels | None = None,
        traced: Mapping[str, Copies] | None = None,
        train_trace: Trace | None = None,
    ) -> tuple[Examples, Examples | None]:
        """The first half of `fit`: make and trace the examples from the held-out inputs, and from the training inputs.

        An audit has traced much of that already. It gives the held-out inputs and copies of them as `traced`, under
        `UNCHANGED` and by family, and the training inputs' trace as `train_trace`. Since it has checked its inputs
        and left out duplicates too, giving `traced` also skips those steps.
        """
        if train is not None and not (isinstance(train, tuple | list) and len(train) == 2):
            raise ValueError("train must be a pair: (inputs, labels).")
        needs_checks = not traced
        traced = traced or {}
        kind = kind_for(self.net, images)
        net = kind.adapted(self.net)
        inputs = kind.load(images, net)
        if needs_checks:
            _require_enough(len(inputs))
        encoder = self._fit_encoder(
            net, kind.describing(inputs, fill=self.fill), inputs, traced.get(UNCHANGED)
        )
        changes = kind.families if self.changes is None else self.changes
        families = {name: family.fitted_to(inputs) for name, family in changes.items()}
        size = self.size or as_many_as_fit(encoder.kind.shape, DEFAULT_SIZE)

        held_out = _labelled(inputs, labels, encoder)
        training = None
        if train:
            training = _labelled(kind.load(train[0], net), train[1], encoder)
            encoder.kind.require_shape(training.images, "the held-out ones")
        if needs_checks:
            if training:
                encoder.kind.require_scale(training.images, "the held-out ones", labelled=True)
            duplicates = kind.duplicates(held_out, training)
            duplicates.require_unseen(kind.noun)
            held_out = held_out[duplicates.is_kept]
            _require_enough(len(held_out))
            for note in duplicates.notes(kind.noun):
                warnings.warn(note, stacklevel=3)

        seed = child_seed(self.seed, "held-out images")
        examples = with_copies(encoder, held_out, families, size, seed, traced)
        if not training:
            return examples, None
        # Training inputs only help the probes, so their cost is bounded: at most 2 * size of them, however many there
        # are, and half as many copies for each family as the held-out inputs may get.
        rows = sample_rows(training.rows, 2 * size, self.seed)
        clean = Copies.unchanged(training[rows], train_trace and train_trace[rows])
        seed = child_seed(self.seed, "training images")
        return examples, with_copies(
            encoder, training[rows], families, (size + 1) // 2, seed, {UNCHANGED: clean}
        )

    def learn(self, held_out: Examples, training: Examples | None) -> Self:
        """The second half of `fit`, on the result of `examples`."""
        self._fitted = fit_and_validate(held_out, training, self.views, self.seed)
        return self

    def with_fit(self, fitted: Fitted) -> Self:
        """A copy with the same options, which has learnt `fitted`, such as the result of `refitting.refit`."""
        model = copy.copy(self)
        model._fitted = fitted
        return model

    def risk(self, images: ArrayLike | Array) -> np.ndarray:
        """(images,): the probability that each prediction is wrong. For an out-of-distribution image, any is.

        A blank frame, such as that of a covered lens, gets the greatest risk whatever the network makes of it.
        """
        return self._score_all(images).risks

    def accuracy(self, images: ArrayLike | Array) -> Accuracy:
        """Estimate the network's accuracy on images without labels, as a value and the ends of its 95% interval."""
        return self.assess(images)[1]

    def assess(self, images: ArrayLike | Array) -> tuple[np.ndarray, Accuracy]:
        """`risk` and `accuracy` from the same forward passes."""
        scores = self._score_all(images)
        if not len(scores.risks):
            raise ValueError("There are no inputs, so they have no accuracy.")
        return scores.risks, Shift(self.held_out_, scores).accuracy()

    def score_batch(self, batch: np.ndarray, trace: Trace | None = None, first_row: int = 0) -> ScoredBatch:
        """Score a batch of checked inputs, with at most one call to the network.

        Args:
            batch: (inputs, ...), at least one.
            trace: that of `batch`, if it is known already.
            first_row: the number that an error message gives to the first input.
        """
        fitted = self.fitted_
        encoder = fitted.encoder
        untraced = [encoder.kind.augmented(batch, name) for name in fitted.augmentations]
        traces = []
        if trace is None:
            untraced.insert(0, batch)
        else:
            traces.append(trace)
        if untraced:
            traces.append(encoder.net.trace(np.concatenate(untraced)))

        # The inputs as given, followed by all of them under each augmentation.
        stacked = Encoding.joined([encoder.of_trace(each, first_row) for each in traces])
        starts = range(0, len(stacked.logits), len(batch))
        encodings = [stacked.some(slice(start, start + len(batch))) for start in starts]
        own_trace = traces[0][: len(batch)]
        features = fitted.features(encodings, traces)
        scores = fitted.scores(features, own_trace.predictions)
        scores.risks[encoder.kind.are_blank(batch)] = MAX_RISK
        return ScoredBatch(
            scores=scores,
            mean_logits=Encoding.mean(encodings).logits,
            trace=own_trace,
        )

    def threshold(
        self,
        *,
        max_error: float = 0.02,
        max_missed: Mapping[Any, float] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> float:
        """The highest risk to accept, so that at most `max_error` of the accepted predictions are wrong.

        Each limit holds with 95% confidence, and only for images like the held-out ones. If they cannot show it at any
        threshold, the result is 0, with a warning.

        Args:
            max_error: the limit on the error rate among accepted predictions.
            max_missed: for some output indices, the limit on the share of that class's true members that are accepted
                under another class, as in {1: 0.1}.
            class_names: of the outputs in order, so that `max_missed` and the warning can use names.
        """
        require_number("max_error", max_error, above=0, at_most=1)
        held_out = self.held_out_
        if class_names is None:
            class_names = [str(label) for label in range(self.fitted_.encoder.signature.classes)]
        limits = missed_limits(max_missed, class_names)
        if limits and (held_out.labels == UNKNOWN_LABEL).any():
            raise ValueError(
                "max_missed needs the labels of the held-out inputs, which an error model from before release 0.3 "
                "did not keep. Fit it again."
            )
        threshold = held_out.threshold(max_error, limits)
        if not threshold:
            if not held_out.threshold(max_error):
                warnings.warn(_why_no_threshold(self.fitted_, max_error), stacklevel=2)
            for label, limit in limits.items():
                if shortage := _too_few_members(held_out, label, limit, class_names[label]):
                    warnings.warn(shortage, stacklevel=2)
        return threshold

    @property
    def fitted_(self) -> Fitted:
        if self._fitted is None:
            raise ValueError("This ErrorModel is not fitted. Call fit(inputs, labels) first.")
        return self._fitted

    @property
    def held_out_(self) -> HeldOutRecord:
        return self.fitted_.held_out

    @property
    def views_(self) -> list[str]:
        """The names of the test-time augmentations in use, which are those that helped on the held-out images."""
        return list(self.fitted_.augmentations)

    @property
    def validation_(self) -> pd.DataFrame:
        """How the risk and the network's confidence ranked the errors, on the clean images and under each family.

        The columns are change, n, wrong (the error rate), mean_risk, auroc and confidence_auroc. Each image was scored
        by probes and a regression that were fitted without its family and without its original. The
        figures are of the learnt chance of an error without the OOD term, even if they then led to the fallback.
        """
        return self.fitted_.validation.copy()

    @property
    def fallback_(self) -> str | None:
        """Why the chance of an error is only the network's calibrated confidence, or None if it is more."""
        reason = self.fitted_.fallback
        return f"The risk falls back to the model's own confidence, calibrated. {reason}." if reason else None

    def save(self, path: PathLike) -> None:
        """Write an .npz file, which holds no pickle and no image. The families in `changes` are not stored."""
        options = {"views": self.views, "seed": self.seed, "size": self.size, "fill": self.fill}
        save_archive(path, FORMAT, FORMAT_VERSION, {"options": json.dumps(options), **self.fitted_.arrays()})

    @classmethod
    def load(
        cls,
        path: PathLike,
        net: Traceable,
        *,
        held_out_labels: Callable[[], np.ndarray] | None = None,
        usual_inputs: Callable[[], Array] | None = None,
    ) -> Self:
        """Read a file of `save`, from any release. `net` must be the network that it was fitted for.

        Files from before release 0.3 lack the labels of the held-out inputs. `held_out_labels` is then called for them.
        Nor do they say whether the data set has nearly blank inputs, which is then read off the `usual_inputs`.
        """
        with opened_archive(path, FORMAT, FORMAT_VERSION) as stored:
            model = cls(net, **json.loads(str(stored["options"])))
            fitted = Fitted.from_arrays(to_current(stored, held_out_labels), net)
            if usual_inputs and stored["format_version"] < 4:
                kind = fitted.encoder.kind.describing(usual_inputs(), fill=fitted.encoder.kind.fill)
                fitted = fitted._replace(encoder=fitted.encoder._replace(kind=kind))
        net = fitted.encoder.net
        if isinstance(net, Classifier):
            signature = fitted.encoder.signature
            signature.require_identity(known_identity(net), f"the error model in {path}")
            encoder = fitted.encoder._replace(net=with_layers(net, list(signature.layers)))
            fitted = fitted._replace(encoder=encoder)
        model._fitted = fitted
        return model

    def _fit_encoder(self, net: Traceable, kind: InputKind, inputs: Array, clean: Copies | None) -> Encoder:
        """On a sample of the held-out inputs. `clean` has all of them with their trace, if that is known."""
        net = with_some_layers(net) if isinstance(net, Classifier) else net
        rows = sample_rows(
            np.arange(len(inputs)), as_many_as_fit(kind.shape, EMBEDDING_SAMPLE_SIZE), self.seed
        )
        if clean and clean.trace:
            sample = clean.trace[rows]
        else:
            sample = joined([net.trace(inputs[rows[part]]) for part in batches((len(rows), *kind.shape))])
        return Encoder.fit(net, kind, sample, self.seed)

    def _score_all(self, images: ArrayLike | Array) -> RiskScores:
        """Check a user's inputs, and score them a batch at a time."""
        encoder = self.fitted_.encoder
        inputs = encoder.kind.load(images, encoder.net)
        encoder.kind.require_shape(inputs, "the held-out ones")
        encoder.kind.require_scale(inputs, "the held-out ones")
        parts = [RiskScores(risks=np.empty(0), unfamiliarity=np.empty(0), predictions=np.empty(0, int))]
        for rows in encoder.signature.batches(inputs.shape):
            batch = inputs[rows]
            require_finite(batch, "The inputs", rows.start)
            parts.append(self.score_batch(batch, first_row=rows.start).scores)
        return RiskScores.joined(parts)

    def _summary(self) -> dict[str, str]:
        if self._fitted is None:
            return {"views": f"at most {self.views}", "fitted": "no"}
        return {
            "risk": "calibrated confidence" if self.fallback_ else "learnt",
            "views": ", ".join(self.views_) or "none",
            "layers": f"{len(self._fitted.encoder.embeddings):,}",
            "held-out inputs": f"{len(self.held_out_.risks):,}",
            "transformed inputs": f"{self._fitted.validation.n[1:].sum():,}",
        }


def _require_enough(n_held_out: int) -> None:
    if n_held_out < N_FOLDS:
        raise ValueError(
            f"An error model needs at least {N_FOLDS} different held-out inputs, not {n_held_out}."
        )


def _labelled(inputs: Array, labels: ArrayLike, encoder: Encoder) -> Split:
    indices = output_indices(labels, len(inputs), encoder.signature.classes)
    return Split(images=inputs, labels=indices, rows=np.arange(len(inputs)))


def _why_no_threshold(fitted: Fitted, max_error: float) -> str:
    """The warning for a target that the held-out inputs cannot certify, with how many it would take."""
    held_out = fitted.held_out
    n_groups = len(np.unique(held_out.groups))
    unit = "inputs" if n_groups == len(held_out.risks) else "groups"
    advice = "Even the predictions with the lowest risk are wrong too often"
    if n_needed := images_needed(held_out.risks, held_out.wrong, max_error, held_out.groups):
        advice = f"It would take about {n_needed:,} held-out {unit}"
        if not fitted.source:  # a refit sets its threshold on all its inputs
            advice += f", or an audit of {2 * n_needed:,} test {unit}, since an audit holds out half of them"
    return (
        f"The {n_groups:,} held-out {unit} cannot show an error rate of {max_error:g} or less at any "
        f"threshold, so nothing is accepted. {advice}. You can also allow a higher error rate."
    )


def _too_few_members(held_out: HeldOutRecord, label: int, limit: float, name: str) -> str | None:
    """The warning for a class whose held-out inputs cannot certify `limit`, even if none of them is missed."""
    groups = held_out.groups[held_out.labels == label]
    n_groups = len(np.unique(groups))
    n_groups_needed = fewest_to_show(limit)
    if n_groups >= n_groups_needed:
        return None
    unit = "images" if n_groups == len(groups) else "groups"
    # An audit sets its threshold on half of each class.
    return (
        f"The {n_groups:,} held-out {unit} of class {name!r} cannot show that at most {limit:g} of it is missed, "
        f"so nothing is accepted. It would take at least {n_groups_needed:,} held-out {unit}, or an audit with "
        f"{2 * n_groups_needed:,} test {unit} of that class. You can also raise max_missed."
    )
