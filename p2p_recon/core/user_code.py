"""A user's own modules: reading them afresh, and telling them from what is installed."""

import importlib
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


@contextmanager
def importing_afresh(folders: Sequence[Path]) -> Iterator[None]:
    """Make imports look in these folders first, and read their files again.

    So an edit takes effect, and two studies can each have a mine.py. Afterwards the program has the
    modules that it had before.
    """
    earlier, wrote_bytecode = _modules_under(folders), sys.dont_write_bytecode
    for name in earlier:
        del sys.modules[name]
    sys.path[:0], sys.dont_write_bytecode = map(str, folders), True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in _modules_under(folders):
            del sys.modules[name]
        sys.modules.update(earlier)
        for folder in folders:
            sys.path.remove(str(folder))
        sys.dont_write_bytecode = wrote_bytecode


def sources_under(folders: Sequence[Path]) -> dict[str, bytes]:
    """Read the modules loaded from these folders, keyed by their paths relative to the folder."""
    return {
        "/".join(path.parts[-name.count(".") - 1 - (path.stem == "__init__") :]): path.read_bytes()
        for name, module in _modules_under(folders).items()
        if (path := _source_file(module))
    }


def modules_beside(kind: type) -> list[str]:
    """List the loaded modules under the folder of this class's source, unless it is installed."""
    top = sys.modules.get(kind.__module__.partition(".")[0])
    if source := _source_file(top):
        folder = source.parents[hasattr(top, "__path__")]
    elif kind.__module__ == "__main__" or _source_file(sys.modules.get(kind.__module__)):
        folder = Path.cwd()  # A notebook has no file, and nor has a package without __init__.py.
    else:
        return []
    return list(_modules_under([folder]))


def loaded_outside(folders: Sequence[Path]) -> set[str]:
    """Return the user's loaded top-level modules that `importing_afresh` would keep."""
    loaded = {name for name, module in list(sys.modules.items()) if _source_file(module)}
    return {name.partition(".")[0] for name in loaded - _modules_under(folders).keys()}


def is_users_file(path: str | Path) -> bool:
    """Say whether a file belongs to neither Python, an installed package, nor p2p-recon."""
    if "-packages" in str(path):
        return False
    homes = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    return not any(map(Path(path).is_relative_to, homes))


def _modules_under(folders: Sequence[Path]) -> dict[str, ModuleType]:
    return {
        name: module
        for name, module in list(sys.modules.items())
        if not name.endswith("main__")
        and (path := _source_file(module))
        and any(map(path.is_relative_to, folders))
    }


def _source_file(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return None
    return Path(file) if is_users_file(file) else None
