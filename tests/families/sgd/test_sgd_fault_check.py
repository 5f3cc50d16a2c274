"""The fault check passes the methods of gossip SGD, and catches each kind of mistake."""

import random
import re

import numpy as np
import pytest
from helpers import CHECKOUT
from sgd_helpers import KITE, METHODS, scenario

from p2p_recon import Saved, SyncPeer, check_protocol, run
from p2p_recon.cli import main
from p2p_recon.families.sgd import fault_check

PAGE = (CHECKOUT / "docs/own-sgd-protocol.md").read_text(encoding="utf-8")
SOURCE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
exec(SOURCE, names := {"__name__": __name__})
Push = names["Push"]


@pytest.mark.parametrize("method", [*METHODS, Push])
def test_the_built_in_methods_and_the_manuals_pass(method):
    met = check_protocol(method, [0, 3], packets=True) | check_protocol(method, [2, 4, 5])
    assert met["messages lost"] + met["messages cut off"] > 0


def test_a_burst_of_tokens_does_not_hide_a_repeat():
    assert check_protocol("gossip-learning", [6, 16], options={"tokens": 20})["seeds"] == 2


def test_the_manuals_method_learns_what_no_client_could_alone():
    keys = {"gossip.protocol": Push, "learner.rounds": 40}
    assert run(scenario("sgd", "linear", KITE, keys)).summary["accuracy"]["min"] > 0.7


class QueuesRepeats(Push):
    def on_message(self, step, sender, payload):
        self.inbox[len(self.inbox)] = self.messages.decode(payload).packed


class RemembersOnlyTheLast(Push):
    def on_message(self, step, sender, payload):
        sent_us, packed = self.messages.decode(payload)
        if sent_us != self.newest.get(sender):
            self.newest[sender] = sent_us
            self.learner.adopt((self.learner.weights + self.compressor.unpack(packed, None)) / 2)
            self.learner.train(self.learner.weights)


class WaitsForEver(SyncPeer):
    def mix(self, own, received):
        return np.mean([own, *(each.weights for each in received.values())], axis=0)

    def _patience_us(self, step):
        return 10**12


class CountsOnEveryNeighbour(SyncPeer):
    def mix(self, own, received):
        return sum((each.weights for each in received.values()), own) / (1 + self._degree)


class Repels(SyncPeer):
    def mix(self, own, received):
        return own + sum(own - each.weights for each in received.values()) / 4


class NumbersFromZeroAfterACrash(Push):
    sent: Saved[int] = 0

    def on_timer(self, step, tag):
        super().on_timer(step, tag)
        self.sent += 1 if self.setup.incarnation else 10**6
        for index, (neighbour, payload, *sizes) in enumerate(step.messages):
            message = self.messages.decode(payload)._replace(sent_us=self.sent)
            step.messages[index] = neighbour, self.messages.encode(message), *sizes


class SavesNoInbox(Push):
    def restore(self, state):
        super().restore(state)
        self.inbox = {}


class Undeclared(Push):
    def on_link_up(self, step, neighbour):
        super().on_link_up(step, neighbour)
        self.last_neighbour = neighbour


class Unseeded(SyncPeer):
    def mix(self, own, received):
        return own + sum(random.random() / 6 * (each.weights - own) for each in received.values())


class Restless(Push):
    def on_timer(self, step, tag):
        super().on_timer(step, tag)
        self.beat.request(step)


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        (QueuesRepeats, "is a repeat merged again"),
        (RemembersOnlyTheLast, "has merged a repeat"),
        (CountsOnEveryNeighbour, "shares of its mix sum to 1"),
        (Repels, "far outside the hull"),
        (WaitsForEver, "has stopped training"),
        (NumbersFromZeroAfterACrash, "apart, even at a learning rate of 0"),
        (SavesNoInbox, "is all of it Saved"),
        (Undeclared, "last_neighbour isn't declared"),
        (Unseeded, "two runs differ"),
        (Restless, "still talk"),
    ],
)
def test_a_faulty_method_fails(protocol, message, monkeypatch):
    monkeypatch.setattr(fault_check, "MOST_ROUNDS", 300)
    with pytest.raises(AssertionError, match=message):
        check_protocol(protocol, 100)


def test_promises_can_be_waived():
    class NeverMixes(SyncPeer):
        def mix(self, own, received):
            return own

    assert check_protocol(Restless, 2, settle=False)["seeds"] == 2
    assert check_protocol(NeverMixes, 2, exact=False)["seeds"] == 2


def test_the_command_replays_a_users_method(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "push.py").write_text(SOURCE)
    assert main(["check", "push:Push", "--seed", "0"]) == 0
    assert re.search(r"bytes from .* weights 0\.\d+ .*seed 0 passed", capsys.readouterr().out, re.S)
