"""A model in gossip SGD: its batches, its device, and how it is stored and exported."""

import json
import shutil
from functools import partial

import networkx as nx
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from helpers import CHECKOUT, read_csv, run_command, small
from sgd_helpers import INPUTS, LABELS, RATE, held, scenario, weights_of
from torch import nn

from p2p_recon import InputError, Scenario, open_run, run, run_sweep
from p2p_recon.families.sgd.client import Sgd
from p2p_recon.families.sgd.training.example_store import ExampleStore

RING, OTHER = nx.cycle_graph(5), nn.Linear(6, 3)


class Spy(nn.Linear):
    """It tells `note` of the inputs of each step, the trial's included."""

    def __init__(self, note):
        super().__init__(6, 3)
        self.note = note

    def forward(self, inputs):
        if self.training:
            self.note(inputs)
        return super().forward(inputs)


def test_a_step_with_dropout_is_plain_torchs_with_the_same_mask():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.register_buffer("mask", torch.ones(6))

        def forward(self, inputs):
            self.mask.copy_(nn.functional.dropout(torch.ones(6), 0.5, self.training))
            return super().forward(inputs * self.mask)

    model, keys = Masked(), {"gossip.protocol": "isolated", "learner": {"rounds": 1, "batch": 20}}
    result = run(scenario("sgd", model, RING, keys))
    for client in range(5):
        own, (inputs, labels) = result.model(client).model, held(client)
        assert set(own.mask.tolist()) <= {0, 2}
        scores = nn.functional.linear(inputs * own.mask, model.weight, model.bias)
        (slope,) = torch.autograd.grad(nn.functional.cross_entropy(scores, labels), model.weight)
        torch.testing.assert_close(own.weight, model.weight - RATE * slope)


@pytest.mark.parametrize(("first", "rows"), [(nn.Identity(), 1), (nn.BatchNorm1d(6), 2)])
def test_a_lone_example_is_given_once_unless_the_model_refuses_that(first, rows):
    sizes, source = [], ((INPUTS[[0, 12, 32]], LABELS[[0, 12, 32]]), (INPUTS[-9:], LABELS[-9:]))
    model = nn.Sequential(first, Spy(lambda inputs: sizes.append(len(inputs))))
    keys = {"data.source": source, "learner.loss": nn.CrossEntropyLoss(reduction="sum")}
    run(scenario("dpsgd", model, nx.cycle_graph(3), keys))
    assert sizes[-1] == rows


def test_steps_are_deterministic_in_cudnn_and_leave_its_other_settings(monkeypatch, request):
    cudnn, flags = torch.backends.cudnn, set()
    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(cudnn, "deterministic", False)
    request.addfinalizer(partial(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision))
    cudnn.conv.fp32_precision = "ieee"
    model = Spy(lambda _: flags.add((cudnn.deterministic, cudnn.benchmark)))
    assert "one at a time" not in str(run(scenario("dpsgd", model, RING)).summary["notes"])
    assert flags == {(True, False)}
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


def test_a_host_on_another_device_repeats_the_trial_there():
    class Elsewhere(Sgd):
        def __init__(self, setup):
            super().__init__(setup._replace(device="cpu:0"))

    def trial_steps(learner):
        sizes = []
        run(scenario(learner, Spy(lambda rows: sizes.append(len(rows))), RING))
        return sizes.count(5)

    assert trial_steps(Elsewhere) == 2 * trial_steps("sgd") > 0


def test_examples_that_come_one_by_one_are_copied_a_few_times_each():
    store, copied, before = ExampleStore(), 0, np.empty(0)
    for number in np.arange(2000).repeat(2):
        one = np.array([number])
        inputs, labels, ids = store.add(one[:, None] / 2, one % 3, one.astype(np.uint64))
        if not np.shares_memory(inputs, before):
            copied += len(inputs)
        before = inputs
    assert copied < 4 * 2000
    assert ids.tolist() == (2 * inputs[:, 0]).tolist() == list(range(2000))
    assert (labels == ids % 3).all()


@pytest.mark.usefixtures("without_report")
def test_a_run_of_version_0_2_with_adamw_ends_as_it_would_have(tmp_path):
    stored = CHECKOUT / "tests/stored/0.2/adamw"
    shutil.copy(stored / "checkpoint.msgpack", tmp_path)
    learner = {"optimiser": "adamw", "weight_decay": 0.1, "learning_rate": 0.05, "batch": 10}
    result = run(scenario("dpsgd", "linear", RING, {"learner": learner}), out=tmp_path, resume=True)
    assert result.summary["recoveries"]["resumes"] == 1
    np.testing.assert_allclose(weights_of(result), np.load(stored / "weights.npy"), atol=1e-5)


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
    (legend,) = result.plot("accuracy").legends
    names = {text.get_text().lstrip("\N{ZERO WIDTH SPACE}") for text in legend.texts}
    assert {"best pooled, prototypes", "best pooled, mine:net"} <= names
    assert np.isfinite(result.means["regret"]).all()
    assert cells()[1] == first
    (study / "mine.py").write_text(MINE.format(width=5))
    assert cells()[1][1] != first[1]
