"""The `>>>` examples in the library's docstrings, run with doctest on a small model of digits."""

import ast
import doctest
import shutil

import numpy as np
import pytest

import neuroprofile
from neuroprofile import Audit, Classifier
from neuroprofile.storage.bundled import PACKAGE

DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def docstrings_with_examples():
    """Read from the source, so that collecting them imports no framework and misses no private function."""
    for path in sorted(PACKAGE.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        if ">>>" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            docstring = ast.get_docstring(node) if isinstance(node, DOCUMENTED) else None
            if docstring and ">>>" in docstring:
                name = getattr(node, "name", "module")
                yield pytest.param(docstring, id=f"{path.relative_to(PACKAGE).as_posix()}:{name}")


@pytest.fixture(scope="module")
def assumed_names(audited):
    """All that an example may use without defining it. The model was trained on the first 900 images."""
    public = {name: getattr(neuroprofile, name) for name in neuroprofile.__all__}
    return {
        **public,
        "np": np,
        "net": Classifier(audited.model.path, input_scale=1 / 255),
        "audit": Audit.load(audited.folder),
        "train_images": audited.images[:900],
        "train_labels": audited.labels[:900],
        "held_out_images": audited.images[900:1300],
        "held_out_labels": audited.labels[900:1300],
        "test_images": audited.images[1300:1600],
        "test_labels": audited.labels[1300:1600],
        "new_images": audited.images[1600:],
        "new_labels": audited.labels[1600:],
    }


@pytest.mark.parametrize("docstring", list(docstrings_with_examples()))
def test_an_example_gives_what_it_shows(docstring, assumed_names, audited, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(audited.model.path, "mine.onnx")
    example = doctest.DocTestParser().get_doctest(docstring, dict(assumed_names), request.node.name, None, 0)
    report = []
    results = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert results.failed == 0, "".join(report)
    assert results.attempted > 0


@pytest.mark.parametrize("name", neuroprofile.__all__)
def test_a_public_name_has_an_example_that_uses_it(name):
    examples = doctest.DocTestParser().get_examples(getattr(neuroprofile, name).__doc__)
    assert any(name in example.source for example in examples)
