"""Scoring a whole folder, listing or file of inputs, in this process or on Dask workers."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuroprofile.arrays import evenly
from neuroprofile.checks import needing
from neuroprofile.data.input_set import FileList, InputSet
from neuroprofile.models.opening import model_file
from neuroprofile.serving.folder import ModelFolder
from neuroprofile.serving.scoring import Scored, Scorer
from neuroprofile.storage.files import digest

# From all over a set, to check their scale before the long work. `Scorer.read` uses no more.
_CHECKED_PICTURES = 64
_LOADING = threading.Lock()  # so that the threads of a worker load the model only once


class Inputs(NamedTuple):
    """What there is to score at `path`: either `files`, which are read a batch at a time, or `data`."""

    path: Path
    files: FileList | None = None
    data: InputSet | None = None

    @property
    def sources(self) -> Sequence[object]:
        """Each input's file, or else its row number."""
        if self.files:
            return self.files.names
        assert self.data
        return self.data.sources or range(len(self.data.images))


class Batch(NamedTuple):
    """The scores of those inputs that could be read, their `rows` in the whole set, and why the others could not."""

    scored: Scored | None
    rows: np.ndarray
    faults: list[str]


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


def open_inputs(scorer: Scorer, path: Path, rate: float) -> Inputs:
    """Open a folder, a listing, a table or an array file, and check a sample of it. `rate` is the false-alarm rate."""
    path = path.expanduser().absolute()
    files = scorer.kind.files_in(path, allow_missing=True)
    if files is None:
        return Inputs(path, data=scorer.read(path, rate, warnings.warn))

    sample, faults = scorer.read_files(files.folder, evenly(files.names, _CHECKED_PICTURES))
    if sample:
        scorer.read(sample.images, rate, warnings.warn)
    elif len(faults) < len(
        files.names
    ):  # a fault of the whole set, which need not be repeated for every file
        raise ValueError(
            f"None of the {len(faults)} images that were sampled from across the set can be read. {faults[0]}"
        )
    return Inputs(path, files=files)


def batches_of(
    scorer: Scorer, inputs: Inputs, rate: float, job: Job, workers: int | None, scheduler: str | None
) -> Iterator[Batch]:
    """Score the inputs in order. `rate` is the false-alarm rate.

    With `workers` or a `scheduler`, Dask workers load the `job` and score the batches. The batches are the same
    however many processes score them, and so is the table.
    """
    parts = scorer.parts(len(inputs.sources))
    tasks: Iterator[Any]
    if data := inputs.data:
        score: Callable[..., Batch] = _score_inputs
        tasks = ((part, data.images[part], data.sources and data.sources[part]) for part in parts)
    else:
        assert inputs.files
        score = _score_files
        tasks = ((part, FileList(inputs.files.folder, inputs.files.names[part])) for part in parts)
    if not (workers or scheduler):
        yield from (score(scorer, rate, *task) for task in tasks)
        return
    with needing("bulk"):
        from neuroprofile.serving.cluster import in_order
    yield from in_order(partial(_score_on_worker, job, score, rate), tasks, workers, scheduler)


def _score_on_worker(job: Job, score: Callable[..., Batch], rate: float, task: tuple[Any, ...]) -> Batch:
    with _LOADING:
        scorer = _loaded(job)
    return score(scorer, rate, *task)


def _score_inputs(
    scorer: Scorer, rate: float, part: slice, batch: np.ndarray, sources: list[str] | None
) -> Batch:
    """Score inputs that are read already, and that are this `part` of their set. Texts are added to their table."""
    table, scores = scorer.scored(batch, sources, slice(0, len(batch)) if sources else part, rate)
    if excerpts := scorer.kind.excerpts(batch):  # a reviewer has no file to open
        table.insert(1, scorer.kind.column_names["file"], excerpts)
    return Batch(scored=(table, scores), rows=np.arange(part.start, part.stop), faults=[])


def _score_files(scorer: Scorer, rate: float, part: slice, files: FileList) -> Batch:
    """Read and score the files that are this `part` of their set."""
    data, faults = scorer.read_files(*files)
    if data is None:
        return Batch(scored=None, rows=np.empty(0, int), faults=faults)
    readable = set(data.sources or ())
    rows = part.start + np.flatnonzero([name in readable for name in files.names])
    scored = scorer.scored(data.images, data.sources, slice(0, len(data.images)), rate)
    return Batch(scored=scored, rows=rows, faults=faults)
