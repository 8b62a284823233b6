import numpy as np
import pytest
from dnn_tip.surprise import DSA, LSA, MDSA
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from scipy.stats import gaussian_kde
from sklearn.preprocessing import normalize

from neuroprofile.arrays import Rows
from neuroprofile.study import benchmark
from neuroprofile.study.baselines import baseline_fitters, mahalanobis, sorted_by_class
from neuroprofile.study.baselines.logits import fit_logit_scores
from neuroprofile.study.baselines.mahalanobis import fit_mahalanobis
from neuroprofile.study.baselines.neighbours import fit_neighbours
from neuroprofile.study.baselines.surprise import fit_distance_surprise, fit_likelihood_surprise
from neuroprofile.trace import Trace

pytestmark = pytest.mark.filterwarnings("error")
NEURONS = 12
FROM_LOGITS = ["max_softmax", "deep_gini", "logit_gap", "energy"]
SURPRISES = ["likelihood_surprise", "distance_surprise"]
FROM_ACTIVATIONS = ["mahalanobis", "relative_mahalanobis", *SURPRISES, "neighbours", "neighbours_gap"]


def traced(counts, seed):
    """A shuffled trace with so many rows predicted as each class, and a quarter of neurons dead in each."""
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.repeat(np.arange(len(counts)), counts))
    activations = np.maximum(generator.normal(1, 1, (len(labels), NEURONS)), 0)
    activations[(np.arange(NEURONS) + labels[:, None]) % 4 == 0] = 0
    logits = generator.random((len(labels), len(counts))) + 3 * np.eye(len(counts))[labels]
    return Trace(activations.astype(np.float32), logits), labels


TRAIN, train_labels = traced([80, 70, 6], seed=0)
QUERIES, query_classes = traced([10, 10, 10], seed=1)
X, Q = TRAIN.activations.astype(float), QUERIES.activations.astype(float)


def variant(fit, name, train=TRAIN, **options):
    """The first of a fitter's variants with this name and these options."""
    fitting = {key: options.pop(key) for key in ("unit_length", "features") if key in options}
    wanted = {f"{key.replace('_', ' ')}: {value}".lower() for key, value in options.items()}
    variants = fit(*sorted_by_class(train, train_labels), **fitting)
    return next(each for each in variants if each.name == name and wanted <= set(each.options.split(", ")))


def tune(train, labels, design, objective, fast=False):
    return benchmark.tune(
        baseline_fitters(NEURONS, fast=fast), *sorted_by_class(train, labels), design, objective
    )


def scores_of(detectors, trace):
    return {name: detector.score(trace) for name, detector in detectors.items()}


@pytest.fixture(scope="module")
def tuned():
    return tune(TRAIN, train_labels, QUERIES, np.std)


def test_confidence_scores_are_their_textbook_forms(tuned):
    p, ranked, scores = QUERIES.probabilities, np.sort(QUERIES.logits), scores_of(tuned, QUERIES)
    np.testing.assert_allclose(np.exp(scores["max_softmax"]), 1 - p.max(axis=1))
    np.testing.assert_allclose(np.exp(scores["deep_gini"]), 1 - (p**2).sum(axis=1))
    np.testing.assert_allclose(scores["logit_gap"], ranked[:, -2] - ranked[:, -1])
    energy = variant(fit_logit_scores, "energy", temperature=3)
    np.testing.assert_allclose(energy.score(QUERIES), -3 * logsumexp(ranked / 3, axis=1))


@pytest.mark.parametrize("name", FROM_LOGITS)
def test_confident_inputs_do_not_tie(name):
    trace = Trace(np.zeros((5, 1)), np.array([0, -50, 51, -2000, 2001], np.float32))
    options = {"centred": True} if name == "energy" else {}
    scores = variant(fit_logit_scores, name, **options).score(trace)
    assert np.isfinite(scores).all() and (np.diff(scores) < 0).all()


