"""Sources that give one item at a time, as a torch `Dataset` does, and their random transforms."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Ids, Integers
from p2p_recon.core.global_seeds import seeded_globally
from p2p_recon.core.parts import shape_of, with_tokens_gathered
from p2p_recon.data.archives import source_error
from p2p_recon.data.inputs import inputs_as
from p2p_recon.scenario.fields import as_list
from p2p_recon.scenario.in_memory import is_loader

_READ_TWICE = 8
"""This many items are read again, to find a transform that has a generator of its own."""


class RandomRows(NamedTuple):
    """These rows come from a source that gives other inputs each time."""

    first: int
    source: Any
    key: str
    """This picks the input from an item that is a dict."""

    def input(self, row: int) -> Any:
        item = self.source[row - self.first]
        return with_tokens_gathered(item)[self.key] if isinstance(item, Mapping) else item[0]


def _without_loader(loader: Any, title: str) -> Any:
    """Return the items that a `DataLoader` goes through. Its order and batches play no part."""
    from torch.utils import data

    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    whole = data.SequentialSampler, data.RandomSampler
    if loader.collate_fn is not data.default_collate:
        cause = "has its own collate_fn, or no batch_size"
    elif isinstance(sampler, data.SubsetRandomSampler | list | range):
        return data.Subset(loader.dataset, list(map(int, getattr(sampler, "indices", sampler))))
    elif isinstance(sampler, whole) or _is_a_stream(loader.dataset):
        return loader.dataset
    else:
        cause = f"has a {type(sampler).__name__}"
    raise source_error(f"{title} {cause}, which can't be followed; give a Dataset of its items")


def _is_a_stream(source: Any) -> bool:
    kinds = {kind.__name__ for kind in type(source).__mro__}
    return "IterableDataset" in kinds or not hasattr(source, "__len__")


def read_items(given: Any, title: str) -> tuple[Any, dict[str, list[Any]], bool]:
    """Return the items' source, the items as columns, and whether a fresh draw would differ."""
    source = _without_loader(given, title) if is_loader(given) else given
    with seeded_globally(0) as global_state:
        before = global_state()
        is_stream = _is_a_stream(source)
        items = list(source) if is_stream else [source[row] for row in range(len(source))]
        is_random = not (is_stream or isinstance(source, list | tuple)) and (
            global_state() != before or _differs_when_read_again(source, items)
        )
    if not items or not all(isinstance(item, Mapping) or len(as_list(item)) == 2 for item in items):
        advice = "an input of several parts is a tuple or a dict, as in ((a, b), label)"
        raise source_error(f"{title} must give pairs of an input and a label, or dicts; {advice}")
    if isinstance(items[0], Mapping):
        items = list(map(with_tokens_gathered, items))
        return source, {name: [item[name] for item in items] for name in items[0]}, is_random
    inputs, labels = map(list, zip(*items, strict=True))
    return source, {"inputs": inputs, "labels": labels}, is_random


def _differs_when_read_again(source: Any, items: list[Any]) -> bool:
    def content(item: Any) -> list[bytes]:
        if isinstance(item, Mapping | list | tuple):
            parts = item.values() if isinstance(item, Mapping) else item
            return [each for part in parts for each in content(part)]
        array = item.detach().cpu().float() if hasattr(item, "detach") else item
        return [np.asarray(array).tobytes()] if hasattr(array, "size") else []

    firsts = enumerate(items[:_READ_TWICE])
    return any(content(source[row]) != content(item) for row, item in firsts)


class Redrawer:
    """This is the `Redraw` of a data set that has random rows."""

    def __init__(
        self, parts: Sequence[RandomRows], ids: Ids, rows: Integers, kind: str, side: int
    ) -> None:
        """`rows` has the source's row of each id. `kind` and `side` are those of the inputs."""
        self._parts, self._kind, self._side = parts, kind, side
        self._ids, firsts = np.unique(ids, return_index=True)
        self._rows = rows[firsts]

    def __call__(self, inputs: NDArray[Any], ids: Ids, seed: int) -> NDArray[Any]:
        places = self._ids.searchsorted(ids).clip(max=len(self._ids) - 1)
        rows, fresh = np.where(self._ids[places] == ids, self._rows[places], -1), inputs.copy()
        with seeded_globally(seed):
            for part in self._parts:
                if (is_own := (part.first <= rows) & (rows < part.first + len(part.source))).any():
                    given = list(map(part.input, rows[is_own].tolist()))
                    drawn, _ = inputs_as(self._kind, given, "a new draw", "inputs", self._side)
                    old, new = shape_of(inputs), shape_of(drawn)
                    is_grey = isinstance(new, list) and new[1:] == old[1:] and new < old
                    if new != old and not is_grey:
                        raise source_error(f"its transform gave the shape {old}, and then {new}")
                    fresh[is_own] = drawn
        return fresh
