"""The building blocks of the schema: a section of keys, and the kinds of value."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    model_validator,
)

from p2p_recon.errors import suggest
from p2p_recon.scenario import units


class KeyProblemError(ValueError):
    """Raised by a check of a whole section, to blame one of its keys."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_default=True, allow_inf_nan=False
    )

    @classmethod
    def layout(cls) -> dict[str, type["Section"] | None]:
        """Each key as users write it, with its section if it opens one."""
        return {
            field.alias or name: kind
            if isinstance(kind, type) and issubclass(kind, Section)
            else None
            for name, field in cls.model_fields.items()
            for kind in [field.annotation]
        }

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if given is None:
            return {}
        if isinstance(given, cls):
            return given
        known = cls.layout()
        if not isinstance(given, dict):
            raise ValueError(f"must hold keys, such as {{{next(iter(known))}: ...}}")
        for key in given:
            if key not in known:
                raise KeyProblemError(key, f"unknown key; {cls._hint(key)}")
        return given

    @classmethod
    def _hint(cls, key: str) -> str:
        head, dot, rest = key.partition(".")
        if dot and cls.layout().get(head):
            return f"did you mean '{head}: {{{rest}: ...}}'?"
        homes = [name for name, inner in cls.layout().items() if inner and key in inner.layout()]
        if homes:
            return f"did you mean to indent it under {' or '.join(map(repr, homes))}?"
        return suggest(key, cls.layout())


def typed(text: str) -> Any:
    """A default as a user would type it. It is parsed like any other value."""
    return text


def _positive(duration_us: int) -> int:
    if duration_us < 1:
        raise ValueError("must be at least 1us")
    return duration_us


Duration = Annotated[
    int, BeforeValidator(units.parse_duration), PlainSerializer(units.format_duration)
]
Period = Annotated[Duration, AfterValidator(_positive)]
Bandwidth = Annotated[
    int, BeforeValidator(units.parse_bandwidth), PlainSerializer(units.format_bandwidth)
]
Fraction = Annotated[float, BeforeValidator(units.parse_fraction)]
