import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from playwright.sync_api import expect

from neuroprofile import Monitor, ProfileModel, transform
from neuroprofile.changes.families import Change
from neuroprofile.cli import main
from neuroprofile.cli.folders import chosen_folder, show_explorer
from neuroprofile.data.dataset import Split
from neuroprofile.explore import ui
from neuroprofile.explore.charts import DistanceHistograms, RotationCurves
from neuroprofile.explore.exploring import explorer_of, probe_of
from neuroprofile.explore.panels import Explorer, FailurePanel
from neuroprofile.explore.probe import Probe
from neuroprofile.storage import bundled
from neuroprofile.storage.files import digest
from neuroprofile.study.folder import Run

PATIENCE = 240  # seconds, for a slow and busy machine


@pytest.fixture(scope="module")
def run(quick_run):
    return Run(quick_run)


@pytest.fixture(scope="module")
def probe(run):
    return probe_of(run, run.explorer_data())


@pytest.fixture(scope="module")
def library(run):
    """Traces and distances of changed test images, without the explorer."""
    net, profiles, images = run.classifier(layers=True), run.profiles(), run.split("test").images

    def measure(row, **change):
        trace = net.trace(transform(images[[row]], **change))
        return trace, profiles.distance(trace.activations, trace.predictions)[0]

    return measure


def shown(widget):
    """All the HTML in a tree of widgets."""
    own = widget.value if isinstance(getattr(widget, "value", None), str) else ""
    return own + "".join(map(shown, getattr(widget, "children", ())))


def without_stages(folder, *names):
    run = Run(folder)
    for stage in names:
        for name in run.manifest.records.pop(stage)["files"]:
            (folder / name).unlink()
    run.manifest.save()
    return run


def test_a_reading_is_what_the_library_computes(run, probe, library):
    reading = probe.read(7, Change(25, 2, -1, 0.9, 1.1))
    trace, distance = library(7, rotate=25, shift=(2, -1), scale=(0.9, 1.1))
    assert (reading.label, reading.prediction) == (run.split("test").labels[7], trace.predictions[0])
    assert reading.confidence == pytest.approx(trace.probabilities.max())
    assert [reading.distance, reading.distance_shares.sum()] == pytest.approx([distance, distance])
    assert reading.risk == pytest.approx(run.errors(probe.net).risk(reading.image[None])[0])
    assert reading.p_value == run.monitor().p_value(trace)[0]
    assert reading.novelty_shares.sum() == pytest.approx(run.monitor().parts(trace)[0][0], abs=1e-3)


def test_the_whole_rotation_keeps_the_shift_and_marks_the_failures(run, probe, library):
    curve = probe.whole_rotation(7, Change(rotate=11, shift_x=2), 30)
    assert curve.angle.tolist() == list(range(-180, 181, 30))
    traces, distances = zip(*(library(7, rotate=angle, shift=(2, 0)) for angle in curve.angle), strict=True)
    assert curve.fails.tolist() == [trace.predictions[0] != run.split("test").labels[7] for trace in traces]
    assert curve.fails.any()
    assert curve.confidence.tolist() == pytest.approx([t.probabilities.max() for t in traces], abs=1e-4)
    # The batch size can move an activation across a bin's edge.
    assert np.isclose(curve.distance, distances).sum() >= len(curve) - 1


def test_a_distance_is_set_among_those_of_its_class(run, probe):
    counts = run.table("summary").query("`class` == 3").set_index("set").n
    sets = probe.distances_of(3)
    assert {name: len(values) for name, values in sets.items()} == counts[list(sets)].to_dict()


def test_a_refitted_neuron_is_the_runs_own_until_c_changes(run, probe):
    profiles = run.profiles()
    neuron = int(profiles.widths_[3].argmax())
    same, finer = (probe.refitted(3, neuron, c) for c in (profiles.c, profiles.c / 4))
    assert same.histogram(3, 0).to_numpy() == pytest.approx(profiles.histogram(3, neuron).to_numpy())
    assert finer.widths_.item() == pytest.approx(profiles.widths_[3, neuron] / 4)


def test_failures_are_filtered_by_class_family_and_flag(run, probe):
    suite, evading = run.suite(), run.suite("evasion_suite")
    panel = FailurePanel(probe, {"suite": suite, "evasion_suite": evading}, [], ui.Updates())
    assert len(panel.matches) == len(suite.cases) + len(evading.cases)

    passes = run.monitor().p_value(probe.net.trace(suite.images)) > 0.05
    assert 0 < passes.sum() < len(passes)
    panel.unflagged.value = True
    assert len(panel.matches) == passes.sum() + len(evading.cases)
    panel.family.value = "evasion"
    assert len(panel.matches) == len(evading.cases) > 0
    for case in suite.cases[passes].groupby("family").head(1).itertuples():
        panel.label.value, panel.family.value = case.label, case.family
        wanted = ((suite.cases.label == case.label) & (suite.cases.family == case.family)).to_numpy() & passes
        assert np.array_equal(np.stack(panel.matches.image.tolist()), suite.images[wanted])


