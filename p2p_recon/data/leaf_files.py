"""The JSON files of LEAF (Caldas et al., 2018), which keep each user's rows under `user_data`."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.files import read_text
from p2p_recon.data.archives import source_error
from p2p_recon.data.feature_tables import MAX_BYTES
from p2p_recon.data.inputs import as_float32
from p2p_recon.scenario.data import SOURCE_KEY
from p2p_recon.scenario.formats import leaf_files


def read_leaf(path: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays. A user who has only test rows is no client, so those rows name none."""
    stats = (each.stat() for files in leaf_files(path).values() for each in files if each.exists())
    return _read(path, tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats))


@lru_cache(maxsize=1)
def _read(path: Path, version: object) -> dict[str, NDArray[Any]]:
    """JSON is slow to parse, and each cell of a sweep asks for the clients' names."""
    files = leaf_files(path)
    found = [(split, *user) for split in files for file in files[split] for user in _users(file)]
    if not found:
        raise source_error("has no rows of LEAF's JSON", path)
    splits, users, inputs, labels = zip(*found, strict=True)
    for user, each in zip(users, inputs, strict=True):
        if each.shape[1:] != inputs[0].shape[1:]:
            cause = f"the user {user!r} has rows of the shape {list(each.shape[1:])}, and"
            raise source_error(f"{cause} {users[0]!r} has {list(inputs[0].shape[1:])}", path)
    trained = {user for split, user, *_ in found if split == "train"}
    sizes, given = list(map(len, inputs)), [label for each in labels for label in each]
    arrays = {
        "x": np.concatenate(inputs),
        "labels": np.array(given, object if None in given else None),
        "client": np.repeat([user if user in trained else "" for user in users], sizes),
    }
    return arrays | ({"split": np.repeat(splits, sizes)} if len(files) > 1 else {})


def _users(path: Path) -> Iterator[tuple[str, NDArray[Any], list[Any]]]:
    try:
        content = json.loads(read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY))
    except (json.JSONDecodeError, RecursionError) as error:
        raise source_error(f"not JSON: {error}", path) from None
    if not isinstance(content, dict) or not isinstance(users := content.get("user_data"), dict):
        layout = '{"user_data": {"USER": {"x": [...], "y": [...]}}}'
        raise source_error(f"a JSON file must be laid out as LEAF's are: {layout}", path)
    for user, rows in users.items():
        place = f"{path}, user {user!r}"
        inputs, labels = (rows.get(key) if isinstance(rows, dict) else None for key in "xy")
        if not (isinstance(inputs, list) and isinstance(labels, list)) or len(inputs) != len(
            labels
        ):
            raise source_error("needs the lists x and y, of one length", place)
        if labels:
            yield user, _numbers(inputs, place), labels


def _numbers(inputs: list[Any], place: str) -> NDArray[Any]:
    try:
        array = np.array(inputs)
        array = array.astype(float) if array.dtype == object else array  # null becomes NaN.
    except (ValueError, TypeError):
        raise source_error("the rows of x must be numbers, all of one shape", place) from None
    if array.dtype.kind == "U":
        cause = (
            f"x holds text, such as {array.flat[0].item()!r:.40}; turn it into numbers in Python"
        )
        raise source_error(f"{cause}, and give a dict from each user to (inputs, labels)", place)
    return as_float32(array) if array.dtype.kind == "f" else array
