"""What a gradient method's peers are given before deployment, at no cost in bytes."""

from dataclasses import dataclass

import numpy as np

from p2p_recon.cache import Arrays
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


def make_outfit(scenario: Scenario, dataset: Dataset, trained: Arrays) -> Outfit:
    """`trained` has a head over the base classes, or over all."""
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
