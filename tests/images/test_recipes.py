from dataclasses import replace

import numpy as np
import pytest
import torch

from neuroprofile import Classifier, Preprocess
from neuroprofile.data.dataset import Split
from neuroprofile.images.input_checks import check_model
from neuroprofile.models.traced_sample import TracedSample

IMAGES = np.random.default_rng(0).integers(0, 256, (300, 2, 2, 3), np.uint8)
RECIPES = {
    "--input-scale 1/255": Preprocess(scale=1 / 255),
    "--input-scale 1/255 --mean 0.5 --std 0.5": Preprocess(scale=1 / 255, mean=0.5, std=0.5),
    "--input-scale 1/255 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225": Preprocess(
        scale=1 / 255, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    ),
    "--input-scale 1 --bgr": Preprocess(bgr=True),
}


@pytest.mark.parametrize("flags", RECIPES)
def test_the_recipe_that_made_the_labels_is_advised_and_no_other(flags, toy_dataset):
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(12, 20), torch.nn.Tanh(), torch.nn.Linear(20, 4)
    )
    net = Classifier(module, preprocess=RECIPES[flags])
    # Balanced, or one class would win under any recipe.
    module[3].bias.data -= torch.tensor(net.trace(IMAGES).logits.mean(axis=0))
    labels = net.predict(IMAGES)
    for given in (*RECIPES.values(), Preprocess()):
        other = Classifier(module, preprocess=given)
        sample = TracedSample.draw(other, Split(IMAGES, labels, labels), size=len(IMAGES), seed=0)
        toy = replace(toy_dataset, image_shape=[2, 2, 3], class_names=list("abcd"))
        messages = [failure.message for failure in check_model(sample, toy, 0)]
        assert len(messages) == (given != RECIPES[flags])
        assert all(set(flags.split()) <= set(text.split(" fits")[0].split()) for text in messages)
