"""Reading classifiers.safetensors."""

import json
from typing import Any

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.classifier import (
    Classifier,
    Directions,
    PackedClassifier,
    Rule,
)
from p2p_recon.core.dataset import TensorType
from p2p_recon.data.space import Scaling


class StoredClassifiers:
    """The contents of classifiers.safetensors. An older run has no `about`, or no arrays at all."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.about = json.loads(arrays["about"].tobytes()) if "about" in arrays else {}
        self.classes: list[Any] = self.about.get("classes", [])
        """These are the names of all the data's classes, by number."""
        self.models = {int(at): each for at, each in self.about.get("models", {}).items()}
        """Each stored client of a learner with models has its `PackedClassifier.layout` here."""

    @property
    def tensors(self) -> TensorType | None:
        stored = self.about.get("tensors")
        return TensorType(tuple(stored[0]), stored[1]) if stored else None

    @property
    def scaling(self) -> Scaling | None:
        if "scaling.centre" not in self.arrays:
            return None
        return Scaling(*(self.arrays[f"scaling.{name}"] for name in Scaling._fields))

    def classifier(self, client: int) -> Classifier:
        parts: dict[str, Arrays] = {}
        for path, array in self.arrays.items():
            name, _, key = path.partition("/")
            parts.setdefault(name, {})[key] = array
        return PackedClassifier(self.models[client], parts).unpacked()

    def has_rule(self, row: int) -> bool:
        """Tell whether a row of prototypes.npz has a rule here, or needs none."""
        is_left_out = "rule_of" in self.arrays and self.arrays["rule_of"][row] < 0
        return not (is_left_out or "has_no_rule" in self.arrays)

    def rule(self, row: int) -> Rule | None:
        """Return a rule whose classes number prototypes.npz's `classes`, then `base_classes`."""
        if "rule_of" not in self.arrays:
            return None
        number = self.arrays["rule_of"][row]
        classes, weights, biases = (self.arrays[f"{number}.{part}"] for part in Rule._fields[:3])
        return Rule(classes, weights, biases, self.arrays["centre"])

    def directions(self, row: int) -> tuple[Directions, Floats] | None:
        """Return a row's directions, if its head has any, and its test examples' distances."""
        stem = f"{self.arrays['rule_of'][row]}.directions" if "rule_of" in self.arrays else ""
        if f"{stem}.units" not in self.arrays:
            return None
        names = (f"{stem}.{part}" for part in Directions._fields)
        parts = [self.arrays[name] for name in names if name in self.arrays]
        return Directions(*parts), self.arrays[f"{stem}.distances"]
