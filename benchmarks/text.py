"""How well the risk finds the errors of text classifiers, and their out-of-scope queries, beside the baselines.

Sentiment: DistilBERT's error model is fitted on SST-2's dev split and half of its test split. It is judged on the other
half, on corruptions of that half which it has never seen, and on tweets. Intents: MiniLM gets a linear head for
CLINC150. Its error model is fitted on the validation split, with no out-of-scope query, and judged on the test split.

With --design, everything is judged on other data, and with other corruptions. Use only that to try out a change.
Intervals are 95% bootstrap intervals over the judged texts, paired for differences. They leave out the variation of the
fit itself, which --seed shows.
"""

import argparse
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from _text_corruptions import FOR_DESIGN, FOR_REPORT, corrupted
from _text_subjects import DISTILBERT, Labelled, clinc, intent_classifier, sst_2, tweets

from neuroprofile import Classifier, ErrorModel, ProfileModel
from neuroprofile.stats.detection import DRAWS, apfd, aurc, auroc
from neuroprofile.stats.estimates import Estimate
from neuroprofile.text.synthetic import random_words

MAX_ERROR = 0.02  # the target error rate among accepted predictions
MIN_LEAD = 0.03  # of the risk's AUROC over confidence's, on unseen corruptions
MAX_LET_THROUGH_RATIO = 0.5  # the out-of-scope queries that the risk accepts, over those that confidence does
N_RANDOM_TEXTS = 500
UNSEEN = "unseen corruptions, mean"
MAHALANOBIS = "Mahalanobis (unfamiliarity)"
SCORES = ("risk", "confidence", MAHALANOBIS, "paper's distance")
METRICS: Mapping[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "AUROC": lambda scores, wrong: auroc(scores[~wrong], scores[wrong]),
    "AURC": aurc,
    "APFD": apfd,
}


class Detectors(NamedTuple):
    """A classifier, with the error model and the paper's histograms that were fitted for it."""

    net: Classifier
    errors: ErrorModel
    histograms: ProfileModel

    @classmethod
    def fit(cls, net: Classifier, held_out: Labelled, train: Labelled, seed: int) -> "Detectors":
        """Only the histograms get the training texts."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Left out")  # a few duplicates
            errors = ErrorModel(net, seed=seed).fit(*held_out)
        return cls(net, errors, ProfileModel().fit(net.trace(train.texts).activations, train.labels))

    def scores(self, judged: Labelled) -> pd.DataFrame:
        """A row for each text, with `wrong` and the `SCORES`. Each is higher for more suspect texts."""
        scored = self.errors.score_batch(judged.texts)
        trace = scored.trace
        return pd.DataFrame(
            {
                "wrong": trace.predictions != judged.labels,
                "risk": scored.scores.risks,
                "confidence": -trace.probabilities.max(axis=1),
                MAHALANOBIS: scored.scores.unfamiliarity,
                "paper's distance": self.histograms.distance(trace.activations, trace.predictions),
            }
        )


def resamples(n_rows: int, seed: int = 0) -> np.ndarray:
    """(1 + DRAWS, rows): all rows, and then the bootstrap's draws. Sets of one size get the same draws."""
    return np.vstack([np.arange(n_rows), np.random.default_rng(seed).integers(n_rows, size=(DRAWS, n_rows))])


def estimate(values: np.ndarray) -> Estimate:
    """From a figure's value under each of the `resamples`."""
    return Estimate(values[0], *np.percentile(values[1:], [2.5, 97.5]))


def shown(figure: Estimate, sign: str = "") -> str:
    return f"{figure.value:{sign}.3f} ({figure.low:{sign}.3f} to {figure.high:{sign}.3f})"


def resampled_metrics(scores: pd.DataFrame) -> pd.DataFrame:
    """A column for each metric and score, and a row for each of the `resamples`."""
    wrong = scores.wrong.to_numpy()
    draws = resamples(len(scores))
    columns = {}
    for score in SCORES:
        values = scores[score].to_numpy()
        for name, metric in METRICS.items():
            columns[name, score] = [metric(values[rows], wrong[rows]) for rows in draws]
    return pd.DataFrame(columns)


