import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from neuroprofile import Blur, Contrast, ErrorModel, GaussianNoise, Trace, Translation
from neuroprofile.detectors.error_model.cross_fitting import CrossFit
from neuroprofile.detectors.error_model.model import FallbackWarning
from neuroprofile.detectors.error_model.regression import fit_error_regression
from neuroprofile.detectors.held_out import RiskScores
from neuroprofile.detectors.log_odds import error_log_odds as doubt_of
from neuroprofile.detectors.shift import Shift
from neuroprofile.study.confidence_baselines import thresholded_accuracy

FEW = {"blur": Blur(), "noise": GaussianNoise(), "contrast": Contrast(), "translation": Translation()}


class World:
    """Blurred patterns under noise, and a network whose templates of them are a little off."""

    def __init__(self, classes=4, noise=1.0, mirrored=False, flaw=1.0, identity="toy"):
        generator, self.noise, self.identity, self.seen = np.random.default_rng(0), noise, identity, 0
        patterns = ndimage.gaussian_filter(generator.normal(size=(classes, 10, 10)), (0, 1, 1))
        patterns = patterns + patterns[:, :, ::-1] * mirrored
        self.patterns = stats.zscore(patterns.reshape(classes, 100), axis=1)
        self.templates = stats.zscore(self.patterns + flaw * generator.normal(size=(classes, 100)), axis=1)
        self.filters = generator.normal(size=(100, 40)) / 10

    def images(self, n, seed):
        generator = np.random.default_rng(seed)
        labels = generator.integers(len(self.patterns), size=n)
        pixels = 0.3 * self.patterns[labels] + self.noise * generator.normal(size=(n, 100))
        return (128 + 40 * pixels).clip(0, 255).astype(np.uint8).reshape(n, 10, 10, 1), labels

    def trace(self, images):
        assert min(images.strides) >= 0, "PyTorch refuses such an array"
        self.seen += len(images)
        flat = (np.reshape(images, (len(images), 100)) - 128.0) / 40
        profile = np.maximum(flat @ self.filters, 0)
        return Trace(profile, flat @ self.templates.T / 5, layers={"pixels": flat}, identity=self.identity)

    def wrong(self, images, labels):
        return self.trace(images).predictions != labels


def fitted(world, n=600, seed=0, **options):
    return ErrorModel(world, changes=FEW, size=400, **options).fit(*world.images(n, seed))


def doubt(world, images):
    return 1 - softmax(world.trace(images).logits, axis=1).max(axis=1)


