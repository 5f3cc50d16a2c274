"""The timing of runs that began with version 0.1 or 0.2, whose checkpoints depend on it."""

from dataclasses import replace

from p2p_recon.core.units import FOREVER, SECOND_US
from p2p_recon.engine.timing import (
    GRACE_US,
    Outline,
    Timing,
    affordable_beats,
    beat_us,
    exchange_us,
    least_beat_us,
    linked_us,
    timing_of,
)

_USUAL_ROUNDS = 100


def earlier_timing(outline: Outline) -> Timing:
    timing = timing_of(outline, _beat_us(outline))
    if outline.plugins.give("gradients"):
        timing = _with_training(timing, outline)
    span_us = max(1, timing.training_end_us or timing.regret_end_us)
    return replace(timing, paced_over_us=timing.paced_over_us and span_us)


def _beat_us(outline: Outline) -> int:
    use, links, end_us = outline.use_of_beats, outline.links, outline.missions_end_us
    if outline.scenario.gossip.every_us != "auto" or use == "none" or not any(links.values()):
        return beat_us(outline)
    paced_us = linked_us(links, end_us) // affordable_beats(outline.budget, end_us)
    if use == "news" and outline.budget is None:
        paced_us = min(paced_us, SECOND_US)
    every_us = max(paced_us, min(exchange_us(links), SECOND_US), 2 * least_beat_us(outline), 1)
    return round(every_us, 2 - len(str(every_us)))


def _with_training(timing: Timing, outline: Outline) -> Timing:
    """Count `learner.rounds` in beats, and keep regret to the time of the missions."""
    scenario, from_us = outline.scenario, timing.regret_end_us
    rounds, until_us = scenario.learner.rounds, scenario.runtime.until_us
    end_us = outline.last_mission_us + (rounds or _USUAL_ROUNDS) * timing.every_us
    if rounds is not None:
        end_us = min(end_us, FOREVER if until_us is None else until_us)
    else:
        end_us = max(outline.last_us, end_us) if until_us is None else until_us
    last_us, slices = max(outline.last_us, end_us), 2 * scenario.evaluation.points
    rest_us = max(0, last_us - from_us)
    times_us = {from_us + rest_us * (2 * index + 1) // (2 * slices) for index in range(slices)}
    times_us |= {time_us for time_us in outline.evaluations_us if time_us < from_us}
    until_us = max(timing.until_us, last_us + GRACE_US) if until_us is None else until_us
    return replace(
        timing,
        evaluations_us=sorted(times_us | outline.rounds_us),
        last_planned_us=last_us,
        until_us=until_us,
        training_end_us=end_us,
    )
