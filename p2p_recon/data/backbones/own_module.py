"""A user's backbone, applied to the user's tensors as they are."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from p2p_recon.core.dataset import Dataset, TensorType
from p2p_recon.core.errors import InputError
from p2p_recon.data.backbones.networks import given_module, load_weights_file
from p2p_recon.data.backbones.preprocessing import first_line
from p2p_recon.scenario.data import Backbone

_NUMBERS_AT_ONCE = 1 << 20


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
