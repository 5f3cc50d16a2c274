"""Letting torchvision download."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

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
