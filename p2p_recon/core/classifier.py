"""A client's final models, and how they get from its Host to the run folder."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_recon.core.arrays import Arrays, Floats, Integers
from p2p_recon.core.model import Model
from p2p_recon.core.streams import digest

MAX_CLASSIFIER_NUMBERS = 50_000_000
"""A run with more numbers in its distinct classifiers stores an evenly spaced sample of clients."""


class Prediction(NamedTuple):
    """A client's answer for one image or one vector."""

    label: Any
    """This is the class, or None for unknown."""

    nearest: Any
    """This is the best of the classes that the client knows."""

    distance: float
    """This is how far the input is from the nearest class, or NaN if a model answers."""

    threshold: float
    """An input beyond this distance is unknown. It is infinite if none is."""


class Classifier(NamedTuple):
    """The models that a client answers with, in a form that needs none of its learner's code.

    A model with no `weights` is a linear head on embeddings. Otherwise its `weights` are those of
    the layers under its head, as the built-in gradient learners have them.
    """

    models: Sequence[Model]
    """The probabilities of several models, which must have the same classes, are mixed."""
    gates: Sequence[Model] = ()
    """Each model may have a gate with one row, whose sigmoid is its weight in the mixture."""
    by_domain: Mapping[int, Model] | None = None
    """If the client must be told each input's domain, these answer for the domains that it met."""
    frozen: Arrays | None = None
    """Every model also has these weights. All clients have the same, so they are stored once."""


class PackedClassifier(NamedTuple):
    """A classifier whose layers and heads are named by their digests, so each is stored once."""

    layout: dict[str, Any]
    """This is the classifier as JSON, with the names of its layers and its head for each model."""
    parts: dict[str, Arrays]

    @classmethod
    def of(cls, classifier: Classifier, shared: dict[str, Arrays]) -> Self:
        """Pack a classifier. `shared` gathers the parts, so that equal ones are one object."""
        parts: dict[str, Arrays] = {}

        def names_of(model: Model) -> list[str]:
            both = model.weights, {"classes": model.classes, "head": model.head}
            for name, part in zip(names := list(map(digest, both)), both, strict=True):
                parts[name] = shared.setdefault(name, part)
            return names

        models, gates, by_domain, frozen = classifier
        by_name = {str(domain): names_of(model) for domain, model in (by_domain or {}).items()}
        layout: dict[str, Any] = {
            "models": list(map(names_of, models)),
            "gates": list(map(names_of, gates)),
            "by_domain": None if by_domain is None else by_name,
        }
        if frozen:
            layout["frozen"] = name = digest(frozen)
            parts[name] = shared.setdefault(name, frozen)
        return cls(layout, parts)

    def unpacked(self) -> Classifier:
        """Return the classifier. Models that have equal layers have one dict of `weights`."""

        def model_of(names: list[str]) -> Model:
            weights, top = self.parts.get(names[0], {}), self.parts[names[1]]
            if "frozen" in self.layout:
                weights = self.parts[self.layout["frozen"]] | weights
            return Model(weights, top["classes"], top["head"], np.zeros_like(top["classes"]))

        by_domain = self.layout["by_domain"]
        return Classifier(
            list(map(model_of, self.layout["models"])),
            list(map(model_of, self.layout["gates"])),
            by_domain and {int(key): model_of(names) for key, names in by_domain.items()},
        )


def within_cap(found: Mapping[int, PackedClassifier | None]) -> dict[int, PackedClassifier | None]:
    """Keep every client, or every second, or every fourth and so on. The others get None.

    Client 0 is always kept. Applied on each Host and then to all, it keeps the same clients as it
    would of all at once.
    """

    def fits(stride: int) -> bool:
        sample = [each for client, each in found.items() if client % stride == 0]
        parts = {
            name: part
            for each in filter(None, sample)
            for name, part in each.parts.items()
            if name != each.layout.get("frozen")  # Leaving clients out wouldn't spare these.
        }
        size = sum(array.size for part in parts.values() for array in part.values())
        return all(sample) and size <= MAX_CLASSIFIER_NUMBERS

    stride = 1
    while stride <= max(found, default=0) and not fits(stride):
        stride *= 2
    return {client: None if client % stride else each for client, each in found.items()}


class Rule(NamedTuple):
    """A rule answers with the class of its highest-scoring row. A class may have several rows."""

    classes: Integers
    weights: Floats
    """Each row multiplies the centred query, and then its squares if the row is twice as long."""

    biases: Floats
    centre: Floats

    @classmethod
    def linear(cls, classes: Integers, means: Floats, weights: Floats, centre: Floats) -> Self:
        """Build linear discriminants from centred means and those times an inverse covariance."""
        return cls(classes, weights, -(weights * means).sum(axis=1) / 2, centre)

    @classmethod
    def nearest(cls, classes: Integers, means: Floats, weights: Floats, centre: Floats) -> Self:
        """Build scores that are negative squared distances, up to a constant for each query."""
        return cls.linear(classes, means, 2 * weights, centre)

    @classmethod
    def of_model(cls, model: Model) -> Self:
        """Return the rule of a model's head."""
        weights = model.head[:, :-1]
        return cls(model.classes, weights, model.head[:, -1], np.zeros(weights.shape[1]))

    def scores(self, queries: Floats) -> Floats:
        centred = queries - self.centre
        if self.weights.shape[1] > centred.shape[1]:
            centred = np.hstack([centred, np.square(centred)])
        return centred @ self.weights.T + self.biases
