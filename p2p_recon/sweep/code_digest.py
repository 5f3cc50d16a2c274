"""A hash of a protocol's code, so that an edit never passes for the same protocol.

Code that is installed, or that was just read by its name, counts as its files. A class that a user
hands over may have no file, or be older than its file, so it counts as its bytecode and the values
that this refers to.
"""

import dis
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numpy as np
import xxhash

from p2p_recon.basics.user_code import is_users
from p2p_recon.gossip.peer import Peer
from p2p_recon.gossip.protocols import Code

_BOOKKEEPING = {"__dict__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def code_digest(code: Code) -> str:
    kinds = [base for kind in (code.kind, code.kind.aggregator) if kind for base in kind.__mro__]
    if code.sources:
        kinds = [kind for kind in kinds if _installed_home(kind)]
    hasher = xxhash.xxh3_128()
    for part in _parts([sorted(code.sources.items()), kinds], {}):
        hasher.update(part if isinstance(part, bytes) else part.encode(errors="backslashreplace"))
    return hasher.hexdigest()


def _parts(value: object, seen: dict[int, object]) -> Iterator[str | bytes]:
    if isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, set | frozenset):
        yield from _parts(tuple(sorted(value, key=repr)), seen)
    elif isinstance(value, tuple):
        yield f"({len(value)}"
        for item in value:
            yield from _parts(item, seen)
    elif isinstance(value, str | bytes | int | float | None):
        yield f"{value!r},"
    elif id(value) not in seen:
        seen[id(value)] = value  # Held, so that no other value gets its id.
        yield from _parts(_contents(value), seen)


def _contents(value: object) -> tuple[object, ...]:
    match value:
        case type() | FunctionType() | ModuleType():
            return getattr(value, "__qualname__", value.__name__), *_definition(value)
        case CodeType():
            return value.co_code, value.co_names, value.co_consts
        case staticmethod() | classmethod():
            return (value.__func__,)
        case property():
            return value.fget, value.fset
        case partial():
            return value.func, value.args, value.keywords
        case Mapping():
            return tuple(value.items())
        case list():
            return tuple(value)
    text, addresses = _ADDRESS.subn("", repr(value))
    return (text, type(value), getattr(value, "__dict__", None)) if addresses else (text,)


def _definition(value: type | FunctionType | ModuleType) -> tuple[object, ...]:
    if home := _installed_home(value):
        return _files_used_by(home) if isinstance(value, type) and issubclass(value, Peer) else ()
    if isinstance(value, ModuleType):
        return tuple(item for item in vars(value).items() if not item[0].startswith("__"))
    if isinstance(value, type):
        return value.__bases__, *(
            item for item in vars(value).items() if item[0] not in _BOOKKEEPING
        )
    used = [value.__globals__.get(name) for name in _globals_of(value.__code__)]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            used.append(cell.cell_contents)
    return value.__code__, value.__defaults__, value.__kwdefaults__, used


def _installed_home(value: type | FunctionType | ModuleType) -> ModuleType | None:
    home = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    return None if home is None or home.__name__ == "__main__" or is_users(home) else home


def _files_used_by(module: ModuleType) -> tuple[bytes, ...]:
    """Its own, and those of the modules of its package that it draws on."""
    found, package = [module], module.__name__.partition(".")[0]
    for each in found:
        values = list(vars(each).values())
        tables = [at for name, at in vars(each).items() if type(at) is dict and name[:2] != "__"]
        for value in (*values, *(value for table in tables for value in table.values())):
            home = inspect.getmodule(value) if callable(value) or inspect.ismodule(value) else None
            if home and home not in found and home.__name__.startswith(f"{package}."):
                found.append(home)
    files = (getattr(each, "__file__", None) for each in found)
    return tuple(Path(file).read_bytes() for file in files if file)


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)
