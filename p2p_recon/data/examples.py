"""A user's own examples, a row each: in memory, or in a file of arrays or a table.

Every such source becomes `Examples`, whose optional columns say how to split the rows, who holds
them, which domain they are of, and when they are seen.
"""

import bisect
import io
import itertools
import json
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Columns, Integers
from p2p_recon.core.errors import InputError
from p2p_recon.core.parts import shape_of, with_tokens_gathered
from p2p_recon.core.streams import digest
from p2p_recon.core.units import counted
from p2p_recon.data.archives import ArraysInFile, source_error
from p2p_recon.data.columns import (
    NAMES_ROWS,
    as_column,
    checked,
    label_names,
    numbers_rows,
    roles_among,
)
from p2p_recon.data.encoding import Categories, coded, recoded
from p2p_recon.data.feature_tables import Table, column_named
from p2p_recon.data.inputs import as_array, inputs_as
from p2p_recon.data.items import RandomRows, read_items
from p2p_recon.data.row_files import open_rows
from p2p_recon.data.targets import by_label_column, cells_of
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.formats import INPUT_NAMES, Format, arrays_by_split, format_of
from p2p_recon.scenario.in_memory import (
    PYTHON,
    InMemory,
    Parts,
    is_frame,
    is_inputs_and_labels,
    parts_of,
)
from p2p_recon.scenario.peeking import column_names

MAX_STORED_BYTES = 200_000_000
"""A run folder keeps a copy of data from Python up to this size."""
_ROW_NUMBERS = "numbers or names of the rows; data.id_column makes rows of one id one example, and"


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


def read_examples(settings: Data) -> Examples:
    source = settings.source
    if isinstance(source, InMemory):
        columns = settings.label_column, settings.id_column, settings.ignore_columns
        key: tuple[Any, ...] = (
            type(settings),
            columns,
            settings.features,
            settings.image_size,
            settings.inputs,
        )
        key = *key, settings.task, settings.categories, settings.missing
        if key not in source.converted:
            examples = _of_object(source.given, settings, f"the {source[len(PYTHON) :]}")
            examples = _with_notes(replace(examples, title="data from Python"), settings)
            # A train and a test set are joined first, since their rows' numbers often run on.
            source.converted[key] = _without(examples, settings, numbers_rows, _ROW_NUMBERS)
        return cast(Examples, source.converted[key])
    if source.startswith(PYTHON):
        cause = f"was a {source[len(PYTHON) :]} in Python, which this folder has no copy of"
        raise source_error(f"{cause}; give the same data again, as data.source")
    examples = _with_notes(_of_file(Path(source), settings), settings)
    return _without(examples, settings, numbers_rows, _ROW_NUMBERS)


def _format(settings: Data) -> Format:
    return (
        settings.format if settings.format != "auto" else format_of(Path(settings.source)) or "csv"
    )


def _of_file(path: Path, settings: Data) -> Examples:
    known = [*filter(None, [*settings.label_columns, settings.id_column]), *settings.ignore_columns]
    rows = open_rows(path, kind := _format(settings), settings.header, known)
    if isinstance(rows, Table):
        return _of_table(rows, settings, path.name)
    if by_split := arrays_by_split(rows):
        parts = {
            split: of_arrays(
                {plain: rows[name] for plain, name in names.items()},
                settings,
                path.name,
                f"{path}, {split}",
            )
            for split, names in by_split.items()
        }
        return _joined(parts, "split")
    examples = of_arrays(rows, settings, path.name, str(path))
    if kind == "libsvm" and path.with_name(f"{path.name}.t").exists():
        note = (
            f"{path.name}.t isn't read; to test on it, give a folder that holds just the two files"
        )
        return replace(examples, notes=(*examples.notes, note))
    return examples


def _with_notes(examples: Examples, settings: Data) -> Examples:
    notes = []
    if examples.categories:
        notes.append(f"{', '.join(map(repr, examples.categories)):.200} one-hot encoded")
    if settings.missing in ("mean", "median") and examples.inputs.dtype.kind == "f":
        gaps = np.isnan(examples.inputs).reshape(len(examples.inputs), -1)
        if count := int(gaps[~gaps.all(axis=1)].sum()):
            notes.append(f"{counted(count, 'missing cell')} filled from the training rows")
    return replace(examples, notes=(*examples.notes, *(f"{examples.title}: {n}" for n in notes)))


def _without(
    examples: Examples, settings: Data, is_one: Callable[[str, NDArray[Any]], bool], why: str
) -> Examples:
    """Leave out the features whose name and values `is_one` picks, unless that is all of them."""
    if settings.features == "all" or len(names := examples.features or []) < 2:
        return examples
    columns = zip(names, examples.inputs.T, strict=True)
    is_out = np.array(
        [name not in examples.categories and is_one(name, each) for name, each in columns]
    )
    if is_out.all() or not is_out.any():
        return examples
    note = _left_out(examples.title, list(itertools.compress(names, is_out)), why)
    return replace(
        examples,
        inputs=np.ascontiguousarray(examples.inputs[:, ~is_out]),
        features=list(itertools.compress(names, ~is_out)),
        notes=(*examples.notes, note),
    )


