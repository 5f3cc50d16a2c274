import json
import shutil
from dataclasses import replace

import msgpack
import networkx as nx
import numpy as np
import pytest
from bench import Bench, Kind
from helpers import CHECKOUT, assert_holds, sightings, small
from hypothesis import given
from hypothesis import strategies as st

import p2p_recon
from p2p_recon import check_protocol
from p2p_recon.engine.checkpoint import read_checkpoint
from p2p_recon.families.prototypes.thrifty import slots
from p2p_recon.families.prototypes.thrifty.finish import Finisher
from p2p_recon.families.prototypes.thrifty.holding import Holding
from p2p_recon.families.prototypes.thrifty.peer import ThriftyPeer

LINE = [(0, 1), (1, 2)]


def examples(*numbers):
    return [(0, number, [number, 0]) for number in numbers]


def held(bench):
    rows = (bench.table(address)[0] for address in range(len(bench.peers)))
    return [(pytest.approx(mean[0]), count) for mean, count in rows]


@given(st.sampled_from([4096, 5000, 65_536, 2**20, 2**34, 2**52]), st.data())
def test_short_ids_come_back_as_they_went_and_fit_their_bound(space, data):
    scattered = st.sets(st.integers(0, space - 1), min_size=1, max_size=300)
    chosen = sorted(data.draw(scattered | st.builds(range, st.integers(1, 4096))))
    packed = slots.pack(chosen, space)
    assert slots.unpack(packed, space) == chosen
    assert len(packed) <= slots.most_bytes(len(chosen), space)
    assert slots.is_packed(packed, space)


def test_the_manuals_three_clients():
    bench = Bench([ThriftyPeer] * 3, LINE, growth=1)
    bench.see(0, examples(2, 4))
    bench.settle()
    assert held(bench) == [(3, 2)] * 3
    bench.see(2, examples(4, 12))
    bench.settle()
    assert held(bench) == [(3, 2), (3, 2), (6, 3)]
    bench.see(1, examples(6))
    bench.settle()
    assert held(bench) == [(6, 4)] * 3
    assert [peer.counters()["versions"] for peer in bench.peers] == [2, 0, 0]


def test_an_example_whose_slot_the_version_has_is_left_out():
    bench = Bench([ThriftyPeer] * 3, LINE, growth=0)
    bench.see(0, examples(1, 2))
    bench.settle()
    bench.see(2, examples(1 + slots.FEWEST_SLOTS, 6))
    bench.settle()
    assert held(bench) == [(3, 3)] * 3


def gathered_in_a_fork(one, other):
    """Clients 2 and 3 hand examples on through client 1, and five are enough to publish."""
    bench = Bench([ThriftyPeer] * 4, [*LINE, (1, 3)], growth=2.5)
    bench.see(0, examples(1, 3))
    bench.settle()
    bench.see(2, examples(*one))
    bench.see(3, examples(*other))
    bench.settle()
    return held(bench)


def test_gathered_examples_that_share_a_slot_are_both_counted():
    twin = 5 + slots.FEWEST_SLOTS
    mean = np.mean([1, 3, 5, 6, 7, twin, 8])
    assert gathered_in_a_fork([5, 6, 7], [twin, 8]) == [(mean, 7)] * 4


def test_an_example_that_two_clients_hand_on_costs_no_other():
    assert gathered_in_a_fork([5, 6, 7], [7, 8, 12]) == [(6, 7)] * 4


@pytest.mark.parametrize(("other", "mean", "count"), [((5, 8), 4, 4), ((2, 9), 4, 3)])
def test_rival_versions_end_as_their_union(other, mean, count):
    bench = Bench([ThriftyPeer] * 3, LINE, growth=0)
    bench.see(0, examples(1, 2))
    bench.see(2, examples(*other))
    bench.settle()
    assert held(bench) == [(mean, count)] * 3


def test_when_the_publisher_leaves_another_takes_over():
    bench = Bench([ThriftyPeer] * 4, [*LINE, (2, 3)], growth=1)
    bench.see(0, examples(1, 3))
    bench.settle()
    bench.set_link(0, 1, up=False)
    for client, example in ((3, 5), (2, 7)):
        bench.see(client, examples(example))
        bench.settle()
    assert held(bench)[1:] == [(4, 4)] * 3


def test_nothing_goes_round_in_a_circle_when_a_parent_comes_back_as_a_child():
    bench = Bench([ThriftyPeer] * 2, [(0, 1)], growth=1)
    bench.see(0, examples(1, 2, 3))
    bench.settle()
    bench.set_link(0, 1, up=False), bench.restart(0), bench.set_link(0, 1, up=True)
    bench.settle()
    bench.see(0, examples(6))
    bench.deliver()
    assert (bench.kinds_sent()[-1], bench.flying) == (Kind.GATHER, [])


