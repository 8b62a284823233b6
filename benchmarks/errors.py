"""Wrong or right, and accuracy without labels: the error model against its rivals. See docs/errors.md."""

import argparse
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from _common import after_a_pause
from _rivals import Inputs, tuned_rivals
from _strange_changes import STRANGE
from _subjects import SIZES, Subject, arguments, keep, subjects
from scipy.special import entr, softmax

from neuroprofile import ErrorModel, Monitor
from neuroprofile.arrays import Rows, evenly
from neuroprofile.changes.kinds import AS_GIVEN
from neuroprofile.detectors.error_model.cross_fitting import CrossFit
from neuroprofile.detectors.error_model.encoding import Encoding
from neuroprofile.detectors.error_model.examples import Examples, with_copies
from neuroprofile.detectors.error_model.features import FROM_LOGITS, feature_matrix, feature_names
from neuroprofile.detectors.error_model.fitted import Fitted
from neuroprofile.detectors.error_model.fitting import fit_and_validate
from neuroprofile.detectors.error_model.regression import probability
from neuroprofile.detectors.log_odds import error_log_odds, log_odds_against
from neuroprofile.detectors.shift import Shift
from neuroprofile.images.catalogue import DEFAULT_FAMILIES
from neuroprofile.models.classifier import with_layers
from neuroprofile.stats.detection import auroc, wrong_or_right
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.study.confidence_baselines import confidence, thresholded_accuracy

VIEWS = (0, 1)
Scores = dict[str, np.ndarray]


class Without(Examples):
    """All of some examples but one family's. It shares their features."""

    def __init__(self, whole: Examples, family: str) -> None:
        self._whole, self._kept = whole, whole.families != family
        self.encoder, self.groups, self.inputs = whole.encoder, whole.groups, whole.inputs
        for name in ("originals", "labels", "families", "strengths", "in_sample"):
            setattr(self, name, getattr(whole, name)[self._kept])

    def encoding(self, view: str = AS_GIVEN) -> Encoding:
        return self._whole.encoding(view).some(self._kept)

    def sample_encoding(self, view: str) -> Encoding:
        return self._whole.sample_encoding(view).some(self._kept[self._whole.in_sample])


def main(subject: Subject, options: argparse.Namespace) -> None:
    net, train, size = subject.net, subject.train, SIZES[subject.name]
    began = time.perf_counter()
    held, training = ErrorModel(net, size=size).examples(*_pair(subject.held_out), train=_pair(train))
    print(fit_and_validate(held, training, 1, seed=0).validation.round(4))
    print(f"Fitting with one view took {time.perf_counter() - began:.0f} s.")
    families = {name: family.fitted_to(held.inputs) for name, family in (DEFAULT_FAMILIES | STRANGE).items()}
    judged = with_copies(held.encoder, subject.judged, families, size, 1, {})
    assert training is not None
    scores: list[pd.DataFrame] = []
    batches: list[dict[str, Any]] = []
    # The unchanged images and the strange changes are judged by a fit on all nine families.
    for name in (UNCHANGED, *DEFAULT_FAMILIES):
        rows = (
            judged.families == name
            if name in DEFAULT_FAMILIES
            else ~np.isin(judged.families, [*DEFAULT_FAMILIES])
        )
        fit_on = (
            (Without(held, name), Without(training, name)) if name in DEFAULT_FAMILIES else (held, training)
        )
        fits = {views: fit_and_validate(*fit_on, views, seed=0) for views in VIEWS}
        print(name, {views: fit.fallback or fit.augmentations for views, fit in fits.items()}, flush=True)
        scores.append(pd.DataFrame(_ours(fits, fit_on, judged, rows), np.flatnonzero(rows)))
        batches += _estimates(fits, held, judged, rows)
        if name == UNCHANGED:
            thresholds, cost = pd.DataFrame(_thresholds(fits[1], judged)), _cost(subject, fits)
    table = pd.concat(scores).sort_index().join(pd.DataFrame(_rivals(subject, held, judged)))
    aurocs, accuracy = _aurocs(table, judged), pd.DataFrame(batches)
    for name, result in {
        "aurocs": aurocs,
        "accuracy": accuracy,
        "thresholds": thresholds,
        "cost": cost,
    }.items():
        keep(result, name, subject, options.out)
    shown = (*_summaries(aurocs, accuracy), thresholds, cost)
    print(subject.name, *(each.round(4).to_string() for each in shown), sep="\n\n")


