"""The `topology` section, whose keys depend on the generator that it names."""

from typing import Any

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from p2p_recon.errors import suggest
from p2p_recon.scenario.fields import Fraction, KeyProblemError, Section

GENERATOR_DEFAULTS: dict[str, dict[str, float]] = {
    "ring": {},
    "path": {},
    "star": {},
    "wheel": {},
    "complete": {},
    "random_regular": {"d": 4},
    "erdos_renyi": {"p": 0.5},
    "watts_strogatz": {"k": 4, "p": 0.2},
    "connected_watts_strogatz": {"k": 4, "p": 0.2},
    "newman_watts_strogatz": {"k": 4, "p": 0.2},
    "barabasi_albert": {"m": 2},
    "powerlaw_cluster": {"m": 2, "p": 0.2},
    "random_geometric": {"radius": 0.5},
}
DEFAULT_GENERATOR = "watts_strogatz"


def generator_name(given: object) -> str:
    """Our name for a generator, which may be given as networkx spells it."""
    name = str(given).lower().replace("-", "_").removesuffix("_graph")
    return {"cycle": "ring", "gnp_random": "erdos_renyi"}.get(name, name)


class Topology(Section):
    generator: str | None = Field(
        default=None, description="A networkx generator; see [Topologies](topologies.md)."
    )
    file: str | None = Field(
        default=None,
        description="An edge list, in place of a generator. It sets the number of clients.",
    )
    k: int | None = Field(default=None, ge=2, description="Neighbours in the ring before rewiring.")
    p: Fraction | None = Field(default=None, description="The generator's probability.")
    d: int | None = Field(default=None, ge=0, description="The degree of every client.")
    m: int | None = Field(default=None, ge=1, description="Links that each new client makes.")
    radius: float | None = Field(default=None, ge=0, description="Range, in the unit square.")

    @model_validator(mode="before")
    @classmethod
    def _fill_generator_defaults(cls, given: Any) -> Any:
        given = {} if given is None else given
        if not isinstance(given, dict) or not given.keys() <= cls.model_fields.keys():
            return given  # Section's own check words these.
        given = {key: value for key, value in given.items() if value is not None}
        if "file" in given:
            for key in sorted(given.keys() - {"file"}):
                raise KeyProblemError(key, "can't be used with topology.file")
            return given
        name = generator_name(given.pop("generator", DEFAULT_GENERATOR))
        if name not in GENERATOR_DEFAULTS:
            hint = suggest(name, GENERATOR_DEFAULTS)
            raise KeyProblemError("generator", f"unknown generator '{name}'; {hint}")
        defaults = GENERATOR_DEFAULTS[name]
        for key in sorted(given.keys() - defaults.keys()):
            takes = " and ".join(defaults) or "no settings"
            raise KeyProblemError(key, f"not a setting of {name}, which takes {takes}")
        return {"generator": name, **defaults, **given}

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value is not None}
