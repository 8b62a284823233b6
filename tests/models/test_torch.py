import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from neuroprofile import Classifier, Preprocess, Rotation, find_failures, transform
from neuroprofile.models.classifier import loss_gradient

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def channels_first(images):
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous()


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits, features: logits,
        lambda logits, features: logits.softmax(1),
        lambda logits, features: nn.functional.log_softmax(logits, 1),
        lambda logits, features: (features, logits),
        lambda logits, features: (logits, features, logits.argmax(1)),
        lambda logits, features: {"norm": features * 2, "logits": logits},
        lambda logits, features: SimpleNamespace(logits=logits),
        lambda logits, features: logits.squeeze(),
        lambda logits, features: (logits, logits.softmax(1).max(1)[0]),
    ],
)
def test_any_way_to_return_the_scores_gives_the_same_trace(residual, images, expected, finish):
    net = Classifier(residual(finish))
    for trace in (net.trace(images), net.trace(images[:1])):
        assert trace.activations == pytest.approx(expected[0][: len(trace)], abs=1e-5)
        assert trace.logits == pytest.approx(expected[1][: len(trace)], abs=1e-5)


def test_a_module_in_training_is_traced_in_evaluation_and_left_as_it_was(residual, images, expected):
    module = residual().train()
    module.one.eval()
    modes, mean = [each.training for each in module.modules()], module.stem[1].running_mean.clone()
    assert Classifier(nn.DataParallel(module), layers="auto").trace(images).logits == pytest.approx(
        expected[1], abs=1e-5
    )
    assert [each.training for each in module.modules()] == modes and module.stem[1].running_mean.equal(mean)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())


def test_auto_layers_are_the_ends_of_blocks(residual, images, expected):
    layers = Classifier(residual(), layers="auto").trace(images).layers
    assert list(layers) == ["stem", "one", "two"]
    assert layers["one"] == pytest.approx(expected[2], abs=1e-5)


def test_a_tap_has_its_values_from_before_work_in_place(residual, images):
    module = residual().eval()
    with torch.no_grad():
        first = module.one.first(module.stem(channels_first(images)))
        second = module.one.second(first.relu())
    trace = Classifier(module, layer="one.second", layers=["one.relu#1", "one.first"]).trace(images)
    assert list(trace.layers) == ["one.first", "one.relu#1"]
    assert trace.activations == pytest.approx(second.mean((2, 3)).numpy(), abs=1e-5)
    assert trace.layers["one.first"][:, :4] == pytest.approx(first.mean((2, 3)).numpy(), abs=1e-5)
    assert trace.layers["one.relu#1"][:, :4] == pytest.approx(first.relu().mean((2, 3)).numpy(), abs=1e-5)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_tokens_are_averaged(images):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    patches = nn.Sequential(nn.Conv2d(3, 8, 2, 2), Calling(lambda x: x.flatten(2).transpose(1, 2)), encoder)
    module = nn.Sequential(patches, Calling(lambda x: x[:, 0]), nn.Linear(8, 3)).eval()
    with torch.no_grad():
        tokens = patches(channels_first(images)).numpy()
    assert Classifier(module, layer="0.2").trace(images).activations == pytest.approx(
        tokens.mean(1), abs=1e-5
    )
    assert Classifier(module).trace(images).activations == pytest.approx(tokens[:, 0], abs=1e-5)


