"""What a sweep asks for: a base scenario, axes and seeds, and the points that they span."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.files import read_text
from p2p_recon.scenario.loading import MAX_BYTES, Change, RawScenario, find_scenario, is_within
from p2p_recon.scenario.schema import Scenario
from p2p_recon.scenario.yaml_text import parse_yaml
from p2p_recon.sweep.axes import Axis, Source, read_axes
from p2p_recon.sweep.tuning import Tuning, read_tuning

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

FORMAT = 1
MAX_CELLS = 10_000
_KEYS = ("format", "base", "axes", "seeds", "tune", "tune_by")


class GridPoint(NamedTuple):
    """A point of the grid is one choice on each axis, and a seed."""

    labels: dict[str, str]
    seed: int
    raw: RawScenario

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Add the file, the line and this cell's name to an InputError."""
        with self.naming_errors(), self.raw.locating():
            yield

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            error.args = (f"{error} (in the cell {cell_name(self.labels, self.seed)})",)
            raise


@dataclass(frozen=True)
class Grid:
    name: str
    base: RawScenario
    axes: list[Axis]
    seeds: list[int]
    folder: Path
    """Paths and modules in the axes are relative to this folder."""
    began_with: str | None = None
    """If an earlier version began the sweep's folder, every cell has that version's defaults."""
    tuning: Tuning | None = None

    @classmethod
    def read(cls, path: Path, changes: Sequence[tuple[str, Any]] = (), seeds: Any = None) -> Self:
        """Read a sweep file. `changes` apply to its base, and `seeds` replace the file's own."""
        document, lines = parse_yaml(read_text(path, max_bytes=MAX_BYTES), str(path))
        source = Source(path, lines)
        _check_keys(document, source)
        base = _base(document.get("base"), path, source).changed(changes, "--set")
        axes = read_axes(document.get("axes"), source)
        for axis, (key, _) in product(axes, changes):
            if all(any(is_within(key, own.key) for own in each.changes) for each in axis.choices):
                cause = f"overrides {key} in every cell, so --set {key} would do nothing"
                raise source.refusal(f"axes.{axis.name}", cause)
        tuning = read_tuning(document.get("tune"), document.get("tune_by"), axes, source)
        if seeds is None:
            if isinstance(document.get("seeds"), list) and "seed" in dict(changes):
                raise source.refusal("seeds", "are listed, so --set seed would do nothing")
            return cls.of(path.stem, base, axes, document.get("seeds"), source, tuning)
        grid = cls.of(path.stem, base, axes, seeds, Source(None, {}), tuning)
        return replace(grid, folder=source.folder)

    @classmethod
    def of(
        cls,
        name: str,
        base: RawScenario,
        axes: list[Axis],
        seeds: object,
        source: Source,
        tuning: Tuning | None,
    ) -> Self:
        # The seed is checked alone, since the rest of the base may be sound only with the axes.
        first = RawScenario({"seed": base.document.get("seed", 0)})
        with base.locating():
            listed = _seeds(seeds, first.checked().seed, source)
        if (cells := len(listed) * math.prod(len(axis.choices) for axis in axes)) > MAX_CELLS:
            sizes = " × ".join(f"{len(axis.choices):,}" for axis in axes)
            cause = f"{sizes} values × {len(listed):,} seeds make {cells:,} cells"
            raise source.refusal("axes", f"{cause}, over the limit of {MAX_CELLS:,}")
        return cls(name, base, axes, listed, source.folder, tuning=tuning)

    def points(self) -> Iterator[GridPoint]:
        """Yield every point. The first axis changes slowest, and the seed fastest."""
        for choices, seed in product(product(*(axis.choices for axis in self.axes)), self.seeds):
            labels = {axis.name: each.label for axis, each in zip(self.axes, choices, strict=True)}
            changes = [change for choice in choices for change in choice.changes]
            yield GridPoint(labels, seed, self.base.with_changes([*changes, Change("seed", seed)]))


def cell_name(labels: Mapping[str, str], seed: int) -> str:
    return ", ".join(f"{name}={label}" for name, label in {**labels, "seed": seed}.items())


def _check_keys(document: Any, source: Source) -> None:
    if not isinstance(document, dict):
        raise InputError(f"{source.path}: must hold the keys base, axes and seeds")
    version = str(document.get("format", FORMAT))
    if version != str(FORMAT):
        is_newer = version.isdecimal() and version.strip("0")
        cause = f"{version} is newer than format {FORMAT}; upgrade p2p-recon"
        raise source.refusal("format", cause if is_newer else f"must be {FORMAT}")
    for key in document:
        if key not in _KEYS:
            hint = suggest(key, _KEYS)
            if key.partition(".")[0] in Scenario.layout() and key != "seed":
                hint = "a scenario's keys go under 'base' or 'axes'"
            raise source.refusal(key, f"unknown key; {hint}")


def _base(given: object, path: Path, source: Source) -> RawScenario:
    if isinstance(given, str):
        try:
            found = find_scenario(given, path.parent)
        except InputError as error:
            raise source.refusal("base", str(error)) from None
        if found.resolve() == path.resolve():
            raise source.refusal("base", "is this file; it must be a scenario")
        return RawScenario.read(found)
    if not isinstance(given, dict | None):
        raise source.refusal("base", "must be a scenario's file, its name, or its keys")
    lines = {key[5:]: line for key, line in source.lines.items() if key.startswith("base.")}
    return RawScenario(given or {}, path, source.folder, lines)


def _seeds(given: object, first: int, source: Source) -> list[int]:
    def whole(value: object, key: str, least: int, most: int) -> int:
        text = str(value).strip()
        if not (text.isdecimal() and len(text) <= 20 and least <= int(text) <= most):
            cause = f"must be a whole number from {least} to {most:,} (got {text[:40]!r})"
            raise source.refusal(key, f"{cause}, or a list of seeds" if key == "seeds" else cause)
        return int(text)

    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        count = 1 if given is None else whole(given, "seeds", 1, MAX_CELLS)
        return list(range(first, first + count))
    seeds: dict[int, None] = {}
    for index, value in enumerate(given):
        if (seed := whole(value, f"seeds.{index}", 0, 2**64 - 1)) in seeds:
            raise source.refusal(f"seeds.{index}", f"{seed} is listed twice")
        seeds[seed] = None
    if not seeds:
        raise source.refusal("seeds", "has no values")
    return list(seeds)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group items by a key. Groups and their members keep the order in which they came."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
