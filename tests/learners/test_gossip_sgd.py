"""Each rule of gossip SGD against a few lines of plain torch, and the rules under faults."""

import copy

import networkx as nx
import numpy as np
import pytest
import torch
from helpers import assert_balanced
from interruptions import always_rolling_back, lasting
from sgd_helpers import RATE, ROUNDS, flat, gradient, held, scenario, weights_of
from torch import nn

import p2p_recon
from p2p_recon import InputError, run
from p2p_recon.protocols import wire
from p2p_recon.protocols.sgd.choco import ChocoPeer
from p2p_recon.protocols.sgd.dpsgd import DpsgdPeer
from p2p_recon.protocols.sgd.epidemic import EpidemicPeer
from p2p_recon.protocols.sgd.gossip_learning import GossipLearningPeer

KITE = nx.Graph([(0, 1), (1, 2), (2, 0), (2, 3), (3, 4)])
METHODS = ["dpsgd", "gossip-learning", "epidemic", "choco", "fedavg"]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))


def metropolis(graph):
    mixing = torch.zeros(len(graph), len(graph))
    for i, j in graph.edges:
        mixing[i, j] = mixing[j, i] = 1 / (1 + max(graph.degree[i], graph.degree[j]))
    return mixing + torch.diag(1 - mixing.sum(dim=1))


def gradients(model, rows):
    return torch.stack([gradient(model, row, *held(client)) for client, row in enumerate(rows)])


def assert_equal(result, rows):
    torch.testing.assert_close(weights_of(result), rows, rtol=0, atol=1e-5)
    assert (rows - rows.mean()).abs().max() > 0.1


@pytest.mark.parametrize("order", ["step-first", "mix-first"])
def test_dpsgd_is_its_rule(model, order):
    x, mixing = flat(model).repeat(5, 1), metropolis(KITE)
    for _ in range(ROUNDS):
        step = RATE * gradients(model, x)
        x = mixing @ (x - step) if order == "step-first" else mixing @ x - step
    result = run(scenario("dpsgd", model, KITE, {"gossip.options.order": order}))
    assert_equal(result, x)
    distance = (x - x.mean(dim=0)).square().sum(dim=1).mean().sqrt().item()
    assert result.summary["metrics"]["consensus_distance"] == pytest.approx(distance, rel=1e-3)


def test_dpsgd_on_a_complete_graph_is_synchronous_sgd(model):
    shared = copy.deepcopy(model)
    optimiser = torch.optim.SGD(shared.parameters(), RATE, weight_decay=0.01)
    for _ in range(ROUNDS):
        optimiser.zero_grad()
        losses = [nn.functional.cross_entropy(shared(x), y) for x, y in map(held, range(5))]
        torch.stack(losses).mean().backward()
        optimiser.step()
    keys = {"learner.weight_decay": 0.01}
    assert_equal(
        run(scenario("dpsgd", model, nx.complete_graph(5), keys)), flat(shared).repeat(5, 1)
    )


def test_patient_clients_wait_for_a_straggler_and_mix_the_same_models(model):
    slow = {"learner.training_time": "400ms", "learner.options.slowdowns": [1, 1, 7, 1, 1]}
    usual = run(scenario("dpsgd", model, KITE, {"learner.rounds": 4}))
    waiting = run(
        scenario("dpsgd", model, KITE, slow | {"learner.rounds": 12, "gossip.options.patience": 9})
    )
    # The others have sent a fifth model, which the straggler has no time left to answer.
    torch.testing.assert_close(weights_of(waiting)[2], weights_of(usual)[2], rtol=0, atol=1e-5)
    hasty = run(scenario("dpsgd", model, KITE, slow | {"learner.rounds": 12}))
    sent = np.bincount(hasty.links["source"], hasty.links["messages_sent"])
    assert (sent / [2, 2, 3, 2, 1]).tolist() == [12, 12, 4, 12, 12]
    assert hasty.summary["counters"]["timeouts"]


