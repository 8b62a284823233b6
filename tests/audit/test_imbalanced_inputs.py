"""The input checks on small networks that were trained on imbalanced classes."""

from dataclasses import dataclass, replace
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from scipy.special import softmax
from sklearn.datasets import load_digits

from neuroprofile import Classifier, Preprocess
from neuroprofile.cli import main
from neuroprofile.data.dataset import Split
from neuroprofile.data.label_checks import Weights, paired_z
from neuroprofile.images.input_checks import check_model
from neuroprofile.models.traced_sample import TracedSample

DIGITS = load_digits()
UNIT = Preprocess(scale=1 / 255)
RAW = Preprocess()
CENTRED = Preprocess(scale=1 / 255, mean=0.5, std=0.5)


@dataclass(frozen=True)
class Case:
    """A network with one hidden layer, the preprocessing that it was trained with, and a test set."""

    parameters: list[np.ndarray]
    preprocess: Preprocess
    test: Split

    def save(self, path):
        nodes = [
            helper.make_node("Flatten", ["x"], ["flat"]),
            helper.make_node("Gemm", ["flat", "p0", "p1"], ["summed"]),
            helper.make_node("Relu", ["summed"], ["hidden"]),
            helper.make_node("Gemm", ["hidden", "p2", "p3"], ["y"]),
        ]
        graph = helper.make_graph(
            nodes,
            "imbalanced",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", *self.test.images.shape[1:]])],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", len(self.parameters[3])])],
            [numpy_helper.from_array(np.float32(each), f"p{k}") for k, each in enumerate(self.parameters)],
        )
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
        return path

    def failures(self, folder, preprocess):
        net = Classifier(self.save(folder / "model.onnx"), preprocess=preprocess)
        sample = TracedSample.draw(net, self.test, size=256, seed=0)
        names = [str(label) for label in range(len(self.parameters[3]))]
        dataset = SimpleNamespace(shape=self.test.images.shape[1:], class_names=names)
        return list(check_model(sample, dataset, 0))

    def accuracy(self):
        inputs = self.preprocess.normalised(np.float32(self.test.images)).reshape(len(self.test), -1)
        hidden = np.maximum(inputs @ self.parameters[0] + self.parameters[1], 0)
        logits = hidden @ self.parameters[2] + self.parameters[3]
        return np.mean(logits.argmax(axis=1) == self.test.labels)

    def without_class(self, label, penalty):
        biases = self.parameters[3].copy()
        biases[label] -= penalty
        return replace(self, parameters=[*self.parameters[:3], biases])


def noisy_digits(rng, pool, shares, size, noise, tint):
    """Each class but the first is one digit of the `pool`. The first has all the other digits."""
    counts = np.maximum(1, np.round(shares * size)).astype(int)
    digits = DIGITS.target[pool]
    classes = np.where(digits > 10 - len(shares), 10 - digits, 0)
    rows = np.concatenate([rng.choice(pool[classes == label], count) for label, count in enumerate(counts)])
    pixels = DIGITS.images[rows, ..., None] * 16 * tint
    pixels += rng.normal(0, noise, pixels.shape)
    labels = np.repeat(np.arange(len(shares)), counts)
    return Split(pixels.clip(0, 255).astype(np.uint8), labels, np.arange(len(labels)))


def trained(rng, inputs, labels, *, steps, class_weighted):
    """The parameters after Adam on the cross-entropy, in batches of 128."""
    counts = np.bincount(labels)
    weights = len(labels) / (len(counts) * counts) if class_weighted else np.ones(len(counts))
    first = rng.normal(0, inputs.shape[1] ** -0.5, (inputs.shape[1], 16))
    parameters = [first, np.zeros(16), rng.normal(0, 0.25, (16, len(counts))), np.zeros(len(counts))]
    means = [np.zeros_like(each) for each in parameters]
    squares = [np.zeros_like(each) for each in parameters]
    for step in range(1, steps + 1):
        batch = rng.integers(len(labels), size=128)
        hidden = np.maximum(inputs[batch] @ parameters[0] + parameters[1], 0)
        residuals = softmax(hidden @ parameters[2] + parameters[3], axis=1)
        residuals[np.arange(128), labels[batch]] -= 1
        residuals *= weights[labels[batch], None]
        back = (residuals @ parameters[2].T) * (hidden > 0)
        gradients = [inputs[batch].T @ back, back.sum(axis=0), hidden.T @ residuals, residuals.sum(axis=0)]
        for k, gradient in enumerate(gradients):
            means[k] += 0.1 * (gradient - means[k])
            squares[k] += 0.001 * (gradient**2 - squares[k])
            spread = np.sqrt(squares[k] / (1 - 0.999**step)) + 1e-8
            parameters[k] -= 0.01 * means[k] / (1 - 0.9**step) / spread
    return parameters


