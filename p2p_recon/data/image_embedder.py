"""Embedding images as they come, with no data set, by the steps and the network of a run."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from p2p_recon.core.arrays import Images
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.messages import MAX_MAGNITUDE
from p2p_recon.core.on_device import Examples, content_ids
from p2p_recon.core.progress import Progress
from p2p_recon.core.streams import digest
from p2p_recon.data.archives import list_files
from p2p_recon.data.backbones.backbone import FrozenBackbone
from p2p_recon.data.backbones.preparation import pretrained_weights
from p2p_recon.data.backbones.preprocessing import find_preprocessing
from p2p_recon.data.new_images import NewImages
from p2p_recon.data.new_inputs import as_array, holds_array, is_path
from p2p_recon.data.photos.decoding import is_image
from p2p_recon.scenario.schema import Scenario

_IMAGES_AT_ONCE = 64


class ImageEmbedder:
    """An image's id is a hash of its prepared pixels, since its embedding's last bits vary."""

    def __init__(self, scenario: Scenario) -> None:
        backbone, data, preprocessing = scenario.backbone, scenario.data, None
        if backbone.is_from_library:
            preprocessing = find_preprocessing(backbone, data.image_size)
        self._images = NewImages(data, preprocessing, None)
        blank, zero = np.zeros((1, *self._images.shape), np.uint8), np.zeros(1, np.int64)
        columns = content_ids(blank), zero, zero, zero > 0, zero
        dataset = Dataset("", blank, *columns, field_classes=1, preprocessing=preprocessing)
        weights = pretrained_weights(dataset, backbone, "cpu", Progress(quiet=True))
        self._backbone = FrozenBackbone(backbone, weights, "cpu")
        self.width: int = self._backbone(blank).shape[1]
        # The arrays of bytes are a library's settings, which name its version.
        numbers = {name: each for name, each in weights.items() if each.dtype != np.uint8}
        self.settings = {
            "backbone.name": backbone.name,
            "backbone.weights": digest(numbers),
            "data.image_size": "x".join(map(str, self._images.shape)),
            "data.source": data.source,
        }
        """Embeddings can be compared only if all of these are equal."""

    def __call__(self, given: Any) -> Examples:
        unread, ids = self._prepared(given), [np.empty(0, np.uint64)]
        parts: list[Any] = [np.empty((0, self.width), np.float32)]
        while batch := list(itertools.islice(unread, _IMAGES_AT_ONCE)):
            ids.append(content_ids(images := np.stack(batch)))
            parts.append(self._backbone(images))
        if not (np.abs(vectors := np.concatenate(parts)) <= MAX_MAGNITUDE).all():
            raise InputError("gives NaN or infinity", key="backbone")
        return Examples(np.concatenate(ids), vectors)

    def _prepared(self, given: Any) -> Iterator[Images]:
        """Give each image of a file, a folder, an array or a list of those."""
        if isinstance(given, np.ndarray) and given.dtype.kind in "UO" and given.ndim == 1:
            given = given.tolist()
        if isinstance(given, list | tuple | Iterator):
            for each in given:
                yield from self._prepared(each)
        elif not is_path(given) or holds_array(path := Path(given).expanduser()):
            yield from self._images.of_array(*as_array(given, "images"))
        elif path.is_dir():
            names = sorted(list_files(path, is_image))
            if not names:
                raise InputError(f"{path} holds no image")
            yield from (self._images.read(path / name) for name in names)
        else:
            yield self._images.read(path)
