"""The two rules by which models are merged."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.model import Model


def weighted_mean(parts: Sequence[tuple[float, Model]]) -> Model:
    """Average models that have the same classes."""
    total, models = sum(weight for weight, _ in parts), [model for _, model in parts]
    if len(parts) == 1:
        return models[0]
    shares, first = [np.float32(weight / total) for weight, _ in parts], models[0]

    def mean(arrays: list[Floats]) -> Floats:
        return reduce(operator.iadd, map(operator.mul, shares, arrays))

    weights = {name: mean([model.weights[name] for model in models]) for name in first.learnt}
    head = mean([model.head for model in models])
    return replace(first, weights=first.weights | weights, head=head)


def average(updates: Sequence[Model], old: Model) -> Model:
    """Average the updates equally. Each head row averages those that have it, or is kept."""
    classes = np.unique(np.concatenate([model.classes for model in (old, *updates)]))
    old, *whole = (model.with_classes(classes) for model in (old, *updates))
    holders = np.sum([np.isin(classes, model.classes) for model in updates], axis=0)[:, None]
    weights = {
        name: np.asarray(np.mean([model.weights[name] for model in updates], axis=0), array.dtype)
        for name, array in old.weights.items()
    }
    means = np.sum([model.head for model in whole], axis=0) / np.maximum(1, holders)
    head = np.where(holders > 0, means, old.head).astype(np.float32)
    return Model(weights, classes, head, old.counts + sum(model.counts for model in whole))
