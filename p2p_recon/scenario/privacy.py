"""The keys of `privacy`: what is done to embeddings before a client's peer is given them."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from p2p_recon.scenario.fields import Fraction, Section

_LEAST_NOISE = 1e-100


class Privacy(Section):
    min_examples: int = Field(
        default=1,
        ge=1,
        description="[No vector leaves](privacy.md#a-least-number-of-examples) a client with "
        "fewer examples behind it. More hold more back.",
    )
    noise: float = Field(
        default=0.0,
        ge=0,
        le=1e4,
        description="[Gaussian noise](privacy.md#noise) on each sum of clipped embeddings: its "
        "deviation, in units of `clip`.",
    )
    clip: Annotated[float, Field(gt=0, le=1e15)] | Literal["auto"] | None = Field(
        default=None,
        description="The farthest that an embedding may lie from the base classes' centre. "
        "`auto` is their examples' median. `null` clips nothing, or with noise is `auto`.",
    )
    delta: Annotated[Fraction, Field(ge=1e-30, lt=1)] = Field(
        default=1e-5, description="The δ at which the summary gives ε."
    )

    @field_validator("noise")
    @classmethod
    def _check_noise(cls, noise: float) -> float:
        if 0 < noise < _LEAST_NOISE:
            raise ValueError(
                f"must be 0, or at least {_LEAST_NOISE:g}; ε would be too large to work out"
            )
        return noise

    @property
    def is_on(self) -> bool:
        return self.min_examples > 1 or self.clip is not None
