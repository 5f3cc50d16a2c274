import networkx as nx
import numpy as np
import pytest
from helpers import PROTOCOLS, assert_balanced, assert_holds, save_blobs, sightings, small

import p2p_recon
from p2p_recon import InputError, Peer, Prototypes, RunError, Scenario
from p2p_recon.network.link import Link

HEADER = 28
HOSTILE = {
    "network": {"loss": 0.2, "repeat": 0.2, "jitter": "60ms"},
    "faults": [{"kind": "churn", "share": 0.2, "downtime": "3s", "memory": "lost"}],
}


class Spender(Peer):
    """Sends 100 bytes with the header at each mission, whatever is left, and notes what is."""

    def __init__(self, setup):
        super().__init__(setup)
        self.told = {}

    def on_mission(self, step, mission):
        for neighbour in step.links:
            before = step.budget_left
            step.send(neighbour, bytes(100 - HEADER), vectors=40, ids=30)
            self.told[f"{before} to {step.budget_left}"] = 1

    def on_message(self, step, sender, payload):
        step.count_duplicate(25)

    def prototypes(self):
        return Prototypes.of_rows({}, self.setup.dimension)

    def counters(self):
        return self.told


def spend(blobs, budget, missions=3, **changes):
    gossip = {"protocol": Spender, "budget": budget}
    scenario = small(blobs, topology=nx.path_graph(2), missions={"count": missions}, gossip=gossip)
    return p2p_recon.run(scenario.replace(**changes)).summary


@pytest.fixture
def departures(monkeypatch):
    """By peer, the time and the size of all that reached a link, seen apart from the engine."""
    seen, source_of, build, transmit = {}, {}, Link.__init__, Link.transmit

    def built(link, network, seed, source, target):
        source_of[link] = source
        build(link, network, seed, source, target)

    def transmitted(link, now_us, payload, *rest):
        seen.setdefault(source_of[link], []).append((now_us, len(payload) + HEADER))
        return transmit(link, now_us, payload, *rest)

    monkeypatch.setattr(Link, "__init__", built)
    monkeypatch.setattr(Link, "transmit", transmitted)
    return seen


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("200kB", "200kB"),
        ("200 KB", "200kB"),
        (200_000, "200kB"),
        ("2e5", "200kB"),
        ("1.5 MiB", "1572864B"),
        ("1.6Mbit", "200kB"),
        ("99.9 bytes", "99B"),
        (0, "0B"),
        ("2kB/s", "2kB/s"),
        ("2 kB / s", "2kB/s"),
        ("16kbps", "2kB/s"),
        ("12bit/s", "12bit/s"),
        ("0B/s", "0B/s"),
        ("2.5 floors", "2.5 floors"),
        ("1 Floor", "1 floors"),
    ],
)
def test_budgets_as_people_type_them(given, stored):
    for text in (given, stored):
        assert Scenario(gossip={"budget": text}).to_dict()["gossip"]["budget"] == stored


@pytest.mark.parametrize(
    ("key", "given", "cause"),
    [
        ("budget", "200kb", "could be bits or bytes; write kB or kbit"),
        ("budget", "-1kB", "can't be negative"),
        ("budget", "2kB/fortnight", "unknown unit"),
        ("budget", "1,5MB", "such as 200kB, 2kB/s or 10 floors"),
        ("budget", "1e30", "too large"),
        ("codec", "int2", "did you mean 'int8'"),
        ("growth", "lots", "such as 0.1 or 10%, or 'auto'"),
        ("fanout", 0, "'all' or 'auto'"),
        ("exchange", "pushpull", "'push', 'pull' or 'both'"),
    ],
)
def test_a_bad_setting_is_named(key, given, cause):
    with pytest.raises(InputError, match=f"^gossip.{key}: ") as caught:
        Scenario(gossip={key: given})
    assert cause in str(caught.value)


