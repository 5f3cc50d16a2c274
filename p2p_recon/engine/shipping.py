"""Sending a user's code to other processes, which may have none of its files.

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

from p2p_recon.core.errors import InputError
from p2p_recon.core.user_code import (
    SentModules,
    folder_of,
    imports_of,
    is_users_file,
    modules_under,
    searched_folders,
    sources_reached,
)
from p2p_recon.scenario.fields import as_list
from p2p_recon.scenario.options import Chosen

# A dataclass that is sent by value would get a copy of this marker, and seem to have more defaults.
copyreg.pickle(
    type(dataclasses.MISSING), lambda _: (pkgutil.resolve_name, ("dataclasses:MISSING",))
)


@contextmanager
def sending_code(
    cloudpickle: Any, plugins: Iterable[Chosen], others: Iterable[object]
) -> Iterator[SentModules]:
    """Make `cloudpickle` send these plug-ins' and objects' code, and yield what that imports.

    The library is an argument, since Ray has a copy of its own.
    """
    given = (part for each in plugins for part in (each.kind, *each.code().values()))
    chosen = (part for each in given for part in as_list(each) if callable(part))
    parts = {id(part): part for part in (*chosen, *others)}.values()
    homes = {home for each in _definitions(cloudpickle, parts) for home in _homes(each)}
    beside = [folder for home in sorted(homes) if (folder := folder_of(home))]
    loaded = {name for name, module in modules_under(beside).items() if module.__name__ == name}
    with _by_value(cloudpickle, loaded):
        met = _definitions(cloudpickle, parts)
        imported = {name for each in met for name in _late_imports(each)}
    folders = list(dict.fromkeys([*searched_folders(), *beside]))
    sources = sources_reached(imported, folders)
    with _by_value(cloudpickle, loaded - sources.keys()):
        yield SentModules(sources, folders)


def unsendable(error: Exception) -> InputError:
    """Word a failure to pickle. Ray wraps its cause in a report of many lines."""
    return InputError(
        "a plug-in, a model or a Dataset with a random transform can't be pickled for other "
        f"processes: {error.__cause__ or error}; use local",
        key="runtime.engine",
    )


def _definitions(cloudpickle: Any, parts: Iterable[object]) -> list[type | FunctionType]:
    """Return the classes and functions that cloudpickle would meet as it pickles these."""
    met = []

    class Watcher(cloudpickle.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            if isinstance(value, type | FunctionType):
                met.append(value)
            return super().reducer_override(value)

    for part in parts:
        with suppress(Exception):  # What can't be pickled is reported when it is sent.
            Watcher(SimpleNamespace(write=lambda _: None)).dump(part)
    return met


def _homes(defined: type | FunctionType) -> list[str]:
    """Name the modules of a definition, and of a class's bases and aggregator."""
    aggregator = getattr(defined, "aggregator", None) or defined
    kin = defined, aggregator, *getattr(defined, "__mro__", ())
    return [home for each in kin if isinstance(home := getattr(each, "__module__", None), str)]


def _late_imports(defined: type | FunctionType) -> Iterable[str]:
    """Name the modules that a function imports as it runs, if it is a user's."""
    if not isinstance(defined, FunctionType) or not is_users_file(defined.__code__.co_filename):
        return ()
    return imports_of(defined.__code__, defined.__globals__.get("__package__") or "")


@contextmanager
def _by_value(cloudpickle: Any, names: set[str]) -> Iterator[None]:
    modules = [sys.modules[name] for name in names - cloudpickle.list_registry_pickle_by_value()]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
