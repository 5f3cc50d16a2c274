"""What the six kinds of plug-in share: options, traits, and the registry of their names."""

import dataclasses
import pkgutil
import re
import traceback
from abc import ABC
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple


class Traits(NamedTuple):
    """This says what a plug-in needs of the others and gives to them, in words such as `means`.

    A run is refused unless something gives every word that is needed.
    """

    needs: tuple[str, ...] = ()
    gives: tuple[str, ...] = ()
    defaults: Mapping[str, object] = {}
    """The plug-in implies these values for scenario keys that aren't given, by dotted name."""
    variants: tuple[type | str, ...] = ()
    """These are the protocol's other classes, or their paths. A run takes one that suits it."""


class Plugin(ABC):
    """This is the base of the six interfaces. The values of a nested `Options` are in `setup`."""

    traits: ClassVar[Traits] = Traits()

    def __init__(self, setup: Any) -> None:
        self.setup = setup


def option(default: Any, description: str = "", *, key: str | None = None) -> Any:
    """Declare a field of `Options`. `key` is a scenario key that is another spelling of it."""
    metadata = {"description": description, "key": key}
    if default.__hash__ is None:
        return dataclasses.field(default_factory=partial(deepcopy, default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def traits_of(plugin: type) -> Traits:
    """Return a class's `Traits`, skipping any attribute `traits` that is something else."""
    found = (vars(base).get("traits") for base in plugin.__mro__)
    return next(each for each in found if isinstance(each, Traits))


class Kind(NamedTuple):
    """A kind is one of the six interfaces, with the keys that choose and configure its class."""

    noun: str
    interface: str
    key: str
    options_key: str
    built_in: dict[str, str]
    """This maps names to class paths, which are imported on first use. The first is the default."""

    @property
    def group(self) -> str:
        """Return the entry-point group in which installed packages offer plug-ins of this kind."""
        return f"p2p_recon.{self.noun}s"

    @property
    def base(self) -> Any:
        return pkgutil.resolve_name(f"p2p_recon.{self.interface}")

    def built_in_class(self, name: str) -> Any:
        return pkgutil.resolve_name(f"p2p_recon.{self.built_in[name]}")


SGD_METHODS = {
    "dpsgd": "families.sgd.dpsgd:DpsgdPeer",
    "gossip-learning": "families.sgd.gossip_learning:GossipLearningPeer",
    "epidemic": "families.sgd.epidemic:EpidemicPeer",
    "choco": "families.sgd.choco:ChocoPeer",
}
"""These are protocols. As a learner's name, each stands for the learner `sgd` over it."""
_PROTOCOLS = {
    "ledger": "families.prototypes.ledger:LedgerPeer",
    "thrifty": "families.prototypes.thrifty.peer:ThriftyPeer",
    "central": "families.prototypes.central:CentralClient",
    "flood": "families.prototypes.flood:FloodPeer",
    "average": "families.prototypes.baselines:AveragePeer",
    "push-sum": "families.prototypes.baselines:PushSumPeer",
    "naive": "families.prototypes.baselines:NaivePeer",
    "isolated": "families.prototypes.isolated:IsolatedPeer",
    **SGD_METHODS,
}
_LEARNERS = {
    "prototypes": "core.learner:Learner",
    "stored": "families.prototypes.ablations:Stored",
    "squared-step": "families.prototypes.ablations:SquaredStep",
    "icarl": "families.incremental.baselines:Icarl",
    "lower": "families.incremental.baselines:Lower",
    "upper": "families.incremental.baselines:Upper",
    "oml": "families.incremental.oml:Oml",
    "domain-prototypes": "families.prototypes.ablations:DomainPrototypes",
    "pfeddil": "families.domains.pfeddil:PFedDil",
    "pfeddil-no-shared-layers": "families.domains.pfeddil:NoSharedLayers",
    "pfeddil-no-correlation": "families.domains.pfeddil:NoCorrelation",
    "pfeddil-no-migration": "families.domains.pfeddil:NoMigration",
    "fedavg": "families.domains.fedavg:FedAvg",
    "fedprox": "families.domains.fedavg:FedProx",
    "fedcil": "families.domains.adversarial:FedCil",
    "dann": "families.domains.adversarial:Dann",
    "source-only": "families.domains.fedavg:SourceOnly",
    "sharing": "families.domains.fedavg:Sharing",
    "disjoint": "families.domains.fedavg:Disjoint",
    **dict.fromkeys(("sgd", *SGD_METHODS), "families.sgd.client:Sgd"),
}
_HEADS = {
    "nearest-mean": "families.prototypes.heads.nearest_mean:NearestMeanHead",
    "cosine": "families.prototypes.heads.covariance:Cosine",
    "shared-covariance": "families.prototypes.heads.covariance:SharedCovariance",
    "scatter": "families.prototypes.heads.covariance:Scatter",
    "class-variance": "families.prototypes.heads.covariance:ClassVariance",
    "own-covariance": "families.prototypes.heads.covariance:OwnCovariance",
    "lda": "families.prototypes.heads.second_order:Lda",
    "ridge": "families.prototypes.heads.second_order:Ridge",
}
_CODECS = {
    "float32": "core.codec:Float32",
    "float16": "core.codec:Float16",
    "int8": "core.codec:Int8",
    "int4": "core.codec:Int4",
    "top-k": "families.sgd.compression:TopK",
    "random-k": "families.sgd.compression:RandomK",
}
_WORKLOADS = {
    "staggered": "data.workloads:Staggered",
    "rounds": "data.workloads:Rounds",
    "domains": "data.workloads:Domains",
    "static": "data.workloads:Static",
}
_METRICS = {
    "classes-known": "core.scoring:ClassesKnown",
    "worst-class": "core.scoring:WorstClass",
}
PROTOCOLS = Kind("protocol", "core.peer:Peer", "gossip.protocol", "gossip.options", _PROTOCOLS)
LEARNERS = Kind("learner", "core.learner:Learner", "learner.name", "learner.options", _LEARNERS)
HEADS = Kind("head", "core.scoring:Head", "head", "head_options", _HEADS)
CODECS = Kind("codec", "core.codec:Codec", "gossip.codec", "gossip.codec_options", _CODECS)
WORKLOADS = Kind(
    "workload", "core.workload:Workload", "missions.mode", "missions.options", _WORKLOADS
)
METRICS = Kind(
    "metric", "core.scoring:Metric", "evaluation.metrics", "evaluation.metric_options", _METRICS
)
KINDS = LEARNERS, PROTOCOLS, HEADS, CODECS, WORKLOADS, METRICS
"""The learner is first, since its defaults may choose the others."""


def name_of(given: object) -> str:
    """Return a plug-in's name as a file writes it. From Python, `given` may be the class."""
    return f"{given.__module__}:{given.__qualname__}" if isinstance(given, type) else str(given)


def is_built_in(plugin: type) -> bool:
    return plugin.__module__.startswith("p2p_recon.")


class Culprit(NamedTuple):
    """This names the user's method in which an error arose, with the user's frames from there."""

    method: str
    frames: str


def culprit_of(error: BaseException) -> Culprit | None:
    """Find the last call from this package into a user's plug-in. It costs a sound run nothing."""
    package, method, was_ours, frames = Path(__file__).parents[1], None, True, []
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        is_ours = Path(code.co_filename).is_relative_to(package)
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        owner = owner if isinstance(owner, type) else type(owner)
        if was_ours and not is_ours and issubclass(owner, Plugin):
            method = f"{owner.__name__}.{code.co_name}"
        if method and not is_ours:
            frames.append((frame, line))
        was_ours = is_ours
    if method is None:  # A call with the wrong arguments never enters the method.
        called = re.match(r"(?:.*\.)?(\w+\.\w+)\(\) (takes|missing|got)", str(error))
        is_wrong_call = called and was_ours and isinstance(error, TypeError)
        return Culprit(called[1], "") if called and is_wrong_call else None
    return Culprit(method, "".join(traceback.StackSummary.extract(iter(frames)).format()).rstrip())


@contextmanager
def naming_plugins() -> Iterator[None]:
    """Add a note to an error from a user's plug-in that names the class and the method."""
    try:
        yield
    except Exception as error:
        if culprit := culprit_of(error):
            error.add_note(f"in {culprit.method}")
        raise


def plugin_failure(error: BaseException) -> str | None:
    """Return one message for an error that arose in a user's plug-in, or None for any other."""
    if (culprit := culprit_of(error)) is None:
        return None
    notes = (each for each in getattr(error, "__notes__", []) if each != f"in {culprit.method}")
    said = ", ".join([f"{culprit.method} raised {type(error).__name__}: {error}", *notes])
    if not culprit.frames:
        return f"{culprit.method} must take the arguments of the method that it overrides: {error}"
    return f"{said}\nTraceback (most recent call last):\n{culprit.frames}"
