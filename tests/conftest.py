import gc
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from filelock import FileLock
from scipy import ndimage

from neuroprofile import Trace
from neuroprofile.data.dataset import Dataset, Split

# Three frameworks leave millions of objects for the collector to walk through.
gc.set_threshold(100_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker starts on the quick run and nbval, which take longest. Tests that only read the run come last."""
    items.sort(key=lambda item: -1 if "nbval_finds" in item.name else "quick_run" in item.fixturenames)
    if config.pluginmanager.has_plugin("xdist"):
        for item in items:  # those that share a slow fixture go to one worker, which makes it once
            group = "audited" if "audited" in item.fixturenames else item.path.stem
            late = "quick_run" in item.fixturenames
            item.add_marker(pytest.mark.xdist_group("nbval" if item is items[0] else f"{group}-{late}"))


class LinearNet:
    """A small network in NumPy: enough for anything that only needs a trace method."""

    def __init__(self, pixels, classes=3):
        generator = np.random.default_rng(0)
        self.hidden = generator.normal(size=(pixels, 24)) / pixels**0.5
        self.head = generator.normal(size=(24, classes))
        self.seen = 0

    def trace(self, images):
        self.seen += len(images)
        flat = np.asarray(images, np.float64).reshape(len(images), -1) / 255
        activations = np.maximum((flat - flat.mean(axis=1, keepdims=True)) @ self.hidden, 0)
        return Trace(activations, activations @ self.head)


@pytest.fixture
def toy():
    """A network, smooth random images, and labels that it gets right except for the first."""
    blobs = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(80, 12, 10, 1)), (0, 1.5, 1.5, 0))
    images = (blobs * 500 + 100).clip(0, 255).astype(np.uint8)
    net = LinearNet(120)
    labels = net.trace(images).predictions
    labels[0] = (labels[0] + 1) % 3
    return net, images, labels


@pytest.fixture
def toy_split(toy):
    return Split(toy[1], toy[2], np.arange(len(toy[2])))


@pytest.fixture
def toy_dataset():
    return Dataset(
        name="toy",
        is_paper_data=False,
        class_names=["a", "b", "c"],
        image_shape=[12, 10, 1],
        value_range=[0, 255, True],
        model_name=None,
        input_scale=1 / 255,
        weights="",
    )


@pytest.fixture(scope="session")
def neuroprofile():
    """Run the installed command, check its exit status and return the finished process."""

    def command(*arguments, status=0):
        program = Path(sys.executable).with_name("neuroprofile")
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return command


@pytest.fixture(scope="session")
def without_kernels():
    """A context in which a run executes its notebooks here, since a kernel takes seconds to start. It lists them."""
    from neuroprofile.storage import bundled
    from neuroprofile.study import execution

    @contextmanager
    def context():
        names = []

        def execute(name, folder, parameters, environment, bar):
            names.append(name)
            first, *others = bundled.code_cells(name)
            exec(first, namespace := {"display": repr})
            with patch.dict(os.environ, environment):
                exec("\n".join(others), namespace | {"run_dir": folder, **parameters})
            (folder / "notebooks").mkdir(exist_ok=True)
            return shutil.copyfile(bundled.notebook_path(name), folder / ".work" / f"{name}.ipynb")

        with patch.object(execution, "execute", execute):
            yield names

    return context


@pytest.fixture(scope="session")
def quick_run(neuroprofile, tmp_path_factory):
    """A finished quick run, to read only. NEUROPROFILE_TEST_RUN names one to use instead of a new one."""
    if named := os.environ.get("NEUROPROFILE_TEST_RUN"):
        return Path(named).resolve(strict=True)
    home = tmp_path_factory.getbasetemp()
    folder = (home.parent if "PYTEST_XDIST_WORKER" in os.environ else home) / "quick"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            neuroprofile("run", "--preset", "quick", "--out", folder)
    return folder


@pytest.fixture
def run_copy(quick_run, tmp_path):
    """The quick run in another place, for a test to change."""
    return shutil.copytree(quick_run, tmp_path / "moved run")


@pytest.fixture(scope="session")
def small_transformer(tmp_path_factory):
    """A folder in the Hub's form, with an untrained ViT for pictures of 8 x 8."""
    import transformers

    folder = tmp_path_factory.mktemp("vit")
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    names = dict(enumerate(["owl", "crane", "crane", "cat"]))
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, id2label=names, initializer_range=0.5, **sizes
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 8, "image_std": [0.2, 0.3, 0.4]}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.fixture(scope="session")
def guide():
    """The code blocks of a language in one section of docs/your-own-model.md."""
    text = (Path(__file__).parents[1] / "docs/your-own-model.md").read_text(encoding="utf-8")
    sections = {part.partition("\n")[0]: part for part in text.split("\n## ")}
    return lambda title, language: re.findall(rf"(?ms)^```{language}\n(.*?)^```", sections[title])


@pytest.fixture
def lost_in_print(browser_page):
    """What a page would hide, clip or set under 6 points on A4, whose margins leave 688 by 1,016 pixels."""

    def lost(path):
        browser_page.set_viewport_size({"width": 688, "height": 1000})
        browser_page.emulate_media(media="print")
        browser_page.goto(path.as_uri())
        return browser_page.evaluate(
            """[...document.querySelectorAll('table, td, img, pre, math, code, .file, .code span')].filter(part =>
                !part.checkVisibility() || part.getBoundingClientRect().right > 689
                || (part.tagName == 'IMG' && part.height > 1016)
                || part.scrollWidth > part.clientWidth + 1 || parseFloat(getComputedStyle(part).fontSize) < 8
            ).map(part => part.closest('[id]').id)"""
        )

    return lost


@pytest.fixture
def browser_page():
    """A page in headless Chromium. Closed after each test, since Playwright holds the thread's event loop."""
    from playwright.sync_api import sync_playwright  # here, since the real-model checks have no browser

    name = os.environ.get("NEUROPROFILE_CHROMIUM")
    program = shutil.which(name) if name else shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Chromium was not found: put it on PATH, or name it in NEUROPROFILE_CHROMIUM.")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", *offline])
        yield browser.new_page()
        browser.close()
