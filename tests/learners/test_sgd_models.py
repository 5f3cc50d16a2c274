"""Any model, loss and optimiser in gossip SGD: trained together or alone, stored, and exported."""

import copy
import json
from functools import partial

import networkx as nx
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from helpers import read_csv, run_command, small
from sgd_helpers import INPUTS, LABELS, RATE, ROUNDS, held, scenario, weights_of
from torch import nn

from p2p_recon import InputError, Scenario, open_run, run, run_sweep

RING, OTHER = nx.cycle_graph(5), nn.Linear(6, 3)


class Tied(nn.Module):
    """It has a weight that is used twice, a frozen one, an unused one and a constant buffer."""

    def __init__(self):
        super().__init__()
        self.one, self.two, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.two.weight, self.unused = self.one.weight, nn.Parameter(torch.ones(2))
        self.two.bias.requires_grad_(False)
        self.register_buffer("scale", torch.full([6], 0.5))

    def forward(self, inputs):
        return self.last(self.two(self.one(inputs * self.scale).tanh()))


class Centred(nn.Linear):
    """An example's score depends on the rest of its batch, which padding would change."""

    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(dim=0))


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum().item() > 0 else inputs / 2)


class Noisy(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + self.training * torch.randn_like(inputs))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs.view(-1, 3, 2))[0][:, -1]


class Signs(nn.Embedding):
    def forward(self, inputs):
        return super().forward(2 * torch.arange(6) + (inputs > 0)).sum(dim=1)


def convolutional(*layers):
    front = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2, bias=False), *layers
    return nn.Sequential(*front, nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))


MODELS = {
    "dense": lambda: nn.Sequential(nn.Linear(6, 4), nn.GELU(), nn.Linear(4, 3)),
    "batch norm": lambda: convolutional(nn.BatchNorm2d(4)),
    "tied": Tied,
    "centred": lambda: Centred(6, 3),
    "branching": lambda: Branching(6, 3),
    "recurrent": Recurrent,
    "sparse": lambda: Signs(12, 3, sparse=True),
}
RANDOM = {
    "dropout": lambda: convolutional(nn.BatchNorm2d(4), nn.Dropout2d(0.3), nn.Dropout(0.2)),
    "noisy": lambda: Noisy(6, 3),
}
ALONE = {"branching", "recurrent", "sparse", "noisy"}


def made(make):
    torch.manual_seed(0)
    (model := make()).eval()(torch.zeros(2, 6))
    return model


def squared_error(scores, labels):
    return (scores - torch.eye(3)[labels]).square().mean()


