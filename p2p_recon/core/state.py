"""The one way to save and restore state: a class marks its attributes as `Saved[type]`.

pydantic turns the values into plain data by their types, and msgpack writes that. Nothing is
pickled. The attributes' names are part of the checkpoint's format.
"""

import inspect
import sys
from collections import deque
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar, cast, get_args, get_origin

import msgpack
import numpy as np

from p2p_recon.migrations.earlier_names import with_todays_names

T = TypeVar("T")
Saved: TypeAlias = Annotated[T, "saved"]
"""This marks an attribute for checkpoints, as in `seen: Saved[dict[int, set[int]]]`."""
State: TypeAlias = dict[str, Any]
"""A state is plain data: whatever msgpack can write, with text for keys."""

_ARRAY, _LONG_INTEGER, _GENERATOR = range(3)
_MUTABLE = list, dict, set, deque, bytearray, np.ndarray, np.random.Generator


class Stateful:
    """This is the base of a helper object, whose `Saved` attributes a checkpoint holds.

    Its owner declares it as `Saved[Helper]`, and makes it in `__init__`. It is restored in place.
    """

    __slots__ = ()
    _saved_types: ClassVar[dict[str, Any]] = {}
    _declared: ClassVar[set[str]]

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        marked = {
            name: kind for base in reversed(cls.__mro__) for name, kind in _saved_in(base).items()
        }
        for name, kind in marked.items():
            if _is_vague(get_args(kind)[0]):
                hint = "must say what it holds, as in Saved[dict[int, list[float]]]"
                raise TypeError(f"{cls.__name__}.{name} {hint}")
            if isinstance(getattr(cls, name, None), _MUTABLE):
                hint = "would be shared by all clients; give it its value in __init__"
                raise TypeError(f"{cls.__name__}.{name} {hint}")
        cls._saved_types = marked
        cls._declared = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}

    def state(self) -> State | None:
        """Return the `Saved` attributes as plain data."""
        parts, names, adapter = _description_of(cast(Any, type(self)))
        given = tuple(getattr(self, name) for name in names)
        values = dict(zip(names, adapter.dump_python(given, warnings=False), strict=True))
        return state_of(**values, **{name: _state_of_part(getattr(self, name)) for name in parts})

    def restore(self, state: State) -> None:
        """Make a new object with the same setup carry on as the one that gave `state`.

        An attribute that is newer than the state keeps its value from `__init__`.
        """
        values = with_todays_names(_unpack(state["saved"]), self._saved_types)
        lacking = frozenset(self._saved_types.keys() - values.keys())
        parts, names, adapter = _description_of(cast(Any, type(self)), lacking)
        for name in parts:
            _restore_part(getattr(self, name), values[name])
        checked = adapter.validate_python([values[name] for name in names], context=self)
        for name, value in zip(names, checked, strict=True):
            old = getattr(self, name, None)
            if isinstance(value, dict) and isinstance(old, dict):
                old.clear()  # Others may refer to it, and a defaultdict must stay one.
                old.update(value)
            elif isinstance(value, deque) and isinstance(old, deque):
                setattr(self, name, deque(value, old.maxlen))
            else:
                setattr(self, name, value)


def saved_state(owner: Stateful) -> State | None:
    """Return an object's state, even if it has an attribute of its own that is called `state`."""
    return type(owner).state(owner)


def check_declared(owner: Stateful) -> None:
    """Refuse an attribute of which the class doesn't say whether it is saved."""
    kind = type(owner)
    for name in sorted(vars(owner).keys() - kind._declared):
        if not isinstance(getattr(kind, name, None), cached_property):
            raise TypeError(f"{kind.__name__}.{name} isn't declared, as Saved[...] or not")


def check_restoring(new: Stateful, state: State) -> None:
    """Refuse a state that a new object from the same setup can't take back."""
    kind = type(new)
    try:
        new.restore(state)
    except ValueError as error:
        places = [each["loc"][0] for each in getattr(error, "errors", list)()]
        parts, names, _ = _description_of(cast(Any, kind))
        what = f"{names[places[0]]} doesn't hold" if places else f"{'/'.join(parts)} can't restore"
        raise TypeError(f"{kind.__name__}.{what} what its Saved[...] type says") from None


def _saved_in(base: type) -> dict[str, Any]:
    """Return the `Saved` annotations of one class, which may be text and use an alias."""
    scope, found = getattr(sys.modules.get(base.__module__), "__dict__", {}), {}
    for name, kind in inspect.get_annotations(base).items():
        alone = type(base.__name__, (), {"__annotations__": {name: kind}})
        try:
            (kind,) = inspect.get_annotations(
                alone, globals=scope, locals=vars(base), eval_str=True
            ).values()
        except Exception:
            if "Saved[" in str(kind):  # Other annotations may name what only type checkers see.
                raise
        if "saved" in getattr(kind, "__metadata__", ()):
            found[name] = kind
    return found


def state_of(**values: Any) -> State:
    """Return the state that has these plain values for its `Saved` attributes."""
    return {"saved": _pack(values)}


@cache
def _description_of(
    owner: Any, lacking: frozenset[str] = frozenset()
) -> tuple[list[str], list[str], Any]:
    """Return the attributes that restore themselves, the others, and the others' adapter."""
    from pydantic import ConfigDict, TypeAdapter

    types = {name: kind for name, kind in owner._saved_types.items() if name not in lacking}
    parts = [name for name, kind in types.items() if _is_part(get_args(kind)[0])]
    names = [name for name in types if name not in parts]
    record: Any = tuple.__class_getitem__(tuple(types[name] for name in names))
    return parts, names, TypeAdapter(record, config=ConfigDict(arbitrary_types_allowed=True))


def _is_vague(kind: Any) -> bool:
    """Say whether a type omits its items' types, without which lists can't be told from tuples."""
    if get_origin(kind) is np.ndarray or get_origin(kind) is np.typing.NDArray:
        return False
    if not (inner := get_args(kind)):
        return (get_origin(kind) or kind) in (Any, object, dict, list, set, frozenset, deque, tuple)
    return any(map(_is_vague, inner))


def _is_part(kind: Any) -> bool:
    return hasattr(kind, "restore") or any(hasattr(each, "restore") for each in get_args(kind))


def _state_of_part(part: Any) -> Any:
    if isinstance(part, dict):
        return [saved_state(each) for each in part.values()]
    return None if part is None else saved_state(part)


def _restore_part(part: Any, state: Any) -> None:
    if isinstance(part, dict):
        for each, own in zip(part.values(), state, strict=True):
            each.restore(own)
    elif part is not None:
        part.restore(state)


def _pack(value: object) -> bytes:
    return cast(bytes, msgpack.packb(value, default=as_plain))


def _unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, use_list=False, strict_map_key=False, ext_hook=_from_extension)


def as_plain(value: object) -> object:
    """Return what msgpack writes in place of a value that it doesn't know."""
    match value:
        case np.ndarray() if not value.dtype.hasobject:
            dtype = value.dtype.descr if value.dtype.names else value.dtype.str
            return msgpack.ExtType(_ARRAY, _pack((dtype, value.shape, value.tobytes())))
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
    dtype = dtype if isinstance(dtype, str) else list(dtype)
    return np.frombuffer(content, dtype).reshape(shape).copy()
