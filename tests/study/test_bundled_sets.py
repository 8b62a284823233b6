import gzip
import hashlib
import runpy
import shutil
import struct
import subprocess
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from neuroprofile.images.reading.loading import load_images
from neuroprofile.study import builtin
from neuroprofile.study.builtin import (
    CHECKSUMS,
    FASHION_CLASSES,
    is_fashion_mnist,
    load_digits,
    load_fashion_mnist,
)

LAST_FILE = "t10k-labels-idx1-ubyte.gz"


def byte_header(shape):
    return struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape)


def main():
    try:
        runpy.run_module("neuroprofile.data", run_name="__main__")
    except SystemExit as stop:
        return stop.code
    return 0


def no_apt(command, **options):
    raise FileNotFoundError(command[0])


@pytest.fixture(scope="module")
def real():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtin, "download_official", lambda cache: pytest.fail("Run `make env` first."))
        return load_fashion_mnist()


@pytest.fixture
def places(tmp_path, monkeypatch):
    """A tiny stand-in for the data on a loopback server, an empty cache, and no Debian folder or apt."""
    found = SimpleNamespace(**{name: tmp_path / name for name in ("served", "cache", "debian")})
    found.served.mkdir()
    for name in CHECKSUMS:
        content = byte_header((2, 28, 28)) + bytes(1568) if "images" in name else byte_header((2,)) + b"\1\2"
        monkeypatch.setitem(CHECKSUMS, name, hashlib.sha256(content).hexdigest())
        (found.served / f"{name}.gz").write_bytes(gzip.compress(content))
    monkeypatch.delenv("NEUROPROFILE_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(builtin, "cache_folder", lambda: found.cache)
    monkeypatch.setattr(builtin, "DEBIAN_FOLDER", found.debian)
    monkeypatch.setattr(subprocess, "run", no_apt)
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *arguments: None)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=found.served)) as server:
        monkeypatch.setattr(builtin, "OFFICIAL_ADDRESS", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield found
        server.shutdown()


def test_the_real_data(real):
    train, test = real
    assert (train.images.shape, test.images.shape) == ((60_000, 28, 28, 1), (10_000, 28, 28, 1))
    assert (train.images.dtype, train.labels.dtype) == (np.uint8, np.int64)
    assert np.bincount(test.labels).tolist() == [1000] * 10
    assert test.class_names == FASHION_CLASSES and FASHION_CLASSES[test.labels[0]] == "Ankle boot"


def test_the_real_data_is_recognised_by_content(real):
    train, test = real
    assert is_fashion_mnist(replace(train, class_names=None), test)
    assert not is_fashion_mnist(test, train)
    assert not is_fashion_mnist(train, replace(test, labels=None))
    assert not is_fashion_mnist(train, replace(test, labels=test.labels + 256))


@pytest.mark.parametrize("label_first", [True, False])
def test_real_images_show_which_end_holds_the_label(real, tmp_path, label_first):
    for data in (real[1], load_digits()[1]):
        rows, labels = data.images[:200].reshape(200, -1), data.labels[:200]
        columns = np.column_stack([labels, rows] if label_first else [rows, labels])
        np.savetxt(tmp_path / "a.csv", columns, fmt="%d", delimiter=",")
        loaded = load_images(tmp_path / "a.csv")
        np.testing.assert_array_equal(loaded.images, data.images[:200], strict=True)
        np.testing.assert_array_equal(loaded.labels, labels, strict=True)


def test_a_download_fills_or_repairs_the_cache_which_then_serves(places):
    load_fashion_mnist()
    (places.cache / LAST_FILE).write_bytes(b"damaged")
    load_fashion_mnist()
    shutil.rmtree(places.served)
    assert load_fashion_mnist()[1].labels.tolist() == [1, 2]
    assert main() == 0


def test_debians_folder_comes_before_the_download(places):
    shutil.copytree(places.served, places.debian)
    assert main() == 0
    assert len(load_fashion_mnist()[0].images) == 2
    assert not places.cache.exists()


def test_a_named_folder_serves_or_is_an_error(places, monkeypatch):
    monkeypatch.setenv("NEUROPROFILE_DATA", str(places.served / "elsewhere"))
    assert len(load_fashion_mnist(places.served)[0].images) == 2
    with pytest.raises(ValueError, match="elsewhere is not a folder"):
        load_fashion_mnist()
    assert not places.cache.exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(byte_header((2,)) + b"\1\2")[:15], "is truncated or damaged"),
        (b"<html>Sign in</html>", "web page"),
        (byte_header((9,)) + b"\1\2", "states 9 bytes"),
        (byte_header((2,)) + b"\1\3", "checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_download_caches_nothing(places, content, cause):
    (places.served / LAST_FILE).write_bytes(content)
    with pytest.raises(ValueError, match=f"{LAST_FILE}.*{cause}"):
        load_fashion_mnist()
    assert not places.cache.exists()


def test_the_command_fails_with_the_remedies(places, capsys):
    (places.served / LAST_FILE).unlink()
    assert main() == 2
    message = capsys.readouterr().err
    assert all(part in message for part in ("404", "NEUROPROFILE_DATA", "dataset-fashion-mnist"))


@pytest.mark.parametrize("apt_works", [True, False])
def test_the_command_tries_apt_with_private_state_then_the_download(places, monkeypatch, apt_works):
    def run(command, cwd, check, **options):
        if command[0] == "dpkg-deb":
            shutil.move(places.served, Path(cwd, "unpacked/usr/share/datasets/fashion-mnist"))
        else:
            assert {f"Dir::State::Lists={cwd}/lists", f"Dir::Cache={cwd}/cache"} <= set(command)
            if check and not apt_works:
                raise subprocess.CalledProcessError(100, command, stderr="E: Unable to locate package")

    monkeypatch.setattr(subprocess, "run", run)
    assert main() == 0
    assert len(list(places.cache.iterdir())) == 4
    assert places.served.exists() != apt_works


def test_digits_have_a_fixed_stratified_split():
    train, test = load_digits()
    assert (train.images.shape, test.images.shape) == ((1078, 8, 8, 1), (719, 8, 8, 1))
    assert (train.images.dtype, train.images.max(), train.class_names) == (np.uint8, 16, list("0123456789"))
    assert np.allclose(np.bincount(test.labels) / np.bincount(train.labels), 2 / 3, atol=0.02)
    np.testing.assert_array_equal(load_digits()[1].images, test.images)


def test_the_sets_are_public_under_the_names_that_the_docs_show():
    from neuroprofile import data

    assert (data.load_digits, data.load_fashion_mnist) == (load_digits, load_fashion_mnist)
