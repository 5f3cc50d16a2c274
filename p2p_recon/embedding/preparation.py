"""The pretrained weights, and every image's embedding for the references. Both are cached."""

import numpy as np
import torch

from p2p_recon.arrays import Floats
from p2p_recon.cache import Arrays, cached, digest
from p2p_recon.data.dataset import Dataset
from p2p_recon.embedding.conv4 import Backbone
from p2p_recon.embedding.device import torch_threads
from p2p_recon.embedding.pretraining import draw_episodes, pretrain
from p2p_recon.machine import usable_cores
from p2p_recon.progress import Progress
from p2p_recon.scenario import schema

RECIPE_VERSION = 1
"""Raise this with any change to conv4 or its pretraining that alters the weights."""

_MAX_THREADS = 8
_IMAGES_AN_UPDATE = 1024


def pretrained_weights(
    dataset: Dataset, settings: schema.Backbone, device: str, progress: Progress
) -> Arrays:
    rows = dataset.training_rows(field=False)
    images, labels = dataset.inputs[rows], dataset.labels[rows] - dataset.field_classes
    threads = min(usable_cores(), _MAX_THREADS)

    def make() -> Arrays:
        recipe = settings.pretraining
        episodes = draw_episodes(images, labels, recipe, quarter_turns=dataset.quarter_turns)
        classes = dataset.base_classes * (4 if dataset.quarter_turns else 1)
        with progress.bar(f"Pretraining {settings.name}") as update, torch_threads(threads):
            return pretrain(episodes, images.shape[1], classes, recipe, device, update)

    key = {
        "backbone": settings.model_dump(),
        "data": digest({"images": images, "labels": labels}),
        "quarter_turns": dataset.quarter_turns,
        "threads": threads,
        **_arithmetic(device),
    }
    return cached("backbones", key, make)


def embed_all(dataset: Dataset, weights: Arrays, device: str, progress: Progress) -> Floats:
    images = dataset.inputs

    def make() -> Arrays:
        backbone, parts = Backbone(weights, device), []
        with progress.bar("Embedding references") as update, torch_threads(usable_cores()):
            for start in range(0, len(images), _IMAGES_AN_UPDATE):
                parts.append(backbone(images[start : start + _IMAGES_AN_UPDATE]))
                done = sum(map(len, parts))
                update(done / len(images), f"{done:,}/{len(images):,} images")
        return {"embeddings": np.concatenate(parts)}

    key = {"weights": digest(weights), "images": digest({"images": images}), **_arithmetic(device)}
    return cached("embeddings", key, make)["embeddings"]


def _arithmetic(device: str) -> dict[str, object]:
    """What decides the last bits of a result. Training magnifies them."""
    is_gpu = device == "cuda"
    processor = torch.cuda.get_device_name() if is_gpu else torch.backends.cpu.get_cpu_capability()
    return {"recipe": RECIPE_VERSION, "torch": torch.__version__, "processor": processor}
