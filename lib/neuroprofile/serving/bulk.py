"""`neuroprofile score`: a whole folder, listing or file of images, in this process or on Dask workers."""

import pickle
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import evenly
from neuroprofile.checks import needing
from neuroprofile.detectors.held_out import RiskScores
from neuroprofile.detectors.shift import Accuracy, Shift
from neuroprofile.display import printable
from neuroprofile.models.opening import model_file
from neuroprofile.serving.folder import ModelFolder
from neuroprofile.serving.score_log import LOGGED, read_score_log
from neuroprofile.serving.scoring import MAX_ERROR, Scored, Scorer
from neuroprofile.serving.watch.batch import judge_batch
from neuroprofile.storage.files import digest

Batch = tuple[
    Scored | None, list[str]
]  # the scores, if any picture could be read, and why the others could not
# From all over a set, to check their scale before the long work. `Scorer.read` uses no more..
_CHECKED_PICTURES = 64
_LOADING = threading.Lock()  # so that the threads of a worker load the model only once


class Job(NamedTuple):
    """What a worker needs to load the audit, and to know that it has loaded the same as the command did.

    `folder_class` opens `folder`. `model` is where to look for the model, if not where the folder says.
    `results_hash` is the manifest's, and `code_hash` that of the file which builds the model, if it is Python code.
    """

    folder_class: type[ModelFolder]
    folder: Path
    trust: bool
    model: str | None
    results_hash: str
    code_hash: str | None

    @classmethod
    def of(cls, run: ModelFolder, model: str | None) -> "Job":
        """The job of scoring with this folder, as it is now."""
        return cls(
            folder_class=type(run),
            folder=run.folder,
            trust=run.trust,
            model=model,
            results_hash=run.manifest.results_hash(),
            code_hash=_code_hash(model or run.model_place()),
        )


def _code_hash(model: str | None) -> str | None:
    """A model's identity covers its weights and its outputs on a few probes, which an edit to its code may keep."""
    path = model_file(model) if model else None
    if path is None or path.suffix != ".py" or not path.is_file():
        return None
    return digest(path)


@lru_cache(1)
def _loaded(job: Job) -> Scorer:
    """The job's scorer on a worker. The folder checks each file, and the model's identity, against the manifest."""
    try:
        run = job.folder_class(job.folder, trust=job.trust)
        scorer = Scorer(run, job.model)
        if Job.of(run, job.model) != job:
            raise ValueError("The folder now holds other results, or the model's code has changed.")
    except (ValueError, OSError) as error:
        raise ValueError(
            f"A worker cannot load the audit that this job began with, so no table is written. {error} "
            f"Every worker must see {job.folder} and its model unchanged until the job ends."
        ) from error
    return scorer


def batches_of(
    scorer: Scorer, images: Path, rate: float, job: Job, workers: int | None, scheduler: str | None
) -> Iterator[Batch]:
    """Score a folder, a listing or an array file, in order. `rate` is the false-alarm rate.

    With `workers` or a `scheduler`, Dask workers load the `job` and score the batches. The batches are the same
    however many processes score them, and so is the table.
    """
    images = images.expanduser().absolute()
    uses_dask = workers or scheduler
    if found := scorer.kind.files_in(images, allow_missing=True):
        folder, files = found
    elif uses_dask:
        raise ValueError("Workers take a folder or a listing of pictures. Score arrays without them.")
    else:
        data = scorer.read(images, rate, warnings.warn)
        for part in scorer.parts(len(data.images)):
            yield scorer.scored(data.images[part], data.sources, part, rate), []
        return

    sample, faults = scorer.read_files(folder, evenly(files, _CHECKED_PICTURES))
    if sample:
        scorer.read(sample.images, rate, warnings.warn)
    elif len(faults) < len(files):  # a fault of the whole set, which need not be repeated for every file
        raise ValueError(f"None of {len(faults)} pictures from all over the set can be read. {faults[0]}")

    tasks = (files[part] for part in scorer.parts(len(files)))
    if not uses_dask:
        yield from map(partial(_score_files, scorer, folder, rate), tasks)
        return
    with needing("bulk"):
        from neuroprofile.serving.cluster import in_order
    yield from in_order(partial(_score_on_worker, job, folder, rate), tasks, workers, scheduler)


def _score_on_worker(job: Job, folder: Path, rate: float, files: list[str]) -> Batch:
    with _LOADING:
        scorer = _loaded(job)
    return _score_files(scorer, folder, rate, files)


def _score_files(scorer: Scorer, folder: Path, rate: float, files: list[str]) -> Batch:
    data, faults = scorer.read_files(folder, files)
    if data is None:
        return None, faults
    return scorer.scored(data.images, data.sources, slice(0, len(data.images)), rate), faults


def write_scores(
    scorer: Scorer,
    batches: Iterator[Batch],
    max_error: float | None,
    write: Callable[[pd.DataFrame], None],
    say: Callable[[str], None],
) -> tuple[Accuracy | None, int]:
    """Give each batch's table to `write`, and warnings and a summary to `say`.

    `judge_batch` decides which predictions are accepted, once it has seen them all.
    Meanwhile the tables wait in a temporary file, and only three numbers for each image in memory.

    Returns:
        The estimated accuracy on all the images, or None without an error model, and how many were unreadable.
    """
    thresholds = scorer.thresholds(max_error or MAX_ERROR) if scorer.can_watch or max_error else None
    for caveat in scorer.caveats():
        say(f"Warning: {caveat}")

    risk_scores = []
    logged = []
    n_without_distance = 0
    n_unreadable = 0
    with tempfile.TemporaryFile() as waiting:
        for scored, faults in batches:
            for fault in faults:
                say(f"neuroprofile: {printable(fault)}")
            n_unreadable += len(faults)
            if scored:
                table, scores = scored
                risk_scores.append(scores)
                logged.append(table.filter(LOGGED).copy())
                n_without_distance += table.distance.isna().sum()
                pickle.dump(table, waiting)
        if not risk_scores:
            raise ValueError("None of the pictures can be read.")

        accepted = np.empty(0, bool)
        status = None
        if thresholds:
            n_classes = scorer.dataset.n_classes
            log = read_score_log(
                pd.concat(logged), n_classes, thresholds.held_out.stand_in_risk(scorer.tested)
            )
            accepted, status = judge_batch(thresholds, n_classes, log)
        waiting.seek(0)
        for _ in risk_scores:
            table = pickle.load(waiting)
            if status:
                table["accepted"] = accepted[: len(table)]
                accepted = accepted[len(table) :]
            write(table)

    if n_without_distance and scorer.profiles:
        say(
            f"Warning: {n_without_distance:,} images have no distance, because their predicted class has no profile."
        )
    accuracy = None
    if status:
        accuracy = status.accuracy
        say(_accuracy_line(accuracy))
        say(
            f"Accepted: {status.accepted:.1%}, at a risk up to {status.threshold:.3g}. Alarm: {status.alarm or 'none.'}"
        )
    elif scorer.errors:
        accuracy = Shift(scorer.errors.held_out_, RiskScores.joined(risk_scores)).accuracy()
        say(_accuracy_line(accuracy))
    return accuracy, n_unreadable


def _accuracy_line(accuracy: Accuracy) -> str:
    if accuracy.high - accuracy.low < 1:
        return f"Estimated accuracy: {accuracy.value:.1%} (95% interval {accuracy.low:.1%} to {accuracy.high:.1%})."
    return "Estimated accuracy: cannot tell."
