"""Arrays that are slow to make, kept on disk under a hash of everything that went into them."""

import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import platformdirs
import safetensors
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from p2p_recon.files import replacing

FORMAT = 1
CACHE_VARIABLE = "P2P_RECON_CACHE"

Arrays: TypeAlias = dict[str, NDArray[Any]]


def cache_folder() -> Path:
    return Path(
        os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("p2p-recon")
    ).expanduser()


def digest(arrays: Arrays) -> str:
    hasher = xxhash.xxh3_128()
    for name, array in sorted(arrays.items()):
        hasher.update(f"{name} {array.dtype} {array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()


def cached(kind: str, key: dict[str, Any], make: Callable[[], Arrays]) -> Arrays:
    """Load the arrays for this key. If they are absent or damaged, make and store them."""
    description = json.dumps({"format": FORMAT, **key}, sort_keys=True)
    path = cache_folder() / kind / f"{xxhash.xxh3_128_hexdigest(description.encode())}.safetensors"
    if (arrays := _load(path)) is not None:
        return arrays
    arrays = make()
    stored = safetensors.numpy.save(arrays, {"key": description, "digest": digest(arrays)})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(stored)
    except OSError as error:
        warnings.warn(f"not cached ({error}); set {CACHE_VARIABLE} to a folder", stacklevel=1)
    return arrays


def _load(path: Path) -> Arrays | None:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return arrays if (file.metadata() or {}).get("digest") == digest(arrays) else None
    except (OSError, safetensors.SafetensorError):
        return None
