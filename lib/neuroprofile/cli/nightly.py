"""`neuroprofile score`, from its flags to its exit status. Whatever can be refused is refused before the long work."""

import argparse

from neuroprofile.audit.gates import Gate
from neuroprofile.checks import require_count, require_number
from neuroprofile.cli.console import DONE, GATE_FAILED, say
from neuroprofile.cli.folders import open_folder
from neuroprofile.display import counted, printable
from neuroprofile.models.opening import absolute_name, model_files
from neuroprofile.serving.bulk import Job, batches_of, open_inputs
from neuroprofile.serving.nightly.job import NightlyJob, Result
from neuroprofile.serving.nightly.labels import own_labels
from neuroprofile.serving.nightly.returned_table import read_returned_table, require_nothing_lost
from neuroprofile.serving.nightly.summary import summary, why_gate_failed
from neuroprofile.serving.score_files import table_writer
from neuroprofile.serving.scoring import MAX_ERROR, Scorer
from neuroprofile.serving.sources import require_spare


def score(options: argparse.Namespace) -> int:
    """Score the images, write their table, print the summary and judge the gates."""
    gates = [Gate.parse(text) for text in options.require]
    if any((gate.key, gate.sign[0]) != ("accuracy", ">") for gate in gates):
        raise ValueError("The only gate that score supports is --require 'accuracy>=X'.")
    _check_flags(options)

    folder = open_folder(options.run_dir, trust=options.trust_model)
    recorded_settings = folder.manifest.records.get(folder.source_name, {}).get("settings", {})
    models = model_files(options.model, recorded_settings.get("model"))
    require_spare("--out", options.out, [options.images, *models])
    output = table_writer(options.out)  # which refuses an unknown format before the model is loaded
    scorer = Scorer(folder, options.model)
    if gates and not scorer.errors:
        raise ValueError("--require needs an error model. Run the stage 10_errors.")
    job = Job.of(folder, options.model and absolute_name(options.model))
    nightly = _nightly_job(scorer, options)

    with output as write:
        batches = batches_of(
            scorer, nightly.inputs, options.false_alarm_rate, job, options.workers, options.scheduler
        )
        result = nightly.run(batches, write, say)
    for line in summary(result):
        say(line)
    if result.n_unreadable:
        raise ValueError(
            f"The table was written, but it lacks {counted(result.n_unreadable, 'unreadable input')}."
        )
    return _judge_gates(gates, result)


def _check_flags(options: argparse.Namespace) -> None:
    """Refuse the values that are wrong whatever the folder and the images are."""
    if options.max_error is not None:
        require_number("--max-error", options.max_error, above=0, at_most=1)
    if options.spot_checks is not None:
        require_count("--spot-checks", options.spot_checks)
    if options.workers is not None:
        require_count("--workers", options.workers)
        if options.scheduler:
            raise ValueError("Give --workers or --scheduler, not both.")


def _nightly_job(scorer: Scorer, options: argparse.Namespace) -> NightlyJob:
    """Open the inputs, and read all their labels."""
    adapts = options.on_alarm == "adapt"
    needs_watch = options.max_error or options.max_missed or options.spot_checks or options.labels or adapts
    thresholds = None
    if scorer.can_watch or needs_watch:
        thresholds = scorer.thresholds(options.max_error or MAX_ERROR, dict(options.max_missed))
    for caveat in scorer.caveats():
        say(f"Warning: {caveat}")

    if options.text_column:
        scorer.settings["text_column"] = options.text_column
    if options.label_column:
        scorer.settings["label_column"] = options.label_column
    inputs = open_inputs(scorer, options.images, options.false_alarm_rate)
    if not inputs.sources:
        raise ValueError(f"{options.images} holds no inputs.")
    labels = None
    if not options.ignore_labels:
        found = own_labels(scorer, inputs, options.label_column)
        if found:
            labels, origin = found
            say(f"Using {printable(origin)} as the true classes. --ignore-labels turns that off.")
    returned = None
    if options.labels:
        returned = read_returned_table(
            options.labels.expanduser(), inputs.sources, scorer.dataset.class_names
        )
    require_nothing_lost(options.out, returned, inputs.sources)
    return NightlyJob(
        scorer=scorer,
        inputs=inputs,
        thresholds=thresholds,
        adapts=adapts,
        n_spot_checks=options.spot_checks,
        own_labels=labels,
        returned=returned,
    )


def _judge_gates(gates: list[Gate], result: Result) -> int:
    """Print each gate's outcome, and return the exit status."""
    status = DONE
    for gate in gates:
        if result.accuracy and gate.holds_for(result.accuracy.low):
            say(f"Gate {gate} passed, judged by the lower bound of the accuracy's 95% interval.")
        else:
            upper_bound_passes = bool(result.accuracy and gate.holds_for(result.accuracy.high))
            say(
                f"Gate {gate} FAILED, judged by the lower bound of the accuracy's 95% interval. "
                f"{why_gate_failed(result, upper_bound_passes=upper_bound_passes)}"
            )
            status = GATE_FAILED
    return status
