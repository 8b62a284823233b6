import copy
from dataclasses import replace
from unittest.mock import create_autospec

import numpy as np
import pytest

from neuroprofile import Monitor, Trace
from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.detectors.monitor import without_layers
from neuroprofile.detectors.novelty import LayerModel, spare_rows

WIDTHS = {"early": 12, "wide": 300, "last": 20}


def inputs(n, seed, odd=()):
    """The layers named in `odd` belong to no class. The last one is the profile too."""
    generator, labels, layers = np.random.default_rng(seed), np.arange(n) % 3, {}
    for name, width in WIDTHS.items():
        centres = np.random.default_rng([width, name in odd]).normal(size=(3, width))
        layers[name] = np.maximum(centres[labels] + generator.normal(0, 0.3, (n, width)), 0).astype(
            np.float32
        )
    logits = 6 * np.eye(3)[labels] + generator.normal(size=(n, 3))
    return Trace(layers["last"], logits, layers=layers, identity="ours"), labels


def bare(trace):
    return Trace(trace.activations, trace.logits)


@pytest.fixture(scope="module")
def monitor():
    return Monitor().fit(*inputs(600, 0)).calibrate(inputs(3000, 1)[0])


def test_without_its_layers_it_is_a_monitor_fitted_without_them(monitor):
    (train, labels), queries = inputs(600, 0), inputs(30, 2, odd=["wide"])[0]
    alone = Monitor().fit(bare(train), labels).score(bare(queries))
    np.testing.assert_allclose(without_layers(monitor).score(queries), alone, rtol=1e-6)
    assert monitor.layers_ == list(WIDTHS) and not np.allclose(monitor.score(queries), alone)


def test_the_score_is_what_the_docs_describe(monitor):
    (train, labels), queries = inputs(600, 0), inputs(30, 2, odd=["wide"])[0]
    usual, features = train[spare_rows(labels, 0)], np.linspace(0, 299, 256).round().astype(int)

    def alone(trace, name):
        return Trace(trace.layers[name][:, features if name == "wide" else slice(None)], trace.logits)

    singles = {name: Monitor().fit(alone(train, name), labels) for name in WIDTHS}

    def standard(term):
        return lambda trace: (term(trace) - term(usual).mean()) / term(usual).std()

    def parts(name, trace):
        return singles[name].parts(alone(trace, name))

    earlier = standard(lambda trace: parts("early", trace)[0] + parts("wide", trace)[0])
    novelty = standard(lambda trace: parts("last", trace)[0] + earlier(trace))
    faintness = standard(lambda trace: -np.log(1 + trace.logits.max(axis=1) - trace.logits.mean(axis=1)))
    strangeness = standard(lambda trace: novelty(trace) + faintness(trace))
    terms = [novelty(queries) - 0.5, parts("last", queries)[1], strangeness(queries)]
    assert monitor.score(queries) == pytest.approx(np.log(np.exp(terms).sum(axis=0)), abs=1e-3)
    assert monitor.contributions(queries).sum(axis=1) == pytest.approx(novelty(queries), abs=1e-3)
    assert monitor.layer_novelty(queries)["early"].tolist() == pytest.approx(parts("early", queries)[0])


@pytest.mark.parametrize("odd", [["early", "last"], ["wide"], ["last"]])
def test_it_flags_an_input_and_names_the_first_odd_layer(monitor, odd):
    trace = inputs(200, 3, odd)[0]
    assert (monitor.p_value(trace) <= 0.05).all()
    assert (monitor.first_odd_layer(trace) == odd[0]).mean() > 0.9
    assert monitor.explain(trace, row=1).first_odd_layer[0] == odd[0]


def test_a_profile_from_an_early_layer_keeps_its_place():
    def early(trace):
        return replace(trace, activations=trace.layers["early"])

    train, labels = inputs(300, 0)
    monitor, odd = Monitor().fit(early(train), labels), early(inputs(9, 1, WIDTHS)[0])
    assert list(monitor.layer_novelty(odd)) == list(WIDTHS)
    assert set(monitor.first_odd_layer(odd)) == {"early"}


