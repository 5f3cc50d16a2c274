"""The keys that a scenario sets to no effect. Each gets a note, so that nobody credits it."""

from collections.abc import Iterator
from functools import reduce
from typing import TypeAlias

from p2p_recon.data.dataset import Dataset
from p2p_recon.planning.plan import Plan
from p2p_recon.scenario.data import NAMED_SOURCES, TEST_SHARE
from p2p_recon.scenario.learner import METHODS, Learner
from p2p_recon.scenario.missions import KEYS_OF_DOMAINS, KEYS_OF_DRAWS, KEYS_OF_SKEWS
from p2p_recon.scenario.schema import Scenario

_Unused: TypeAlias = Iterator[tuple[tuple[str, ...], str]]
"""Fields of one section, each with when or why they make no difference."""

_DEFAULTS = Scenario()


def unused_key_notes(plan: Plan, dataset: Dataset) -> list[str]:
    notes: dict[str, str] = {}
    for section, find in _SECTIONS.items():
        given, usual = (
            reduce(getattr, section.split("."), at) for at in (plan.scenario, _DEFAULTS)
        )
        for names, why in find(plan, dataset):
            for name in (name for name in names if getattr(given, name) != getattr(usual, name)):
                key = f"{section}.{type(given).model_fields[name].alias or name}"
                notes.setdefault(key, f"{key} makes no difference {why}")
    return list(notes.values())


def _data(plan: Plan, dataset: Dataset) -> _Unused:
    data = plan.scenario.data
    if plan.course and data.base_classes:
        yield ("base_classes",), "with domains, which have none"
    if dataset.has_own_split or (data.source in NAMED_SOURCES and not plan.course):
        share = () if plan.course and data.test_share == TEST_SHARE else ("test_share",)
        yield ("test_per_class", *share), f"to {dataset.title}, which has its own split"
    if data.source in NAMED_SOURCES and not plan.course:
        yield ("base_classes",), f"to {dataset.title}, which has its own split"
    if data.test_share is not None:
        yield ("test_per_class",), "beside data.test_share"
    if not data.has_image_files:
        yield ("unreadable", "white_level"), f"to {dataset.title}"


def _backbone(plan: Plan, dataset: Dataset) -> _Unused:
    backbone = plan.scenario.backbone
    if plan.scenario.data.has_embeddings:
        name = () if plan.course and backbone.name == "conv3" else ("name",)
        keys = (*name, "weights", "preprocessing", "last_channels", "pooled")
        yield keys, f"since {dataset.title} holds embeddings"
    if backbone.name != "conv4":
        yield ("pooled",), f"to {backbone.name}"
    if not backbone.is_from_library:
        yield ("preprocessing",), f"to {backbone.name}"


def _pretraining(plan: Plan, dataset: Dataset) -> _Unused:
    backbone, recipe = plan.scenario.backbone, plan.scenario.backbone.pretraining
    if plan.course or not backbone.is_pretrained_here or plan.scenario.data.has_embeddings:
        # With domains, the seed draws the layers that are trained.
        keys = tuple(at for at in type(recipe).model_fields if at != "seed" or not plan.course)
        yield keys, "since nothing is pretrained"
    if recipe.schedule == "cosine":
        yield ("halve_every",), "with the schedule cosine"
    if recipe.batch:
        yield ("classes", "min_shots", "max_shots"), "with a batch"


def _learner(plan: Plan, dataset: Dataset) -> _Unused:
    name = plan.scenario.learner.name
    read = ("name", *METHODS[name].keys)
    yield tuple(key for key in Learner.model_fields if key not in read), f"to {name}"
    if not (plan.scenario.backbone.is_frozen or plan.scenario.data.has_embeddings):
        yield ("hidden",), "when the backbone itself is trained"
    if plan.scenario.gossip.protocol != "push-sum":
        yield ("mixes",), "without push-sum"


def _missions(plan: Plan, dataset: Dataset) -> _Unused:
    sizes, own = ("classes", "examples"), KEYS_OF_SKEWS.get(plan.scenario.missions.skew)
    if dataset.diary is not None:
        timing = () if dataset.diary.times_us is None else (*sizes, "every_us")
        yield (*KEYS_OF_DRAWS, *timing), f"when {dataset.title} is replayed"
    if plan.course:
        yield (*sizes, *KEYS_OF_DRAWS, "regions", "zipf"), "with domains"
        return
    if own != "alpha":
        yield ("alpha",), "without domains or the skew dirichlet"
    yield tuple(key for key in KEYS_OF_DOMAINS if key != own), "without domains"
    yield from (
        ((key,), f"without the skew {at}") for at, key in KEYS_OF_SKEWS.items() if key != own
    )


def _topology(plan: Plan, dataset: Dataset) -> _Unused:
    topology = plan.scenario.topology
    if (
        plan.aggregator is not None
        and topology.generator
        and plan.scenario.missions.skew != "region"
    ):
        is_usual = topology.generator == _DEFAULTS.topology.generator
        yield ("k", "p") if is_usual else ("generator",), "to a star round an aggregator"


def _network(plan: Plan, dataset: Dataset) -> _Unused:
    edges = [values for *_, values in plan.wiring.graph.edges(data=True)]
    for name in ("latency_us", "bandwidth_bit_s", "loss"):
        if edges and all(name in values for values in edges):
            yield (name,), "since every link has its own; topology.attributes: false ignores those"
    if not (plan.scenario.network.loss or any(values.get("loss") for values in edges)):
        yield ("burst_us",), "without loss"
    if not plan.scenario.network.reorder:
        yield ("reorder_delay_us",), "without network.reorder"


def _gossip(plan: Plan, dataset: Dataset) -> _Unused:
    gossip = plan.scenario.gossip
    yield tuple(plan.protocol.ignores), f"to {gossip.protocol_name}"
    if plan.protocol._beat_use(gossip) == "none":
        yield ("every_us",), f"to {gossip.protocol_name} unless it pulls"


def _privacy(plan: Plan, dataset: Dataset) -> _Unused:
    if not plan.scenario.privacy.noise:
        yield ("delta",), "without privacy.noise"


def _evaluation(plan: Plan, dataset: Dataset) -> _Unused:
    if plan.course:
        yield ("points",), "with domains, which are evaluated by rounds"
    elif plan.scenario.missions.mode != "rounds":
        yield ("every_round",), "without rounds or domains"
    if not dataset.base_classes:
        yield ("base",), "with no base classes"


def _runtime(plan: Plan, dataset: Dataset) -> _Unused:
    if plan.scenario.runtime.clock == "virtual":
        yield ("speed",), "on the virtual clock"
    elif plan.scenario.runtime.checkpoint_every_us:
        yield ("checkpoint_every_us",), "on the wall clock, which has no checkpoints"
    if plan.scenario.runtime.engine == "local":
        yield ("cluster_wait_us",), "without Ray"


_SECTIONS = {
    "data": _data,
    "backbone": _backbone,
    "backbone.pretraining": _pretraining,
    "learner": _learner,
    "missions": _missions,
    "topology": _topology,
    "network": _network,
    "gossip": _gossip,
    "privacy": _privacy,
    "evaluation": _evaluation,
    "runtime": _runtime,
}
