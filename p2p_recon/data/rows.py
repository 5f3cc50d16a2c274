"""From a user's rows to a data set: which are one example, which are tested, and who sees them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Ids, Integers
from p2p_recon.core.cell_text import to_number
from p2p_recon.core.dataset import Dataset, Encoding, ObservationLog, TensorType
from p2p_recon.core.errors import InputError
from p2p_recon.core.parts import type_of
from p2p_recon.core.streams import digest, random_keys
from p2p_recon.core.units import counted
from p2p_recon.data import splits
from p2p_recon.data.archives import source_error
from p2p_recon.data.columns import TASK_ADVICE, parse_times
from p2p_recon.data.encoding import Encoder
from p2p_recon.data.examples import Examples
from p2p_recon.data.items import Redrawer
from p2p_recon.data.targets import Cells, lacks_a_target, read_targets, strata_of
from p2p_recon.scenario.data import Data

_ROWS_AT_ONCE, _MANY_CLASSES = 8192, 20
_UNFAIR = 1.5
"""The last rows aren't the test set if a client would give over this many times its share."""


def dataset_of(examples: Examples, settings: Data) -> Dataset:
    examples, rows = usable(examples, settings)
    ids = ids_of(examples, rows, settings)
    names, labels, of_task = _labels_of(examples, ids, settings)
    is_val = val_rows(examples, settings)
    notes, is_test = list(examples.notes), given_split(examples, labels, is_val)
    if "domain" in examples.columns:
        notes.append(f"{examples.title} has domains, which only data.domains: all would use")
    has_own_split = is_test is not None
    if is_test is None:
        clients = None if "time" in examples.columns else examples.columns.get("client")
        is_test = last_rows(labels, ids, clients, settings)
        if len(untrained := np.setdiff1d(labels, labels[~is_test])):
            name, size = names[untrained[0]].item(), (labels == untrained[0]).sum()
            cause = f"{settings.test_per_class} leaves nothing to learn class {name!r} from"
            cause += f": it has {size} rows in {examples.title}"
            if names.dtype.kind in "iu" and 2 * len(untrained) > len(names) > _MANY_CLASSES:
                cause += f". {TASK_ADVICE}"
            raise InputError(cause, key="data.test_per_class")
    field_classes = len(names) - settings.base_classes
    if examples.columns.keys() & {"client", "time"}:
        unseen = "and no client sees them"
        if not has_own_split and (tested := is_test.sum()):
            notes.append(f"{tested:,} rows are kept for testing, {unseen}; a split would say which")
        if known := (~is_test & (labels >= field_classes)).sum():
            notes.append(f"{known:,} rows are of base classes, {unseen}")
    return Dataset(
        title=examples.title,
        inputs=examples.inputs,
        ids=ids,
        names=rows,
        labels=labels,
        is_test=is_test,
        class_names=names,
        field_classes=field_classes,
        observation_log=observation_log(examples, is_test if has_own_split else None),
        notes=tuple(notes),
        validation_rows=np.flatnonzero(is_val),
        owners=owners_of(examples),
        has_own_split=has_own_split,
        **described(examples, ids, rows, settings),
        **of_task,
    )


def _labels_of(
    examples: Examples, ids: Ids, settings: Data
) -> tuple[NDArray[Any], Integers, dict[str, Any]]:
    """Return the names of the classes or strata, each row's number, and any fields of a task."""

    def place(row: int) -> str:
        return examples.place(row, "label")

    given = examples.columns["label"]
    if task := settings.learning_task:
        targets = read_targets(Cells(given, examples.target_names or []), task, place)
        fields = {"task": task, "targets": targets.values, "target_names": tuple(targets.names)}
        return *strata_of(targets, task, ids), fields
    is_open = settings.doubts_fractional_labels and "task" not in settings.model_fields_set
    if is_open and given.dtype.kind == "U":
        numbers = {text: to_number(text) for text in np.unique(given).tolist()}
        fractions = [text for text, number in numbers.items() if number and number % 1]
        if fractions and None not in numbers.values():
            row = int(np.isin(given, fractions).argmax())
            advice = "to predict such numbers, set it to regression, or else to classification"
            raise InputError(f"{place(row)} is {given[row]}; {advice}", key="data.task")
    return *splits.classes_of_path(given, settings), {}


