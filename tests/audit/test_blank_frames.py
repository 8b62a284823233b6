"""Blank frames are scored and rejected, by the library and by the exported file alike."""

import io
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

from neuroprofile import Audit, Classifier, ErrorModel
from neuroprofile.cli import main
from neuroprofile.images.kind import Images
from neuroprofile.images.pixel_range import scale_problem

QUICK = {"changes": ["noise"], "search_size": 2, "copies": 200, "errors_size": 200, "views": 0}
STORED = Path(__file__).parents[1] / "formats/version_3/audit.tar.xz"


def plain(colour, count=1, shape=(8, 8, 1), noise=2, seed=0):
    pixels = np.random.default_rng(seed).normal(colour, noise, (count, *shape))
    return pixels.round().clip(0, 255).astype(np.uint8)


def covered(count, shape=(8, 8, 1), brightest=4):
    return np.random.default_rng(0).integers(brightest + 1, size=(count, *shape), dtype=np.uint8)


def blank_frames(levels=(0, 60, 128, 200, 255)):
    return np.concatenate([covered(12), *(plain(level, noise=noise) for level in levels for noise in (0, 3))])


def assert_only_blanks_are_rejected(audit, blanks, real, folder):
    images = np.concatenate([blanks, real])
    session = onnxruntime.InferenceSession(audit.export(folder / "guarded.onnx", max_error=0.2))
    exported, accepted = session.run(["risk", "accepted"], {"images": images})
    for risks in (audit.score(images).risk.to_numpy(), exported):
        assert risks[: len(blanks)] == pytest.approx(1, abs=1e-9)
        assert np.mean(risks[len(blanks) :] <= audit.threshold(max_error=0.2)) > 0.8
    assert not accepted[: len(blanks)].any()


@pytest.fixture(scope="module")
def audit(audited):
    return Audit.load(audited.folder)


def test_the_library_and_the_file_reject_them(audit, held, tmp_path):
    assert_only_blanks_are_rejected(audit, blank_frames(), held[0], tmp_path)


def test_so_does_an_audit_of_release_0_2(tmp_path):
    shutil.unpack_archive(STORED, tmp_path, filter="data")
    real = np.load(tmp_path / "audit/data/test_images.npy")
    assert_only_blanks_are_rejected(Audit.load(tmp_path / "audit"), blank_frames(), real, tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_so_does_a_fallback_on_pixels_from_0_to_1(audited, held, tmp_path):
    images, labels, right = held
    scaled = np.float32(images[right] / 255)
    audit = Audit.run(audited.model.path, (scaled, labels[right]), **QUICK | {"changes": ["brightness"]})
    assert audit.figures["fallback"]
    blanks = np.float32(blank_frames() / 255)
    assert_only_blanks_are_rejected(audit, blanks, scaled, tmp_path)
    assert audit.score(blanks[:12]).risk.min() > 0.999


@pytest.mark.filterwarnings("ignore")
def test_a_class_of_plain_images_is_accepted_and_other_plain_frames_are_not(audited, held, tmp_path):
    images, labels, _ = held
    grey = plain(90, 60, noise=3)
    # The network gets a unit that fires for even grey, and stands for class 0.
    first, bias, second, last = audited.model.weights
    corners = np.isin(np.arange(64), [0, 8, 16, 24, 32, 40, 48, 56])
    weights = [np.c_[first, corners], np.r_[bias, -1], np.r_[second, 30 * np.eye(1, 10)], last]
    model = audited.model.sibling("with_grey", weights)
    test = np.concatenate([images, grey]), np.append(labels, [0] * len(grey))
    audit = Audit.run(model.path, test, input_scale=1 / 255, despite="repeats", **QUICK)
    blanks = np.concatenate([blank_frames(levels=(0, 40, 160, 255)), plain(90, noise=0)])
    assert_only_blanks_are_rejected(audit, blanks, plain(90, 50, noise=3, seed=1), tmp_path)

    # Release 0.2 stored nothing about plain images, so they are looked for in the test set.
    stored = {
        name: array for name, array in np.load(audit.folder / "errors.npz").items() if "plain" not in name
    }
    np.savez(tmp_path / "old.npz", **stored | {"format_version": 3})
    old = ErrorModel.load(
        tmp_path / "old.npz", Classifier(model.path, input_scale=1 / 255), usual_inputs=lambda: test[0]
    )
    assert np.median(old.risk(grey)) < 0.5 and old.risk(blanks) == pytest.approx(1, abs=1e-9)


@pytest.mark.parametrize("count", [1, 10, 200])
@pytest.mark.parametrize("brightest", [0, 1, 4])
def test_a_covered_lens_is_scored_in_calls_of_any_size(audit, count, brightest):
    frames = covered(count, brightest=brightest)
    for given in (frames, np.float32(frames), list(frames), [Image.fromarray(x[..., 0]) for x in frames]):
        assert audit.score(given).risk.tolist() == pytest.approx([1] * count)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_the_command_scores_its_pictures(audited, folders, tmp_path, capsys, dtype):
    pictures = tmp_path / folders(covered(20).astype(dtype), ["night"] * 20)
    assert main(["score", str(audited.folder), str(pictures), "--max-error", "0.1"]) == 0
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).accepted.tolist() == [False] * 20


@pytest.mark.parametrize("count", [1, 50])
def test_mistakes_of_scale_are_still_refused(audit, held, count):
    unit = held[0][:count] / 255
    for wrong in (unit, 0.4 * unit, 2 * unit - 1, (unit - 0.45) / 0.225):
        with pytest.raises(ValueError, match="but 0 to 255 is expected"):
            audit.score(wrong)
    assert scale_problem(unit / 255, (0, 1), "the others")
    assert scale_problem(held[0][:count], (0, 65535), "the others")
    assert scale_problem(unit.round(), (0, 255), "the others", labelled=True)


@pytest.mark.parametrize(("black", "white"), [(0, 255), (0, 1), (-1, 1), (-2.1, 2.6), (0, 65535)])
def test_plain_colours_are_blank_on_any_scale(black, white):
    shape = (64, 48, 3)
    kind = Images(shape=shape, pixel_range=(black, white), fill=0)
    colours = [(0, 0, 0), (128, 128, 128), (255, 255, 255), (200, 30, 90)]
    blanks = [covered(1, shape), *(plain(colour, 1, shape, noise=3) for colour in colours)]
    dot = plain(0, 1, shape)
    dot[0, 5, 7, 2] = 200

    def scaled(frames):
        return np.float32(black + frames / 255 * (white - black))

    for frame in blanks:
        kind.require_scale(scaled(frame), "the others")
        assert kind.are_blank(scaled(frame)).tolist() == [True]
    assert kind.are_blank(scaled(dot)).tolist() == [False]
    assert kind.are_blank(scaled(np.concatenate([dot, *blanks]))).tolist() == [False] + [True] * 5


def test_dim_images_are_not_blank_where_the_data_set_has_them(held):
    dim = held[0] // 12
    for images in (dim[:200], np.concatenate([held[0][:170], dim[170:200]])):
        kind = Images.describing(images)
        assert not kind.are_blank(dim[200:]).any() and kind.are_blank(plain(0, noise=0)).all()
        assert kind.are_blank(covered(20)).all()


def test_a_stray_blank_frame_in_the_data_set_excuses_no_other(held):
    for others in (held[0], np.concatenate([held[0], plain(128, 30)])):
        kind = Images.describing(np.concatenate([others, covered(1)]))
        assert kind.are_blank(covered(20)).all()
