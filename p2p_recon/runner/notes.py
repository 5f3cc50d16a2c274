"""What a user is told before a run: whether it fits in memory, and notes on its plan.

A key that is set to no effect gets a note, so that nobody credits it with a result.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from p2p_recon.core.codec import Codecs
from p2p_recon.core.errors import InputError
from p2p_recon.core.machine import free_memory
from p2p_recon.core.messages import ID_BYTES
from p2p_recon.core.model import InitialModel
from p2p_recon.core.plugins import KINDS, traits_of
from p2p_recon.core.units import SECOND_US, counted, format_bytes, format_duration
from p2p_recon.core.workload import Dataset
from p2p_recon.data.workloads import expected_observations
from p2p_recon.engine.plan import Plan
from p2p_recon.families.prototypes.baselines import TablePeer
from p2p_recon.families.prototypes.central import CentralClient
from p2p_recon.families.prototypes.log import MOST_BUNDLED_BYTES, LogPeer
from p2p_recon.families.prototypes.thrifty.peer import ThriftyPeer
from p2p_recon.families.references import MOST_TRAINED_ALONE
from p2p_recon.families.sgd.epidemic import EpidemicPeer
from p2p_recon.network.topology import motion_end_us
from p2p_recon.results.record import MAX_STORED_NUMBERS
from p2p_recon.scenario.data import NAMED_SOURCES, SOURCES_WITH_BASE_CLASSES, TEST_SHARE, Data
from p2p_recon.scenario.fields import as_list, setting_at
from p2p_recon.scenario.plugins import Plugins
from p2p_recon.scenario.schema import CODE_KEYS, Scenario

# These are bytes, fitted to benchmarks/settling.py at 1,000 clients and more.
_DRIVER_CLIENT, _DRIVER_LINK, _DRIVER_OBSERVATION = 2_000, 1_500, 400
_HOST_CLIENT, _HOST_LINK, _HOST_OBSERVATION = 3_000, 3_000, 600
_PARAMETERS = {"conv4": 114_000, "conv3": 98_000, "resnet18": 11_200_000}


class Need(NamedTuple):
    """This is the memory that a run needs, in bytes, beyond what Python and the data set take."""

    driver: float
    """The driver holds the graph, the plan, the references and the results."""
    hosts: float
    """The Hosts hold the peers, their links and their messages."""


def check_memory(scenario: Scenario, plugins: Plugins, dataset: Dataset, links: float) -> None:
    _check_room(scenario, plugins, estimate(scenario, plugins, dataset, links))


def _check_room(scenario: Scenario, plugins: Plugins, need: Need) -> None:
    given = scenario.runtime.memory
    size, room, where = sum(need), free_memory(), "this machine has {} free"
    if given is not None:
        room, where = given, "runtime.memory is {}"
    elif size > room and scenario.runtime.engine == "ray":
        from p2p_recon.engine.ray.session import cluster_memory

        cluster = cluster_memory()
        if cluster is not None and need.driver <= room:
            room, where = cluster, "the Ray cluster has {}"
    if size > room:
        cluster_advice = ", or a larger cluster" if scenario.runtime.engine == "ray" else ""
        anyway = "set" if given is None else "raise"
        raise InputError(
            f"{scenario.clients.count:,} clients with {plugins.protocol.name} would need "
            f"about {format_bytes(size)} of memory, {format_bytes(need.driver)} of it in the "
            f"driver, but {where.format(format_bytes(room))}. Use fewer clients, links or "
            f"numbers{cluster_advice}; or {anyway} runtime.memory to try anyway",
            key="clients.count" if scenario.topology.generator else "topology",
        )


def estimate(scenario: Scenario, plugins: Plugins, dataset: Dataset, links: float) -> Need:
    """Estimate memory, less what a user's protocol keeps. `links` counts a two-way link once."""
    clients, gossip = scenario.clients.count, scenario.gossip
    dimension = (gossip.projection or dataset.dimension(scenario.backbone)) * (1 + gossip.variance)
    observations = expected_observations(scenario.missions, dataset, clients)
    classes = min(dataset.field_classes, observations)
    driver = clients * _DRIVER_CLIENT + links * _DRIVER_LINK + observations * _DRIVER_OBSERVATION
    driver += 4 * min(clients * classes * dimension, MAX_STORED_NUMBERS)
    hosts = clients * _HOST_CLIENT + links * _HOST_LINK
    hosts += observations * (_HOST_OBSERVATION + 4 * dimension)
    if plugins.head.kind.reads_scatter:
        # A root has at most a row for each example. It is held packed, unpacked and multiplied out.
        hosts += 24 * observations * dimension + min(clients, 64) * 16 * dimension**2
    # Clients that end with equal tables share one, but a run that is cut short may have no two.
    table = 8 * classes * dimension
    is_cut_short = scenario.runtime.until_us is not None or scenario.gossip.budget is not None
    protocol = plugins.protocol.kind
    if plugins.give("domain matching"):
        classes *= len(dataset.domain_names)
    if issubclass(protocol, LogPeer):
        hosts += (
            _logs(scenario, plugins, dataset, dimension, observations)
            + table * clients * is_cut_short
        )
    elif issubclass(protocol, ThriftyPeer):
        missions = observations / scenario.missions.classes / scenario.missions.examples
        hosts += classes * (clients * 500 + links * 150)
        hosts += table * (clients if is_cut_short else min(clients, missions))
    elif issubclass(protocol, TablePeer):
        hosts += clients * 8 * dimension * (dataset.field_classes + classes)
    elif issubclass(protocol, CentralClient):
        hosts += clients * classes * (4 * dimension + 250)
    elif plugins.give("gradients"):
        hosts += observations * dataset.inputs[0].nbytes  # `model_notes` checks the models.
    elif plugins.learner.kind.takes_images:
        hosts += clients * _networks(scenario, dataset, dimension)
    return Need(driver, hosts)