def test_the_distances_chart_has_text_before_its_first_reading():
    assert list(DistanceHistograms(["train", "test"], np.geomspace(1, 100, 5)).marks[-1].text) == [
        "train",
        "test",
    ]


@pytest.mark.parametrize(
    ("largest", "ticks"),
    [
        (2520.09, [0, 1000, 2000, 3000]),
        (864.674, [0, 200, 400, 600, 800, 1000]),
        (np.nan, [0, 0.2, 0.4, 0.6, 0.8, 1]),
    ],
)
def test_the_distance_axis_has_round_ticks_that_cover_the_curve(largest, ticks):
    curve = pd.DataFrame(
        {"angle": [-180, 180], "distance": [largest / 3, largest], "confidence": 1, "fails": False}
    )
    chart = RotationCurves()
    chart.show(curve, angle=0)
    assert chart.distance_axis.tick_values == pytest.approx(ticks)
    assert chart.distance_axis.scale.max == pytest.approx(ticks[-1])


@pytest.mark.parametrize(
    ("low", "high", "ticks"),
    [(37, 1240, [50, 100, 200, 500, 1000]), (260, 81_000, [300, 1000, 3000, 10_000, 30_000])],
)
def test_the_logarithmic_axis_has_round_ticks(low, high, ticks):
    chart = DistanceHistograms(["test"], np.geomspace(low, high, 5))
    assert chart.x_axis.tick_values == pytest.approx(ticks)


def test_the_controls_drive_the_panels(run, library):
    explorer = explorer_of(run)
    images, neurons, failures = explorer.images, explorer.neurons, explorer.failures
    images.label.value = 4
    images.image.index = 2
    images.controls["shift_y"].slider.value = 3
    row = np.flatnonzero(run.split("test").labels == 4)[2]
    assert f"{library(row, shift=(0, 3))[1]:,.1f} nats" in images.verdict.value
    images.reset.click()
    images.controls["rotate"].box.value, neurons.bin_width.box.value = 12.5, 0.33
    neurons.bin_width.slider.value = 0.35000000000000003  # the browser's echo of the nearest step
    assert (images.controls["rotate"].box.value, neurons.bin_width.box.value) == (12.5, 0.33)
    assert f"{library(row, rotate=12.5)[1]:,.1f} nats" in images.verdict.value
    assert "% probability that the prediction is wrong" in images.verdict.value
    neurons.bin_width.slider.value = 1
    images.reset.click()
    trace, distance = library(row)
    assert f"{distance:,.1f} nats" in images.verdict.value

    costs = run.profiles().contributions(trace.activations, trace.predictions)[0]
    assert f"Neuron {costs.argmax()} in" in neurons.caption.value
    neurons.neuron.value = other = int(np.argsort(-costs, kind="stable")[1])
    assert f"Neuron {other} in" in neurons.caption.value
    assert f"adds {costs[other]:.1f} nats" in neurons.caption.value

    failures.page.value = 2
    failures.family.value = "evasion"
    assert f">{len(run.suite('evasion_suite').cases)} of " in failures.gallery.value
    assert "Page 1 of" in failures.gallery.value
    assert explorer.alert.value == ""


def test_an_error_in_an_update_is_shown_until_one_succeeds(probe, monkeypatch):
    explorer = Explorer("", probe, {}, [])
    rotation = explorer.images.controls["rotate"].slider
    with monkeypatch.context() as patch:
        patch.setattr(Probe, "read", lambda *_: 1 / 0)
        rotation.value = 10
    assert "ZeroDivisionError" in explorer.alert.value
    rotation.value = 20
    assert explorer.alert.value == ""


def test_a_run_of_the_papers_stages_names_the_stages_that_it_lacks(run_copy):
    explorer = explorer_of(without_stages(run_copy, "07_transformations", "08_monitor"))
    assert "08_monitor adds it" in explorer.images.verdict.value
    assert " nats" in explorer.images.verdict.value
    assert "07_transformations and 08_monitor" in shown(explorer.failures.widget)