def _ours(
    fits: dict[int, Fitted], fit_on: tuple[Examples, Examples], judged: Examples, rows: np.ndarray
) -> Scores:
    """The risk, the same learner on a part of the evidence, and plain averaging over the same views."""
    logits, scores = judged.encoding().logits[rows], {}
    predictions = logits.argmax(axis=1)
    for views, fit in fits.items():
        columns = _predictors(fit, judged, rows)
        scores[f"risk, views={views}"] = fit.scores(columns, predictions).risks
        seen = np.array(
            [judged.encoding(view).logits[rows] for view in (AS_GIVEN, *fit.augmentations)], float
        )
        if views:
            scores[f"mean confidence, views={views}"] = error_log_odds(*seen)
            scores[f"mean logits, views={views}"] = log_odds_against(seen.mean(axis=0), predictions)
        folds = CrossFit(*fit_on, fit.augmentations, seed=0)
        known, every = folds.features(), np.ones(len(folds.wrong), bool)
        first_of_layers = feature_names(len(fit.probes.gaussians)).index("lda_log_odds")
        for name, part in {
            "logits only": np.s_[:, : len(FROM_LOGITS)],
            "layers only": np.s_[:, first_of_layers:],
        }.items():
            scores[f"{name}, views={views}"] = probability(
                folds.error_weights(known[part], every), columns[part]
            )
    return scores | {"confidence": error_log_odds(logits)}


def _predictors(fit: Fitted, judged: Examples, rows: np.ndarray) -> np.ndarray:
    own, *views = (judged.encoding(view).some(rows) for view in (AS_GIVEN, *fit.augmentations))
    return feature_matrix(own, views, fit.probes)


def _estimates(
    fits: dict[int, Fitted], held: Examples, judged: Examples, rows: np.ndarray
) -> Iterator[dict[str, Any]]:
    """For each family among `rows`: its whole batch, and its mildest, middle and strongest third."""
    known, logits = held.encoding().logits[: len(held.groups)], judged.encoding().logits[rows]
    right, known_wrong = (
        logits.argmax(axis=1) == judged.labels[rows],
        known.argmax(axis=1) != held.labels[: len(known)],
    )
    columns = {views: _predictors(fits[views], judged, rows) for views in VIEWS}
    for family in dict.fromkeys(judged.families[rows].tolist()):
        whole = np.flatnonzero(judged.families[rows] == family)
        kind = "left out" if family in DEFAULT_FAMILIES else "strange" if family in STRANGE else UNCHANGED
        for part, batch in zip(
            ("whole", "mild", "middle", "strong"), (whole, *np.array_split(whole, 3)), strict=True
        ):
            facts = {"kind": kind, "family": family, "part": part, "accuracy": right[batch].mean()}
            yield facts | {"method": "mean confidence", "value": confidence(logits[batch]).mean()}
            for name, sureness in {"ATC, confidence": confidence, "ATC, entropy": _negative_entropy}.items():
                value = thresholded_accuracy(sureness(logits[batch]), sureness(known), 1 - known_wrong.mean())
                yield facts | {"method": name, "value": value}
            for views, own in columns.items():
                scores = fits[views].scores(own[batch], logits[batch].argmax(axis=1))
                estimate = Shift(fits[views].held_out, scores).accuracy()
                yield facts | {"method": f"risk, views={views}"} | estimate._asdict()


def _negative_entropy(logits: np.ndarray) -> np.ndarray:
    return -entr(softmax(logits.astype(float), axis=1)).sum(axis=1)


