"""The `topology` section, whose keys depend on where the graph comes from."""

from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from p2p_recon.basics.errors import suggest
from p2p_recon.scenario.fields import (
    Distance,
    Duration,
    Fraction,
    KeyProblemError,
    SparseSection,
    Speed,
    with_defaults,
)
from p2p_recon.scenario.file_options import FileOptions

_SAMPLING = {"every": "1s", "duration": None}
_ANY_GRAPH = {"directed": None, "attributes": None, "min_contact": None}

GENERATOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "ring": {},
    "path": {},
    "star": {},
    "wheel": {},
    "complete": {},
    "grid": {"width": None},
    "tree": {"children": 2},
    "random_regular": {"d": 4},
    "erdos_renyi": {"p": 0.5},
    "watts_strogatz": {"k": 4, "p": 0.2},
    "connected_watts_strogatz": {"k": 4, "p": 0.2},
    "newman_watts_strogatz": {"k": 4, "p": 0.2},
    "barabasi_albert": {"m": 2},
    "powerlaw_cluster": {"m": 2, "p": 0.2},
    "random_geometric": {"radius": 0.5},
    "clustered": {"clusters": 3, "p": 0.8, "bridges": 1},
    "random_waypoint": {"area": "1km", "range": "250m", "speed": "10m/s", "pause": "0s"}
    | _SAMPLING,
}
DEFAULT_GENERATOR = "watts_strogatz"
_SPELLINGS = {
    "cycle": "ring",
    "gnp_random": "erdos_renyi",
    "grid_2d": "grid",
    "full_rary_tree": "tree",
}


def generator_name(given: object) -> str:
    """Our name for a generator, which may be given as networkx spells it."""
    name = str(given).lower().replace("-", "_").removesuffix("_graph")
    return _SPELLINGS.get(name, name)


class _Sources(SparseSection):
    generator: str | None = Field(
        default=None, description="How to make the graph; see [Topologies](topologies.md)."
    )
    file: str | None = Field(
        default=None,
        description="A graph or a contact trace, in place of a generator. It sets the clients.",
    )
    links: Any = Field(
        default=None,
        exclude=True,
        description="In place of either: a list of `[a, b]` or `[a, b, start, end]`. "
        "From Python, also a networkx graph or a function of time.",
    )
    directed: bool | None = Field(
        default=None, description="Whether edges go one way only; `null` is as the source says."
    )
    attributes: bool | None = Field(
        default=None,
        description="`false` ignores the source's latencies, bandwidths, losses and coordinates.",
    )
    min_contact_us: Duration | None = Field(
        default=None, alias="min_contact", description="Shorter contacts are lengthened to this."
    )

    @field_validator("links")
    @classmethod
    def _check_links(cls, given: object) -> object:
        is_graph = hasattr(given, "adjacency")  # networkx is too slow to import for this.
        if not (isinstance(given, list | tuple | None) or is_graph or callable(given)):
            raise ValueError("must be a list of [a, b] or [a, b, start, end]")
        return given


class Topology(FileOptions, _Sources):
    k: int | None = Field(default=None, ge=2, description="Neighbours in the ring before rewiring.")
    p: Fraction | None = Field(default=None, description="The generator's probability.")
    d: int | None = Field(default=None, ge=0, description="The degree of every client.")
    m: int | None = Field(default=None, ge=1, description="Links that each new client makes.")
    radius: float | None = Field(default=None, ge=0, description="Range, in the unit square.")
    width: int | None = Field(default=None, ge=1, description="Clients in a row of the grid.")
    children: int | None = Field(default=None, ge=1, description="Of each client in the tree.")
    clusters: int | None = Field(default=None, ge=1, description="Groups of equal size.")
    bridges: int | None = Field(
        default=None, ge=0, description="Links from each cluster to the next."
    )
    area_m: Annotated[Distance, Field(gt=0)] | None = Field(
        default=None, alias="area", description="The side of the square that clients move in."
    )
    speed_m_s: Speed | None = Field(
        default=None, alias="speed", description="Of a moving client, ±50% on each leg."
    )
    pause_us: Duration | None = Field(
        default=None, alias="pause", description="The wait at each waypoint."
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        given = {} if given is None else given
        if not isinstance(given, dict) or not given.keys() <= cls.layout().keys():
            return given  # Section's own check words these.
        given = {key: value for key, value in given.items() if value is not None}
        if "file" in given:
            keys = {"file": None, **_ANY_GRAPH, **dict.fromkeys(FileOptions.layout())}
            return with_defaults(given, keys, "can't be used with topology.file")
        if "links" in given:
            keys = {"links": None, **_ANY_GRAPH, **(_SAMPLING if callable(given["links"]) else {})}
            return with_defaults(given, keys, "can't be used with these topology.links")
        name = generator_name(given.pop("generator", DEFAULT_GENERATOR))
        if name not in GENERATOR_DEFAULTS:
            hint = suggest(name, GENERATOR_DEFAULTS)
            raise KeyProblemError("generator", f"unknown generator '{name}'; {hint}")
        defaults = GENERATOR_DEFAULTS[name]
        refusal = f"not a setting of {name}, which takes {', '.join(defaults) or 'no settings'}"
        return {"generator": name, **with_defaults(given, defaults, refusal)}
