"""`p2p-recon check` hands its options to the family that has the fault check."""

import pkgutil

from p2p_recon.core.registry import FAULT_CHECK

main = pkgutil.resolve_name(f"p2p_recon.{FAULT_CHECK}")
