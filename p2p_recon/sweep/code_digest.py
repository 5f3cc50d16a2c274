"""The source files that decide a cell's result. Code counts as its files, or not at all.

A class that is handed over as an object may have been made, changed or closed over anything, so no
file can stand for it.
"""

import ast
import importlib.util
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

import xxhash

from p2p_recon.core.plugins import Plugin
from p2p_recon.core.user_code import is_users_file

_OURS = __name__.partition(".")[0]
_IMPORTERS = {"import_module", "__import__"}
_LOADERS = _IMPORTERS | {"exec", "run_module", "run_path", "spec_from_file_location"}
"""These can run code that no import statement names."""


def own_digest() -> str:
    """Hash the source of p2p-recon itself, which a researcher may edit in a clone."""
    return xxhash.xxh3_128_hexdigest("".join(map(file_digest, _files_of(_OURS))).encode())


def file_digest(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.name.encode() + path.read_bytes())


def plugin_modules(plugin: type) -> list[str]:
    """List the modules of a plug-in, of its aggregator, and of their bases."""
    roles = plugin, getattr(plugin, "aggregator", None) or Plugin
    return [base.__module__ for role in roles for base in role.__mro__ if issubclass(base, Plugin)]


def files_behind(modules: Iterable[str], stale: Set[str]) -> list[Path] | None:
    """List the files of these modules' packages, and of all the user's that they may import.

    Return None if files don't tell what the code does. `stale` has the user's top-level modules
    that may be older than their files.
    """
    names = list(dict.fromkeys(module.partition(".")[0] for module in modules))
    files = []
    try:
        for name in names:  # The list grows as imports are found.
            if name in stale or name == "__main__":
                return None
            own = [] if name == _OURS else _files_of(name)
            imported = {each for path in filter(is_users_file, own) for each in _imports(path)}
            names += sorted(filter(_is_users, imported - {*names, ""}))
            files += own
    except (ImportError, OSError, SyntaxError, ValueError):
        return None
    return files


def _files_of(name: str) -> list[Path]:
    """List the source files of a top-level module, or of a whole package."""
    if (spec := importlib.util.find_spec(name)) is None:
        return []
    if spec.submodule_search_locations:
        folders = map(Path, spec.submodule_search_locations)
        return [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    return [Path(spec.origin)] if spec.has_location and spec.origin else []


def _is_users(name: str) -> bool:
    if name == "__main__":
        return True
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations:
        return any(map(is_users_file, spec.submodule_search_locations))
    return bool(spec and spec.has_location and is_users_file(str(spec.origin)))


def _imports(path: Path) -> Iterator[str]:
    """Yield the top-level names that are imported, even by functions that haven't run yet."""
    understood = set()
    for node in ast.walk(ast.parse(path.read_bytes())):  # A call comes before its function.
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name.partition(".")[0] for alias in aliases)
            case ast.ImportFrom(module=str(module), level=0):
                yield module.partition(".")[0]
            case ast.Call(function, [ast.Constant(str(module)), *_]):
                if _name_of(function) in _IMPORTERS:
                    understood.add(function)
                    yield module.partition(".")[0]
            case _ if _name_of(node) in _LOADERS and node not in understood:
                raise ImportError(f"only running {path} would tell what it imports")


def _name_of(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.alias(name, asname=str()):
            return name
    return None
