"""How version 0.1 prepared images. Only a stored run's scenario may still ask for that."""

from typing import Annotated, Any

from pydantic import Field

from p2p_recon.core.errors import InputError
from p2p_recon.scenario.fields import value_at

PerImage = Annotated[str, Field(pattern="^per-image$")]
"""This is no `Literal`, which an error would offer as a choice."""

_SQUARE, _WHITE = "backbone.preprocessing", "data.white_level"
_IN_0_1 = {_SQUARE: "square", _WHITE: "per-image"}
_UPGRADES = {
    _SQUARE: "leave it out, and set data.image_size to keep images small",
    _WHITE: "give the level that is white, such as 4095 for 12 bits",
}


def refuse_in_a_new_run(document: dict[str, Any]) -> None:
    for key, value in _IN_0_1.items():
        if value_at(document, key) == value and "began_with" not in document:
            cause = f"{value} has been removed; {_UPGRADES[key]}"
            raise InputError(f"{cause}. A stored run still resumes with it", key=key)


def takes_squares(document: dict[str, Any]) -> bool:
    is_pretrained = "/" in str(value_at(document, "backbone.name"))
    return is_pretrained and value_at(document, _SQUARE) == "square"


def preparation_in(stored: dict[str, Any]) -> dict[str, str]:
    """Return those of these values that a stored scenario has."""
    return {key: value for key, value in _IN_0_1.items() if value_at(stored, key) == value}


def preparation_in_0_1(scenario: Any) -> dict[str, str]:
    """Return those that apply to a scenario. Version 0.1 had no keys for them."""
    applies = {_SQUARE: scenario.backbone.is_from_library, _WHITE: scenario.data.has_image_files}
    return {key: value for key, value in _IN_0_1.items() if applies[key]}
