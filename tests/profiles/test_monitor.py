import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from neuroprofile import Monitor, Trace
from neuroprofile.profiles.class_model import ClassModel, ClassScorer
from neuroprofile.profiles.conformal import Calibration
from neuroprofile.profiles.monitor import UNSEEN, PooledCalibrationWarning
from neuroprofile.profiles.shared_bins import SharedBins

CENTRES = np.random.default_rng(0).normal(size=(3, 4, 40))


def inputs(n, seed, spread=0.4):
    """Three classes of four clusters each, after a ReLU, with a dead neuron."""
    generator = np.random.default_rng(seed)
    labels = np.arange(n) % 3
    values = np.maximum(
        CENTRES[labels, generator.integers(4, size=n)] + generator.normal(0, spread, (n, 40)), 0
    )
    values[:, 0] = 0
    return Trace(values.astype(np.float32), 6 * np.eye(3)[labels] + generator.normal(size=(n, 3))), labels


@pytest.fixture(scope="module")
def monitor():
    return Monitor().fit(*inputs(1500, 0)).calibrate(inputs(3000, 1)[0])


def auroc(monitor, ordinary, suspect):
    truth = np.r_[np.zeros(len(ordinary)), np.ones(len(suspect))]
    return roc_auc_score(truth, np.r_[monitor.score(ordinary), monitor.score(suspect)])


def test_the_compiled_measures_equal_a_plain_loop():
    train, queries = inputs(900, 0)[0].activations[::3], inputs(9, 1, spread=1)[0].activations.copy()
    queries[-1] = 0
    bins = SharedBins.fit(train)
    model = ClassModel.fit(train, bins, components=5, seed=0)
    pooled = np.random.default_rng(0).uniform(1, 2, (40, 8))
    measured = ClassScorer(model, bins, pooled).measure(queries, np.arange(9))

    def numbers_of(profile):
        unit = (profile / (np.linalg.norm(profile.astype(float)) or 1)).astype(np.float32)
        return unit, [
            0 if v == 0 else 1 + sum(v > edge for edge in bins.edges[j, 1:-1]) for j, v in enumerate(unit)
        ]

    counts = np.zeros((40, 8))
    for profile in train:
        counts[range(40), numbers_of(profile)[1]] += 1
    assert (
        abs(model.counts.sum(axis=0) - counts).sum() <= 0.02 * counts.sum()
    )  # a value on an edge may round over it
    prior = (model.counts.sum(axis=0) + 0.1) / (len(train) + 0.8)
    for profile, best, ratio, residual in zip(queries, *measured, strict=True):
        unit, numbers = numbers_of(profile)
        costs = [
            -sum(
                np.log((group[j, b] + 0.2 * prior[j, b]) / (group[j].sum() + 0.2))
                for j, b in enumerate(numbers)
            )
            for group in model.counts
        ]
        left = np.linalg.lstsq(model.basis, unit - model.mean)[1][0] ** 0.5
        assert best == np.argmin(costs)
        assert (ratio, residual) == pytest.approx(
            (min(costs) / pooled[range(40), numbers].sum(), left), rel=1e-4
        )


def test_it_notices_strange_profiles_and_narrow_wins(monitor):
    ordinary = inputs(300, 2)[0]
    wrong_class = Trace(np.roll(ordinary.activations, 1, axis=0), ordinary.logits)
    narrow = Trace(ordinary.activations, ordinary.logits / 50)
    blind = Monitor(use_logits=False).fit(*inputs(1500, 0))
    assert min(auroc(monitor, ordinary, wrong_class), auroc(monitor, ordinary, narrow)) > 0.97
    assert auroc(blind, ordinary, narrow) == pytest.approx(0.5)
    assert auroc(Monitor(components=0).fit(*inputs(1500, 0)), ordinary, wrong_class) > 0.97


def test_batch_normalisation_before_the_head_keeps_the_resting_bin():
    profiles = inputs(600, 0)[0].activations
    gains, offsets = np.resize(np.float32([2, -0.5]), 40), np.linspace(-3, 3, 40, dtype=np.float32)
    assert SharedBins.fit(profiles * gains + offsets).rest == pytest.approx(offsets)
    assert not SharedBins.fit(np.random.default_rng(0).normal(size=(500, 5))).rest.any()


def test_false_alarms_come_at_the_rate_asked_for(monitor):
    fresh = inputs(9000, 3)[0]
    for k in range(3):
        assert (monitor.p_value(fresh)[fresh.predictions == k] <= 0.05).mean() == pytest.approx(
            0.05, abs=0.025
        )


