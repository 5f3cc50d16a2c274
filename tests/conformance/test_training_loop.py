"""Each part of an ordinary training loop acts as in plain torch, in a shared pass and alone."""

import copy
import random
from functools import partial

import networkx as nx
import pytest
import torch
from interruptions import always_rolling_back
from sgd_helpers import INPUTS, LABELS, RATE, flat, held, scenario, small_network, weights_of
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.optim import lr_scheduler

from p2p_recon import InputError, run

RING, SGD = nx.cycle_graph(5), partial(torch.optim.SGD, lr=RATE)
ROUNDS, STEPS = 3, 2


class Alone(nn.Sequential):
    """`torch.vmap` can't take a branch on the inputs."""

    def forward(self, inputs):
        return super().forward(inputs) if inputs.isfinite().all() else None


def usual_loss(output, labels, **_):
    return cross_entropy(output, labels)


def plainly(model, optimiser=SGD, scheduler=None, most=None, loss=usual_loss, batch=held):
    """This is D-PSGD on the ring, with an ordinary loop for each client."""
    models = [copy.deepcopy(model) for _ in range(5)]
    optimisers = [optimiser(each.parameters()) for each in models]
    schedulers = [scheduler and scheduler(each) for each in optimisers]
    for _ in range(ROUNDS):
        for client, own in enumerate(models):
            start = copy.deepcopy(own).requires_grad_(False).eval()
            for _ in range(STEPS):
                inputs, labels = batch(client)
                optimisers[client].zero_grad()
                loss(own(inputs), labels, model=own, start=start, inputs=inputs).backward()
                if most:
                    nn.utils.clip_grad_norm_(own.parameters(), most)
                optimisers[client].step()
                if scheduler:
                    schedulers[client].step()
        rows = torch.stack(list(map(flat, models)))
        rows = (rows.roll(1, 0) + rows + rows.roll(-1, 0)) / 3
        for own, row in zip(models, rows, strict=True):
            nn.utils.vector_to_parameters(row.clone(), own.parameters())
    return rows


def gossiping(model, **keys):
    return scenario("dpsgd", model, RING, {"learner": {"rounds": ROUNDS, "steps": STEPS, **keys}})


def assert_trains_to(wanted, model, result):
    assert ("one at a time" in str(result.summary["notes"])) == isinstance(model, Alone)
    torch.testing.assert_close(weights_of(result), wanted, rtol=0, atol=1e-5)


@pytest.fixture(params=[nn.Sequential, Alone], ids=["together", "alone"])
def model(request):
    return request.param(*small_network())


def proximal(output, labels, model, start):
    pairs = zip(model.parameters(), start.parameters(), strict=True)
    distance = sum((now - then).square().sum() for now, then in pairs if now.requires_grad)
    return cross_entropy(output, labels) + 0.5 * distance


def distilling(output, labels, start, inputs):
    with torch.no_grad():
        taught = start(inputs).softmax(dim=1)
    return cross_entropy(output, labels) + 3 * cross_entropy(output, taught)


def focal(inputs, targets):
    """Its first parameter is the output, whatever it is called."""
    losses = cross_entropy(inputs, targets, reduction="none")
    return ((1 - (-losses).exp()) * losses).mean()


def warm_then_steps(optimiser):
    warm = lr_scheduler.LambdaLR(optimiser, lambda step: (step + 1) / 3)
    return lr_scheduler.SequentialLR(
        optimiser, [warm, lr_scheduler.MultiStepLR(optimiser, [1, 3], 0.5)], [2]
    )