@pytest.mark.parametrize("patience", [0.5, 10])
@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "offline", "at": "5s", "until": "8s"},
        {"kind": "offline", "at": "5300ms", "until": "8300ms"},
        {"kind": "offline", "at": "4900ms", "until": "5100ms"},
        {"kind": "crash", "at": "5s", "until": "8s", "memory": "lost"},
        {"kind": "join", "at": "8s"},
        {"kind": "slow", "at": "5s", "until": "8s", "factor": 3},
    ],
)
def test_after_a_fault_all_send_the_same_round_on_every_beat_again(model, patience, fault):
    sent = {}

    class Watched(DpsgdPeer):
        def send_round(self, step, targets):
            sent.setdefault(step.now_us // 1_000_000, []).append(self.round)
            super().send_round(step, targets)

    keys = {"gossip": {"protocol": Watched, "options": {"patience": patience}}}
    run(
        scenario(
            "sgd", model, KITE, keys | {"learner.rounds": 40, "faults": [fault | {"clients": [2]}]}
        )
    )
    assert max(sent) == 40
    assert [sent[beat] for beat in range(30, 41)] == [[sent[30][0] + at] * 5 for at in range(11)]


def test_a_client_that_can_only_listen_still_mixes(model):
    one_way = nx.DiGraph([(0, 1), (1, 2), (2, 3), (3, 0), (2, 4)])
    result = run(scenario("epidemic", model, one_way, {"learner.rounds": 40}))
    assert result.summary["accuracy"]["min"] > 0.6


def test_a_run_in_which_nothing_was_sent_says_so(model):
    contacts = [(at, (at + 1) % 5, 1.2, 1.9) for at in range(5)]
    assert "no model was sent" in run(scenario("dpsgd", model, contacts)).summary["notes"][-1]


@pytest.mark.parametrize(
    ("mix", "message"),
    [(lambda *_: None, "must return"), (lambda _, own, __: own.__iadd__(1), "read-only")],
)
def test_a_mix_that_returns_nothing_or_changes_its_input_is_an_error(model, mix, message):
    mistaken = type("Mistaken", (p2p_recon.SyncPeer,), {"mix": mix})
    with pytest.raises((p2p_recon.RunError, ValueError), match=message):
        run(scenario("sgd", model, KITE, {"gossip.protocol": mistaken}))


def test_epidemic_is_its_rule(model, monkeypatch):
    drawn, draw = [[] for _ in range(5)], EpidemicPeer.targets

    def watched(peer, step):
        drawn[peer.setup.address].append(targets := draw(peer, step))
        return targets

    monkeypatch.setattr(EpidemicPeer, "targets", watched)
    result = run(scenario("epidemic", model, nx.complete_graph(5), {"gossip.fanout": 2}))
    x = flat(model).repeat(5, 1)
    for round_ in range(ROUNDS):
        heard = torch.eye(5)
        for sender in range(5):
            heard[drawn[sender][round_], sender] = 1
        assert heard.sum(dim=0).tolist() == [3] * 5
        x = heard @ (x - RATE * gradients(model, x)) / heard.sum(dim=1, keepdim=True)
    assert_equal(result, x)
    assert len({tuple(targets) for targets in drawn[0]}) > 2


def top_k(rows, count):
    places = rows.abs().topk(count).indices
    return torch.zeros_like(rows).scatter(-1, places, rows.gather(-1, places))


def test_choco_is_its_rule(model):
    x = public = flat(model).repeat(5, 1)
    for _ in range(ROUNDS):
        x = x - RATE * gradients(model, x)
        public = public + top_k(x - public, 11)
        x = x + 0.4 * (metropolis(KITE) @ public - public)
    keys = {
        "gossip": {"codec": "top-k", "codec_options": {"share": 0.2}, "options": {"gamma": 0.4}}
    }
    result = run(scenario("choco", model, KITE, keys))
    assert_equal(result, x)
    # 53 weights take 7 bytes to mark, and 11 of them 44 bytes.
    assert result.summary["bytes_by_content"]["vectors"] == ROUNDS * 10 * (7 + 44)


def test_chocos_copies_equal_their_owners_under_faults(model):
    published, mixed = {}, []

    class Watched(ChocoPeer):
        def send_round(self, step, targets):
            super().send_round(step, targets)
            published.setdefault(self.setup.address, set()).add(self._own.weights.tobytes())

        def mix(self, own, received):
            mixed.extend(at.weights.tobytes() in published[to] for to, at in received.items())
            return super().mix(own, received)

    keys = {
        "gossip": {"protocol": Watched, "codec": "random-k"},
        "learner.rounds": 60,
        "network": {"loss": 0.1, "repeat": 0.1, "reorder": 0.1},
        "faults": [
            {"kind": "crash", "clients": [2], "at": "10s", "until": "12s", "memory": "lost"}
        ],
    }
    counters = run(scenario("sgd", model, KITE, keys)).summary["counters"]
    assert all(mixed)
    assert len(mixed) > 300
    assert counters["repairs"] > 20


@pytest.mark.parametrize("share", [1, 0.2])
def test_fedavg_is_its_rule_with_error_feedback(model, share):
    x, sizes = flat(model), torch.tensor([float(len(held(client)[1])) for client in range(5)])
    errors = torch.zeros(5, len(x))
    for _ in range(ROUNDS):
        local = x.repeat(5, 1)
        for _ in range(3):
            local = local - RATE * gradients(model, local)
        sent = top_k(errors := errors + local - x, round(share * len(x)))
        x, errors = x + sizes @ sent / sizes.sum(), errors - sent
    keys = {"gossip.codec": "top-k", "gossip.codec_options.share": share, "learner.epochs": 3}
    assert_equal(run(scenario("fedavg", model, KITE, keys)), x.repeat(5, 1))


@pytest.mark.parametrize(
    "options", [{}, {"weighting": "equal"}, {"partitions": 3}, {"sample": 0.3}]
)
def test_gossip_learning_is_its_rule(model, options):
    """The events' order is the engine's, and every number is worked out here."""
    count, x, flying = options.get("partitions", 1), flat(model).repeat(5, 1), {}
    ages = np.ones((5, count))
    x -= RATE * gradients(model, x)

    class Watched(GossipLearningPeer):
        def on_timer(self, step, tag):
            super().on_timer(step, tag)
            for _, payload, *_ in step.messages:
                flying[payload] = x[self.setup.address].clone(), ages[self.setup.address].copy()

        def on_message(self, step, sender, payload):
            super().on_message(step, sender, payload)
            (theirs, their_ages), me = flying[payload], self.setup.address
            number = wire.decode(payload)[2]
            part = slice(number % count, None, count)
            if "sample" in options:
                part = self._part(number)
                assert len(set(part)) == 16
            age, own_age = their_ages[number % count], ages[me, number % count]
            share = 0.5 if "weighting" in options else age / (age + own_age)
            x[me, part] = (1 - share) * x[me, part] + share * theirs[part]
            ages[me, number % count] = max(age, own_age)
            x[me] -= RATE / (1 + 0.1 * ages[me].max()) * gradient(model, x[me], *held(me))
            ages[me] += 1

    keys = {"gossip": {"protocol": Watched, "options": options}, "learner.options.decay": 0.1}
    result = run(scenario("sgd", model, KITE, keys))
    assert_equal(result, x)
    assert result.summary["messages"]["delivered"] == 5 * ROUNDS


def test_a_token_account_sends_no_more_than_a_beat_would_and_passes_news_on_at_once(model):
    times = []

    class Watched(GossipLearningPeer):
        def on_message(self, step, sender, payload):
            super().on_message(step, sender, payload)
            times.extend(step.now_us for _ in step.messages)

    options = {"tokens": 6, "tokens_per_send": 3}
    keys = {"gossip": {"protocol": Watched, "options": options}, "learner.rounds": 100}
    links = run(scenario("sgd", model, nx.complete_graph(5), keys)).links
    sent = np.bincount(links["source"], links["messages_sent"])
    assert ((sent >= 100 - 6) & (sent <= 100)).all()
    assert len(times) > sent.sum() / 2
    assert min(times) > 3_000_000  # No client sends until it has saved A tokens.


HOSTILE = {
    "learner": {"rounds": 40, "batch": 8, "training_time": "300ms", "optimiser": "adam"},
    "learner.learning_rate": 0.05,
    "learner.options.slowdowns": [1, 5],
    "gossip.codec": "int8",
    "network": {"loss": 0.2, "repeat": 0.1, "reorder": 0.1, "corrupt": 0.05},
    "faults": [
        {"kind": "crash", "clients": [1], "at": "5s", "until": "8s", "memory": "lost"},
        {"kind": "crash", "clients": [0], "at": "6s", "until": "9s", "memory": "kept"},
        {"kind": "garbled_messages", "clients": [4], "share": 0.5},
        {"kind": "offline", "clients": [3], "at": "20s"},
    ],
}


@pytest.mark.parametrize("name", METHODS)
def test_a_hostile_run_learns_and_has_one_fingerprint_on_any_hosts(model, name):
    hostile = scenario(name, model, KITE, HOSTILE)
    whole = run(hostile)
    assert whole.summary["settled"]
    assert whole.summary["drops"]["malformed"]
    assert_balanced(whole.summary)
    # Under this much loss, most of choco's copies are waiting for repair.
    assert whole.summary["accuracy"]["mean"] > (0.5 if name == "choco" else 0.7)
    spread = run(hostile.replace({"runtime.actors": 5}))
    assert spread.summary["fingerprint"] == whole.summary["fingerprint"]


@pytest.mark.filterwarnings("ignore:that client was faulty")
@pytest.mark.parametrize("name", METHODS)
def test_a_run_that_rolls_back_at_every_checkpoint_ends_as_one_that_never_stopped(name, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
    # With a Host for each client, a checkpoint can't change who is trained together.
    keys = HOSTILE | {"runtime.actors": 5, "learner.rounds": 10, "gossip.codec": "top-k"}
    whole = run(hostile := scenario(name, model, KITE, keys))
    with always_rolling_back(100):
        rolled = run(hostile, out=tmp_path / "run")
    assert rolled.summary["recoveries"]["rollbacks"] > 2
    assert lasting(rolled.summary) == lasting(whole.summary)
    assert torch.equal(weights_of(rolled), weights_of(whole))


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("keys", [{"network.loss": 1}, {"gossip.budget": "0B"}])
def test_no_method_hangs_when_nobody_answers(model, name, keys):
    summary = run(scenario(name, model, KITE, keys)).summary
    assert summary["settled"]
    assert summary["messages"]["delivered"] == 0
    assert summary["time"] < ROUNDS + 3
    assert summary["counters"]["steps"] >= 5


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("budget", ["3kB", "5B/s"])
def test_a_budget_is_kept_and_spread_over_the_run(model, name, budget):
    keys = {"gossip": {"budget": budget, "every": "auto"}, "missions.every": "2min"}
    result = run(
        scenario(name, model, KITE, keys | {"learner.rounds": None, "runtime.until": "10min"})
    )
    assert 2000 < result.summary["budget"]["most_sent"] <= result.summary["budget"]["allowed"]
    assert result.summary["budget"]["withheld_messages"] == 0
    halfway = np.interp(300, result.metrics["time"], result.metrics["bytes_per_client"])
    assert 0.3 < halfway / result.summary["bytes_per_client"] < 0.7


@pytest.mark.parametrize("name", METHODS[:4])
def test_classes_cross_between_clients_that_are_never_linked_at_once(model, name):
    contacts = [(at % 5, (at + 1) % 5, 10 * at, 10 * at + 5) for at in range(40)]
    keys = {"learner.rounds": None, "learner.options.reference_epochs": 5}
    accuracy = run(scenario(name, model, contacts, keys)).summary["accuracy"]
    assert accuracy["mean"] > accuracy["isolated"] + 0.1


@pytest.mark.parametrize("codec", ["float32", "float16", "int8", "top-k"])
@pytest.mark.parametrize("name", ["dpsgd", "gossip-learning"])
def test_divergence_is_reported_as_that(name, codec):
    model = nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 9), nn.Linear(9, 3))
    keys = {"learner": {"learning_rate": 10, "rounds": 40}, "gossip.codec": codec}
    result = run(scenario(name, model, KITE, keys | {"learner.options.reference_epochs": 1}))
    assert result.summary["metrics"] == {"consensus_distance": None, "clients_diverged": 5}
    assert result.summary["accuracy"]["mean"] == 0
    assert result.summary["regret"] is None
    assert sum("diverged to NaN" in note for note in result.summary["notes"]) == 2
    with pytest.raises(InputError, match="has diverged to NaN"):
        result.predict(np.zeros((1, 6)))


