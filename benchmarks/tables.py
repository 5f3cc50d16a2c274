"""The workload that every simulator is given: push a table each round, and merge it by weight."""

import argparse
import random
from typing import NamedTuple

import msgpack
import numpy as np

ROWS, COLUMNS, DEGREE = 100, 64, 4
ROUND_S, LATENCY_S = 1.0, 0.02


class Table(NamedTuple):
    means: np.ndarray
    weights: np.ndarray
    """One a row, as a column."""


def first_table(node: int) -> Table:
    rng = np.random.default_rng(node)
    return Table(rng.random((ROWS, COLUMNS), np.float32), 1 + rng.random((ROWS, 1), np.float32))


def merge(own: Table, other: Table) -> Table:
    total = own.weights + other.weights
    means = other.means - own.means
    means *= other.weights / total
    means += own.means
    return Table(means, total / 2)  # Summed weights would overflow.


def pack(table: Table) -> bytes:
    return msgpack.packb((table.means.data, table.weights.data))


def unpack(payload: bytes) -> Table:
    means, weights = msgpack.unpackb(payload)
    return Table(
        np.frombuffer(means, np.float32).reshape(ROWS, COLUMNS),
        np.frombuffer(weights, np.float32).reshape(ROWS, 1),
    )


def regular_graph(nodes: int) -> list[list[int]]:
    """Each node's neighbours: random pairings of link ends, until one has no loop or repeat."""
    rng, ends = random.Random(0), list(range(nodes)) * DEGREE
    while True:
        rng.shuffle(ends)
        neighbours: list[set[int]] = [set() for _ in range(nodes)]
        for one, other in zip(ends[::2], ends[1::2], strict=True):
            if one == other or other in neighbours[one]:
                break
            neighbours[one].add(other)
            neighbours[other].add(one)
        else:
            return [sorted(each) for each in neighbours]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=100)
    return parser


def check(means: list[np.ndarray], merges: int, nodes: int, rounds: int) -> None:
    """Exit with an error unless the pushes were merged, and drew the tables together."""
    # In gossipy, a run ends with the last ticks' pushes still on their way.
    if not nodes * (rounds - 0.5) <= merges <= nodes * rounds:
        raise SystemExit(f"{merges:,} merges, for {nodes * rounds:,} pushes")
    first_rows = np.array([first_table(node).means[0] for node in range(nodes)])
    last_rows = np.array([each[0] for each in means])
    spread_left = last_rows.std(axis=0).mean() / first_rows.std(axis=0).mean()
    is_between = (first_rows.min(axis=0) <= last_rows) & (last_rows <= first_rows.max(axis=0))
    # A round takes some 3% or more off the spread, down to float32's rounding.
    if not (spread_left < max(0.98**rounds, 1e-4) and is_between.all()):
        raise SystemExit(f"the tables were not averaged: {spread_left:.2g} of their spread is left")
