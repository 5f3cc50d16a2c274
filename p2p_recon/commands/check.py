"""`p2p-recon check`."""

import multiprocessing
import shlex
import signal
import traceback
from argparse import Namespace
from collections import Counter
from functools import cache, partial

import yaml

from p2p_recon.campaign.checker import BrokenPromiseError
from p2p_recon.campaign.running import Campaign, describe_failure
from p2p_recon.campaign.trial import draw_scenario
from p2p_recon.errors import InputError
from p2p_recon.gossip.protocols import protocol_class
from p2p_recon.machine import usable_cores
from p2p_recon.progress import Progress
from p2p_recon.wording import counted

_MOST_FAILURES = 5
_SEEDS_A_TASK = 20


def main(options: Namespace) -> bool:
    demands = options.protocol, options.exact, options.settle
    campaign = _campaign(*demands)
    if options.seed is not None:
        return _replay(campaign, options.seed)
    if options.seeds < 1:
        raise InputError("--seeds: must be at least 1")
    met: Counter[str] = Counter()
    failures: list[tuple[int, str]] = []
    workers = min(usable_cores(), -(-options.seeds // _SEEDS_A_TASK))
    context, leave_ctrl_c = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_IGN)
    with (
        context.Pool(workers, signal.signal, leave_ctrl_c) as pool,
        Progress().bar("Checking") as update,
    ):
        verdicts = pool.imap(partial(_try, demands), range(options.seeds), _SEEDS_A_TASK)
        for seed, verdict in enumerate(verdicts):
            if isinstance(verdict, str):
                failures.append((seed, verdict))
            else:
                met.update(verdict)
            update((seed + 1) / options.seeds, f"{met['seeds']:,} seeds passed")
            if len(failures) == _MOST_FAILURES:
                break
    if not failures:
        print(f"{options.protocol} passed {counted(met.pop('seeds'), 'seed')}, with")
        print("\n".join(f"{count:>12,} {name}" for name, count in sorted(met.items())))
        return True
    tried = met["seeds"] + len(failures)
    print(f"{options.protocol} failed {len(failures)} of the first {counted(tried, 'seed')}")
    print("\n".join(f"  {text}" for _, text in failures))
    flags = " --no-exact" * (not options.exact) + " --no-settle" * (not options.settle)
    print(f"Replay: p2p-recon check {shlex.quote(options.protocol)}{flags} --seed {failures[0][0]}")
    return False


@cache
def _campaign(protocol: str, exact: bool, settle: bool) -> Campaign:
    return Campaign(protocol_class(protocol), exact, settle)


def _try(demands: tuple[str, bool, bool], seed: int) -> Counter[str] | str:
    try:
        return _campaign(*demands).try_seed(seed)
    except Exception as error:
        return describe_failure(seed, error)


def _replay(campaign: Campaign, seed: int) -> bool:
    if not 0 <= seed < 2**64:
        raise InputError("--seed: must be from 0 to 2⁶⁴ − 1")
    scenario = draw_scenario(seed, campaign.protocol)
    print(yaml.safe_dump(scenario, sort_keys=False, default_flow_style=None))
    try:
        campaign.try_seed(seed, tell=print)
    except Exception as error:
        if not isinstance(error, BrokenPromiseError):
            traceback.print_exc()
        print(describe_failure(seed, error))
        return False
    print(f"seed {seed} passed")
    return True
