"""What a user should know about a plan before it runs."""

import statistics
from collections.abc import Sequence

from p2p_recon.basics.wording import counted
from p2p_recon.data.dataset import Dataset
from p2p_recon.gossip.flood import FloodPeer
from p2p_recon.gradient.outfit import Outfit
from p2p_recon.network.sources import motion_end_us
from p2p_recon.network.spans import FOREVER
from p2p_recon.planning.plan import Plan
from p2p_recon.planning.unused_keys import unused_key_notes
from p2p_recon.scenario.data import NAMED_SOURCES, Data
from p2p_recon.scenario.units import SECOND_US, format_bytes, format_duration

_MOST_NAMED = 20
_EARLY, _MOSTLY_SPENT = 0.25, 0.75
_NEARLY_BLACK = 32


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
    notes += _data_notes(dataset, scenario.data) + unused_key_notes(plan, dataset)
    notes += _beat_notes(plan)
    learner = scenario.learner
    if (
        plan.protocol.takes_images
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


def _beat_notes(plan: Plan) -> list[str]:
    gossip, notes = plan.scenario.gossip, []
    use, name = plan.protocol._beat_use(gossip), gossip.protocol_name
    if gossip.every_us == "auto" and use != "none":
        notes.append(f"gossip.every: auto is {format_duration(plan.every_us)} here")
    spans = (
        at for *_, edge in plan.wiring.graph.edges(data=True) for at in edge.get("contacts", ())
    )
    lengths_us: list[int] = [end - start for start, end in spans if end != FOREVER]
    if not lengths_us or gossip.every_us == "auto":
        return notes
    if use == "always":
        # A contact that is shorter than the beat has one only by chance.
        missed = statistics.fmean(max(0, 1 - length_us / plan.every_us) for length_us in lengths_us)
        if missed > 0.5:
            notes.append(
                f"{missed:.0%} of the contacts are over before a beat comes, and {name} asks or "
                "sends only on one; try a shorter gossip.every, or auto"
            )
    elif issubclass(plan.protocol, FloodPeer):
        notes.append(
            "flood pushes only to those in contact at that moment, and never again. With contacts "
            "that come and go, give it gossip.exchange: both and gossip.every: auto"
        )
    return notes


def early_spending_notes(
    plan: Plan, floor: int, points: Sequence[tuple[float, float]]
) -> list[str]:
    """`points` are the evaluations' seconds, each with the bytes per client by then."""
    gossip = plan.scenario.gossip
    if not gossip.budget or gossip.budget.is_rate or not plan.regret_times_us:
        return []
    allowed, last_s = gossip.budget.with_floor(floor).amount, plan.missions[-1].time_us / SECOND_US
    for time, sent in points:
        if time <= last_s * _EARLY and sent >= allowed * _MOSTLY_SPENT > 0:
            can_wait = plan.protocol._beat_use(gossip) == "always" and gossip.every_us != "auto"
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
