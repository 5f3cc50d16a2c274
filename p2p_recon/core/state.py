"""The one way to save and restore state: a class marks its attributes as `Saved[type]`.

pydantic turns the values into plain data by their types, and msgpack writes that. Nothing is
pickled. The attributes' names are part of the checkpoint's format.
"""

import inspect
from collections import deque
from functools import cache
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar, cast, get_args, get_origin

import msgpack
import numpy as np

T = TypeVar("T")
Saved: TypeAlias = Annotated[T, "saved"]
"""This marks an attribute for checkpoints, as in `seen: Saved[dict[int, set[int]]]`."""
State: TypeAlias = dict[str, Any]
"""A state is plain data: whatever msgpack can write, with text for keys."""

_ARRAY, _LONG_INTEGER, _GENERATOR = range(3)


class Stateful:
    """A stateful object's `Saved` attributes can be written out, and put back into a new one."""

    __slots__ = ()
    _saved_types: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        is_text = any("Saved[" in str(each) for each in inspect.get_annotations(cls).values())
        cls._saved_types = {
            name: kind
            for base in reversed(cls.__mro__[1:])
            for name, kind in vars(base).get("_saved_types", {}).items()
        }
        for name, kind in inspect.get_annotations(cls, eval_str=is_text).items():
            if "saved" in getattr(kind, "__metadata__", ()):
                if _is_vague(get_args(kind)[0]):
                    hint = "must say what it holds, as in Saved[dict[int, list[float]]]"
                    raise TypeError(f"{cls.__name__}.{name} {hint}")
                cls._saved_types[name] = kind

    def state(self) -> State | None:
        """Return the `Saved` attributes as plain data."""
        parts, names, adapter = _description_of(cast(Any, type(self)))
        given = tuple(getattr(self, name) for name in names)
        values = dict(zip(names, adapter.dump_python(given, warnings=False), strict=True))
        return state_of(**values, **{name: _state_of_part(getattr(self, name)) for name in parts})

    def restore(self, state: State) -> None:
        """Make a new object with the same setup carry on as the one that gave `state`."""
        parts, names, adapter = _description_of(cast(Any, type(self)))
        values = _unpack(state["saved"])
        for name in parts:
            _restore_part(getattr(self, name), values[name])
        checked = adapter.validate_python([values[name] for name in names], context=self)
        for name, value in zip(names, checked, strict=True):
            if isinstance(value, dict) and isinstance(old := getattr(self, name, None), dict):
                old.clear()  # Others may refer to it, and a defaultdict must stay one.
                old.update(value)
            else:
                setattr(self, name, value)


def state_of(**values: Any) -> State:
    """Return the state that has these plain values for its `Saved` attributes."""
    return {"saved": _pack(values)}


@cache
def _description_of(owner: Any) -> tuple[list[str], list[str], Any]:
    """Return the attributes that restore themselves, the others, and the others' adapter."""
    from pydantic import ConfigDict, TypeAdapter

    types = owner._saved_types
    parts = [name for name, kind in types.items() if _is_part(get_args(kind)[0])]
    names = [name for name in types if name not in parts]
    record: Any = tuple.__class_getitem__(tuple(types[name] for name in names))
    return parts, names, TypeAdapter(record, config=ConfigDict(arbitrary_types_allowed=True))


def _is_vague(kind: Any) -> bool:
    """Say whether a type omits its items' types, without which lists can't be told from tuples."""
    if get_origin(kind) is np.ndarray or get_origin(kind) is np.typing.NDArray:
        return False
    return kind in (Any, object, dict, list, set, tuple) or any(map(_is_vague, get_args(kind)))


def _is_part(kind: Any) -> bool:
    return hasattr(kind, "restore") or any(hasattr(each, "restore") for each in get_args(kind))


def _state_of_part(part: Any) -> Any:
    if isinstance(part, dict):
        return [each.state() for each in part.values()]
    return None if part is None else part.state()


def _restore_part(part: Any, state: Any) -> None:
    if isinstance(part, dict):
        for each, own in zip(part.values(), state, strict=True):
            each.restore(own)
    elif part is not None:
        part.restore(state)


def _pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=as_plain)
    return packed


def _unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, use_list=False, strict_map_key=False, ext_hook=_from_extension)


def as_plain(value: object) -> object:
    """Return what msgpack writes in place of a value that it doesn't know."""
    match value:
        case np.ndarray() if not value.dtype.hasobject:
            return msgpack.ExtType(_ARRAY, _pack((value.dtype.str, value.shape, value.tobytes())))
        case np.generic():
            return value.item()
        case set() | frozenset() | deque():
            return list(value)
        case int():
            size = value.bit_length() // 8 + 1
            return msgpack.ExtType(_LONG_INTEGER, value.to_bytes(size, signed=True))
        case np.random.Generator() if isinstance(value.bit_generator, np.random.PCG64):
            return msgpack.ExtType(_GENERATOR, _pack(value.bit_generator.state))
    raise TypeError(f"a checkpoint can't hold a {type(value).__name__}")


def _from_extension(code: int, packed: bytes) -> object:
    if code == _LONG_INTEGER:
        return int.from_bytes(packed, signed=True)
    if code == _GENERATOR:
        rng = np.random.default_rng(0)
        rng.bit_generator.state = _unpack(packed)
        return rng
    dtype, shape, content = _unpack(packed)
    return np.frombuffer(content, dtype).reshape(shape).copy()
