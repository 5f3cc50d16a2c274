"""A user's targets: first as a grid of cells, whatever their form, and then as the task's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Ids, Integers
from p2p_recon.core.errors import InputError
from p2p_recon.core.tasks import LearningTask, Targets
from p2p_recon.data.archives import source_error
from p2p_recon.data.feature_tables import NO_NUMBER, Table, as_texts
from p2p_recon.data.inputs import as_array
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.in_memory import is_frame


class Cells(NamedTuple):
    values: NDArray[Any]
    """These are numbers or text, with a row for each example and a column for each of `names`."""
    names: list[Any]


def cells_of(columns: Mapping[str, Any], rows: int, where: str) -> Cells:
    """Join the columns that hold targets. A single one may hold several numbers in each row."""
    if len(columns) == 1 and is_frame(given := next(iter(columns.values()))):
        table = Table(given, where)
        columns = {name: table.column(name) for name in table.named_columns()}
    grids = [_grid(given, rows, f"{where}: {name!r}") for name, given in columns.items()]
    if any(grid.shape[1] > 1 for grid in grids):
        if len(grids) > 1:
            raise source_error("each of several columns of targets must have one in a row", where)
        return Cells(grids[0], list(range(grids[0].shape[1])))
    if any(grid.dtype.kind == "U" for grid in grids):
        grids = [as_texts(grid[:, 0])[:, None] for grid in grids]
    return Cells(np.hstack(grids), list(columns))


def _grid(given: Any, rows: int, what: str) -> NDArray[Any]:
    array = _of_rows(given) if isinstance(given, list | tuple) else as_array(given, what)
    if array.dtype.kind == "O" and array.ndim == 1:
        array = _of_rows(array.tolist())
    if array.ndim not in (1, 2) or len(array) != rows or not array.size:
        cause = f"must have the shape [{rows}] or [{rows}, targets], not {list(array.shape)}"
        raise source_error(f"{what} {cause}")
    if array.dtype.kind not in "biuf":
        array = as_texts(array.ravel())
    return array.reshape(rows, -1)


def _of_rows(given: Sequence[Any]) -> NDArray[Any]:
    """Rows that are sets, or that differ in length, list labels. Each becomes one text."""
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in given]
    sizes = {len(row) if isinstance(row, list | tuple) else None for row in rows}
    if len(sizes) > 1 or 0 in sizes or any(isinstance(row, set | frozenset) for row in rows):
        lists = (row if isinstance(row, list | tuple | set | frozenset) else [row] for row in rows)
        return np.array(["|".join(sorted(as_texts(np.array([*row], object)))) for row in lists])
    return np.array(rows)


def by_label_column(given: Any, settings: Data) -> dict[str, Any]:
    """Name the second of `(inputs, labels)` as `data.label_column` does."""
    if len(names := settings.label_columns) < 2:
        return {next(iter(names), "labels"): given}
    if is_frame(given):
        table = Table(given, "the targets")
        return {name: table.column(name) for name in table.named_columns()}
    if (array := as_array(given, "the targets")).shape[1:] != (len(names),):
        cause = f"names {len(names)} columns, but the targets have the shape {list(array.shape)}"
        raise InputError(cause, key="data.label_column")
    return dict(zip(names, array.T, strict=True))


def lacks_a_target(cells: NDArray[Any], task: LearningTask) -> NDArray[np.bool_]:
    """Mark the rows with a missing cell. An empty list of labels isn't missing."""
    if cells.dtype.kind != "U":
        return np.asarray(np.isnan(cells).any(axis=1))
    could_list_labels = not task.has_units and cells.shape[1] == 1
    marks = ["?"] if could_list_labels else list(NO_NUMBER)
    return np.asarray(np.isin(np.strings.lower(cells), marks).any(axis=1))


def read_targets(cells: Cells, task: LearningTask, place_of_first: Callable[[int], str]) -> Targets:
    def place(row: int, column: int) -> str:
        first, name = place_of_first(row), cells.names[column]
        if first.endswith(end := repr(cells.names[0])):
            return first.removesuffix(end) + repr(name)
        return f"{first}, column {name!r}" if len(cells.names) > 1 else first

    return task.read(*cells, place)


def strata_of(targets: Targets, task: LearningTask, ids: Ids) -> tuple[NDArray[Any], Integers]:
    """Return the strata's names, and each row's. The rows of one example are in its first's."""
    strata, names = task.strata(targets)
    _, firsts, examples = np.unique(ids, return_index=True, return_inverse=True)
    found, labels = np.unique(strata[firsts][examples], return_inverse=True)
    return np.array(names)[found], labels
