"""The keys of `learner`: what a client does with the examples that it sees."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple, TypeAlias

from pydantic import Field, field_validator

from p2p_recon.basics.errors import suggest
from p2p_recon.scenario.fields import Duration, Fraction, Section, typed

HeadName: TypeAlias = Literal[
    "nearest-mean", "cosine", "shared-covariance", "scatter", "class-variance", "own-covariance"
]
HEADS_OF_CONTRIBUTIONS = ("scatter", "own-covariance")

OML_RATE, OML_OUTPUTS = 0.03, 1000


class Method(NamedTuple):
    peers: Mapping[str, str] = MappingProxyType({})
    """For each protocol that can carry it, its class of peer. The default is first; none is any."""
    loss: str | None = None
    """The pretraining that it has by default."""
    keys: tuple[str, ...] = ()
    """Those of `learner` that it reads."""
    meets: Literal["classes", "domains", "either"] = "either"


_SGD = ("epochs", "batch", "learning_rate", "weight_decay", "training_time_us")
_IN_DOMAINS = {
    "central": "gradient.rounds.star:StarClient",
    "push-sum": "gradient.rounds.mesh:MeshClient",
    "isolated": "gradient.rounds.client:LoneClient",
}
_STORING = {"central": "Client", "ledger": "Ledger", "flood": "Flood"}
_MATCHING = ("ledger", "central", "thrifty", "flood", "isolated")


def _in_domains(*keys: str) -> Method:
    return Method(_IN_DOMAINS, None, (*_SGD, "hidden", "mixes", *keys), "domains")


def _from_a_head(protocol: str, peer: str, *keys: str) -> Method:
    return Method({protocol: f"gradient.{peer}"}, "classification", keys, "classes")


METHODS = {
    "prototypes": Method(),
    "stored": Method({name: f"gossip.stored:Storing{kind}" for name, kind in _STORING.items()}),
    "squared-step": Method({"central": "gossip.squared_step:SquaredStepClient"}),
    "icarl": _from_a_head(
        "central", "icarl:IcarlClient", *_SGD, "wait_us", "exemplars", "server_steps"
    ),
    "lower": _from_a_head("central", "lower:LowerClient", *_SGD, "wait_us"),
    "upper": _from_a_head("isolated", "upper:UpperPeer"),
    "oml": Method({"isolated": "gradient.oml:OmlPeer"}, "oml", ("learning_rate",), "classes"),
    "domain-prototypes": Method(
        {name: f"gossip.matching:Matching{name.title()}" for name in _MATCHING},
        keys=("threshold",),
        meets="domains",
    ),
    "pfeddil": _in_domains("threshold", "strength"),
    "pfeddil-no-shared-layers": _in_domains("threshold", "strength"),
    "pfeddil-no-correlation": _in_domains("threshold", "strength"),
    "pfeddil-no-migration": _in_domains("threshold"),
    "fedavg": _in_domains(),
    "fedprox": _in_domains("strength"),
    "fedcil": _in_domains("strength"),
    "dann": _in_domains("strength"),
    "source-only": _in_domains(),
    "sharing": _in_domains(),
    "disjoint": _in_domains(),
}


class Learner(Section):
    name: str = Field(
        default="prototypes",
        description="One of the [learners](learners.md), or of those for [domains](domains.md).",
    )
    epochs: int | None = Field(
        default=None,
        ge=1,
        le=10_000,
        description="Of a client on a mission; `null` is 30 for `icarl`, 50 for `lower`, and with "
        "domains 1 a round.",
    )
    batch: int = Field(default=64, ge=2, le=65_536, description="Images in a step of SGD.")
    learning_rate: float | None = Field(
        default=None,
        gt=0,
        le=10,
        description="SGD's; `null` is 0.01, 0.03 for `oml`, and with domains the "
        "[method's own](domains.md#learners).",
    )
    weight_decay: float = Field(default=1e-3, ge=0, le=1, description="The L2 penalty.")
    exemplars: int = Field(
        default=4000, ge=1, description="Images that `icarl` keeps, shared evenly among classes."
    )
    server_steps: int = Field(
        default=50, ge=0, le=10**6, description="Of `icarl`'s aggregator, after each average."
    )
    training_time_us: Duration = Field(
        default=typed("0s"),
        alias="training_time",
        description="The simulated time from a mission until its weights are ready to send.",
    )
    wait_us: Duration = Field(
        default=typed("30s"),
        alias="wait",
        description="How long after one client's weights the aggregator waits for the others'.",
    )
    threshold: Fraction = Field(
        default=0.5,
        alias="lambda",
        description="A task that [matches](domains.md#pfeddil) nothing so well gets a model of its "
        "own. 0 keeps one model, and 1 one a domain.",
    )
    strength: float | None = Field(
        default=None,
        ge=0,
        le=1000,
        description="The weight of a method's own term of the loss, such as migration or "
        "FedProx's pull. `null` is the [method's own](domains.md#learners).",
    )
    hidden: int = Field(
        default=256, ge=1, le=8192, description="Units of the layer trained on a frozen backbone."
    )
    mixes: int = Field(
        default=4,
        ge=1,
        le=1000,
        description="With [no server](domains.md#with-no-server): the times a round that clients "
        "share their models. More bring them closer, and cost bytes.",
    )

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in METHODS:
            raise ValueError(f"must be a learner's name; {suggest(name, METHODS)}")
        return name
