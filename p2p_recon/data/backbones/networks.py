"""Building conv4, a quicker conv3 and ResNet-18, and moving weights in and out of any network."""

import copy
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from p2p_recon.core.arrays import Arrays, Images
from p2p_recon.core.errors import InputError
from p2p_recon.scenario.data import CONV3_WIDTH, CONV4_WIDTH, Backbone

_CONV3_CELLS = 3

_WRAPPERS = ("", "module.", "model.", "backbone.", "1.")
"""`DataParallel`, a training script or a run folder may put one of these before each name."""


def build_network(settings: Backbone, channels: int) -> nn.Sequential:
    """Build a network whose first layer is a convolution, and whose last flattens."""
    if settings.name == "conv3":
        layers = _conv3(channels)
    elif settings.name == "resnet18":
        from torchvision.models import resnet18

        _, *inner, _ = resnet18().children()
        layers = [nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False), *inner]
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


def _conv3(channels: int) -> list[nn.Module]:
    """Build conv3 with no batch norm, whose statistics would differ from client to client."""
    layers: list[nn.Module] = []
    for width, kernel in ((16, 4), (32, 3), (64, 3)):
        layers += [nn.Conv2d(channels, width, kernel, stride=2, padding=1), nn.GroupNorm(1, width)]
        layers += [nn.ReLU(inplace=True)]
        channels = width
    dense = nn.Linear(_CONV3_CELLS**2 * channels, CONV3_WIDTH)
    layers += [_AveragePool(), nn.Flatten()]
    return [*layers, dense, nn.LayerNorm(CONV3_WIDTH), nn.ReLU()]


class _AveragePool(nn.Module):
    """This layer pools by matrix products on a GPU, since CUDA's adds gradients in any order."""

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        pool = functional.adaptive_avg_pool2d if maps.is_cpu else pooled_by_products
        return pool(maps, _CONV3_CELLS)


def pooled_by_products(maps: torch.Tensor, side: int) -> torch.Tensor:
    """Compute `adaptive_avg_pool2d` with a backward pass that is deterministic."""
    rows, columns = (
        functional.adaptive_avg_pool1d(torch.eye(length), side).to(maps)
        for length in maps.shape[2:]
    )
    return rows.T @ maps @ columns


def dense_network(inputs: int, hidden: int) -> nn.Sequential:
    """Build the network that is trained on a frozen backbone. It ignores the embeddings' scale."""
    norm = nn.LayerNorm(inputs, eps=1e-12, elementwise_affine=False)
    return nn.Sequential(norm, nn.Linear(inputs, hidden), nn.ReLU())


def loaded_network(settings: Backbone, weights: Arrays) -> nn.Sequential:
    """Build a network with these weights, and leave out any linear head among them."""
    with torch.random.fork_rng(devices=[]):  # The calling program's draws stay its own.
        network = build_network(settings, channels=weights["0.weight"].shape[1])
    load_weights(network, weights)
    return network


def given_module(settings: Backbone) -> nn.Module:
    if not isinstance(settings.module, nn.Module):
        cause = f"{settings.name} was a module in Python, whose code isn't stored; give it again"
        raise InputError(cause, key="backbone.name")
    return copy.deepcopy(settings.module)


def as_input(images: Images, device: str) -> torch.Tensor:
    """Convert images to a tensor from 0 to 1. Embeddings pass as they are."""
    if images.ndim == 2:
        return torch.tensor(images, device=device)
    return torch.tensor(images, device=device).to(memory_format=torch.channels_last) / 255


def weights_of(module: nn.Module, prefix: str = "") -> Arrays:
    return as_arrays(module.state_dict(prefix=prefix))


def as_arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    """Copy tensors to arrays, which later training leaves alone."""
    return {name: each.cpu().numpy().copy(order="C") for name, each in tensors.items()}


def load_weights(module: nn.Module, weights: Arrays, prefix: str = "") -> None:
    names = module.state_dict()
    module.load_state_dict({name: torch.tensor(weights[prefix + name]) for name in names})


def load_weights_file(network: nn.Module, settings: Backbone) -> nn.Module:
    """Load a user's weights, never from a pickle. Spare tensors, as of a head, are ignored."""
    path, wanted = str(settings.weights), network.state_dict()
    if Path(path).is_dir():
        cause = f"{path} is a folder, which suits only a Hugging Face backbone.name, OWNER/NAME"
        raise InputError(cause, key="backbone.weights")
    try:
        given = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path}: not a .safetensors file ({error}). A .pt or .pth is a pickle, which is never "
            "opened; save the model with safetensors.torch.save_model(model, path)",
            key="backbone.weights",
        ) from None
    prefix = max(_WRAPPERS, key=lambda each: sum(each + name in given for name in wanted))
    for name, tensor in wanted.items():
        found = given.get(prefix + name)
        if found is None and name.endswith("num_batches_tracked"):
            continue
        if found is None or found.shape != tensor.shape:
            has = "none" if found is None else list(found.shape)
            cause = f"{settings.name} needs {name} of shape {list(tensor.shape)}, and it has {has}"
            raise InputError(f"{path}: {cause}", key="backbone.weights")
        wanted[name] = found
    network.load_state_dict(wanted)
    return network
