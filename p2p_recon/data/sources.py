"""This module loads the data set that the keys of `data` name, and reads `.npz` files itself."""

import zipfile
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.errors import InputError
from p2p_recon.core.workload import (
    Dataset,
    classes_of_path,
    content_ids,
    last_of_each_class,
    last_share_of_each,
    places_in_class,
)
from p2p_recon.data.archives import ZIP_ERRORS, source_error
from p2p_recon.data.photos.decoding import Resizing
from p2p_recon.scenario.data import Data, names_images

_HELD_OUT_SHARE = 6

MAX_BYTES = 4_000_000_000
MAX_MAGNITUDE = 1e15
"""Squared distances must fit in float32."""


def load_dataset(settings: Data, resizing: Resizing | None = None) -> Dataset:
    """Load a data set. `resizing` applies to image files, and not to sets of a fixed small size."""
    dataset = _load_source(settings, resizing)
    if settings.hold_out:
        dataset = _for_tuning(dataset, settings.hold_out)
    if (count := settings.field_classes) is not None:
        if count > dataset.field_classes:
            cause = f"is {count}, but {dataset.title} has {dataset.field_classes}"
            raise InputError(cause, key="data.field_classes")
        dataset = dataset.with_field_classes(count)
    return _with_fewer_examples(dataset, settings)


def _load_source(settings: Data, resizing: Resizing | None) -> Dataset:
    if settings.domains is not None:
        from p2p_recon.data.domains import load_domains

        return load_domains(settings, resizing)
    if settings.source == "glyphs":
        from p2p_recon.data.glyphs import load_glyphs

        return load_glyphs()
    if settings.source == "omniglot":
        from p2p_recon.data import omniglot

        return omniglot.load_omniglot(settings.image_size or omniglot.SIDE)
    if settings.source == "mini-imagenet":
        from p2p_recon.data.mini_imagenet import SIDE, load_mini_imagenet

        return load_mini_imagenet(settings.split, settings.image_size or SIDE)
    if not names_images(settings.source):
        return load_embeddings_file(settings)
    path = Path(settings.source)
    if not (settings.is_table or path.is_dir() or path.suffix.lower() == ".zip"):
        cause = "must be a folder or a .zip of images, a .csv of them, or an .npz of embeddings"
        raise source_error(f"{path}: a path {cause}")
    from p2p_recon.data.photos.source import load_photos

    return load_photos(settings, resizing)