def sentiment(*, design: bool = False, seed: int = 0) -> dict[str, Estimate]:
    """Print the tables, and return the risk's lead over confidence in AUROC, by set."""
    first_half, second_half = sst_2("test").halves()
    held_out = sst_2("dev") if design else sst_2("dev").and_also(first_half)
    clean = first_half if design else second_half
    corruptions = FOR_DESIGN if design else FOR_REPORT
    detectors = Detectors.fit(Classifier(f"hf:{DISTILBERT}"), held_out, sst_2("train"), seed)

    sets = {"clean": clean, "tweets": tweets("val" if design else "test")}
    for number, (name, edit) in enumerate(corruptions.items()):
        sets[name] = clean._replace(texts=np.array(corrupted(clean.texts, edit, seed=number), object))
    scores = {name: detectors.scores(each) for name, each in sets.items()}
    metrics = {name: resampled_metrics(each) for name, each in scores.items()}
    # A sentence is drawn together with all its corruptions, since those sets get the same draws.
    metrics[UNSEEN] = pd.concat([metrics[name] for name in corruptions]).groupby(level=0).mean()

    print(f"\nDistilBERT on SST-2, with an error model that is fitted on {len(held_out.texts):,} sentences")
    for name, each in scores.items():
        print(f"{name}: {len(each):,} texts, accuracy {1 - each.wrong.mean():.3f}")
    for metric in METRICS:
        table = {}
        for name, each in metrics.items():
            values = each[metric]
            table[name] = {score: shown(estimate(values[score].to_numpy())) for score in SCORES}
            table[name]["risk - confidence"] = shown(
                estimate((values.risk - values.confidence).to_numpy()), "+"
            )
        print(f"\n{metric} for errors\n{pd.DataFrame(table).T.to_string()}")

    # No prediction for random words is right, so their labels do not matter.
    made_up = Labelled(random_words(clean.texts, N_RANDOM_TEXTS, seed=0), np.zeros(N_RANDOM_TEXTS, int))
    print("\nTexts of random words as the out-of-scope ones")
    show_rejection(
        scores["clean"], detectors.scores(made_up), detectors.errors.threshold(max_error=MAX_ERROR)
    )

    return {
        name: estimate((each["AUROC"].risk - each["AUROC"].confidence).to_numpy())
        for name, each in metrics.items()
    }


def intents(*, design: bool = False, seed: int = 0) -> dict[str, Estimate]:
    """Print the table, and return the risk's row of it."""
    train = clinc("train")
    held_out, in_scope = clinc("val").halves() if design else (clinc("val"), clinc("test"))
    out_of_scope = clinc("oos_val").and_also(clinc("oos_train")) if design else clinc("oos_test")
    detectors = Detectors.fit(intent_classifier(train), held_out, train, seed)
    inside = detectors.scores(in_scope)
    print(
        f"\nMiniLM on CLINC150: {len(inside):,} in-scope queries, accuracy {1 - inside.wrong.mean():.3f}, "
        f"and {len(out_of_scope.texts):,} out-of-scope queries"
    )
    threshold = detectors.errors.threshold(max_error=MAX_ERROR)
    return show_rejection(inside, detectors.scores(out_of_scope), threshold)


def show_rejection(inside: pd.DataFrame, outside: pd.DataFrame, threshold: float) -> dict[str, Estimate]:
    """Print what the risk accepts under `threshold`, and each baseline at the same coverage. Return the risk's row."""
    if not threshold:
        print(f"No threshold is certified for an error rate of {MAX_ERROR:.0%}.")
        return {}
    draws = zip(resamples(len(inside)), resamples(len(outside), seed=1), strict=True)
    figures = pd.DataFrame(
        [rejection(inside.iloc[some], outside.iloc[others], threshold) for some, others in draws]
    )
    estimates = {
        score: {name: estimate(figures[score, name].to_numpy()) for each, name in figures if each == score}
        for score in SCORES
    }
    table = pd.DataFrame(
        {score: {name: shown(each) for name, each in row.items()} for score, row in estimates.items()}
    )
    print(f"At the threshold for an error rate of {MAX_ERROR:.0%}\n{table.T.to_string()}")
    return estimates["risk"]


def rejection(inside: pd.DataFrame, outside: pd.DataFrame, threshold: float) -> dict[tuple[str, str], float]:
    """By score and figure. Each baseline's threshold is set on `inside` itself, to match the risk's coverage."""
    n_accepted = int((inside.risk <= threshold).sum())
    limits = {score: np.sort(inside[score])[n_accepted - 1] for score in SCORES} | {"risk": threshold}
    let_through = {score: (outside[score] <= limit).mean() for score, limit in limits.items()}
    figures = {}
    for score, limit in limits.items():
        is_accepted = inside[score].to_numpy() <= limit
        figures[score, "in-scope coverage"] = is_accepted.mean()
        figures[score, "error rate among accepted"] = inside.wrong.to_numpy()[is_accepted].mean()
        figures[score, "out-of-scope recall"] = 1 - let_through[score]
        figures[score, "let through, over confidence's"] = let_through[score] / let_through["confidence"]
    return figures


def show_target(target: str, figure: Estimate, is_met: bool) -> None:
    print(f"{'Met' if is_met else 'MISSED'}: {target}: {shown(figure)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--design", action="store_true", help="judge on the data for design")
    parser.add_argument("--seed", type=int, default=0, help="that of the error models")
    parser.add_argument("--only", choices=["sentiment", "intents"])
    options = parser.parse_args()

    if options.only != "intents":
        leads = sentiment(design=options.design, seed=options.seed)
        target = f"the risk leads confidence by {MIN_LEAD} AUROC on unseen corruptions"
        show_target(target, leads[UNSEEN], leads[UNSEEN].value >= MIN_LEAD)
        for name in ("clean", "tweets"):
            show_target(f"the risk is not significantly behind ({name})", leads[name], leads[name].high >= 0)
    if options.only != "sentiment":
        figures = intents(design=options.design, seed=options.seed)
        ratio = figures.get("let through, over confidence's", Estimate())
        target = "the risk lets through half as many out-of-scope queries as confidence"
        show_target(target, ratio, ratio.value <= MAX_LET_THROUGH_RATIO)


if __name__ == "__main__":
    main()
