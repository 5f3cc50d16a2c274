"""A peer-to-peer gossip simulator for clients that learn class prototypes.

The names in `__all__`, the command line, the keys of scenarios and sweeps, and the folders that
they write are public. The submodules are internal.
"""

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from p2p_recon.core.errors import InputError, RunError
    from p2p_recon.core.peer import Mission, Peer, PeerSetup, Step
    from p2p_recon.core.prototypes import Prototypes
    from p2p_recon.experiments.api import Result, Scenario, open_run, run
    from p2p_recon.experiments.fault_check import check_protocol
    from p2p_recon.experiments.sweep.api import SweepResult, open_sweep, run_sweep
    from p2p_recon.protocols.pacing import Beat

# By default torch's threads spin while they wait for each other, which on a machine with other
# work makes training many times slower. OpenMP reads this once, when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

__version__ = "0.2.0"
__all__ = [
    "Beat",
    "InputError",
    "Mission",
    "Peer",
    "PeerSetup",
    "Prototypes",
    "Result",
    "RunError",
    "Scenario",
    "Step",
    "SweepResult",
    "check_protocol",
    "open_run",
    "open_sweep",
    "run",
    "run_sweep",
]

_HOMES = {
    "experiments.api": ("Result", "Scenario", "open_run", "run"),
    "experiments.sweep.api": ("SweepResult", "open_sweep", "run_sweep"),
    "experiments.fault_check": ("check_protocol",),
    "core.errors": ("InputError", "RunError"),
    "protocols.pacing": ("Beat",),
    "core.peer": ("Mission", "Peer", "PeerSetup", "Step"),
    "core.prototypes": ("Prototypes",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that `--help` answers at once and an actor loads no plots."""
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
