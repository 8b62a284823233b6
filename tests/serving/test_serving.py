import io
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from fastapi.testclient import TestClient
from PIL import Image

from neuroprofile import Audit
from neuroprofile.cli import main
from neuroprofile.images.augmentation import AUGMENTATIONS, augmented
from neuroprofile.images.resampling import transform

SERVICE, SERVER, OWNER, FILE, _ = re.findall(
    r"(?ms)^```python\n(.*?)^```", (Path(__file__).parents[2] / "docs/serving.md").read_text()
)
FORKING = """
import os, sys, numpy as np
from neuroprofile import Audit
images, labels = np.load("set.npz").values()
{make}
expected = audit.score(images[:70]).risk
for scores in (False, True):
    if not os.fork():
        assert not scores or np.allclose(audit.score(images[:70]).risk, expected, atol=1e-4)
        sys.exit()
    print(os.wait()[1])
"""
LIVE = "audit = Audit.run(model, (images, labels), changes=['noise'], despite='chance,preprocessing,classes')"
MODELS = {
    "onnx": "audit = Audit.load(sys.argv[1])",
    "torch": "from torch.nn import *\nmodel = Sequential(Conv2d(1, 64, 3), ReLU(), Flatten(), Linear(2304, 10))\n"
    + LIVE,
    "keras": "from keras import Sequential, layers\n"
    "model = Sequential([layers.Input((8, 8, 1)), layers.Flatten(), layers.Dense(9), layers.Dense(10)])\n"
    + LIVE,
}


