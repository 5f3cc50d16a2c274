"""Pretrained networks from timm, which is an optional extra."""

import torch
from torch import nn

from p2p_recon.basics.errors import InputError
from p2p_recon.scenario.backbone import TIMM

_KEY = "backbone.name"


def timm_layers(name: str, channels: int, *, pretrained: bool = False) -> list[nn.Module]:
    """The first scales pixels as the network's own training did, and turns grey into colour."""
    try:
        import timm
    except ImportError:
        raise InputError(f"{name} needs timm: pip install 'p2p-recon[models]'", key=_KEY) from None
    try:
        network = timm.create_model(name.removeprefix(TIMM), pretrained=pretrained, num_classes=0)
    except Exception as error:  # timm, the hub's client and the network each have their own kinds.
        cause = f"{name} can't be loaded: {str(error).strip().partition(chr(10))[0]}"
        raise InputError(cause, key=_KEY) from None
    config = timm.data.resolve_model_data_config(network)  # type: ignore[attr-defined,no-untyped-call]
    mean, deviation = torch.tensor(config["mean"]), torch.tensor(config["std"])
    colours = torch.eye(3) if channels == 3 else torch.ones(3, channels)
    weights = {"weight": (colours / deviation[:, None])[..., None, None], "bias": -mean / deviation}
    scaling = nn.Conv2d(channels, 3, 1)
    scaling.load_state_dict(weights)
    return [scaling, network]


def downloaded(name: str, channels: int, side: int) -> nn.Sequential:
    network = nn.Sequential(*timm_layers(name, channels, pretrained=True)).eval()
    try:
        network(torch.zeros(1, channels, side, side))
    except (AssertionError, RuntimeError) as error:
        cause = f"{name} can't take images of {side} pixels: {error}"
        raise InputError(cause, key="data.image_size") from None
    return network