@pytest.mark.parametrize(("budget", "sent"), [(0, 0), (99, 0), (100, 100), (299, 200), (300, 300)])
def test_a_total_is_kept_to_the_byte(blobs, budget, sent):
    summary = spend(blobs, budget)
    assert summary["bytes"]["sent"] == 2 * sent
    withheld = {"withheld_messages": 6 - sent // 50, "withheld_bytes": 600 - 2 * sent}
    assert summary["budget"] == {"allowed": budget, "most_sent": sent, **withheld}


def test_a_peer_sees_what_is_left(blobs):
    assert spend(blobs, 250)["counters"] == {"250 to 150": 2, "150 to 50": 2, "50 to 50": 2}
    assert spend(blobs, None)["counters"] == {"inf to inf": 2}
    assert spend(blobs, "2 floors", 1)["counters"] == {f"{2 * 8 * 8} to 28": 2}


def test_a_message_waits_for_a_rate_to_the_microsecond(blobs, departures):
    assert spend(blobs, "3B/s")["settled"]
    assert departures[0] == departures[1] == [(33_333_334, 100), (66_666_667, 100), (10**8, 100)]


def test_what_waits_for_a_link_that_goes_down_costs_nothing(blobs, departures):
    links = [(0, 1, 0, 60), (0, 2), (1, 2)]
    summary = spend(blobs, "1B/s", 1, topology=links)
    assert departures[0] == departures[1] == [(10**8, 100)]
    assert summary["budget"]["withheld_bytes"] == 200
    assert spend(blobs, "1B/s", 1, runtime={"until": "99s"})["budget"]["withheld_bytes"] == 200


def test_a_loss_of_memory_refills_nothing(blobs):
    crash = {"kind": "crash", "clients": "all", "at": "6s", "until": "6.001s"}
    assert spend(blobs, 100, 5, faults=[crash])["bytes"]["sent"] == 200


def test_bytes_are_split_by_content_and_by_use(blobs):
    summary = spend(blobs, None, network={"repeat": 1})
    assert summary["bytes_by_content"] == {
        "vectors": 240,
        "ids": 180,
        "control": 12,
        "headers": 168,
        "retries": 0,
    }
    assert summary["bytes_by_use"] == {
        "useful": 450,
        "duplicate": 750,
        "dropped": 0,
        "in_flight": 0,
    }


def test_a_message_has_no_more_parts_than_bytes(blobs):
    class Boaster(Spender):
        def on_link_up(self, step, neighbour):
            step.send(neighbour, b"1", vectors=1, ids=1)

    with pytest.raises(RunError, match="1 bytes has 1 bytes of vectors and 1 of ids"):
        spend(blobs, None, gossip={"protocol": Boaster})


@pytest.mark.parametrize("budget", ["0", "0B/s", "7", "900", "40B/s"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_client_of_any_protocol_is_a_byte_over(blobs, departures, protocol, budget):
    gossip = {"protocol": protocol, "budget": budget, "codec": "int8", "exchange": "both"}
    summary = p2p_recon.run(
        small(blobs, gossip=gossip, runtime={"until": "60s"}, **HOSTILE)
    ).summary
    amount = int(budget.removesuffix("B/s"))
    for client in range(6):
        times_us, sizes = np.array([(0, 0), *departures.get(client, [])]).T
        assert (sizes.cumsum() <= (amount * times_us // 10**6 if "/" in budget else amount)).all()
    sent = sum(size for each in departures.values() for _, size in each)
    assert sent == summary["bytes"]["sent"] == sum(summary["bytes_by_content"].values())
    assert min(*summary["bytes_by_content"].values(), *summary["bytes_by_use"].values()) >= 0
    assert sum(summary["bytes_by_use"].values()) == sent + summary["bytes"]["repeated"]
    assert_balanced(summary)
    if amount > 7 and protocol != "isolated":
        assert summary["bytes_by_content"]["vectors"]


@pytest.mark.parametrize("budget", ["0", "0B/s"])
@pytest.mark.parametrize("protocol", ["ledger", "thrifty", "flood", "central", "average"])
def test_with_nothing_to_spend_a_protocol_is_isolated_and_silent(blobs, protocol, budget):
    crash = {"kind": "crash", "clients": [0], "at": "10s", "until": "12s"}
    gossip = {"protocol": protocol, "budget": budget}
    summary = p2p_recon.run(
        small(blobs, gossip=gossip, missions={"reshare": 0}, faults=[crash])
    ).summary
    assert summary["settled"]
    assert summary["regret"] == pytest.approx(summary["isolated_regret"])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_run_settles_once_its_totals_are_spent(blobs, protocol):
    """The hub spends its total first, and leaves the others with bytes and nobody to answer."""
    gossip = {"protocol": protocol, "budget": "2kB", "exchange": "both"}
    scenario = small(blobs, topology=nx.star_graph(5), gossip=gossip, network={"loss": 0.1})
    assert p2p_recon.run(scenario).summary["settled"]


def test_ledger_offers_no_entry_that_it_can_never_pay_for(tmp_path):
    wide = save_blobs(tmp_path / "wide.npz", dimension=400)
    summary = p2p_recon.run(small(wide, gossip={"budget": "1.5kB"})).summary
    assert (summary["settled"], summary["bytes"]["sent"]) == (True, 0)


def test_an_upload_that_waits_for_a_rate_holds_up_no_acknowledgement(tmp_path):
    wide = save_blobs(tmp_path / "wide.npz", dimension=400)
    gossip = {"protocol": "central", "budget": "100B/s", "growth": 0}
    summary = p2p_recon.run(small(wide, gossip=gossip, missions={"reshare": 0})).summary
    assert summary["exact"]["counts"]
    assert summary["bytes_by_use"]["duplicate"] < 0.02 * summary["bytes"]["sent"]


def test_the_aggregator_is_not_capped_but_is_counted(blobs):
    summary = p2p_recon.run(small(blobs, gossip={"protocol": "central", "budget": 2000})).summary
    assert summary["budget"]["most_sent"] <= 2000 < summary["bytes_per_client"]


@pytest.mark.parametrize("protocol", ["ledger", "central"])
def test_under_a_rate_the_exact_protocols_are_late_and_still_exact(blobs, protocol):
    scenario = small(blobs, gossip={"protocol": protocol, "growth": 0}, network={"loss": 0.1})
    scenario = scenario.replace(runtime={"until": "1h"})
    free, slow = (
        p2p_recon.run(scenario),
        p2p_recon.run(scenario.replace(gossip={"budget": "40B/s"})),
    )
    assert slow.summary["settled"]
    assert slow.summary["time"] > free.summary["time"]
    assert_holds(slow, 0, {(label, row) for *_, label, row in sightings(slow)}, blobs)


@pytest.mark.parametrize("protocol", ["thrifty", "flood", "average", "push-sum"])
def test_a_budget_gives_one_fingerprint_on_any_number_of_hosts(blobs, protocol):
    gossip = {"protocol": protocol, "budget": "90B/s", "codec": "int4", "exchange": "both"}
    scenario = small(blobs, gossip=gossip, runtime={"until": "30s"}, **HOSTILE)
    one, three = (p2p_recon.run(scenario.replace(runtime={"actors": n})).summary for n in (1, 3))
    for key in ("fingerprint", "regret", "bytes_by_use", "budget"):
        assert one[key] == three[key]


def test_a_rate_holds_on_the_wall_clock(blobs, departures):
    runtime = {"clock": "wall", "speed": 50, "actors": 2, "until": "30s"}
    p2p_recon.run(small(blobs, gossip={"budget": "50B/s"}, runtime=runtime))
    for each in departures.values():
        times_us, sizes = np.array(each).T
        assert (sizes.cumsum() <= 50 * times_us // 10**6).all()
    assert len(departures) == 6


def test_a_key_that_a_protocol_ignores_is_noted(blobs):
    notes = p2p_recon.run(small(blobs, gossip={"fanout": 2})).summary["notes"]
    assert "gossip.fanout makes no difference to ledger" in notes
