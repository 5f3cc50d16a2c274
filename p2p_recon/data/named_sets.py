"""Letting torchvision download."""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from p2p_recon.core.cache import cache_folder
from p2p_recon.core.errors import InputError
from p2p_recon.scenario.data import SOURCE_KEY

_DOWNLOAD_TIMEOUT_S = 20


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


DATA_VARIABLE = "P2P_RECON_DATA"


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


def download_failed(name: str, error: Exception, advice: str) -> InputError:
    cause = f"{name} is not on this machine, and downloading it failed ({error}). {advice}"
    return InputError(cause, key=SOURCE_KEY)
