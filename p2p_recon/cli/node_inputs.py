"""From the files that a command names to a node's inputs and their labels.

Tables are read here, so that their libraries never take up the node's memory.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.progress import Progress
from p2p_recon.data.archives import ArraysInFile, list_files
from p2p_recon.data.columns import as_column, as_labels, roles_among
from p2p_recon.data.examples import Examples
from p2p_recon.data.feature_tables import Table
from p2p_recon.data.features import choose_columns, without_row_numbers
from p2p_recon.data.new_inputs import as_array, holds_array
from p2p_recon.data.photos.decoding import is_image
from p2p_recon.data.row_files import open_rows
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.formats import SPLIT_OF, format_of
from p2p_recon.scenario.loading import RawScenario, parse_overrides

_TABLE_KEYS = "data.header", "data.label_column", "data.ignore_columns", "data.features"


class Batch(NamedTuple):
    inputs: Any
    """This is a list of images' paths, or an array of rows."""
    labels: list[Any] | None
    file: Path | None = None
    """The rows came from this file."""
    columns: Sequence[str] = ()
    """These are the features' names, if the file has any."""


def read_batches(
    paths: Sequence[Path], overrides: Sequence[str], *, to_learn: bool = False, label: Any = None
) -> list[Batch]:
    """Return a batch for each file of rows, and one for all the images."""
    for key, _ in (changes := parse_overrides(overrides)):
        if key not in _TABLE_KEYS:
            raise InputError(f"--set {key}: is no key of a table; {suggest(key, _TABLE_KEYS)}")
    needs_labels = to_learn and label is None
    batches: list[Batch] = []
    images: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if path.is_dir() or not (holds_array(path) or format_of(path)):
            images += _images_at(path, needs_labels)
            continue
        settings = RawScenario().changed([("data.source", "rows.csv"), *changes], "").checked().data
        rows, features, columns = _rows_in(path, settings, needs_labels)
        labels = _labels(path, columns["label"]) if needs_labels else np.full(len(rows), label)
        if to_learn and "split" in columns:
            splits = [SPLIT_OF.get(str(cell).lower()) for cell in columns["split"]]
            is_kept = np.array([split not in ("val", "test") for split in splits])
            rows, labels = rows[is_kept], labels[is_kept]
            Progress().note(f"Note: {path}: its test and val rows are left out")
        batches.append(Batch(rows, labels.tolist() if to_learn else None, path, features))
    if images:
        names = [path.absolute().parent.name if needs_labels else label for path in images]
        batches.append(Batch(images, names if to_learn else None))
    return batches


def _labels(path: Path, column: Any) -> Any:
    return as_labels(column, lambda row: f"{path}: the label of row {row}")


def _images_at(path: Path, needs_labels: bool) -> Iterator[Path]:
    if not path.is_dir():
        if needs_labels:
            raise InputError(f"{path}: give --label, or a folder that is named for its class")
        yield path
        return
    if not (names := sorted(list_files(path, is_image))):
        raise InputError(f"{path}: a folder with no image")
    if needs_labels and {len(name.parts) for name in names} not in ({1}, {2}):
        cause = "has images at several depths, or below the folders in it, so its classes are"
        raise InputError(f"{path} {cause} unclear; name each class's folder, or give --label")
    # A folder such as `..` has its name only once it is resolved.
    yield from ((path.resolve() if path.name == ".." else path) / name for name in names)


def _rows_in(
    path: Path, settings: Data, needs_labels: bool
) -> tuple[Any, list[str], dict[str, Any]]:
    """Return the rows, their features' names, and the other columns by their roles."""
    if holds_array(path):
        rows = as_array(path, "embeddings")[0]
        arrays: Any = ArraysInFile(path) if path.suffix.lower() == ".npz" else {}
        roles = roles_among(list(arrays), settings, str(path))
        if rows.ndim < 2:
            rows = rows.reshape(1, -1)
        if needs_labels and "label" not in roles:
            raise InputError(f"{path}: has no array called 'labels'; save one, or give --label")
        named = roles.items()
        return (
            rows,
            [],
            {role: as_column(arrays[key], len(rows), str(path), key) for role, key in named},
        )
    known = [*settings.label_columns, *settings.ignore_columns]
    table = open_rows(path, format_of(path) or "csv", settings.header, known)
    if not isinstance(table, Table):
        raise InputError(f"{path}: a node reads rows from CSV, Parquet, ARFF, .npy and .npz files")
    label = roles_among(table.header, settings, str(path)).get("label", table.usual_label)
    is_axis = label in ("y", "Y") and not {"x", "X"}.isdisjoint(table.header)
    has_label = needs_labels or bool(settings.label_column or (label and not is_axis))
    names, roles, notes = choose_columns(table, settings, path.name, has_label=has_label)
    if has_label and not needs_labels:
        notes += (f"{path.name}: {roles['label']!r} is left out, as a column of labels",)
    names, rows = table.features(names)
    examples = Examples(path.name, rows, {}, lambda row, role: table.place(row), names, notes)
    examples = without_row_numbers(examples, settings)
    for note in examples.notes:
        Progress().note(f"Note: {note}")
    # A column of whole vectors gives its name to every feature.
    is_named = table.has_header and len(set(names)) == len(names)
    features = list(examples.features or ()) if is_named else []
    return examples.inputs, features, {role: table.labels(name) for role, name in roles.items()}
