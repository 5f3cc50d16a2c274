"""A user's learner may give its own attributes any name that the manual doesn't show."""

from dataclasses import replace

import numpy as np
from helpers import in_domains, small

from p2p_recon import ModelLearner, RoundLearner, run

NAMES = "counts exemplars identity initial is_carried_over missions pool seed_of update work"


def stepped(model, labels, vectors):
    head = model.head.copy()
    np.add.at(head, model.classes.searchsorted(labels), np.pad(vectors, ((0, 0), (0, 1))) / 10)
    return replace(model, head=head)


class AtMissions(ModelLearner):
    def train(self, model, mission, seed):
        return stepped(model, mission.classes, mission.embeddings)


class InRounds(RoundLearner):
    def learn(self, work, seed, progress):
        return stepped(self.model, work.labels, work.inputs)


def with_own_names(kind):
    class Named(kind):
        def __init__(self, setup):
            super().__init__(setup)
            vars(self).update(dict.fromkeys(NAMES.split(), "mine"))

    return Named


def assert_names_change_nothing(scenario, kind):
    plain, named = (
        run(scenario.replace({"learner.name": each})).summary
        for each in (kind, with_own_names(kind))
    )
    assert plain["counters"]["averages"] > 0
    assert (named["accuracy"], named["bytes"]) == (plain["accuracy"], plain["bytes"])


def test_a_learner_that_trains_at_each_mission(blobs):
    assert_names_change_nothing(small(blobs, clients={"count": 3}), AtMissions)


def test_a_learner_that_trains_in_rounds(shifted):
    assert_names_change_nothing(in_domains(shifted, "fedavg"), InRounds)
