"""The subcommands. Each takes the parsed options and returns the exit status, and its docstring is its help.

Each imports what it needs, since some need an extra and the others should start quickly.
"""

import argparse
import sys
import time
from pathlib import Path

from neuroprofile.audit.settings import PREPROCESSING, AuditSettings, SharedSettings, changed
from neuroprofile.checks import needing
from neuroprofile.cli.console import DONE, GATE_FAILED, STAGE_FAILED, say
from neuroprofile.models.opening import model_files
from neuroprofile.serving.sources import require_spare
from neuroprofile.storage.files import write_text
from neuroprofile.storage.junit import junit_xml
from neuroprofile.study.settings import Settings, preset_settings
from neuroprofile.study.stages import concerns, select_stages


def audit(options: argparse.Namespace) -> int:
    """Test a model's accuracy and robustness, and write an HTML report.

    The audit measures the accuracy on clean and on transformed test inputs. It also fits an error model, which
    gives each prediction a risk: the estimated probability that it is wrong. The model itself is never changed.
    """
    from neuroprofile.audit.audit import Audit
    from neuroprofile.audit.folder import AuditFolder
    from neuroprofile.audit.junit import gate_cases
    from neuroprofile.audit.summary import summary_lines

    settings = changed({}, _settings_given(options), AuditSettings)
    places = [
        settings["test"],
        settings["train"],
        settings["unfamiliar"],
        settings["against"],
        options.classes,
    ]
    inputs = [Path(place) for place in places if place]
    inputs.extend(model_files(settings["model"]))
    require_spare("--junit", options.junit, inputs, options.out)
    if options.junit and not settings["require"]:
        say("Warning: --junit will hold no test, because no gate was given with --require.")

    began = time.monotonic()
    result = Audit.run(out=options.out, trust=options.trust_model, **settings)
    for line in summary_lines(AuditFolder(result.folder)):
        say(line)
    if options.junit:
        write_text(options.junit, junit_xml(gate_cases(result), time.monotonic() - began))
    return DONE if result.passed else GATE_FAILED


def run(options: argparse.Namespace) -> int:
    """Run the replication study, and write its report.

    The study trains a network, or takes yours, and tests the paper's claims about its activation histograms.
    Each stage is a notebook. The results and report.html are written to one folder.
    """
    with needing("study"):
        from neuroprofile.study.runner import run_study

    settings = changed(preset_settings(options.preset), _settings_given(options), Settings)
    stages = select_stages(options.stages)
    if not options.stages:
        stages = [name for name in stages if concerns(name, settings)]
    folder = options.out or Path("runs", options.preset)
    run_study(folder, options.preset, settings, stages, trust=options.trust_model)
    return DONE


def score(options: argparse.Namespace) -> int:
    """Score new inputs, and decide which predictions to accept.

    This writes a table with each input's prediction, its risk (the estimated probability that the prediction is
    wrong), and whether it is accepted. It also estimates the accuracy, and checks for distribution shift.
    """
    from neuroprofile.cli import nightly

    return nightly.score(options)


def export(options: argparse.Namespace) -> int:
    """Export an audited model and its error model as one ONNX file.

    The file returns each prediction together with its risk, the estimated probability that it is wrong.
    It runs without neuroprofile, for example in onnxruntime.
    """
    from neuroprofile.audit.audit import Audit

    loaded = Audit.load(options.audit, trust=options.trust_model, model=options.model)
    path = loaded.export(options.out, max_error=options.max_error, max_missed=dict(options.max_missed))
    say(f"Wrote {path}, after checking that it gives the same predictions and risks as the audit.")
    return DONE


def replay(options: argparse.Namespace) -> int:
    """Test a model on the failures that an audit or a study run found.

    A suite holds transformed inputs that one model misclassified. This prints how many of them another model
    misclassifies. By default the inputs are preprocessed as they were for the original model.
    """
    from neuroprofile.audit.settings import preprocess_under
    from neuroprofile.changes.kinds import kind_named
    from neuroprofile.changes.replay import failure_rates, junit_cases, on_originals
    from neuroprofile.changes.suite import Suite
    from neuroprofile.models.classifier import as_opened, with_kind
    from neuroprofile.models.opening import open_backend
    from neuroprofile.models.preprocessor import default_preprocessor
    from neuroprofile.trace import same_model

    limit = options.max_failure_rate
    if limit is not None and not 0 <= limit < 1:
        raise ValueError(f"--max-failure-rate must be at least 0 and under 1, not {limit:g}.")
    require_spare("--junit", options.junit, [options.suite, *model_files(options.model)])
    suite = Suite.load(options.suite)
    if not suite and limit is not None:
        raise ValueError(f"{options.suite} has no cases, so --max-failure-rate would test nothing.")
    flags = changed({}, {name: getattr(options, name) for name in PREPROCESSING}, SharedSettings)

    stored = default_preprocessor(suite.kind)(**suite.preprocess)
    net = with_kind(as_opened(open_backend(options.model, trust=options.trust_model)), suite.kind, stored)
    own = net.backend.preprocess or stored
    if own != stored and not same_model(net.identity(), suite.identity):
        say(
            "This is not the model that the suite was made with, so the preprocessing in its own "
            "configuration is used."
        )
        net.preprocess = own
    net.preprocess = preprocess_under(flags, net.preprocess)

    noun = kind_named(suite.kind).noun
    began = time.monotonic()
    outcome = suite.replay(net)
    originals = suite.originals_right(net)
    if options.junit:
        cases = junit_cases(outcome, suite.class_names, noun)
        write_text(options.junit, junit_xml(cases, time.monotonic() - began))
    say(failure_rates(outcome, suite.class_names), sys.stdout)
    if originals is not None:
        say(on_originals(originals, noun), sys.stdout)
    if limit is not None and outcome.failed.mean() > limit:
        say(f"neuroprofile: the failure rate is above the --max-failure-rate of {limit:g}.")
        return GATE_FAILED
    return DONE


def sweep(options: argparse.Namespace) -> int:
    """Repeat the study over a grid of settings, in parallel with Dask."""
    from neuroprofile.study.sweep import run_sweep

    folder = options.out or Path("runs", options.file.stem)
    failed = run_sweep(options.file, folder, scheduler=options.scheduler, trust=options.trust_model)
    return STAGE_FAILED if failed else DONE


def explore(options: argparse.Namespace) -> int:
    """Explore a finished audit or study run interactively in JupyterLab.

    Rotate, shift or scale a test image, and see how the prediction and the detectors' scores respond.
    """
    from neuroprofile.cli.folders import open_folder
    from neuroprofile.explore.exploring import open_explorer

    return open_explorer(open_folder(options.run_dir, trust=options.trust_model))


def _settings_given(options: argparse.Namespace) -> dict[str, object]:
    """The settings of --set, and those of flags, which take precedence."""
    given: dict[str, object] = {}
    for item in options.set:
        name, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {item!r}.")
        given[name] = value
    for name in (*AuditSettings.model_fields, "detectors"):
        if getattr(options, name, None) is not None:
            given[name] = getattr(options, name)
    return given
