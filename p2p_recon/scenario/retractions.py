"""An item of the `retractions` list."""

import os
from collections.abc import Iterable
from typing import Any, Self

from pydantic import field_validator, model_validator

from p2p_recon.core import units
from p2p_recon.scenario import fields
from p2p_recon.scenario.faults import AGGREGATOR, EVERYONE

MAX_NAMES = 200_000
"""All of a scenario's retractions together name at most this many clients and rows."""


def _texts(given: Any) -> list[str]:
    """Return names as a scenario writes them. One name stands for a list of one."""
    given = given.tolist() if hasattr(given, "tolist") else given
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names or isinstance(given, dict) or any(isinstance(each, bool) for each in names):
        raise ValueError("must be a list of one or more, such as [3, 17]")
    return [
        os.fspath(each) if isinstance(each, os.PathLike) else units.text_of(each) for each in names
    ]


class RetractionSettings(fields.SparseSection):
    at_us: fields.Duration
    """When sightings are [taken back](retractions.md). Later ones count."""
    clients: list[str] | str | None = None
    """These clients withdraw all that they have seen: a list of names, a random share such as
    `25%`, or `all`.
    """
    examples: list[str] | None = None
    """These rows of the source are withdrawn wherever they were seen. They are named as in
    `observations.csv`: by number from 0, or by an image's path.
    """
    label: str | None = None
    """If set, the examples are given this class in place of the one that they had."""

    @model_validator(mode="before")
    @classmethod
    def _check_the_time_is_given(cls, given: Any) -> Any:
        is_known = isinstance(given, dict) and given.keys() <= cls.layout().keys()
        if is_known and given.get("at") is None:
            raise fields.KeyProblemError("at", "is missing; give a time, such as 30s")
        return given

    @field_validator("clients", mode="before")
    @classmethod
    def _check_clients(cls, given: object) -> object:
        if isinstance(given, str) and given.endswith("%"):
            units.parse_fraction(given)
            return given
        if given is None or (isinstance(given, str) and given == EVERYONE):
            return given
        if AGGREGATOR in (names := _texts(given)):
            raise ValueError("an aggregator sees no examples, so it has none to withdraw")
        return names

    @field_validator("examples", mode="before")
    @classmethod
    def _check_examples(cls, given: object) -> object:
        return None if given is None else _texts(given)

    @field_validator("label", mode="before")
    @classmethod
    def _check_label(cls, given: object) -> object:
        return None if given is None else units.text_of(given)

    @model_validator(mode="after")
    def _check_what_is_withdrawn(self) -> Self:
        if self.clients is None and self.examples is None:
            raise fields.KeyProblemError("clients", "is missing; give clients or examples")
        if self.clients is not None and self.examples is not None:
            raise fields.KeyProblemError("examples", "can't stand beside clients; make two items")
        if self.label is not None and self.examples is None:
            raise fields.KeyProblemError("label", "needs examples, and not clients")
        return self
