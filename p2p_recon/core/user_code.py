"""A user's own modules: reading them afresh, and telling them from what is installed."""

import importlib
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_HOMES = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
_SEARCHED: list[Path] = []


@contextmanager
def importing_afresh(folders: Sequence[Path]) -> Iterator[None]:
    """Make imports look in these folders first, and read their files again.

    So an edit takes effect, and two studies can each have a mine.py. Afterwards the program has the
    modules that it had before.
    """
    earlier, wrote_bytecode = _with_packages(modules_under(folders)), sys.dont_write_bytecode
    for name in earlier:
        del sys.modules[name]
    sys.path[:0], sys.dont_write_bytecode = map(str, folders), True
    _SEARCHED[:0] = folders
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in _with_packages(modules_under(folders)):
            del sys.modules[name]
        sys.modules.update(earlier)
        for folder in folders:
            sys.path.remove(str(folder))
            _SEARCHED.remove(folder)
        sys.dont_write_bytecode = wrote_bytecode


def searched_folders() -> list[Path]:
    """List the folders that `importing_afresh` has put on Python's path at this moment."""
    return list(_SEARCHED)


def sources_under(folders: Sequence[Path]) -> dict[str, bytes]:
    """Read the modules loaded from these folders, keyed by their paths relative to the folder."""
    return {
        relative_path(name, path): path.read_bytes()
        for name, module in modules_under(folders).items()
        if (path := _source_file(module))
    }


def relative_path(name: str, path: Path) -> str:
    """Return the path of a module's file from the folder that it is imported from."""
    depth = name.count(".") + (2 if path.stem == "__init__" else 1)
    return "/".join(path.parts[-depth:])


def folder_of(name: str) -> Path | None:
    """Return the folder that a loaded module was imported from, unless it is installed."""
    top = sys.modules.get(name.partition(".")[0])
    if source := _source_file(top):
        return source.parents[hasattr(top, "__path__")]
    if source := _source_file(module := sys.modules.get(name)):  # Its package has no __init__.py.
        return source.parents[name.count(".") + hasattr(module, "__path__")]
    return Path.cwd() if name == "__main__" else None  # A notebook has no file.


def loaded_outside(folders: Sequence[Path]) -> set[str]:
    """Return the user's loaded top-level modules that `importing_afresh` would keep."""
    loaded = {name for name, module in list(sys.modules.items()) if _source_file(module)}
    return {name.partition(".")[0] for name in loaded - modules_under(folders).keys()}


def is_users_file(path: str | Path) -> bool:
    """Say whether a file belongs to neither Python, an installed package, nor p2p-recon."""
    if "-packages" in str(path):
        return False
    return not any(map(Path(path).is_relative_to, _HOMES))


def modules_under(folders: Sequence[Path]) -> dict[str, ModuleType]:
    return {
        name: module
        for name, module in list(sys.modules.items())
        if not name.endswith("main__")
        and (path := _source_file(module))
        and any(map(path.is_relative_to, folders))
    }


def _with_packages(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Add packages without an __init__.py, which would go on handing out their old modules."""
    above = {name.rsplit(".", cuts)[0] for name in modules for cuts in range(name.count(".") + 1)}
    loaded = {name: sys.modules[name] for name in above & sys.modules.keys()}
    return modules | {
        name: package for name, package in loaded.items() if not getattr(package, "__file__", None)
    }


def _source_file(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return None
    return Path(file) if is_users_file(file) else None
