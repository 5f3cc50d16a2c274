"""Finding a named data set on this machine, and reading its files from a folder or a zip."""

import os
import socket
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path, PurePosixPath

from p2p_recon.basics.cache import cache_folder
from p2p_recon.basics.errors import InputError

DATA_VARIABLE = "P2P_RECON_DATA"
_DOWNLOAD_TIMEOUT_S = 20


def find_data(folders: Sequence[str], names: Sequence[str]) -> Path | None:
    """The first of these names in these folders of $P2P_RECON_DATA, or else of the cache."""
    roots = [cache_folder()]
    if given := os.environ.get(DATA_VARIABLE):
        roots.insert(0, Path(given).expanduser())
    candidates = (root / folder / name for root in roots for folder in folders for name in names)
    return next((path for path in candidates if path.exists()), None)


def where_to_put(folder: str) -> str:
    root = os.environ.get(DATA_VARIABLE)
    return f"{root}/{folder}" if root else f"DIR/{folder} and set {DATA_VARIABLE}=DIR"


def read_files(
    path: Path, is_wanted: Callable[[PurePosixPath], bool], max_zip_bytes: int
) -> dict[PurePosixPath, bytes]:
    """By their paths inside the folder or the zip, without what file managers leave there."""

    def is_kept(name: PurePosixPath) -> bool:
        is_litter = any(part.startswith((".", "__MACOSX")) for part in name.parts)
        return not is_litter and is_wanted(name)

    try:
        if path.is_dir():
            names = (PurePosixPath(each.relative_to(path).as_posix()) for each in files_in(path))
            return {name: (path / name).read_bytes() for name in names if is_kept(name)}
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_zip_bytes:
                raise zipfile.BadZipFile(f"it unpacks to over the limit of {max_zip_bytes:,} bytes")
            members = {PurePosixPath(name.replace("\\", "/")): name for name in archive.namelist()}
            return {name: archive.read(raw) for name, raw in members.items() if is_kept(name)}
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} can't be read: {error}", key="data.source") from None


def download_failed(name: str, error: Exception, advice: str) -> InputError:
    cause = f"{name} is not on this machine, and downloading it failed ({error}). {advice}"
    return InputError(cause, key="data.source")


@contextmanager
def downloading() -> Iterator[None]:
    """torchvision sets no timeout, so it would wait for ever; and it talks on standard output."""
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_S)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        socket.setdefaulttimeout(usual_timeout)


def files_in(folder: Path) -> Iterator[Path]:
    """Links to folders are followed, but into no folder twice."""
    visited: set[Path] = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(root).resolve()) in visited:
            folders.clear()
        else:
            visited.add(real)
            yield from (Path(root, name) for name in files)
