"""The modules that a user's code may yet import: finding them unrun, and importing them elsewhere.

An import inside a method has not happened when a run starts, so `sys.modules` doesn't show it.
"""

import dis
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from p2p_recon.core.user_code import importing_afresh, is_users_file, modules_under


class Source(NamedTuple):
    path: Path
    text: bytes


def imports_of(code: CodeType, package: str) -> Iterator[str]:
    """Yield every name that this code, or a function within it, might import as a module."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names = []
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            name = "." * level.argval + step.argval
            prefix = f"{name}." if step.argval else name
            names += [name, *(prefix + member for member in members.argval or ())]
    if {"import_module", "__import__"} & {*code.co_names}:
        names += [text for text in code.co_consts if isinstance(text, str)]
    for name in names:
        with suppress(ImportError):  # A relative name may reach above its package.
            yield importlib.util.resolve_name(name, package)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from imports_of(inner, package)


def sources_reached(names: Iterable[str], folders: Sequence[Path]) -> dict[str, Source]:
    """Read those of these modules that lie in the folders, and all there that they import."""
    found: dict[str, Source] = {}
    waiting, seen = list(names), set[str]()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        spec = _spec_of(name, folders)
        if spec and spec.origin and spec.origin.endswith(".py"):
            # A broken module is reported by its import, which may never happen.
            with suppress(OSError, SyntaxError, ValueError):
                found[name] = source = Source(Path(spec.origin), Path(spec.origin).read_bytes())
                waiting += imports_of(compile(source.text, spec.origin, "exec"), spec.parent or "")
    return found


def sources_used(folders: Sequence[Path]) -> dict[str, bytes]:
    """Read the folders' loaded modules and all that they may import, by their relative paths."""
    return {
        "/".join(path.parts[-name.count(".") - 1 - (path.stem == "__init__") :]): text
        for name, (path, text) in sorted(sources_reached(modules_under(folders), folders).items())
    }


def _spec_of(name: str, folders: Sequence[Path]) -> ModuleSpec | None:
    """Find a user's module as `import` would, but without running the packages above it."""
    parent, _, last = name.rpartition(".")
    if not last.isidentifier() or last == "__main__":
        return None
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    elif not parent:
        spec = importlib.util.find_spec(name)
    elif (above := _spec_of(parent, folders)) and above.submodule_search_locations:
        places = list(above.submodule_search_locations)
        # It is found by its last part, since a namespace package would look for its parent.
        if spec := PathFinder.find_spec(last, places):
            spec.name = name
            if spec.submodule_search_locations is not None:
                spec.submodule_search_locations = [str(Path(place, last)) for place in places]
    else:
        return None
    if not isinstance(spec, ModuleSpec):
        return None
    paths = map(Path, [spec.origin] if spec.origin else spec.submodule_search_locations or ())
    is_users = any(is_users_file(path) and any(map(path.is_relative_to, folders)) for path in paths)
    return spec if is_users else None


class SentModules(SourceLoader):
    """These modules can be imported by a process that has none of their files."""

    def __init__(self, sources: dict[str, Source], folders: Sequence[Path]) -> None:
        self.sources, self._folders = sources, folders

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Serve imports from the sources, and then from the folders, if this machine has them."""
        if not self._folders:
            yield
            return
        with importing_afresh(self._folders):
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in self.sources:
            return importlib.util.spec_from_loader(name, self)
        for inner, source in self.sources.items():
            if inner.startswith(f"{name}."):  # This is a package without an __init__.py.
                depth = inner.count(".") - name.count(".") - (source.path.stem != "__init__")
                spec = ModuleSpec(name, None)
                spec.submodule_search_locations = [str(source.path.parents[depth])]
                return spec
        return None

    def get_filename(self, fullname: str) -> str:
        return str(self.sources[fullname].path)

    def get_data(self, path: str) -> bytes:
        texts = dict(self.sources.values())
        return texts[Path(path)] if Path(path) in texts else Path(path).read_bytes()