def test_a_suite_is_browsed_without_a_monitor(run, probe):
    failures = FailurePanel(
        replace(probe, monitor=None), {"suite": run.suite()}, ["08_monitor"], ui.Updates()
    )
    assert failures.unflagged.disabled
    assert "<img" in shown(failures.widget)
    assert "p = " not in shown(failures.widget)


def test_classes_without_a_profile_or_test_images(run, probe):
    trace, labels = run.trace("train"), run.split("train").labels
    known = np.flatnonzero(labels != 1)
    profiles = ProfileModel().fit(trace.activations[known], labels[known])
    monitor = Monitor().fit(trace[known], labels[known]).calibrate(run.trace("test"), min_class_size=1)
    test_labels = np.maximum(run.split("test").labels, 1)
    testing = Split(probe.testing.images, test_labels, probe.testing.rows)

    explorer = Explorer("", replace(probe, testing=testing, profiles=profiles, monitor=monitor), {}, [])
    assert [k for _, k in explorer.images.label.options] == list(range(1, 10))
    explorer.images.image.value = int(np.argmax((test_labels == 1) & (run.trace("test").predictions == 1)))
    explorer.neurons.bin_width.slider.value = 0.5
    assert explorer.alert.value == ""
    for words in ("so it has no distances", "has no histograms", "not fitted on this class"):
        assert words in shown(explorer)
    assert not re.search(r"\bnan\b", re.sub('src="[^"]*"', "", shown(explorer)))


def test_class_names_stay_text(run, probe):
    dataset = replace(probe.dataset, class_names=[f'<i>"{k}' for k in range(10)])
    page = shown(Explorer("<i>", replace(probe, dataset=dataset), {"suite": run.suite()}, []))
    assert "&lt;i&gt;&quot;0" in page
    assert "<i>" not in page


@pytest.fixture
def usual_runs(tmp_path, monkeypatch):
    """An empty runs/ folder, as an installed package would look for it."""
    monkeypatch.setattr(bundled, "IN_CHECKOUT", False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs"


def test_with_no_run_it_names_the_command_that_makes_one(usual_runs, capsys):
    command = "neuroprofile run --preset quick"
    assert command in show_explorer()._repr_html_()
    assert command in show_explorer("nowhere")._repr_html_()
    assert main(["explore", "nowhere"]) == 2 and command in capsys.readouterr().err
    assert list(usual_runs.parent.rglob("*")) == [usual_runs]


def test_which_run_is_chosen_and_trusted(usual_runs, quick_run, run_copy, monkeypatch):
    without_stages(run_copy.rename(usual_runs / "paper"), "04_derive_data")
    for name in ("quick", "lab"):
        (usual_runs / name).symlink_to(quick_run)
    assert chosen_folder(None, trust=False).folder.name == "quick"

    for trusted in (True, False):
        monkeypatch.setenv("NEUROPROFILE_EXPLORE_RUN", str(usual_runs / "lab"))
        monkeypatch.setenv("NEUROPROFILE_EXPLORE_TRUST", "1" if trusted else "")
        named, other = chosen_folder(None, trust=False), chosen_folder(usual_runs / "quick", trust=False)
        assert (named.folder.name, named.trust) == ("lab", trusted)
        assert (other.folder.name, other.trust) == ("quick", False)


@pytest.mark.release
def test_the_launcher_loads_no_tensorflow():
    script = "import sys, neuroprofile.explore.exploring; print('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


@pytest.fixture
def lab(quick_run, tmp_path_factory):
    """`neuroprofile explore`, for a user whose own "python3" kernel is another program."""
    home = tmp_path_factory.mktemp("lab")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    files = {
        "data/kernels/python3/kernel.json": {
            "argv": ["false"],
            "display_name": "Other",
            "language": "python",
        },
        "config/jupyter_server_config.json": {"ServerApp": {"open_browser": False}},
        "config/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings": {
            "fetchNews": "false",
            "checkForUpdates": False,
        },
        "config/jupyter_lab_config.json": {
            "LabApp": {
                "open_browser": False,
                "news_url": None,
                "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
                "extension_manager": "readonly",
            }
        },
    }
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(json.dumps(content))
    (home / "scratch").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JUPYTER")} | {
        "JUPYTER_PORT": str(port),
        "JUPYTER_PORT_RETRIES": "0",
        "JUPYTER_TOKEN": "for-this-test",
        "JUPYTER_PREFER_ENV_PATH": "0",
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_DATA_DIR": str(home / "data"),
        "IPYTHONDIR": str(home / "ipython"),
        "TMPDIR": str(home / "scratch"),
    }
    log = home / "log"
    with log.open("wb") as stream:
        command = [Path(sys.executable).with_name("neuroprofile"), "explore", quick_run]
        process = subprocess.Popen(command, env=environment, stdout=stream, stderr=stream)
    try:
        deadline = time.monotonic() + PATIENCE
        while "is running at" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield SimpleNamespace(process=process, address=f"http://127.0.0.1:{port}", scratch=home / "scratch")
    finally:
        process.terminate()
        process.wait(PATIENCE)
        print(log.read_text())


