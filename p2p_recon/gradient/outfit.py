"""What a gradient method's peers are given before deployment, at no cost in bytes."""

import math
from dataclasses import dataclass

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.basics.cache import Arrays
from p2p_recon.data.dataset import Dataset
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.exemplars import Memory, exemplars_of
from p2p_recon.scenario.backbone import HEAD, Backbone
from p2p_recon.scenario.schema import Scenario


@dataclass(frozen=True, eq=False)
class Outfit:
    backbone: Backbone
    model: Classifier
    memory: Memory
    """Of base images. It is empty, and stays so, for a method that keeps none."""
    image_shape: tuple[int, ...]
    device: str = "cpu"

    @property
    def has_images(self) -> bool:
        """If not, it trains on embeddings, and `image_shape` is their length."""
        return len(self.image_shape) > 1


def make_outfit(scenario: Scenario, dataset: Dataset, trained: Arrays | None) -> Outfit:
    """Without domains, `trained` has a head over the base classes, or over all."""
    if dataset.domains is not None:
        model = _untrained(scenario, dataset, trained)
        return Outfit(scenario.backbone, model, Memory(0, 0), dataset.inputs.shape[1:])
    assert trained is not None
    head = np.column_stack([trained[f"{HEAD}weight"], trained[f"{HEAD}bias"]])
    head = head[:: 4 if dataset.quarter_turns else 1]
    classes = np.arange(len(dataset.class_names))[-len(head) :]
    weights = {name: array for name, array in trained.items() if not name.startswith(HEAD)}
    model = Classifier(weights, classes, head, np.zeros_like(classes))
    size = scenario.learner.exemplars if scenario.learner.name == "icarl" else 0
    rows = dataset.training_rows(field=False)[: None if size else 0]
    offered = exemplars_of(dataset.labels[rows], dataset.ids[rows], dataset.inputs[rows])
    memory = Memory(size, scenario.seed, offered)
    return Outfit(scenario.backbone, model, memory, dataset.inputs.shape[1:])


def _untrained(scenario: Scenario, dataset: Dataset, weights: Arrays | None) -> Classifier:
    """Drawn as torch draws a linear layer's: evenly within ±1/√inputs."""
    luck = np.random.default_rng(scenario.backbone.pretraining.seed)

    def layer(outputs: int, inputs: int) -> Floats:
        bound = 1 / math.sqrt(inputs)
        return luck.uniform(-bound, bound, (outputs, inputs + 1)).astype(np.float32)

    width = dataset.dimension(scenario.backbone)
    if weights is None or not dataset.has_images:
        hidden = layer(scenario.learner.hidden, width)
        weights, width = (
            {"1.weight": hidden[:, :-1].copy(), "1.bias": hidden[:, -1].copy()},
            len(hidden),
        )
    classes = np.arange(dataset.field_classes)
    return Classifier(weights, classes, layer(len(classes), width), np.zeros_like(classes))
