"""From a user's model and sets of inputs to a `Subject`. Whatever can be refused is refused here, before long work."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import ValueRange, child_seed, content_hash, in_memory
from neuroprofile.audit import loading
from neuroprofile.audit.exclusions import exclude
from neuroprofile.audit.findings import Findings
from neuroprofile.audit.groups import group_ids
from neuroprofile.audit.memory import require_memory
from neuroprofile.audit.request import Request
from neuroprofile.audit.settings import layers_of
from neuroprofile.audit.slices import slice_columns
from neuroprofile.audit.subject import Sizes, Subject
from neuroprofile.changes.families import Family, Perturbation
from neuroprofile.changes.kinds import InputKind, kind_for, kind_of_set
from neuroprofile.changes.own import RecordedPerturbation
from neuroprofile.data.dataset import IMAGES, Dataset, Split, file_names
from neuroprofile.data.input_set import InputSet
from neuroprofile.models.classifier import Classifier, with_kind, with_layer, with_layers, with_some_layers
from neuroprofile.models.preprocessor import why_inapplicable
from neuroprofile.models.traced_sample import TracedSample
from neuroprofile.models.tracing import TracingBackend
from neuroprofile.storage.files import legible
from neuroprofile.storage.folder import Outputs

MIN_TEST_INPUTS = 10
MAX_BYTES_IN_MEMORY = 2**27  # 128 MB for each set; a larger one is read again whenever it is needed


def open_model(request: Request) -> Classifier:
    """The model for the test set's kind of input, with the settings' preprocessing and layers."""
    settings = request.settings
    net = loading.load_model(request.model, settings, request.trust, request.preprocess)
    if not request.origin:
        net = with_kind(net, kind_of_set(request.test, net, settings).name)
        if settings.image_shape and net.input_kind != IMAGES:
            raise ValueError(why_inapplicable("image_shape"))
    net = with_layer(net, settings.layer or net.layer)
    layers = layers_of(settings)
    return with_some_layers(net) if layers == "auto" else with_layers(net, layers)


def prepare(request: Request, net: Classifier, outputs: Outputs) -> Subject:
    """Load the sets, and check them against `net`, from `open_model`. What scoring needs is written to `outputs`."""
    settings = request.settings
    origin = request.origin
    seed = partial(child_seed, settings.seed)

    # The labelled sets as the user gave them.
    given = {"The train set": request.train, "The test set": request.test}
    labelled = {title: source for title, source in given.items() if source is not None}
    if origin:
        sets = [origin.read(request.test, settings)]
    else:
        sets = loading.load_labelled_sets(labelled, settings, net, net.preprocess)
    test_set = sets[-1]
    notes = origin.inherit_columns(settings, test_set) if origin else request.baseline_notes
    train_set = sets[0] if request.train is not None else None
    slices = slice_columns(test_set, settings.by)
    ids = group_ids(test_set, settings.group) if settings.group else np.arange(len(test_set.images))

    # The samples of those sets that the audit works on.
    test = loading.sample_of(test_set, settings.test_size, seed("test subset"))
    test = _in_memory_if_small(
        loading.keep_split(outputs, "test", test, test_set, on_file=bool(settings.test), kind=net.input_kind)
    )
    if len(test) < MIN_TEST_INPUTS:
        raise ValueError(f"An audit needs at least {MIN_TEST_INPUTS} test inputs, not {len(test)}.")
    kind, value_range = kind_for(net).for_audit(test.images, settings)
    dataset = _describe(settings, net, sets, test, value_range)
    if origin:
        dataset = origin.describe(dataset, test.images, settings)
        origin.copy_model(outputs)
    sizes = Sizes.under(settings, kind, len(test), dataset.n_classes)
    n_train = min(len(train_set.images), sizes.train_size) if train_set else 0
    _require_memory(net, test, n_more=n_train + len(request.families) * sizes.copies)
    splits = {"test": test}
    files = {"test": test_set.names}
    if train_set:
        splits["train"] = _in_memory_if_small(
            train_set.split().evenly_by_class(n_train, seed("train subset"))
        )
    if request.unfamiliar is not None:
        preprocess = net.preprocess.for_further_inputs(dataset.values)
        ood_set = kind.read_set(request.unfamiliar, dataset.shape, preprocess, vars(settings))
        sample = loading.sample_of(ood_set, sizes.unfamiliar_size, seed("unfamiliar"))
        splits["unfamiliar"] = _in_memory_if_small(sample)
        files["unfamiliar"] = ood_set.names

    # Whether the model and the inputs fit each other, and which test inputs cannot count.
    _require_one_shape(splits, dataset)
    checked = TracedSample.draw(net, test, size=sizes.check_size, seed=seed("input check"))
    trace = checked.trace
    failed_checks = kind.check_inputs(
        splits,
        dataset,
        checked,
        settings,
        labels_are_names=test_set.labels_are_names,
        # The earlier audit has confirmed the labels, so a model that does not fit them should fail its gates.
        skip=("classes", "chance") if settings.against else (),
        usual_accuracy=origin.usual_accuracy if origin else None,
    )
    kept = exclude(test, test_set, train_set, ids[test.rows], slices, kind, dataset, settings)
    untested = origin.untested if origin else loading.untested
    kept.findings.notes += untested(test.labels[kept.positions], dataset)
    truncation = _truncation(net, test[kept.positions], test_set)
    truncation.write(outputs, kind, dataset.class_names)
    kept.findings.write(outputs, kind, dataset.class_names)

    loading.keep_model(outputs, net, dataset)
    outputs.write(
        "traces/network", {"layer": net.layer, "layers": list(trace.layers), "identity": trace.identity}
    )
    hashes = {name: content_hash(split.images) for name, split in splits.items()}
    return Subject(
        net=net,
        dataset=dataset,
        kind=kind,
        families=_build_families(request.families, net, test, kind, dataset, settings),
        sizes=sizes,
        settings=settings,
        given=test,
        test=test[kept.positions],
        stand_ins=kept.stand_ins,
        groups=kept.groups,
        slices=slices,
        original_sizes=test_set.sizes,
        train=splits.get("train"),
        unfamiliar=splits.get("unfamiliar"),
        files=files,
        hashes=hashes | {"logits": content_hash(trace.logits)},
        failed_checks=failed_checks,
        notes=kept.findings.notes + truncation.notes + notes,
        facts=kept.findings.facts | truncation.facts,
        columns=test_set.columns,
        origin=origin,
    )


def _describe(
    settings: Any, net: Classifier, sets: list[InputSet], test: Split, value_range: ValueRange
) -> Dataset:
    """The facts about the model and the test set that the folder stores."""
    # A folder is called "test" more often than not, so its parent is named too.
    path = Path(settings.test or "memory")
    name = "/".join(path.parts[-2:]) if path.is_dir() else path.name
    return Dataset(
        name=legible(name),
        is_paper_data=False,
        class_names=loading.checked_names(settings, net, sets, loading.count_outputs(net, test.images)),
        image_shape=list(test.images.shape[1:]),
        value_range=list(value_range),
        model_name=legible(Path(settings.model).name) if settings.model else net.backend.name,
        input_scale=net.input_scale,
        weights=with_layer(net, None).identity(),
        preprocess=net.preprocess.departures(),
        kind=net.input_kind,
    )


def _build_families(
    requested: Mapping[str, Family | None],
    net: Classifier,
    test: Split,
    kind: InputKind,
    dataset: Dataset,
    settings: Any,
) -> dict[str, Family]:
    """None in `requested` stands for the built-in family of that name, within the bounds of the settings."""
    families = {}
    for name, family in requested.items():
        if family is None:
            families[name] = kind.built_in_family(name, net, dataset, settings)
        elif isinstance(family, Perturbation):
            families[name] = RecordedPerturbation(family, test.images, dataset)
        else:
            families[name] = family.fitted_to(test.images)
    return families


def _truncation(net: Classifier, test: Split, test_set: InputSet) -> Findings:
    """The test inputs that are too long for the model, which therefore sees only a part of them."""
    sources = test.rows[:0]
    if isinstance(net.backend, TracingBackend) and net.input_kind == "text":
        sources = test.rows[net.backend.are_truncated(test.images[:])]
    findings = Findings(facts={"truncated": len(sources)})
    if len(sources):
        findings.tables["truncated"] = pd.DataFrame(
            {"source": sources, "file": file_names(test_set.names, sources)}
        )
        findings.notes.append(
            f"{len(sources):,} of the {len(test):,} test texts {'is' if len(sources) == 1 else 'are'} longer than the "
            "model's limit, so the model sees only a truncated text. tables/truncated.csv lists them."
        )
    return findings


def _require_memory(net: Classifier, test: Split, n_more: int) -> None:
    """`n_more` counts the training inputs and the copies, which are traced too."""
    signature = net.trace(test.images[:0]).signature
    n_histograms = len(np.unique(test.labels)) * signature.neurons
    require_memory(n_inputs=len(test) + n_more, n_outputs=signature.classes, n_histograms=n_histograms)


def _require_one_shape(splits: Mapping[str, Split], dataset: Dataset) -> None:
    for name, split in splits.items():
        shape = split.images.shape[1:]
        if shape != dataset.shape:
            raise ValueError(
                f"The {name} inputs have shape {shape}, but the test inputs have shape {dataset.shape}."
            )


def _in_memory_if_small(split: Split) -> Split:
    n_bytes = math.prod(split.images.shape) * split.images.dtype.itemsize
    return replace(split, images=in_memory(split.images)) if n_bytes <= MAX_BYTES_IN_MEMORY else split
