"""What is made before deployment, which a sweep's cells share: data, weights and embeddings."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.progress import Progress
from p2p_recon.core.units import counted
from p2p_recon.data.backbones.hardware import has_gpu
from p2p_recon.data.sources import load_dataset
from p2p_recon.engine.plan import ResolvedScenario
from p2p_recon.runner.resolving import family_of
from p2p_recon.scenario.data import PYTHON
from p2p_recon.scenario.schema import Scenario


class PretrainedAssets(NamedTuple):
    embeddings: Floats
    """This is the driver's own embedding of every row."""
    weights: Arrays | None = None
    joint_weights: Arrays | None = None
    """These are the weights from all classes, for a learner that asks for those."""


def load_data(scenario: Scenario) -> Dataset:
    """Load the data set, with its images as the backbone takes them."""
    data, backbone = scenario.data, scenario.backbone
    if data.inputs == "tensors" and backbone.name.startswith(PYTHON):
        from p2p_recon.data.backbones.backbone import embedded

        return embedded(load_dataset(data), backbone, drivers_device(scenario))
    if not scenario.uses_library_preprocessing:
        return load_dataset(data)
    from p2p_recon.data.backbones.preprocessing import find_preprocessing, resizing_of

    preprocessing = find_preprocessing(backbone, data.image_size)
    resizing = resizing_of(preprocessing)
    dataset = load_dataset(data, resizing)
    notes = dataset.notes
    if not data.has_image_files and (side := dataset.inputs.shape[-1]) < resizing.width:
        notes += (
            f"images of {side} pixels are enlarged to the {resizing.width} that {backbone.name} "
            "takes; a smaller data.image_size is quicker",
        )
    return replace(
        dataset, preprocessing=preprocessing, awaits_resizing=not data.has_image_files, notes=notes
    )


def make_assets(
    resolved: ResolvedScenario, dataset: Dataset, progress: Progress, weights: Arrays | None = None
) -> PretrainedAssets:
    """Pretrain or load the backbone, and embed every row. A resumed run gives its `weights`."""
    if not dataset.has_images:
        return PretrainedAssets(dataset.flattened())
    if resolved.takes_pixels:
        # Nothing reads these. Their length keeps the floor what it is for prototypes.
        shape = len(dataset.labels), max(1, dataset.dimension(resolved.scenario.backbone))
        return PretrainedAssets(np.broadcast_to(np.float32(0), shape))
    from p2p_recon.data.backbones.preparation import embed_all, pretrained_weights

    device, backbone, joint = drivers_device(resolved.scenario), resolved.scenario.backbone, None
    if backbone.is_frozen:
        progress.note(f"Loading {backbone.weights or backbone.name}...")
    weights = weights or pretrained_weights(dataset, backbone, device, progress)
    if resolved.learner.pretrains_on_all_classes:
        joint = pretrained_weights(dataset, backbone, device, progress, joint=True)
    embeddings = embed_all(dataset, backbone, weights, device, progress)
    if device == "cuda":
        from p2p_recon.data.backbones.device import release_gpu_memory

        release_gpu_memory()
    return PretrainedAssets(embeddings, weights, joint)


def drivers_device(scenario: Scenario) -> str:
    return "cuda" if scenario.clients.gpu_fraction != 0 and has_gpu() else "cpu"


def check_embeddings(resolved: ResolvedScenario, dataset: Dataset, embeddings: Floats) -> None:
    """Refuse a projection, a head or a codec that doesn't suit the embeddings."""
    scenario = resolved.scenario
    gossip, base = scenario.gossip, dataset.training_rows(field=False)
    most = min(embeddings.shape[1], max(0, len(base) - 1))
    if gossip.projection is not None and gossip.projection > most:
        raise InputError(
            f"is {gossip.projection}, but {counted(len(base), 'base example')} of "
            f"{counted(embeddings.shape[1], 'number')} allow at most {most:,}",
            key="gossip.projection",
        )
    family_of(scenario, resolved.plugins).check_embeddings(resolved, dataset, embeddings)
