"""Tracing real networks with layers="auto", beside each framework's bare forward pass at its best batch size."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from _common import after_a_pause, show_ratio
from _real import IMAGENET, PHOTOGRAPHS, RESNET_8, place, resnet_20

from neuroprofile import Classifier, Preprocess, load_images
from neuroprofile.arrays import usable_cores

TRIES = 11
Forward = Callable[[Any], Any]


def compare(
    name: str, net: Classifier, images: np.ndarray, passes: Iterable[tuple[Forward, Any, int]]
) -> None:
    """`passes` has a function, its inputs made ready, and a batch size. Tries alternate, and medians count."""
    works = [lambda: net.trace(images)] + [
        lambda f=forward, x=inputs, n=size: [f(x[i : i + n]) for i in range(0, len(x), n)]  # type: ignore[misc]
        for forward, inputs, size in passes
    ]
    ours, *bare = np.median([[after_a_pause(work) for work in works] for _ in range(TRIES)], axis=0)
    show_ratio(f"{name}, {len(net.trace(images[:1]).layers)} layers", ours, min(bare))


def cifar() -> np.ndarray:
    return load_images(place("CIFAR-10-dataset/test"), lazy=True).images[::39][:256]


def pytorch() -> None:
    import timm
    import torch

    torch.set_grad_enabled(False)
    flowers = load_images(place("flower_photos/dataset/val"), preprocess=PHOTOGRAPHS, lazy=True).images[:16]
    resnet_18 = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    for name, module, images, sizes in (
        ("20", resnet_20(), cifar(), (32, 64)),
        ("18", resnet_18, flowers, (4,)),
    ):
        net = Classifier(module, preprocess=Preprocess(**IMAGENET), layers="auto")
        inputs = torch.tensor(net.preprocess.normalised(images.astype(np.float32))).permute(0, 3, 1, 2)
        passes = [(module, each, size) for each in (inputs, inputs.contiguous()) for size in sizes]
        compare(f"ResNet-{name}, PyTorch", net, images, passes)


def onnx() -> None:
    import onnxruntime
    import torch

    with tempfile.TemporaryDirectory() as folder:
        path, images, options = Path(folder, "m.onnx"), cifar(), onnxruntime.SessionOptions()
        named = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
        torch.onnx.export(resnet_20(), (torch.ones(2, 3, 32, 32),), path, dynamo=False, **named)
        options.intra_op_num_threads = usable_cores()
        session = onnxruntime.InferenceSession(path, options)
        net = Classifier(path, preprocess=Preprocess(**IMAGENET), layers="auto")
    inputs = net.preprocess.normalised(images.astype(np.float32)).transpose(0, 3, 1, 2).copy()
    compare(
        "ResNet-20, ONNX",
        net,
        images,
        [(lambda x: session.run(None, {"x": x}), inputs, n) for n in (16, 64)],
    )


def tflite() -> None:
    from ai_edge_litert.interpreter import Interpreter

    def bare(path: Path, size: int) -> Forward:
        interpreter = Interpreter(str(path), num_threads=usable_cores())
        given, got = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
        interpreter.resize_tensor_input(given, [size, 32, 32, 3])
        interpreter.allocate_tensors()
        return lambda x: (interpreter.set_tensor(given, x), interpreter.invoke(), interpreter.get_tensor(got))

    images = cifar()
    for name, inputs in (("", images.astype(np.float32)), ("_quant", (images - 128.0).astype(np.int8))):
        path = place(f"{RESNET_8}/pretrainedResnet{name}.tflite")
        passes = [(bare(path, size), inputs, size) for size in (1, 16)]
        compare(f"ResNet-8, TFLite {inputs.dtype}", Classifier(path, layers="auto"), images, passes)


def keras() -> None:
    net, images = Classifier(place(f"{RESNET_8}/pretrainedResnet.h5"), layers="auto"), cifar()
    import tensorflow as tf

    forward = tf.function(lambda x: net.model(x, training=False))
    compare(
        "ResNet-8, Keras", net, images, [(forward, images.astype(np.float32), size) for size in (64, 256)]
    )


FRAMEWORKS = {each.__name__: each for each in (pytorch, onnx, tflite, keras)}

if __name__ == "__main__":
    if sys.argv[1:]:
        FRAMEWORKS[sys.argv[1]]()
    else:
        for name in FRAMEWORKS:  # a process each, since their threads would get in each other's way
            subprocess.run([sys.executable, __file__, name], check=True)
