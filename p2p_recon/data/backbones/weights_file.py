"""A user's file of weights. It is never unpickled."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from p2p_recon.core.errors import InputError
from p2p_recon.scenario.data import Backbone

_WRAPPERS = ("", "module.", "model.", "backbone.", "1.")
"""What may come before each name: from `DataParallel`, a training script, or a run folder."""


def load_weights_file(network: nn.Module, settings: Backbone) -> nn.Module:
    """Tensors that the network has no place for, such as a classifier's, are left out."""
    path, wanted = settings.weights, network.state_dict()
    given = _read(str(path))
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


def _read(path: str) -> Mapping[str, torch.Tensor]:
    if Path(path).is_dir():
        cause = f"{path} is a folder, which suits only a Hugging Face backbone.name, OWNER/NAME"
        raise InputError(cause, key="backbone.weights")
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path}: not a .safetensors file ({error}). A .pt or .pth is a pickle, which is never "
            "opened; save the model with safetensors.torch.save_model(model, path)",
            key="backbone.weights",
        ) from None
