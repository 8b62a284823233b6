"""DistilBERT's audit beside a plain transformers loop."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from neuroprofile import Audit

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif("NEUROPROFILE_REAL" not in os.environ, reason="NEUROPROFILE_REAL is not set."),
]

N_SENTENCES = 300


@pytest.fixture(scope="module")
def sentences():
    from _text_subjects import sst_2

    texts, labels = sst_2("dev").some(np.s_[:N_SENTENCES])
    return pd.DataFrame({"sentence": texts, "label": labels})


@pytest.fixture(scope="module")
def plain_predictions(sentences):
    """One sentence at a time, so that nothing is padded."""
    import torch
    import transformers
    from _text_subjects import DISTILBERT

    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    with torch.no_grad():
        logits = [model(**tokenizer(text, return_tensors="pt")).logits for text in sentences.sentence]
    return torch.cat(logits).argmax(dim=1).numpy()


def as_file(sentences, folder):
    sentences.to_csv(folder / "sentences.csv", index=False)
    return folder / "sentences.csv"


def as_data_frame(sentences, folder):
    return sentences


def as_data_set(sentences, folder):
    """With the columns of GLUE's SST-2."""
    import datasets

    columns = sentences.to_dict("list") | {"idx": list(range(len(sentences)))}
    labels = datasets.ClassLabel(names=["negative", "positive"])
    return datasets.Dataset.from_dict(columns).cast_column("label", labels)


@pytest.mark.parametrize("source", [as_file, as_data_frame, as_data_set])
def test_the_accuracy_is_that_of_a_plain_loop(source, sentences, plain_predictions, tmp_path):
    from _text_subjects import DISTILBERT

    audit = Audit.run(f"hf:{DISTILBERT}", source(sentences, tmp_path), out=tmp_path / "audit", changes="none")
    assert audit.table("outcomes").prediction.tolist() == plain_predictions.tolist()
    assert audit.figures["accuracy"] == pytest.approx(np.mean(plain_predictions == sentences.label))
