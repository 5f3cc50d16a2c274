"""The fault campaign passes the exact protocols, and catches each kind of mistake."""

import gc
import random
import re
import tracemalloc
from dataclasses import replace

import pytest
from helpers import PROTOCOLS

from p2p_recon import check_protocol
from p2p_recon.cli import main
from p2p_recon.core.peer import Retry
from p2p_recon.families import fault_check as running
from p2p_recon.families.prototypes import reconciliation
from p2p_recon.families.prototypes.fault_check import plan_trial, trial_host
from p2p_recon.families.prototypes.isolated import IsolatedPeer
from p2p_recon.families.prototypes.ledger import LedgerPeer


@pytest.mark.parametrize(("protocol", "seeds"), [("ledger", 300), ("central", 150)])
def test_the_exact_protocols_pass_every_kind_of_fault(protocol, seeds):
    met = check_protocol(protocol, seeds)
    assert met["seeds"] == seeds
    kinds = ["partition", "offline", "crash", "join", "slow", "churn"]
    assert all(met[f"{kind} faults"] > 20 for kind in kinds)
    assert all(met[f"messages {cause}"] > 200 for cause in ("lost", "cut off", "corrupted"))
    assert bool(met["classes exact in count only"]) == (protocol == "ledger")


def test_the_ledger_passes_when_offers_and_data_have_to_be_split(monkeypatch):
    monkeypatch.setattr(reconciliation, "MAX_OFFER", 3)
    monkeypatch.setattr(reconciliation, "LEAST_DATA_BYTES", 100)
    monkeypatch.setattr(reconciliation, "MOST_DATA_BYTES", 100)
    assert check_protocol("ledger", range(300, 360))["seeds"] == 60


class Telepath(IsolatedPeer):
    def __init__(self, setup):
        super().__init__(setup)
        if not setup.address and not setup.incarnation:
            Telepath.shared = self._seen
        self._seen = Telepath.shared


class AnswersOneWay(IsolatedPeer):
    def on_link_up(self, step, neighbour):
        step.send(neighbour, b"hello")

    def on_message(self, step, sender, payload):
        if payload:
            step.send(sender, b"")


class NeverPatches(LedgerPeer):
    def _patch_where_needed(self, examples):
        return


class ForgetsItsIncarnation(LedgerPeer):
    def __init__(self, setup):
        super().__init__(replace(setup, incarnation=0, host_cache={}))


class AsksOnce(LedgerPeer):
    def _owes(self, step, neighbour):
        return super()._owes(step, neighbour) and neighbour.retry == Retry()


class SavesNoLog(LedgerPeer):
    def restore(self, state):
        super().restore(state)
        self.log, self._neighbours = type(self.log)(self.log.store), {}


class Restless(LedgerPeer):
    def _keep_talking(self, step):
        self._beat.request(step)


class Spins(LedgerPeer):
    def on_timer(self, step, tag):
        step.set_timer(step.now_us + 1)


class Unseeded(LedgerPeer):
    def on_mission(self, step, mission):
        super().on_mission(step, mission)
        step.set_timer(step.now_us + random.randrange(10**6))


class IgnoresLostLinks(LedgerPeer):
    def on_link_down(self, step, neighbour):
        return


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        ("naive", "counts .* but can have only"),
        ("isolated", "ends without .* that survived"),
        (NeverPatches, "wrong mean of class"),
        (ForgetsItsIncarnation, "ends without|end apart|KeyError|IndexError"),
        (AsksOnce, "ends without|end apart"),
        (SavesNoLog, "ends without"),
        (Restless, "still talk an hour after"),
        (Spins, "still busy after"),
        (Telepath, "do peers share state"),
        (Unseeded, "two runs differ"),
        (IgnoresLostLinks, "(KeyError|no link to it).*, in peer"),
    ],
)
def test_a_faulty_protocol_fails_and_its_seed_fails_alone(protocol, message, monkeypatch):
    monkeypatch.setattr(running, "MAX_EVENTS", 5_000 if protocol is Spins else 300_000)
    with pytest.raises(AssertionError, match=message) as failure:
        check_protocol(protocol, 100)
    seed = int(re.match(r"seed (\d+)", str(failure.value))[1])
    with pytest.raises(AssertionError) as alone:
        check_protocol(protocol, [seed])
    assert str(alone.value) == str(failure.value)


def test_promises_can_be_waived():
    assert check_protocol(Restless, 10, settle=False)["seeds"] == 10
    assert check_protocol("isolated", 10, exact=False)["seeds"] == 10
    with pytest.raises(AssertionError, match="can have only"):
        check_protocol("naive", 10, exact=False, settle=False)


def test_a_protocol_that_allows_one_way_links_gets_them():
    with pytest.raises(AssertionError, match=r"seed 4: .* no link to it"):
        check_protocol(AnswersOneWay, 10, exact=False)


def test_the_command_passes_or_names_a_seed_that_replays(capsys):
    assert main(["check", "--seeds", "25"]) == 0
    assert "ledger passed 25 seeds" in capsys.readouterr().out
    assert main(["check", "naive", "--seeds", "5"]) == 1
    _, first_failure, *_, replay = capsys.readouterr().out.splitlines()
    assert main(replay.split()[2:]) == 1
    transcript = capsys.readouterr().out
    assert "bytes from" in transcript
    assert transcript.endswith(first_failure.strip() + "\n")


@pytest.mark.parametrize("protocol", ["ledger", "central", "naive"])
@pytest.mark.parametrize("network", [{"loss": 1}, {"loss": 0.999, "bandwidth": "100bit/s"}])
def test_memory_stays_flat_while_messages_are_lost(protocol, network):
    plan = plan_trial({"network": network, "missions": {"reshare": 0.5}}, PROTOCOLS[protocol])
    host, used = trial_host(plan), []
    tracemalloc.start()
    try:
        for end_us in (300 * 10**6, 3_000 * 10**6):
            host.run_before(end_us)
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert host.traffic.drops["lost"] > 100
    assert used[1] - used[0] < 30_000


def test_any_protocol_may_promise_an_exact_finish():
    class Promises(NeverPatches):
        delivers_everything, is_finishing = False, True

    assert check_protocol(Promises, 20)["seeds"] == 20
    Promises.finishes_exact = True
    with pytest.raises(AssertionError, match="doesn't finish class"):
        check_protocol(Promises, 20)