@pytest.mark.parametrize("unit_length", [False, True])
@pytest.mark.parametrize(("relative", "tied"), [(False, False), (True, False), (True, True)])
def test_mahalanobis_against_a_plain_loop(unit_length, relative, tied):
    # Shifted, so that the neurons which were dead in training fire.
    x, queries = (normalize(X), normalize(Q + 0.2)) if unit_length else (X, Q + 0.2)
    groups = [x[train_labels == k] for k in range(3)]
    within = np.cov(np.vstack([group - group.mean(axis=0) for group in groups]).T, bias=True)

    def distance(query, rows, covariance):
        offset = query - rows.mean(axis=0)
        return offset @ np.linalg.solve(
            0.9 * covariance + 0.1 * within.diagonal().mean() * np.eye(12), offset
        )

    expected = [
        distance(query, groups[k], within if tied else np.cov(groups[k].T, bias=True))
        - relative * distance(query, x, np.cov(x.T, bias=True))
        for query, k in zip(queries, query_classes, strict=True)
    ]
    name = "relative_mahalanobis" if relative else "mahalanobis"
    options = {"covariance": "tied" if tied else "per-class"} if relative else {}
    detector = variant(fit_mahalanobis, name, unit_length=unit_length, shrinkage=0.1, **options)
    np.testing.assert_allclose(detector.score(Trace(Q + 0.2, QUERIES.logits)), expected, rtol=1e-4, atol=1e-3)


def test_mahalanobis_agrees_with_dnn_tip(monkeypatch):
    monkeypatch.setattr(mahalanobis, "SHRINKAGES", (1e-9,))
    scores = variant(fit_mahalanobis, "mahalanobis", unit_length=False).score(QUERIES)
    for k in (0, 1):
        np.testing.assert_allclose(
            scores[query_classes == k], MDSA(X[train_labels == k])(Q[query_classes == k]), rtol=1e-4
        )


@pytest.mark.parametrize("options", [{"var_threshold": 1e-5, "max_features": None}, {"max_features": 4}])
def test_likelihood_surprise_agrees_with_dnn_tip(options):
    detector = variant(fit_likelihood_surprise, "likelihood_surprise", features=options["max_features"])
    scores = detector.score(QUERIES)
    for k in (0, 1):
        with pytest.warns(UserWarning, match="version of scipy"):
            expected = LSA(X[train_labels == k], **options)(Q[query_classes == k])
        np.testing.assert_allclose(scores[query_classes == k], expected, rtol=1e-4)


@pytest.mark.parametrize("scale", [1, 100])
def test_likelihood_surprise_is_scipys_log_density_even_far_away(scale):
    live = X[train_labels == 0].any(axis=0)
    density = gaussian_kde(X[train_labels == 0][:, live].T, bw_method=lambda kde: 2 * kde.scotts_factor())
    detector = variant(fit_likelihood_surprise, "likelihood_surprise", features=None, bandwidth=2)
    scores = detector.score(Trace(scale * Q, QUERIES.logits))[query_classes == 0]
    np.testing.assert_allclose(scores, -density.logpdf(scale * Q[query_classes == 0][:, live].T), rtol=1e-4)


def test_distance_surprise_agrees_with_dnn_tip_before_and_after_caching():
    expected = DSA(X, train_labels)(Q, query_classes)
    detector = variant(fit_distance_surprise, "distance_surprise")
    np.testing.assert_allclose(detector.score(QUERIES[:9]), expected[:9], rtol=1e-5)
    np.testing.assert_allclose(detector.score(QUERIES), expected, rtol=1e-5)


@pytest.mark.parametrize("scope", ["all", "class"])
@pytest.mark.parametrize("k", [1, 10, 50])
def test_neighbours_against_sorting_every_distance(k, scope):
    expected = [
        np.sort(row if scope == "all" else row[train_labels == predicted])[:k][-1]
        for row, predicted in zip(cdist(Q, X, "cosine"), query_classes, strict=True)
    ]
    scores = variant(fit_neighbours, "neighbours", k=k, among=scope).score(QUERIES)
    np.testing.assert_allclose(scores, expected, atol=1e-6)


def test_neighbours_gap_is_standardised_on_left_out_training_rows():
    usual = np.log(np.sort(cdist(X, X, "cosine"))[:, 5])
    distance = (np.log(np.sort(cdist(Q, X, "cosine"))[:, 4]) - usual.mean()) / usual.std()
    gap = (QUERIES.logit_gap - TRAIN.logit_gap.mean()) / TRAIN.logit_gap.std()
    softest = np.log(np.exp(distance) + np.exp(1 - 0.5 * gap))
    options = {"k": 5, "among": "all", "log_distance": True, "log_gap": False, "gap_weight": 0.5}
    for head_start, expected in ((None, distance - 0.5 * gap), (1, softest)):
        detector = variant(fit_neighbours, "neighbours_gap", head_start=head_start, **options)
        np.testing.assert_allclose(detector.score(QUERIES), expected, atol=1e-3)


