"""Numbering a source's classes and examples, and choosing the rows that are tested."""

from collections.abc import Container
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from p2p_recon.core.arrays import Ids, Integers
from p2p_recon.core.errors import InputError
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.formats import SPLIT_OF as SPLIT_OF
from p2p_recon.scenario.formats import SPLITS as SPLITS


def tested_split(splits: Container[str | None]) -> str:
    return "test" if "test" in splits else "val"


def keeps_val_apart(splits: Container[str | None], settings: Data) -> bool:
    """`val` is tested on if there is no `test`, and is otherwise neither tested nor trained on."""
    return "val" in splits and "test" in splits and not settings.trains_on_val


def classes_of_path(given: ArrayLike, settings: Data) -> tuple[NDArray[Any], Integers]:
    """Return the classes' names, with the base classes last, and each row's label."""
    names, ranks = np.unique(given, return_inverse=True)
    if (base := settings.base_classes) >= len(names):
        cause = f"{base} leaves no field class: {settings.source} has {len(names)} classes"
        raise InputError(f"{cause}; set fewer, or 0", key="data.base_classes")
    return np.roll(names, -base), (ranks - base) % len(names)


def content_ids(contents: NDArray[Any] | list[bytes]) -> Ids:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64)


def places_in_class(labels: Integers) -> Integers:
    """Count, for each row, the earlier rows that have its label."""
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    places = np.empty(len(labels), dtype=np.int64)
    places[order] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[order]]
    return places


def last_of_each_class(labels: Integers, count: int) -> NDArray[np.bool_]:
    return places_in_class(labels[::-1])[::-1] < count


def last_share_of_each(groups: Integers, share: float) -> NDArray[np.bool_]:
    """Mark the last share of each group's rows: at least one for a share above 0, but never all."""
    sizes = np.bincount(groups)[groups]
    counts = np.minimum(np.maximum(np.rint(share * sizes), share > 0), sizes - 1)
    return places_in_class(groups) >= sizes - counts  # type: ignore[no-any-return]
