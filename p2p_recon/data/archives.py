"""Finding a data set on this machine, and reading its folder, its zip or its numpy file.

Nothing is ever unpickled.
"""

import lzma
import os
import re
import socket
import sys
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path, PurePosixPath
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from p2p_recon.core.cache import find_data, where_to_put
from p2p_recon.core.errors import InputError
from p2p_recon.scenario.data import SOURCE_KEY

MAX_ZIP_BYTES = 20_000_000_000
MAX_FILE_BYTES = 500_000_000
MAX_EXPANSION, _HARMLESS_BYTES = 100, 100_000_000
"""A large zip may unpack to at most this many times its size. Photographs hardly shrink at all."""

_IS_ENCRYPTED, _IS_UTF8 = 0x1, 0x800
ZIP_ERRORS = zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX|@eaDir)")
"""This finds hidden files, macOS's metadata, and a Synology disk's thumbnails."""
_DOWNLOAD_TIMEOUT_S = 20

MAX_ARRAY_BYTES = 4_000_000_000


class File(NamedTuple):
    place: Path | zipfile.ZipInfo
    archive: zipfile.ZipFile | None = None

    def read(self) -> bytes:
        """Return the content, or raise OSError whatever is wrong."""
        place = self.place
        size = place.stat().st_size if isinstance(place, Path) else place.file_size
        if size > MAX_FILE_BYTES:
            raise OSError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
        if isinstance(place, Path):
            if not place.is_file():  # A pipe would wait for ever.
                raise OSError("it is not a file")
            return place.read_bytes()
        assert self.archive is not None
        try:
            with self.archive.open(place) as member:
                return member.read(size + 1)
        except ZIP_ERRORS as error:
            raise OSError(f"the zip is damaged there: {error}") from None


def source_error(cause: str, place: str | Path | None = None) -> InputError:
    return InputError(cause if place is None else f"{place}: {cause}", key=SOURCE_KEY)


def located(name: str, folders: Sequence[str], files: Sequence[str], what: str) -> Path:
    """Find a data set that is never downloaded, or say where to put `what` of it."""
    if (path := find_data(folders, files)) is None:
        cause = f"{name} is not on this machine, and isn't downloaded. Put {what} in"
        raise source_error(f"{cause} {where_to_put(name.lower())}")
    return path


def list_files(
    path: Path, is_wanted: Callable[[PurePosixPath], bool], max_zip_bytes: int = MAX_ZIP_BYTES
) -> dict[PurePosixPath, File]:
    """List the wanted files by their paths in the folder or zip, without file managers' own."""
    try:
        if path.is_dir():
            found = {each.relative_to(path).as_posix(): File(each) for each in files_in(path)}
        else:
            found = _members(zipfile.ZipFile(path), max_zip_bytes, path.stat().st_size)
    except (OSError, *ZIP_ERRORS) as error:
        raise source_error(f"{path} can't be read: {error}") from None
    named = ((PurePosixPath(name), file) for name, file in found.items())
    return {name: file for name, file in named if is_wanted(name) and not _HIDDEN.search(str(name))}


def read_files(
    path: Path, is_wanted: Callable[[PurePosixPath], bool], max_zip_bytes: int
) -> dict[PurePosixPath, bytes]:
    files = list_files(path, is_wanted, max_zip_bytes)
    return {name: content_of(file, path) for name, file in files.items()}


def content_of(file: File, home: Path) -> bytes:
    try:
        return file.read()
    except OSError as error:
        raise source_error(f"{home} can't be read: {error}") from None


def _members(archive: zipfile.ZipFile, most_bytes: int, packed_bytes: int) -> dict[str, File]:
    members = [member for member in archive.infolist() if not member.filename.endswith("/")]
    size = sum(member.file_size for member in members)
    if size > most_bytes:
        raise zipfile.BadZipFile(f"it unpacks to over the limit of {most_bytes:,} bytes")
    if size > max(_HARMLESS_BYTES, MAX_EXPANSION * packed_bytes):
        cause = f"it unpacks to over the limit of {MAX_EXPANSION} times its size; unzip it yourself"
        raise zipfile.BadZipFile(cause)
    if any(member.flag_bits & _IS_ENCRYPTED for member in members):
        raise zipfile.BadZipFile("it needs a password; unzip it yourself")
    return {_name_of(member): File(member, archive) for member in members}


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without saying so, which Python then takes for DOS's letters."""
    name = member.filename
    if not member.flag_bits & _IS_UTF8:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").lstrip("/")


def composed(name: str) -> str:
    """Return a name in NFC. macOS stores accents apart, and an ASCII locale gives raw bytes."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def files_in(folder: Path) -> Iterator[Path]:
    """Yield every file below a folder. Links to folders are followed, but into none twice."""

    def refuse(error: OSError) -> None:
        if not Path(error.filename).name.startswith((".", "lost+found")):
            raise error

    visited: set[Path] = set()
    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders.sort()
        if (real := Path(root).resolve()) in visited:
            folders.clear()
        else:
            visited.add(real)
            yield from (Path(root, name) for name in files)


def digest_of_files(path: Path, key: str) -> str:
    """Hash a file, or all the files in a folder with their names."""
    hasher = xxhash.xxh3_128()
    try:
        for each in sorted(files_in(path)) if path.is_dir() else [path]:
            hasher.update(os.fsencode(each.relative_to(path)) if each != path else b"")
            with each.open("rb") as file:
                while block := file.read(2**20):
                    hasher.update(block)
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}", key=key) from None
    return hasher.hexdigest()


@contextmanager
def downloading() -> Iterator[None]:
    """Give torchvision a timeout, which it lacks, and keep its progress off standard output."""
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_S)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        socket.setdefaulttimeout(usual_timeout)


@contextmanager
def downloading_data(name: str, advice: str, folder: str) -> Iterator[None]:
    """If the download fails, say where to put the data set by hand."""
    try:
        with downloading():
            yield
    except (OSError, RuntimeError) as error:
        cause = f"{name} is not on this machine, and downloading it failed ({error})"
        raise source_error(f"{cause}. {advice} in {where_to_put(folder)}") from None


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
            if archive.getinfo(f"{name}.npy").file_size > MAX_ARRAY_BYTES:
                cause = f"'{name}' is over the limit of {MAX_ARRAY_BYTES:,} bytes"
                raise source_error(cause, self._path)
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
                cause = (
                    f"'{name}' {cause}. If it is a dict of arrays, use numpy.savez(path, **{name})."
                    f" If it is one array, convert it with numpy.array({name}.tolist())"
                )
        raise source_error(cause, path) from None