def random_case(seed, **fixed):
    """A case whose traits are drawn at random, except for those that are `fixed`."""
    rng = np.random.default_rng(seed)
    drawn = {
        "n_classes": rng.choice([2, 2, 3, 5]),
        "rare_share": rng.choice([0.01, 0.02, 0.03, 0.05, 0.1, 0.2]),
        "noise": rng.choice([10, 60, 120]),
        "steps": rng.choice([20, 100, 400]),
        "class_weighted": rng.random() < 0.4,
        "overconfidence": rng.choice([1, 1, 3, 10]),
        "test_size": rng.choice([100, 300, 1000, 4000]),
        "preprocess": [UNIT, UNIT, CENTRED, RAW][rng.integers(4)],
        "tint": np.array([1, 0.8, 0.5]) if rng.random() < 0.3 else np.ones(1),
    }
    traits = SimpleNamespace(**drawn | fixed)
    shares = np.full(traits.n_classes, min(traits.rare_share, 0.5 / traits.n_classes))
    shares[0] = 1 - shares[1:].sum()
    rows = rng.permutation(len(DIGITS.target))
    train = noisy_digits(rng, rows[:900], shares, 1000, traits.noise, traits.tint)
    test = noisy_digits(rng, rows[900:], shares, traits.test_size, traits.noise, traits.tint)
    inputs = traits.preprocess.normalised(np.float32(train.images)).reshape(len(train), -1)
    parameters = trained(rng, inputs, train.labels, steps=traits.steps, class_weighted=traits.class_weighted)
    parameters[2] *= traits.overconfidence
    parameters[3] *= traits.overconfidence
    return Case(parameters=parameters, preprocess=traits.preprocess, test=test)


def advised(failure):
    """The preprocessing that a failed check names, if it has one mean and no reversed channels."""
    words = failure.message.partition(" fits this model better")[0].split()
    flags = dict(zip(words[::2], words[1::2], strict=True))
    return Preprocess(
        scale=float(Fraction(flags["--input-scale"])),
        mean=float(flags.get("--mean", 0)) or None,
        std=float(flags["--std"]) if flags.get("--std", "1") != "1" else None,
    )


def good_case(seed, **fixed):
    """A well-trained network on pixels from 0 to 1, with 3% of the images in each rare class."""
    traits = {"rare_share": 0.03, "noise": 30, "steps": 300, "class_weighted": False, "overconfidence": 1}
    traits |= {"n_classes": 2, "test_size": 2000, "preprocess": UNIT, "tint": np.ones(1)}
    return random_case(seed, **traits | fixed)


def test_no_working_model_with_the_right_preprocessing_is_stopped(tmp_path):
    cases = {seed: random_case(seed) for seed in range(1000, 1060)}
    # Training can fail outright, and the check "chance" is meant to stop such a model.
    working = {seed: case for seed, case in cases.items() if case.accuracy() > 1 / len(case.parameters[3])}
    assert len(working) >= 50
    assert [seed for seed, case in working.items() if case.failures(tmp_path, case.preprocess)] == []


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("penalty", [15, 99])
def test_a_model_that_has_lost_a_class_is_left_to_the_gates(tmp_path, n_classes, penalty):
    for seed in range(3):
        assert good_case(seed, n_classes=n_classes).without_class(1, penalty).failures(tmp_path, UNIT) == []


def test_the_audit_of_such_a_model_fails_its_gate(tmp_path):
    case = good_case(0, test_size=400).without_class(1, 99)
    np.savez(tmp_path / "test.npz", x=case.test.images, y=case.test.labels)
    files = [case.save(tmp_path / "lost.onnx"), "--test", tmp_path / "test.npz", "--out", tmp_path / "out"]
    flags = "--input-scale 1/255 --changes noise --size 2 --set views=0 copies=300"
    gate = "--require classes.1.accuracy>=0.5"
    assert main(["audit", *map(str, files), *flags.split(), *gate.split()]) == 1


@pytest.mark.parametrize("seed", range(4))
def test_unscaled_pixels_are_caught_and_the_advice_is_accepted(tmp_path, seed):
    case = good_case(seed, rare_share=0.1)
    (failure,) = case.failures(tmp_path, RAW)
    assert advised(failure) == UNIT
    assert case.failures(tmp_path, advised(failure)) == []


def test_swapped_classes_are_caught_when_one_is_rare(tmp_path):
    case = good_case(0)
    swapped = replace(case, test=replace(case.test, labels=1 - case.test.labels))
    assert [failure.check for failure in swapped.failures(tmp_path, UNIT)] == ["classes"]


def test_the_weights_restore_the_class_prior():
    weights = Weights.of(np.array([0, 0, 0, 2]), all_labels=np.repeat([0, 2], [90, 10]))
    assert weights.natural == pytest.approx([0.3, 0.3, 0.3, 0.1])
    assert weights.balanced == pytest.approx([1 / 6, 1 / 6, 1 / 6, 0.5])


def test_equal_weights_give_mcnemars_statistic():
    first = np.repeat([True, False, True], [12, 4, 9])
    second = np.repeat([False, True, True], [12, 4, 9])
    assert paired_z(first, second, np.full(25, 1 / 25)) == pytest.approx((12 - 4) / np.sqrt(12 + 4))
