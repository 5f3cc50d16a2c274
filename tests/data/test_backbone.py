"""These tests compare the tuned backbone with the plain network."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from p2p_recon.data.backbones.backbone import FrozenBackbone
from p2p_recon.data.backbones.networks import build_network, pooled_by_products, weights_of
from p2p_recon.scenario.data import Backbone

CONV4 = Backbone()
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def random_images(count, shape):
    return np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)


def network_with_statistics(shape, settings=CONV4):
    """Batch norm has seen images, and has scales of both signs, which don't commute with max."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        network = build_network(settings, shape[0])
        for layer in network.children():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.normal_()
                layer.bias.normal_()
        network(torch.tensor(random_images(4, shape)) / 255)
    return network.eval()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
@pytest.mark.parametrize(
    ("count", "shape"),
    [(1, (1, 28, 28)), (90, (1, 28, 28)), (11, (3, 84, 84)), (3, (3, 17, 35)), (2, (1, 260, 260))],
)
def test_embeddings_are_those_of_the_plain_network(count, shape, device):
    network, images = network_with_statistics(shape), random_images(count, shape)
    embeddings = FrozenBackbone(CONV4, weights_of(network), device)(images)
    with torch.no_grad():
        plain = network.double()(torch.tensor(images).double() / 255).numpy()
    assert embeddings.dtype == np.float32
    assert embeddings.shape == plain.shape
    errors = np.linalg.norm(embeddings - plain, axis=1) / np.linalg.norm(plain, axis=1)
    assert errors.max() <= 1e-5


def test_embedding_keeps_off_tf32_and_leaves_the_users_precision(request):
    cudnn, seen = torch.backends.cudnn, []
    for kind, precision in ((cudnn.rnn, "ieee"), (cudnn.conv, "tf32")):
        request.addfinalizer(partial(setattr, kind, "fp32_precision", kind.fp32_precision))
        kind.fp32_precision = precision
    backbone = FrozenBackbone(CONV4, weights_of(network_with_statistics((1, 28, 28))), "cpu")
    with nn.modules.module.register_module_forward_pre_hook(
        lambda *_: seen.append(cudnn.conv.fp32_precision)
    ):
        backbone(random_images(2, (1, 28, 28)))
    assert (set(seen), cudnn.conv.fp32_precision) == ({"ieee"}, "tf32")


@pytest.mark.parametrize(
    ("keys", "numbers"),
    [
        ({}, 1600),
        ({"pooled": True}, 64),
        ({"last_channels": 32}, 800),
        ({"name": "resnet18"}, 512),
    ],
)
def test_the_papers_four_backbones_have_its_sizes_frozen_or_not(keys, numbers):
    settings, images = Backbone(**keys), random_images(2, (3, 84, 84))
    network = network_with_statistics((3, 84, 84), settings)
    embeddings = FrozenBackbone(settings, weights_of(network), "cpu")(images)
    assert embeddings.shape == (2, settings.dimension(84)) == (2, numbers)
    plain = network(torch.tensor(images) / 255).detach().numpy()
    assert np.abs(embeddings - plain).max() <= 1e-4 * np.abs(plain).max()


def test_no_images_give_no_rows():
    backbone = FrozenBackbone(CONV4, weights_of(network_with_statistics((1, 28, 28))), "cpu")
    assert backbone(random_images(0, (1, 28, 28))).shape == (0, 64)


def test_the_weights_are_left_as_they_were():
    weights = weights_of(network_with_statistics((1, 28, 28)))
    before = {name: array.copy() for name, array in weights.items()}
    FrozenBackbone(CONV4, weights, "cpu")(random_images(2, (1, 28, 28)))
    np.testing.assert_equal(weights, before)


@pytest.mark.parametrize("shape", [(4, 4), (3, 3), (2, 7), (16, 11)])
def test_pooling_by_products_is_torchs_own_forwards_and_backwards(shape):
    maps, weights = torch.randn(2, 5, *shape, requires_grad=True), torch.randn(2, 5, 3, 3)
    ours, theirs = pooled_by_products(maps, 3), torch.nn.functional.adaptive_avg_pool2d(maps, 3)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(at, maps, weights) for at in (ours, theirs)))


@pytest.mark.parametrize("keys", [{"name": "conv3"}, {"pooled": True}, {"name": "resnet18"}])
def test_off_the_cpu_no_network_needs_the_pooling_gradient_that_cuda_cant_repeat(keys):
    network = build_network(Backbone(**keys), 3).to("meta")
    steps, seen = [network(torch.zeros(2, 3, 64, 64, device="meta")).grad_fn], set()
    while steps:
        seen.add(step := steps.pop())
        steps += (each for each, _ in step.next_functions if each and each not in seen)
    names = {step.name() for step in seen}
    assert "ConvolutionBackward0" in names
    assert not [name for name in names if "AdaptiveAvgPool" in name]
