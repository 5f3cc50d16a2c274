"""The keys of `missions`: what each client sees, and when."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from p2p_recon.scenario.data import as_sequence
from p2p_recon.scenario.fields import Fraction, Period, Section, typed

KEYS_OF_DOMAINS = ("order", "alpha", "rounds", "active")
KEYS_OF_SKEWS = {"region": "regions", "dirichlet": "alpha", "popularity": "zipf"}
KEYS_OF_DRAWS = ("reshare", "count", "skew")
POPULAR_RESHARE = 0.3


def _as_order(given: object) -> object:
    if given in ("same", "shuffled"):
        return given
    if not isinstance(given, list | tuple) or not given or isinstance(given[0], str):
        raise ValueError("must be same, shuffled, or sequences such as [[a, b], [b, a]]")
    sequences = tuple(map(as_sequence, given))
    if len(set(map(len, sequences))) > 1:
        raise ValueError("must hold sequences of one length")
    return sequences


Order = Annotated[
    Literal["same", "shuffled"] | tuple[tuple[str, ...], ...], BeforeValidator(_as_order)
]


class Missions(Section):
    classes: int = Field(default=5, ge=1, description="Field classes in a mission.")
    examples: int = Field(default=5, ge=1, description="Examples of each.")
    every_us: Period = Field(
        default=typed("10s"),
        alias="every",
        description="A client's mean time between missions, ±50%; or the time between rounds.",
    )
    mode: Literal["staggered", "rounds", "domains"] = Field(
        default="staggered",
        description="With [`rounds`](results.md#rounds), all clients have their missions at once. "
        "With [`domains`](domains.md), each has one a domain.",
    )
    reshare: Fraction = Field(
        default=0.0,
        description="The chance that a drawn example is one that some client has already seen.",
    )
    count: int | None = Field(
        default=None,
        ge=1,
        description="Missions a client, at most; `null` goes on until the data ends.",
    )
    skew: Literal["none", "region", "dirichlet", "popularity"] = Field(
        default="none", description="How clients come to [see different things](#skew)."
    )
    regions: int = Field(
        default=4,
        ge=1,
        le=100,
        description="With `region`: parts of the graph, each with its classes.",
    )
    zipf: float = Field(
        default=1.0,
        ge=0,
        le=10,
        description="With `popularity`: a class, or an image to reshare, is drawn in proportion to "
        "1 ÷ its rank to this power.",
    )
    order: Order = Field(
        default="same",
        description="With domains: `same` for all clients, `shuffled` for each, or sequences that "
        "are dealt to the clients in turn.",
    )
    alpha: float = Field(
        default=1.0,
        ge=1e-6,
        le=1e6,
        description="With `dirichlet` or domains: the α that shares each class among the clients. "
        "A small one gives each client few classes.",
    )
    rounds: int = Field(
        default=10, ge=1, le=10_000, description="With domains: rounds of training on each."
    )
    active: Annotated[Fraction, Field(gt=0)] = Field(
        default=1.0, description="With domains: the share of the clients that train in a round."
    )
