"""Hugging Face sequence classifiers with tiny random weights, against plain calls on one text at a time."""

import copy
import json
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tiny_text import sentences, tiny_sentiment, tiny_tokenizer

from neuroprofile import Classifier, Trace, same_model
from neuroprofile.models import onednn, text
from neuroprofile.models.tokens import batches_by_length

POSITIONS = 40
TEXTS = [*sentences(14, 0)[0], "", "a [SEP] b", "good [PAD]", "\U0001f642 \u4e0d\u597d", "so good " * 50]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
DECODER = {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
# For each: its family, what its configuration adds, its head, and the most tokens that it takes.
MODELS = {
    "bert": ("bert", {}, "classifier", POSITIONS),
    "distilbert": ("distilbert", {"hidden_dim": 32}, "classifier", POSITIONS),
    "roberta": ("roberta", {}, "classifier.out_proj", POSITIONS - 1),
    "gpt2": ("gpt2", {}, "score", POSITIONS),
    "gpt2 with no pad token": ("gpt2", {"pad_token_id": None}, "score", POSITIONS),
    "bart": (
        "bart",
        {**DECODER, "encoder_layers": 2, "decoder_start_token_id": 3},
        "classification_head.out_proj",
        POSITIONS,
    ),
    "albert, whose layers run again": ("albert", {"embedding_size": 8}, "classifier", POSITIONS),
    "convbert, which padding changes": ("convbert", {"embedding_size": 16}, "classifier.out_proj", POSITIONS),
}


def pair(family="bert", task=transformers.AutoModelForSequenceClassification, **options):
    """A new model, and a tokenizer that states no limit."""
    tokenizer = tiny_tokenizer()
    tokenizer.model_max_length = int(1e30)
    special = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    usual = {"vocab_size": len(tokenizer), "max_position_embeddings": POSITIONS, "initializer_range": 0.2}
    labels = {} if "id2label" in options else {"num_labels": 3}
    config = transformers.AutoConfig.for_model(family, **SIZES | special | usual | labels | options)
    torch.manual_seed(0)
    return task.from_config(config).eval(), tokenizer


def plain_call(model, tokenizer, sentence, limit=POSITIONS):
    with torch.no_grad():
        inputs = tokenizer(sentence, truncation=True, max_length=limit, return_tensors="pt")
        return model(**inputs, output_hidden_states=True)


def plain_logits(model, tokenizer, texts, limit=POSITIONS):
    return np.concatenate([plain_call(model, tokenizer, each, limit).logits.float() for each in texts])


def batch_shapes(net, texts):
    """Of each call that tracing makes, once the checks of the first trace are over."""
    net.trace(texts)
    shapes = []
    with net.model.register_forward_pre_hook(
        lambda _, __, given: shapes.append(tuple(given["input_ids"].shape)), with_kwargs=True
    ):
        net.backend.trace(np.array(texts, object), layer=None, layers=None)
    return shapes


def close(expected, tolerance=1e-5):
    return pytest.approx(np.asarray(expected), abs=tolerance)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("sentiment")
    for part in tiny_sentiment():
        part.save_pretrained(path)
    return path


@pytest.mark.parametrize("name", MODELS)
def test_a_trace_equals_plain_calls_on_one_text_at_a_time(name):
    family, options, head, limit = MODELS[name]
    model, tokenizer = pair(family, **options)
    tokenizer.padding_side = "left"
    net = Classifier((model, tokenizer), layers="auto")
    trace = net.trace(TEXTS)
    calls = [plain_call(model, tokenizer, each, limit) for each in TEXTS]
    assert trace.logits == close(np.concatenate([call.logits for call in calls]))
    with torch.no_grad():
        assert model.get_submodule(head)(torch.tensor(trace.activations)).numpy() == close(trace.logits)

    states = [call.get("hidden_states") or call.encoder_hidden_states for call in calls]
    assert len(trace.layers) == (4 if family == "bart" else 2)
    # GPT-2 reports its last block's output only after a further normalisation.
    for depth, layer in enumerate(list(trace.layers.values())[: 1 if family == "gpt2" else 2], 1):
        assert layer == close([each[depth][0].mean(0).numpy() for each in states], 1e-4)

    at_the_limit = np.array(["good " * (limit - 2), "good " * (limit - 1), ""], object)
    assert net.backend.are_truncated(at_the_limit).tolist() == [False, True, False]


def test_the_tiny_sentiment_model_is_good_but_not_perfect():
    texts, labels = sentences(2000, 1)
    net = Classifier(tiny_sentiment())
    assert len(set(texts)) == 2000
    assert 0.85 <= np.mean(net.predict(texts) == labels) <= 0.93
    assert net.class_names == ["negative", "positive"]


def test_every_way_to_name_a_model_gives_one_identity(folder, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import transformers\ndef load(): return transformers.pipeline('text-classification', {str(folder)!r})"
    )
    model, tokenizer = tiny_sentiment()
    pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
    expected = Classifier((model, tokenizer)).trace(TEXTS)
    for source in (f"hf:{folder}", folder, pipeline, f"{tmp_path}/mine.py:load"):
        trace = Classifier(source, trust="mine.py" in str(source)).trace(TEXTS)
        assert same_model(trace.identity, expected.identity)
        assert trace.logits == close(expected.logits)
    assert Classifier(folder).backend.reference == f"hf:{folder}"


def test_the_identity_covers_the_weights_and_the_tokenizer():
    model, tokenizer = pair()
    identity = Classifier((model, tokenizer)).identity()
    tokenizer(["a", "a b"], padding=True, truncation=True, max_length=5)  # this writes options into it
    assert same_model(Classifier((model, tokenizer)).identity(), identity)
    vocabulary = tokenizer.get_vocab()
    swapped = vocabulary | {"meal": vocabulary["room"], "room": vocabulary["meal"]}
    for options in ({"vocab": swapped}, {"do_lower_case": False}, {"truncation_side": "left"}):
        other = transformers.BertTokenizer(**{"vocab": vocabulary} | options)
        assert not same_model(Classifier((model, other)).identity(), identity)
    model.bert.embeddings.word_embeddings.weight.data[-1] += 1
    assert not same_model(Classifier((model, tokenizer)).identity(), identity)


def test_layers_are_chosen_by_name():
    model, tokenizer = pair()
    net = Classifier((model, tokenizer), layer="layer.0", layers=["bert.embeddings", "pooler"])
    trace = net.trace(TEXTS)
    states = [plain_call(model, tokenizer, each).hidden_states for each in TEXTS]
    assert trace.activations == close([each[1][0].mean(0).numpy() for each in states])
    assert trace.layers["bert.embeddings"] == close([each[0][0].mean(0).numpy() for each in states])
    assert trace.layers["bert.pooler"] == close(Classifier((model, tokenizer)).trace(TEXTS).activations)
    with pytest.raises(ValueError, match="no layer named"):
        Classifier((model, tokenizer), layer="pooler#2").trace(TEXTS)


@pytest.mark.parametrize("name", ["gpt2", "convbert, which padding changes"])
def test_every_listed_layer_is_independent_of_the_batch(name):
    family, options, _, _ = MODELS[name]
    parts = pair(family, **options)
    net = Classifier(parts, layers=Classifier(parts).backend.layer_names())
    together = net.trace(TEXTS)
    for layer, alone in net.trace(TEXTS[1:2]).layers.items():
        assert together.layers[layer][1] == close(alone[0], 1e-4)


def test_a_deep_model_gives_evenly_spaced_blocks():
    names = Classifier(pair(num_hidden_layers=11), layers="auto").trace([]).layers
    assert list(names) == [f"bert.encoder.layer.{depth}" for depth in (0, 2, 4, 6, 8, 10)]


def test_only_a_model_that_ignores_padding_is_padded():
    texts = ["good", "bad", "very good"]
    assert batch_shapes(Classifier(pair()), texts) == [(3, 4)]
    assert batch_shapes(Classifier(pair("gpt2", pad_token_id=None)), texts) == [(2, 3), (1, 4)]
    assert batch_shapes(Classifier(pair("convbert", embedding_size=16)), texts) == [(2, 3), (1, 4)]


def test_a_model_that_scales_by_its_batch_gets_one_text_at_a_time():
    model, tokenizer = pair()
    model.bert.embeddings.register_forward_hook(lambda _, __, output: output / output.abs().max())
    assert Classifier((model, tokenizer)).trace(TEXTS).logits == close(plain_logits(model, tokenizer, TEXTS))


def test_equal_tokens_are_traced_once(monkeypatch):
    monkeypatch.setattr(text, "TEXTS_AT_ONCE", 2)
    model, tokenizer = pair()
    net = Classifier((model, tokenizer))
    texts = ["good", "GOOD", "bad", " good ", "Bad"]
    assert batch_shapes(net, texts) == [(1, 3), (1, 3)]
    assert net.trace(texts).logits == close(plain_logits(model, tokenizer, texts))


@pytest.mark.parametrize("seed", range(5))
def test_batches_hold_each_row_once_and_keep_to_their_budgets(seed):
    rng = np.random.default_rng(seed)
    lengths = dict(enumerate(rng.integers(1, 120, 300).tolist()))
    max_padding = 10 * seed
    batches = list(batches_by_length(lengths, 100, max_padding))
    assert sorted(row for batch in batches for row in batch) == list(range(300))
    for batch in batches:
        own = [lengths[row] for row in batch]
        assert len(own) == 1 or len(own) * max(own) <= min(100, sum(own) + max_padding)


def test_the_callers_model_and_tokenizer_are_left_as_they_were():
    model, tokenizer = pair("gpt2", pad_token_id=None)
    expected = plain_logits(*copy.deepcopy((model, tokenizer)), TEXTS)
    model.train()
    model.transformer.h[0].eval()
    tokenizer.padding_side = "left"

    def state():
        modules = [
            (each.training, len(each._forward_hooks), len(each._forward_pre_hooks))
            for each in model.modules()
        ]
        return modules, model.config.to_dict(), tokenizer.padding_side, tokenizer.backend_tokenizer.to_str()

    before = state()
    assert Classifier((model, tokenizer), layers="auto").trace(TEXTS).logits == close(expected)
    assert state() == before


def test_no_texts_and_a_text_of_no_tokens():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "good": 1, "bad": 2, "<end>": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    model, _ = pair("gpt2", pad_token_id=3)
    net = Classifier((model, tokenizer), layers="auto")
    expected = plain_logits(model, tokenizer, ["<end>", "good bad", "<end>", "bad <end>"])
    assert net.trace(["", "good bad", " ", "bad <end>"]).logits == close(expected)
    assert net.trace([]).signature[1:] == (16, 3, {"transformer.h.0": 16, "transformer.h.1": 16})
    assert net.backend.are_truncated(np.array([], object)).shape == (0,)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_huge_text_is_read_at_the_end_that_the_tokenizer_keeps(side):
    model, tokenizer = pair()
    tokenizer.truncation_side = side
    net = Classifier((model, tokenizer))
    # Each long word is a single unknown token.
    start = ("\u00df" * 100 + " ") * (POSITIONS - 5) + "good " * 5
    end = "a bad film " * POSITIONS
    huge = start + "so " * 3_500_000 + end
    assert net.trace([huge]).logits == close(plain_logits(model, tokenizer, [start + end]))
    held = net.preprocess.texts([huge, "good" + " " * 10**6 + "bad" + " " * 10**6])
    assert len(held[0]) < 10_000
    assert net.backend.are_truncated(held).all()


def test_a_pipelines_own_length_is_followed():
    model, tokenizer = pair()
    options = {"model": model, "tokenizer": tokenizer, "device": "cpu"}
    pipeline = transformers.pipeline("text-classification", truncation=True, max_length=6, **options)
    confidence = Classifier(pipeline).trace(TEXTS).probabilities.max(axis=1)
    assert confidence == close([each["score"] for each in pipeline(TEXTS)])
    with pytest.raises(ValueError, match="option add_special_tokens"):
        Classifier(transformers.pipeline("text-classification", add_special_tokens=False, **options))


def test_memory_beside_the_result_grows_only_by_a_hash_for_each_text(monkeypatch):
    monkeypatch.setattr(text, "TEXTS_AT_ONCE", 100)
    net = Classifier(tiny_sentiment())
    texts = [f"{number} {'good ' * 60}" for number in range(700)]
    net.trace(texts[:1])
    peaks = []
    for n in (200, 700):
        tracemalloc.start()
        net.trace(texts[:n])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 500 < 300  # bytes; a text's tokens alone take over 500


def test_threads_share_a_model():
    net = Classifier(pair("gpt2", pad_token_id=None), layers="auto")
    groups = [sentences(6, seed)[0] for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        traces = list(pool.map(net.trace, groups))
    for group, trace in zip(groups, traces, strict=True):
        assert np.array_equal(trace.activations, net.trace(group).activations)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    model, tokenizer = pair("gpt2")
    net = Classifier((model.to(dtype), tokenizer), layers="auto")
    trace = net.trace(TEXTS)
    assert trace.logits == close(plain_logits(model, tokenizer, TEXTS), 0.05)
    assert trace.activations.dtype == np.float32
    assert net.backend.rounding > 0


def test_wide_layers_keep_their_float32_results(monkeypatch):
    monkeypatch.setattr(onednn, "MIN_WIDTH", 16)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    model, tokenizer = pair()
    assert Classifier((model, tokenizer)).trace(TEXTS).logits == close(plain_logits(model, tokenizer, TEXTS))


def test_placeholders_are_no_class_names():
    assert Classifier(pair()).class_names is None
    assert Classifier(pair(id2label={1: "a", 0: "b", 2: "a"})).class_names == ["b", "a (1)", "a (2)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_labels": 1}, "regression"),
        ({"problem_type": "regression"}, "regression"),
        ({"problem_type": "multi_label_classification"}, "multi-label"),
        ({"id2label": {0: "CONTRADICTION", 1: "ENTAILMENT"}}, "zero-shot"),
        (
            {"task": transformers.AutoModelForTokenClassification},
            "BertForTokenClassification.* sequence classifier",
        ),
        (
            {"task": transformers.AutoModelForQuestionAnswering},
            "BertForQuestionAnswering.* sequence classifier",
        ),
        ({"task": transformers.AutoModel}, "BertModel.* sequence classifier"),
        ({"vocab_size": 10}, "tokenizer that it was trained with"),
    ],
)
def test_other_models_are_refused_live_and_from_a_folder(tmp_path, options, message):
    parts = pair(**options)
    for part in parts:
        part.save_pretrained(tmp_path)
    for source in (parts, tmp_path):
        with pytest.raises(ValueError, match=message):
            Classifier(source)


