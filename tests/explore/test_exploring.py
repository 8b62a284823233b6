import numpy as np

from neuroprofile import Audit, Preprocess, transform
from neuroprofile.changes.suite import Suite
from neuroprofile.cli.folders import show_explorer


def test_the_explorer_shows_what_the_audit_scores(audited):
    explorer = show_explorer(audited.folder)
    images = explorer.images
    images.controls["rotate"].box.value = 12.5
    image = np.load(audited.folder / "data/test_images.npy")[[images.image.value]]
    scored = Audit.load(audited.folder).score(transform(image, rotate=12.5)).iloc[0]
    for words in (
        f"{scored.risk:.1%} probability that the prediction is wrong",
        f"p = {scored.p_value:.3g}",
        f"{scored.distance:,.1f} nats",
    ):
        assert words in images.verdict.value
    assert "nats to this image&#x27;s distance" in explorer.neurons.caption.value
    assert f"of {len(Suite.load(audited.folder / 'suite.npz')):,} failures" in explorer.failures.gallery.value
    assert explorer.alert.value == ""


def test_an_audit_of_too_few_images_for_a_monitor_still_opens(audited, tmp_path):
    np.savez(tmp_path / "test.npz", x=audited.images[900:930], y=audited.labels[900:930])
    options = {"preprocess": Preprocess(scale=1 / 255), "changes": ["rotation"]}
    Audit.run(audited.model.path, tmp_path / "test.npz", out=tmp_path / "audit", **options)
    explorer = show_explorer(tmp_path / "audit")
    assert "too few images" in explorer.images.verdict.value and explorer.alert.value == ""
