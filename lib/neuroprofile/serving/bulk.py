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
from neuroprofile.detectors.shift import Accuracy, RiskScores
from neuroprofile.display import printable
from neuroprofile.images.reading.listing import listed_files
from neuroprofile.images.reading.loading import is_listing
from neuroprofile.images.reading.pictures import pictures_in
from neuroprofile.models.opening import model_file
from neuroprofile.serving.folder import ModelFolder
from neuroprofile.serving.score_log import LOGGED
from neuroprofile.serving.scoring import MAX_ERROR, Scored, Scorer
from neuroprofile.storage.files import digest

Batch = tuple[Scored | None, list[str]]  # with why some pictures could not be read
_LOADING = threading.Lock()


class Job(NamedTuple):
    """What a worker needs to load the audit, and to know that it has loaded the same as the command did.

    `model` is where to look for the model, if not where the folder says. `results_hash` is the manifest's, and
    `code_hash` that of the file which builds the model, if it is Python code.
    """

    folder_class: type[ModelFolder]
    folder: Path
    trust: bool
    model: str | None
    results_hash: str
    code_hash: str | None

    @classmethod
    def of(cls, run: ModelFolder, model: str | None) -> "Job":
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
    """In order. They are cut alike however many processes score them, so that the table is the same."""
    images = images.expanduser().absolute()
    if not (images.is_dir() or is_listing(images)):
        if workers or scheduler:
            raise ValueError("Workers take a folder or a listing of pictures. Score arrays without them.")
        data = scorer.read(images, rate, warnings.warn)
        for part in scorer.parts(len(data.images)):
            yield scorer.scored(data.images[part], data.sources, part, rate), []
        return
    folder, files = (
        (images, pictures_in(images)) if images.is_dir() else listed_files(images, allow_missing=True)[:2]
    )
    sample, faults = scorer.pictures(folder, evenly(files, 64))
    if sample:
        scorer.read(sample.images, rate, warnings.warn)
    elif len(faults) < len(files):  # a fault of the whole set, which need not be repeated for every file
        raise ValueError(f"None of {len(faults)} pictures from all over the set can be read. {faults[0]}")
    tasks = (files[part] for part in scorer.parts(len(files)))
    if not (workers or scheduler):
        yield from (_score_files(scorer, folder, rate, task) for task in tasks)
        return
    with needing("bulk"):
        from neuroprofile.serving.cluster import in_order
    yield from in_order(partial(_score_files, job, folder, rate), tasks, workers, scheduler)


def _score_files(scorer: Scorer | Job, folder: Path, rate: float, files: list[str]) -> Batch:
    if isinstance(scorer, Job):
        with _LOADING:
            scorer = _loaded(scorer)
    data, faults = scorer.pictures(folder, files)
    scored = scorer.scored(data.images, data.sources, slice(0, len(data.images)), rate) if data else None
    return scored, faults


def write_scores(
    scorer: Scorer, batches: Iterator[Batch], max_error: float | None, write: Callable, say: Callable
) -> tuple[Accuracy | None, int]:
    """Writes the table a batch at a time. Returns the accuracy of all the images, and how many were unreadable.

    A watch judges them in one call, since a folder's order is not that of time. The rows wait on disk meanwhile.
    """
    watch = scorer.watch(max_error or MAX_ERROR, pd.DataFrame) if scorer.can_watch or max_error else None
    for text in scorer.caveats():
        say(f"Warning: {text}")
    weighed, logged, unscored, unreadable = [], [], 0, 0
    with tempfile.TemporaryFile() as waiting:
        for scored, faults in batches:
            for fault in faults:
                say(f"neuroprofile: {printable(fault)}")
            unreadable += len(faults)
            if not scored:
                continue
            table, evidence = scored
            weighed.append(evidence)
            logged.append(table.filter(LOGGED).copy())
            unscored += table.distance.isna().sum()
            pickle.dump(table, waiting)
        if not weighed:
            raise ValueError("None of the pictures can be read.")
        accepted = watch.add(pd.concat(logged)).accepted.to_numpy() if watch else np.empty(0)
        waiting.seek(0)
        for _ in weighed:
            table = pickle.load(waiting)
            write(table.assign(accepted=accepted[: len(table)]) if watch else table)
            accepted = accepted[len(table) :]
    if unscored and scorer.profiles:
        say(f"Warning: {unscored:,} images have no distance, because their predicted class has no profile.")
    if not scorer.errors:
        return None, unreadable
    held = scorer.errors.held_out_
    accuracy = watch.status().accuracy if watch else held.accuracy(RiskScores.joined(weighed))
    estimate = "{:.1%} (95% interval {:.1%} to {:.1%}).".format(*accuracy)
    say(f"Estimated accuracy: {estimate if accuracy.high - accuracy.low < 1 else 'cannot tell.'}")
    if watch:
        alarm, _, threshold, share = watch.status()
        say(f"Accepted: {share:.1%}, at a risk up to {threshold:.3g}. Alarm: {alarm or 'none.'}")
    return accuracy, unreadable
