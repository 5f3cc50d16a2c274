"""Default rates, and schedules that are only as long as a client's training."""

import pytest
import torch
from sgd_helpers import KITE, ROUNDS, scenario, small_network, weights_of

from p2p_recon import run


@pytest.mark.parametrize(
    ("given", "kind"), [("adam", torch.optim.Adam), (torch.optim.RMSprop, torch.optim.RMSprop)]
)
def test_an_adaptive_optimiser_has_torchs_default_rate(given, kind):
    def weights(optimiser):
        keys = {"learner.optimiser": optimiser, "learner.learning_rate": None}
        return weights_of(run(scenario("dpsgd", small_network(), KITE, keys)))

    torch.testing.assert_close(weights(given), weights(lambda parameters: kind(parameters)))


def test_the_references_repeat_a_schedule_that_ends():
    def one_cycle(parameters):
        optimiser = torch.optim.SGD(parameters, 0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.5, total_steps=ROUNDS)
        optimiser.register_step_post_hook(lambda *_: scheduler.step())
        return optimiser

    keys = {"learner.optimiser": one_cycle, "learner.options.reference_epochs": 20}
    accuracy = run(scenario("dpsgd", small_network(), KITE, keys)).summary["accuracy"]
    assert accuracy["pooled"] > max(0.8, accuracy["mean"])