def assert_stops_cleanly(lab, number):
    started = psutil.Process(lab.process.pid).children(recursive=True)
    assert list(lab.scratch.glob("neuroprofile-*"))
    lab.process.send_signal(number)
    assert lab.process.wait(PATIENCE) == 0
    assert psutil.wait_procs(started, timeout=30)[1] == []
    assert list(lab.scratch.glob("neuroprofile-*")) == []


@pytest.mark.release
def test_sigterm_stops_jupyterlab(lab):
    assert_stops_cleanly(lab, signal.SIGTERM)


@pytest.mark.release
def test_jupyterlab_shows_the_librarys_distance_as_the_slider_moves(browser_page, lab, run, library):
    page, slowly = browser_page, {"timeout": PATIENCE * 1000}
    before = digest(run.folder), digest(bundled.notebook_path("explore"))
    page.set_default_timeout(slowly["timeout"])
    page.set_viewport_size({"width": 1280, "height": 2000})
    assert page.request.get(f"{lab.address}/api/contents").status == 403
    page.goto(f"{lab.address}/?token=for-this-test")
    page.get_by_text("(ipykernel) | Idle").wait_for()
    errors = []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_role("menu").get_by_text("Run All Cells", exact=True).click()

    row = np.flatnonzero(run.split("test").labels == 0)[0]
    distance = page.locator("tr", has=page.get_by_role("rowheader", name="Distance")).locator("td")
    upright = f"{library(row)[1]:,.1f} nats"
    expect(distance).to_have_text(upright, **slowly)

    angle_box = page.get_by_label("Rotation (°)", exact=True)
    track = page.locator(".widget-hbox", has=angle_box).locator(".noUi-base")
    handle, width = track.get_by_role("slider"), track.bounding_box()["width"]
    handle.drag_to(track, target_position={"x": 0.7 * width, "y": 2}, steps=4)
    angle = float(handle.get_attribute("aria-valuenow"))
    turned = f"{library(row, rotate=angle)[1]:,.1f} nats"
    assert turned != upright
    expect(distance).to_have_text(turned, **slowly)
    expect(angle_box).to_have_value(f"{angle:g}", **slowly)

    angle_box.fill("-40.5")
    angle_box.press("Enter")
    expect(distance).to_have_text(f"{library(row, rotate=-40.5)[1]:,.1f} nats", **slowly)
    page.wait_for_timeout(1000)  # for the slider to round it, if it were going to
    expect(angle_box).to_have_value("-40.5")

    expect(page.get_by_label("Transform", exact=True)).to_have_value("any", **slowly)
    output = page.locator(".jp-OutputArea-output", has=angle_box)
    expect(output.locator(".bqplot.figure")).to_have_count(3, **slowly)
    for words in ("at or below", "rotation (degrees)", "share of the class"):
        chart = output.locator(".bqplot.figure", has_text=words)
        expect(chart.get_by_text(words).first).to_be_visible(**slowly)
        sizes = "paths => paths.map(path => [path.getBBox().width, path.getBBox().height])"
        boxes = chart.locator("path.line").evaluate_all(sizes)
        assert any(min(box) > 10 for box in boxes), words
    assert errors == []
    assert output.evaluate("box => box.scrollWidth <= box.clientWidth")
    assert_stops_cleanly(lab, signal.SIGINT)
    assert (digest(run.folder), digest(bundled.notebook_path("explore"))) == before


@pytest.mark.release
def test_run_all_leaves_the_message_of_a_missing_stage_in_view(browser_page, lab, tmp_path):
    (served,) = lab.scratch.glob("neuroprofile-*/notebook")
    source = bundled.notebook_path("08_monitor").read_text(encoding="utf-8")
    (served / "08.ipynb").write_text(
        source.replace("run_dir = None", f"run_dir = '{tmp_path}'"), encoding="utf-8"
    )
    page = browser_page
    page.set_default_timeout(PATIENCE * 1000)
    page.goto(f"{lab.address}/lab/tree/08.ipynb?token=for-this-test")
    page.get_by_text("(ipykernel) | Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_role("menu").get_by_text("Run All Cells", exact=True).click()
    expect(page.get_by_text("Run 01_train.ipynb first")).to_be_in_viewport(ratio=0.9, timeout=60_000)