def _rivals(subject: Subject, held: Examples, judged: Examples) -> Scores:
    """Each is tuned on a sample of all held-out examples, so it has seen the family that it is judged on."""
    net, rows = subject.net, np.array(evenly(range(len(held.labels)), 4000))
    train, sample = net.trace(subject.train.images), Rows(held.inputs, rows)
    wrong = held.encoding().logits[rows].argmax(axis=1) != held.labels[rows]
    # Those with gradients would take longer than all else together.
    rivals = tuned_rivals(
        subject._replace(blocks=[]),
        train,
        Inputs(sample, net.trace(sample)),
        lambda s: auroc(s[~wrong], s[wrong]),
    )
    inputs = Inputs(judged.inputs, net.trace(judged.inputs))
    monitor = Monitor().fit(train, subject.train.labels)
    return {name: score(inputs) for name, score in rivals.items()} | {"monitor": monitor.score(inputs.trace)}


def _aurocs(scores: pd.DataFrame, judged: Examples) -> pd.DataFrame:
    """With paired differences from the risk with no view and with one."""
    wrong = judged.encoding().logits.argmax(axis=1) != judged.labels
    rows = scores.assign(set=judged.families, source=judged.originals, wrong=wrong)
    tables = [
        wrong_or_right(
            rows[rows["set"].isin(names)], detectors=[*scores], mean_of=names, reference=reference, seed=0
        ).assign(kind=kind, reference=reference)
        for reference in ("risk, views=0", "risk, views=1")
        for kind, names in {
            UNCHANGED: [UNCHANGED],
            "left out": [*DEFAULT_FAMILIES],
            "strange": [*STRANGE],
        }.items()
    ]
    return pd.concat(tables)


def _thresholds(fit: Fitted, judged: Examples) -> Iterator[dict[str, Any]]:
    every, unchanged = np.ones(len(judged.labels), bool), judged.families == UNCHANGED
    risks = fit.scores(_predictors(fit, judged, every), judged.labels).risks
    wrong = judged.encoding().logits.argmax(axis=1) != judged.labels
    for max_error in (0.01, 0.02, 0.05):
        for images, rows in {UNCHANGED: unchanged, "changed": ~unchanged}.items():
            accepted = risks[rows] <= fit.held_out.threshold(max_error)
            facts = {
                "accepted": accepted.mean(),
                "wrong": wrong[rows][accepted].sum() / max(1, accepted.sum()),
            }
            yield {"max_error": max_error, "images": images} | facts


def _cost(subject: Subject, fits: dict[int, Fitted]) -> pd.DataFrame:
    """Scoring is timed in turn with a forward pass that reads no further layer."""
    images = subject.judged.images[: 500 if subject.judged.images.shape[1] < 64 else 32]
    forward, rows = partial(with_layers(subject.net, None).trace, images), []
    for views, fit in fits.items():
        errors = ErrorModel(subject.net)
        errors._fitted = fit
        scoring = partial(errors.risk, images)
        rows.append(
            (views, statistics.median(after_a_pause(scoring) / after_a_pause(forward) for _ in range(5)))
        )
    return pd.DataFrame(rows, columns=["views", "forward_passes"])


def _summaries(aurocs: pd.DataFrame, accuracy: pd.DataFrame) -> Iterator[pd.DataFrame]:
    means = aurocs[aurocs["set"] == "mean"]
    yield means.pivot_table("auroc", "detector", "kind").sort_values("left out", ascending=False)
    plain = means[means.detector.isin(["confidence", "mean confidence, views=1", "mean logits, views=1"])]
    yield plain.set_index(["reference", "kind", "detector"])[
        ["difference", "difference_low", "difference_high"]
    ]
    accuracy = accuracy.assign(points=100 * (accuracy.value - accuracy.accuracy).abs())
    yield accuracy[accuracy.part == "whole"].pivot_table("points", "method", "kind")
    own = accuracy.dropna().eval("covered = low <= accuracy <= high").eval("width = high - low")
    yield own.groupby(["method", "kind"]).agg(
        n=("covered", "size"), covered=("covered", "sum"), width=("width", "mean")
    )


def _pair(split: Any) -> tuple[Any, np.ndarray]:
    return split.images, split.labels


if __name__ == "__main__":
    chosen = arguments(__doc__)
    for each in subjects(chosen):
        main(each, chosen)
