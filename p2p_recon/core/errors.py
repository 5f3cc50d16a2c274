"""The failures that a user is told about without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Something that the user gave is wrong. `key` is the scenario key at fault, if one is."""

    def __init__(self, cause: str, *, key: str | None = None) -> None:
        super().__init__(f"{key}: {cause}" if key else cause)
        self.key = key


class RunError(Exception):
    """The input was sound, but the run could not go on."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Suggest the closest choice as a question, or list them all if none is close."""
    options = list(choices)
    if close := difflib.get_close_matches(word.lower(), options, n=1):
        return f"did you mean '{close[0]}'?"
    return f"expected one of: {', '.join(options)}"
