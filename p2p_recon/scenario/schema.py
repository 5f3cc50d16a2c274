"""Every scenario key, with its default and what it means. docs/scenarios.md lists them."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_serializer, field_validator, model_validator

from p2p_recon.basics.errors import suggest
from p2p_recon.scenario.backbone import PRETRAINED_SIDE, Backbone
from p2p_recon.scenario.budget import BudgetField
from p2p_recon.scenario.data import DOMAIN_SOURCES, TEST_SHARE, Data, names_images
from p2p_recon.scenario.faults import Fault
from p2p_recon.scenario.fields import (
    Bandwidth,
    Duration,
    Fraction,
    KeyProblemError,
    Period,
    PeriodOrAuto,
    Ratio,
    Section,
    Seed,
    Size,
    typed,
)
from p2p_recon.scenario.learner import METHODS, HeadName, Learner
from p2p_recon.scenario.missions import POPULAR_RESHARE, Missions
from p2p_recon.scenario.privacy import Privacy
from p2p_recon.scenario.topology import Topology

FORMAT = 1
MAX_CLIENTS = 1_000_000
NAMED_PROTOCOLS = (
    "ledger",
    "thrifty",
    "central",
    "flood",
    "average",
    "push-sum",
    "naive",
    "isolated",
)


_IMPLIED_IF_NULL = ("data", "image_size"), ("privacy", "clip")


class Clients(Section):
    count: int = Field(default=6, ge=1, le=MAX_CLIENTS, description="The size of the fleet.")
    gpu_fraction: Fraction | Literal["auto"] = Field(
        default="auto",
        description="The share of a GPU, and of its memory, for each client actor. "
        "`auto` shares out the GPUs there are; 0 uses none.",
    )


class Network(Section):
    latency_us: Duration = Field(
        default=typed("20ms"), alias="latency", description="One way; 0 is taken as 1us."
    )
    jitter_us: Duration = Field(
        default=typed("0s"),
        alias="jitter",
        description="Extra delay, uniform up to this. It reorders messages.",
    )
    bandwidth_bit_s: Bandwidth = Field(
        default=typed("1Mbit/s"),
        alias="bandwidth",
        description="Of each link, each way. Messages queue for it.",
    )
    loss: Fraction = Field(default=0.0, description="The chance that a message is dropped.")
    burst_us: Duration = Field(
        default=typed("0s"),
        alias="burst",
        description="The mean length of a spell in which a link loses everything. "
        "`loss` is then their share of the time; 0 loses messages one by one.",
    )
    repeat: Fraction = Field(default=0.0, description="The chance that a link makes a second copy.")
    reorder: Fraction = Field(
        default=0.0, description="The chance that a message is held back, for others to overtake."
    )
    reorder_delay_us: Duration = Field(
        default=typed("1s"), alias="reorder_delay", description="The longest that it is held."
    )
    corrupt: Fraction = Field(
        default=0.0, description="The chance that bytes of a message are changed on the way."
    )


class Gossip(Section):
    protocol: Any = Field(
        default="ledger",
        description="One of the [protocols](protocols.md), or [your own](own-protocol.md) as "
        "`module:Class`. `central` ignores `topology`.",
    )
    every_us: PeriodOrAuto = Field(
        default=typed("1s"),
        alias="every",
        description="How often a peer with news speaks. Shorter lowers regret and costs bytes. "
        "[`auto`](protocols.md#choosing-the-beat) paces the protocol over the run.",
    )
    codec: Literal["float32", "float16", "int8", "int4"] = Field(
        default="float32",
        description="How [vectors travel](budgets.md#codecs). Fewer bits blur them.",
    )
    projection: int | None = Field(
        default=None,
        ge=1,
        description="Keep so many principal components of the base classes; `null` keeps all.",
    )
    variance: bool = Field(
        default=False,
        description="Carry each class's [variance](learners.md#variance) too, at twice the bytes.",
    )
    merge: Literal["mean", "robust"] = Field(
        default="mean",
        description="With `ledger` or `flood`, [`robust`](bad-peers.md#the-robust-merge) "
        "withstands faulty clients, and is no longer exact.",
    )
    budget: BudgetField | None = Field(
        default=None,
        description="What a client [may send](budgets.md): a total such as `200kB` or `10 floors`, "
        "or a rate such as `2kB/s`. `null` is no cap.",
    )
    growth: Ratio | Literal["auto"] = Field(
        default="auto",
        description="A class is sent again once its count has grown by this share. More saves "
        "bytes, and leaves prototypes staler. `auto` follows the budget.",
    )
    exchange: Literal["push", "pull", "both"] = Field(
        default="push",
        description="Whether a baseline sends to those it picks, asks them, or both.",
    )
    fanout: Annotated[int, Field(ge=1)] | Literal["all", "auto"] = Field(
        default="auto",
        description="Neighbours that a baseline picks at once. `auto`: `all` for `flood`, else 1.",
    )

    @property
    def protocol_name(self) -> str:
        """From Python, `protocol` may be the class itself."""
        given = self.protocol
        return given if isinstance(given, str) else f"{given.__module__}:{given.__qualname__}"

    @field_serializer("protocol")
    def _write_protocol(self, protocol: object) -> str:
        return self.protocol_name

    @field_validator("protocol")
    @classmethod
    def _check_protocol(cls, given: object) -> object:
        is_import = isinstance(given, str) and re.fullmatch(r"[^\s:]+:[^\s:]+", given)
        if not (is_import or isinstance(given, type) or given in NAMED_PROTOCOLS):
            hint = suggest(str(given), NAMED_PROTOCOLS)
            raise ValueError(f"must be a protocol's name or module:Class; {hint}")
        return given


class Evaluation(Section):
    points: int = Field(
        default=20,
        ge=1,
        le=10_000,
        description="Evaluations during the missions. More refine the regret.",
    )
    sample: Annotated[int, Field(ge=2)] | Literal["all", "auto"] = Field(
        default="auto",
        description="The clients [drawn](results.md#large-fleets) for each evaluation but the "
        "last. `auto`: all of up to 200, else 50.",
    )
    every_round: int = Field(
        default=1,
        ge=1,
        description="With [rounds](results.md#rounds) or domains: evaluate one round in so many, "
        "and the last.",
    )
    base: bool = Field(
        default=True,
        description="With `false`, base classes are neither tested nor among the answers.",
    )
    cross_entropy: bool = Field(
        default=False, description="Measure the cross-entropy too, which takes longer."
    )


class Runtime(Section):
    engine: Literal["ray", "local"] = Field(
        default="ray", description="`ray` runs actors; `local` runs in this process, without Ray."
    )
    clock: Literal["virtual", "wall"] = Field(
        default="virtual", description="`virtual` is repeatable; `wall` is real asynchrony."
    )
    actors: Annotated[int, Field(ge=1)] | Literal["auto"] = Field(
        default="auto",
        description="Client actors. [`auto`](clusters.md#actors): one a client up to 16 clients, "
        "else at most one a CPU.",
    )
    memory: Size | None = Field(
        default=None,
        description="A run that [would need more](clusters.md#memory) is refused. `null` is what "
        "the machine has free, or the cluster's.",
    )
    checkpoint_every_us: Period | None = Field(
        default=typed("5min"),
        alias="checkpoint_every",
        description="The real time between [checkpoints](checkpoints.md), on the virtual clock; "
        "`null` makes none.",
    )
    cluster_wait_us: Duration = Field(
        default=typed("5min"),
        alias="cluster_wait",
        description="The real time that a cluster is given to [find room](clusters.md#actors), "
        "as by scaling up.",
    )
    speed: float = Field(
        default=1.0, gt=0, le=1e6, description="On the wall clock: simulated seconds in a real one."
    )
    until_us: Duration | None = Field(
        default=None,
        alias="until",
        description="When an unsettled run ends; `null` is ten minutes after the last mission, "
        "contact or fault.",
    )


class Scenario(Section):
    format: int = Field(default=FORMAT, ge=1, description="The version of this file format.")
    seed: Seed = Field(
        default=0, description="Decides the missions, the graph, the timers and the faults."
    )
    data: Data = Data()
    backbone: Backbone = Backbone()
    learner: Learner = Learner()
    head: HeadName = Field(
        default="nearest-mean", description="How prototypes [classify](learners.md#heads)."
    )
    clients: Clients = Clients()
    missions: Missions = Missions()
    topology: Topology = Topology()
    network: Network = Network()
    faults: tuple[Fault, ...] = ()
    gossip: Gossip = Gossip()
    privacy: Privacy = Privacy()
    evaluation: Evaluation = Evaluation()
    runtime: Runtime = Runtime()

    @property
    def uses_library_preprocessing(self) -> bool:
        is_asked = self.backbone.is_from_library and self.backbone.preprocessing == "library"
        return is_asked and not self.data.has_embeddings

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_is_implied(cls, given: Any) -> Any:
        """A learner, a head or domains bring the defaults that they need. Given keys stay."""
        if isinstance(given, dict):
            for name, key in _IMPLIED_IF_NULL:
                if isinstance(section := given.get(name), dict) and section.get(key, 0) is None:
                    given = given | {name: {at: section[at] for at in section if at != key}}
            for key, value in _implied_by(given).items():
                if value is not None:
                    given = _with_default(given, key.split("."), value)
        return given

    @field_validator("faults", mode="before")
    @classmethod
    def _check_faults_are_listed(cls, given: object) -> object:
        if isinstance(given, dict) and (number := next(iter(map(str, given)), "")).isdecimal():
            raise KeyProblemError(number, "there is no such fault; they are counted from 0")
        if not isinstance(given, list | tuple | None):
            raise ValueError("must be a list, such as [{kind: partition, at: 10s, until: 1min}]")
        return given or ()

    @field_validator("format")
    @classmethod
    def _refuse_newer_format(cls, version: int) -> int:
        if version > FORMAT:
            raise ValueError(f"is newer than format {FORMAT}; upgrade p2p-recon")
        return version


def _implied_by(given: dict[str, Any]) -> dict[str, object]:
    learner, data, missions, backbone, privacy = (
        section if isinstance(section := given.get(key), dict) else {}
        for key in ("learner", "data", "missions", "backbone", "privacy")
    )
    method = METHODS.get(str(learner.get("name")), METHODS["prototypes"])
    implied: dict[str, object] = {
        "gossip.protocol": next(iter(method.peers), None),
        "backbone.pretraining.loss": method.loss,
        "evaluation.base": False if learner.get("name") == "oml" else None,
        "head": "own-covariance" if method.meets == "domains" else None,
        "gossip.variance": given.get("head") == "class-variance" or None,
        "privacy.clip": "auto" if _is_positive(privacy.get("noise")) else None,
        "missions.reshare": POPULAR_RESHARE if missions.get("skew") == "popularity" else None,
    }
    has_domains = data.get("domains") is not None or data.get("source") in DOMAIN_SOURCES
    if has_domains or method.meets == "domains" or missions.get("mode") == "domains":
        implied |= {
            "data.domains": "all",
            "data.test_share": None if "test_per_class" in data else TEST_SHARE,
            "backbone.name": "conv3",
            "missions.mode": "domains",
            "missions.every": "1min",
        }
    elif names_images(str(data.get("source", "glyphs"))):
        is_square = "/" in str(backbone.get("name")) and backbone.get("preprocessing") == "square"
        has_module = backbone.get("module") is not None
        implied["data.image_size"] = PRETRAINED_SIDE if is_square or has_module else None
    return implied


def _is_positive(given: Any) -> bool:
    try:
        return float(given) > 0
    except (TypeError, ValueError, OverflowError):
        return False


def _with_default(section: Any, path: list[str], value: object) -> Any:
    if not isinstance(section, dict | None):
        return section
    head, *rest = path
    keys = section or {}
    inner = _with_default(keys.get(head), rest, value) if rest else keys.get(head, value)
    return {**keys, head: inner}