def test_p_values_worked_by_hand():
    held = Calibration(np.array([1.0, 2, 3, 3, 9]), np.array([0, 0, 0, 0, 1]), n_classes=3, min_class_size=2)
    p_values = held.p_value(np.array([3.0, 3.5, 0, 5, 10]), np.array([0, 0, 0, 1, 2]))
    assert p_values.tolist() == [3 / 5, 1 / 5, 1, 2 / 6, 1 / 6]
    assert held.pooled_classes.tolist() == [1, 2]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 6), min_size=2, max_size=25), st.floats(0, 1))
def test_no_rate_is_exceeded_even_with_ties(values, rate):
    scores, zeros = np.array(values, float), np.zeros(len(values), int)
    p_values = [
        Calibration(np.delete(scores, i), zeros[1:], 1, 1).p_value(scores[[i]], zeros[:1])[0]
        for i in range(len(values))
    ]
    assert np.mean(np.array(p_values) <= rate) <= rate


def test_a_small_class_is_pooled_and_says_so():
    held_out = inputs(600, 1)[0]
    held_out = held_out[(held_out.predictions != 2) | (np.arange(600) < 30)]
    with pytest.warns(PooledCalibrationWarning, match="Classes 2 .*no false-alarm guarantee"):
        monitor = Monitor().fit(*inputs(300, 0)).calibrate(held_out)
    assert monitor.pooled_classes_.tolist() == [2]


def test_the_explanation_names_the_neuron_that_was_tampered_with(monitor):
    trace = inputs(6, 4)[0]
    trace.activations[2, 0] = 3
    assert monitor.contributions(trace).sum(axis=1) == pytest.approx(monitor.parts(trace)[0], abs=1e-3)
    explanation = monitor.explain(trace, row=2, top=2)
    assert explanation.neuron.tolist()[:8] == [0] * 8 and len(explanation) == 16
    assert explanation.groupby("neuron").probability.sum().tolist() == pytest.approx([1, 1])
    assert explanation[explanation.in_bin].probability.iloc[0] < 1e-3


def test_a_score_depends_on_neither_the_batch_nor_the_scale(monitor):
    trace = inputs(30, 5)[0]
    assert [monitor.score(trace[i])[0] for i in range(30)] == pytest.approx(monitor.score(trace), abs=1e-9)
    assert monitor.score(Trace(trace.activations * np.float32(2.0**100), trace.logits)) == pytest.approx(
        monitor.score(trace)
    )
    assert monitor.score(trace[:0]).shape == (0,)


def test_saving_keeps_scores_and_calibration_but_no_training_row(monitor, tmp_path):
    monitor.save(tmp_path / "monitor.npz")
    trace, loaded = inputs(50, 6)[0], Monitor.load(tmp_path / "monitor.npz")
    assert np.array_equal(loaded.score(trace), monitor.score(trace))
    assert np.array_equal(loaded.p_value(trace), monitor.p_value(trace))
    stored = dict(np.load(tmp_path / "monitor.npz"))
    assert sum(len(stored[f"counts_{k}"]) for k in range(3)) <= 1500 / 45
    np.savez(tmp_path / "monitor.npz", **stored | {"rest": stored["rest"][1:]})
    with pytest.raises(ValueError, match="damaged"):
        Monitor.load(tmp_path / "monitor.npz")


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_tiny_and_missing_classes_give_finite_scores(rows):
    train, labels = inputs(3 * rows, 0)
    monitor, fresh = Monitor().fit(train[labels < 2], labels[labels < 2]), inputs(30, 1)[0]
    assert np.isfinite(monitor.score(fresh)).all()
    assert ((monitor.score(fresh) >= UNSEEN) == (fresh.predictions == 2)).all()


def test_bad_input_names_its_cause(monitor):
    trace, labels = inputs(30, 0)
    broken = Trace(np.where(np.arange(30)[:, None] == 4, np.nan, trace.activations), trace.logits)
    for call, message in [
        (lambda: Monitor().score(trace), "not fitted"),
        (lambda: Monitor().fit(trace, labels).p_value(trace), "not calibrated"),
        (
            lambda: (
                Monitor()
                .fit(trace, labels)
                .calibrate(trace, min_class_size=1)
                .fit(trace, labels)
                .p_value(trace)
            ),
            "not calibrated",
        ),
        (lambda: Monitor().fit(trace, labels + 1), "0 to 2"),
        (lambda: Monitor().fit(trace.activations, labels), "takes a Trace"),
        (lambda: Monitor().fit(broken, labels), "row 4"),
        (lambda: monitor.score(broken), "row 4"),
        (lambda: monitor.score(Trace(trace.activations[:, 1:], trace.logits)), "39 neurons.*40"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