@pytest.fixture(autouse=True)
def one_thread():
    """Threads slow such small products down beside another worker."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="module")
def world():
    return World()


@pytest.fixture(scope="module")
def errors(world):
    return ErrorModel(world, changes=FEW, size=400).fit(*world.images(2000, 0), train=world.images(2000, 1))


def test_the_risk_beats_confidence_and_is_a_probability(world, errors):
    images, labels = world.images(6000, 2)
    risk, wrong = errors.risk(images), world.wrong(images, labels)
    assert roc_auc_score(wrong, risk) > roc_auc_score(wrong, doubt(world, images)) + 0.03
    # It is a probability for the mix that it learnt from.
    mix, _ = ErrorModel(world, changes=FEW, size=3000).examples(images[:4000], labels[:4000])
    risk, wrong = errors.risk(mix.inputs), world.wrong(mix.inputs[:], mix.labels)
    for rows in np.array_split(np.argsort(risk), 5):
        assert risk[rows].mean() == pytest.approx(wrong[rows].mean(), abs=0.05)


def test_accuracy_follows_a_change_that_it_never_met(world):
    misses, covered = [], []
    for seed in range(10):
        errors, (images, labels) = fitted(world, 1000, seed, views=0), world.images(3000, 50 + seed)
        for batch in (images, np.where(np.arange(10)[:, None, None] < 5, 128, images)):
            truth, (value, low, high) = 1 - world.wrong(batch, labels).mean(), errors.accuracy(batch)
            misses.append(abs(value - truth))
            covered.append(low < truth < high)
    assert truth < 1 - world.wrong(images, labels).mean() - 0.1
    assert sum(covered) >= 18 and np.mean(misses[::2]) < 0.015 and np.mean(misses[1::2]) < 0.05
    few, many = (np.ptp(errors.accuracy(images[:n])) for n in (20, 3000))
    assert many < 0.08 and few > 3 * many


@pytest.mark.parametrize("seed", range(4))
def test_thresholds_keep_their_promise_on_fresh_images(world, seed):
    errors, (images, labels) = fitted(world, 1500, seed, views=0), world.images(20_000, 100 + seed)
    risk, wrong = errors.risk(images), world.wrong(images, labels)
    assert wrong.mean() > 0.1
    for max_error in (0.02, 0.05):
        accepted = risk <= errors.threshold(max_error=max_error)
        assert accepted.mean() > 0.3 and wrong[accepted].mean() <= max_error


def test_a_rate_that_too_few_images_cannot_show_accepts_nothing(world, errors):
    warning = r"2,000 held-out inputs cannot show.* about [\d,]+ held-out inputs, or an audit of"
    with pytest.warns(UserWarning, match=warning):
        threshold = errors.threshold(max_error=0.0001)
    assert threshold < errors.risk(world.images(500, 4)[0]).min()


def test_a_flip_is_chosen_only_where_classes_are_symmetric(errors):
    assert "flip" in fitted(World(mirrored=True)).views_[0]
    assert not any("flip" in view for view in errors.views_)


@pytest.mark.parametrize("views", [0, 1, 2])
def test_an_image_costs_one_pass_and_one_for_each_view(views):
    world = World(mirrored=True)
    errors, world.seen = fitted(world, 300, views=views), 0
    errors.risk(world.images(50, 1)[0])
    assert (world.seen, len(errors.views_)) == (50 * (1 + views), views)


def test_validation_never_judges_an_image_by_its_own_label(world):
    images, labels = world.images(200, 0)

    def first_images_predictors(label):
        held, _ = ErrorModel(world, changes=FEW).examples(images, np.append(label, labels[1:]))
        return CrossFit(held, None, [], seed=0).features()[held.originals == 0]

    assert first_images_predictors(0) == pytest.approx(first_images_predictors(1), abs=1e-3)


def test_a_left_out_family_teaches_nothing(world):
    held, train = ErrorModel(world, changes=FEW).examples(*world.images(200, 0), train=world.images(100, 1))
    subtracted = CrossFit(held, train, [], seed=0).features(without="blur")[held.families != "blur"]
    others = ErrorModel(world, changes={name: FEW[name] for name in FEW if name != "blur"})
    never_there = CrossFit(
        *others.examples(*world.images(200, 0), train=world.images(100, 1)), [], 0
    ).features()
    assert subtracted == pytest.approx(never_there, abs=1e-2)


def test_the_learner_recovers_known_odds():
    generator = np.random.default_rng(0)
    columns = generator.normal([1, -1, 1], [2, 1, 3], (20_000, 3))
    wrong = generator.random(20_000) < expit(-1 + columns @ [0.5, 1, 0])
    assert fit_error_regression(columns, wrong, np.ones(20_000)) == pytest.approx([-1, 0.5, 1, 0], abs=0.07)


def test_a_model_that_is_never_wrong_falls_back_to_confidence():
    world = World(noise=0.2, flaw=0)
    with pytest.warns(FallbackWarning, match="Only 0 of the inputs that it learns from"):
        errors = ErrorModel(world, changes={"blur": Blur()}).fit(*world.images(300, 0))
    assert errors.risk(world.images(200, 1)[0]).mean() < 0.02
    value, low, high = errors.accuracy(world.images(200, 2)[0])
    assert 0.95 < low < value <= high == 1
    hard, labels = World(noise=2, flaw=0).images(1000, 3)
    wrong = world.wrong(hard, labels)
    assert errors.accuracy(hard).low < 1 - wrong.mean() < 0.9 and errors.risk(hard)[wrong].mean() > 0.1
    assert errors.views_ == [] and "calibrated confidence" in repr(errors)


@pytest.mark.filterwarnings("ignore:The risk falls back")
def test_a_fallback_owes_nothing_to_the_views_that_it_drops(monkeypatch):
    monkeypatch.setattr("neuroprofile.detectors.error_model.fitting.FEWEST_WRONG", 10**6)
    world = World(mirrored=True)
    with_view, without = (
        fitted(world, 300, views=views).accuracy(world.images(500, 1)[0]) for views in (1, 0)
    )
    assert with_view == pytest.approx(without)


def test_images_on_another_scale_are_refused(world, errors):
    with pytest.raises(ValueError, match="but 0 to 255 is expected"):
        errors.risk(world.images(5, 0)[0] / 255)


def test_where_confidence_is_all_there_is_to_know_the_risk_does_no_worse():
    world = World(flaw=0, noise=1.6)
    with pytest.warns(FallbackWarning, match="detected errors no better: its AUROC was lower"):
        errors = ErrorModel(world, changes={"noise": GaussianNoise()}, views=0).fit(*world.images(300, 0))
    images, labels = world.images(4000, 1)
    risk, wrong = errors.risk(images), world.wrong(images, labels)
    assert roc_auc_score(wrong, risk) == pytest.approx(roc_auc_score(wrong, doubt(world, images)), abs=1e-3)
    assert risk.mean() == pytest.approx(wrong.mean(), abs=0.05)


@pytest.mark.filterwarnings("ignore:The risk falls back")
def test_a_thousand_classes_with_three_hundred_images():
    world = World(classes=1000, noise=0.45, flaw=0.5)
    errors, (images, labels) = fitted(world, 300), world.images(2000, 1)
    risk, wrong = errors.risk(images), world.wrong(images, labels)
    assert roc_auc_score(wrong, risk) > roc_auc_score(wrong, doubt(world, images)) - 0.01
    assert 1 - errors.accuracy(images).value == pytest.approx(wrong.mean(), abs=0.06)


@pytest.mark.filterwarnings("ignore:The risk falls back")
@pytest.mark.parametrize("changes", [None, {}])
def test_four_grey_images_without_a_channel_axis_are_enough_to_fit(world, changes):
    images, labels = world.images(4, 0)
    errors = ErrorModel(world, changes=changes).fit(images[..., 0], labels)
    value, low, high = errors.accuracy(world.images(500, 1)[0])
    assert 0 <= low < value <= high <= 1 and high - low > 0.3


def test_a_risk_does_not_depend_on_its_batch(world, errors):
    images = world.images(30, 5)[0]
    evidence = RiskScores.joined(
        errors.score_batch(image, world.trace(image))[0] for image in images[:, None]
    )
    assert evidence.risks == pytest.approx(errors.risk(images), rel=1e-3)
    assert Shift(errors.held_out_, evidence).accuracy() == pytest.approx(errors.accuracy(images), abs=1e-4)
    assert errors.risk(images[:0]).shape == (0,)


def test_a_stored_model_answers_the_same_and_only_for_its_network(world, errors, tmp_path):
    errors.save(path := tmp_path / "errors.npz")
    loaded, images = ErrorModel.load(path, world), world.images(50, 6)[0]
    assert np.array_equal(loaded.risk(images), errors.risk(images))
    assert (loaded.accuracy(images), loaded.threshold()) == (errors.accuracy(images), errors.threshold())
    assert loaded.validation_.equals(errors.validation_)
    with pytest.raises(ValueError, match="not the model that the error model"):
        ErrorModel.load(path, World(identity="other")).risk(images)
    np.savez(path, **dict(np.load(path, allow_pickle=False)) | {"format_version": 99})
    with pytest.raises(ValueError, match="Upgrade"):
        ErrorModel.load(path, world)


def test_the_rivals_worked_by_hand():
    own, view = np.log([[0.8, 0.2]]), np.log([[0.4, 0.6]]) + 5
    assert doubt_of(own, view) == pytest.approx(np.log(0.4 / 0.6), abs=1e-3)
    assert thresholded_accuracy(np.array([0.1, 0.2, 0.3, 0.9]), np.linspace(0, 1, 101), 0.75) == 0.5


def test_bad_input_names_its_cause(world, errors):
    images, labels = world.images(30, 0)
    broken = np.where(np.arange(30)[:, None, None, None] == 4, np.nan, images)
    for call, message in [
        (lambda: ErrorModel(object()), "trace"),
        (lambda: ErrorModel(world, views=-1), "views"),
        (lambda: ErrorModel(world, changes=["blur"]), "map names to families"),
        (lambda: ErrorModel(world).risk(images), "not fitted"),
        (lambda: ErrorModel(world).fit(images[:3], labels[:3]), "at least 4"),
        (lambda: ErrorModel(world).fit(images, labels, train=(images / 255, labels)), "on the same scale as"),
        (
            lambda: ErrorModel(world).fit(images[[0] * 9], labels[[0] * 9]),
            "4 different held-out inputs, not 1",
        ),
        (lambda: ErrorModel(world).fit(images, labels + 1), "0 to 3"),
        (lambda: ErrorModel(world).fit(images, labels[1:]), "30"),
        (lambda: ErrorModel(world).fit(images, labels, train=images), "pair"),
        (lambda: ErrorModel(world).fit(broken, labels), "row 4"),
        (lambda: errors.risk(broken), "row 4"),
        (lambda: errors.risk(images[:, :8]), r"\(8, 10, 1\)"),
        (lambda: errors.accuracy(images[:0]), "no inputs"),
        (lambda: errors.threshold(max_error=2), "max_error"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
