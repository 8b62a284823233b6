"""A team's listing, slices, groups and changes, through a whole audit."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from PIL import Image
from scipy.stats import binomtest

from neuroprofile import Audit, Perturbation
from neuroprofile.changes.suite import Suite

SMALL = {"input_scale": 1 / 255, "search_size": 10, "copies": 300, "errors_size": 100, "changes": ["noise"]}
CAMERAS = ["<b>", "=1+1", "a.b", "NA"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def team(audited, tmp_path_factory):
    """The test digits in a listing. Camera a.b adds glare, and the first five labels are wrong."""
    home, images, labels = (
        tmp_path_factory.mktemp("team"),
        audited.images[900:].copy(),
        audited.labels[900:].copy(),
    )
    rows = np.arange(len(images))
    table = pd.DataFrame({"file": [f"{k:03}.png" for k in rows], "camera": np.take(CAMERAS, rows % 4)})
    images[table.camera == "a.b", :5] = 200
    labels[[0, 1, 3, 4, 5]] = (labels[[0, 1, 3, 4, 5]] + 5) % 10
    for name, image in zip(table.file, images, strict=True):
        Image.fromarray(image[..., 0]).save(home / name)
    table = table.assign(label=labels, patient=rows // 3)
    table.to_csv(home / "test.csv", index=False)
    table["right"] = audited.model.logits(images).argmax(axis=1) == labels
    gates = ["slices.camera.a.b.accuracy>=0.8", "slices.camera.<b>.accuracy>=0.8"]
    options = {"by": ["camera"], "require": gates, "despite": "repeats"}
    return table, home, Audit.run(audited.model.path, home / "test.csv", **options, **SMALL)


def test_each_slice_has_its_own_figures_under_its_own_name(team):
    table, _, audit = team
    slices, outcomes = audit.figures["slices"]["camera"], audit.table("outcomes")
    assert {name: x["accuracy"] for name, x in slices.items()} == table.groupby(
        "camera"
    ).right.mean().to_dict()
    assert audit.figures["worst_slice"] == slices["a.b"]["accuracy"] and {
        *audit.table("slices")["slice"]
    } == {*CAMERAS}
    assert [gate["passed"] for gate in audit.figures["gates"]] == [False, True]
    own = outcomes.query("change == 'unchanged' and not fitted_on and source % 4 == 3")
    taken = own.risk <= audit.threshold(max_error=audit.table("slices").max_error[0])
    assert taken.any() and [slices["NA"][x] for x in ("accepted", "wrong")] == [
        taken.mean(),
        (~own.right[taken]).mean(),
    ]
    assert "\ncamera,'=1+1," in (audit.folder / "tables/slices.csv").read_text()


def test_the_page_leads_with_the_worst_slice_and_shows_the_weak_spot(team):
    table, _, audit = team
    page = BeautifulSoup((audit.folder / "report.html").read_text(), "html.parser")
    lead = f"Accuracy is only {audit.figures['worst_slice']:.1%} on the slice camera = a.b"
    assert page.select_one("#accuracy li").text.startswith(lead)
    assert "camera = <b>" in page.select_one("#slices").text and page.select("#slices .gallery img")
    first = audit.table("weak_spot_images").query("spot == 1")
    assert (table.camera[first.source] == "a.b").mean() > 0.9 and len(first) > 180

    # The file marks the half that the spot's accuracy comes from.
    accuracy = first[first.half == "confirmation"].right.mean()
    assert audit.table("weak_spots").accuracy[0] == pytest.approx(accuracy)
    described = " ".join(page.select_one(".weak-spot").text.split())
    assert f"Accuracy is {accuracy:.0%} (" in described
    commonest = first.label_name.value_counts()
    assert f"{commonest.head(3).sum() / len(first):.0%} of its images are labelled" in described


def test_wrong_labels_are_among_the_most_doubtful(audited, team):
    ranked = team[2].table("doubtful_labels")
    ranked = ranked[ranked.source % 4 != 2].head(15).set_index("source").likelier
    assert (ranked[[0, 1, 3, 4, 5]] == audited.labels[900:][[0, 1, 3, 4, 5]]).sum() >= 4


def test_groups_stay_together_and_slices_are_compared_in_any_order(audited, team):
    table, home, earlier = team
    shuffled = table.assign(file=[home / name for name in table.file]).sample(frac=1, random_state=0)
    model, options = audited.model.rounded(3), {"by": "Camera", "group": "patient", "despite": "repeats"}
    audit = Audit.run(model.path, shuffled, against=earlier, **options, **SMALL)
    outcomes = audit.table("outcomes").query("change == 'unchanged'")
    assert outcomes.groupby(shuffled.patient.to_numpy()[outcomes.source]).fitted_on.nunique().max() == 1
    assert "with every patient weighted equally" in (audit.folder / "report.html").read_text()
    low = binomtest(int(audit.figures["accuracy"] * 299), 299).proportion_ci(method="wilson").low
    assert audit.figures["accuracy_low"] == pytest.approx(low)
    gains = (
        (outcomes.set_index(shuffled.index[outcomes.source]).right.astype(int) - table.right)
        .groupby(table.camera)
        .mean()
    )
    assert audit.figures["against"]["worst_slice"] == pytest.approx(gains.min())


def test_the_one_group_that_is_left_over_calibrates_the_monitor(audited, team):
    table, home, _ = team
    listing = pd.concat([table[table.right]] * 2).assign(file=lambda rows: [home / x for x in rows.file])
    listing["patient"] = np.arange(len(listing)) % 10
    audit = Audit.run(audited.model.path, listing, group="patient", despite="repeats", **SMALL)
    assert audit.table("outcomes").query("not fitted_on").p_value.notna().all()
    # So few patients certify no threshold, however many images they have.
    page = (audit.folder / "report.html").read_text(encoding="utf-8")
    n_needed = int(re.search(r"would take about (\d+) test groups, and this audit had 10\.", page)[1])
    assert 118 <= n_needed < 1000  # 118 is the minimum for a target of 5%
    with pytest.warns(match=r"The 5 held-out groups cannot .* an audit of \d{3} test groups"):
        assert audit.threshold(max_error=0.05) == 0


def test_a_patient_who_is_in_the_training_set_is_left_out(audited, team):
    table = team[0].assign(file=[team[1] / name for name in team[0].file])
    audit = Audit.run(audited.model.path, table[401:700], train=table[:401], group="Patient_", **SMALL)
    assert "1 test image whose Patient_ is also in the training set" in " ".join(audit.figures["notes"])
    assert audit.table("outcomes").source.min() > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": ["patient"]}, "299 values"),
        ({"by": ["site"]}, "no column 'site'"),
        ({"group": "camera"}, "needs at least 10 groups"),
        ({"by": ["camera"], "require": ["slices.camera.c.accuracy>0"]}, "must be one of camera.<b>"),
        ({"changes": {"training": Perturbation(np.add, [1])}}, "cannot be called"),
        ({"changes": {"glare": np.add}}, "must be an object such as"),
    ],
)
def test_what_cannot_be_audited_is_refused(audited, team, options, cause):
    with pytest.raises(ValueError, match=cause):
        Audit.run(audited.model.path, team[1] / "test.csv", **SMALL | options)


def test_a_folder_a_listing_and_a_data_set_give_the_same_figures(audited, tmp_path):
    files = sorted(audited.files)[::3]
    rows = [audited.files[name] for name in files]
    for name in files:
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).symlink_to(audited.home / "test" / name)
    table = pd.DataFrame({"file": files, "label": np.take(audited.names, audited.labels[rows])})
    table[::-1].to_csv(tmp_path / "list.csv")
    tensors = torch.tensor(audited.images[rows] / 255).permute(0, 3, 1, 2), torch.tensor(audited.labels[rows])
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors), 32, shuffle=True)
    sets = tmp_path / "set", tmp_path / "list.csv", loader
    audits = [Audit.run(audited.model.path, each, classes=audited.names, **SMALL) for each in sets]
    assert len({json.dumps(audit.figures | {"test": ""}) for audit in audits}) == 1
    assert [*audits[0].score(sets[1]).source] == [f"set/{name}" for name in files[::-1]]


def test_some_of_a_models_classes_and_a_background_that_it_lacks(audited, held, folders, tmp_path):
    some = np.isin(held[1], [2, 7])
    for names, classes in (
        (held[1], None),
        (np.take(audited.names, held[1]), ["background", *audited.names]),
    ):
        folder = tmp_path / folders(held[0][some], names[some], str(bool(classes)))
        audit = Audit.run(audited.model.path, folder, classes=classes, despite="repeats", **SMALL)
        assert audit.figures["accuracy"] == held[2][some].mean() and len(audit.figures["classes"]) == 10


def test_a_random_change_gives_a_suite_that_fails_again(audited, held):
    def snow(images, strength):
        return np.where(np.random.default_rng().random(images.shape) < strength, 255, images)

    changes = {"snow": Perturbation(snow, [0.1, 0.3, 0.6]), "blur": None}
    audit = Audit.run(audited.model.path, held[:2], **SMALL | {"changes": changes})
    suite, failures = Suite.load(audit.folder / "suite.npz"), audit.table("failures")
    assert (suite.cases.family == "snow").sum() == (failures.change == "snow").sum() > 5
    assert (audited.model.logits(suite.images).argmax(axis=1) == suite.cases.prediction).all()


def test_a_change_from_a_file_needs_trust_and_is_not_compared_once_edited(audited, held, command, tmp_path):
    code = "def glare(images, strength):\n    return (images + {} * strength).clip(0, 255)\n"
    (tmp_path / "mine.py").write_text(code.format(250))
    flags = "--changes", "noise,mine.py:glare", "--require", "changes.glare.accuracy<0.8"
    assert "--trust-model" in command(held[:2], *flags).said
    assert command(held[:2], *flags, "--trust-model").status == 0
    rows = Audit.load("out").table("outcomes").query("change == 'glare'")
    glared = (held[0][rows.source] + 250 * rows.strength.to_numpy()[:, None, None, None]).clip(0, 255)
    assert [*audited.model.logits(glared).argmax(axis=1)] == [*rows.prediction]
    again = command(held[:2], *flags, "--trust-model", "--against", "out", out="next")
    assert again.figures["against"]["changes"]["glare"]["accuracy"] == 0
    (tmp_path / "mine.py").write_text(code.format(-20))
    assert "differ in glare" in command(held[:2], *flags, "--trust-model", "--against", "out", out="x").said
    assert command(held[:2], *flags, "--trust-model").status == 1


def test_an_upload_is_scored_and_left_as_it_was(audited):
    audit, file = Audit.load(audited.folder), io.BytesIO()
    Image.fromarray(np.rot90(audited.images[900, ..., 0])).save(file, "TIFF", tiffinfo={274: 6})
    picture = Image.open(io.BytesIO(file.getvalue()))
    tags, position = dict(picture.tag_v2), file.tell()
    risks = audit.score([audited.images[900], file.getvalue(), file, picture]).risk
    assert [*risks] == pytest.approx([risks[0]] * 4) and (dict(picture.tag_v2), file.tell()) == (
        tags,
        position,
    )
    with pytest.raises(ValueError, match="The upload cannot be read"):
        audit.score(b"no picture")
