"""The names of a fleet's features, by which a table's columns are put in one order."""

from typing import TypeAlias

from p2p_recon.core.errors import InputError
from p2p_recon.data.new_inputs import NamedRows

Columns: TypeAlias = tuple[str, ...]
"""This is empty where the features have no names."""
MAX_CHARACTERS = 1_000_000


def are_columns(names: Columns) -> bool:
    return len(set(names)) == len(names) and sum(map(len, names)) <= MAX_CHARACTERS


def in_order(given: NamedRows, fleet: Columns) -> NamedRows:
    """Put a table's columns in the fleet's order, if both have names."""
    rows, names = given
    if not (place_of := {name: place for place, name in enumerate(names)}):
        return given
    if place_of.keys() == set(numbers := list(map(str, range(len(names))))):
        # pandas numbers the columns that have no names.
        return NamedRows(rows[:, [place_of[each] for each in numbers]])
    if not are_columns(names):
        raise InputError(f"the columns' names may have {MAX_CHARACTERS:,} characters in all")
    if not fleet:
        return given
    odd = {"lacks": set(fleet) - set(names), "also has": set(names) - set(fleet)}
    if causes := [f"{verb} {sorted(each)!r:.200}" for verb, each in odd.items() if each]:
        raise InputError(f"the table must have the fleet's columns, but {' and '.join(causes)}")
    return NamedRows(rows[:, [place_of[name] for name in fleet]], fleet)