def owners_of(examples: Examples) -> ObservationLog | None:
    clients = examples.columns.get("client")
    return None if clients is None else ObservationLog(np.arange(len(clients)), clients, None)


def described(examples: Examples, ids: Ids, rows: Integers, settings: Data) -> dict[str, Any]:
    inputs = examples.inputs
    fields: dict[str, Any] = {"feature_names": examples.features, "units": "same"}
    if inputs.ndim == 2 and not examples.has_one_unit:
        # Names that differ only in a number, as `pixel1` and `pixel2` do, say nothing of units.
        stems = {re.sub(r"\d+", "", name) for name in examples.features or ()}
        fields["units"] = "mixed" if len(stems) > 1 else "unknown"
    if settings.ids != "content":
        fields["content_digest"] = digest({"inputs": inputs} | examples.stored_categories)
    if examples.header:
        fields["encoding"] = Encoding(examples.features, {}, header=examples.header)
    if examples.categories or settings.missing in ("mean", "median"):
        names, categories = examples.features, examples.categories
        fields["encoder"] = Encoder(inputs, rows, names, categories, settings.missing)
    if settings.inputs == "tensors":
        fields["tensors"] = TensorType(inputs.shape[1:], type_of(inputs))
    if examples.random:
        kind, side = settings.kind_of_inputs, inputs.shape[-1]
        fields["redraw"] = Redrawer(examples.random, ids, rows, kind, side)
    return fields


def usable(examples: Examples, settings: Data) -> tuple[Examples, Integers]:
    """Leave out the rows that take no part. Return the others, and their numbers in the source."""
    complete = np.arange(len(examples.inputs))
    if settings.missing != "refuse" and examples.inputs.dtype.kind == "f":
        gaps = np.isnan(examples.inputs).reshape(len(complete), -1)
        is_out = gaps.any(axis=1) if settings.missing == "drop" else gaps.all(axis=1)
        if task := settings.learning_task:
            is_out |= lacks_a_target(examples.columns["label"], task)
        if is_out.all():
            cause = f"leaves no row of {examples.title}; fill cells, or set data.ignore_columns"
            raise InputError(cause, key="data.missing")
        if is_out.any():
            note = f"{counted(int(is_out.sum()), 'row')} with missing cells left out"
            examples = examples.only(complete := complete[~is_out], f"{examples.title}: {note}")
    examples, rows = without_val(examples, settings)
    return examples, complete[rows]


def val_rows(examples: Examples, settings: Data) -> NDArray[np.bool_]:
    """Mark the `val` rows, unless they are the ones that are tested."""
    if "split" in examples.columns and splits.keeps_val_apart(given := _splits(examples), settings):
        return np.isin(given, "val")
    return np.zeros(len(examples.inputs), np.bool_)


def without_val(examples: Examples, settings: Data) -> tuple[Examples, Integers]:
    """Leave out the `val` rows that can't be used. Return the others, and their numbers."""
    rows, labels = np.arange(len(examples.inputs)), examples.columns["label"]
    is_out, why = val_rows(examples, settings), "there are test rows"
    if settings.learning_task:
        return examples, rows
    if settings.domains is None and is_out.any():
        is_out, why = ~np.isin(labels, labels[~is_out]), "no other row has the class"
    if not is_out.any():
        return examples, rows
    note = f"{counted(int(is_out.sum()), 'val row')} left out, since {why}"
    return examples.only(rows[~is_out], note), rows[~is_out]


