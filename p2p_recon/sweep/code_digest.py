"""Hashes of the code that decides a cell's result. Code counts as its files, or not at all.

A class that is handed over as an object may have been made, changed or closed over anything, so no
hash can stand for it.
"""

import ast
import builtins
import dataclasses
import importlib.util
import pickle
import struct
import sys
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace

import xxhash

from p2p_recon.core.plugins import Plugin
from p2p_recon.core.registry import Kind
from p2p_recon.core.user_code import is_users_file
from p2p_recon.scenario.finding import names_a_module

_OURS = __name__.partition(".")[0]


def own_digest() -> str:
    """Hash the source of p2p-recon itself, which a researcher may edit in a clone."""
    hasher = xxhash.xxh3_128()
    for path in _files_of(_OURS):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


def plugin_digest(
    kind: Kind, given: str | type, plugin: type, sources: Iterable[str], stale: Set[str]
) -> str | None:
    """Hash a plug-in that is loaded, or return None if its files don't tell what it does.

    `stale` has the user's top-level modules that may be older than their files.
    """
    if not isinstance(given, str):
        return None
    if given in kind.built_in:
        return ""
    roles = plugin, getattr(plugin, "aggregator", None) or Plugin
    homes = [given.partition(":")[0]] * names_a_module(given)
    homes += (at.__module__ for role in roles for at in role.__mro__ if issubclass(at, Plugin))
    return code_digest(plugin, homes, sources, stale)


def code_digest(
    code: object, homes: Iterable[str], sources: Iterable[str], stale: Set[str]
) -> str | None:
    """Hash a class or a function that comes from the modules `homes`."""
    homes = [*homes, *(path.partition("/")[0] for path in sorted(sources))]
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
        modules = [sys.modules[name] for name in sorted(sys.modules) if _is_within(name, names)]
        _ValueWriter(hasher, names).dump([code, *map(_attributes, modules)])
    except Exception:  # A user's values can refuse to be written in any way.
        return None
    return hasher.hexdigest()


class _ValueWriter(pickle.Pickler):
    """This hashes what imported modules hold, which may come from the environment or a file.

    Nothing is ever read back. Code itself is left out, since its files are hashed.
    """

    def __init__(self, hasher: xxhash.xxh3_128, modules: list[str]) -> None:
        super().__init__(SimpleNamespace(write=hasher.update))
        self._modules, self._seen = modules, set[object]()

    def persistent_id(self, value: object) -> object:
        match value:
            case set() | frozenset():
                return sorted(map(repr, value))
            case ModuleType():
                if (top := value.__name__.partition(".")[0]) not in self._modules and _is_users(
                    top
                ):
                    raise LookupError(f"no statement imports {top}, so its files aren't hashed")
                return value.__name__
            case type() | FunctionType() if value in self._seen or _is_installed(value):
                return value.__qualname__
            case type():
                self._seen.add(value)
                return [value.__bases__, _attributes(value)]
            case FunctionType():
                self._seen.add(value)
                closure = [cell.cell_contents for cell in value.__closure__ or ()]
                return [value.__qualname__, value.__defaults__, value.__kwdefaults__, closure]
            case staticmethod() | classmethod():
                return [value.__func__]
            case dataclasses.Field():
                return [value.name, repr(value.type), value.default, value.default_factory]
            case struct.Struct():
                return value.format
            case property():
                return [value.fget]
        is_handle = type(value).__module__ in ("_abc", "_io", "_thread")
        return (
            type(value).__name__ if is_handle or isinstance(value, MemberDescriptorType) else None
        )


def _attributes(holder: object) -> dict[str, object]:
    """Return attributes, less Python's own such as `__file__`, which change with the folder."""
    named = vars(holder).items()
    return {at: each for at, each in named if at[:2] != "__" or isinstance(each, FunctionType)}


def _is_installed(value: type | FunctionType) -> bool:
    """Say whether a class or function is installed. One made by `type()` only claims `abc`."""
    if isinstance(value, FunctionType):
        return not is_users_file(value.__code__.co_filename)
    home = sys.modules.get(value.__module__)
    is_there = home is builtins or hasattr(home, value.__qualname__.partition(".")[0])
    return is_there and not _is_users(value.__module__.partition(".")[0])


def _files_of(name: str) -> list[Path]:
    """List the source files of a top-level module, or of a whole package."""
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
    """Yield the top-level names that are imported, even by functions that haven't run yet."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