def _networks(scenario: Scenario, dataset: Dataset, dimension: int) -> float:
    """Estimate the bytes of a client's models, their copies elsewhere, and its exemplars."""
    parameters = dimension * scenario.learner.hidden
    parameters = (
        _PARAMETERS.get(scenario.backbone.name, parameters) if dataset.has_images else parameters
    )
    model = 4 * (parameters + len(dataset.class_names) * dimension)
    exemplars = min(scenario.learner.exemplars, len(dataset.labels)) * dataset.inputs[0].nbytes
    models = 4 + len(dataset.domain_names)
    return float(models * model + exemplars * (scenario.learner.name == "icarl"))


def _logs(
    scenario: Scenario, plugins: Plugins, dataset: Dataset, dimension: int, observations: float
) -> float:
    """Estimate the bytes of the log's entries, each client's keys, and the copies on links."""
    missions, network, clients = scenario.missions, scenario.network, scenario.clients.count
    examples = 1 if scenario.learner.name == "stored" else missions.examples
    size = Codecs(plugins.codec.kind, plugins.codec.options)[dimension].size + ID_BYTES * examples
    contributions, patches = observations / examples, observations * missions.reshare / 2
    entries = patches + contributions / max(1, min(missions.classes, MOST_BUNDLED_BYTES // size))
    span_us = max(
        1, observations / missions.examples / missions.classes / clients * missions.every_us
    )
    log_bytes = (contributions + patches) * size
    every_us = SECOND_US if scenario.gossip.every_us == "auto" else scenario.gossip.every_us
    beat_bytes = log_bytes * min(1, every_us / span_us)
    flight_us = network.latency_us + 2 * beat_bytes * SECOND_US / network.bandwidth_bit_s
    in_flight = log_bytes * min(1, flight_us / max(span_us, every_us))
    if budget := scenario.gossip.budget:
        budget = budget.with_floor(dataset.floor_bytes(dimension))
        in_flight = min(in_flight, budget.bytes_by(int(span_us + flight_us)))
    return (contributions + patches) * (2 * size + 8 * dimension) + clients * (
        30 * entries + in_flight
    )


_Unused: TypeAlias = Iterator[tuple[tuple[str, ...], str]]
"""This yields fields of one section, each with when or why they make no difference."""

_DEFAULTS = Scenario()


def unused_key_notes(plan: Plan, dataset: Dataset) -> list[str]:
    notes: dict[str, str] = {}
    defaults = Scenario(began_with=plan.scenario.began_with)
    for section, find in _SECTIONS.items():
        given, usual = (reduce(getattr, section.split("."), at) for at in (plan.scenario, defaults))
        for names, why in find(plan, dataset):
            for name in (name for name in names if getattr(given, name) != getattr(usual, name)):
                key = f"{section}.{type(given).model_fields[name].alias or name}"
                if all(
                    traits_of(at.kind).defaults.get(key) != getattr(given, name)
                    for at in plan.plugins
                ):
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
        keys = ("label_column", "id_column", "ignore_columns") + ("inputs",) * (not data.is_table)
        yield keys, f"to {dataset.title}"
    if not data.has_image_files:
        yield ("unreadable", "white_level"), f"to {dataset.title}"


def _backbone(plan: Plan, dataset: Dataset) -> _Unused:
    backbone = plan.scenario.backbone
    if plan.scenario.data.has_embeddings and not (dataset.tensors and backbone.module is not None):
        name = () if dataset.domains is not None and backbone.name == "conv3" else ("name",)
        keys = (*name, "weights", "preprocessing", "last_channels", "pooled")
        yield keys, f"since {dataset.title} holds embeddings"
    if plan.takes_pixels and not (dataset.domains is not None and backbone.name == "conv3"):
        yield ("name", "weights", "last_channels", "pooled"), "since the model is given pixels"
    if backbone.name != "conv4":
        yield ("pooled",), f"to {backbone.name}"
    if not backbone.is_from_library:
        yield ("preprocessing",), f"to {backbone.name}"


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
    """Return a section's fields that are spellings of no option of this run's plug-ins."""
    fields, read = type(getattr(plan.scenario, section)).model_fields, plan.plugins.spelt_keys()
    unread = (name for name, at in fields.items() if f"{section}.{at.alias or name}" not in read)
    return tuple(name for name in unread if name not in (*always, "options"))


def _learner(plan: Plan, dataset: Dataset) -> _Unused:
    names = f"to {plan.plugins.learner.name} over {plan.plugins.protocol.name}"
    yield _unread(plan, "learner", ("name",)), names
    if plan.plugins.give("gradients"):
        yield ("hidden",) * (plan.scenario.learner.model != "mlp"), "unless learner.model is mlp"
    elif not (plan.scenario.backbone.is_frozen or plan.scenario.data.has_embeddings):
        yield ("hidden",), "when the backbone itself is trained"


def _missions(plan: Plan, dataset: Dataset) -> _Unused:
    yield _unread(plan, "missions", ("mode", "every_us")), f"to {plan.plugins.workload.name}"
    if "missions.skew" not in plan.plugins.spelt_keys():
        return
    if (log := dataset.observation_log) is not None:
        timing = () if log.times_us is None else ("classes", "examples", "every_us")
        yield ("reshare", "count", "skew", *timing), f"when {dataset.title} is replayed"
    skews = {"regions": ["region"], "alpha": ["dirichlet", "sizes"], "zipf": ["popularity"]}
    if "missions.examples" not in plan.plugins.spelt_keys():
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
        is_usual = settings.generator == _DEFAULTS.topology.generator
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


_MOST_NAMED = 20
_EARLY, _MOSTLY_SPENT = 0.25, 0.75
_NEARLY_BLACK = 32


def model_notes(plan: Plan, prepared: Any, *, has_folder: bool) -> list[str]:
    """Return the notes that need the model that the learner has prepared."""
    if not plan.plugins.give("gradients"):
        return _slow_link_notes(plan, prepared)
    from p2p_recon.families.sgd.model_memory import memory_of_models  # It imports torch.

    clients, runtime = plan.clients, plan.scenario.runtime
    has_references = plan.plugins.learner.options.reference_epochs
    size = memory_of_models(
        prepared,
        clients,
        copies=sum(map(len, plan.links.values())) if plan.plugins.protocol.name == "choco" else 0,
        references=min(clients, MOST_TRAINED_ALONE) + 1 if has_references else 0,
        has_checkpoints=bool(runtime.checkpoint_every_us)
        and (has_folder or runtime.engine == "ray"),
    )
    _check_room(plan.scenario, plan.plugins, Need(0, size))
    notes = list(prepared.notes)
    is_complete = all(len(own) == clients - 1 for own in plan.links.values())
    if issubclass(plan.protocol, EpidemicPeer) and not is_complete:
        notes.append(
            "epidemic draws among a client's neighbours only; its paper has "
            "topology.generator: complete"
        )
    return notes


def _slow_link_notes(plan: Plan, prepared: object) -> list[str]:
    """Note if a round is too short for a model to come and go, or for each of its mixes."""
    scenario = plan.scenario
    speeds = [
        link.network.bandwidth_bit_s for each in plan.links.values() for link in each.values()
    ]
    if (
        not (plan.schedule and isinstance(prepared, InitialModel) and speeds)
        or "budget" in plan.protocol.ignores
    ):
        return []
    codec = plan.plugins.codec
    size = sum(map(len, prepared.model.pack(Codecs(codec.kind, codec.options))[-1]))
    trips = 2 if plan.aggregator is not None else scenario.learner.mixes + 1
    needed_us = scenario.learner.training_time_us + trips * 8 * size * SECOND_US // min(speeds)
    if needed_us < plan.schedule.every_us:
        return []
    return [
        f"a round's models of {format_bytes(size)} take {needed_us / SECOND_US:,.1f} s, which is "
        "longer than missions.every, so some come late; raise that or network.bandwidth"
    ]


def plan_notes(plan: Plan, dataset: Dataset) -> list[str]:
    scenario = plan.scenario
    notes = [f"topology: {note}" for note in plan.topology.notes] + plan.fault_schedule.notes
    notes += _data_notes(dataset, scenario.data) + unused_key_notes(plan, dataset)
    learner = scenario.learner
    if (
        plan.learner.takes_images
        and not plan.plugins.give("gradients")
        and scenario.backbone.is_frozen
        and not scenario.data.has_embeddings
    ):
        notes.append(
            f"{scenario.backbone.name} stays frozen as it was given: the learner trains only a "
            f"layer of {learner.hidden:,} units on its embeddings. conv3, conv4 and resnet18 are "
            "trained whole"
        )
    if learner.name == "oml" and (loss := scenario.backbone.pretraining.loss) != "oml":
        notes.append(f"the backbone is pretrained with the {loss} loss, not meta-trained for OML")
    usual_head = traits_of(plan.learner).defaults.get("head", "nearest-mean")
    if scenario.head != usual_head and not plan.plugins.give("means"):
        own = f"{plan.plugins.learner.name} has its own"
        use = "makes no difference" if plan.training_end_us else "is pooled's and isolated's only"
        notes.append(f"the head {use}; {own}")
    if plan.aggregator is not None and not scenario.topology.generator:
        notes.append("the star's links to its aggregator are used, and not the topology's")
    for kind in KINDS:
        if any(isinstance(each, type) for each in as_list(setting_at(scenario, kind.key))):
            notes.append(
                f"the {kind.noun} was given as a class, so a run folder has no copy of its code"
            )
    notes += (
        f"{key} was given from Python, so a run folder has no copy of its code"
        for key in CODE_KEYS
        if callable(setting_at(scenario, key))
    )
    has_contacts = any("contacts" in edge for *_, edge in plan.topology.graph.edges(data=True))
    last_mission_s = plan.regret_end_us / SECOND_US
    last_planned_s = plan.last_planned_us / SECOND_US
    if has_contacts and 0 < 20 * last_mission_s < last_planned_s:
        notes.append(
            f"the missions, and so the regret, end at {last_mission_s:,.0f} s of "
            f"{last_planned_s:,.0f} s; a longer missions.every spreads them out"
        )
    if plan.missions and not plan.regret_times_us:
        notes.append("all missions are at one instant, so there is no regret to average")
    if plan.missions_cut:
        notes.append(f"runtime.until leaves no time for {plan.missions_cut:,} more missions")
    if plan.missions_missed:
        notes.append(f"clients that aren't running miss {counted(plan.missions_missed, 'mission')}")
    idle = plan.clients - len({mission.client for mission in plan.missions})
    if idle and plan.plugins.workload.kind.holds_data:
        notes.append(f"no example is held by {counted(idle, 'client')}")
    if (parts := len(plan.components)) > 1:
        notes.append(f"the links that are ever up leave the fleet in {parts:,} separate parts")
    frozen_us = None if plan.aggregator else motion_end_us(scenario)
    if frozen_us is not None and frozen_us < plan.outline.regret_end_us:
        notes.append(
            f"the topology stops changing at {format_duration(frozen_us)}, before the last "
            "mission; topology.duration sets that"
        )
    if scenario.runtime.clock == "wall":
        real_s = last_planned_s / scenario.runtime.speed
        notes.append(f"this takes at least {real_s:,.0f} real seconds; runtime.speed changes that")
    return notes


def early_spending_notes(
    plan: Plan, floor: int, points: Sequence[tuple[float, float]]
) -> list[str]:
    """Note if a total budget went early. `points` are seconds, each with bytes per client."""
    gossip = plan.scenario.gossip
    if not gossip.budget or gossip.budget.is_rate or not plan.regret_times_us:
        return []
    if plan.plugins.workload.kind.holds_data:
        return []  # All the news is there from the start, so early is best.
    allowed, last_s = gossip.budget.with_floor(floor).amount, plan.regret_end_us / SECOND_US
    for time, sent in points:
        if time <= last_s * _EARLY and sent >= allowed * _MOSTLY_SPENT > 0:
            can_wait = plan.use_of_beats == "always" and gossip.every_us != "auto"
            return [
                f"the budget went early: {format_bytes(sent)} of {format_bytes(allowed)} per "
                f"client in the first {time / last_s:.0%} of the missions' {last_s:,.0f} s"
                + "; gossip.every: auto spreads it over the run"
                * can_wait
            ]
    return []


def _data_notes(dataset: Dataset, settings: Data) -> list[str]:
    skipped = list(dataset.skipped.items())
    notes = [f"{name} is left out: {cause}" for name, cause in skipped[:_MOST_NAMED]]
    if len(skipped) > _MOST_NAMED:
        notes.append(f"summary.json names all {len(skipped):,} images that are left out")
    if settings.has_image_files and dataset.has_images and dataset.inputs.max() < _NEARLY_BLACK:
        notes.append("every image is nearly black; if they have over 8 bits, set data.white_level")
    if settings.source not in NAMED_SOURCES and (leaks := dataset.leaks()):
        notes.append(
            f"both train and test have {counted(len(leaks), 'example')}, which flatters the "
            f"accuracy: {leaks[0][0]} is tested on, and is a copy of {leaks[0][1]}"
            + ". summary.json has them all"
            * (len(leaks) > 1)
        )
    return [*dataset.notes, *notes]
