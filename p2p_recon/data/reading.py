"""From `data.source`, which is a file of rows or data from Python, to `Examples`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from p2p_recon.core.units import counted
from p2p_recon.data.archives import source_error
from p2p_recon.data.examples import Examples, joined
from p2p_recon.data.feature_tables import Table
from p2p_recon.data.features import (
    name_of_inputs,
    of_arrays,
    of_table,
    without_labels,
    without_row_numbers,
)
from p2p_recon.data.items import RandomRows, read_items
from p2p_recon.data.row_files import open_rows
from p2p_recon.data.targets import by_label_column
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.formats import Format, arrays_by_split, format_of
from p2p_recon.scenario.in_memory import (
    PYTHON,
    InMemory,
    Parts,
    is_frame,
    is_inputs_and_labels,
    is_pair,
    parts_of,
)
from p2p_recon.scenario.peeking import column_names


def read_examples(settings: Data) -> Examples:
    source = settings.source
    if isinstance(source, InMemory):
        columns = settings.label_column, settings.id_column, settings.ignore_columns
        cells = settings.features, settings.categories, settings.missing
        key = type(settings), columns, cells, settings.image_size, settings.inputs, settings.task
        if key not in source.converted:
            examples = _of_object(source.given, settings, f"the {source[len(PYTHON) :]}")
            examples = _with_notes(replace(examples, title="data from Python"), settings)
            # A train and a test set are joined first, since their rows' numbers often run on.
            source.converted[key] = without_row_numbers(examples, settings)
        return cast(Examples, source.converted[key])
    if source.startswith(PYTHON):
        cause = f"was a {source[len(PYTHON) :]} in Python, which this folder has no copy of"
        raise source_error(f"{cause}; give the same data again, as data.source")
    examples = _with_notes(_of_file(Path(source), settings), settings)
    return without_row_numbers(examples, settings)


def clients_in(settings: Data) -> set[str]:
    """Return the clients that the data names. Only a table that has any is read for this."""
    if not isinstance(settings.source, InMemory) and _format(settings) not in ("leaf", "arff"):
        names = column_names(settings.source)
        if not any(name.lower().startswith("client") for name in names):
            return set()
    return set(np.unique(read_examples(settings).columns.get("client", [])).tolist()) - {""}


def _format(settings: Data) -> Format:
    if settings.format != "auto":
        return settings.format
    return format_of(Path(settings.source)) or "csv"


def _of_file(path: Path, settings: Data) -> Examples:
    known = [*filter(None, [*settings.label_columns, settings.id_column]), *settings.ignore_columns]
    rows = open_rows(path, kind := _format(settings), settings.header, known)
    if isinstance(rows, Table):
        return of_table(rows, settings, path.name)
    if by_split := arrays_by_split(rows):
        parts = {}
        for split, names in by_split.items():
            arrays = {plain: rows[name] for plain, name in names.items()}
            parts[split] = of_arrays(arrays, settings, path.name, f"{path}, {split}")
        return joined(parts, "split")
    examples = of_arrays(rows, settings, path.name, str(path))
    if kind == "libsvm" and path.with_name(f"{path.name}.t").exists():
        note = f"{path.name}.t isn't read; to test on it, give a folder of just the two files"
        return replace(examples, notes=(*examples.notes, note))
    return examples


def _of_object(given: Any, settings: Data, title: str, within: str = "") -> Examples:
    """Read data from Python. `within` is the role of the parts that this is one of."""
    if is_frame(given):
        return of_table(Table(given, title), settings, title)
    if parts := parts_of(given, within):
        if settings.learning_task and _may_be_items(given):
            raise source_error(
                f"{title} could hold an example or a client in each pair. For examples, give "
                "(inputs, targets) as two arrays. For clients, give dict(enumerate(pairs))"
            )
        return _of_parts(parts, settings, title if within else "")
    if isinstance(given, Mapping):
        return of_arrays({str(name): each for name, each in given.items()}, settings, title, title)
    if is_inputs_and_labels(given):
        arrays = {"inputs": given[0], **by_label_column(given[1], settings)}
        series_name = getattr(given[1], "name", None) if settings.learning_task else None
        return without_labels(of_arrays(arrays, settings, title, title), settings, series_name)
    if hasattr(given, "dtype") or not (hasattr(given, "__getitem__") or hasattr(given, "__iter__")):
        wanted = "a dict of arrays with their labels, a data frame, a Dataset, or a train and test"
        raise source_error(f"must be a name, a path, {wanted} pair, not a {type(given).__name__}")
    source, columns, is_random = read_items(given, title)
    examples = of_arrays(columns, settings, title, title)
    if not (is_random and settings.redraws):
        return examples
    return replace(examples, random=(RandomRows(0, source, name_of_inputs(columns)),))


def _may_be_items(given: Any) -> bool:
    """An image of 3 channels with 3 targets looks like a client with 3 rows."""
    if not isinstance(given, list) or not all(map(is_pair, given)):
        return False
    shapes = {tuple(getattr(labels, "shape", ())) for _, labels in given}
    return len(shapes) == 1 and len(shape := shapes.pop()) == 1 and shape[0] < len(given)


def _of_parts(parts: Parts, settings: Data, whole: str) -> Examples:
    if parts.is_ambiguous:
        raise source_error(
            "these two sets could be two clients, or a train and a test set. For two clients, give "
            "dict(enumerate(sets)). Otherwise give {'train': sets[0], 'test': sets[1]}"
        )
    read = {}
    for name, each in parts.sets.items():
        title = f"the data of client {name}" if parts.role == "client" else f"the {name} set"
        read[name] = _of_object(
            each, settings, f"{title} in {whole}" if whole else title, parts.role
        )
        if parts.role == "split" and name != "train":
            read[name] = replace(read[name], random=())
    return joined(read, parts.role)


def _with_notes(examples: Examples, settings: Data) -> Examples:
    notes = []
    if examples.categories:
        notes.append(f"{', '.join(map(repr, examples.categories)):.200} one-hot encoded")
    if settings.missing in ("mean", "median") and examples.inputs.dtype.kind == "f":
        gaps = np.isnan(examples.inputs).reshape(len(examples.inputs), -1)
        if count := int(gaps[~gaps.all(axis=1)].sum()):
            notes.append(f"{counted(count, 'missing cell')} filled from the training rows")
    return replace(examples, notes=(*examples.notes, *(f"{examples.title}: {n}" for n in notes)))