def test_ordinary_inputs_are_flagged_and_named_at_the_stated_rate(monitor):
    fresh = inputs(6000, 4)[0]
    assert (monitor.p_value(fresh) <= 0.05).mean() == pytest.approx(0.05, abs=0.015)
    assert (monitor.first_odd_layer(fresh) != "").mean() == pytest.approx(0.05, abs=0.015)


def test_a_monitor_without_layers_names_none(monitor):
    with pytest.raises(ValueError, match="needs traces with layers"):
        without_layers(monitor).first_odd_layer(inputs(9, 5)[0])


def test_assess_gives_p_values_and_novelty(monitor):
    fresh, held_out = inputs(30, 5)[0], inputs(3000, 1)[0]
    p_values, novelty = monitor.assess(fresh)
    alike = fresh.predictions[:, None] == held_out.predictions
    higher = monitor.score(held_out) >= monitor.score(fresh)[:, None]
    assert p_values == pytest.approx((1 + (alike & higher).sum(axis=1)) / (1 + alike.sum(axis=1)))
    assert np.array_equal(novelty, monitor.parts(fresh)[0])


@pytest.mark.parametrize("call", ["calibrate", "assess", "p_value", "explain"])
def test_a_call_computes_each_layers_novelty_once(monitor, call, monkeypatch):
    terms = create_autospec(LayerModel.terms, side_effect=LayerModel.terms)
    monkeypatch.setattr(LayerModel, "terms", terms)
    getattr(copy.copy(monitor), call)(inputs(600, 5)[0])
    assert terms.call_count == len(WIDTHS)


def test_format_2_is_ranked_among_its_scores_with_layers(monitor, tmp_path):
    monitor.save(path := tmp_path / "monitor.npz")
    stored, fresh = dict(np.load(path)), inputs(200, 6)[0]
    with_layers = {f"layers_{name}": stored[name] for name in ("held_scores", "held_classes")}
    of_the_profile = stored | {"format_version": 2, "n_classes": 3, "held_scores": stored["held_scores"] + 9}
    np.savez(path, **of_the_profile, **with_layers)
    assert np.array_equal(Monitor.load(path).p_value(fresh), monitor.p_value(fresh))
    np.savez(path, **of_the_profile)
    with pytest.raises(ValueError, match="not calibrated"):
        Monitor.load(path).p_value(fresh)


@pytest.mark.parametrize("with_layers", [True, False])
def test_a_stored_monitor_answers_the_same_and_refuses_another_model(monitor, with_layers, tmp_path):
    train, labels = inputs(90, 0)
    monitor = monitor if with_layers else Monitor().fit(replace(train, layers={}), labels)
    monitor.save(tmp_path / "monitor.npz")
    loaded, fresh = Monitor.load(tmp_path / "monitor.npz"), inputs(200, 6)[0]
    assert np.load(tmp_path / "monitor.npz")["format_version"] == 3
    for answer in ("score", "p_value", "first_odd_layer") if with_layers else ("score",):
        assert np.array_equal(getattr(loaded, answer)(fresh), getattr(monitor, answer)(fresh))
    assert np.array_equal(loaded.score(replace(fresh, identity="")), monitor.score(fresh))
    with pytest.raises(ValueError, match="not the model that the monitor was fitted on"):
        loaded.score(replace(fresh, identity="theirs"))


def test_a_trace_with_other_layers_or_none_is_refused(monitor):
    fresh = inputs(9, 7)[0]
    with pytest.raises(ValueError, match=r"must have the layers \['early', 'wide'\]"):
        monitor.p_value(bare(fresh))
    with pytest.raises(ValueError, match="lacks the layer 'wide' with 300 features"):
        monitor.score(replace(fresh, layers={"early": fresh.layers["early"]}))


@pytest.mark.parametrize("rows", [1, 7])
def test_tiny_and_missing_classes_give_finite_scores(rows):
    train, labels = inputs(3 * rows, 0)
    monitor, fresh = Monitor().fit(train[labels < 2], labels[labels < 2]), inputs(30, 1)[0]
    assert np.isfinite(monitor.score(fresh)).all()
    assert ((monitor.score(fresh) >= UNSEEN) == (fresh.predictions == 2)).all()
    assert set(monitor.first_odd_layer(fresh)[fresh.predictions == 2]) == {"last"}
    assert monitor.score(fresh[:0]).shape == monitor.first_odd_layer(fresh[:0]).shape == (0,)
