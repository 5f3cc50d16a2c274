"""These tests load frozen backbones and weights. test_preprocessing.py checks their output."""

import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from interruptions import interrupted
from pictures import colour_files, load, on_pictures, write_files
from torch import nn

from p2p_recon import InputError, Scenario, open_run, run, run_sweep

pytestmark = pytest.mark.usefixtures("without_report")

IMAGENET = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("colours"), colour_files(3))


def named(source, name, weights=None, side=32):
    backbone = {"module": None, "name": name, "weights": weights, "preprocessing": "square"}
    # Middle squares, which only a stored run can ask for, need no library to compare with.
    return on_pictures(source, backbone=backbone, data={"image_size": side}, began_with="0.3")


def assert_embeds_as(scenario, embed):
    """Each field class has one training image, which is therefore its prototype."""
    keys, result = scenario.to_dict()["data"], run(scenario)
    dataset = load(keys["source"], base_classes=2, image_size=keys["image_size"])
    with torch.no_grad():
        expected = embed(torch.tensor(dataset.inputs[dataset.training_rows(field=True)]) / 255)
    np.testing.assert_allclose(result.prototypes["means"][0], expected, atol=1e-3)
    return result


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 5, 4), nn.BatchNorm2d(4), nn.Dropout())

    def forward(self, images):
        return self.layers(images).view(len(images), -1)


def test_a_module_is_used_in_eval_mode_and_left_as_it_was(colours, tmp_path):
    scenario = on_pictures(colours, backbone=(module := Mine()))
    run(scenario, out=tmp_path)
    assert module.training
    assert all(each.requires_grad for each in module.parameters())
    assert_embeds_as(scenario, module.eval())
    with pytest.raises(InputError, match="whose code isn't stored; give it again"):
        run(open_run(tmp_path).scenario)


def test_a_sweep_tells_two_modules_of_one_class_apart(colours):
    axes = {"backbone": [Mine(), Mine()]}
    assert len(set(run_sweep(on_pictures(colours), axes).table["cell"])) == 2


def test_torchvision_with_a_weights_file_gives_what_its_classifier_reads(colours, tmp_path):
    network = torchvision.models.shufflenet_v2_x0_5().eval()
    for layer in network.modules():  # The usual statistics give outputs of nearly 0.
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.bias)
    wrapped = {f"module.{name}": tensor for name, tensor in network.state_dict().items()}
    safetensors.torch.save_file(wrapped, path := tmp_path / "net.safetensors")
    network.fc = nn.Identity()
    scenario = named(colours, "torchvision/shufflenet_v2_x0_5", path)
    assert_embeds_as(scenario, lambda images: network(IMAGENET(images)))


def test_a_runs_own_weights_spare_another_the_pretraining(colours, tmp_path, monkeypatch):
    first = run(named(colours, "conv4").replace({"backbone.pretraining.episodes": 1}), out=tmp_path)
    monkeypatch.setattr("p2p_recon.data.backbones.pretraining.pretrain", None)
    second = run(named(colours, "conv4", tmp_path / "backbone.safetensors"))
    np.testing.assert_array_equal(second.prototypes["means"], first.prototypes["means"])
    shutil.copy(tmp_path / "backbone.safetensors", mine := tmp_path / "mine.safetensors")
    with interrupted(20):
        run(named(colours, "conv4", mine), out=tmp_path / "out")
    safetensors.torch.save_file(
        {k: v + 1 for k, v in safetensors.torch.load(mine.read_bytes()).items()}, mine
    )
    with pytest.raises(InputError, match=r"backbone\.weights: is not what the run in"):
        run(named(colours, "conv4", mine), out=tmp_path / "out", resume=True)
    with pytest.raises(InputError, match=r"conv3 needs 0\.weight of shape \[16, 3, 4, 4\]"):
        run(named(colours, "conv3", tmp_path / "backbone.safetensors"))


def test_a_pickle_is_never_opened_and_a_wrong_name_gets_a_hint(colours, tmp_path):
    torch.save({}, tmp_path / "net.pt")
    with pytest.raises(InputError, match=r"backbone\.weights: .*net\.pt: not a \.safetensors file"):
        run(named(colours, "conv4", tmp_path / "net.pt"))
    with pytest.raises(InputError, match="did you mean 'resnet50'"):
        run(named(colours, "torchvision/resnet_50"))


def test_middle_squares_are_larger_for_a_pretrained_backbone():
    for name, side in (("conv4", None), ("timm/resnet18", 224), ("facebook/dinov2-small", 224)):
        backbone = {"name": name, "preprocessing": "square"}
        keys = Scenario(data={"source": "photos"}, backbone=backbone, began_with="0.2").to_dict()
        assert keys["data"]["image_size"] == side


def test_a_gradient_learner_says_that_a_module_stays_frozen(tmp_path):
    files = {f"{at}/{name}": each for at in "ab" for name, each in colour_files(3).items()}
    changes = {"data.base_classes": 0, "missions": None, "missions.rounds": 1}
    scenario = on_pictures(
        write_files(tmp_path, files), backbone=Mine(), learner={"name": "fedavg"}
    )
    assert re.search(r"Note +python:Mine-\w+ stays frozen", str(run(scenario.replace(changes))))