def test_neighbours_get_the_earlier_layers_too():
    def layered(trace):
        layers = {"early": np.exp(-trace.activations[:, :5]), "last": trace.activations}
        return Trace(trace.activations, trace.logits, layers=layers)

    def far(train, queries):
        def fifth(rows, classes, place):
            pairs = zip(cdist(rows, train, "cosine"), classes, strict=True)
            return np.log([np.sort(row[train_labels == k])[: place + 1][-1] + 1e-6 for row, k in pairs])

        usual = fifth(train, train_labels, 5)
        return (fifth(queries, query_classes, 4) - usual.mean()) / usual.std()

    train, queries = layered(TRAIN), layered(QUERIES)
    options = {"k": 5, "among": "class", "log_gap": False, "gap_weight": 1, "head_start": None}
    detector = variant(fit_neighbours, "neighbours_layers", train, layer_weight=0.5, **options)
    distance = (far(X, Q) + 0.5 * far(train.layers["early"], queries.layers["early"])) / 1.25**0.5
    gap = (QUERIES.logit_gap - TRAIN.logit_gap.mean()) / TRAIN.logit_gap.std()
    np.testing.assert_allclose(detector.score(queries), distance - gap, atol=1e-2)


def test_tuning_keeps_the_best_variant_of_each_name(tuned):
    best = {}
    for fit in baseline_fitters(NEURONS):
        for each in fit(*sorted_by_class(TRAIN, train_labels)):
            best[each.name] = max(best.get(each.name, 0), np.std(each.score(QUERIES)))
    assert {name: np.std(tuned[name].score(QUERIES)) for name in tuned} == pytest.approx(best)


def test_names_and_costs(tuned):
    assert list(tuned) == FROM_LOGITS + FROM_ACTIVATIONS
    assert [name for name in tuned if tuned[name].stored_bytes] == FROM_ACTIVATIONS
    assert tuned["neighbours"].stored_bytes == TRAIN.activations.nbytes
    assert all(scores.shape == (0,) for scores in scores_of(tuned, QUERIES[:0]).values())


def test_fast_tuning_without_design_rows_keeps_the_customary_options():
    fast = tune(TRAIN, train_labels, QUERIES[:0], lambda scores: np.nan, fast=True)
    assert set(fast) == set(FROM_LOGITS + FROM_ACTIVATIONS) - set(SURPRISES)
    assert fast["neighbours"].options == "among: all, k: 10"


def test_activations_on_disk_give_the_same_scores_and_are_left_unchanged(tuned, tmp_path):
    np.save(tmp_path / "all.npy", np.vstack([TRAIN.activations, QUERIES.activations]))
    stored = np.load(tmp_path / "all.npy", mmap_mode="r")
    train = Trace(stored[: len(TRAIN)], TRAIN.logits)
    queries = Trace(Rows(stored, np.arange(len(TRAIN), len(stored))), QUERIES.logits)
    np.testing.assert_equal(
        scores_of(tune(train, train_labels, queries, np.std), queries), scores_of(tuned, QUERIES)
    )
    np.testing.assert_array_equal(TRAIN.activations, X)


@pytest.mark.parametrize(
    ("counts", "scale"),
    [([0, 1, 2, 30], 1), ([0, 1, 2, 30], 0), ([1, 0], 1), ([1, 1], 1), ([0, 1, 2, 5] * 5, 1)],
)
def test_tiny_classes_score_finitely_and_unseen_ones_highest(counts, scale):
    (train, labels), (queries, predicted) = traced(counts, seed=2), traced([2] * len(counts), seed=3)
    train = Trace(scale * train.activations, train.logits)
    queries.activations[0] = 0
    unseen = np.array(counts)[predicted] == 0
    for name, scores in scores_of(tune(train, labels, queries, np.median), queries).items():
        assert np.isfinite(scores).all(), name
        if name in FROM_ACTIVATIONS and unseen.any():
            assert scores[unseen].min() > scores[~unseen].max(), name


def test_bad_training_labels_are_refused():
    with pytest.raises(ValueError, match="0 to 2"):
        sorted_by_class(TRAIN, train_labels + 1)
    with pytest.raises(ValueError, match="in order of class"):
        next(fit_neighbours(TRAIN, train_labels))


@pytest.mark.parametrize("name", FROM_ACTIVATIONS)
def test_nan_activations_are_refused(tuned, name):
    activations = Q.copy()
    activations[17] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        tuned[name].score(Trace(activations, QUERIES.logits))
