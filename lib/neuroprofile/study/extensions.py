"""Opens and checks the transformations and detectors that a researcher adds to the study (docs/extending.md)."""

import inspect
import timeit
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroprofile.arrays import evenly, require_finite
from neuroprofile.changes.copies import TransformedInputs
from neuroprofile.changes.families import Family, Perturbation
from neuroprofile.changes.own import RecordedPerturbation, named_families
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.detectors.monitor import further_layers
from neuroprofile.images.catalogue import FAMILIES
from neuroprofile.models.opening import from_file
from neuroprofile.study.additions import addition_files, split_reference
from neuroprofile.study.baselines import Baseline
from neuroprofile.study.names import DISPLAY_NAMES
from neuroprofile.trace import Trace

if TYPE_CHECKING:
    from neuroprofile.study.stage import Stage

N_TRIAL_INPUTS = 6  # on which an addition is tried before a stage starts its work
# Besides the built-in families, sets and detectors, the study's tables have rows or columns of these names.
_TABLE_WORDS = (
    *("any", "bin", "changed", "class", "confidence", "detector", "evasion", "images", "mean"),
    *("ordinary", "set", "softmax", "source", "test", "train", "unchanged", "wrong"),
)
_TAKEN_NAMES = {*FAMILIES, *DISPLAY_NAMES, *_TABLE_WORDS}


def require_additions(settings: Mapping[str, Any], *, trust: bool) -> None:
    """Refuse additions that cannot be opened. It needs no data, so a run calls it before its first stage."""
    _open_changes(settings["changes"] or [], trust)
    _open_detectors(settings["detectors"] or [], trust)


@blaming_input()
def own_changes(run: "Stage") -> dict[str, Family]:
    """The families that the setting `changes` names, each tried on a few test images. Empty without that setting.

    A `Perturbation` may be random, so it is made to remember its result for each image and strength.
    """
    files = addition_files(vars(run.settings))
    families = {}
    for name, family in _open_changes(run.settings.changes or [], run.trust).items():
        testing = run.split("test")
        sample = testing[:N_TRIAL_INPUTS]
        with _users_code(f"The change {name}", files[f"changes {name}"]):
            if isinstance(family, Perturbation):
                family = RecordedPerturbation(family, sample.images[:], run.dataset)
            family = family.fitted_to(testing.images)
            grid = family.grid(run.dataset.shape)
            changes = grid.iloc[evenly(range(len(grid)), len(sample))]
            transformed = TransformedInputs(sample[: len(changes)], family, changes, run.dataset.values.low)
            require_finite(transformed[:], "Its images")
        families[name] = family
    return families


@blaming_input()
def own_detectors(run: "Stage") -> dict[str, Baseline]:
    """The detectors that the setting `detectors` names, each fitted on the training trace and tried on a few inputs.

    Empty without that setting.
    """
    files = addition_files(vars(run.settings))
    detectors = {}
    for name, detector in _open_detectors(run.settings.detectors or [], run.trust).items():
        file = files[f"detectors {name}"]
        detectors[name] = _fitted(
            name, file, detector, run.trace("train", layers=True), run.split("train").labels
        )
        detectors[name].score(run.trace("test", layers=True)[:N_TRIAL_INPUTS])
    return detectors


def _open_changes(references: Sequence[str], trust: bool) -> dict[str, Any]:
    _require_usable(references, trust)
    return named_families(references, trust=trust) if references else {}


def _open_detectors(references: Sequence[str], trust: bool) -> dict[str, Any]:
    """The user's own detector objects by name, not yet fitted."""
    _require_usable(references, trust)
    detectors = {}
    for reference in references:
        _, name = split_reference(reference)
        detector = from_file(reference, _instantiated, trust=trust)
        if not all(callable(getattr(detector, method, None)) for method in ("fit", "score")):
            raise ValueError(f"The detector {name} needs the methods fit(trace, labels) and score(trace).")
        detectors[name] = detector
    return detectors


def _instantiated(found: Any) -> Any:
    """A reference may name a detector, its class, or a function that returns one."""
    return found() if inspect.isclass(found) or inspect.isfunction(found) else found


def _require_usable(references: Sequence[str], trust: bool) -> None:
    """Refuse a missing or untrusted file, and a name that the tables could not tell from another."""
    seen = set()
    for reference in references:
        file, name = split_reference(reference)
        if not file.is_file():
            raise ValueError(f"{file} does not exist. Check the path given for {name}.")
        if not trust:
            raise ValueError(
                f"Opening {name} runs the code in {file}. "
                "If you trust it, pass --trust-model (in a notebook, set trust_model = True)."
            )
        if name.lower() in _TAKEN_NAMES:
            raise ValueError(f"The study already uses the name {name!r}. Rename it in {file}.")
        if name.lower() in seen:
            raise ValueError(f"Two of your additions are called {name!r}. Give each a name of its own.")
        seen.add(name.lower())


def _fitted(name: str, file: Path, detector: Any, train: Trace, labels: np.ndarray) -> Baseline:
    """Fit a user's detector, and wrap it so that it gets plain arrays and its scores are checked."""
    layers = further_layers(train)
    train = _copied(train, layers)
    began = timeit.default_timer()
    with _users_code(f"{name}.fit", file):
        detector.fit(train, np.array(labels))
    fit_seconds = timeit.default_timer() - began

    def score(trace: Trace) -> np.ndarray:
        """(inputs,), all finite."""
        if not len(trace):  # scikit-learn, for one, refuses empty arrays
            return np.empty(0)
        with _users_code(f"{name}.score", file):
            scores = np.array(detector.score(_copied(trace, layers)), dtype=float)
        if scores.shape != (len(trace),):
            raise BadInput(
                f"{name}.score gave an array of shape {scores.shape} for {len(trace)} inputs. "
                "It must give one number for each input."
            )
        if not np.isfinite(scores).all():
            raise BadInput(
                f"{name}.score gave NaN or infinity for {(~np.isfinite(scores)).sum()} of {len(trace)} inputs. "
                "Every score must be finite: give an input that cannot be scored a very high one."
            )
        return scores

    return Baseline(name=name, score=score, fit_seconds=fit_seconds, stored_bytes=np.nan)


def _copied(trace: Trace, layers: Sequence[str]) -> Trace:
    """A trace with these layers, in NumPy arrays of its own, which a detector may keep or overwrite."""
    return Trace(
        np.array(trace.activations[:]),
        np.array(trace.logits),
        layers={name: np.array(trace.layers[name][:]) for name in layers},
        identity=trace.identity,
    )


@contextmanager
def _users_code(what: str, file: Path) -> Iterator[None]:
    """Report an exception in a user's code as bad input, with the last line of their `file` that it came through."""
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = error.__cause__ or error  # a Perturbation has wrapped it once already
        frames = traceback.extract_tb(cause.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == file.absolute()]
        place = f" at line {lines[-1]} of {file}" if lines else ""
        raise BadInput(f"{what} failed{place}: {type(cause).__name__}: {cause}") from error
