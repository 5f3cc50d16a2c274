"""A first look at a source, for the keys that follow from it. Its reader words any problem."""

import importlib
import math
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from p2p_recon.core.cell_text import to_number
from p2p_recon.core.global_seeds import seeded_globally
from p2p_recon.core.parts import has_parts, with_tokens_gathered
from p2p_recon.scenario.formats import (
    INPUT_NAMES,
    LABEL_NAMES,
    TEXT_TABLES,
    arrays_by_split,
    first_lines,
    format_by_name,
    format_of,
)
from p2p_recon.scenario.in_memory import (
    InMemory,
    is_frame,
    is_inputs_and_labels,
    is_loader,
    names_in_frame,
    parts_of,
)

PARTS = "parts"
"""This stands for the name of inputs that have several parts."""
_NAMES_AN_IMAGE = re.compile(r"\.(jpe?g|png|gif|bmp|webp|tiff?|heic)\b", re.IGNORECASE)
_NAMES_FILES = re.compile(r"(file|image).?(path|name)?|example")


def _first_example(given: Any) -> tuple[list[str], str, Any]:
    """Return the names of the columns of data in memory, its inputs' name, and the first input."""
    if is_frame(given):
        return names_in_frame(given), "", None
    if parts := parts_of(given):
        return _first_example(next(iter(parts.sets.values())))
    if is_inputs_and_labels(given):
        given = {"inputs": given[0]}
    elif is_loader(given):
        given = given.dataset
    if is_arrays := isinstance(given, Mapping):
        item = given
    else:
        with seeded_globally(0):  # A look mustn't move the generators of the user's program.
            item = next(iter(given))
        if not isinstance(item, Mapping):
            return ([], PARTS, None) if has_parts(item[0]) else ([], "inputs", item[0])
    item = with_tokens_gathered(item)
    lower = {str(name).lower(): name for name in item}
    value = item[lower[name := next(each for each in INPUT_NAMES if each in lower)]]
    if is_frame(value):
        return [*lower, *names_in_frame(value)], name, None
    if name == "embeddings" or hasattr(value, "toarray"):
        return list(lower), name, None
    first = next(iter(value)) if is_arrays and not isinstance(value, Mapping) else value
    return (list(lower), PARTS, None) if has_parts(first) else (list(lower), name, first)


def first_input(source: str) -> tuple[str, NDArray[Any] | None]:
    """Look at a source's first input, if that is an array, and return its name too."""
    with suppress(Exception):
        if not isinstance(source, InMemory):
            return _first_in_npz(source)
        _, name, first = _first_example(source.given)
        if name == PARTS:
            return name, None
        if hasattr(first, "detach"):
            first = (first.float() if "bfloat" in str(first.dtype) else first).detach().cpu()
        if not hasattr(first, "convert") and (array := np.asarray(first)).dtype.kind in "biuf":
            return name, array if array.ndim and array.size else None
    return "", None


def _first_in_npz(path: str) -> tuple[str, NDArray[Any] | None]:
    lower = {name.lower(): stored for name, stored in _arrays_in_npz(path).items()}
    if with_tokens_gathered(lower) is not lower:
        return PARTS, None
    name = next(each for each in INPUT_NAMES if each in lower)
    with zipfile.ZipFile(path) as archive, archive.open(f"{lower[name]}.npy") as member:
        is_short = npy.read_magic(member) == (1, 0)
        read = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        (_, *shape), _, dtype = read(member)
        first = np.frombuffer(member.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    if dtype.names:
        return PARTS, None
    is_numbers = first.ndim and first.size and dtype.kind in "biuf"
    return name, first if is_numbers and name != "embeddings" else None


def _arrays_in_npz(path: str) -> dict[str, str]:
    """Map each array's name, without any split in it, to the name that it is stored under."""
    with zipfile.ZipFile(path) as archive:
        names = [member.removesuffix(".npy") for member in archive.namelist()]
    return arrays_by_split(names).get("train") or {name: name for name in names}


def column_names(path: str) -> list[str]:
    """Look into a file for the names of its arrays or columns."""
    with suppress(Exception):
        match format_of(Path(path)):
            case "npz":
                return list(_arrays_in_npz(path))
            case "parquet":
                return list(importlib.import_module("pyarrow.parquet").read_schema(path).names)
            case "csv":
                lines = first_lines(Path(path))
                signs = "[,;\t|]" if any(re.search("[,;\t|]", line) for line in lines) else " "
                return [cell.strip(' "\xa0') for line in lines for cell in re.split(signs, line)]
    return []


def holds_tokens(source: str) -> bool:
    """Say whether a source is a frame with a whole vector of integers in each row."""
    given: Any = getattr(source, "given", None)
    while parts := parts_of(given):
        given = next(iter(parts.sets.values()))
    with suppress(Exception):
        frame = given[0] if is_inputs_and_labels(given) else given
        keys = getattr(frame, "column_names", None) or frame.columns
        firsts = (np.asarray(frame[key].to_numpy()[0]) for key in keys)
        return is_frame(frame) and any(each.ndim and each.dtype.kind in "iu" for each in firsts)
    return False


def implied_by_source(source: str) -> dict[str, object]:
    """Return the keys that follow from what a source holds. A path must be absolute."""
    names: list[str] = []
    kind, found = None, None
    if isinstance(source, InMemory):
        first = None
        with suppress(Exception):
            names, _, first = _first_example(source.given)
        is_picture = hasattr(first, "convert") or (first is not None and np.ndim(first) > 1)
        kind = "images" if is_picture else "vectors"
    else:
        names, found = column_names(source), format_of(Path(source))
    lower = {name.lower() for name in names}
    if found == "npz" and "images" in lower and not lower & set(INPUT_NAMES[:5]):
        kind = "images"
    elif found == "csv" and source.lower().endswith(TEXT_TABLES):
        if "path" in lower or any(map(_NAMES_AN_IMAGE.search, names)):
            return {}
        is_numbers = 2 * sum(to_number(name) is not None for name in names) > len(names)
        may_list_images = not names or any(map(_NAMES_FILES.fullmatch, lower))
        kind = "vectors" if lower & set(LABEL_NAMES) or is_numbers or not may_list_images else None
        found = None
    return {
        "data.format": None if format_by_name(source) else found,
        "data.inputs": kind,
        "data.domains": "all" if "domain" in lower else None,
    }
