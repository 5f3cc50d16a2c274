"""The class of a protocol: ours by name, or a user's by `module:Class`."""

import importlib
import inspect
import sys
from collections.abc import Sequence
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from p2p_recon.errors import InputError
from p2p_recon.gossip.central import CentralClient
from p2p_recon.gossip.isolated import IsolatedPeer
from p2p_recon.gossip.ledger import LedgerPeer
from p2p_recon.gossip.naive import NaivePeer
from p2p_recon.gossip.peer import Peer

PROTOCOLS: dict[str, type[Peer]] = {
    "ledger": LedgerPeer,
    "central": CentralClient,
    "naive": NaivePeer,
    "isolated": IsolatedPeer,
}
_KEY = "gossip.protocol"


def protocol_class(given: str | type, folders: Sequence[Path] = ()) -> type[Peer]:
    """A module is looked for in `folders`, then in the current folder, then on Python's path."""
    if isinstance(given, str) and given in PROTOCOLS:
        return PROTOCOLS[given]
    found = _imported(given, [*folders, Path.cwd()]) if isinstance(given, str) else given
    if not (isinstance(found, type) and issubclass(found, Peer)):
        raise InputError(f"{given} is not a subclass of p2p_recon.Peer", key=_KEY)
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise InputError(f"{found.__name__} lacks the method {missing}", key=_KEY)
    return found


def _imported(given: str, folders: list[Path]) -> object:
    module_name, _, class_name = given.partition(":")
    if not all(part.isidentifier() for part in module_name.removesuffix(".py").split(".")):
        cause = f"'{module_name}' is not a module's name; write mine:Class for mine.py"
        raise InputError(cause, key=_KEY)
    try:
        module = _import_from(module_name.removesuffix(".py"), [str(each) for each in folders])
    except Exception as error:
        cause = f"can't import {module_name}: {type(error).__name__}: {error}"
        raise InputError(cause, key=_KEY) from error
    try:
        return reduce(getattr, class_name.split("."), module)
    except AttributeError:
        where = getattr(module, "__file__", module_name)
        raise InputError(f"{where} has no class {class_name}", key=_KEY) from None


def _import_from(name: str, folders: list[str]) -> ModuleType:
    importlib.invalidate_caches()
    nearby, loaded = PathFinder.find_spec(name, folders), sys.modules.get(name)
    # Two studies in one process may each have a mine.py.
    is_namesake = nearby and nearby.origin and nearby.origin != getattr(loaded, "__file__", None)
    if loaded and is_namesake and name != "__main__":
        del sys.modules[name]
    sys.path[:0] = folders
    try:
        return importlib.import_module(name)
    finally:
        for folder in folders:
            sys.path.remove(folder)
        if loaded:
            sys.modules[name] = loaded
