"""Handwritten and photographed digits, from `.npz` files or through torchvision."""

from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from p2p_recon.core.arrays import Images
from p2p_recon.core.cache import cache_folder
from p2p_recon.core.dataset import content_ids
from p2p_recon.core.errors import InputError
from p2p_recon.data.domains.domain import Domain, Source
from p2p_recon.data.named_sets import download_failed, downloading, find_data, where_to_put
from p2p_recon.data.sources import read_array, read_labels
from p2p_recon.scenario.data import SOURCE_KEY

SIDE = 32
_PARTS = ("train", "test")

_Part: TypeAlias = tuple[NDArray[np.uint8], NDArray[Any]]
"""Images [n, height, width] or [n, height, width, 3], and labels."""


def digit_sets(side: int | None) -> Source:
    """FEMNIST's digits come from the same forms as EMNIST's, and stand in if they are at hand."""
    second = "femnist" if _find("femnist") and not _find("emnist") else "emnist"
    return Source("digits", ["mnist", second, "usps", "svhn"], lambda at: _read(at, side or SIDE))


def _find(name: str) -> Path | None:
    return find_data(("digits", ""), (f"{name}.npz", f"{name}_digits.npz"))


def _read(name: str, side: int) -> Domain:
    path = _find(name)
    parts = [_stored(path, part) if path else _downloaded(name, part) for part in _PARTS]
    sizes = [len(labels) for _, labels in parts]
    names = [
        f"{name}/{part}/{row}" for part, n in zip(_PARTS, sizes, strict=True) for row in range(n)
    ]
    return Domain(
        np.stack([resized(image, side) for images, _ in parts for image in images]),
        np.concatenate([content_ids(np.ascontiguousarray(images)) for images, _ in parts]),
        np.array(names),
        np.concatenate([labels for _, labels in parts]),
        np.repeat([False, True], sizes),
    )


def _stored(path: Path, part: str) -> _Part:
    images = read_array(path, f"{part}_images")
    if (
        images.dtype != np.uint8
        or not images.size
        or images.ndim < 3
        or images.shape[3:] not in ((), (3,))
    ):
        cause = f"{path}: '{part}_images' must be uint8 of shape [n, height, width] or [n, height, "
        raise InputError(
            f"{cause}width, 3], not {images.dtype} {list(images.shape)}", key=SOURCE_KEY
        )
    return images, read_labels(path, f"{part}_labels", len(images))


def _downloaded(name: str, part: str) -> _Part:
    from torchvision import datasets

    root = str(cache_folder() / "digits")
    try:
        with downloading():
            if name == "svhn":
                found = datasets.SVHN(root, split=part, download=True)
                return found.data.transpose(0, 2, 3, 1), found.labels
            extra = {"split": "digits"} if name == "emnist" else {}
            found = getattr(datasets, name.upper())(
                root, train=part == "train", download=True, **extra
            )
    except (OSError, RuntimeError) as error:
        advice = (
            f"Put {name}.npz, with train_images, train_labels, test_images and test_labels, in "
            f"{where_to_put('digits')}"
        )
        raise download_failed(name.upper(), error, advice) from None
    images = np.asarray(found.data)
    # EMNIST's files hold each image column by column.
    return images.transpose(0, 2, 1) if name == "emnist" else images, np.asarray(found.targets)


def resized(pixels: NDArray[np.uint8], side: int) -> Images:
    image = Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR)
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
