"""Which modules are a user's own files, which no other process can be trusted to find."""

import sys
import sysconfig
from pathlib import Path
from types import ModuleType


def own_modules(kind: type) -> list[ModuleType]:
    """The loaded modules in and under the folder of this class's source, unless it is installed."""
    top = sys.modules.get(kind.__module__.partition(".")[0])
    source = source_file(top)
    if top is None or (source is None and top.__name__ != "__main__"):
        return []
    folder = source.parent if source else Path.cwd()  # A notebook has no file.
    if hasattr(top, "__path__"):
        folder = folder.parent
    modules = list(sys.modules.values())
    return [each for each in modules if (path := source_file(each)) and path.is_relative_to(folder)]


def source_file(module: ModuleType | None) -> Path | None:
    """None for a module of Python, of an installed package, or of p2p-recon."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return None
    path = Path(file)
    is_installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    homes = Path(__file__).parent, Path(sysconfig.get_path("stdlib"))
    return None if is_installed or any(map(path.is_relative_to, homes)) else path