def plainly(model, make_optimiser, loss=nn.functional.cross_entropy):
    """D-PSGD on the ring, with a module and an optimiser for each client."""
    models = [copy.deepcopy(model).train() for _ in range(5)]
    optimisers = [make_optimiser(each.parameters()) for each in models]
    for _ in range(ROUNDS):
        for client, (own, optimiser) in enumerate(zip(models, optimisers, strict=True)):
            optimiser.zero_grad()
            loss(own(held(client)[0]), held(client)[1]).backward()
            optimiser.step()
        states = [copy.deepcopy(each.state_dict()) for each in models]
        for client, own in enumerate(models):
            near = [states[(client + step) % 5] for step in (-1, 0, 1)]
            own.load_state_dict({name: sum(at[name] for at in near) / 3 for name in near[0]})
    return torch.stack(
        [torch.cat([at.flatten() for at in own.state_dict().values()]) for own in models]
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_in_plain_torch(name):
    before = copy.deepcopy((model := made(MODELS[name])).state_dict())
    result = run(scenario("dpsgd", model, RING))
    wanted = plainly(model, partial(torch.optim.SGD, lr=RATE))
    torch.testing.assert_close(weights_of(result), wanted, rtol=0, atol=1e-5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert any("one at a time" in note for note in result.summary["notes"]) == (name in ALONE)


@pytest.mark.parametrize(
    ("keys", "optimiser", "loss"),
    [
        ({"options": {"momentum": 0.9}}, partial(torch.optim.SGD, lr=RATE, momentum=0.9), None),
        ({"optimiser": "adam", "learning_rate": 0.01}, partial(torch.optim.Adam, lr=0.01), None),
        ({"optimiser": "torch.optim:Adadelta"}, partial(torch.optim.Adadelta, lr=RATE), None),
        ({"optimiser": (own := partial(torch.optim.Adamax, lr=0.02))}, own, None),
        ({"loss": squared_error}, None, squared_error),
        ({"loss": (smooth := nn.CrossEntropyLoss(label_smoothing=0.2))}, None, smooth),
        ({"loss": "torch.nn:MultiMarginLoss"}, None, nn.MultiMarginLoss()),
    ],
)
def test_a_loss_or_an_optimiser_acts_as_in_plain_torch(keys, optimiser, loss):
    model = made(MODELS["dense"])
    wanted = plainly(
        model, optimiser or partial(torch.optim.SGD, lr=RATE), loss or nn.functional.cross_entropy
    )
    found = weights_of(run(scenario("dpsgd", model, RING, {"learner": keys})))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)


def test_dropout_drops_its_share_differently_for_each_client():
    class Watched(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.dropout = nn.Parameter(torch.ones(3)), nn.Dropout(0.25)
            self.register_buffer("kept", torch.zeros(2000))

        def forward(self, inputs):
            if self.training:
                self.kept.copy_(self.dropout(torch.ones(2000)))
            return inputs[:, :3] * self.weight

    result = run(scenario("sgd", Watched(), RING, {"gossip.protocol": "isolated"}))
    kept = weights_of(result)[:, 3:]
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert len(kept.unique(dim=0)) == 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learner.model": "mpl"}, "learner.model: .*did you mean 'mlp'"),
        ({"learner.model": "nowhere:Net"}, "learner.model: can't import nowhere"),
        ({"learner.model": "torch:pi"}, "learner.model: .*can't be called"),
        (
            {"learner.model": nn.Linear(7, 3)},
            r"learner.model: an input of the shape \[5, 6\] raised",
        ),
        ({"learner.model": nn.Linear(6, 4)}, r"learner.model: .*each of 3 classes.*\[5, 4\]"),
        ({"learner.model": lambda: 5}, "learner.model: must give an nn.Module, not int"),
        ({"learner.model": nn.Linear(6, 3).requires_grad_(False)}, "no parameter to train"),
        ({"learner.optimiser": lambda _: torch.optim.SGD(OTHER.parameters())}, "that it is given"),
        ({"learner.loss": lambda scores, _: scores.sum() + OTHER.bias.sum()}, "read no parameter"),
        ({"learner.loss": nn.BCELoss()}, "learner.loss: a step raised"),
        ({"learner.optimiser": torch.optim.LBFGS}, "learner.optimiser: a step raised"),
        ({"learner": {"optimiser": "adam", "options": {"momentum": 0.9}}}, "momentum: is sgd's"),
        ({"learner": {"epochs": 2, "options": {"steps": 3}}}, "steps: can't be given beside"),
        ({"learner.options.patience": 2}, "did you mean gossip.options.patience"),
        ({"gossip.protocol": "choco"}, "gossip.protocol: .*learner.name: sgd"),
        ({"learner.name": "sgd", "gossip.protocol": "ledger"}, "ledger needs .* try .*dpsgd"),
        (
            {"learner.name": "prototypes", "gossip.codec": "top-k"},
            "top-k needs a learner of gossip",
        ),
        ({"gossip": {"codec": "top-k", "codec_options": {"share": 0}}}, "codec_options.share"),
        ({"runtime.memory": "100kB", "learner": {"model": "mlp", "hidden": 8000}}, "of memory"),
    ],
)
def test_a_mistake_is_refused_under_its_key(keys, message):
    with pytest.raises(InputError, match=message):
        run(scenario("dpsgd", "linear", RING, keys))


def test_replacing_a_method_replaces_its_protocol():
    keys = scenario("choco", "mlp", RING, {"gossip.options.gamma": 0.5}).to_dict()
    for name, protocol in {"dpsgd": "dpsgd", "fedavg": "central", "prototypes": "ledger"}.items():
        changed = Scenario(**keys).replace({"learner.name": name})
        assert changed.to_dict()["gossip"]["protocol"] == protocol
    changed = Scenario.load("reference").replace({"learner.name": "epidemic"})
    assert changed.to_dict()["gossip"]["protocol"] == "epidemic"


@pytest.mark.parametrize("name", ["dpsgd", "gossip-learning", "fedavg"])
def test_missions_over_time_with_reshares_count_each_example_once(blobs, name):
    keys = {"learner": {"name": name, "model": "linear", "epochs": 1}, "evaluation.base": False}
    summary = run(small(blobs).replace(keys)).summary
    assert summary["examples"]["distinct"] < summary["examples"]["observed"]
    assert summary["accuracy"]["mean"] > summary["accuracy"]["pooled"] - 0.1
    assert summary["accuracy"]["mean"] > summary["accuracy"]["isolated"]


