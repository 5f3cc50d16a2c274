"""From one table or one set of arrays to `Examples`: which columns are features, and which not."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.errors import InputError
from p2p_recon.core.parts import with_tokens_gathered
from p2p_recon.data.archives import ArraysInFile, source_error
from p2p_recon.data.columns import (
    NAMES_ROWS,
    as_column,
    checked,
    label_names,
    numbers_rows,
    roles_among,
)
from p2p_recon.data.encoding import Categories, coded
from p2p_recon.data.examples import Examples
from p2p_recon.data.feature_tables import Table, as_names, as_texts, column_named
from p2p_recon.data.inputs import as_array, inputs_as
from p2p_recon.data.targets import cells_of, lacks_a_target
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.formats import INPUT_NAMES
from p2p_recon.scenario.in_memory import is_frame

_ROW_NUMBERS = "numbers or names of the rows; data.id_column makes rows of one id one example, and"


def without_row_numbers(examples: Examples, settings: Data) -> Examples:
    def is_one(name: str, column: NDArray[Any]) -> bool:
        return name not in examples.categories and numbers_rows(name, column)

    return _without(examples, settings, is_one, _ROW_NUMBERS)


def without_labels(examples: Examples, settings: Data, series_name: object) -> Examples:
    """A frame that is given beside its own labels often has them still.

    A series keeps its column's name through a transform, such as a logarithm.
    """
    labels = examples.columns["label"]
    copies = np.atleast_2d((labels.astype(np.float32) if labels.dtype.kind == "f" else labels).T)

    def is_a_copy(name: str, column: NDArray[Any]) -> bool:
        # Unrelated frames share the numbers that pandas gives to columns with no name.
        if name in (series_name, *(examples.target_names or ())) and not name.isdecimal():
            return True
        if name in examples.categories:
            texts = np.array([*examples.categories[name], ""])
            texts = texts[np.nan_to_num(column, nan=-1).astype(int)]
            return any(np.array_equal(texts, as_texts(each)) for each in copies)
        is_numeric = copies.dtype.kind != "U"
        return is_numeric and any(np.array_equal(column, each, equal_nan=True) for each in copies)

    return _without(examples, settings, is_a_copy, "a copy of the labels;")


def _without(
    examples: Examples, settings: Data, is_one: Callable[[str, NDArray[Any]], bool], why: str
) -> Examples:
    """Leave out the features whose name and values `is_one` picks, unless that is all of them."""
    if settings.features == "all" or len(names := examples.features or []) < 2:
        return examples
    columns = zip(names, examples.inputs.T, strict=True)
    is_out = np.array([is_one(name, each) for name, each in columns])
    if is_out.all() or not is_out.any():
        return examples
    note = _left_out(examples.title, list(itertools.compress(names, is_out)), why)
    kept = list(itertools.compress(names, ~is_out))
    return replace(
        examples,
        inputs=np.ascontiguousarray(examples.inputs[:, ~is_out]),
        features=kept,
        categories={name: texts for name, texts in examples.categories.items() if name in kept},
        notes=(*examples.notes, note),
    )


def _left_out(title: str, names: list[str], why: str) -> str:
    shown = ", ".join(map(repr, names))
    return f"{title}: {shown} left out, as {why} data.features: all keeps every column"


def _check_id_column(roles: dict[str, str], names: list[str], settings: Data, title: str) -> None:
    if settings.id_column and "id" not in roles:
        names = [name for name in names if name not in settings.ignore_columns]
        column_named(settings.id_column, names, title, "data.id_column")


def choose_columns(
    table: Table, settings: Data, title: str, *, has_label: bool
) -> tuple[list[str], dict[str, str], tuple[str, ...]]:
    """Return a table's features, its other columns by their roles, and notes."""
    header, where = table.header, table.title
    # Beside a frame of features, a name may be that of one of the other arrays.
    known = set(map(str.lower, header))
    ignored = [name for name in settings.ignore_columns if has_label or name.lower() in known]
    left_out = [column_named(name, header, where, "data.ignore_columns") for name in ignored]
    names = [name for name in header if name not in ("", *left_out)]
    roles = roles_among(names, settings, where, has_label=has_label)
    notes = list(table.notes)
    if has_label and "label" not in roles:
        if (last := table.usual_label) is None or last not in names or last in roles.values():
            cause = f"{where}: set data.label_column to the column of labels, among {header!r:.200}"
            raise InputError(cause, key="data.label_column")
        roles["label"] = last
        notes.append(f"{title}: the last column, {last!r}, is taken for the labels")
    if has_label:
        _check_id_column(roles, names, settings, where)
    names = [name for name in names if name not in roles.values()]
    if used := [repr(name) for name in roles.values() if name not in label_names(roles)]:
        notes.append(f"{title}: {', '.join(used)} obeyed, and not among the features")
    if settings.features == "all":
        indexes = table.own_index
    elif indexes := [name for name in names if name in table.index or NAMES_ROWS.fullmatch(name)]:
        notes.append(_left_out(title, indexes, _ROW_NUMBERS))
    return [name for name in names if name not in indexes], roles, tuple(notes)


def _features(
    table: Table, names: list[str], settings: Data
) -> tuple[list[str], NDArray[Any], Categories]:
    if isinstance(asked := settings.categories, bool):
        chosen = list(filter(table.is_text, names))
    else:
        chosen = [
            column_named(name, table.header, table.title, "data.categories") for name in asked
        ]
    chosen = [name for name in names if name in chosen or name in table.declared]
    has_gaps = settings.missing != "refuse"
    features, inputs, categories = coded(table, names, chosen, has_gaps=has_gaps)
    # A model may look tokens up. Float32 holds whole numbers exactly up to this size.
    has_tokens = settings.inputs == "tensors" and not chosen and table.has_integers(names)
    if has_tokens and np.abs(inputs).max() <= 2**24:
        return features, inputs.astype(np.int64), categories
    return features, inputs, categories


