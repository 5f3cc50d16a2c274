"""The class of a protocol: ours by name, or a user's by `module:Class`."""

import importlib
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.peer import Peer
from p2p_recon.core.user_code import importing_afresh, sources_under
from p2p_recon.protocols.central import CentralClient
from p2p_recon.protocols.flood import FloodPeer
from p2p_recon.protocols.isolated import IsolatedPeer
from p2p_recon.protocols.ledger import LedgerPeer
from p2p_recon.protocols.tables import AveragePeer, NaivePeer, PushSumPeer
from p2p_recon.protocols.thrifty.peer import ThriftyPeer

PROTOCOLS: dict[str, type[Peer]] = {
    "ledger": LedgerPeer,
    "thrifty": ThriftyPeer,
    "central": CentralClient,
    "flood": FloodPeer,
    "average": AveragePeer,
    "push-sum": PushSumPeer,
    "naive": NaivePeer,
    "isolated": IsolatedPeer,
}
_KEY = "gossip.protocol"


class Code(NamedTuple):
    kind: type[Peer]
    sources: dict[str, bytes]
    """The user's files that were read for it, by their relative paths."""


@contextmanager
def loaded_protocol(given: str | type, folders: Sequence[Path] = ()) -> Iterator[Code]:
    """A module is looked for in `folders`, then in the current folder, then on Python's path."""
    if not isinstance(given, str) or given in PROTOCOLS:
        yield Code(_checked(PROTOCOLS[given] if isinstance(given, str) else given), {})
        return
    folders = [*folders, Path.cwd()]
    with importing_afresh(folders):
        yield Code(_checked(_imported(given)), sources_under(folders))


def _checked(found: object) -> type[Peer]:
    if not (isinstance(found, type) and issubclass(found, Peer)):
        raise InputError(f"{found!r} is not a subclass of p2p_recon.Peer", key=_KEY)
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise InputError(f"{found.__name__} lacks the method {missing}", key=_KEY)
    return found


def _imported(given: str) -> object:
    module_name, colon, class_name = given.partition(":")
    module_name = module_name.removesuffix(".py")
    if not colon:
        cause = f"must be a protocol's name or module:Class; {suggest(given, PROTOCOLS)}"
        raise InputError(cause, key=_KEY)
    if not all(part.isidentifier() for part in module_name.split(".")):
        cause = f"'{module_name}' is not a module's name; write mine:Class for mine.py"
        raise InputError(cause, key=_KEY)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        cause = f"can't import {module_name}: {type(error).__name__}: {error}"
        raise InputError(cause, key=_KEY) from error
    try:
        return reduce(getattr, class_name.split("."), module)
    except AttributeError:
        cause = f"{getattr(module, '__file__', module_name)} has no class {class_name}"
        if module_name == "__main__" or "<locals>" in class_name:
            cause = f"{class_name} was defined in a script or a function; give the class again"
        raise InputError(cause, key=_KEY) from None