@pytest.fixture
def deployed(audited, tmp_path, monkeypatch):
    """The working folder that the examples of the docs expect."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(audited.folder, "audits/first")


def started(example, **names):
    """The names that an example defines. To run it again without stopping it is like a restart after a kill."""
    exec(example, names)
    return names


def as_upload(image):
    file = io.BytesIO()
    Image.fromarray(image[..., 0]).save(file, "png")
    return file.getvalue()


def noisy(images, seed):
    """A shift that raises the alarm, and leaves most predictions correct."""
    noise = np.random.default_rng(seed).normal(0, 40, images.shape)
    return (images + noise).clip(0, 255).astype(np.uint8)


def test_the_service_of_the_docs_logs_concurrent_requests_in_order(audited, deployed):
    service = started(SERVICE)
    paths = [audited.home / "test" / name for name in audited.files][:60]
    with TestClient(service["app"]) as client, ThreadPoolExecutor(6) as pool:
        uploads = [b"no picture", *(path.read_bytes() for path in paths)]
        refusal, *answers = pool.map(lambda upload: client.post("/classify", content=upload), uploads)
        assert client.get("/status").json()["alarm"] == ""
        bad_label = client.post("/labels", json=[answers[0].json() | {"label": "unicorn"}])
    assert refusal.status_code == 400 and "cannot be read" in refusal.json()["detail"]
    assert bad_label.status_code == 400 and "unicorn" in bad_label.json()["detail"]
    expected = Audit.load("audits/first").score(paths).class_name.tolist()
    assert [answer.json()["class_name"] for answer in answers] == expected
    assert pd.read_json("log.jsonl", lines=True).position.tolist() == list(range(60))
    assert started(SERVICE)["watch"].position == 60  # from the log alone


def test_the_service_of_the_docs_keeps_its_alarm_and_its_labels_through_kills(held, deployed):
    # More spot checks than by default, so that a short stream gives enough labels.
    example = SERVICE.replace("max_error=0.05", "max_error=0.05, spot_check_rate=0.4")

    def after_a_kill(killed):
        with Path("log.jsonl").open("a") as log:
            log.write('{"position": 1')
        restarted = started(example)
        killed["watch"].save("killed.json")
        restarted["watch"].save("restarted.json")
        assert Path("restarted.json").read_text() == Path("killed.json").read_text()
        return restarted

    service = started(example)
    labelled = []
    with TestClient(service["app"]) as client:
        for image, label in zip(noisy(held[0][:230], seed=0), held[1], strict=False):
            answer = client.post("/classify", content=as_upload(image)).json()
            if answer["spot_check"]:
                labelled.append(answer | {"label": int(label)})
            if answer["position"] in (150, 199, 210):  # before the save at 200 rows, just after it, and later
                client.post("/labels", json=labelled[-5:]).raise_for_status()
        closed = client.get("/status").json()
    assert closed["alarm"] and closed["threshold"] == 0 and closed["labels"] > 10

    service = after_a_kill(service)
    with TestClient(service["app"]) as client:
        assert client.get("/status").json() == closed
        reopened = client.post("/labels", json=labelled[::-1]).json()
    assert reopened["alarm"] and reopened["threshold"] > 0

    with TestClient(after_a_kill(service)["app"]) as client:
        assert client.get("/status").json() == reopened
        answers = [
            client.post("/classify", content=as_upload(x)).json() for x in noisy(held[0][230:250], seed=1)
        ]
    assert [answer["position"] for answer in answers] == list(range(230, 250))
    assert any(answer["accepted"] for answer in answers)


def test_the_servers_of_the_docs_share_the_watch_of_their_owner(held, deployed):
    example = OWNER.replace("max_error=0.05", "max_error=0.05, spot_check_rate=0.4")
    images = noisy(held[0], seed=0)
    np.save("images.npy", images)
    owner = started(example)
    server = started(SERVER)

    def n_accepted(rows):
        return sum(server["classify"](images[row], row)["accepted"] for row in rows)

    assert n_accepted(range(10)) == 0  # no threshold is published yet
    owner["update"]()
    assert n_accepted(range(10, 30)) > 0
    owner["update"]()
    shutil.copy("shared_watch.json", "earlier.json")

    script = SERVER + "import sys, numpy\nimages = numpy.load('images.npy')\n"
    script += "for row in range(int(sys.argv[1]), 230, 2): classify(images[row], row)"
    processes = [subprocess.Popen([sys.executable, "-c", script, first]) for first in ("30", "31")]
    assert [process.wait() for process in processes] == [0, 0]
    owner["update"]()
    assert owner["watch"].position == 230 and owner["watch"].status().alarm
    checks = pd.read_sql("SELECT * FROM checks", owner["database"])

    # The owner is killed before it has saved that update.
    owner["database"].close()
    shutil.copy("earlier.json", "shared_watch.json")
    owner = started(example)
    with closing(owner["database"]) as database:
        owner["update"]()
        pd.testing.assert_frame_equal(pd.read_sql("SELECT * FROM checks", database), checks)
        assert n_accepted(range(230, 250)) == 0

        with database:
            labels = [(int(held[1][row]), row) for row in checks.request]
            database.executemany("UPDATE checks SET label = ? WHERE request = ?", labels)
        owner["update"]()
        assert n_accepted(range(250, 270)) > 0

        with database:
            database.execute("UPDATE published SET time = time - 3600")
        assert n_accepted(range(250, 270)) == 0


def test_the_file_of_the_docs_follows_the_threshold_of_a_watch(held, deployed):
    names = started(FILE, Audit=Audit, new_images=held[0])
    assert names["accepted"].mean() == names["later"].status().accepted > 0.5
    closed = {"images": held[0], "threshold": np.array(0, np.float32)}
    assert not names["session"].run(["accepted"], closed)[0].any()


def test_one_image_at_a_time_gets_the_table_of_a_large_batch(audited, held):
    audit = Audit.load(audited.folder)
    images = np.concatenate([held[0][:100], 0 * held[0][:1], 255 - held[0][:20]])
    whole, single = audit.score(images), pd.concat(map(audit.score, images), ignore_index=True)
    ranks = ["percentile", "p_value"]  # in which these images tie with themselves
    pd.testing.assert_frame_equal(*(x.drop(columns=["source", *ranks]) for x in (single, whole)), atol=1e-3)


@pytest.mark.parametrize("fill", [7.0, "reflect"])
def test_a_view_is_a_flip_and_a_shift(fill):
    images = np.random.default_rng(0).integers(256, size=(2, 50, 70, 3), dtype=np.uint8)
    for view, (mirrored, right, down) in AUGMENTATIONS.items():
        expected = transform(
            images[:, :, ::-1] if mirrored else images, shift=(2 * right, 2 * down), fill=fill
        )
        assert np.array_equal(augmented(images, view, fill), expected)


def test_a_first_answer_needs_no_compiler_and_no_heavy_import(audited):
    script = "import sys, neuroprofile\nneuroprofile.Audit.load(sys.argv[1]).score(sys.argv[2])\nprint(*sys.modules)"
    command = [
        sys.executable,
        "-c",
        script,
        audited.folder,
        audited.home / "test" / next(iter(audited.files)),
    ]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "onnxruntime" in modules and not modules & {"numba", "scipy.stats", "sklearn", "matplotlib"}


@pytest.mark.parametrize(
    "kind", ["onnx", *(pytest.param(x, marks=pytest.mark.release) for x in ("torch", "keras"))]
)
def test_a_forked_server_works_or_says_what_to_do(audited, held, tmp_path, kind):
    np.savez(tmp_path / "set.npz", *held[:2])
    command = [sys.executable, "-c", FORKING.format(make=MODELS[kind]), audited.folder]
    options = {"cwd": tmp_path, "env": os.environ | {"OMP_NUM_THREADS": "2"}, "timeout": 90}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.stdout.split() == ["0", "256" if kind == "keras" else "0"], done.stderr
    assert ("without gunicorn's --preload" in done.stderr) == (kind == "keras")


@pytest.fixture
def pictures(audited, tmp_path, monkeypatch):
    """A folder whose first picture and one more are damaged, to be scored in batches of 40."""
    folder = shutil.copytree(audited.home / "test", tmp_path / "pictures")
    for name in ("0.png", "cat/5.png"):
        (folder / name).write_text("damaged")
    parts = lambda _, n: [slice(k, min(n, k + 40)) for k in range(0, n, 40)]  # noqa: E731
    monkeypatch.setattr("neuroprofile.serving.scoring.Scorer.parts", parts)
    return ["score", str(audited.folder), str(folder), "--max-error", "0.05"]


def test_workers_give_the_same_table_and_name_what_is_unreadable(audited, pictures, capsys):
    (status, alone), (spread_status, spread) = (
        (main(x), capsys.readouterr()) for x in (pictures, [*pictures, "--workers", "2"])
    )
    assert (status, spread_status) == (2, 2) and spread.out == alone.out
    assert sorted(pd.read_csv(io.StringIO(alone.out)).source.str.lstrip("'")) == sorted(audited.files)
    assert "pictures/0.png cannot be read" in spread.err and "lacks 2 unreadable inputs" in spread.err


@pytest.mark.release
def test_a_killed_worker_loses_nothing(pictures, capsys):
    main(pictures)
    alone, killed = capsys.readouterr().out, []
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        processes = client.run(os.getpid)

        def kill():
            while not (busy := [name for name, tasks in client.processing().items() if tasks]):
                pass
            killed.append(os.kill(processes[busy[0]], signal.SIGKILL))

        threading.Thread(target=kill, daemon=True).start()
        main([*pictures, "--scheduler", cluster.scheduler_address])
    assert killed and capsys.readouterr().out == alone
