"""Telling which reader a user's file of rows is for, and the names that its arrays may have."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from p2p_recon.core.files import decode_text

Format = Literal["csv", "parquet", "npz", "arff", "libsvm", "leaf"]

INPUT_NAMES = ("embeddings", "features", "x", "data", "inputs", "images", "image", "img")
LABEL_NAMES = ("labels", "label", "class", "target", "targets", "y")
SPLITS = ("train", "val", "test")
SPLIT_OF = {split: split for split in SPLITS}
SPLIT_OF |= {"training": "train", "valid": "val", "validation": "val", "testing": "test"}

TEXT_TABLES = (".csv", ".tsv", ".txt")
"""Such a file may hold features, or list images."""
_OF_SUFFIX: dict[str, Format] = {
    ".npz": "npz",
    ".parquet": "parquet",
    ".arff": "arff",
    ".json": "leaf",
}
_UCI_SUFFIXES = (".data", ".dat", ".test")
_LIBSVM_SPLITS = {".t": "test", ".test": "test", ".val": "val"}
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
LIBSVM_LINE = re.compile(rf"\s*({_NUMBER}(,\d+)*(\s+|$))?(qid:\d+\s+)?(\d+:{_NUMBER}(\s+|$))*")
_LEAF_KEY = re.compile(r'"(users|user_data|num_samples)"\s*:')
_LINES_SEEN = 12


def format_by_name(path: str) -> Format | None:
    return _OF_SUFFIX.get(Path(path).suffix.lower())


def format_of(path: Path) -> Format | None:
    """Tell a format by the file's name, or else by its first lines. None means that none fits."""
    if path.is_dir():
        if any(_LEAF_KEY.search(_start(each)) for each in leaf_files(path).get("train", [])[:1]):
            return "leaf"
        return "libsvm" if any(map(_is_libsvm, libsvm_files(path).values())) else None
    if named := format_by_name(path.name):
        return named
    if _is_libsvm(path):
        return "libsvm"
    if re.search(r"(?im)^@relation\b", _start(path)):
        return "arff"
    return "csv" if path.suffix.lower() in (*TEXT_TABLES, *_UCI_SUFFIXES) else None


def _start(path: Path) -> str:
    with suppress(OSError):  # The reader words whatever is wrong.
        if path.is_file():  # A pipe would wait for ever.
            with path.open("rb") as file:
                return decode_text(file.read(1 << 20), errors="replace")
    return ""


def first_lines(path: Path) -> list[str]:
    return _start(path).split("\n", _LINES_SEEN)[:_LINES_SEEN]


def _is_libsvm(path: Path) -> bool:
    """Only a line's first cells are looked at, since its end may not have been read."""
    starts = (" ".join(line.partition("#")[0].split(None, 4)[:4]) for line in first_lines(path))
    first = next((start[:500] for start in starts if ":" in start), None)
    return first is not None and LIBSVM_LINE.fullmatch(first) is not None


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(each for each in folder.glob(pattern) if not each.name.startswith("."))


def leaf_files(path: Path) -> dict[str, list[Path]]:
    """Return LEAF's files by split. Without folders of splits, all count as `train`."""
    if not path.is_dir():
        return {"train": [path]}
    for root in (path, path / "data"):
        found = {
            SPLIT_OF[name]: _visible(root / name, "*.json")
            for name in reversed(SPLIT_OF)
            if (root / name).is_dir()
        }
        if found.get("train"):
            return {split: found[split] for split in SPLITS if found.get(split)}
    return {"train": _visible(path, "*.json")}


def libsvm_files(path: Path) -> dict[str, Path]:
    """Return a LIBSVM file, or those of a folder that has one for each split and nothing else."""
    if not path.is_dir():
        return {"train": path}
    files = _visible(path, "*")
    found = {_LIBSVM_SPLITS.get(each.suffix, "train"): each for each in files}
    if len(found) < len(files) or "train" not in found:
        return {}
    return {split: found[split] for split in SPLITS if split in found}


def arrays_by_split(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Sort names such as `x_train` and `test_labels` by split, each under the rest of its name.

    The answer is empty unless the inputs are named in that way.
    """
    found: dict[str, dict[str, str]] = {}
    for name in names:
        if name.lower() in INPUT_NAMES:
            return {}
        (first, _, rest), (start, _, last) = name.partition("_"), name.rpartition("_")
        for word, plain in ((first, rest), (last, start)):
            if plain and word.lower() in SPLIT_OF:
                found.setdefault(SPLIT_OF[word.lower()], {})[plain] = name
    if not any(plain.lower() in INPUT_NAMES for plain in found.get("train", ())):
        return {}
    return {split: found[split] for split in SPLITS if split in found}
