"""Public models as exported files, and one of those far from this package."""

import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from neuroprofile import Audit, Preprocess, load_images

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from _real import IMAGENET, RESNET_8, place, resnet_20

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif("NEUROPROFILE_REAL" not in os.environ, reason="NEUROPROFILE_REAL is not set."),
    pytest.mark.filterwarnings("ignore"),
]
SMALL = {"changes": ["noise", "blur"], "search_size": 2, "copies": 400, "errors_size": 200}
ALONE = """import json, numpy, onnxruntime
found = onnxruntime.InferenceSession("g.onnx").run(["prediction", "risk"], {"images": numpy.load("images.npy")})
print(json.dumps([each.tolist() for each in found]))"""
IN_A_PAGE = """async pixels => {
  const ort = await import("/package/dist/ort.wasm.min.mjs");
  const session = await ort.InferenceSession.create("/g.onnx");
  const found = await session.run({images: new ort.Tensor("uint8", Uint8Array.from(pixels), [20, 32, 32, 3])});
  return [[...found.prediction.data].map(Number), [...found.risk.data]];
}"""


@pytest.fixture(scope="module")
def cifar():
    data = load_images(pd.DataFrame({"file": sorted(place("CIFAR-10-dataset/test").glob("*/*"))[::10]}))
    return data.images, np.arange(1000) // 100


def as_onnx(folder):
    import torch

    batch = ({0: torch.export.Dim("n")},)
    torch.onnx.export(resnet_20(), (torch.zeros(2, 3, 32, 32),), folder / "m.onnx", dynamic_shapes=batch)
    return folder / "m.onnx"


@pytest.mark.parametrize("form", ["PyTorch", "ONNX", "int8 ONNX", "Keras", "timm"])
def test_it_exports_and_passes_its_own_check(cifar, tmp_path, form):
    import onnx
    from onnxruntime.quantization import quantize_static

    test, options = cifar, SMALL | {"preprocess": Preprocess(**IMAGENET)}
    if form == "timm":
        model, options = "hf:timm/resnet18.a1_in1k", SMALL | {"copies": 30, "errors_size": 30}
        files = sorted(place("imagewoof/val").glob("*/ILSVRC2012_val_*"))[::2]
        test = pd.DataFrame({"file": files, "label": [path.parent.name for path in files]})
    elif form == "Keras":
        model, options = place(f"{RESNET_8}/pretrainedResnet.h5"), SMALL
    else:
        model = resnet_20() if form == "PyTorch" else as_onnx(tmp_path)
    if form == "int8 ONNX":
        sample = options["preprocess"].normalised(np.float32(cifar[0][::10])).transpose(0, 3, 1, 2)
        batches = iter([{onnx.load(model).graph.input[0].name: sample}])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        quantize_static(model, model := tmp_path / "int8.onnx", reader)
    onnx.checker.check_model(Audit.run(model, test, **options).export(tmp_path / "g.onnx"), full_check=True)


def test_the_same_answers_with_only_onnxruntime_and_in_a_browser(cifar, tmp_path):
    from playwright.sync_api import sync_playwright

    audit, images = (
        Audit.run(as_onnx(tmp_path), cifar, preprocess=Preprocess(**IMAGENET), **SMALL),
        cifar[0][::50],
    )
    audit.export(tmp_path / "g.onnx", max_error=0.05)
    np.save(tmp_path / "images.npy", images)
    run = partial(subprocess.check_output, cwd=tmp_path, text=True, env=os.environ | {"PYTHONPATH": ""})
    run([sys.executable, "-m", "venv", "bare"])
    run(["bare/bin/pip", "install", "--quiet", "onnxruntime", "numpy"])
    answers = [json.loads(run(["bare/bin/python", "-c", ALONE]))]
    shutil.unpack_archive(tmp_path / run(["npm", "pack", "--silent", "onnxruntime-web"]).strip(), tmp_path)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            answers.append(page.evaluate(IN_A_PAGE, images.ravel().tolist()))
        server.shutdown()
    scores = audit.score(images)
    for predictions, risks in answers:
        assert predictions == [*scores.prediction] and risks == pytest.approx([*scores.risk], abs=2e-3)