def test_the_model_starts_trained_on_base_classes(blobs):
    result = run(small(blobs, learner={"name": "dpsgd", "rounds": 1}, evaluation={"base": True}))
    assert result.metrics["accuracy_base"][0] > 0.7
    assert any("will forget" in note for note in result.summary["notes"])


@pytest.mark.parametrize("inputs", ["vectors", "pixels", "embeddings"])
def test_predict_and_export_answer_as_the_run_did(inputs, tmp_path):
    given = INPUTS
    keys = {"gossip.protocol": "central", "learner.hidden": 8, "learner.rounds": 20}
    if inputs != "vectors":
        given = (INPUTS * 25 + 100).clip(0, 255).astype(np.uint8).repeat(48, axis=1)
        given = given[:, :256].reshape(-1, 1, 16, 16)
        keys |= {"learner.options.inputs": inputs, "backbone.pretraining.episodes": 0}
    summary = run(scenario("sgd", "mlp", RING, keys, given), out=tmp_path / "run").summary
    assert (tmp_path / "run/backbone.safetensors").exists() == (inputs == "embeddings")
    result, tested = open_run(tmp_path / "run"), given[-90:]
    answers = [each.label for each in result.predict(tested)]
    assert np.mean(answers == LABELS[-90:]) == pytest.approx(summary["accuracy"]["mean"])
    assert summary["accuracy"]["mean"] > 0.6
    session = onnxruntime.InferenceSession(result.export(tmp_path / "model.onnx"))
    assert session.run(None, {"input": tested})[0].argmax(axis=1).tolist() == answers


MINE = """
from torch import nn

def net(inputs, classes):
    width = {width}
    return nn.Sequential(nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.Linear(width, classes))
"""


@pytest.fixture
def study(tmp_path):
    (folder := tmp_path / "study").mkdir()
    (folder / "mine.py").write_text(MINE.format(width=4))
    np.savez(folder / "rows.npz", embeddings=INPUTS, labels=LABELS)
    keys = {
        "data": {"source": "rows.npz", "test_per_class": 10},
        "missions": {"mode": "static"},
        "learner": {"name": "gossip-learning", "model": "mine:net", "rounds": 5},
        "evaluation": {"points": 2},
        "runtime": {"engine": "local"},
    }
    (folder / "mine.yaml").write_text(json.dumps(keys))
    return folder


def test_a_model_in_a_file_is_stored_and_its_weights_come_back_under_its_own_keys(
    study, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = run(study / "mine.yaml", out="run")
    assert (tmp_path / "run/inputs/mine.py").read_text() == MINE.format(width=4)
    answers = [each.label for each in result.predict(INPUTS)]
    with pytest.raises(InputError, match="never imported"):
        open_run("run").predict(INPUTS)
    exec(MINE.format(width=4), scope := {})
    own = scope["net"](6, 3).eval()
    own.load_state_dict(safetensors.torch.load_file(open_run("run").export("net.safetensors")))
    assert own(torch.tensor(INPUTS)).argmax(dim=1).tolist() == answers
    again = run(tmp_path / "run/scenario.yaml")
    assert again.summary["accuracy"] == result.summary["accuracy"]
    np.save("new.npy", INPUTS[:3])
    printed = run_command("predict", tmp_path / "run", tmp_path / "new.npy", cwd=study).stdout
    assert len(printed.splitlines()) >= 3


def test_a_sweep_draws_prototypes_beside_gradients_and_notices_an_edited_model(study):
    methods = {"prototypes": {"learner.name": "prototypes"}, "sgd": {"learner.name": "dpsgd"}}

    def cells():
        result = run_sweep(
            Scenario.load(study / "mine.yaml"), {"method": methods}, 1, out=study / "s"
        )
        return result, [row["cell"] for row in read_csv(study / "s/results.csv")]

    result, first = cells()
    (axes,) = result.plot("accuracy").axes
    names = {text.get_text() for text in axes.texts}
    assert {"pooled, prototypes", "pooled, mine:net"} <= names
    assert np.isfinite(result.means["regret"]).all()
    assert cells()[1] == first
    (study / "mine.py").write_text(MINE.format(width=5))
    assert cells()[1][1] != first[1]
