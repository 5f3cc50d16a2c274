"""Hashes of the code that decides a cell's result. Code counts as its files, or not at all.

A class that is handed over as an object may have been made, changed or closed over anything, so no
hash can stand for it.
"""

import ast
import importlib.util
import json
import sys
from collections.abc import Iterator, Set
from pathlib import Path

import numpy as np
import xxhash

from p2p_recon.basics.user_code import is_users_file
from p2p_recon.gossip.peer import Peer
from p2p_recon.gossip.protocols import PROTOCOLS

_OURS = __name__.partition(".")[0]


def own_digest() -> str:
    """Of p2p-recon itself, which a researcher may edit in a clone."""
    hasher = xxhash.xxh3_128()
    for path in _files_of(_OURS):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


def protocol_digest(given: str | type, kind: type[Peer], stale: Set[str]) -> str | None:
    """Of a protocol that is loaded, or None if its files don't tell what it does.

    `stale` has the user's top-level modules that may be older than their files.
    """
    if not isinstance(given, str):
        return None
    if given in PROTOCOLS:
        return ""
    kinds = [base for each in (kind, kind.aggregator or kind) for base in each.__mro__]
    homes = [given.partition(":")[0], *(at.__module__ for at in kinds if issubclass(at, Peer))]
    names = list(dict.fromkeys(home.partition(".")[0] for home in homes))
    hasher = xxhash.xxh3_128()
    try:
        for name in names:
            if name in stale or name == "__main__":
                return None
            for path in _files_of(name) if name != _OURS else ():
                hasher.update(xxhash.xxh3_128_digest(source := path.read_bytes()))
                if is_users_file(path):
                    imported = (at for at in _imports(source) if at not in names)
                    names += sorted({at for at in imported if at == "__main__" or _is_users(at)})
        # These may have come from the environment, or from a file of settings.
        modules = [sys.modules[name] for name in sorted(sys.modules) if _is_within(name, names)]
        holders = *modules, *(at for at in kinds if not at.__module__.startswith(f"{_OURS}."))
        values = [{at: v for at, v in vars(each).items() if at[:2] != "__"} for each in holders]
        hasher.update(json.dumps(values, default=_as_plain, skipkeys=True).encode())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    return hasher.hexdigest()


def _files_of(name: str) -> list[Path]:
    """Those of a top-level module, or of a whole package."""
    if (spec := importlib.util.find_spec(name)) is None:
        return []
    if spec.submodule_search_locations:
        folders = map(Path, spec.submodule_search_locations)
        return [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    return [Path(spec.origin)] if spec.has_location and spec.origin else []


def _is_users(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations:
        return any(map(is_users_file, spec.submodule_search_locations))
    return bool(spec and spec.has_location and is_users_file(str(spec.origin)))


def _is_within(module: str, names: list[str]) -> bool:
    return (top := module.partition(".")[0]) in names and _is_users(top)


def _imports(source: bytes) -> Iterator[str]:
    """Top-level names, also of the imports inside functions, which haven't run yet."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _as_plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else None
