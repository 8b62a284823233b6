"""Whether two classifiers are the same model, told by their weights and by what they compute."""

from itertools import combinations

import numpy as np
import pytest
import torch
from torch import nn

from neuroprofile import Classifier, Preprocess
from neuroprofile.models.classifier import with_layers
from neuroprofile.trace import same_model


def centred(x):
    return x - 0.5


class Small(nn.Module):
    def __init__(self, activation=torch.relu, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.activation, self.gain, self.calls = activation, gain, 0
        self.convolution, self.head = nn.Conv2d(3, 8, 3), nn.Linear(8, 3)

    def forward(self, x):
        self.calls += 1
        return self.head(self.activation(self.convolution(centred(x))).mean((2, 3))) * self.gain


class Edited(Small):
    def forward(self, x):
        return self.head(self.activation(self.convolution(centred(x))).amax((2, 3)))


def identity(module, **options):
    return Classifier(module, **options).identity()


def test_the_same_weights_with_another_activation_constant_helper_or_forward_differ(monkeypatch):
    identities = [identity(each) for each in (Small(), Small(torch.tanh), Small(gain=1.02), Edited())]
    monkeypatch.setitem(globals(), "centred", lambda x: x - 0.25)
    identities.append(identity(Small()))
    assert len({each.partition("-")[0] for each in identities}) == 1
    assert not any(same_model(a, b) for a, b in combinations(identities, 2))


def test_other_weights_another_layer_or_other_preprocessing_differ():
    nudged = Small()
    nudged.head.bias.data += 1e-6
    options = [{}, {"layer": "convolution"}, {"input_scale": 2}, {"preprocess": Preprocess(mean=1)}]
    identities = [identity(nudged), *(identity(Small(), **each) for each in options)]
    assert not any(same_model(a, b) for a, b in combinations(identities, 2))


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1.0003), (torch.float16, 1.005)])
def test_noise_as_between_processors_is_tolerated(dtype, gain):
    exact, noisy = identity(Small().to(dtype)), identity(Small(gain=gain).to(dtype))
    assert exact != noisy and same_model(exact, noisy)


def test_outputs_that_overflow_have_an_identity_too():
    overflowing = identity(Small(gain=np.inf))
    assert same_model(overflowing, identity(Small(gain=np.nan)))
    assert not same_model(overflowing, identity(Small()))


def test_a_trace_has_the_identity_and_does_not_compute_it_again(images):
    net = Classifier(module := Small())
    before = net.identity()
    assert net.trace(images).identity == before == identity(nn.DataParallel(Small()))
    other = with_layers(net, "auto")
    other.trace(images)
    module.gain, module.calls = 2.0, 0
    after = net.identity()
    assert other.trace(images).identity == after != before and module.calls == 2


def test_training_in_place_is_noticed(images):
    net = Classifier(module := Small())
    before = net.trace(images).identity
    module.head.weight.data += 0.1
    assert not same_model(net.trace(images).identity, before)


def test_a_weight_that_is_replaced_is_noticed(images):
    net = Classifier(module := Small())
    before = net.trace(images).identity
    module.head.weight = nn.Parameter(module.head.weight + 0.1)
    assert not same_model(net.trace(images).identity, before)


def test_a_model_of_an_unusual_size_is_probed_at_the_size_traced(images):
    head = nn.Linear(108, 3)
    nets = [Classifier(nn.Sequential(first, nn.Flatten(), head)) for first in (nn.ReLU(), nn.Tanh())]
    before = nets[0].identity()
    first, second = (net.trace(images).identity for net in nets)
    assert first == nets[0].identity() and same_model(first, before) and not same_model(first, second)