def _left_out(title: str, names: list[str], why: str) -> str:
    shown = ", ".join(map(repr, names))
    return f"{title}: {shown} left out, as {why} data.features: all keeps every column"


def clients_in(settings: Data) -> set[str]:
    """Return the clients that the data names. Only a table that has any is read for this."""
    if not isinstance(settings.source, InMemory) and _format(settings) not in ("leaf", "arff"):
        names = column_names(settings.source)
        if not any(name.lower().startswith("client") for name in names):
            return set()
    return set(np.unique(read_examples(settings).columns.get("client", [])).tolist()) - {""}


def _check_id_column(roles: dict[str, str], names: list[str], settings: Data, title: str) -> None:
    if settings.id_column and "id" not in roles:
        names = [name for name in names if name not in settings.ignore_columns]
        column_named(settings.id_column, names, title, "data.id_column")


def _choose_columns(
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
    features, inputs, categories = coded(
        table, names, chosen, has_gaps=settings.missing != "refuse"
    )
    # A model may look tokens up. Float32 holds whole numbers exactly up to this size.
    if (
        settings.inputs == "tensors"
        and not chosen
        and table.has_integers(names)
        and np.abs(inputs).max() <= 2**24
    ):
        return features, inputs.astype(np.int64), categories
    return features, inputs, categories


def _of_table(table: Table, settings: Data, title: str) -> Examples:
    names, roles, notes = _choose_columns(table, settings, title, has_label=True)
    features, inputs, categories = _features(table, names, settings)
    labels, target_names, rows = label_names(roles), None, np.arange(len(inputs))
    columns = {role: table.column(name) for role, name in roles.items() if name not in labels}
    if settings.learning_task:
        given = {name: table.column(name) for name in labels}
        columns["label"], target_names = cells_of(given, len(inputs), table.title)
    else:
        if settings.missing != "refuse" and (is_gap := table.gaps(roles["label"])).any():
            # A row with no label borrows one, and loses its features. It is then left out, and
            # the other rows keep their numbers.
            inputs = np.where(is_gap[:, None], np.float32("nan"), inputs)
            rows[is_gap] = is_gap.argmin()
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


def _of_object(given: Any, settings: Data, title: str, within: str = "") -> Examples:
    """Read data from Python. `within` is the role of the parts that this is one of."""
    if is_frame(given):
        return _of_table(Table(given, title), settings, title)
    if parts := parts_of(given, within):
        return _of_parts(parts, settings, title if within else "")
    if isinstance(given, Mapping):
        return of_arrays({str(name): each for name, each in given.items()}, settings, title, title)
    if is_inputs_and_labels(given):
        arrays = {"inputs": given[0], **by_label_column(given[1], settings)}
        labels = (examples := of_arrays(arrays, settings, title, title)).columns["label"]
        # A frame that is given beside its own labels often has them still.
        labels = labels.astype(np.float32) if labels.dtype.kind == "f" else labels
        copies = np.atleast_2d(labels.T)

        def is_a_copy(name: str, column: NDArray[Any]) -> bool:
            is_named_so = name in (examples.target_names or ())
            return is_named_so or any(np.array_equal(column, each) for each in copies)

        return _without(examples, settings, is_a_copy, "a copy of the labels;")
    if hasattr(given, "dtype") or not (hasattr(given, "__getitem__") or hasattr(given, "__iter__")):
        wanted = "a dict of arrays with their labels, a data frame, a Dataset, or a train and test"
        raise source_error(f"must be a name, a path, {wanted} pair, not a {type(given).__name__}")
    source, columns, is_random = read_items(given, title)
    examples = of_arrays(columns, settings, title, title)
    if not (is_random and settings.redraws):
        return examples
    return replace(examples, random=(RandomRows(0, source, _name_of_inputs(columns)),))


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
    return _joined(read, parts.role)


def _joined(parts: dict[str, Examples], role: str) -> Examples:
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


def _name_of_inputs(arrays: Mapping[str, Any]) -> str:
    lower = {name.lower(): name for name in arrays}
    return next((lower[each] for each in INPUT_NAMES if each in lower), "embeddings")


def of_arrays(arrays: Mapping[str, Any], settings: Data, title: str, where: str) -> Examples:
    name = _name_of_inputs(arrays := with_tokens_gathered(arrays))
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
            names, own, notes = _choose_columns(table, settings, table.title, has_label=False)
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
    if (
        settings.missing != "refuse"
        and kind != "images"
        and "float" in str(getattr(given, "dtype", ""))
    ):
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
        raise source_error(
            "'category_names' is kept for a run's own copy; rename it", where
        ) from None