ONE_CYCLE = partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=ROUNDS * STEPS)
RECIPES = {
    "scheduler": ({"scheduler": warm_then_steps}, {"scheduler": warm_then_steps}),
    "scheduler by name": (
        {"scheduler": "torch.optim.lr_scheduler:LinearLR", "momentum": 0.9},
        {"scheduler": lr_scheduler.LinearLR, "optimiser": partial(SGD, momentum=0.9)},
    ),
    "one cycle of adam": (
        {"scheduler": ONE_CYCLE, "optimiser": "adam"},
        {"scheduler": ONE_CYCLE, "optimiser": torch.optim.Adam},
    ),
    "clipping": (
        {"max_grad_norm": 1.0, "weight_decay": 0.1},
        {"most": 1.0, "optimiser": partial(SGD, weight_decay=0.1)},
    ),
    "fedprox": (
        {"loss": proximal},
        {"loss": lambda *batch, model, start, inputs: proximal(*batch, model, start)},
    ),
    "distillation": (
        {"loss": distilling},
        {"loss": lambda *batch, model, start, inputs: distilling(*batch, start, inputs)},
    ),
    "focal": ({"loss": focal}, {"loss": lambda *batch, **_: focal(*batch)}),
    "transform": (
        {"transform": nn.Tanh()},
        {"batch": lambda client: (held(client)[0].tanh(), held(client)[1])},
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_part_of_the_loop_acts_as_in_plain_torch(model, recipe):
    keys, plain = RECIPES[recipe]
    wanted = plainly(model, **plain)
    assert (wanted - plainly(model)).abs().max() > 1e-3
    assert_trains_to(wanted, model, run(gossiping(model, **keys)))


def sometimes_mixup(inputs, labels):
    if random.random() < 0.5:
        return inputs, labels
    share, order, soft = torch.rand(()), torch.randperm(len(labels)), one_hot(labels, 3).float()
    return inputs.lerp(inputs[order], share), soft.lerp(soft[order], share)


def test_a_random_transform_may_change_the_labels_and_never_sees_a_test_row(model):
    drawn, others = {client: [] for client in range(5)}, []

    def watched(inputs, labels):
        owners = [drawn[client] for client in drawn if torch.equal(inputs, held(client)[0])]
        (owners[0] if owners else others).append(batch := sometimes_mixup(inputs, labels))
        return batch

    result = run(gossiping(model, transform=watched))
    assert max(len(inputs) for inputs, _ in others) == 5  # These are the trial's.
    assert len({tuple(labels.ndim for _, labels in own) for own in drawn.values()}) > 2
    assert_trains_to(plainly(model, batch=lambda client: drawn[client].pop(0)), model, result)
    assert not any(drawn.values())


def test_batches_of_one_are_plain_torchs(model):
    rows = [0, 12, 32, 41, 57]
    source = {"inputs": INPUTS[[*rows, *rows, -1, -2, -3]], "client": [*range(5)] * 2 + [0] * 3}
    source |= {"labels": LABELS[[*rows, *rows, -1, -2, -3]], "split": ["train"] * 10 + ["test"] * 3}
    loss = nn.CrossEntropyLoss(reduction="sum")  # A second row would double it.
    result = run(gossiping(model, batch=1, loss=loss).replace({"data.source": source}))
    wanted = plainly(model, batch=lambda client: [each[:1] for each in held(client)])
    assert_trains_to(wanted, model, result)


def test_no_bit_of_the_whole_loop_depends_on_checkpoints_or_actors():
    keys = {"scheduler": warm_then_steps, "transform": sometimes_mixup, "loss": proximal}
    usual = gossiping(small_network(), batch=5, max_grad_norm=1, optimiser="adam", **keys)
    draws = torch.get_rng_state(), random.getstate()
    wanted = weights_of(run(usual))
    assert torch.equal(weights_of(run(usual.replace({"runtime.actors": 3}))), wanted)
    with always_rolling_back(10):
        restored = run(usual)
    assert restored.summary["recoveries"]["rollbacks"] > 1
    assert torch.equal(weights_of(restored), wanted)
    assert torch.equal(draws[0], torch.get_rng_state())
    assert draws[1] == random.getstate()


def test_the_references_follow_a_schedule_that_ends():
    scheduler = partial(ONE_CYCLE, max_lr=0.3)
    usual = gossiping(small_network(), scheduler=scheduler, reference_epochs=20)
    accuracy = run(usual.replace({"learner.name": "sgd", "gossip.protocol": "isolated"})).summary
    assert accuracy["accuracy"]["isolated"] == pytest.approx(accuracy["accuracy"]["mean"])
    assert accuracy["accuracy"]["pooled"] > 0.8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scheduler": lr_scheduler.ReduceLROnPlateau}, "scheduler: .*such as a metric"),
        ({"scheduler": partial(ONE_CYCLE, total_steps=4)}, "scheduler: .*step 5 .*must last"),
        ({"scheduler": lr_scheduler.StepLR}, "scheduler: making .*step_size"),
        ({"scheduler": lambda _: 0.5}, "scheduler: must give a torch scheduler, not float"),
        (
            {"scheduler": lambda _: lr_scheduler.LinearLR(SGD([torch.ones(1)]))},
            "scheduler: must use the optimiser that it is given",
        ),
        ({"scheduler": "cosine"}, "scheduler: must be module:callable"),
        ({"transform": lambda inputs, labels: inputs}, r"transform: .*return \(inputs, labels\)"),
        ({"transform": lambda inputs: inputs[:, :2]}, "transform: training raised"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"batch": 1, "transform": nn.BatchNorm1d(6, affine=False)}, "batch: must be 2 or more"),
    ],
)
def test_what_a_loop_cannot_do_is_refused_by_its_key(keys, message):
    with pytest.raises(InputError, match=message):
        run(gossiping(small_network(), **keys))
