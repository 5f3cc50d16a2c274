"""The systems on which a run may start a Ray of its own."""

import os
import sys

from p2p_recon.basics.progress import Progress


def can_keep_ray_private() -> bool:
    """That takes a HOME of its own and a symbolic link, and Windows has neither to give."""
    return sys.platform in ("linux", "darwin")


def engine_here(asked: str, progress: Progress) -> str:
    """Elsewhere a run uses Ray only where the user has named a cluster, or opened a session."""
    if asked == "local" or can_keep_ray_private():
        return asked
    is_open = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if is_open or os.environ.get("RAY_ADDRESS", "") not in ("", "local"):
        return asked
    progress.note(
        "Note: a private Ray is kept from the network only on Linux and macOS, "
        "so this runs with runtime.engine: local, which gives the same results"
    )
    return "local"
