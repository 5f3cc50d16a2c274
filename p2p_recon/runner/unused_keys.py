"""A key that is set to no effect gets a note, so that nobody credits it with a result."""

from collections.abc import Iterator
from typing import TypeAlias

from p2p_recon.core.dataset import Dataset
from p2p_recon.core.plugins import traits_of
from p2p_recon.engine.plan import Plan
from p2p_recon.families.family import Family
from p2p_recon.migrations.earlier_defaults import ALWAYS_STORED
from p2p_recon.scenario.data import SOURCES_WITH_BASE_CLASSES, TEST_SHARE
from p2p_recon.scenario.fields import key_of, setting_at
from p2p_recon.scenario.plugins import choose
from p2p_recon.scenario.topology import DEFAULT_GENERATOR

_Unused: TypeAlias = Iterator[tuple[tuple[str, ...], str]]
"""This yields fields of one section, each with when or why they make no difference."""


def unused_key_notes(plan: Plan, dataset: Dataset, family: Family) -> list[str]:
    notes: dict[str, str] = {}
    defaults, _ = choose({"began_with": plan.scenario.began_with})
    implied = [traits_of(each.kind).defaults for each in plan.plugins]
    for section, find in _SECTIONS.items():
        of_family = family.unused_options(plan) if section == "learner" else ()
        for names, why in (*find(plan, dataset), *of_family):
            for name in names:
                key = f"{section}.{key_of(name)}"
                usual = [ALWAYS_STORED.get(key, setting_at(defaults, key))]
                usual += (each[key] for each in implied if key in each)
                if setting_at(plan.scenario, key) not in (None, *usual):
                    notes.setdefault(key, f"{key} makes no difference {why}")
    return list(notes.values())


def _data(plan: Plan, dataset: Dataset) -> _Unused:
    data = plan.scenario.data
    has_domains = dataset.domains is not None
    if has_domains and data.base_classes:
        yield ("base_classes",), "with domains, which have none"
    if dataset.has_own_split or (data.source in SOURCES_WITH_BASE_CLASSES and not has_domains):
        share = () if has_domains and data.test_share == TEST_SHARE else ("test_share",)
        yield ("test_per_class", *share), f"to {dataset.title}, which has its own split"
    if data.source in SOURCES_WITH_BASE_CLASSES and not has_domains:
        yield ("base_classes",), f"to {dataset.title}, which has its own split"
    if data.test_share is not None:
        yield ("test_per_class",), "beside data.test_share"
    if not data.has_rows:
        yield ("label_column", "id_column", "ignore_columns"), f"to {dataset.title}"
    if not (data.has_rows or data.is_table):
        yield ("inputs",), f"to {dataset.title}"
    if not data.has_image_files:
        yield ("unreadable", "white_level"), f"to {dataset.title}"


def _backbone(plan: Plan, dataset: Dataset) -> _Unused:
    backbone = plan.scenario.backbone
    if plan.scenario.data.has_embeddings and not (dataset.tensors and backbone.module is not None):
        name = () if dataset.domains is not None and backbone.name == "conv3" else ("name",)
        keys = (*name, "weights", "last_channels", "pooled")
        yield keys, f"since {dataset.title} holds embeddings"
    if plan.takes_pixels and not (dataset.domains is not None and backbone.name == "conv3"):
        yield ("name", "weights", "last_channels", "pooled"), "since the model is given pixels"
    if backbone.name != "conv4":
        yield ("pooled",), f"to {backbone.name}"


def _pretraining(plan: Plan, dataset: Dataset) -> _Unused:
    backbone, recipe = plan.scenario.backbone, plan.scenario.backbone.pretraining
    has_domains, is_unused = dataset.domains is not None, plan.scenario.data.has_embeddings
    if has_domains or not backbone.is_pretrained_here or is_unused or plan.takes_pixels:
        # With domains, the seed draws the layers that are trained.
        keys = tuple(at for at in type(recipe).model_fields if at != "seed" or not has_domains)
        yield keys, "since nothing is pretrained"
    if recipe.schedule == "cosine":
        yield ("halve_every",), "with the schedule cosine"
    if recipe.batch:
        yield ("classes", "min_shots", "max_shots"), "with a batch"


def _unread(plan: Plan, section: str, always: tuple[str, ...]) -> tuple[str, ...]:
    """Return a section's keys that none of this run's plug-ins reads."""
    read = plan.plugins.listed_keys() | {f"{section}.{name}" for name in (*always, "options")}
    names = setting_at(plan.scenario, section).layout()
    return tuple(name for name in names if f"{section}.{name}" not in read)


def _learner(plan: Plan, dataset: Dataset) -> _Unused:
    names = f"to {plan.plugins.learner.name} over {plan.plugins.protocol.name}"
    yield _unread(plan, "learner", ("name",)), names


def _missions(plan: Plan, dataset: Dataset) -> _Unused:
    yield _unread(plan, "missions", ("mode", "every")), f"to {plan.plugins.workload.name}"
    if "missions.skew" not in plan.plugins.listed_keys():
        return
    if (log := dataset.observation_log) is not None:
        timing = () if log.times_us is None else ("classes", "examples", "every_us")
        yield ("reshare", "count", "skew", *timing), f"when {dataset.title} is replayed"
    skews = {"regions": ["region"], "alpha": ["dirichlet", "sizes"], "zipf": ["popularity"]}
    if "missions.examples" not in plan.plugins.listed_keys():
        skews["classes"] = ["classes"]
    for key, users in skews.items():
        if plan.scenario.missions.skew not in users:
            yield (key,), f"without the skew {' or '.join(users)}"


def _topology(plan: Plan, dataset: Dataset) -> _Unused:
    settings = plan.scenario.topology
    if (
        plan.aggregator is not None
        and settings.generator
        and plan.scenario.missions.skew != "region"
    ):
        is_usual = settings.generator == DEFAULT_GENERATOR
        yield ("k", "p") if is_usual else ("generator",), "to a star round an aggregator"


def _network(plan: Plan, dataset: Dataset) -> _Unused:
    edges = [values for *_, values in plan.topology.graph.edges(data=True)]
    for name in ("latency_us", "bandwidth_bit_s", "loss"):
        if edges and all(name in values for values in edges):
            yield (name,), "since every link has its own; topology.attributes: false ignores those"
    if not (plan.scenario.network.loss or any(values.get("loss") for values in edges)):
        yield ("burst_us", "retries"), "without loss"
    if not plan.scenario.network.reorder:
        yield ("reorder_delay_us",), "without network.reorder"


def _gossip(plan: Plan, dataset: Dataset) -> _Unused:
    yield tuple(plan.protocol.ignores), f"to {plan.plugins.protocol.name}"
    if plan.use_of_beats == "none":
        yield ("every_us",), f"to {plan.plugins.protocol.name} unless it pulls"


def _privacy(plan: Plan, dataset: Dataset) -> _Unused:
    if not plan.scenario.privacy.noise:
        yield ("delta", "seed"), "without privacy.noise"


def _evaluation(plan: Plan, dataset: Dataset) -> _Unused:
    if plan.schedule:
        yield ("points",), "with domains, which are evaluated by rounds"
    elif not plan.evals:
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
