"""Data that is given from Python, and how it is divided among clients and splits."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

from p2p_recon.scenario.formats import INPUT_NAMES, SPLIT_OF, arrays_by_split

PYTHON = "python:"


class InMemory(str):
    """Data that is given from Python. As text, it is what a stored scenario calls that."""

    given: Any
    converted: dict[object, Any]
    """This keeps the data once it has been read, since a `Dataset` is slow to go through."""

    def __new__(cls, given: Any) -> Self:
        source = super().__new__(cls, f"{PYTHON}{type(given).__name__}")
        source.given, source.converted = given, {}
        return source

    @cached_property
    def as_train_and_test(self) -> "InMemory":
        """Return the data with a list of two sets taken as a train and a test set."""
        parts = parts_of(self.given) if isinstance(self.given, list) else None
        return InMemory(tuple(self.given)) if parts and parts.is_ambiguous else self

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        """A sweep's workers are sent the data once, and not with each scenario."""
        return str, (str(self),)


def as_source(given: Any) -> Any:
    if isinstance(given, os.PathLike):
        return os.fspath(given)
    return given if isinstance(given, str | int | float | None) else InMemory(given)


def is_frame(given: object) -> bool:
    return hasattr(given, "columns")


def names_in_frame(frame: Any) -> list[str]:
    return list(map(str, getattr(frame, "column_names", None) or frame.columns))


def is_pair(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2


def is_loader(given: object) -> bool:
    return hasattr(given, "batch_sampler") and hasattr(given, "dataset")


def is_inputs_and_labels(given: Any) -> bool:
    """Tell `(inputs, labels)` from a train set and a test set."""
    if not is_pair(given) or hasattr(given[1], "dtype"):
        return is_pair(given)
    if is_frame(given[1]):
        features, others = (
            set(names_in_frame(each)) if is_frame(each) else set() for each in given
        )
        has_targets = (features or hasattr(given[0], "dtype")) and features.isdisjoint(others)
        return len(others) == 1 or bool(has_targets and given[0].shape[0] == len(given[1]))
    first = next(iter(given[1]), 0) if isinstance(given[1], list) else ()
    return not (isinstance(first, tuple | Mapping) or _is_a_part(first))


def _is_a_data_set(given: object) -> bool:
    is_plain = isinstance(given, list | tuple | Mapping | str | bytes) or hasattr(given, "dtype")
    return is_frame(given) or is_loader(given) or (hasattr(given, "__getitem__") and not is_plain)


def _is_a_part(given: Any) -> bool:
    """Tell a client's data, or a split's, from one item or one array."""
    if isinstance(given, list | tuple) and given:
        if is_pair(given) and len(getattr(given[0], "shape", ())) > 1:
            inputs, labels = given
            rows = (len(labels),) if isinstance(labels, list) else getattr(labels, "shape", ())[:1]
            if inputs.shape[0] > 1 and tuple(rows) == (inputs.shape[0],):
                return True
        ends = given[0], given[-1]
        is_items = isinstance(given, list) and all(isinstance(end, tuple | Mapping) for end in ends)
        return is_items or all(map(_is_a_part, ends))
    return _is_a_data_set(given)


class Parts(NamedTuple):
    role: str
    """This is `client` or `split`."""
    sets: dict[str, Any]
    is_ambiguous: bool = False
    """If true, two sets could be two clients as well as a train and a test set."""


def parts_of(given: Any, within: str = "") -> Parts | None:
    """Return the clients' or the splits' own sets, or None for a single set.

    `within` is the role of the parts that `given` is itself one of.
    """
    if isinstance(given, Mapping):
        return _named_parts({str(name): each for name, each in given.items()})
    if not isinstance(given, list | tuple) or not given or is_inputs_and_labels(given):
        return None
    clients = Parts("client", {str(number): each for number, each in enumerate(given)})
    if not is_pair(given) or within == "split":
        return clients if all(map(_is_a_part, given)) else None
    splits = Parts("split", dict(zip(("train", "test"), given, strict=True)))
    inner = [each for each in given if isinstance(each, list | tuple | Mapping) and parts_of(each)]
    if within or not all(is_pair(each) for each in inner):
        return splits
    if len(inner) == 2 and all(isinstance(each, tuple) for each in inner):
        return clients._replace(is_ambiguous=isinstance(given, tuple))
    # `random_split` gives a list of two for either purpose.
    return splits._replace(is_ambiguous=isinstance(given, list))


def _named_parts(given: dict[str, Any]) -> Parts | None:
    if found := arrays_by_split(given):
        sets = {
            split: {plain: given[name] for plain, name in found[split].items()} for split in found
        }
        return Parts("split", sets)
    if len({SPLIT_OF.get(name.lower()) for name in given} - {None}) == len(given) > 0:
        return Parts("split", {SPLIT_OF[name.lower()]: each for name, each in given.items()})
    if not given or any(is_frame(given[name]) for name in given if name.lower() in INPUT_NAMES):
        return None
    is_set = (
        _is_a_part(each) or isinstance(each, Mapping) or (isinstance(each, tuple) and is_pair(each))
        for each in given.values()
    )
    return Parts("client", given) if all(is_set) else None
