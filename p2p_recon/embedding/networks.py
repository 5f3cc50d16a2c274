"""The networks, untrained: conv4 of prototypical networks, and ResNet-18."""

from collections.abc import Mapping

import torch
from torch import nn

from p2p_recon.arrays import Images
from p2p_recon.cache import Arrays
from p2p_recon.scenario.backbone import CONV4_WIDTH, Backbone


def build_network(settings: Backbone, channels: int) -> nn.Sequential:
    """From images to embeddings. Its last layer flattens a map."""
    if settings.name == "resnet18":
        layers = _resnet18(channels)
    else:
        layers = _conv4(channels, settings.last_channels)
        layers += [nn.AdaptiveAvgPool2d(1)] if settings.pooled else []
    return nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)


def _conv4(channels: int, last_channels: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width in (CONV4_WIDTH, CONV4_WIDTH, CONV4_WIDTH, last_channels):
        # Pooling before the ReLU gives the same numbers for less work.
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width)]
        layers += [nn.MaxPool2d(2), nn.ReLU()]
        channels = width
    return layers


def _resnet18(channels: int) -> list[nn.Module]:
    from torchvision.models import resnet18

    _, *layers, _ = resnet18().children()
    return [nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False), *layers]


def loaded_network(settings: Backbone, weights: Arrays) -> nn.Sequential:
    """`weights` may have a linear head too, which is left out."""
    with torch.random.fork_rng(devices=[]):  # The calling program's draws stay its own.
        network = build_network(settings, channels=weights["0.weight"].shape[1])
    load_weights(network, weights)
    return network


def as_input(images: Images, device: str) -> torch.Tensor:
    return torch.tensor(images, device=device).to(memory_format=torch.channels_last) / 255


def weights_of(module: nn.Module, prefix: str = "") -> Arrays:
    return as_arrays(module.state_dict(prefix=prefix))


def as_arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    """Copies, which later training leaves alone."""
    return {name: each.cpu().numpy().copy(order="C") for name, each in tensors.items()}


def load_weights(module: nn.Module, weights: Arrays, prefix: str = "") -> None:
    names = module.state_dict()
    module.load_state_dict({name: torch.tensor(weights[prefix + name]) for name in names})
