"""A hash of a protocol's code, so that an edit never passes for the same protocol."""

import dis
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

import numpy as np
import xxhash

from p2p_recon.gossip.peer import Peer
from p2p_recon.gossip.protocols import Code
from p2p_recon.user_code import is_users, sources_used_by

_BOOKKEEPING = {"__dict__", "__doc__", "__firstlineno__", "__weakref__", "_abc_impl"}


def code_digest(code: Code) -> str:
    hasher = xxhash.xxh3_128()
    for _, source in sorted(code.sources.items()):
        hasher.update(source)
    for part in _parts([code.kind, code.kind.aggregator], set()):
        hasher.update(part if isinstance(part, bytes) else part.encode())
    return hasher.hexdigest()


def _parts(value: object, seen: set[int]) -> Iterator[str | bytes]:
    """What a value is made of.

    What can be imported counts as its files. What a script, a notebook or a function defines has no
    file to itself, so it counts as its bytecode and the values that this refers to. A value that
    prints with its address differs in each process, which errs towards running a cell again.
    """
    if isinstance(value, type | FunctionType | ModuleType):
        if id(value) not in seen:
            seen.add(id(value))
            yield from _definition(value, seen)
    elif isinstance(value, CodeType):
        yield value.co_code
        yield from _parts([value.co_names, value.co_consts], seen)
    elif isinstance(value, staticmethod | classmethod):
        yield from _parts(value.__func__, seen)
    elif isinstance(value, property):
        yield from _parts([value.fget, value.fset], seen)
    elif isinstance(value, Mapping):
        yield from _parts(list(value.items()), seen)
    elif isinstance(value, set | frozenset):
        yield from _parts(sorted(value, key=repr), seen)
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}"
        for item in value:
            yield from _parts(item, seen)
    else:
        yield value.tobytes() if isinstance(value, np.ndarray) else f"{value!r},"


def _definition(value: type | FunctionType | ModuleType, seen: set[int]) -> Iterator[str | bytes]:
    name = getattr(value, "__qualname__", value.__name__)
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    yield name
    if isinstance(value, type):
        yield from _parts(value.__bases__, seen)
    if module and module.__name__ != "__main__" and "<locals>" not in name:
        if is_users(module) or (isinstance(value, type) and issubclass(value, Peer)):
            yield from sources_used_by(module)
    elif isinstance(value, type):
        yield from _parts({k: v for k, v in vars(value).items() if k not in _BOOKKEEPING}, seen)
    elif isinstance(value, FunctionType):
        used = [value.__globals__.get(each) for each in _globals_of(value.__code__)]
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, value.__kwdefaults__
        yield from _parts([value.__code__, defaults, used, held], seen)


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)
