"""Stopping a run at chosen checkpoints, in this process and with no real clock."""

import itertools
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from p2p_recon.engine.worker import ActorDiedError
from p2p_recon.simulation.driving import Driver


@contextmanager
def failing_after_checkpoints(error, looks_a_leg):
    """The engine's clock moves a second each time that it is read."""
    ticks, checkpoint = itertools.count(), Driver._checkpoint

    def checkpoint_and_fail(*arguments):
        if checkpoint(*arguments):
            raise error("on purpose")
        return False

    clock = SimpleNamespace(monotonic=lambda: next(ticks), sleep=time.sleep)
    with pytest.MonkeyPatch.context() as patch:
        for module in ("agenda", "host", "worker", "clocks", "lockstep"):
            patch.setattr(f"p2p_recon.engine.{module}.time", clock)
        patch.setattr(Driver, "_checkpoint", checkpoint_and_fail)
        patch.setattr(Driver, "_leg_s", lambda self: looks_a_leg)
        yield


def always_rolling_back(looks_a_leg):
    return failing_after_checkpoints(ActorDiedError, looks_a_leg)


@contextmanager
def interrupted(looks_a_leg=300):
    with (
        failing_after_checkpoints(KeyboardInterrupt, looks_a_leg),
        pytest.raises(KeyboardInterrupt),
    ):
        yield


def lasting(summary):
    """Less what depends on the machine, or on how often the run was stopped."""
    return {key: summary[key] for key in summary.keys() - {"seconds", "actors", "recoveries"}}