def test_other_pipelines_and_incomplete_pairs_are_refused(tmp_path):
    model, tokenizer = pair()
    for source, message in [
        (model, "needs its tokenizer"),
        ((tokenizer, model), r"must be \(model, tokenizer\)"),
        ((torch.nn.Linear(2, 2), tokenizer), "not a transformers model"),
        (transformers.pipeline("zero-shot-classification", model=model, tokenizer=tokenizer), "ZeroShot"),
        (np.eye(2), "not a model that can be opened"),
    ]:
        with pytest.raises(ValueError, match=message):
            Classifier(source)
    with pytest.raises(ValueError, match="cannot be saved as a file"):
        Classifier((model, tokenizer)).backend.save(tmp_path / "model")


def test_a_folder_without_a_tokenizer_or_a_head_is_refused(tmp_path):
    model, tokenizer = pair()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer has no vocabulary"):
        Classifier(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    del model.classifier
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no weights for classifier"):
        Classifier(tmp_path)


def test_pickled_weights_need_trust(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny_sentiment()[0].state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="safetensors"):
        Classifier(tmp_path)
    assert same_model(Classifier(tmp_path, trust=True).identity(), Classifier(folder).identity())


def test_a_folders_code_and_choice_of_kernel_are_not_used(folder, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("A kernel was asked for.")

    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", refuse)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "code.py").write_text("raise SystemExit('The code ran.')")
    model_code = {"AutoModelForSequenceClassification": "code.Model"}
    for name, entries in {
        "config.json": {"auto_map": model_code, "attn_implementation": "flash_attention_2"},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["code.Tokenizer", "code.Tokenizer"]}},
    }.items():
        (tmp_path / name).write_text(json.dumps(json.loads((folder / name).read_text()) | entries))
    assert Classifier(tmp_path).trace(TEXTS).logits == close(Classifier(folder).trace(TEXTS).logits)


def test_an_old_or_missing_transformers_is_refused(folder, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.2.0")
    with pytest.raises(ValueError, match=r'pip install "transformers>=5\.3"'):
        Classifier(folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r'pip install "neuroprofile\[text\]"'):
        Classifier(folder)


def test_a_module_is_asked_for_its_trace_only_if_its_class_has_the_method():
    class Own(torch.nn.Module):
        def trace(self, inputs):
            return Trace(inputs, inputs + 1)

    rows = np.eye(2, dtype=np.float32)
    assert Classifier(Own()).trace(rows).logits == close(rows + 1)
    with_such_a_layer = torch.nn.Sequential()
    with_such_a_layer.add_module("trace", torch.nn.Linear(2, 2))
    assert Classifier(with_such_a_layer).backend.layer_names() == ["trace"]
