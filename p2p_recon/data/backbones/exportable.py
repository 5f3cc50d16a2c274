"""One client's whole classifier as a torch module, which can be exported."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from p2p_recon.core.arrays import Arrays, Floats, Integers
from p2p_recon.core.classifier import Classifier, Rule
from p2p_recon.core.parts import map_parts
from p2p_recon.data.backbones.networks import dense_network, load_weights, loaded_network
from p2p_recon.data.backbones.pretrained import restored
from p2p_recon.data.space import Projection, Scaling
from p2p_recon.scenario.data import Backbone

LOWEST = float(np.finfo(np.float32).min)
"""A class that the client doesn't know gets this score."""


class _Pixels(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.float() / 255


class _Scaled(nn.Module):
    centre: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        for name, values in scaling._asdict().items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return (vectors - self.centre) / self.deviation


class _Affine(nn.Module):
    """This layer is `Rule.scores`. Centring first keeps float32 accurate far from the origin."""

    def __init__(self, weights: Floats, biases: Floats, centre: Floats) -> None:
        super().__init__()
        self.weight, self.bias, self.centre = (
            nn.Parameter(torch.tensor(np.ascontiguousarray(each, np.float32)))
            for each in (weights, biases, centre)
        )

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        centred = vectors - self.centre
        if self.weight.shape[1] > len(self.centre):
            centred = torch.cat([centred, centred * centred], dim=1)
        return functional.linear(centred, self.weight, self.bias)


class _Mixture(nn.Module):
    """This layer mixes several models' probabilities by their gates, and gives the logarithm."""

    def __init__(self, classifier: Classifier, layers_of: Callable[[Arrays], nn.Module]) -> None:
        super().__init__()
        models = [*classifier.models, *classifier.gates]
        distinct = {id(model.weights): model.weights for model in models}
        self.layers = nn.ModuleList(map(layers_of, distinct.values()))
        self.heads = nn.ModuleList(_Affine(*Rule.of_model(model)[1:]) for model in models)
        self._reads = [list(distinct).index(id(model.weights)) for model in models]
        self._count = len(classifier.models)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        features = [layers(inputs).flatten(1) for layers in self.layers]
        logits = [head(features[n]) for head, n in zip(self.heads, self._reads, strict=True)]
        terms = torch.stack(logits[: self._count]).log_softmax(dim=2)
        if gates := logits[self._count :]:
            terms = terms - functional.softplus(-torch.stack(gates))
        top = terms.amax(dim=0)  # Not every runtime's own logsumexp guards against underflow.
        return top + (terms - top).exp().sum(dim=0).log()


class _ByClass(nn.Module):
    """This layer gives each class the best score of its rows, or the lowest if it has none."""

    rows: torch.Tensor

    def __init__(self, columns: Integers, count: int) -> None:
        super().__init__()
        rows = [np.flatnonzero(columns == column) for column in range(count)]
        table = np.full((count, max(map(len, rows))), len(columns))
        for padded, own in zip(table, rows, strict=True):
            padded[: len(own)] = own
        self.register_buffer("rows", torch.tensor(table))

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return functional.pad(scores, (0, 1), value=LOWEST)[:, self.rows].amax(dim=2)


def classifier_module(
    settings: Backbone | None,
    weights: Arrays,
    projection: Projection | None,
    head: Rule | Classifier | nn.Sequential,
    columns: Integers,
    classes: Sequence[object],
    *,
    has_images: bool,
    embedder: nn.Sequential | None,
    scaling: Scaling | None,
) -> nn.Sequential:
    """Build the layers from an input to a score for each of `classes`.

    `settings` is None if no backbone is used. A `head` that is a module is a model of gossip SGD.
    `columns` gives the class of each of the head's rows, as its place in `classes`, or −1 to leave
    the row out. An `embedder` is the user's own backbone, for tensors that aren't images.
    """

    def layers_of(own: Arrays) -> nn.Module:
        if not own:
            return nn.Identity()
        if settings and not settings.is_frozen:
            return loaded_network(settings, own)
        load_weights(network := dense_network(*own["1.weight"].shape[::-1]), own)
        return network

    own = head.models[0].weights if isinstance(head, Classifier) else {}
    layers: dict[str, nn.Module] = {"pixels": _Pixels()} if has_images else {}
    with torch.random.fork_rng(devices=[]):  # The calling program's draws stay its own.
        if settings and settings.is_frozen:
            names = "scaling", "backbone", "flatten"
            layers |= zip(names, restored(settings, weights), strict=True)
        elif settings and not own:
            layers["backbone"] = loaded_network(settings, weights)
        elif embedder is not None:
            layers |= zip(("backbone", "flatten"), embedder, strict=True)
        if scaling:
            layers["units"] = _Scaled(scaling)
        if projection and not own:
            centre, axes = projection
            layers["projection"] = _Affine(axes, np.zeros(len(axes)), centre)
        if isinstance(head, Classifier) and len(head.models) == 1:
            name = "hidden" if "backbone" in layers or not settings else "backbone"
            layers[name] = layers_of(own)
            head = Rule.of_model(head.models[0])
        if isinstance(head, nn.Sequential):
            layers |= head.named_children()
        elif isinstance(head, Rule):
            layers["head"] = _Affine(*head[1:])
        else:
            layers["head"] = _Mixture(head, layers_of)
    layers["by_class"] = _ByClass(columns, len(classes))
    module = nn.Sequential(OrderedDict(layers))
    module.classes = list(classes)  # type: ignore[assignment]
    module.to(memory_format=torch.contiguous_format)
    return module.eval().requires_grad_(False)


def scores_of(module: nn.Module, inputs: Floats) -> Floats:
    """Apply a module. A lone input is doubled, since a user's model may squeeze its output."""
    batch = np.concatenate([inputs, inputs]) if len(inputs) == 1 else inputs
    with torch.inference_mode():
        scores: Floats = module(map_parts(lambda part: torch.tensor(part.copy()), batch)).numpy()
    return scores[: len(inputs)]
