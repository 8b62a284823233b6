import numpy as np
import pytest
import torch
from torch import nn


class Block(nn.Module):
    """With one ReLU for both places, and work in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += x
        return self.relu(out)


class Residual(nn.Module):
    """Its head is not its last attribute, and it pools with a function."""

    def __init__(self, finish=lambda logits, features: logits):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.finish = nn.Linear(4, 3), finish
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.one, self.two, self.dropout = Block(), Block(), nn.Dropout()
        self.stem[1].running_mean.normal_(std=0.1)

    def features(self, x):
        return nn.functional.adaptive_avg_pool2d(self.two(self.one(self.stem(x))), 1).flatten(1)

    def forward(self, x):
        features = self.features(x)
        return self.finish(self.head(self.dropout(features)), features)


@pytest.fixture(scope="session")
def residual():
    return Residual


@pytest.fixture(scope="session")
def images():
    """Their maps are 4 x 4 with 4 channels, so no shape gives the channel axis away."""
    return np.random.default_rng(0).normal(size=(7, 6, 6, 3)).astype(np.float32)


@pytest.fixture(scope="session")
def expected(images):
    """The residual network's profile, logits and summary of its first block, from PyTorch alone."""
    module, batch = Residual().eval(), torch.tensor(images).permute(0, 3, 1, 2).contiguous()
    with torch.no_grad():
        block = module.one(module.stem(batch)).numpy()
        summary = np.hstack([block.mean(axis=(2, 3)), block.std(axis=(2, 3))])
        return module.features(batch).numpy(), module(batch).numpy(), summary