def test_peers_that_agree_only_say_hello_when_they_meet():
    bench = Bench([ThriftyPeer] * 3, LINE)
    bench.see(0, [(label, 1, [1, 2]) for label in range(4)])
    bench.settle()
    bench.sent.clear()
    bench.set_link(0, 2, up=True)
    bench.settle()
    assert bench.kinds_sent() == [Kind.HELLO] * 2


class Eager(ThriftyPeer):
    def __init__(self, setup):
        super().__init__(replace(setup, options=replace(setup.options, growth=0)))


@pytest.mark.parametrize("protocol", ["thrifty", Eager], ids=["usual", "eager"])
def test_every_mean_is_plain_under_every_kind_of_fault(protocol):
    met = check_protocol(protocol, 100)
    assert all(met[f"{kind} faults"] > 10 for kind in ("partition", "crash", "churn"))


def test_the_fault_check_catches_a_pool_that_takes_an_example_twice(monkeypatch):
    monkeypatch.setattr(Holding, "wanted_from", lambda holding, child, ids: set(ids))
    with pytest.raises(AssertionError, match="isn't plain"):
        check_protocol("thrifty", 100)


def test_the_fault_check_catches_a_class_that_never_arrives(monkeypatch):
    monkeypatch.setattr("p2p_recon.families.prototypes.thrifty.spreading.Spreader.has_work", False)
    with pytest.raises(AssertionError, match="ends without class"):
        check_protocol("thrifty", 100)


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """Four field classes of 600 examples, with 32 numbers."""
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(7), 606)
    embeddings = 0.3 * rng.normal(size=(7, 32))[labels] + rng.normal(size=(len(labels), 32))
    np.savez(
        path := tmp_path_factory.mktemp("data") / "crowd.npz", embeddings=embeddings, labels=labels
    )
    return path


def fleet(source, clients, **gossip):
    return small(
        source,
        clients={"count": clients},
        topology={"generator": "random_regular", "d": 4},
        missions={"examples": 5, "every": f"{clients}s", "reshare": 0},
        gossip={"protocol": "thrifty", "codec": "int8", **gossip},
    )


def test_a_version_reaches_each_client_about_once_and_none_is_far_behind(crowd):
    result = p2p_recon.run(fleet(crowd, 40))
    summary = result.summary
    assert summary["settled"]
    assert summary["counters"]["versions"] <= 4 * (1 + np.log(600 / 5) / np.log(1.6))
    assert summary["bytes_by_use"]["duplicate"] < 0.1 * summary["bytes"]["sent"]
    assert result.prototypes["counts"].min() > 600 / 1.6 * 0.9


@pytest.mark.parametrize("budget", ["6 floors", "60 floors", "30B/s"])
def test_it_keeps_within_a_budget_by_itself_and_falls_silent(crowd, budget):
    summary = p2p_recon.run(
        fleet(crowd, 20, budget=budget).replace(runtime={"until": "1h"})
    ).summary
    assert summary["settled"]
    assert summary["regret"] < summary["isolated_regret"]
    assert summary["budget"]["withheld_bytes"] <= 0.02 * summary["bytes"]["sent"]


def test_a_peers_state_does_not_grow_with_the_fleet(crowd):
    class Weighed(ThriftyPeer):
        def counters(self):
            return {str(len(msgpack.packb(self.state()))): 1}

    def largest(clients):
        scenario = fleet(crowd, clients, protocol=Weighed)
        scenario = scenario.replace(missions=None).replace({"missions.mode": "static"})
        return max(map(int, p2p_recon.run(scenario).summary["counters"]))

    assert largest(120) < 1.5 * largest(15)


def test_what_it_holds_of_real_valued_examples_is_never_more_than_was_seen(blobs):
    changes = {"network": {"loss": 0.2, "repeat": 0.2}, "topology": nx.petersen_graph()}
    result = p2p_recon.run(small(blobs, gossip={"protocol": "thrifty"}, **changes))
    distinct = {(label, row) for *_, label, row in sightings(result)}
    most = [sum(label == each for label, _ in distinct) for each in result.prototypes["classes"]]
    assert (result.prototypes["counts"] <= most).all()
    assert result.prototypes["counts"].min() > 0


@pytest.mark.parametrize("changes", [{}, {"missions.reshare": 0.3, "network.loss": 0.2}], ids=str)
def test_the_last_examples_are_published_after_missions_that_are_far_apart(crowd, changes):
    result = p2p_recon.run(fleet(crowd, 10).replace({"missions.every": "1h"} | changes))
    counts = result.prototypes["counts"]
    assert result.summary["settled"]
    assert 0.93 * 600 < counts.min() <= counts.max() <= 600


FINISHING = {"protocol": "thrifty", "options": {"exact_after": "20s"}}