@pytest.mark.parametrize(
    "parts",
    [
        lambda: [nn.Conv2d(3, 2, 3), Calling(lambda x: x.view(len(x), -1)), nn.Linear(32, 3)],
        lambda: [Calling(lambda x: x.mul_(2)), nn.Flatten(), nn.Linear(108, 3)],
    ],
    ids=["view", "input changed in place"],
)
def test_a_module_gets_a_batch_that_it_can_do_anything_with(images, parts):
    module, before = nn.Sequential(*parts()), images.copy()
    own = module(channels_first(images)).detach().numpy()
    assert Classifier(module).trace(images).logits == pytest.approx(own, abs=1e-5)
    assert np.array_equal(images, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_comes_out_as_float32(residual, images, expected, dtype):
    trace = Classifier(residual(lambda logits, _: logits.softmax(1)).to(dtype), layers="auto").trace(images)
    assert trace.logits == pytest.approx(expected[1], abs=0.03)
    assert trace.activations.dtype == trace.layers["one"].dtype == np.float32


def test_random_and_side_layers_and_one_image_are_refused(residual, images):
    forced = Calling(lambda x: nn.functional.dropout(x, training=True))
    with pytest.raises(ValueError, match=r"two calls.*in the layer '1'"):
        Classifier(nn.Sequential(nn.Flatten(), forced, nn.Linear(108, 3))).trace(images)
    module = residual(lambda logits, features: (module.side(features), logits)[1])
    module.side = nn.Linear(4, 3)
    with pytest.raises(ValueError, match="'side' does not feed"):
        Classifier(module, layer="side").trace(images)
    with pytest.raises(ValueError, match="batch axis is missing"):
        Classifier(module).trace(images[0])


def test_a_head_that_is_no_layer_is_fed_by_the_last_one_or_refused(images):
    weights, body = torch.ones(5, 3), nn.Sequential(nn.Flatten(), nn.Linear(108, 5))

    class Bare(nn.Sequential):
        def forward(self, x):
            return self.between(super().forward(x)) @ weights

    module = Bare(body)
    module.between = lambda x: x
    hidden = body(channels_first(images)).detach().numpy()
    assert Classifier(module).trace(images).activations == pytest.approx(hidden, abs=1e-5)
    module.between = torch.relu
    with pytest.raises(ValueError, match=r"relu follows the last layer, '0'.*--layer"):
        Classifier(module).trace(images)
    assert Classifier(module, layer="0").trace(images).activations == pytest.approx(hidden, abs=1e-5)


def test_a_batch_that_has_its_channels_first_already_is_not_turned_again(images):
    module, batch = nn.Sequential(nn.Flatten(), nn.Linear(108, 3)), channels_first(images)
    assert Classifier(module).trace(batch).logits == pytest.approx(module(batch).detach().numpy(), abs=1e-5)


def test_the_gradient_passes_through_the_preprocessing(residual, images):
    module, std, labels = residual().eval(), (0.5, 1, 3), np.arange(len(images)) % 3
    net = Classifier(module, preprocess=Preprocess(scale=2, mean=0.1, std=std, bgr=True))
    pixels = torch.tensor(images, requires_grad=True)
    logits = module(((pixels.flip(3) * 2 - 0.1) / torch.tensor(std)).permute(0, 3, 1, 2))
    nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    pair = loss_gradient(net, images.shape[1:])(images, labels), pixels.grad.numpy()
    ours, own = (each.reshape(7, -1) / np.linalg.norm(each.reshape(7, -1), axis=1)[:, None] for each in pair)
    assert ours == pytest.approx(own, abs=1e-4)
    assert loss_gradient(Classifier(residual(lambda logits, _: logits.detach())), images.shape[1:]) is None


def test_a_search_changes_images_after_the_crop(images):
    torch.manual_seed(0)
    net = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), preprocess=Preprocess(crop=4))
    found = find_failures(net, images, net.predict(images), Rotation(limit=90))
    turned = [transform(images[[row.source], 1:5, 1:5], rotate=row.rotate) for row in found.itertuples()]
    assert len(found) > 3 and net.predict(np.concatenate(turned)).tolist() == found.prediction.tolist()


def test_a_module_is_not_saved(residual, tmp_path):
    with pytest.raises(ValueError, match="cannot be saved as a file"):
        Classifier(residual()).backend.save(tmp_path / "m")


def test_a_function_in_a_file_needs_trust_and_runs_beside_its_files(tmp_path, capsys):
    torch.save(nn.Linear(4, 2).state_dict(), tmp_path / "weights.pt")
    (tmp_path / "sizes_of_mine.py").write_text("INPUTS = 4")
    (tmp_path / "m.py").write_text(
        "import torch, sizes_of_mine\nprint('loading')\n"
        "def load():\n    head = torch.nn.Linear(sizes_of_mine.INPUTS, 2)\n"
        "    head.load_state_dict(torch.load('weights.pt'))\n    return torch.nn.Sequential(torch.nn.Flatten(), head)\n"
        "def broken():\n    return 1 / 0\ndef weights():\n    return {}\n"
    )
    with pytest.raises(ValueError, match="--trust-model"):
        Classifier(f"{tmp_path}/m.py:load")
    assert "sizes_of_mine" not in sys.modules
    logits = Classifier(f"{tmp_path}/m.py:load", trust=True).trace(np.zeros((1, 2, 2, 1))).logits[0]
    assert logits == pytest.approx(torch.load(tmp_path / "weights.pt")["bias"].numpy())
    assert capsys.readouterr().out == ""
    for ending, message in [
        (":broken", "line 8: ZeroDivisionError"),
        (":weights", "A dict is not a model"),
        (":other", "no function named 'other'"),
        ("", "Name the function"),
    ]:
        with pytest.raises(ValueError, match=message):
            Classifier(f"{tmp_path}/m.py{ending}", trust=True)


def test_weight_files_are_named_and_never_opened(tmp_path):
    module = nn.Sequential(nn.Linear(2, 2))
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    torch.save(module, tmp_path / "whole.pt")
    torch.save(module, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    torch.jit.trace(module, torch.ones(1, 2)).save(tmp_path / "script.pt")
    (tmp_path / "program.pt2").write_bytes(b"")
    kinds = {"weights.pt": "state_dict", "whole.pt": "pickled module", "old.pth": "pickled module"}
    for name, kind in (kinds | {"script.pt": "TorchScript", "program.pt2": "exported program"}).items():
        with pytest.raises(ValueError, match=rf"(?s)is an? {kind}.*def load\(\)"):
            Classifier(tmp_path / name, trust=True)
