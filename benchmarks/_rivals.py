"""pytorch-ood's detectors, fitted on the training images that ours get. Higher scores are more suspect."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from _subjects import Subject
from pytorch_ood import detector as ood
from sklearn.model_selection import ParameterGrid

from neuroprofile import Classifier, Trace


class Inputs(NamedTuple):
    images: Any
    trace: Trace


Score = Callable[[Inputs], np.ndarray]
_PERCENTILES = [0.65, 0.8, 0.9, 0.95]


def tuned_rivals(
    subject: Subject, train: Trace, sample: Inputs, measure: Callable[[np.ndarray], float]
) -> dict[str, Score]:
    """Each rival, with the options whose scores for `sample` do best by `measure`."""
    entrants = candidates(train, subject.train.labels)
    best: dict[str, list[tuple[float, Score]]] = {}
    if subject.blocks:
        entrants = chain(entrants, with_gradients(subject.net, subject.train[::50].images, subject.blocks))
    for name, score in entrants:
        if np.isfinite(scores := score(sample)).all():
            best.setdefault(name, []).append((measure(scores), score))
        else:
            print(f"{name} gives scores that are not finite under one of its options.")
    return {name: max(tried, key=lambda pair: pair[0])[1] for name, tried in best.items()}


def candidates(train: Trace, labels: np.ndarray) -> Iterator[tuple[str, Score]]:
    """Every rival that a trace is enough for, once for each of its options."""
    head, y = _head_of(train), torch.tensor(labels)
    weight, bias, width = head.weight.detach(), head.bias.detach(), head.in_features
    unused = torch.nn.Identity()
    pooled = {"backbone": None, "head": torch.nn.Sequential(torch.nn.Flatten(), head)}
    linear = {"encoder": unused, "head": head}
    rivals: list[tuple[str, Any, str, dict[str, Any], dict[str, list[Any]]]] = [
        ("max softmax", ood.MaxSoftmax, "logits", {"model": None}, {"t": [1, 2, 4]}),
        ("max logit", ood.MaxLogit, "logits", {"model": None}, {}),
        ("entropy", ood.Entropy, "logits", {"model": None}, {}),
        ("energy", ood.EnergyBased, "logits", {"model": None}, {"t": [0.5, 1, 2, 4]}),
        ("GEN", ood.GEN, "logits", {"model": None}, {"gamma": [0.01, 0.1, 0.5, 1]}),
        ("KL matching", ood.KLMatching, "logits", {"model": None}, {}),
        ("OpenMax", ood.OpenMax, "logits", {"model": None, "alpha": min(10, len(bias))}, {}),
        ("kNN", ood.KNN, "features", {"encoder": None}, {"k": [1, 10, 50, 200]}),
        ("Mahalanobis", ood.Mahalanobis, "features", {"encoder": None}, {}),
        ("Mahalanobis++", ood.Mahalanobis, "unit", {"encoder": None}, {}),
        ("relative Mahalanobis", ood.RMD, "features", {"encoder": None}, {}),
        (
            "multi-layer Mahalanobis",
            ood.MultiMahalanobis,
            "structured",
            {"model": [unused] * len(train.layers)},
            {},
        ),
        ("GMM", ood.GMM, "features", {"encoder": None}, {"reg": [1e-6, 1e-3]}),
        (
            "ViM",
            ood.ViM,
            "features",
            {"encoder": None, "w": weight, "b": bias},
            {"d": [width // 8, width // 4, width // 2]},
        ),
        ("DICE", ood.DICE, "features", {"encoder": None, "w": weight, "b": bias}, {"p": [0.1, 0.5, 0.9]}),
        ("fDBD", ood.fDBD, "features", linear, {}),
        ("NCI", ood.NCI, "features", linear, {"alpha": [0, 0.001, 0.01, 0.1]}),
        ("NNGuide", ood.NNGuide, "features", linear, {"k": [10, 50]}),
        ("SHE", ood.SHE, "features", linear, {}),
        ("ReAct", ood.ReAct, "feature_maps", pooled, {"percentile": [0.85, 0.9, 0.95, 0.99]}),
        ("ASH", ood.ASH, "feature_maps", pooled, {"percentile": _PERCENTILES}),
        ("SCALE", ood.SCALE, "feature_maps", pooled, {"percentile": _PERCENTILES}),
        ("VRA", ood.VRA, "feature_maps", pooled, {"upper_percentile": [0.9, 0.99]}),
    ]
    for name, kind, reads, fixed, grid in rivals:
        for options in ParameterGrid(grid):
            yield name, _fitted(kind(**fixed, **options), reads, train, y)


def with_gradients(net: Classifier, train_images: Any, blocks: list[Any]) -> Iterator[tuple[str, Score]]:
    """The rivals that run a PyTorch model themselves. NAC-UE's authors fit it on 1,000 images."""

    def batches(images: Any) -> Iterator[torch.Tensor]:
        for start in range(0, len(images), 50):
            batch = net.preprocess.normalised(np.asarray(images[start : start + 50], np.float32))
            yield torch.tensor(batch).permute(0, 3, 1, 2)

    def scoring(detector: Any) -> Score:
        return lambda inputs: np.concatenate([detector(batch).detach() for batch in batches(inputs.images)])

    for temperature in (1, 1000):
        yield "ODIN", scoring(ood.ODIN(net.model, temperature=temperature))
    for alpha in (100, 1000):
        for enough in (5, 50):
            detector = ood.NACUE(net.model, blocks, alpha=alpha, o_star=enough)
            yield "NAC-UE", scoring(detector.fit([*batches(train_images)]))


def _fitted(detector: Any, reads: str, train: Trace, labels: torch.Tensor) -> Score:
    method = "features" if reads == "unit" else reads
    if detector.requires_fit:
        arguments = (_read(train, reads), labels)
        getattr(detector, f"fit_{method}")(*arguments[: 1 if isinstance(detector, ood.NCI | ood.fDBD) else 2])

    @torch.no_grad()
    def score(inputs: Inputs) -> np.ndarray:
        parts = (inputs.trace[start : start + 1000] for start in range(0, len(inputs.trace), 1000))
        return np.concatenate([getattr(detector, f"predict_{method}")(_read(part, reads)) for part in parts])

    return score


def _read(trace: Trace, what: str) -> Any:
    features = torch.tensor(trace.activations)
    return {
        "logits": torch.tensor(trace.logits),
        "features": features,
        "unit": torch.nn.functional.normalize(features),
        "feature_maps": features[:, :, None, None],
        "structured": [torch.tensor(values) for values in trace.layers.values()],
    }[what]


def _head_of(train: Trace) -> torch.nn.Linear:
    """The output layer, recovered by least squares so that it comes from any framework."""
    profiles = np.column_stack([train.activations, np.ones(len(train))]).astype(np.float64)
    solution = torch.tensor(np.linalg.lstsq(profiles, train.logits)[0], dtype=torch.float32)
    head = torch.nn.Linear(len(solution) - 1, solution.shape[1]).requires_grad_(False)
    head.weight.copy_(solution[:-1].T)
    head.bias.copy_(solution[-1])
    return head
