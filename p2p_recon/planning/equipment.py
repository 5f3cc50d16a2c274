"""What is made before deployment: weights, every row's embedding, and what is fitted on them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.basics.cache import Arrays
from p2p_recon.basics.errors import InputError
from p2p_recon.basics.progress import Progress
from p2p_recon.basics.wording import counted
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.sources import load_dataset
from p2p_recon.prototypes.moments import Moments
from p2p_recon.prototypes.projection import Projection
from p2p_recon.prototypes.space import Space
from p2p_recon.scenario.schema import Scenario

MAX_COVARIANCE_SIDE = 10_000


class Equipment(NamedTuple):
    embeddings: Floats
    """The driver's, of every row."""
    weights: Arrays | None = None
    joint_weights: Arrays | None = None
    """Upper's, from all classes."""


def load_data(scenario: Scenario) -> Dataset:
    """With its images as the backbone takes them."""
    data, backbone = scenario.data, scenario.backbone
    if not scenario.uses_library_preprocessing:
        return load_dataset(data)
    from p2p_recon.embedding.preprocessing import find_preprocessing, resizing_of

    preprocessing = find_preprocessing(backbone, data.image_size)
    resizing = resizing_of(preprocessing)
    dataset = load_dataset(data, resizing)
    notes = dataset.notes
    if not data.has_image_files and (side := dataset.inputs.shape[-1]) < resizing.width:
        notes += (
            f"images of {side} pixels are enlarged to the {resizing.width} that {backbone.name} "
            "takes; backbone.preprocessing: square leaves them as they are, which is quicker",
        )
    return replace(
        dataset, preprocessing=preprocessing, awaits_resizing=not data.has_image_files, notes=notes
    )


def equip(
    scenario: Scenario, dataset: Dataset, progress: Progress, weights: Arrays | None = None
) -> Equipment:
    """`weights` are those of a run that is resumed."""
    if not dataset.has_images:
        return Equipment(dataset.inputs)
    from p2p_recon.embedding.device import has_gpu, release_gpu_memory
    from p2p_recon.embedding.preparation import embed_all, pretrained_weights

    device = "cuda" if scenario.clients.gpu_fraction != 0 and has_gpu() else "cpu"
    backbone, joint = scenario.backbone, None
    if backbone.is_frozen:
        progress.note(f"Loading {backbone.weights or backbone.name}...")
    weights = weights or pretrained_weights(dataset, backbone, device, progress)
    if scenario.learner.name == "upper":
        joint = pretrained_weights(dataset, backbone, device, progress, joint=True)
    embeddings = embed_all(dataset, backbone, weights, device, progress)
    release_gpu_memory()
    return Equipment(embeddings, weights, joint)


def fit_space(scenario: Scenario, dataset: Dataset, embeddings: Floats) -> Space:
    gossip, base = scenario.gossip, dataset.training_rows(field=False)
    projection = moments = None
    if gossip.projection is not None:
        projection = Projection.fit(embeddings[base], gossip.projection)
    if gossip.variance:
        # It only keeps the squares' precision, and gives away nothing about any class.
        examples = embeddings[base if len(base) else dataset.training_rows(field=True)]
        moments = Moments.fit(Space(projection)(examples))
    return Space(projection, moments)


def check_embeddings(scenario: Scenario, dataset: Dataset, embeddings: Floats) -> None:
    """Refuse a projection, a head or a codec that doesn't suit them."""
    gossip, base = scenario.gossip, dataset.training_rows(field=False)
    most = min(embeddings.shape[1], max(0, len(base) - 1))
    if gossip.projection is not None and gossip.projection > most:
        raise InputError(
            f"is {gossip.projection}, but {counted(len(base), 'base example')} of "
            f"{counted(embeddings.shape[1], 'number')} allow at most {most:,}",
            key="gossip.projection",
        )
    if scenario.head == "shared-covariance" and len(base) <= dataset.base_classes:
        cause = "shared-covariance needs a base class with two or more training examples"
        raise InputError(cause, key="head")
    dimension = gossip.projection or embeddings.shape[1]
    if (
        scenario.head in ("shared-covariance", "scatter", "own-covariance")
        and dimension > MAX_COVARIANCE_SIDE
    ):
        raise InputError(
            f"{scenario.head} is limited to {MAX_COVARIANCE_SIDE:,} numbers, and embeddings have "
            f"{dimension:,}; backbone.pooled gives fewer",
            key="head",
        )
    if gossip.codec == "float16":
        largest, limits = float(np.abs(embeddings).max()), np.finfo(np.float16)
        if gossip.projection is not None:  # No coordinate is longer than the centred vector.
            largest = 2 * float(np.linalg.norm(embeddings, axis=1).max())
        if gossip.variance:
            largest = max(
                largest, float(fit_space(scenario, dataset, embeddings)(embeddings).max())
            )
        if not float(limits.smallest_normal) <= largest <= float(limits.max):
            cause = f"float16 can't hold embeddings that reach {largest:.3g}; int8 scales itself"
            raise InputError(cause, key="gossip.codec")
