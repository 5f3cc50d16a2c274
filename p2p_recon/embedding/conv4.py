"""The four-block convolutional network of prototypical networks."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from p2p_recon.arrays import Floats, Images
from p2p_recon.cache import Arrays

WIDTH = 64

_CPU_BATCH_PIXELS = 1 << 16
"""The first block makes 256 bytes of each pixel, and those should stay in the cache."""
_CUDA_BATCH_PIXELS = 1 << 20
"""Few launches, yet small enough for an actor that has a fraction of a GPU."""


def build_conv4(channels: int) -> nn.Module:
    """A 28 × 28 image gives 64 numbers, and an 84 × 84 one gives 1,600."""
    layers: list[nn.Module] = []
    for inputs in (channels, WIDTH, WIDTH, WIDTH):
        # Pooling before the ReLU gives the same numbers for less work.
        layers += [nn.Conv2d(inputs, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH)]
        layers += [nn.MaxPool2d(2), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Flatten())
    return network.to(memory_format=torch.channels_last)


def as_input(images: Images, device: str) -> torch.Tensor:
    return torch.tensor(images, device=device).to(memory_format=torch.channels_last) / 255


def weights_of(network: nn.Module) -> Arrays:
    return {
        name: tensor.cpu().contiguous().numpy() for name, tensor in network.state_dict().items()
    }


class Backbone:
    """A frozen conv4 on one device: what `build_conv4` gives in eval mode, for less work."""

    def __init__(self, weights: Arrays, device: str) -> None:
        self._device = device
        self._batch_pixels = _CPU_BATCH_PIXELS if device == "cpu" else _CUDA_BATCH_PIXELS
        with torch.random.fork_rng(devices=[]):  # The calling program's draws stay its own.
            network = build_conv4(channels=weights["0.weight"].shape[1])
        network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        layers = list(network.double().eval().requires_grad_(False).children())
        convolutions = [
            fuse_conv_bn_eval(convolution, norm)
            for convolution, norm in itertools.pairwise(layers)
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
        ]
        convolutions[0].weight.div_(255)
        self._convolutions = nn.ModuleList(convolutions).float().to(device)

    def __call__(self, images: Images) -> Floats:
        size = max(1, self._batch_pixels // (images.shape[2] * images.shape[3]))
        batches = np.array_split(images, range(size, len(images), size))
        # With TF32, two clients' embeddings of one image could differ by far more than 1e-5.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return torch.cat([self._embed(batch) for batch in batches]).cpu().numpy()

    def _embed(self, images: Images) -> torch.Tensor:
        pixels = torch.tensor(images, device=self._device)
        features = pixels.to(torch.float32, memory_format=torch.channels_last)
        for convolution in self._convolutions:
            features = _pooled(convolution(features)).relu_()
        return features.flatten(1)


def _pooled(features: torch.Tensor) -> torch.Tensor:
    """2 × 2 max pooling. `max_pool2d` also finds where each maximum was, which takes longer."""
    height, width = (side - side % 2 for side in features.shape[2:])
    rows = torch.maximum(features[:, :, 0:height:2, :width], features[:, :, 1:height:2, :width])
    return torch.maximum(rows[..., 0::2], rows[..., 1::2])
