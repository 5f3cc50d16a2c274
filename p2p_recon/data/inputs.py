"""From a user's arrays to what a run takes: vectors, images, or the tensors as they are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from p2p_recon.core.arrays import Floats, Images
from p2p_recon.core.parts import has_parts, joined
from p2p_recon.data.archives import source_error
from p2p_recon.data.photos.decoding import SIDE, as_picture, middle_square
from p2p_recon.scenario.data import CONV4_STRIDE
from p2p_recon.scenario.fields import as_list

MAX_MAGNITUDE = 1e15
"""Squared distances must fit in float32."""
_OVERSHOOT = 0.25
"""Resampling takes pixels this far beyond black and white, as a share of white."""
_DARKEST_WHITE = 32
"""Rounding to bytes would leave few shades of images that have no level above this."""


def inputs_as(
    kind: str, given: Any, where: str, name: str, side: int | None
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Return the inputs as the `kind` that `data.inputs` names, and any notes."""
    if (parts := parts_in(given, f"{where}, {name!r}")) is not None:
        if kind != "tensors":
            cause = f"the inputs have the parts {list(parts)!r:.200}, which only a learner.model of"
            raise source_error(f"{cause} your own takes, in gossip SGD; join them into one", where)
        return as_parts(parts, where), ()
    if kind == "images":
        return _as_images(given, where, name, side)
    tensors = _as_tensors(given, where, name)
    return tensors if kind == "tensors" else as_float32(tensors.reshape(len(tensors), -1)), ()


def parts_in(given: Any, what: str) -> dict[str, Any] | None:
    """Return the column of each part, if these are inputs of several parts."""
    if isinstance(given, Mapping):
        return {str(name): column for name, column in given.items()}
    if isinstance(given, np.ndarray) and given.dtype.names:
        return {name: given[name] for name in given.dtype.names}
    if not (isinstance(given, list | tuple) and given and has_parts(given[0])):
        return None
    rows = [row if isinstance(row, Mapping) else dict(enumerate(as_list(row))) for row in given]
    for number, row in enumerate(rows):
        if row.keys() != rows[0].keys():
            cause = f"has the parts {list(row)!r:.99}, and row 0 has {list(rows[0])!r:.99}"
            raise source_error(f"{what}, row {number} {cause}")
    return {str(name): [row[name] for row in rows] for name in rows[0]}


def as_parts(parts: dict[str, Any], where: str) -> NDArray[Any]:
    arrays = {name: as_array(part, f"{where}, the part {name!r}") for name, part in parts.items()}
    for name, array in arrays.items():
        if not (array.ndim and array.size and array.dtype.kind in "biuf"):
            found = f"{array.dtype} {list(array.shape)}"
            raise source_error(f"the part {name!r} must be rows of numbers, not {found}", where)
        _as_tensors(array.reshape(len(array), -1), where, name)
    if len(set((sizes := {name: len(each) for name, each in arrays.items()}).values())) != 1:
        raise source_error(f"the parts must have the same number of rows, not {sizes}", where)
    return joined(arrays)


def as_array(given: Any, what: str) -> NDArray[Any]:
    """Convert a tensor, a sparse matrix or a list of rows, and name any row of another shape."""
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        return np.asarray(given.float() if "bfloat" in str(given.dtype) else given)
    if isinstance(given, np.ma.MaskedArray) and given.dtype.kind in "biuf" and given.mask.any():
        return np.where(given.mask, np.nan, given.data)  # What lies under a mask is no value.
    if not isinstance(given, list | tuple):
        return np.asarray(given.toarray() if hasattr(given, "toarray") else given)
    rows = [as_array(row, what) if hasattr(row, "detach") else np.asarray(row) for row in given]
    for number, row in enumerate(rows):
        if row.shape != rows[0].shape:
            cause = f"has the shape {list(row.shape)}, and row 0 has {list(rows[0].shape)}"
            raise source_error(f"{what}, row {number} {cause}")
    return np.array(rows)


def as_float32(values: NDArray[Any]) -> Floats:
    """Convert without a copy where that is possible. Too large a number becomes infinity."""
    with np.errstate(over="ignore"):
        return np.require(values, "<f4", ["C"])


