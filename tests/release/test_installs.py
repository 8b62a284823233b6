"""Quick runs, audits and exports from a wheel and from a git URL. With one seed, they must also agree."""

import os
import re
import shutil
import sys
import tomllib

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from tiny_text import sentences, tiny_sentiment

pytestmark = pytest.mark.release

TIMM_FROM_A_FOLDER = """import numpy, timm, neuroprofile
timm.models._hub.save_for_hf(timm.create_model("test_resnet", num_classes=3), "m", safe_serialization=True)
trace = neuroprofile.Classifier("hf:m").trace(numpy.zeros((1, 200, 200, 3), "uint8"))
assert trace.logits.shape == (1, 3)"""


@pytest.fixture(scope="module")
def programs(call, tmp_path_factory):
    """The bin folder of a new venv."""
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def install(call, programs, repository):
    """Replace the project in the new venv. Its dependencies stay, since installing them takes minutes."""
    uv = shutil.which(os.environ.get("NEUROPROFILE_UV", "uv"))
    with_uv = [uv, "pip", "install", "--compile-bytecode", "--python", programs / "python"]
    installer = with_uv if uv else [programs / "pip", "install"]

    def replace(source):
        call(programs / "pip", "uninstall", "--yes", "neuroprofile")
        assert not (programs / "neuroprofile").exists()
        call(*installer, "--constraint", "requirements.txt", source, cwd=repository)

    return replace


@pytest.fixture(scope="module")
def quick_run(call, programs, tmp_path_factory):
    def run(*arguments):
        folder = tmp_path_factory.mktemp("elsewhere")
        call(programs / "neuroprofile", "run", "--preset", "quick", *arguments, cwd=folder)
        return folder / "runs/quick"

    return run


@pytest.fixture(scope="module")
def audited(call, programs):
    """Audit a run's network into the folder beside it, and export that."""

    def audit(run):
        test = run.with_name("test.npz")
        np.savez(test, x=np.load(run / "data/test_images.npy"), y=np.load(run / "data/test_labels.npy"))
        flags = ["--input-scale", "1/255", "--test", test, "--size", "20", "--require", "accuracy>0.6"]
        call(programs / "neuroprofile", "audit", run / "model.keras", *flags, cwd=run.parents[1])
        export = ["export", "runs/audit", "--max-error", "0.1", "--out", "guarded.onnx"]
        call(programs / "neuroprofile", *export, cwd=run.parents[1])
        return run

    return audit


