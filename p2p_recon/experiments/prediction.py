"""Classifying new images with what one client knew at the end of a run."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from p2p_recon.core.arrays import Arrays, Floats, Images
from p2p_recon.core.errors import InputError
from p2p_recon.core.evaluation import Rule
from p2p_recon.core.prototypes import Projection, Space, nearest_distances
from p2p_recon.core.units import parse_fraction, text_of
from p2p_recon.data.new_images import read_new_image
from p2p_recon.data.photos.decoding import Resizing
from p2p_recon.experiments.record import BACKBONE, CLASSIFIERS, PROJECTION, Record
from p2p_recon.experiments.recording import stored_rule
from p2p_recon.network.topology import names_in, no_such_client
from p2p_recon.scenario.schema import Scenario

_IMAGES_AT_ONCE = 64


class Prediction(NamedTuple):
    label: Any
    """This is the predicted class, or None if the image is unknown."""

    nearest: Any
    """This is the best of the classes that the client knows."""

    distance: float
    """This is the distance to the nearest prototype."""

    threshold: float
    """An image beyond this distance is unknown. It is infinite if no image can be."""


class ClientClassifier:
    """This classifies images with one client's stored prototypes and the run's backbone."""

    def __init__(self, record: Record, scenario: Scenario, client: object, unknown: object) -> None:
        """Set up. `unknown` is the share of base test images that may be called unknown."""
        if not (table := record.prototypes):
            cause = f"{record.summary['learner']} keeps no prototypes, so the run has none stored"
            raise InputError(f"can't predict: {cause}")
        if BACKBONE not in record.attachments:
            cause = f"{record.summary['data']} holds embeddings, or backbone.safetensors is gone"
            raise InputError(f"can't predict without a backbone: {cause}")
        self._record, self._scenario = record, scenario
        self.notes: list[str] = []
        row, stored = _row_of(record, client), _arrays(record, CLASSIFIERS) or {}
        if "has_no_rule" in stored:
            cause = (
                f"{record.summary['head']} has no method rule, or its learner predicts by itself"
            )
            raise InputError(f"can't predict: {cause}, so the run has no classifier stored")
        if table["clients"][row] in record.summary["clients_faulty"]:
            self.notes.append("that client was faulty")
        self._names = [*table["classes"].tolist(), *table["base_classes"].tolist()]
        counts = np.append(table["counts"][row], table["base_counts"] * scenario.evaluation.base)
        if not len(known := counts.nonzero()[0]):
            raise InputError("knows no class at the end of the run; choose another", key="client")
        self._means = np.concatenate([table["means"][row], table["base_means"]])[known]
        centred = self._means - (centre := self._means.mean(axis=0, dtype=np.float64))
        nearest_mean = Rule.linear(known, centred, centred, centre)
        self._rule = stored_rule(stored, row) or nearest_mean
        self._threshold = self._calibrated(stored.get("base_distances"), unknown)

    def _calibrated(self, distances: Floats | None, unknown: object) -> float:
        """Return the split conformal distance that a new base image exceeds with that chance.

        The chance is at most `unknown`.
        """
        try:
            share = parse_fraction(unknown)
        except ValueError as error:
            raise InputError(str(error), key="unknown") from None
        if distances is None:
            self.notes.append(
                f"the run has no {CLASSIFIERS}, so the nearest mean answers, and never unknown"
            )
            return math.inf
        if beyond := min(len(distances), math.floor(round(share * (len(distances) + 1), 9))):
            return float(distances[-beyond])
        if share:
            self.notes.append(
                f"no image is called unknown: that needs {math.ceil(1 / share) - 1:,} test images "
                f"of base classes, and the run had {len(distances):,}"
            )
        return math.inf

    def read(self, path: Path) -> Images:
        return read_new_image(path, self._scenario.data, self._resizing)

    def predict(self, images: Iterable[Images]) -> Iterator[Prediction]:
        unread = iter(images)
        while batch := list(itertools.islice(unread, _IMAGES_AT_ONCE)):
            vectors = self._embed(np.stack(batch))
            best = self._rule.classes[self._rule.scores(vectors).argmax(axis=1)]
            for row, distance in zip(
                best, nearest_distances(vectors, self._means).tolist(), strict=True
            ):
                label = None if distance > self._threshold else self._names[row]
                yield Prediction(label, self._names[row], distance, self._threshold)

    @cached_property
    def _weights(self) -> Arrays:
        return _arrays(self._record, BACKBONE) or {}

    @cached_property
    def _resizing(self) -> Resizing | None:
        from p2p_recon.data.backbones.preprocessing import resizing_of
        from p2p_recon.data.backbones.pretrained import stored_preprocessing

        preprocessing = stored_preprocessing(self._weights)
        return resizing_of(preprocessing) if preprocessing else None

    @cached_property
    def _embed(self) -> Callable[[Images], Floats]:
        """Build the embedder late, so that a mistyped name is told before the slow imports."""
        from p2p_recon.data.backbones.backbone import FrozenBackbone
        from p2p_recon.data.backbones.device import claim_device

        projection = _arrays(self._record, PROJECTION)
        if projection is None and self._scenario.gossip.projection is not None:
            raise InputError(f"can't predict: the run's {PROJECTION} is gone")
        backbone = FrozenBackbone(self._scenario.backbone, self._weights, claim_device(0))
        space = Space(Projection(**projection) if projection else None)
        return lambda images: space(backbone(images))


def _row_of(record: Record, client: object) -> int:
    stored = record.prototypes["clients"].tolist()
    names = list(map(text_of, names_in(record.graph)[: record.summary["clients"]]))
    if client is None:
        judged = {each for group in record.summary["reach"] for each in group["clients"]}
        return next((row for row, each in enumerate(stored) if each in judged), 0)
    if (name := text_of(client)) not in names:
        raise no_such_client(name, names_in(record.graph)[: len(names)], "client")
    if names.index(name) not in stored:
        some = ", ".join(names[number] for number in stored[:3])
        raise InputError(f"of so large a fleet only a sample is stored: {some}...", key="client")
    return int(stored.index(names.index(name)))


def _arrays(record: Record, name: str) -> Arrays | None:
    if (content := record.attachments.get(name)) is None:
        return None
    try:
        return safetensors.numpy.load(
            content if isinstance(content, bytes) else content.read_bytes()
        )
    except safetensors.SafetensorError as error:
        raise InputError(f"{content!s}: damaged: {error}") from None
