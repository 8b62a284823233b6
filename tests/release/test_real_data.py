"""Public test sets as they ship, slices, weak spots and doubtful labels. docs/slices.md has the figures."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

from neuroprofile import Audit, Classifier, Perturbation, Preprocess, load_images
from neuroprofile.stats import slices

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from _real import IMAGENET, PACS, SMALL_PHOTOGRAPHS, place, resnet_20, with_head_for

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif("NEUROPROFILE_REAL" not in os.environ, reason="NEUROPROFILE_REAL is not set."),
]
SMALL = {"changes": ["brightness"], "search_size": 2, "copies": 40, "errors_size": 20}
HUB = "timm/resnet18.a1_in1k"


def linked(paths, folder):
    for path in paths:
        (folder / path.parent.name).mkdir(exist_ok=True)
        (folder / path.parent.name / path.name).symlink_to(path)
    return folder


def timms_accuracy(paths, labels):
    import timm
    import torch

    model = timm.create_model(f"hf-hub:{HUB}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        answers = [model(transform(Image.open(path).convert("RGB"))[None]).argmax().item() for path in paths]
    print(f"timm gets {np.mean(np.equal(answers, labels)):.1%} of {len(labels)} right.")
    return np.mean(np.equal(answers, labels))


def test_the_nips_set_from_its_own_table():
    table = pd.read_csv(listing := place("SSA/dataset/images.csv"))
    with pytest.raises(ValueError, match="--label-offset -1"):
        Audit.run(f"hf:{HUB}", listing, **SMALL)
    audit = Audit.run(f"hf:{HUB}", listing, label_offset=-1, views=0, **SMALL)
    paths = [listing.parent / f"images/{name}.png" for name in table.ImageId]
    assert audit.figures["accuracy"] == timms_accuracy(paths, table.TrueLabel - 1)


def test_imagewoofs_synset_folders(tmp_path):
    from timm.data import ImageNetInfo

    paths, synsets = [*place("imagewoof/val").glob("*/ILSVRC2012_val_*")], ImageNetInfo().label_names()
    audit = Audit.run(f"hf:{HUB}", linked(paths, tmp_path), **SMALL)
    assert audit.figures["accuracy"] == timms_accuracy(paths, [synsets.index(x.parent.name) for x in paths])
    assert sum(bool(each["n"]) for each in audit.figures["classes"].values()) == 10


def test_pacs_leads_with_its_worst_domain_and_finds_the_sketches_unasked(monkeypatch):
    table = pd.DataFrame({"file": sorted(place(PACS).glob("*/*/*"))})
    table = table.assign(label=[x.parent.name for x in table.file], domain=[x.parts[-3] for x in table.file])
    train = load_images(
        table[trained := (table.domain == "photo") & (table.index % 2 == 0)], preprocess=SMALL_PHOTOGRAPHS
    )
    net, table = with_head_for(train.images, train.labels, SMALL_PHOTOGRAPHS), table[~trained].reset_index()
    searched, search = [], slices.weak_spots
    monkeypatch.setattr(slices, "weak_spots", lambda *given: searched.append(given) or search(*given))
    audit = Audit.run(net, table, by=["domain"], **SMALL)
    by_domain = {name: figures["accuracy"] for name, figures in audit.figures["slices"]["domain"].items()}
    assert (
        f"slice</a> <b>domain = {min(by_domain, key=by_domain.get)}</b>"
        in (audit.folder / "report.html").read_text()
    )
    ((rows, masks, finding),) = searched  # which knows nothing of the domains
    sketches = rows.source[table.domain[rows.source].to_numpy() == "sketch"]
    found = sketches.isin(audit.table("weak_spot_images").source).mean()
    generator = np.random.default_rng(0)
    false = [
        len(search(rows.assign(right=generator.permutation(rows.right)), masks, finding)[0]) > 0
        for _ in range(100)
    ]
    print(by_domain, audit.table("weak_spots"), f"{found:.1%} of the sketches; {sum(false)} of 100 shuffles")
    assert found > 0.5 and np.mean(false) <= 0.05


@pytest.mark.parametrize("kind", ["at random", "among similar classes"])
def test_swapped_labels_are_ranked_at_least_as_well_as_by_cleanlab(kind):
    from cleanlab.rank import get_label_quality_scores

    data, generator = load_images(place("CIFAR-10-dataset/test")), np.random.default_rng(1)
    rows = np.random.default_rng(0).permutation(10_000)[5000:]  # the other half served for design
    images, true, swapped = data.images[rows], data.labels[rows], generator.random(5000) < 0.05
    others = np.take([8, 9, 4, 5, 7, 3, 2, 4, 0, 1], true)
    others = (true + generator.integers(1, 10, 5000)) % 10 if kind == "at random" else others
    labels, net = np.where(swapped, others, true), Classifier(resnet_20(), preprocess=Preprocess(**IMAGENET))
    ranked = Audit.run(net, (images, labels), search_size=2).table("doubtful_labels")
    ours, swapped = ranked.suspicion, swapped[ranked.source]
    probabilities, methods = net.trace(images).probabilities, ("self_confidence", "normalized_margin")
    theirs = [-get_label_quality_scores(labels, probabilities, method=x)[ranked.source] for x in methods]
    precisions = [average_precision_score(swapped, each) for each in (ours, *theirs)]
    print(kind, dict(zip(("ours", *methods), np.round(precisions, 3), strict=True)))
    assert precisions[0] >= max(precisions[1:])


def test_real_data_set_objects_and_transforms(tmp_path):
    import albumentations
    import datasets
    import torch
    from torch.utils.data import DataLoader
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    paths = sorted(place("CIFAR-10-dataset/test").glob("*/*"))[::25]
    steps = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize(IMAGENET["mean"], IMAGENET["std"])]
    )
    folder = ImageFolder(linked(paths, tmp_path), steps)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=folder.classes))
    hugging = datasets.Dataset.from_dict({"image": [*map(str, paths)], "label": folder.targets}, features)
    net = Classifier(resnet_20(), preprocess=Preprocess(**IMAGENET))
    sets = tmp_path, folder, DataLoader(folder, 64, shuffle=True), hugging, hugging.to_iterable_dataset()
    first, *others = (Audit.run(net, each, **SMALL).figures | {"test": ""} for each in sets)
    assert others == [first] * 4

    page = (Path(__file__).parents[2] / "docs/audit.md").read_text()
    names = {"A": albumentations, "F": transforms.functional, "torch": torch, "Perturbation": Perturbation}
    exec(page.partition("```py\n")[2].partition("```")[0], names)
    audit = Audit.run(net, folder, **SMALL | {"changes": {name: names[name] for name in ("sharp", "fog")}})
    assert all(audit.figures["changes"][name]["drop"] > 0 for name in ("sharp", "fog"))
