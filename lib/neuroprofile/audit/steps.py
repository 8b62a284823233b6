"""The long steps of an audit. Each keeps its result under traces/, so that a killed audit loses only one."""

import hashlib
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from neuroprofile.arrays import Array, Rows, end_to_end
from neuroprofile.audit.audit import AuditStage
from neuroprofile.audit.inputs import Subject, share_to_fit_on
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.search import Failures, search
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.error_model import ErrorModel, Tally
from neuroprofile.display import progress
from neuroprofile.files import digest, mapped_file, read_json, write_json, writing
from neuroprofile.models.classifier import watched
from neuroprofile.runs.folder import parts_of, trace_from, trace_into
from neuroprofile.runs.inputs import model_doubts
from neuroprofile.runs.stages import code_hash, library_hash
from neuroprofile.trace import Trace

Arrays = dict[str, np.ndarray]


class Steps:
    """A result is used again while the model, the test images, the code and what the step was given are the same."""

    def __init__(self, run: AuditStage, subject: Subject) -> None:
        self._run, self._subject = run, subject
        self._time = TimeLeft(planned_passes(subject, run.settings.views))
        self._net = watched(subject.net, self._time.count)
        self._empty = subject.net.trace(subject.test.images[:0])
        self._keys: dict[str, str] = {}
        self._shared = (
            *(code_hash(run.name, library_hash()), self._empty.signature, run.settings.seed, subject.fill),
            *(subject.hashes["test"], hashlib.sha256(subject.test.labels.tobytes()).hexdigest()),
        )

    def doubts(self) -> list[str]:
        """Whether another usual preprocessing fits the model better."""
        sample = self._run.sample(self._subject.test, self._subject.sizes.check_size, "input check")

        def check() -> Arrays:
            return {"texts": np.array([*model_doubts(self._net, sample, "test", self._subject.dataset)], str)}

        return self._arrays("preprocessing", (), check)["texts"].tolist()

    def trace(self, name: str, images: Array) -> Trace:
        """Of the test images, a family's copies of them, or the "training" or "unfamiliar" images."""
        hashes, family = self._subject.hashes, self._subject.families.get(name)
        given = family, len(images), hashes.get({"training": "train"}.get(name, name))

        def write(folder: Path) -> None:
            trace_into(lambda part, shape: mapped_file(folder / f"{part}.npy", shape), self._net, images)

        folder = self._kept(name, given, write)
        arrays = [np.load(folder / f"{part}.npy", mmap_mode="r") for part in parts_of(self._empty)]
        return trace_from(arrays, self._empty)

    def search(self, name: str, tried: Split) -> Failures:
        family, fill, approximate = (
            self._subject.families[name],
            self._subject.fill,
            self._subject.sizes.approximate,
        )

        def walk() -> Arrays:
            found = search(self._net, tried, family, fill=fill, approximate=approximate, keep_images=False)
            return {
                "failed": found.failed,
                "steps": found.steps,
                "predictions": found.table.prediction.to_numpy(),
            }

        arrays = self._arrays(f"{name} search", (family, approximate, tried.rows.tolist()), walk)
        return Failures.of(family, tried, arrays["failed"], arrays["steps"], arrays["predictions"], fill)

    def fit(self, model: ErrorModel, held_out: Split, train: Split | None) -> ErrorModel:
        def write(folder: Path) -> None:
            model.net = self._net
            model.fit(held_out.images, held_out.labels, train=(train.images, train.labels) if train else None)
            model.save(folder / "errors.npz")

        options = model.views, model.seed, model.size, model.changes, held_out.rows.tolist()
        training = train and (self._subject.hashes["train"], train.labels.tolist())
        with warnings.catch_warnings(action="ignore"):  # the page says when it falls back
            folder = self._kept("error model", (*options, training), write)
        return ErrorModel.load(folder / "errors.npz", self._net)

    def risks(
        self, errors: ErrorModel, copies: dict[str, Copies], traces: dict[str, Trace], wanted: np.ndarray
    ) -> np.ndarray:
        """For all the sets end to end, and NaN where it is not `wanted`. Only the views cost more passes."""

        def weigh() -> Arrays:
            images, tally = end_to_end([each.images for each in copies.values()]), Tally(errors)
            risks, start = np.full(len(images), np.nan), 0
            for name in copies:
                rows = np.flatnonzero(wanted[start : start + len(traces[name])])
                chosen = Rows(images, start + rows)
                for part in self._empty.signature.batches(chosen.shape):
                    risks[start + rows[part]] = tally.risk(chosen[part], traces[name][rows[part]])
                start += len(traces[name])
            return {"risks": risks}

        given = [self._keys[name] for name in ("error model", *copies)], np.flatnonzero(wanted).tolist()
        return self._arrays("risks", given, weigh)["risks"]

    def _arrays(self, name: str, given: Any, make: Callable[[], Arrays]) -> Arrays:
        folder = self._kept(name, given, lambda folder: np.savez(folder / "arrays.npz", **make()))  # type: ignore[arg-type]
        with np.load(folder / "arrays.npz") as arrays:
            return dict(arrays)

    def _kept(self, name: str, given: Any, write: Callable[[Path], None]) -> Path:
        """The step's folder, written now unless it stands. Its stamp comes last, so half a folder never does."""
        key = self._keys[name] = hashlib.sha256(repr((self._shared, given)).encode()).hexdigest()
        folder = self._run.folder / "traces" / name.replace(" ", "_")
        stamp = folder / ".stamp"
        with suppress(ValueError, OSError):
            if read_json(stamp) == [key, digest(folder)]:
                self._time.skip(name)
                return folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with self._time.step(name), writing(folder):
            write(folder)
        write_json(stamp, [key, digest(folder)])
        return folder