@pytest.fixture(scope="module")
def wheel(call, repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", folder, cwd=repository)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def wheel_run(wheel, install, quick_run, audited):
    install(f"{wheel}[study,export]")
    return audited(quick_run())


@pytest.fixture(scope="module")
def git_run(wheel_run, repository, install, quick_run, audited):
    install(f"git+{repository.as_uri()}")  # over the packages of the wheel's extra
    return audited(quick_run())


def differing_tables(run, other):
    tables = (run / "tables").iterdir()
    return {path.name for path in tables if path.read_bytes() != (other / "tables" / path.name).read_bytes()}


@pytest.mark.parametrize("run", ["wheel_run", "git_run"])
def test_an_installed_package_writes_its_report(request, finished_stages, run):
    records = finished_stages(request.getfixturevalue(run))
    assert records["01_train"]["commit"] is None, "the run used a checkout"


def test_one_seed_gives_identical_tables(wheel_run, git_run):
    assert differing_tables(wheel_run, git_run) == differing_tables(git_run, wheel_run) == set()


def test_another_seed_gives_other_tables(wheel_run, quick_run):
    other = quick_run("--stages", "01-05", "--set", "seed=1")
    assert differing_tables(other, wheel_run) >= {"history.csv", "distances.csv", "summary.csv", "tests.csv"}


@pytest.mark.parametrize("run", ["wheel_run", "git_run"])
def test_an_installed_package_audits(request, run):
    assert "The gate passed" in (request.getfixturevalue(run).with_name("audit") / "report.html").read_text()


@pytest.mark.parametrize("run", ["wheel_run", "git_run"])
def test_an_installed_package_exports(request, run):
    folder = request.getfixturevalue(run)
    session = onnxruntime.InferenceSession(folder.parents[1] / "guarded.onnx")
    (predictions,) = session.run(["prediction"], {"images": np.load(folder / "data/test_images.npy")})
    assert np.array_equal(predictions, np.load(folder / "traces/test_logits.npy").argmax(axis=1))


def test_the_onnx_extra_is_light_and_audits(call, wheel, repository, tmp_path):
    call(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    empty = sum(path.lstat().st_size for path in venv.rglob("*") if path.is_file())
    call(venv / "bin/pip", "install", "--constraint", "requirements.txt", f"{wheel}[onnx]", cwd=repository)
    assert sum(path.lstat().st_size for path in venv.rglob("*") if path.is_file()) - empty < 800e6
    assert not re.search("(?i)tensorflow|keras|jupyter|ipython|papermill", call(venv / "bin/pip", "list"))

    labels, weights = np.arange(60) % 2, np.float32([[-1, 1]] * 16)
    noise = np.random.default_rng(0).integers(80, size=(60, 4, 4, 1))
    np.savez(tmp_path / "test.npz", x=noise + 175 * labels[:, None, None, None], y=labels)
    text = "g (float[n,4,4,1] x) => (float[n,2] y) { f = Flatten(x) y = MatMul(f, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "m.onnx")
    flags = "--test test.npz --input-scale 1/255 --mean 0.5 --require accuracy>=1"
    call(venv / "bin/neuroprofile", "audit", "m.onnx", *flags.split(), cwd=tmp_path)
    assert call(venv / "bin/neuroprofile", "score", "runs/audit", "test.npz", cwd=tmp_path).count("\n") == 61


def test_the_text_extra_audits_without_timm_or_torchvision(call, wheel, repository, tmp_path):
    call(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    pins = ["--constraint", "requirements.txt", "--constraint", "requirements-frameworks.txt"]
    call(venv / "bin/pip", "install", "--no-compile", *pins, f"{wheel}[text]", cwd=repository)
    assert not re.search("(?i)timm|torchvision|tensorflow|jupyter", call(venv / "bin/pip", "list"))

    for part in tiny_sentiment():
        part.save_pretrained(tmp_path / "model")
    texts, labels = sentences(300)
    pd.DataFrame({"text": texts, "label": labels}).to_csv(tmp_path / "test.csv", index=False)

    def audit_and_score(out):
        flags = ["--test", "test.csv", "--out", out, "--require", "accuracy>0.8", "changes.typos.drop>0"]
        call(venv / "bin/neuroprofile", "audit", "hf:model", *flags, cwd=tmp_path)
        return call(venv / "bin/neuroprofile", "score", out, "test.csv", cwd=tmp_path)

    from_the_wheel = audit_and_score("wheel")
    assert from_the_wheel.count("\n") == 301

    call(venv / "bin/pip", "uninstall", "--yes", "neuroprofile")
    url = f"git+file://localhost{repository.as_posix()}"  # after "name @", older pips need a host
    call(venv / "bin/pip", "install", *pins, f"neuroprofile[text] @ {url}", cwd=repository)
    assert audit_and_score("git") == from_the_wheel


def test_the_lowest_versions_of_timm_and_transformers_work(call, repository, tmp_path):
    python = tmp_path / "bin/python"
    call(sys.executable, "-m", "venv", tmp_path)
    project = tomllib.loads((repository / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    bounds = [each for each in extras["hf"] + extras["text"] if each.startswith(("timm", "transformers"))]
    lowest = [each.replace(">=", "==") for each in bounds]
    call(
        python, "-m", "pip", "install", f"{repository}[hf]", *lowest, "pytest", "hypothesis", "beautifulsoup4"
    )
    later = "not both_enlarges and not cannot_be_imitated"  # these build processors of later versions
    call(python, "-m", "pytest", "tests/models/test_hub.py", "-k", later, cwd=repository)
    call(python, "-c", TIMM_FROM_A_FOLDER, cwd=tmp_path)


def test_the_lowest_versions_that_we_ask_for_work(call, repository, tmp_path):
    python = tmp_path / "bin/python"
    call(sys.executable, "-m", "venv", tmp_path)
    project = tomllib.loads((repository / "pyproject.toml").read_text())["project"]
    bounds = [
        *project["dependencies"],
        *(x for extra in ("onnx", "tflite", "parquet") for x in project["optional-dependencies"][extra]),
    ]
    call(
        python,
        "-m",
        "pip",
        "install",
        *(each.replace(">=", "==") for each in bounds),
        "pytest",
        "hypothesis",
        "beautifulsoup4",
    )
    call(python, "-m", "pip", "install", "--no-deps", repository)
    audits = [f"tests/audit/test_{name}.py" for name in ("figures", "misreadings", "test_set")]
    without_extras = "-k", "not keras", "--ignore", "tests/images/reading/test_data_sets.py"
    call(
        python,
        "-m",
        "pytest",
        *audits,
        "tests/detectors",
        "tests/images/reading",
        *without_extras,
        cwd=repository,
    )
    call(python, "-m", "pytest", "--noconftest", "tests/models/test_tflite_graphs.py", cwd=repository)
