import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

from neuroprofile import Monitor, Trace
from neuroprofile.arrays import sample_rows
from neuroprofile.detectors.calibration import UNSEEN, Calibration
from neuroprofile.detectors.class_model import SharedBins
from neuroprofile.detectors.monitor import PooledCalibrationWarning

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


def score_by_the_docs(train, labels, queries, spare):
    """docs/monitor.md in plain loops, sharing nothing with the monitor but which training rows it set aside.

    It is for classes of two far clusters, which are then their groups, and with four main directions.
    """

    def direction(profile):
        return (profile.astype(float) / (np.linalg.norm(profile.astype(float)) or 1)).astype(np.float32)

    units, neurons = np.array([direction(row) for row in train.activations]), range(40)
    edges = [
        np.quantile(v[v != 0], np.arange(1, 7) / 7, method="nearest") if v.any() else np.zeros(6)
        for v in units.T
    ]

    def bins(unit):
        return [0 if v == 0 else 1 + sum(v > edges[j]) for j, v in enumerate(unit)]

    def shares(counts):
        return counts / counts.sum(axis=1, keepdims=True)

    counts, fitted = np.zeros((3, 2, 40, 8)), np.setdiff1d(np.arange(len(train)), spare)
    for row in fitted:
        counts[labels[row], row % 2, neurons, bins(units[row])] += 1

    def raw_terms(trace):
        for profile, k in zip(trace.activations, trace.predictions, strict=True):
            unit, own = direction(profile), units[fitted][labels[fitted] == k]
            groups = [group + 0.2 * shares(counts[k].sum(axis=0) + 0.1) for group in counts[k]]
            *costs, pooled = (
                -np.log(shares(each)[neurons, bins(unit)]).sum()
                for each in (*groups, counts.sum(axis=(0, 1)) + 0.5)
            )
            others = np.linalg.svd(own - own.mean(axis=0))[2][4:]
            yield min(costs) / pooled, np.linalg.norm(others @ (unit - own.mean(axis=0)))

    def narrowness(trace):
        heat, ranked = 0.2 * np.median(train.logits[spare].std(axis=1)), np.sort(trace.logits)
        return -np.log1p(ranked[:, -1] - heat * logsumexp(ranked[:, :-1] / heat, b=1 / 2, axis=1))

    def standard(values, usual):
        return (values - usual.mean(axis=0)) / usual.std(axis=0)

    terms, usual = (np.array(list(raw_terms(trace))) for trace in (queries, train[spare]))
    novelty = standard(standard(terms, usual).sum(axis=1), standard(usual, usual).sum(axis=1))
    doubt = standard(narrowness(queries), narrowness(train[spare]))
    return novelty, np.log(np.exp(2 * novelty) + np.exp(2 * doubt)) / 2


def test_the_score_is_what_the_docs_describe(tmp_path):
    generator, labels = np.random.default_rng(0), np.arange(360) % 3
    values = np.maximum(CENTRES[labels, np.arange(360) % 2] + generator.normal(0, 0.1, (360, 40)), 0)
    train = Trace(values.astype(np.float32), 6 * np.eye(3)[labels] + generator.normal(size=(360, 3)))
    train.activations[:, 0] = 0
    noisy = np.maximum(values[:30] + generator.normal(0, 0.1, (30, 40)), 0).astype(np.float32)
    queries = Trace(noisy * (np.arange(30) > 0)[:, None], train.logits[:30] * generator.random((30, 1)))
    spare = np.concatenate([sample_rows(np.flatnonzero(labels == k), 12, 0) for k in range(3)])
    novelty, score = score_by_the_docs(train, labels, queries, spare)
    monitor = Monitor(components=4).fit(train, labels)
    assert monitor.parts(queries)[0] == pytest.approx(novelty, abs=1e-3)
    assert monitor.score(queries) == pytest.approx(score, abs=1e-3)
    monitor.save(tmp_path / "monitor.npz")
    assert Monitor.load(tmp_path / "monitor.npz").score(queries) == pytest.approx(score, abs=1e-3)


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
    flagged = monitor.p_value(fresh) <= 0.05
    for k in range(3):
        assert flagged[fresh.predictions == k].mean() == pytest.approx(0.05, abs=0.025)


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
    profiles = inputs(1500, 0)[0].activations
    for name, array in stored.items():
        for rows in (array, array.T):
            if rows.ndim and rows.shape[-1] == 40:
                most = 0.999 if name.startswith("prototypes") else 0.99  # those are means of a few like rows
                assert cosine_similarity(rows.reshape(-1, 40), profiles).max() < most, name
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