# The shares of a grid that the exact and the approximate search try, and the preprocessings that are checked.
_EXACT, _APPROXIMATE, _RECIPES = 0.8, 0.18, 9


def planned_passes(subject: Subject, views: int) -> dict[str, float]:
    """About how many forward passes each step takes."""
    sizes, n, names = subject.sizes, len(subject.test), list(subject.families)
    fitted = share_to_fit_on(n)
    lessons = len(names) * min(sizes.errors_size, 4 * fitted * n)
    tried = min(n, sizes.search_size) * (_APPROXIMATE if sizes.approximate else _EXACT)
    plan = {"preprocessing": _RECIPES * min(n, sizes.check_size), "unchanged": float(n)}
    plan |= dict.fromkeys(names, sizes.copies)
    for name, family in subject.families.items():
        plan[f"{name} search"] = tried * len(family.grid(subject.dataset.shape))
    plan["error model"] = (fitted * n + lessons) * (1 + views) + 5 * sizes.errors_size * bool(views)
    plan["risks"] = views * (1 - fitted) * (n + len(names) * sizes.copies)
    if subject.train:
        plan["training"] = len(subject.train)
        plan["error model"] += (2 + len(names) / 2) * min(sizes.errors_size, len(subject.train))
    if subject.unfamiliar is not None:
        plan["unfamiliar"] = len(subject.unfamiliar)
    return plan


class TimeLeft:
    """Goes by the time that a pass has taken so far, with all the work around it."""

    def __init__(self, plan: dict[str, float]) -> None:
        self._waiting, self._count = dict(plan), len(plan)
        self._bar: tqdm | None = None
        self._planned = self._passes = self._seconds = self._since = 0.0

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        self._planned, self._since = self._waiting.pop(name, 0), time.monotonic()
        with progress(f"step {self._count - len(self._waiting)} of {self._count}, {name}", None) as self._bar:
            try:
                yield
            finally:
                self._bar = None

    def skip(self, name: str) -> None:
        self._waiting.pop(name, 0)
        with progress(f"step {self._count - len(self._waiting)} of {self._count}, {name}", None) as bar:
            bar.bar_format = "{desc}: kept from an earlier audit"

    def count(self, images: int) -> None:
        if self._bar is None:
            return
        now = time.monotonic()
        self._passes, self._seconds, self._since = (
            self._passes + images,
            self._seconds + now - self._since,
            now,
        )
        passes = max(0, self._planned - self._bar.n - images) + sum(self._waiting.values())
        left = passes * self._seconds / self._passes
        self._bar.set_postfix_str(f"about {tqdm.format_interval(left)} left in all", refresh=False)
        self._bar.update(images)
