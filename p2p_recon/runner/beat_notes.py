"""Notes on the beat of a plan whose timing is final."""

import statistics
from collections.abc import Iterator

from p2p_recon.core.units import FOREVER, format_duration
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.timing import USUAL_BEAT_US, contacts_of

_MANY_ROUNDS = 20_000


def beat_notes(plan: Plan) -> list[str]:
    return [*_choice_notes(plan), *_round_notes(plan), *_contact_notes(plan)]


def _choice_notes(plan: Plan) -> Iterator[str]:
    given_us, beat = plan.scenario.gossip.every_us, format_duration(plan.every_us)
    if given_us == "auto" and plan.every_us != USUAL_BEAT_US:
        yield f"gossip.every: auto is {beat} here"
    elif given_us not in ("auto", plan.every_us):
        yield f"a round doesn't fit in gossip.every, so the beat is {beat}"


def _round_notes(plan: Plan) -> Iterator[str]:
    if plan.timetable is None or plan.scenario.learner.rounds is not None:
        return
    round_us = sum(plan.timetable.trips_us) + plan.scenario.learner.training_time_us
    if round_us > plan.every_us and plan.scenario.runtime.until_us is not None:
        yield (
            f"a round can take {format_duration(round_us)}, which is more than one beat; "
            "gossip.every: auto fits it"
        )
    if (rounds := plan.rounds_by(plan.training_end_us)) > _MANY_ROUNDS:
        yield f"clients train on each of {rounds:,} beats; gossip.every: auto makes the run quicker"


def _contact_notes(plan: Plan) -> Iterator[str]:
    lengths_us = [end - start for start, end in contacts_of(plan.topology) if end != FOREVER]
    if not lengths_us or "budget" in plan.protocol.ignores:
        return
    if plan.use_of_beats != "always":
        if plan.plugins.give("one push"):
            yield (
                "flood pushes only to those in contact at that moment, and never again. With "
                "contacts that come and go, give it gossip.exchange: both"
            )
    elif plan.scenario.gossip.every_us != "auto":
        # A contact that is shorter than the beat has one only by chance.
        missed = statistics.fmean(max(0, 1 - length_us / plan.every_us) for length_us in lengths_us)
        if missed > 0.5:
            yield (
                f"{missed:.0%} of the contacts are over before a beat comes, and "
                f"{plan.plugins.protocol.name} asks or sends only on one; try a shorter "
                "gossip.every, or auto"
            )
