"""The schema's verdict on a document, as one problem in plain words."""

from typing import Any

from pydantic import ValidationError

from p2p_recon.basics.errors import InputError, suggest
from p2p_recon.scenario.fields import KeyProblemError
from p2p_recon.scenario.schema import Scenario


def check_scenario(document: dict[str, Any]) -> Scenario:
    try:
        return Scenario.model_validate(document)
    except ValidationError as error:
        raise _first_problem(error) from None


def _first_problem(error: ValidationError) -> InputError:
    problem = error.errors()[0]
    path = _keys_in(problem["loc"])
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblemError):
        return InputError(str(cause), key=".".join([*path, cause.key]))
    text = str(cause or problem["msg"]).replace("Input should", "must").split(", unable to")[0]
    if len(path) < len(problem["loc"]) and path[0] in ("clients", "gossip", "privacy", "runtime"):
        # Only a key that may be `auto` has a union's branch in its location.
        text += ", 'all' or 'auto'" if path[-1] == "fanout" else ", or 'auto'"
    if problem["type"] == "literal_error" and isinstance(problem["input"], str):
        choices = problem["ctx"]["expected"].split("'")[1::2]
        if (hint := suggest(problem["input"], choices)).endswith("?"):
            text += f"; {hint}"
    given = "nothing" if problem["input"] is None else repr(problem["input"])[:80]
    return InputError(f"{text} (got {given})", key=".".join(path))


def _keys_in(location: tuple[int | str, ...]) -> list[str]:
    keys, section = [], Scenario.layout()
    for part in location:
        if isinstance(part, str):
            if part not in section:
                break
            section = inner.layout() if (inner := section[part]) else {}
        keys.append(str(part))
    return keys
