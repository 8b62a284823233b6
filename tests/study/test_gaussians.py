import numpy as np
import pytest
from scipy.stats import norm

from neuroprofile.study.baselines import GaussianProfiles


def test_one_component_is_a_normal_curve_for_each_neuron():
    values, labels = np.random.default_rng(0).gamma(2, size=(80, 3)), np.arange(80) % 2
    values[:, 0] = 0
    members = values[labels == 1]
    spread = np.sqrt(members.var(axis=0) + 0.01 * members.var(axis=0).mean())
    expected = -norm.logpdf(values[:5], members.mean(axis=0), spread).sum(axis=1)
    model = GaussianProfiles(components=1, seed=0).fit(values, labels)
    assert model.distance(values[:5], np.ones(5, int)) == pytest.approx(expected)


def test_a_mixture_sees_the_gap_between_two_clusters():
    values = np.random.default_rng(0).normal(np.resize([-5, 5], 400))[:, None]
    single, mixture = (GaussianProfiles(components=n, seed=0).fit(values, np.zeros(400, int)) for n in (1, 8))
    middle_and_cluster, classes = np.array([[0.0], [5.0]]), np.zeros(2, int)
    assert (
        np.diff(single.distance(middle_and_cluster, classes))
        > 0
        > np.diff(mixture.distance(middle_and_cluster, classes))
    )