def test_a_users_own_rule_needs_only_mix(model):
    class Median(p2p_recon.SyncPeer):
        def mix(self, own, received):
            return np.median([own, *(theirs.weights for theirs in received.values())], axis=0)

    x = flat(model).repeat(5, 1)
    for _ in range(ROUNDS):
        x = x - RATE * gradients(model, x)
        x = torch.stack([x[[client, *KITE[client]]].quantile(0.5, dim=0) for client in range(5)])
    assert_equal(run(scenario("sgd", model, KITE, {"gossip.protocol": Median})), x)


def test_the_references_are_the_model_trained_on_all_and_on_each_alone(model):
    keys = {"learner.options.reference_epochs": 20, "learner.batch": 1000}
    result = run(scenario("dpsgd", model, KITE, keys))

    def accuracy(inputs, labels):
        x, tested = flat(model), copy.deepcopy(model)
        for step in range(100):
            x = x - RATE * (1 - step / 100) * gradient(model, x, inputs, labels)
        nn.utils.vector_to_parameters(x, tested.parameters())
        return (tested(held(-1)[0]).argmax(dim=1) == held(-1)[1]).float().mean().item()

    alone = np.mean([accuracy(*held(client)) for client in range(5)])
    pooled = accuracy(*map(torch.cat, zip(*map(held, range(5)), strict=True)))
    assert result.summary["accuracy"]["pooled"] == pytest.approx(pooled)
    assert result.summary["accuracy"]["isolated"] == pytest.approx(alone)
    assert pooled > alone + 0.2
    isolated = run(scenario("dpsgd", model, KITE, keys | {"gossip.protocol": "isolated"}))
    assert isolated.summary["accuracy"]["mean"] == pytest.approx(alone)


@pytest.mark.ray
def test_ray_actors_give_the_same_fingerprint_and_weights():
    class Own(nn.Module):
        def __init__(self, inputs, classes):
            super().__init__()
            self.layers = nn.Sequential(nn.Dropout(0.1), nn.Linear(inputs, classes))

        def forward(self, inputs):
            return self.layers(inputs)

    local = scenario("gossip-learning", Own, KITE, {"network.loss": 0.1, "learner.batch": 8})
    here, there = run(local), run(local.replace(runtime={"engine": "ray", "actors": 2}))
    assert there.summary["fingerprint"] == here.summary["fingerprint"]
    assert len({actor["pid"] for actor in there.summary["actors"]}) == 2
    torch.testing.assert_close(weights_of(there), weights_of(here), rtol=0, atol=1e-5)
