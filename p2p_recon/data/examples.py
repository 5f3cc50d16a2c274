"""A user's own examples, a row each: in memory, or in a file of arrays or a table.

Every such source becomes `Examples`, whose optional columns say how to split the rows, who holds
them, which domain they are of, and when they are seen.
"""

import bisect
import io
import itertools
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Columns, Integers
from p2p_recon.core.errors import InputError
from p2p_recon.core.parts import shape_of
from p2p_recon.core.streams import digest
from p2p_recon.data.archives import source_error
from p2p_recon.data.encoding import Categories, recoded
from p2p_recon.data.items import RandomRows
from p2p_recon.data.targets import by_label_column
from p2p_recon.scenario.data import Data

MAX_STORED_BYTES = 200_000_000
"""A run folder keeps a copy of data from Python up to this size."""


@dataclass(frozen=True, eq=False)
class Examples:
    title: str
    inputs: NDArray[Any]
    columns: Columns
    """The `label` column holds integers or text. The others hold text, empty if missing.

    For a task with targets, `label` is a grid of numbers or text that is still to be read.
    """
    place: Callable[[int, str], str]
    """This says where a row's cell in one of `columns` is, for a message."""
    features: list[str] | None = None
    notes: tuple[str, ...] = ()
    has_one_unit: bool = False
    """This is true of inputs that the source calls embeddings, and of bytes."""
    random: tuple[RandomRows, ...] = ()
    categories: Categories = field(default_factory=dict)
    """Each of these features is a place in its list. A missing cell of any feature is NaN."""
    header: list[str] | None = None
    """This is the `Encoding.header` of a table that has none of its own."""
    target_names: list[Any] | None = None

    @property
    def stored_categories(self) -> dict[str, NDArray[Any]]:
        return {"category_names": np.array(json.dumps(self.categories))} if self.categories else {}

    def only(self, rows: Integers, note: str) -> "Examples":
        return replace(
            self,
            inputs=self.inputs[rows],
            columns={role: column[rows] for role, column in self.columns.items()},
            place=lambda row, role: self.place(int(rows[row]), role),
            notes=(*self.notes, note),
        )

    def as_npz(self, settings: Data) -> bytes | None:
        """Return a file that gives the same run, unless the data is too large or is random."""
        if self.random:
            return None
        name = {"images": "images", "tensors": "inputs"}.get(settings.kind_of_inputs, "features")
        if name == "features" and (self.has_one_unit or not settings.standardise):
            name = "embeddings"
        arrays = {name: self.inputs} | self.columns
        arrays |= by_label_column(arrays.pop("label"), settings)
        arrays |= {"target_names": np.array(self.target_names)} if self.target_names else {}
        if settings.id_column:
            arrays[settings.id_column] = arrays.pop("id")
        arrays |= {"feature_names": np.array(self.features)} if self.features else {}
        arrays |= self.stored_categories
        if sum(each.nbytes for each in arrays.values()) > MAX_STORED_BYTES:
            return None
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        return content.getvalue()

    @property
    def digest(self) -> str:
        features = np.array(self.features or "")
        arrays = {"inputs": self.inputs, "features": features}
        return digest(arrays | self.columns | self.stored_categories)


def joined(parts: dict[str, Examples], role: str) -> Examples:
    """Join some sets, whose keys become the column `role`."""
    first, *others = sets = list(parts.values())
    for other in others:
        one, two = (each.features or shape_of(each.inputs) for each in (first, other))
        if first.inputs.shape[1:] != other.inputs.shape[1:] or one != two:
            cause = f"{first.title} has the inputs {one!s:.99}, and {other.title} {two!s:.99}"
            raise source_error(cause)
        if first.target_names != other.target_names:
            cause = f"{first.title} has the targets {first.target_names!s:.99}"
            raise source_error(f"{cause}, and {other.title} {other.target_names!s:.99}")
        if unlike := sorted(first.categories.keys() ^ other.categories.keys()):
            cause = f"{unlike[0]!r} holds text in only one of {first.title} and {other.title}"
            raise InputError(f"{cause}; list the columns by name", key="data.categories")
    sizes = [len(each.inputs) for each in sets]
    starts = [0, *itertools.accumulate(sizes[:-1])]
    columns = {}
    for name in dict.fromkeys(name for each in sets for name in each.columns):
        pieces = [each.columns.get(name, np.full(len(each.inputs), "")) for each in sets]
        columns[name] = np.concatenate(pieces)
    columns[role] = np.repeat(list(parts), sizes)

    def place(row: int, role: str) -> str:
        number = bisect.bisect(starts, row) - 1
        part = sets[number]
        return part.place(row - starts[number], role if role in part.columns else "label")

    random = tuple(
        rows._replace(first=start + rows.first)
        for start, each in zip(starts, sets, strict=True)
        for rows in each.random
    )
    known = {
        name: sorted({text for each in sets for text in each.categories[name]})
        for name in first.categories
    }
    names = first.features or []
    inputs = np.concatenate([recoded(each.inputs, names, each.categories, known) for each in sets])
    return replace(
        first, inputs=inputs, columns=columns, place=place, random=random, categories=known
    )
