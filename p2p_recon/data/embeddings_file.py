"""An `.npz` of `embeddings` [n, d] and `labels` [n]."""

import zipfile
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.basics.arrays import Floats
from p2p_recon.basics.errors import InputError
from p2p_recon.data.archives import ZIP_ERRORS
from p2p_recon.data.dataset import (
    Dataset,
    classes_of_path,
    content_ids,
    last_of_each_class,
    last_share_of_each,
)
from p2p_recon.scenario.data import SOURCE_KEY, Data

MAX_BYTES = 4_000_000_000
MAX_MAGNITUDE = 1e15
"""Squared distances must fit in float32."""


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


def _refusal(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: {cause}", key=SOURCE_KEY)


def read_array(path: Path, name: str) -> NDArray[Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            held = [member.removesuffix(".npy") for member in archive.namelist()]
            if name not in held:
                cause = f"has no array '{name}', only {held}; save it with"
                raise _refusal(path, f"{cause} numpy.savez(path, {name}=..., ...)")
            if archive.getinfo(f"{name}.npy").file_size > MAX_BYTES:
                raise _refusal(path, f"'{name}' is over the limit of {MAX_BYTES:,} bytes")
            with archive.open(f"{name}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)
    except (OSError, KeyError, MemoryError, SyntaxError, TokenError, *ZIP_ERRORS) as error:
        if "allow_pickle" in str(error):
            cause = f"'{name}' holds Python objects, which are never unpickled; convert it first"
            raise _refusal(path, f"{cause}, with numpy.array({name}.tolist())") from None
        raise _refusal(path, f"not a readable .npz: {error}") from None


def read_embeddings(path: Path) -> Floats:
    given = read_array(path, "embeddings")
    if given.ndim != 2 or not given.size or given.dtype.kind not in "biuf":
        cause = (
            f"'embeddings' must be numbers of shape [n, d], not {given.dtype} {list(given.shape)}"
        )
        raise _refusal(path, cause)
    with np.errstate(over="ignore"):
        embeddings = np.require(given, "<f4", ["C", "W"])
    magnitudes = np.maximum(embeddings.max(axis=1), -embeddings.min(axis=1))
    if not (is_sound := magnitudes <= MAX_MAGNITUDE).all():
        cause = f"holds NaN, infinity or a number beyond ±{MAX_MAGNITUDE:g}"
        raise _refusal(path, f"row {is_sound.argmin()} of 'embeddings' {cause}")
    embeddings += 0  # Turns −0 into 0, so that equal rows get equal ids.
    return embeddings


def read_labels(path: Path, name: str, rows: int) -> NDArray[Any]:
    labels = read_array(path, name)
    if labels.shape not in ((rows,), (rows, 1)):
        cause = f"'{name}' has shape {list(labels.shape)}, but there are {rows} rows"
        raise _refusal(path, cause)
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
    raise _refusal(path, f"'{name}' must be whole numbers or text, and these {labels.dtype} aren't")
