"""The four-block convolutional network of prototypical networks."""

import numpy as np
import torch
from torch import nn

from p2p_recon.arrays import Floats, Images
from p2p_recon.cache import Arrays

WIDTH = 64
_BATCH = 128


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
    """A frozen conv4 on one device."""

    def __init__(self, weights: Arrays, device: str) -> None:
        self._device = device
        with torch.random.fork_rng(devices=[]):  # The calling program's draws stay its own.
            self._network = build_conv4(channels=weights["0.weight"].shape[1])
        self._network.load_state_dict(
            {name: torch.tensor(array) for name, array in weights.items()}
        )
        self._network.to(device).eval()

    def __call__(self, images: Images) -> Floats:
        batches = np.array_split(images, range(_BATCH, len(images), _BATCH))
        # With TF32, two clients' embeddings of one image could differ by far more than 1e-5.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outputs = [self._network(as_input(batch, self._device)) for batch in batches]
            return torch.cat(outputs).cpu().numpy()