def ids_of(examples: Examples, rows: Integers, settings: Data) -> Ids:
    """Give each row an id of its own, or of its `data.id_column`, or of its content."""
    if settings.ids == "content":
        # Adding 0 turns −0 into 0, so that equal rows get equal ids.
        parts = np.split(examples.inputs, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        if examples.inputs.dtype.names:
            return splits.content_ids([row.tobytes() for row in examples.inputs])
        return np.concatenate([splits.content_ids(part + 0) for part in parts])
    ids = random_keys(int(rows[-1]) + 1, 0, "rows")[rows]
    if (given := examples.columns.get("id")) is not None:
        ids[given != ""] = splits.content_ids(
            [text.encode() for text in given[given != ""].tolist()]
        )
    return ids


def last_rows(
    labels: Integers, ids: Ids, clients: NDArray[np.str_] | None, settings: Data
) -> NDArray[np.bool_]:
    """Mark the last rows of each class for testing, with any other rows of their examples.

    A table that is sorted by client would lose its last clients, so there each gives its share.
    """

    def last(labels: Integers) -> NDArray[np.bool_]:
        if settings.test_share is None:
            return splits.last_of_each_class(labels, settings.test_per_class)
        return splits.last_share_of_each(labels, settings.test_share)

    firsts = order = np.arange(len(labels))
    if settings.id_column:
        pairs = np.stack([labels.astype(np.uint64), ids], axis=1)
        _, order, examples = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        firsts, order = order[examples.ravel()], np.sort(order)
    is_test = np.zeros(len(labels), np.bool_)
    is_test[order] = taken = last(labels[order])
    if clients is not None and settings.tests_each_client:
        holders = np.unique(clients[order], return_inverse=True)[1]
        fair = min(_UNFAIR * taken.mean(), (1 + taken.mean()) / 2)  # No client may give all.
        if (np.bincount(holders, taken) / np.bincount(holders)).max() > fair:
            groups = np.unique(holders * (labels.max() + 1) + labels[order], return_inverse=True)[1]
            shares = (splits.places_in_class(groups) + 0.5) / np.bincount(groups)[groups]
            order = order[shares.argsort(kind="stable")]
            is_test[order] = last(labels[order])
    return is_test[firsts]


def _splits(examples: Examples) -> NDArray[np.str_]:
    column = examples.columns["split"]
    texts, firsts, places = np.unique(column, return_index=True, return_inverse=True)
    found = [splits.SPLIT_OF.get(text.lower()) for text in texts.tolist()]
    if None in found:
        row = int(firsts[found.index(None)])
        cause = f"must be train, val or test, not {column[row].item()!r}"
        raise source_error(f"{examples.place(row, 'split')} {cause}")
    return np.array(found)[places]


def given_split(
    examples: Examples, labels: NDArray[Any], is_val: NDArray[np.bool_] | bool = False
) -> NDArray[np.bool_] | None:
    """Return which rows are kept from training, if the examples say. Every class needs a test."""
    if "split" not in examples.columns:
        return None
    given = _splits(examples)
    is_test: NDArray[np.bool_] = given == splits.tested_split(given)
    for use, is_used in (("test", is_test), ("training", ~(is_test | is_val))):
        if examples.target_names:  # Strata only deal rows, so one may be all on one side.
            if not is_used.any():
                raise source_error(f"{examples.title} has no {use} example")
        elif (is_lacking := ~np.isin(labels, labels[is_used])).any():
            row = int(is_lacking.argmax())
            name = examples.columns["label"][row].item()
            cause = f"the class {name!r} begins here, and has no {use} example"
            place = examples.place(row, "split")
            cause += "; give it one, or leave it out"
            is_numbers = isinstance(name, int) and len(np.unique(labels)) > _MANY_CLASSES
            raise source_error(f"{cause}. {TASK_ADVICE}" if is_numbers else cause, place)
    return is_test | is_val


def observation_log(examples: Examples, is_test: NDArray[np.bool_] | None) -> ObservationLog | None:
    """Every row that isn't known to be for testing must have each of these columns that exists."""
    rows = np.arange(len(examples.inputs)) if is_test is None else np.flatnonzero(~is_test)
    columns = examples.columns
    given = {role: columns[role][rows] for role in ("client", "time") if role in columns}
    for role, column in given.items():
        if (is_empty := column == "").any():
            cause = "is empty, which only a row whose split is test may be"
            raise source_error(f"{examples.place(int(rows[is_empty.argmax()]), role)} {cause}")
    times_us = None
    if "time" in given:
        texts, firsts, places = np.unique(given["time"], return_index=True, return_inverse=True)
        where = [examples.place(row, "time") for row in rows[firsts].tolist()]
        times_us = np.array(parse_times(texts.tolist(), where), np.int64)[places]
    return ObservationLog(rows, given.get("client"), times_us) if given else None
