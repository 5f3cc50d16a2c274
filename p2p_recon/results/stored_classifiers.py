"""Reading classifiers.safetensors."""

import json
from typing import Any

import safetensors.numpy

from p2p_recon.core.arrays import Arrays
from p2p_recon.core.classifier import Classifier, PackedClassifier
from p2p_recon.core.dataset import TensorType
from p2p_recon.core.errors import InputError
from p2p_recon.data.space import Scaling
from p2p_recon.migrations.earlier_folders import classifiers_about
from p2p_recon.results.record import CLASSIFIERS, PROJECTION, Record


def stored_arrays(record: Record, name: str) -> Arrays | None:
    if (content := record.attachments.get(name)) is None:
        return None
    stored = content if isinstance(content, bytes) else content.read_bytes()
    try:
        return safetensors.numpy.load(stored)
    except safetensors.SafetensorError as error:
        raise InputError(f"{content!s}: damaged: {error}") from None


class StoredClassifiers:
    """These are the contents of classifiers.safetensors, which a run may have lost."""

    def __init__(self, record: Record) -> None:
        self.arrays = stored_arrays(record, CLASSIFIERS) or {}
        if "about" in self.arrays:
            self.about = json.loads(self.arrays["about"].tobytes())
        else:
            self.about = classifiers_about(record.prototypes, stored_arrays(record, PROJECTION))
        self.classes: list[Any] = self.about.get("classes", [])
        """These are the names of all the data's classes, by number."""
        self.models = {int(key): layout for key, layout in self.about.get("models", {}).items()}
        """Each stored client of a learner with models has its `PackedClassifier.layout` here."""
        self.has_only_prototypes = bool(record.prototypes) and not self.models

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
