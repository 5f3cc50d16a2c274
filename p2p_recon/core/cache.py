"""Arrays that are slow to make, kept on disk under a hash of everything that went into them."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
import safetensors
import safetensors.numpy
import xxhash

from p2p_recon.core.arrays import Arrays
from p2p_recon.core.files import replacing
from p2p_recon.core.streams import digest

FORMAT = 1
CACHE_VARIABLE, DATA_VARIABLE = "P2P_RECON_CACHE", "P2P_RECON_DATA"


def cache_folder() -> Path:
    folder = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("p2p-recon")
    return Path(folder).expanduser()


class Entry:
    """An entry is one file of the cache, named by a hash of its key."""

    def __init__(self, kind: str, key: dict[str, Any]) -> None:
        self._description = json.dumps({"format": FORMAT, **key}, sort_keys=True)
        name = xxhash.xxh3_128_hexdigest(self._description.encode())
        self._path = cache_folder() / kind / f"{name}.safetensors"

    def load(self) -> Arrays | None:
        """Return the stored arrays, or None if the file is absent or damaged."""
        try:
            with safetensors.safe_open(self._path, framework="numpy") as file:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return arrays if (file.metadata() or {}).get("digest") == digest(arrays) else None
        except (OSError, safetensors.SafetensorError):
            return None

    def store(self, arrays: Arrays) -> None:
        metadata = {"key": self._description, "digest": digest(arrays)}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as scratch:
                scratch.write_bytes(safetensors.numpy.save(arrays, metadata))
        except OSError as error:
            warnings.warn(f"not cached ({error}); set {CACHE_VARIABLE} to a folder", stacklevel=1)

    def delete(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def cached(kind: str, key: dict[str, Any], make: Callable[[], Arrays]) -> Arrays:
    """Load the arrays for this key. If they are absent or damaged, make and store them."""
    entry = Entry(kind, key)
    if (arrays := entry.load()) is None:
        entry.store(arrays := make())
    return arrays


def find_data(folders: Sequence[str], names: Sequence[str]) -> Path | None:
    """Find the first of these names in these folders of $P2P_RECON_DATA, or else of the cache."""
    roots = [cache_folder()]
    if given := os.environ.get(DATA_VARIABLE):
        roots.insert(0, Path(given).expanduser())
    candidates = (root / folder / name for root in roots for folder in folders for name in names)
    return next((path for path in candidates if path.exists()), None)


def where_to_put(folder: str) -> str:
    root = os.environ.get(DATA_VARIABLE)
    return f"{root}/{folder}" if root else f"DIR/{folder} and set {DATA_VARIABLE}=DIR"
