"""The arguments of `Audit.run`, checked as far as they can be without opening the model or the inputs."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from neuroprofile.audit.baseline import require_sound
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.gates import Gate, name_in
from neuroprofile.audit.origin import Origin
from neuroprofile.audit.settings import AuditSettings, changed
from neuroprofile.changes.families import Family
from neuroprofile.changes.kinds import InputKind, built_in_names
from neuroprofile.changes.own import named_families
from neuroprofile.checks import require_choice
from neuroprofile.models.preprocessor import Preprocessor, default_preprocessor
from neuroprofile.serving.sources import source_files

# A family's name is also that of a cached step and of a column of the table "classes". These are taken there.
RESERVED_NAMES = (
    "(un)?changed|training|unfamiliar|risks|failures|error_model|monitor_tuning|.*_search|.*_in_views|"
    "n|class|taken_for|accuracy.*"
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a user asks of an audit.

    Attributes:
        model, test, train, unfamiliar, preprocess, trust: as `Audit.run` was given them.
        settings: every setting, as attributes. Those for the model and the sets are None unless they are paths.
        families: the transformations by name. None stands for a built-in one. Until `for_kind` has narrowed them
            down, the default is those of all kinds of input.
        gates: the conditions that decide whether the audit passes.
        baseline: the earlier audit to compare with, if any.
        baseline_notes: on the input checks that the earlier audit fails, which the user has overruled.
        files: the user's files and folders, which the audit must not write over.
        origin: for `Audit.refit`, the audit to start from. There are then no transformations.
    """

    model: Any
    test: Any
    train: Any
    unfamiliar: Any
    preprocess: Preprocessor | None
    trust: bool
    settings: SimpleNamespace
    families: dict[str, Family | None]
    gates: list[Gate]
    baseline: AuditFolder | None
    baseline_notes: list[str]
    files: list[Path]
    origin: Origin | None

    @classmethod
    def checked(
        cls,
        arguments: Mapping[str, Any],
        changes: Iterable[str] | Mapping[str, Family | None] | None,
        settings: Mapping[str, Any],
        *,
        preprocess: Preprocessor | None,
        trust: bool,
        origin: Origin | None = None,
    ) -> Self:
        """`arguments` has model, test, train, unfamiliar and against, each a path, an object or None."""
        if arguments["model"] is None or arguments["test"] is None:
            raise ValueError("An audit needs a model and labelled test inputs: set model and test.")
        if not isinstance(preprocess, default_preprocessor() | None):
            raise ValueError(f"preprocess must be a neuroprofile.Preprocess, not {preprocess!r}.")
        # Objects are no settings, since a manifest cannot store them.
        given: dict[str, Any] = {
            name: path for name, path in arguments.items() if isinstance(path, str | os.PathLike)
        }
        if changes is not None and not isinstance(changes, Mapping):
            given["changes"] = changes
        values = changed({}, given | dict(settings), AuditSettings)
        if isinstance(changes, Mapping):
            values["changes"] = list(changes)
        gates = [Gate.parse(text) for text in values["require"]]
        files = list(source_files(values, arguments).values())
        built_in = built_in_names()
        wanted = changes if isinstance(changes, Mapping) else values["changes"]
        if wanted == ["auto"]:
            wanted = built_in
        families = {} if origin else named_families(wanted, built_in, reserved=RESERVED_NAMES, trust=trust)
        baseline = AuditFolder(values["against"]).require() if values["against"] else None

        request = cls(
            model=arguments["model"],
            test=arguments["test"],
            train=arguments["train"],
            unfamiliar=arguments["unfamiliar"],
            preprocess=preprocess,
            trust=trust,
            settings=SimpleNamespace(**values),
            families=families,
            gates=gates,
            baseline=baseline,
            baseline_notes=require_sound(baseline, values["despite"]) if baseline else [],
            files=files,
            origin=origin,
        )
        request.require_gates_on("changes", [*built_in, *families])
        for gate in gates:
            if reason := gate.why_it_cannot_pass(request.asked_for):
                warnings.warn(f"The gate {gate} will fail. {reason}", stacklevel=3)
        return request

    def for_kind(self, kind: type[InputKind]) -> Self:
        """With the built-in families of this kind of input alone. Asking for another kind's is refused."""
        families = {name: each for name, each in self.families.items() if each or name in kind.families}
        foreign = [name for name in self.families if name not in families]
        if foreign and self.settings.changes != ["auto"]:
            remedy = f"Choose from {', '.join(kind.families)}, or give" if kind.families else "Give"
            raise ValueError(
                f"{foreign[0]} is not a transformation of {kind.noun}s. {remedy} a Perturbation."
            )
        settings = SimpleNamespace(**vars(self.settings) | {"changes": list(families)})
        request = replace(self, families=families, settings=settings)
        request.require_gates_on("changes", {**kind.families, **families})
        return request

    @property
    def asked_for(self) -> list[str]:
        """The names of the families, and of the optional arguments that some figures need and that were given."""
        optional = {"unfamiliar": self.unfamiliar, "against": self.baseline, "by": self.settings.by}
        return [*self.families, *(name for name, value in optional.items() if value is not None)]

    def require_gates_on(self, topic: str, names: Collection[str]) -> None:
        """Refuse a gate on "classes", "changes" or "slices", whichever `topic` is, that names none of these."""
        for gate in self.gates:
            gate_topic, name = name_in(gate.key)
            if gate_topic == topic:
                require_choice(f"A name under {topic} in a gate", name, names)
