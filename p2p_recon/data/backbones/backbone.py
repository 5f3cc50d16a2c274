"""Embedding images with a frozen network, and a user's tensors with their own module."""

import itertools
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from p2p_recon.core.arrays import Arrays, Floats, Images
from p2p_recon.core.dataset import Dataset, TensorType
from p2p_recon.core.errors import InputError
from p2p_recon.data.backbones.device import full_precision_cudnn
from p2p_recon.data.backbones.networks import given_module, load_weights_file, loaded_network
from p2p_recon.data.backbones.preprocessing import first_line
from p2p_recon.data.backbones.pretrained import restored
from p2p_recon.scenario.data import Backbone

_CPU_BATCH_PIXELS = {"conv4": 1 << 16, "conv3": 1 << 17}
"""conv4's first block makes 256 bytes of each pixel, and those should stay in the cache."""
_CUDA_BATCH_PIXELS = 1 << 20
"""This size needs few launches, yet fits an actor that has a fraction of a GPU."""

_NUMBERS_AT_ONCE = 1 << 20


class FrozenBackbone:
    """A frozen backbone gives what its network gives in eval mode, for less work."""

    def __init__(self, settings: Backbone, weights: Arrays, device: str) -> None:
        self._device, self._is_frozen = device, settings.is_frozen
        self._batch_pixels = (
            _CPU_BATCH_PIXELS.get(settings.name, 1 << 19) if device == "cpu" else _CUDA_BATCH_PIXELS
        )
        if settings.is_frozen:
            with torch.random.fork_rng(devices=[]):
                self._network = restored(settings, weights).to(device)
            return
        network = loaded_network(settings, weights).double().eval().requires_grad_(False)
        layers = _fused_conv4(network) if settings.name == "conv4" else list(network)
        layers[0].get_parameter("weight").div_(255)
        self._network = nn.Sequential(*layers).float().to(device)

    def __call__(self, images: Images) -> Floats:
        size = max(1, self._batch_pixels // (images.shape[2] * images.shape[3]))
        batches = np.array_split(images, range(size, len(images), size))
        # TF32 could make two clients' embeddings of one image differ by far more than 1e-5.
        with torch.inference_mode(), full_precision_cudnn():
            return torch.cat([self._embed(batch) for batch in batches]).cpu().numpy()

    def _embed(self, images: Images) -> torch.Tensor:
        pixels = torch.tensor(images, device=self._device)
        if self._is_frozen:  # A library's network may rely on the usual order in memory.
            features = (pixels / 255).contiguous()
        else:
            features = pixels.to(torch.float32, memory_format=torch.channels_last)
        return self._network(features)  # type: ignore[no-any-return]


def _fused_conv4(network: nn.Sequential) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for convolution, norm in itertools.pairwise(network):
        if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            layers += [fuse_conv_bn_eval(convolution, norm), _PoolAndRectify()]
    return [*layers, *list(network)[2 * len(layers) :]]


class _PoolAndRectify(nn.Module):
    """This layer pools and rectifies faster than `max_pool2d`, which also locates each maximum."""

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        height, width = (side - side % 2 for side in maps.shape[2:])
        rows = torch.maximum(maps[:, :, 0:height:2, :width], maps[:, :, 1:height:2, :width])
        return torch.maximum(rows[..., 0::2], rows[..., 1::2]).relu_()


class _Rows(nn.Module):
    """This layer makes a vector of float32 of whatever a module gives for each input."""

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.flatten(1).float()


def embedder(settings: Backbone) -> nn.Sequential:
    module = given_module(settings)
    if settings.weights is not None:
        load_weights_file(module, settings)
    return nn.Sequential(module, _Rows()).cpu().float().eval().requires_grad_(False)


def embedded(dataset: Dataset, settings: Backbone, device: str) -> Dataset:
    """Replace the tensors with their embeddings. No batch has one row, which may be squeezed."""
    network, inputs = embedder(settings).to(device), dataset.inputs
    inputs = inputs.astype(np.float32, copy=False) if inputs.dtype.kind == "f" else inputs
    batches = np.array_split(inputs, max(1, min(len(inputs) // 2, inputs.size // _NUMBERS_AT_ONCE)))
    try:
        with torch.no_grad():
            parts = [network(torch.tensor(each, device=device)).cpu().numpy() for each in batches]
    except Exception as error:  # A user's module may raise anything.
        given = f"{inputs.dtype} {['n', *inputs.shape[1:]]}".replace("'", "")
        raise InputError(f"can't embed {given}: {first_line(error)}", key="backbone") from error
    if len(embeddings := np.concatenate(parts)) != len(inputs):
        raise InputError(f"{settings.name} must give a row for each input", key="backbone")
    if not np.isfinite(embeddings).all():
        raise InputError(f"{settings.name} gives NaN or infinity", key="backbone")
    tensors = TensorType(inputs.shape[1:], inputs.dtype.name)
    return replace(dataset, inputs=embeddings, tensors=tensors, units="same", redraw=None)