def _unlabelled(table: Table, labels: list[str], settings: Data) -> NDArray[np.bool_]:
    if task := settings.learning_task:
        given = {name: table.column(name) for name in labels}
        return lacks_a_target(cells_of(given, len(table), table.title).values, task)
    return table.gaps(labels[0])


def of_table(table: Table, settings: Data, title: str) -> Examples:
    names, roles, notes = choose_columns(table, settings, title, has_label=True)
    features, inputs, categories = _features(table, names, settings)
    labels, target_names, rows = label_names(roles), None, np.arange(len(inputs))
    columns = {role: table.column(name) for role, name in roles.items() if name not in labels}
    if "client" in columns:
        columns["client"] = as_names(columns["client"])
    if settings.missing != "refuse" and (is_gap := _unlabelled(table, labels, settings)).any():
        # A row with no label borrows one, and loses its features. It is then left out, and the
        # other rows keep their numbers.
        inputs = np.where(is_gap[:, None], np.float32("nan"), inputs)
        rows[is_gap] = is_gap.argmin()
    if settings.learning_task:
        given = {name: table.column(name)[rows] for name in labels}
        columns["label"], target_names = cells_of(given, len(inputs), table.title)
    else:
        columns["label"] = table.labels(roles["label"], rows)
    header = ["label" if name in labels else name for name in table.header]

    def place(row: int, role: str) -> str:
        return f"{table.place(row)}, column {roles[role]!r}"

    has_one_unit = all(name.lower().startswith("embedding") for name in names)
    examples = Examples(
        title, inputs, checked(columns, place), place, features, notes, has_one_unit
    )
    return replace(
        examples,
        categories=categories,
        target_names=target_names,
        header=None if table.has_header else header,
    )


def name_of_inputs(arrays: Mapping[str, Any]) -> str:
    lower = {name.lower(): name for name in arrays}
    return next((lower[each] for each in INPUT_NAMES if each in lower), "embeddings")


def of_arrays(arrays: Mapping[str, Any], settings: Data, title: str, where: str) -> Examples:
    name = name_of_inputs(arrays := with_tokens_gathered(arrays))
    others = [key for key in arrays if key != name]
    roles = {"label": "labels"} | roles_among(others, settings, where)
    for wanted in (name, roles["label"]):
        if wanted in settings.ignore_columns:
            raise InputError(f"{wanted!r} is needed from {title}", key="data.ignore_columns")
        if wanted not in list(arrays) and not isinstance(arrays, ArraysInFile):
            raise source_error(f"{title} needs the key {wanted!r}, and has {list(arrays)!r:.200}")
    given, features, found = arrays[name], None, dict[str, Any]()
    categories = _stored_categories(arrays, where)
    if is_frame(given):
        table = Table(given, f"{where}, {name!r}")
        if settings.follows_frames_in_pairs:
            names, own, notes = choose_columns(table, settings, table.title, has_label=False)
            roles, found = own | roles, {key: table.column(key) for key in own.values()}
        else:
            names, notes = table.named_columns(), tuple(table.notes)
        features, inputs, categories = _features(table, names, settings)
    else:
        inputs, notes = _inputs(given, settings, where, name)
    _check_id_column(roles, [*arrays, *(features or ())], settings, where)
    if "feature_names" in list(arrays) and np.shape(arrays["feature_names"]) == inputs.shape[1:]:
        features = features or list(map(str, arrays["feature_names"]))
    targets, target_names = label_names(roles) if settings.learning_task else [], None
    columns = {
        role: as_column(found[key] if key in found else arrays[key], len(inputs), where, key)
        for role, key in roles.items()
        if key not in targets
    }
    used = [name, "feature_names", "category_names", *roles.values(), *settings.ignore_columns]
    if targets:
        cells = cells_of({key: arrays[key] for key in targets}, len(inputs), where)
        columns["label"], target_names = cells
        if "target_names" in list(arrays) and len(arrays["target_names"]) == len(target_names):
            target_names = np.asarray(arrays["target_names"]).tolist()
            used.append("target_names")
    if unread := [repr(key) for key in arrays if key not in used]:
        notes += (f"{title}: ignored the arrays {', '.join(unread)[:200]}",)

    def place(row: int, role: str) -> str:
        return f"{where}: row {row} of {roles[role]!r}"

    has_one_unit = name.lower() == "embeddings" or "uint8" in str(getattr(given, "dtype", ""))
    examples = Examples(
        title, inputs, checked(columns, place), place, features, notes, has_one_unit
    )
    return replace(examples, categories=categories, target_names=target_names)


def _inputs(
    given: Any, settings: Data, where: str, name: str
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Convert an array, and keep its NaNs if `data.missing` sees to those."""
    kind, gaps = settings.kind_of_inputs, None
    has_floats = "float" in str(getattr(given, "dtype", ""))
    if settings.missing != "refuse" and kind != "images" and has_floats:
        gaps = np.isnan(given := as_array(given, where))
        given = np.where(gaps, 0, given)
    inputs, notes = inputs_as(kind, given, where, name, settings.image_size)
    if gaps is not None:
        inputs[gaps.reshape(inputs.shape)] = np.nan
    return inputs, notes


def _stored_categories(arrays: Mapping[str, Any], where: str) -> Categories:
    """Read what `Examples.as_npz` wrote."""
    if not {"category_names", "feature_names"} <= set(arrays):
        return {}
    try:
        return dict(json.loads(str(arrays["category_names"])))
    except (ValueError, TypeError):
        cause = "'category_names' is kept for a run's own copy; rename it"
        raise source_error(cause, where) from None
