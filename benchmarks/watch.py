"""The watch on clean and shifted streams, with and without labels. docs/guarantees.md has the results.

Every stream comes from images that played no part in the design. The first run takes half an hour to score them.
"""

import argparse
import tracemalloc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _common import timed
from _streams import STREAM_LENGTH, Deployment, deployments, simulated
from ppi_py import ppi_mean_ci
from scipy.stats import binomtest

from neuroprofile.serving.score_log import LOGGED
from neuroprofile.serving.watch import Watch
from neuroprofile.serving.watch.replay import replayed, rows_until_alarm
from neuroprofile.serving.watch.stream import CLASS_SHARES
from neuroprofile.serving.watch.thresholds import Thresholds

FOLDER = Path("runs/streams")
N_SHUFFLES = 10
N_USUAL_BEFORE = 200
LABEL_DELAY = 100
N_LABELS = 100
N_DRAWS = 200
N_LONG_STREAMS = 60
LONG = 10_000
N_FRAMES = 5  # of each image, in a video


def new_watch(deployment: Deployment, **options: Any) -> Watch:
    names = [str(label) for label in range(deployment.n_classes)]
    return Watch(Thresholds(deployment.held_out, deployment.max_error), names, **options)


def drawn(rows: pd.DataFrame, n: int, seed: Any) -> pd.DataFrame:
    """`n` rows in a random order. None comes again before all have come."""
    generator = np.random.default_rng(seed)
    order = np.concatenate([generator.permutation(len(rows)) for _ in range(1 + n // len(rows))])
    return rows.iloc[order[:n]].reset_index(drop=True)


def oracle_coverage(rows: pd.DataFrame, max_error: float) -> float:
    """That of the best threshold, for someone who knows every label."""
    error_rates = rows.sort_values("risk").wrong.expanding().mean().to_numpy()
    return np.max(np.flatnonzero(error_rates <= max_error) + 1, initial=0) / len(rows)


def excess_errors(played: pd.DataFrame, max_error: float) -> float:
    """The wrong predictions that were accepted, beyond 1.5 times the target's share of those accepted."""
    return played.wrong[played.accepted].sum() - 1.5 * max_error * played.accepted.sum()


def one_shift(deployment: Deployment, rows: pd.DataFrame, seed: int) -> dict[str, float]:
    """A shifted stream after usual inputs: without labels and then recovering, with labels, and adapting."""
    before = drawn(deployment.usual, N_USUAL_BEFORE, [seed, 0])
    stream = drawn(rows, 2 * STREAM_LENGTH, [seed, 1])
    watches = [new_watch(deployment, seed=seed, on_alarm=rule) for rule in ("reject", "reject", "adapt")]
    for watch in watches:
        watch.add(before)
    unlabelled = replayed(watches[0], stream[:STREAM_LENGTH])
    recovering = replayed(watches[0], drawn(deployment.usual, STREAM_LENGTH, [seed, 2]))
    labelled = replayed(watches[1], stream, LABEL_DELAY)
    adapted = replayed(watches[2], stream[:STREAM_LENGTH])

    is_closing = ~unlabelled.alarm.isin(["", CLASS_SHARES])
    with_enough_labels = labelled[labelled.spot_check.cumsum().shift(LABEL_DELAY + 25) >= N_LABELS]
    halves = (labelled[:STREAM_LENGTH], labelled[STREAM_LENGTH:])
    return {
        "alarm_after": rows_until_alarm(unlabelled) or STREAM_LENGTH,
        "alarm_ends": (is_closing.astype(int).diff() < 0).sum(),
        "recovers_after": (~recovering.alarm.isin(["", CLASS_SHARES])).cummin().sum(),
        "wrongly_accepted": unlabelled.wrong[unlabelled.accepted].sum(),
        "excess": excess_errors(unlabelled, deployment.max_error),
        "excess_labelled": max(excess_errors(half, deployment.max_error) for half in halves),
        "coverage_labelled": with_enough_labels.accepted.mean(),
        "wrong_labelled": (with_enough_labels.accepted & with_enough_labels.wrong).mean(),
        "coverage_adapted": adapted.accepted.mean(),
        "wrong_adapted": (adapted.accepted & adapted.wrong).mean(),
    }


def shifts(models: Sequence[Deployment]) -> pd.DataFrame:
    """A row for each shifted stream, with the means over its shuffles and the worst excess of errors."""
    table = {}
    for model in models:
        threshold = model.held_out.threshold(model.max_error)
        for name, rows in model.shifted.items():
            runs = pd.DataFrame([one_shift(model, rows, seed) for seed in range(N_SHUFFLES)])
            row = runs.mean()
            for rule in ("labelled", "adapted"):  # among accepted predictions
                row[f"wrong_{rule}"] /= row[f"coverage_{rule}"] or np.nan
            table[model.name, name] = {
                "accuracy": 1 - rows.wrong.mean(),
                "wrong_fixed": rows.wrong[rows.risk <= threshold].mean(),
                **row,
                "worst_excess": runs.excess.max(),
                "worst_excess_labelled": runs.excess_labelled.max(),
                "oracle": oracle_coverage(rows, model.max_error),
            }
    return pd.DataFrame(table).T


def clean_streams(models: Sequence[Deployment]) -> pd.DataFrame:
    """How many long streams raise a false alarm. A simulated one has its own held-out inputs each time."""
    resnet = models[0]
    results: dict[str, list[dict[str, float]]] = {}
    for seed in range(N_LONG_STREAMS):
        streams = {
            "ResNet-20": (resnet, 1),
            "ResNet-20, video": (resnet, N_FRAMES),
            "100 classes": (simulated(100, seed), 1),
            "1,000 classes": (simulated(1000, seed), 1),
        }
        for name, (model, n_frames) in streams.items():
            scenes = model.usual.sample(LONG // n_frames, replace=True, random_state=seed)
            stream = scenes.iloc[np.arange(LONG) // n_frames]
            watch = new_watch(model, seed=seed)
            tables: list[pd.DataFrame] = []
            for start in range(0, LONG, 4 * LABEL_DELAY):
                if tables:
                    watch.add_labels(tables[-1][tables[-1].spot_check])
                tables.append(watch.add(stream.iloc[start : start + 4 * LABEL_DELAY]))
            played = pd.concat(tables)
            # The history could miss a short alarm, which would still have closed the watch for a while.
            was_closed = played.accepted.rolling(100 * n_frames).sum().min() == 0
            figures = {
                "false_alarm": float(watch.history.alarm.any() or was_closed),
                "coverage": played.accepted.mean(),
                "wrong": played.wrong[played.accepted].mean(),
            }
            results.setdefault(name, []).append(figures)
    return pd.DataFrame({name: pd.DataFrame(runs).mean() for name, runs in results.items()}).T


def intervals(models: Sequence[Deployment], seeds: range = range(N_DRAWS)) -> pd.DataFrame:
    """The accuracy's interval from 100 labels of a batch, beside ppi_py's and Wilson's."""
    table = {}
    for model in models:
        for name, rows in ({"clean": model.usual} | model.shifted).items():
            batch = rows.sample(min(len(rows), STREAM_LENGTH), random_state=0)
            truth = 1 - batch.wrong.mean()
            draws = pd.DataFrame([_one_draw(model, batch, seed) for seed in seeds])
            row = {}
            for method in draws:
                low, high = np.array(draws[method].tolist()).T
                row[f"{method}_holds"] = np.mean((low <= truth) & (truth <= high))
                row[f"{method}_width"] = np.mean(high - low)
            for n in (N_LABELS, 2 * N_LABELS):
                wilson = binomtest(round(n * truth), n).proportion_ci(method="wilson")
                row[f"wilson_{n}_width"] = wilson.high - wilson.low
            table[model.name, name] = row
    return pd.DataFrame(table).T


def _one_draw(model: Deployment, batch: pd.DataFrame, seed: int) -> dict[str, tuple[float, float]]:
    batch = batch.sample(frac=1, random_state=seed)
    watch = new_watch(model, spot_check_rate=N_LABELS / len(batch), seed=seed)
    table = watch.add(batch)
    watch.add_labels(table[table.spot_check])
    # PPI++ gets as many labels, chosen uniformly, and the same risks as its predictions.
    is_right = 1.0 - batch.wrong.to_numpy()
    predicted = 1 - batch.risk.to_numpy()
    low, high = ppi_mean_ci(is_right[:N_LABELS], predicted[:N_LABELS], predicted[N_LABELS:], alpha=0.05)
    return {"watch": watch.status().accuracy[1:], "ppi": (float(low[0]), float(high[0]))}


def costs(model: Deployment) -> dict[str, float]:
    """The time of `add`, and the memory that a watch holds after many rows."""
    log = model.usual[list(LOGGED)]
    single_rows = [log.iloc[row : row + 1] for row in range(1000)]
    watch = new_watch(model)
    one_row, _ = timed(lambda: [watch.add(row) for row in single_rows])
    batch = drawn(log, LONG, 0)
    bulk, _ = timed(lambda: watch.add(batch))
    figures = {
        "ms for one row": one_row / len(single_rows) * 1e3,
        "microseconds a row in bulk": bulk / LONG * 1e6,
    }

    tracemalloc.start()
    watch = new_watch(model)
    for n_calls in range(1, 101):
        watch.add(batch)
        if n_calls in (10, 100):
            figures[f"kB after {n_calls * LONG:,} rows"] = tracemalloc.get_traced_memory()[0] / 1e3
    tracemalloc.stop()
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the scores are kept between runs")
    parser.add_argument(
        "--design", action="store_true", help="leave the images that are reported on untouched"
    )
    options = parser.parse_args()
    all_models = list(deployments(options.folder, design=options.design))
    for measure in (shifts, intervals, clean_streams):
        print(measure(all_models).round(3).to_string(), flush=True)
    print(costs(all_models[0]))
