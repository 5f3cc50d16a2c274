"""Making a data set of a folder, a zip or a table of images."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Integers
from p2p_recon.core.dataset import Dataset, ObservationLog
from p2p_recon.core.units import counted
from p2p_recon.data import splits
from p2p_recon.data.archives import source_error
from p2p_recon.data.photos.decoding import SIDE, Resizing, decode_all, shared_ids
from p2p_recon.data.photos.listing import ListedImage, list_class_folders, list_table
from p2p_recon.scenario.data import Data


def load_photos(settings: Data, resizing: Resizing | None) -> Dataset:
    path = Path(settings.source)
    listed, notes = (list_table if settings.is_table else list_class_folders)(path)
    has_val = splits.keeps_val_apart({each.split for each in listed}, settings)
    if has_val:
        known = {each.label for each in listed if each.split != "val"}
        if strays := sum(each.label not in known for each in listed):
            listed = [each for each in listed if each.label in known]
            notes.append(f"{counted(strays, 'val image')} left out, since no other has the class")
    # Too few classes are refused here, before the slow decoding.
    splits.classes_of_path([each.label for each in listed], settings)
    firsts = {each.name: each for each in reversed(listed)}
    files = {each.name: each.file for each in listed}
    side = settings.image_size or SIDE
    decoded = decode_all(files, side, settings, lambda name: firsts[name].place, resizing)
    if not (listed := [each for each in listed if each.name not in decoded.skipped]):
        name, cause = next(iter(decoded.skipped.items()))
        raise source_error(f"{path} has no readable image; of {name}, {cause}")

    tested = splits.tested_split({each.split for each in listed})
    held_out = {tested, "val"} if has_val else {tested}
    keys = [(it.name, it.label, it.split if it.split in held_out else "train") for it in listed]
    row_of = {key: row for row, key in enumerate(dict.fromkeys(keys))}
    names, given_labels, uses = map(np.array, zip(*row_of, strict=True))
    is_test = uses != "train"
    class_names, labels = splits.classes_of_path(given_labels, settings)
    if is_test.all():
        raise source_error(f"{path} has only {tested} images, and none to train on")
    if not (has_own_split := bool(is_test.any())):
        is_test = _split(labels, class_names, settings, notes)
    elif len(untrained := np.setdiff1d(labels, labels[~is_test])):
        cause = f"{len(untrained):,} of the classes in {tested} have no image to train on, such as "
        cause += f"'{class_names[untrained[0]]}'"
        if len(untrained) == len(set(labels[is_test])):
            advice = "Name the folder train alone, or give each split the same classes"
            raise source_error(f"{path}: all {cause}. {advice}")
        notes.append(cause)

    file_of = {name: number for number, name in enumerate(decoded.names)}
    rows = np.array([file_of[name] for name in names.tolist()])
    ids = decoded.ids[rows]
    if settings.ids == "perceptual":
        ids = shared_ids(ids, decoded.hashes[rows], labels)
        alike = int((ids != decoded.ids[rows]).sum())
        notes.append(f"{counted(alike, 'image')} taken for a copy of another, by their looks")
    dataset = Dataset(
        title=path.name,
        inputs=decoded.images if len(rows) == len(file_of) else decoded.images[rows],
        ids=ids,
        names=names,
        labels=labels,
        is_test=is_test,
        class_names=class_names,
        field_classes=len(class_names) - settings.base_classes,
        validation_rows=np.flatnonzero((uses == "val") & has_val),
        owners=_owners(listed, [row_of[key] for key in keys]),
        has_own_split=has_own_split,
    )
    logged = [each for each in listed if each.split not in held_out]
    seen = np.array([row_of[each.name, each.label, "train"] for each in logged])
    log = _observation_log(logged, seen, dataset, notes)
    return replace(dataset, observation_log=log, notes=tuple(notes), skipped=decoded.skipped)


def _owners(listed: list[ListedImage], rows: list[int]) -> ObservationLog | None:
    clients = np.array([each.client or "" for each in listed])
    return ObservationLog(np.array(rows), clients, None) if (clients != "").any() else None


def _split(
    labels: Integers, class_names: NDArray[np.str_], settings: Data, notes: list[str]
) -> NDArray[np.bool_]:
    if settings.test_share is not None:
        return splits.last_share_of_each(labels, settings.test_share)
    sizes = np.bincount(labels)
    is_small = sizes <= settings.test_per_class
    if is_small.any():
        notes.append(
            f"data.test_per_class would take all of {is_small.sum():,} of the {len(sizes):,} "
            f"classes, such as '{class_names[sizes.argmin()]}', so those are tested on half; "
            "data.test_share suits classes of any size"
        )
    tested = np.where(is_small, sizes // 2, settings.test_per_class)
    is_test: NDArray[np.bool_] = splits.places_in_class(labels) >= (sizes - tested)[labels]
    return is_test


def _observation_log(
    logged: list[ListedImage], rows: Integers, dataset: Dataset, notes: list[str]
) -> ObservationLog | None:
    if logged[0].client is None and logged[0].time_us is None:
        return None
    if taken := dataset.is_test[rows].sum():
        notes.append(
            f"{taken:,} of the table's observations are kept for testing, and not replayed; "
            "rows of the split test would be used in their place"
        )
    if known := (~dataset.is_test[rows] & (dataset.labels[rows] >= dataset.field_classes)).sum():
        notes.append(f"{known:,} of the table's observations are of base classes, and not replayed")
    return ObservationLog(
        rows,
        None if logged[0].client is None else np.array([each.client for each in logged]),
        None if logged[0].time_us is None else np.array([each.time_us for each in logged]),
    )
