"""The fault check with retractions and expiry passes the exact protocols, and catches mistakes."""

from dataclasses import replace

import numpy as np
import pytest

from p2p_recon import InputError, Traits, check_protocol
from p2p_recon.cli import main
from p2p_recon.families.prototypes.revisable.central import RevisableClient
from p2p_recon.families.prototypes.revisable.client_log import ClientLog
from p2p_recon.families.prototypes.revisable.ledger import RevisableLedger

RETRACTS = Traits(needs=("means",), gives=("retractions",))


@pytest.mark.parametrize("protocol", ["ledger", "central"])
def test_the_exact_protocols_pass(protocol):
    # In the last seeds, a star's answers fill every beat, or its acknowledgements are lost.
    met = check_protocol(protocol, [*range(22), 372, 471], retractions=True)
    assert all(met[f"retractions of {kind}"] > 3 for kind in ("clients", "examples", "labels"))
    assert met["seeds with expiry"] > 5
    assert min(met["examples that had to go"], met["examples that had to survive"]) > 100


class Resurrects(RevisableLedger):
    """It drops what is withdrawn, but takes it back from a neighbour that hasn't heard."""

    traits = RETRACTS

    class Log(ClientLog):
        def add(self, entry):
            self._least_ranks.clear(), self._withdrawn_us.clear()
            return super().add(entry)

    def __init__(self, setup):
        super().__init__(setup)
        self.log = self.Log(setup)


class DropsSecondWitness(RevisableLedger):
    """It doesn't claim an example that another client has claimed."""

    traits = RETRACTS

    def on_mission(self, step, mission):
        examples = zip(mission.classes.tolist(), mission.ids.tolist(), strict=True)
        others = [each for each in self.log.entries.values() if each.origin != self.setup.address]
        new = np.array([not any(it in each.batched for each in others) for it in examples])
        columns = {name: getattr(mission, name)[new] for name in ("classes", "ids", "embeddings")}
        super().on_mission(step, replace(mission, **columns))


class ForgetsLate(RevisableLedger):
    traits = RETRACTS

    def expire(self, now_us):
        super().expire(now_us - 1_000_000)


class KeepsItToItself(RevisableLedger):
    traits = RETRACTS

    def _news_for(self, neighbour):
        keys = super()._news_for(neighbour)
        return keys[[not self.log.entries[key].is_withdrawal for key in keys.tolist()]]


class KeepsItsTable(RevisableClient):
    traits = RETRACTS

    def on_retraction(self, step, retraction):
        table = self._outlook
        super().on_retraction(step, retraction)
        self._outlook = table


class NeverAgesItsTable(RevisableClient):
    traits = RETRACTS

    def expire(self, now_us):
        self.log.expire(now_us)


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        (Resurrects, "though it has known of its withdrawal"),
        (DropsSecondWitness, "ends without .* that survived"),
        (ForgetsLate, "which has expired"),
        (KeepsItToItself, "ends with .*, which is void"),
        (KeepsItsTable, "though it has known of its withdrawal"),
        (NeverAgesItsTable, "which has expired|which is void"),
    ],
)
def test_a_faulty_protocol_fails(protocol, message):
    with pytest.raises(AssertionError, match=message):
        check_protocol(protocol, [0, 14, 16, 68], retractions=True)


def test_a_protocol_that_cannot_retract_is_refused():
    with pytest.raises(InputError, match=r"retractions: .*thrifty"):
        check_protocol("thrifty", 1, retractions=True)


def test_a_replay_shows_the_retractions(capsys):
    assert main(["check", "central", "--retractions", "--seed", "1"]) == 0
    assert "retracts" in capsys.readouterr().out
