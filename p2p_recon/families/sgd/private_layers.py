"""Layers that stay with their client, as in FedPer and FedBN.

Invariant: a peer sees only the shared weights, so no protocol can send a private tensor.
"""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import BeforeValidator
from torch import nn

from p2p_recon.core.arrays import Floats
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.families.sgd.training.network import Network
from p2p_recon.scenario.fields import as_list

NORMALISATION = "normalisation"
_KEY = "learner.options.private"
_NORM_CLASS = re.compile(r"Norm(\dd)?$")
_MOST_LISTED = 30


def _names(given: object) -> list[object]:
    """A layer of `nn.Sequential` may be given by its number."""
    return [str(each) if type(each) is int else each for each in as_list(given)]


LayerNames: TypeAlias = Annotated[tuple[str, ...], BeforeValidator(_names)]


class SharedWeights:
    """This picks the weights that travel out of a network's whole weights, and puts them back."""

    def __init__(self, network: Network, private: Sequence[str]) -> None:
        are_shared = [not each for each in _are_private(network, private)]
        trained = zip(network.sizes[: len(network.parameters)], are_shared, strict=False)
        self.sizes = [size for size, is_shared in trained if is_shared]
        """These are the sizes of the shared parameters, which come first. Buffers follow them."""
        if not self.sizes:
            cause = "leaves no parameter to share; to train alone, use gossip.protocol: isolated"
            raise InputError(cause, key=_KEY)
        self.is_whole = all(are_shared)
        self._mask = None if self.is_whole else np.repeat(are_shared, network.sizes)
        self.initial = self.of(network.initial)

    def of(self, whole: Floats) -> Floats:
        shared = whole if self._mask is None else whole[self._mask]
        shared.setflags(write=False)
        return shared

    def put_into(self, whole: Floats, shared: Floats) -> Floats:
        """Return a copy of the whole weights that has these shared ones."""
        joined = whole.copy()
        joined[self._mask] = shared
        return joined


def _are_private(network: Network, patterns: Sequence[str]) -> list[bool]:
    """Say of each tensor of the flat weights whether a pattern names it."""
    places = [id(each) for each in network.tensors(network.module)]
    named = [
        (name, layer, id(tensor))
        for name, layer, tensor in _tensors(network.module.get_submodule("model"))
        if id(tensor) in places
    ]
    private = set[int]()
    for pattern in patterns:
        found = {tensor for name, layer, tensor in named if _matches(pattern, name, layer)}
        if not found:
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name, _, _ in named)
            raise InputError(_why_unmatched(pattern, list(layers)), key=_KEY)
        private |= found
    return [each in private for each in places]


def _tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, object]]:
    """Yield each tensor under every name that it has, with the layer that holds it."""
    for prefix, layer in model.named_modules(remove_duplicate=False):
        for listed in (layer.named_parameters, layer.named_buffers):
            for name, tensor in listed(prefix, recurse=False, remove_duplicate=False):
                yield name, layer, tensor


def _matches(pattern: str, name: str, layer: nn.Module) -> bool:
    if pattern == NORMALISATION:
        # Libraries' own norms and scripted ones are told only by their classes' names.
        kinds = getattr(layer, "original_name", ""), *(k.__name__ for k in type(layer).__mro__)
        return any(map(_NORM_CLASS.search, kinds))
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _why_unmatched(pattern: str, layers: list[str]) -> str:
    if pattern == NORMALISATION:
        return "the model has no normalisation layer that training changes"
    advice = suggest(pattern, [NORMALISATION, *layers])
    if advice.count(",") > _MOST_LISTED:
        advice = f"the layers go from {layers[0]!r} to {layers[-1]!r}"
    return f"{pattern!r} matches no layer or tensor that training changes; {advice}"
