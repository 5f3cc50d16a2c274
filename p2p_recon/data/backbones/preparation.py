"""Making and caching the pretrained weights, and every image's reference embedding.

Only making them imports torch, so a run that finds both in the cache starts seconds sooner.
"""

import time
from collections.abc import Callable

import numpy as np

from p2p_recon.core.arrays import Arrays, Floats, Images
from p2p_recon.core.cache import Entry, cached
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.machine import usable_cores
from p2p_recon.core.progress import Progress
from p2p_recon.core.streams import digest
from p2p_recon.data.backbones.hardware import describe_torch
from p2p_recon.data.backbones.preprocessing import resizing_of
from p2p_recon.data.photos.decoding import as_picture
from p2p_recon.scenario.data import PYTHON, Backbone

RECIPE_VERSION = 2
"""Raise this with any change to a network or its pretraining that alters the weights."""

_MAX_THREADS = 8
_IMAGES_PER_UPDATE, _FROZEN_IMAGES_PER_UPDATE = 1024, 64


def pretrained_weights(
    dataset: Dataset, settings: Backbone, device: str, progress: Progress, *, joint: bool = False
) -> Arrays:
    """Return weights trained on the base classes, or random ones if there are none.

    `joint` trains on all classes, for as many epochs.
    """
    if settings.is_frozen:
        return _frozen_weights(settings, dataset)
    if settings.weights is not None or dataset.domains is not None or not dataset.base_classes:
        return _given_or_random_weights(settings, channels=dataset.inputs.shape[1])
    rows = dataset.training_rows(field=False)
    if joint:
        growth, rows = (~dataset.is_test).sum() / len(rows), np.flatnonzero(~dataset.is_test)
        recipe = settings.pretraining
        steps = {key: round(growth * getattr(recipe, key)) for key in ("episodes", "halve_every")}
        settings = settings.model_copy(update={"pretraining": recipe.model_copy(update=steps)})
    labels = dataset.labels[rows] - (0 if joint else dataset.field_classes)
    if (first := settings.pretraining.first_classes) is not None:
        rows, labels = rows[labels < first], labels[labels < first]
    images, threads = dataset.inputs[rows], min(usable_cores(), _MAX_THREADS)
    key = {
        "backbone": settings.model_dump(exclude_defaults=True),
        "data": digest({"images": images, "labels": labels}),
        "quarter_turns": dataset.quarter_turns,
        "threads": threads,
        **_numeric_environment(device),
    }
    checkpoint = Entry("unfinished", key)

    def make() -> Arrays:
        from p2p_recon.data.backbones.device import torch_threads
        from p2p_recon.data.backbones.pretraining import Episodes, pretrain

        name, turns = settings.name, dataset.quarter_turns
        episodes = Episodes(images, labels, settings.pretraining, quarter_turns=turns)
        title = f"Training {name} on all classes" if joint else f"Pretraining {name}"
        with progress.bar(title) as update, torch_threads(threads):
            return pretrain(episodes, settings, device, update, checkpoint)

    weights = cached("backbones", key, make)
    checkpoint.delete()
    return weights


def _given_or_random_weights(settings: Backbone, channels: int) -> Arrays:
    from p2p_recon.data.backbones.device import seeded_torch
    from p2p_recon.data.backbones.networks import build_network, load_weights_file, weights_of

    is_given = settings.weights is not None
    with seeded_torch(0 if is_given else settings.pretraining.seed, "cpu"):
        network = build_network(settings, channels)
    return weights_of(load_weights_file(network, settings) if is_given else network)


def _frozen_weights(settings: Backbone, dataset: Dataset) -> Arrays:
    shape = _as_model_takes(dataset)(dataset.inputs[:1]).shape[1:]

    def make() -> Arrays:
        from p2p_recon.data.backbones.device import seeded_torch
        from p2p_recon.data.backbones.pretrained import fetched

        with seeded_torch(0, "cpu"):
            return fetched(settings, shape, dataset.preprocessing)

    if settings.weights is not None or settings.name.startswith(PYTHON):
        return make()
    key = {"name": settings.name, "shape": shape, "preprocessing": dataset.preprocessing}
    return cached("backbones", key, make)


def _as_model_takes(dataset: Dataset) -> Callable[[Images], Images]:
    if not (dataset.preprocessing and dataset.awaits_resizing):
        return lambda images: images
    resize = resizing_of(dataset.preprocessing).apply
    return lambda images: np.stack([resize(as_picture(pixels)) for pixels in images])


def embed_all(
    dataset: Dataset, settings: Backbone, weights: Arrays, device: str, progress: Progress
) -> Floats:
    """Embed every image. An interrupted run goes on from what it had embedded."""
    images = dataset.inputs
    key: dict[str, object] = {"weights": digest(weights), "images": digest({"images": images})}
    key |= _numeric_environment(device) | {"pooled": settings.pooled}
    key |= {"name": settings.name} if settings.is_frozen else {}
    unfinished = Entry("unfinished", key)

    def make() -> Arrays:
        from p2p_recon.data.backbones.backbone import FrozenBackbone
        from p2p_recon.data.backbones.device import torch_threads
        from p2p_recon.data.backbones.pretraining import SAVE_EVERY_S

        backbone, resized = FrozenBackbone(settings, weights, device), _as_model_takes(dataset)
        parts = list((unfinished.load() or {}).values())
        size = _FROZEN_IMAGES_PER_UPDATE if settings.is_frozen else _IMAGES_PER_UPDATE
        with progress.bar("Embedding references") as update, torch_threads(usable_cores()):
            saved_at = time.monotonic()
            for start in range(sum(map(len, parts)), len(images), size):
                parts.append(backbone(resized(images[start : start + size])))
                if not np.isfinite(parts[-1]).all():
                    raise InputError(f"{settings.name} gives NaN or infinity", key="backbone")
                if time.monotonic() - saved_at >= SAVE_EVERY_S and settings.module is None:
                    unfinished.store({"embeddings": np.concatenate(parts)})
                    saved_at = time.monotonic()
                done = start + len(parts[-1])
                update(done / len(images), f"{done:,}/{len(images):,} images")
        return {"embeddings": np.concatenate(parts)}

    # Nothing tells whether a module's `forward` has been edited, so its embeddings aren't kept.
    found = cached("embeddings", key, make) if settings.module is None else make()
    unfinished.delete()
    return found["embeddings"]


def _numeric_environment(device: str) -> dict[str, object]:
    """Describe what decides the last bits of a result, which training magnifies."""
    return {"recipe": RECIPE_VERSION, **describe_torch(device)}
