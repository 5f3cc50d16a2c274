"""Sending a user's code to Ray's workers, which may have none of its files.

Classes and functions travel by value, as the driver has them. A module that one of them imports
while it runs travels as source, with all that it imports. No module travels in both ways, since a
worker would then have two of each of its classes.
"""

import copyreg
import dataclasses
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import ray.cloudpickle

from p2p_recon.core.user_code import folder_of, modules_under, searched_folders
from p2p_recon.core.user_imports import SentModules, imports_of, sources_reached
from p2p_recon.scenario.plugins import Chosen

_CLOUDPICKLE: Any = ray.cloudpickle

# A dataclass that is sent by value would get a copy of this marker, and seem to have more defaults.
copyreg.pickle(
    type(dataclasses.MISSING), lambda _: (pkgutil.resolve_name, ("dataclasses:MISSING",))
)


@contextmanager
def sending_code(plugins: Iterable[Chosen]) -> Iterator[SentModules]:
    """Make Ray send these plug-ins' code within this context, and yield what that code imports."""
    parts = {id(part): part for each in plugins for part in (each.kind, *each.code().values())}
    homes = {defined.__module__ for part in parts.values() for defined in _definitions(part)}
    beside = [folder for home in sorted(homes) if (folder := folder_of(home))]
    loaded = {name for name, module in modules_under(beside).items() if module.__name__ == name}
    with _by_value(loaded):
        imported = {name for part in parts.values() for name in _imported_by(part)}
    folders = list(dict.fromkeys([*searched_folders(), *beside]))
    sources = sources_reached(imported, folders)
    while rest := (_in_packages_of(sources, loaded) - sources.keys() - imported):
        sources = sources_reached(imported := imported | rest, folders)
    with _by_value(loaded - sources.keys()):
        yield SentModules(sources, folders)


def _definitions(part: Any) -> Iterator[Any]:
    """Yield the classes and functions that a plug-in or a model is made of."""
    part = getattr(part, "func", part)
    if isinstance(part, type):
        yield from (*part.__mro__, getattr(part, "aggregator", None) or part)
    elif isinstance(part, FunctionType):
        yield part
    else:
        yield from map(type, getattr(part, "modules", lambda: [part])())


def _in_packages_of(members: Iterable[str], names: set[str]) -> set[str]:
    packages = {member.partition(".")[0] for member in members}
    return {name for name in names if name.partition(".")[0] in packages}


@contextmanager
def _by_value(names: set[str]) -> Iterator[None]:
    modules = [sys.modules[name] for name in names - _CLOUDPICKLE.list_registry_pickle_by_value()]
    for module in modules:
        _CLOUDPICKLE.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            _CLOUDPICKLE.unregister_pickle_by_value(module)


def _imported_by(part: object) -> set[str]:
    """Return the names that are imported within the functions that would travel with this."""
    names: set[str] = set()

    class Watcher(_CLOUDPICKLE.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            reduced = super().reducer_override(value)
            if isinstance(value, FunctionType) and reduced is not NotImplemented:
                names.update(imports_of(value.__code__, value.__globals__.get("__package__") or ""))
            return reduced

    with suppress(Exception):  # What can't be pickled is reported when it is sent.
        Watcher(SimpleNamespace(write=lambda _: None)).dump(part)
    return names
