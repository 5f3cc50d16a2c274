"""How gossip SGD goes on in a run that began with version 0.2."""

from dataclasses import replace
from functools import partial

from p2p_recon.core.units import FOREVER
from p2p_recon.engine.references import ReadyRun
from p2p_recon.engine.timing import GRACE_US, Outline, Timing
from p2p_recon.families.sgd.beats import USUAL_ROUNDS
from p2p_recon.families.sgd.client import Sgd
from p2p_recon.families.sgd.family import SgdFamily
from p2p_recon.families.sgd.trained_references import TrainedReferences
from p2p_recon.migrations.earlier_rounds import EARLIER_PEERS
from p2p_recon.migrations.earlier_runs import EarlierFamily


class _FittedReferences(TrainedReferences):
    """Both references only `fit`, however long the fleet trains."""

    def _trainings_by(self, address: int, time_us: int) -> int:
        return 0

    def _keeps_pace(self, time_us: int) -> bool:
        return False

    def _set_schedule(self, learner: Sgd, address: int) -> None:
        """A schedule ran on."""

    def _trained_alone(self, missions_of: dict[int, list[int]]) -> list[Sgd]:
        learners = super()._trained_alone(missions_of)
        for learner in learners:
            learner.fit()
        return learners


class EarlierSgdFamily(EarlierFamily, SgdFamily):
    earlier_peers = EARLIER_PEERS

    def references(self, run: ReadyRun) -> TrainedReferences:
        return _FittedReferences(run, partial(self.test_set, run))

    def _with_training(self, timing: Timing, outline: Outline) -> Timing:
        """Count `learner.rounds` in beats, and keep regret to the time of the missions."""
        scenario, from_us = outline.scenario, timing.regret_end_us
        rounds, until_us = scenario.learner.rounds, scenario.runtime.until_us
        end_us = outline.last_mission_us + (rounds or USUAL_ROUNDS) * timing.every_us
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