def seen(result, clients=None):
    rows = sightings(result)
    return {(label, row) for _, at, label, row in rows if clients is None or at in clients}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"network": {"loss": 0.3, "repeat": 0.2, "reorder": 0.2}},
        {"network": {"header": 28, "mtu": 120, "retries": 2, "broadcast": True, "loss": 0.1}},
        {"faults": [{"kind": "churn", "share": 0.3, "downtime": "3s", "memory": "kept"}]},
        {"faults": [{"kind": "crash", "clients": [1], "at": "10min", "until": "11min"}]},
        {"faults": [{"kind": "partition", "until": "10min"}]},
        {"faults": [{"kind": "garbled_messages", "clients": [3], "share": 0.2}]},
        {"gossip.budget": "60B/s", "runtime.until": "1h"},
        {"gossip.budget": "100kB"},
        {"gossip.options.exact_after": "1ms"},
    ],
    ids=str,
)
def test_it_finishes_with_the_plain_mean_of_the_distinct_examples(blobs, changes):
    result = p2p_recon.run(small(blobs, gossip=FINISHING).replace(changes))
    assert result.summary["settled"]
    assert len(seen(result)) < len(sightings(result))
    for client in range(result.summary["clients"]):
        assert_holds(result, client, seen(result), blobs)


def test_it_finishes_with_the_examples_that_share_a_slot(crowd):
    scenario = fleet(crowd, 6, codec="float32")
    assert p2p_recon.run(scenario.replace({"gossip.growth": 0})).prototypes["counts"].max() < 600
    result = p2p_recon.run(scenario.replace(gossip=FINISHING))
    assert_holds(result, 0, seen(result), crowd)


def test_finishing_costs_nothing_until_all_is_quiet(blobs):
    usual = small(blobs, gossip={"protocol": "thrifty"})
    plain = p2p_recon.run(usual)
    assert plain.summary["time"] < 600
    patient = {"gossip.options": {"exact_after": "10min"}, "runtime.until": "599s"}
    finishing = p2p_recon.run(usual.replace(patient))
    assert finishing.summary["bytes"] == plain.summary["bytes"]


def test_a_client_that_is_cut_off_before_the_finish_keeps_its_versions(blobs):
    usual = small(blobs, gossip={"protocol": "thrifty"})
    plain = p2p_recon.run(usual)
    faults = [{"kind": "offline", "clients": [0], "at": f"{plain.summary['time'] + 1:.0f}s"}]
    result = p2p_recon.run(usual.replace(gossip=FINISHING, faults=faults))
    assert (result.prototypes["counts"][0] >= plain.prototypes["counts"][0]).all()
    assert plain.prototypes["counts"][0].sum() > 2 * len(seen(plain, [0]))


def test_a_total_that_cannot_pay_for_the_finish_is_kept_and_loses_nothing(blobs):
    usual = small(blobs, gossip={"protocol": "thrifty", "budget": "3kB"})
    plain, result = p2p_recon.run(usual), p2p_recon.run(usual.replace(gossip=FINISHING))
    assert result.summary["settled"]
    assert not result.summary["exact"]["counts"]
    assert result.summary["budget"]["most_sent"] <= 3000
    assert (result.prototypes["counts"] >= plain.prototypes["counts"]).all()


@pytest.mark.parametrize("packets", [False, True])
def test_it_finishes_under_every_kind_of_fault(packets):
    assert check_protocol("thrifty", 60, options={"exact_after": "2s"}, packets=packets)["seeds"]


def test_the_fault_check_catches_a_finish_that_never_comes(monkeypatch):
    monkeypatch.setattr(Finisher, "note_examples", lambda *_: None)
    with pytest.raises(AssertionError, match="doesn't finish"):
        check_protocol("thrifty", 60, options={"exact_after": "2s"})


@pytest.mark.parametrize("given", ["0s", "soon"])
def test_the_quiet_spell_must_be_a_length_of_time(given):
    with pytest.raises(p2p_recon.InputError, match="exact_after"):
        p2p_recon.Scenario(gossip={"protocol": "thrifty", "options": {"exact_after": given}})


def test_held_news_is_repaired_within_the_hour_under_heavy_loss():
    assert check_protocol("thrifty", [7666], packets=True)["seeds"] == 1


@pytest.mark.parametrize("name", ["held", "staggered"])
def test_a_checkpoint_of_version_0_2_ends_as_that_version_did(name, tmp_path, without_report):
    stored = CHECKOUT / "tests/stored/0.2/thrifty"
    checkpoint = shutil.copy(stored / f"{name}.msgpack", tmp_path / "checkpoint.msgpack")
    scenario = p2p_recon.Scenario(**read_checkpoint(checkpoint).keys)
    scenario = scenario.replace({"data.source": CHECKOUT / "tests/stored/blobs.npz"})
    summary = p2p_recon.run(scenario, out=tmp_path, resume=True).summary
    released = json.loads((stored / "released.json").read_text())[name]
    assert summary["recoveries"]["resumes"] == 1
    assert {"fingerprint": summary["fingerprint"], "bytes": summary["bytes"]["sent"]} == released