def _for_tuning(dataset: Dataset, held_out: int) -> Dataset:
    """Keep only the base classes' training rows, and split them afresh."""
    kept = dataset.base_classes - held_out
    if kept < 2:
        cause = f"is {held_out}, but must leave 2 of the {dataset.base_classes} base classes"
        raise InputError(cause, key="data.hold_out")
    base = dataset.with_rows(dataset.training_rows(field=False))
    labels = (base.labels - dataset.field_classes + held_out) % dataset.base_classes
    if (smallest := int(np.bincount(labels).min())) < 3:
        cause = f"needs 3 training examples of each base class, and one has {smallest}"
        raise InputError(cause, key="data.hold_out")
    return replace(
        base,
        title=f"{dataset.title}, {held_out} base classes held out",
        labels=labels,
        is_test=last_of_each_class(labels, max(1, smallest // _HELD_OUT_SHARE)),
        class_names=np.roll(dataset.class_names[dataset.field_classes :], held_out),
        field_classes=held_out,
        observation_log=None,
    )


def _with_fewer_examples(dataset: Dataset, settings: Data) -> Dataset:
    if settings.field_examples is None and settings.test_examples is None:
        return dataset
    is_field = dataset.labels < dataset.field_classes
    most = np.where(is_field, settings.field_examples or np.inf, np.inf)
    most[dataset.is_test] = settings.test_examples or np.inf
    places = places_in_class(2 * dataset.cells + dataset.is_test)
    return dataset.with_rows(np.flatnonzero(places < most))


def load_embeddings_file(settings: Data) -> Dataset:
    path = Path(settings.source)
    embeddings = read_embeddings(path)
    names, labels = classes_of_path(read_labels(path, "labels", len(embeddings)), settings)
    sizes, share = np.bincount(labels), settings.test_share
    if share is None and sizes.min() <= settings.test_per_class:
        raise InputError(
            f"{settings.test_per_class} leaves nothing to learn class "
            f"{names[sizes.argmin()].item()!r} from: it has {sizes.min()} rows in {path}",
            key="data.test_per_class",
        )
    return Dataset(
        title=path.name,
        inputs=embeddings,
        ids=content_ids(embeddings),
        names=np.arange(len(labels)),
        labels=labels,
        is_test=last_of_each_class(labels, settings.test_per_class)
        if share is None
        else last_share_of_each(labels, share),
        class_names=names,
        field_classes=len(names) - settings.base_classes,
        notes=unread_notes(path, "embeddings", "labels"),
    )


def unread_notes(path: Path, *read: str) -> tuple[str, ...]:
    with zipfile.ZipFile(path) as archive:
        names = (member.removesuffix(".npy") for member in archive.namelist())
        unread = [name for name in names if name not in read]
    if not unread:
        return ()
    instead = {
        "split": "the last rows of each class are for testing",
        "client": "the missions decide who sees what",
        "domains": "data.domains: all reads 'domains'",
    }
    note = f"{path.name}: ignored the arrays {', '.join(map(repr, unread))[:200]}"
    return ("; ".join([note, *(instead[name] for name in unread if name in instead)]),)


def read_array(path: Path, name: str) -> NDArray[Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            held = [member.removesuffix(".npy") for member in archive.namelist()]
            if name not in held:
                cause = f"has no array '{name}', only {held}; save it with"
                raise source_error(f"{cause} numpy.savez(path, {name}=..., ...)", path)
            if archive.getinfo(f"{name}.npy").file_size > MAX_BYTES:
                raise source_error(f"'{name}' is over the limit of {MAX_BYTES:,} bytes", path)
            with archive.open(f"{name}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)
    except (OSError, KeyError, MemoryError, SyntaxError, TokenError, *ZIP_ERRORS) as error:
        if "allow_pickle" in str(error):
            cause = f"'{name}' holds Python objects, which are never unpickled; convert it first"
            raise source_error(f"{cause}, with numpy.array({name}.tolist())", path) from None
        raise source_error(f"not a readable .npz: {error}", path) from None


def read_embeddings(path: Path) -> Floats:
    given = read_array(path, "embeddings")
    if given.ndim != 2 or not given.size or given.dtype.kind not in "biuf":
        cause = (
            f"'embeddings' must be numbers of shape [n, d], not {given.dtype} {list(given.shape)}"
        )
        raise source_error(cause, path)
    with np.errstate(over="ignore"):
        embeddings = np.require(given, "<f4", ["C", "W"])
    magnitudes = np.maximum(embeddings.max(axis=1), -embeddings.min(axis=1))
    if not (is_sound := magnitudes <= MAX_MAGNITUDE).all():
        cause = f"holds NaN, infinity or a number beyond ±{MAX_MAGNITUDE:g}"
        raise source_error(f"row {is_sound.argmin()} of 'embeddings' {cause}", path)
    embeddings += 0  # This turns −0 into 0, so that equal rows get equal ids.
    return embeddings


def read_labels(path: Path, name: str, rows: int) -> NDArray[Any]:
    labels = read_array(path, name)
    if labels.shape not in ((rows,), (rows, 1)):
        cause = f"'{name}' has shape {list(labels.shape)}, but there are {rows} rows"
        raise source_error(cause, path)
    labels = labels.ravel()
    match labels.dtype.kind:
        case "i" | "u" | "U":
            return labels
        case "S":
            return np.strings.decode(labels, "utf-8", "backslashreplace")
        case "b" | "f" if (
            (np.abs(labels, dtype=float) < 2**53) & (labels == labels.round())
        ).all():
            return labels.astype(np.int64)
    raise source_error(
        f"'{name}' must be whole numbers or text, and these {labels.dtype} aren't", path
    )
