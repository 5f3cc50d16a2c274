"""What a user should know about a plan before it runs."""

from p2p_recon.basics.wording import counted
from p2p_recon.data.dataset import Dataset
from p2p_recon.gradient.outfit import Outfit
from p2p_recon.network.sources import motion_end_us
from p2p_recon.planning.plan import Plan
from p2p_recon.scenario.data import NAMED_SOURCES, TEST_SHARE, Data
from p2p_recon.scenario.learner import METHODS, Learner
from p2p_recon.scenario.missions import KEYS_OF_DOMAINS, KEYS_OF_DRAWS, KEYS_OF_SKEWS, Missions
from p2p_recon.scenario.schema import Gossip
from p2p_recon.scenario.units import SECOND_US, format_bytes, format_duration

_MOST_NAMED = 20


def slow_link_notes(plan: Plan, outfit: Outfit | None) -> list[str]:
    """A round with domains needs time for a model to come and go, or for each of its mixes."""
    scenario = plan.scenario
    speeds = [
        link.network.bandwidth_bit_s for each in plan.links.values() for link in each.values()
    ]
    if not (plan.course and outfit and speeds) or scenario.gossip.protocol == "isolated":
        return []
    size = sum(map(len, outfit.model.pack(scenario.gossip.codec)[-1]))
    trips = 2 if plan.aggregator is not None else scenario.learner.mixes + 1
    needed_us = scenario.learner.training_time_us + trips * 8 * size * SECOND_US // min(speeds)
    if needed_us < plan.course.every_us:
        return []
    return [
        f"a round's models of {format_bytes(size)} take {needed_us / SECOND_US:,.1f} s, which is "
        "longer than missions.every, so some come late; raise that or network.bandwidth"
    ]


def plan_notes(plan: Plan, dataset: Dataset) -> list[str]:
    scenario = plan.scenario
    notes = [f"topology: {note}" for note in plan.wiring.notes] + plan.outages.notes
    notes += _missions_notes(plan, dataset) + _data_notes(dataset, scenario.data)
    if plan.course and scenario.data.base_classes not in (0, Data().base_classes):
        notes.append("data.base_classes makes no difference with domains, which have none")
    is_trained = plan.course is None and scenario.backbone.is_pretrained_here
    recipe = scenario.backbone.pretraining.model_dump(exclude_defaults=True)
    if not is_trained and recipe.keys() - {"seed"}:
        notes.append("backbone.pretraining makes no difference, since nothing is pretrained")
    has_split = plan.course and scenario.data.source in ("glyphs", "digits")
    if has_split and scenario.data.test_share != TEST_SHARE:
        notes.append(f"{scenario.data.source} has its own split into training and test examples")
    if scenario.data.source in NAMED_SOURCES and not plan.course:
        notes += [
            f"data.{key} applies to a path only; {scenario.data.source} has its own split"
            for key in ("base_classes", "test_per_class")
            if getattr(scenario.data, key) != getattr(Data(), key)
        ]
    notes += [
        f"gossip.{key.removesuffix('_us')} makes no difference to {scenario.gossip.protocol_name}"
        for key in plan.protocol.ignores
        if getattr(scenario.gossip, key) != getattr(Gossip(), key)
    ]
    learner = scenario.learner
    notes += [
        f"learner.{about.alias or key} makes no difference to {learner.name}"
        for key, about in Learner.model_fields.items()
        if key not in ("name", *METHODS[learner.name].keys)
        and getattr(learner, key) != getattr(Learner(), key)
    ]
    if learner.name == "oml" and (loss := scenario.backbone.pretraining.loss) != "oml":
        notes.append(f"the backbone is pretrained with the {loss} loss, not meta-trained for OML")
    if scenario.head not in ("nearest-mean", "own-covariance") and not plan.protocol.keeps_means:
        notes.append(f"the head is pooled's and isolated's only; {learner.name} has its own")
    if plan.aggregator is not None and not scenario.topology.generator:
        notes.append("the star's links to its aggregator are used, and not the topology's")
    if not isinstance(scenario.gossip.protocol, str):
        notes.append("the protocol was given as a class, so a run folder has no copy of its code")
    has_contacts = any("contacts" in edge for *_, edge in plan.wiring.graph.edges(data=True))
    last_mission_s = plan.missions[-1].time_us / SECOND_US if plan.missions else 0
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
    if (parts := len(plan.components)) > 1:
        notes.append(f"the links that are ever up leave the fleet in {parts:,} separate parts")
    frozen_us = None if plan.aggregator else motion_end_us(scenario)
    if frozen_us is not None and frozen_us / SECOND_US < last_mission_s:
        notes.append(
            f"the topology stops changing at {format_duration(frozen_us)}, before the last "
            "mission; topology.duration sets that"
        )
    if scenario.runtime.clock == "wall":
        real_s = last_planned_s / scenario.runtime.speed
        notes.append(f"this takes at least {real_s:,.0f} real seconds; runtime.speed changes that")
    return notes


def _missions_notes(plan: Plan, dataset: Dataset) -> list[str]:
    settings, sizes = plan.scenario.missions, ("classes", "examples")
    if plan.course:
        unused = dict.fromkeys((*sizes, *KEYS_OF_DRAWS, "regions", "zipf"), "with domains")
    else:
        unused = dict.fromkeys(KEYS_OF_DOMAINS, "without domains")
        unused |= {key: f"without the skew {skew}" for skew, key in KEYS_OF_SKEWS.items()}
        unused["alpha"] = "without domains or the skew dirichlet"
        unused.pop(KEYS_OF_SKEWS.get(settings.skew, ""), None)
    if dataset.diary is not None:
        timing = () if dataset.diary.times_us is None else (*sizes, "every_us")
        unused |= dict.fromkeys((*KEYS_OF_DRAWS, *timing), f"when {dataset.title} is replayed")
    return [
        f"missions.{key.removesuffix('_us')} makes no difference {when}"
        for key, when in unused.items()
        if getattr(settings, key) != getattr(Missions(), key)
    ]


def _data_notes(dataset: Dataset, settings: Data) -> list[str]:
    skipped = list(dataset.skipped.items())
    notes = [f"{name} is left out: {cause}" for name, cause in skipped[:_MOST_NAMED]]
    if len(skipped) > _MOST_NAMED:
        notes.append(f"summary.json names all {len(skipped):,} images that are left out")
    if settings.source not in NAMED_SOURCES and (leaks := dataset.leaks()):
        notes.append(
            f"both train and test have {counted(len(leaks), 'example')}, which flatters the "
            f"accuracy: {leaks[0][0]} is tested on, and is a copy of {leaks[0][1]}"
            + ". summary.json has them all"
            * (len(leaks) > 1)
        )
    return [*dataset.notes, *notes]
