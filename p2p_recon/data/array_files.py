"""Reading numpy's `.npz` and `.npy` files, which are never unpickled."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.data.archives import ZIP_ERRORS, source_error

MAX_BYTES = 4_000_000_000


class ArraysInFile(Mapping[str, NDArray[Any]]):
    """The arrays of an `.npz` file, each read when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _reading(path), zipfile.ZipFile(path) as archive:
            self._names = [member.removesuffix(".npy") for member in archive.namelist()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._names:
            cause = f"has no array '{name}', only {self._names}; save it with"
            raise source_error(f"{cause} numpy.savez(path, {name}=..., ...)", self._path)
        with _reading(self._path, name), zipfile.ZipFile(self._path) as archive:
            if archive.getinfo(f"{name}.npy").file_size > MAX_BYTES:
                raise source_error(f"'{name}' is over the limit of {MAX_BYTES:,} bytes", self._path)
            with archive.open(f"{name}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)


def read_npy(path: Path) -> NDArray[Any]:
    with _reading(path), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextmanager
def _reading(path: Path, name: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise source_error(f"can't be read: {error.strerror or error}", path) from None
    except (KeyError, MemoryError, SyntaxError, TokenError, *ZIP_ERRORS) as error:
        cause = f"not a readable {path.suffix}: {error}"
        if "allow_pickle" in str(error):
            cause = "holds Python objects, which are never unpickled"
            if name:
                cause = f"'{name}' {cause}; convert it first, with numpy.array({name}.tolist())"
        raise source_error(cause, path) from None
