"""`p2p-recon check` puts a protocol through seeded faults, on several processes."""

import multiprocessing
import shlex
import signal
import traceback
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import yaml

from p2p_recon.core.errors import InputError
from p2p_recon.core.machine import usable_cores
from p2p_recon.core.progress import Progress
from p2p_recon.core.units import counted
from p2p_recon.families.prototypes.fault_check import (
    FaultCheck,
    InvariantError,
    describe_failure,
    loaded_check,
)
from p2p_recon.scenario.loading import parse_overrides

_MOST_FAILURES = 5
_SEEDS_A_TASK = 25


class _Demands(NamedTuple):
    """This is a fault check, in a form that can be sent to another process."""

    protocol: str
    exact: bool
    settle: bool
    options: list[str]
    packets: bool

    def fault_check(self) -> AbstractContextManager[FaultCheck]:
        options = dict(parse_overrides(self.options, "--option"))
        return loaded_check(self.protocol, options, self.exact, self.settle, self.packets)

    def try_seeds(self, seeds: range) -> tuple[Counter[str], dict[int, str]]:
        met: Counter[str] = Counter()
        failures = {}
        with self.fault_check() as fault_check:
            for seed in seeds:
                try:
                    met.update(fault_check.try_seed(seed))
                except Exception as error:
                    failures[seed] = describe_failure(seed, error)
                if len(failures) == _MOST_FAILURES:
                    break
        return met, failures

    def traces(self, seeds: range) -> list[list[int]]:
        with self.fault_check() as fault_check:
            return list(map(fault_check.traces, seeds))


def main(options: Namespace) -> bool:
    demands = _Demands(
        options.protocol, options.exact, options.settle, options.option, options.packets
    )
    with demands.fault_check() as fault_check:
        if options.seed is not None:
            return _replay(fault_check, options.seed)
    if options.seeds < 1:
        raise InputError("--seeds: must be at least 1")
    seeds = range(options.seeds)
    tasks = [seeds[start : start + _SEEDS_A_TASK] for start in seeds[::_SEEDS_A_TASK]]
    workers, leave_ctrl_c = min(usable_cores(), len(tasks)), (signal.SIGINT, signal.SIG_IGN)
    with multiprocessing.get_context("spawn").Pool(workers, signal.signal, leave_ctrl_c) as pool:
        met, failures = _gather(pool.imap(demands.try_seeds, tasks), len(seeds))
        if failures:
            _print_failures(demands, failures)
            return False
        # Only another process orders a set of text or bytes differently.
        if pool.apply(demands.traces, [tasks[0]]) != demands.traces(tasks[0]):
            print(f"{demands.protocol} failed: two processes differ; does it loop over a set?")
            return False
    print(f"{demands.protocol} passed {counted(met.pop('seeds'), 'seed')}, with")
    print("\n".join(f"{count:>12,} {name}" for name, count in sorted(met.items())))
    return True


def _gather(
    verdicts: Iterator[tuple[Counter[str], dict[int, str]]], seeds: int
) -> tuple[Counter[str], dict[int, str]]:
    met: Counter[str] = Counter()
    with Progress().bar("Checking") as update:
        for more, failures in verdicts:
            if failures:
                return met, failures
            met.update(more)
            update(met["seeds"] / seeds, f"{met['seeds']:,} seeds passed")
    return met, {}


def _print_failures(demands: _Demands, failures: dict[int, str]) -> None:
    print(f"{demands.protocol} failed", *failures.values(), sep="\n  ")
    flags = " --no-exact" * (not demands.exact) + " --no-settle" * (not demands.settle)
    flags += " --packets" * demands.packets
    flags += "".join(f" --option {shlex.quote(each)}" for each in demands.options)
    print(f"Replay: p2p-recon check {shlex.quote(demands.protocol)}{flags} --seed {min(failures)}")


def _replay(fault_check: FaultCheck, seed: int) -> bool:
    if not 0 <= seed < 2**64:
        raise InputError("--seed: must be from 0 to 2⁶⁴ − 1")
    scenario = fault_check.scenario(seed)
    print(yaml.safe_dump(scenario, sort_keys=False, default_flow_style=None))
    try:
        fault_check.try_seed(seed, tell=print)
    except Exception as error:
        if not isinstance(error, InvariantError):
            traceback.print_exc()
        print(describe_failure(seed, error))
        return False
    print(f"seed {seed} passed")
    return True