def check_finite(features: NDArray[Any], place: Callable[[int, int], str]) -> None:
    magnitudes = np.maximum(features.max(axis=1), -features.min(axis=1).astype(float))
    if not (is_sound := magnitudes <= MAX_MAGNITUDE).all():
        row = int(is_sound.argmin())
        column = int((np.abs(features[row].astype(float)) <= MAX_MAGNITUDE).argmin())
        cause = f"holds NaN, infinity or a number beyond ±{MAX_MAGNITUDE:g}"
        advice = "; data.missing drops or fills NaN" if np.isnan(features[row, column]) else ""
        raise source_error(f"{place(row, column)} {cause}{advice}")


def _as_tensors(given: Any, where: str, name: str) -> NDArray[Any]:
    """Keep the shape, the type and the scale."""
    array = as_array(given, f"{where}, {name!r}")
    has_shape = array.ndim == 2 if name == "embeddings" else array.ndim >= 2
    if not has_shape or not array.size or array.dtype.kind not in "biuf":
        cause = f"{name!r} must be numbers of shape [n, d], not {array.dtype} {list(array.shape)}"
        raise source_error(cause, where)
    rows = array.reshape(len(array), -1)
    check_finite(rows, lambda row, column: f"{where}: row {row} of {name!r}, column {column},")
    return np.require(array, array.dtype.newbyteorder("="), ["C"])


def _as_images(
    given: Any, where: str, name: str, side: int | None
) -> tuple[Images, tuple[str, ...]]:
    """Return square images, by default of their own size if they share one, and any notes."""
    images = [
        _with_channels_first(each, f"{where}: row {row} of {name!r}")
        for row, each in enumerate(given)
    ]
    if not images:
        raise source_error(f"{name!r} is empty", where)
    sizes, channels = {image.shape[1:] for image in images}, max(map(len, images))
    side = side or (max(min(images[0].shape[1:]), CONV4_STRIDE) if len(sizes) == 1 else SIDE)
    squares, white = np.empty((len(images), channels, side, side), np.uint8), white_of(images)
    for row, image in enumerate(images):
        if (pixels := as_bytes(image, white)) is None:
            cause = "has pixels outside 0 to 1 and 0 to 255; leave out any normalisation, or set"
            raise source_error(f"{where}: row {row} of {name!r} {cause} data.inputs: vectors")
        is_fit = pixels.shape[1:] == (side, side)
        squares[row] = pixels if is_fit else middle_square(as_picture(pixels), side)[:channels]
    notes = []
    if oblong := sorted(size for size in sizes if size[0] != size[1]):
        notes.append("images such as of {} by {} are cut to their middle square".format(*oblong[0]))
    if squares.max() < _DARKEST_WHITE:
        notes.append(f"every image is nearly black, since {white} is taken for white")
    return squares, tuple(f"{note}; data.inputs: vectors keeps all numbers" for note in notes)


def _with_channels_first(given: Any, place: str) -> NDArray[Any]:
    if isinstance(given, Image.Image):
        pixels = np.asarray(given if given.mode == "L" else given.convert("RGB"))
        return np.atleast_3d(pixels).transpose(2, 0, 1)
    image = as_array(given, place)
    image = image[None] if image.ndim == 2 else image
    image = image.transpose(2, 0, 1) if image.ndim == 3 and len(image) not in (1, 3) else image
    if image.ndim != 3 or len(image) not in (1, 3) or image.dtype.kind not in "biuf":
        cause = f"must be an image with 1 or 3 channels, not {image.dtype} {list(image.shape)}"
        raise source_error(f"{place} {cause}")
    return image


def white_of(images: Sequence[NDArray[Any]]) -> int:
    """Say whether 1 or 255 is white, by most of the lit pixels, so that a stray one can't."""
    if any(image.dtype == np.uint8 for image in images):
        return 255
    lit = sum(np.count_nonzero(image > 0) for image in images)
    beyond = sum(np.count_nonzero(image > 1 + _OVERSHOOT) for image in images)
    return 255 if 2 * beyond > lit else 1


def as_bytes(pixels: NDArray[Any], white: int) -> Images | None:
    """Return pixels as bytes, or None if any is far beyond black or white."""
    if pixels.dtype == np.uint8:
        return pixels
    levels = pixels / white
    if not -_OVERSHOOT <= levels.min() <= levels.max() <= 1 + _OVERSHOOT:
        return None
    rounded: Images = np.rint(pixels * (255 / white)).clip(0, 255).astype(np.uint8)
    return rounded
