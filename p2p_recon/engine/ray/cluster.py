"""Finding a Ray that a run can join. This doesn't import Ray, which takes seconds."""

import os
import socket
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from p2p_recon.core.errors import InputError

_CONNECT_TIMEOUT_S = 3


def can_join_ray() -> bool:
    """Say whether there is an open session or a cluster, as there is in a job."""
    ray = sys.modules.get("ray")
    return bool((ray and ray.is_initialized()) or cluster_address())


def cluster_address() -> str | None:
    """Return $RAY_ADDRESS, which `ray job submit` sets, or the last `ray start`'s cluster."""
    given = os.environ.get("RAY_ADDRESS", "")
    if given == "local":
        return None
    started = _last_started()
    if given.startswith(("http://", "https://")):
        # A dashboard on this machine stands for the cluster that was started here.
        own_hosts = "localhost", "127.0.0.1", "::1", urlsplit(f"//{started}").hostname
        if started and urlsplit(given).hostname in own_hosts and _answers(started):
            return started
        raise InputError(
            f"RAY_ADDRESS is {given}, a dashboard, which takes only jobs. Use `ray job submit`; "
            "or set it to the cluster's own HOST:6379, or to local for a private Ray"
        )
    if given in ("", "auto"):
        if started and _answers(started):
            return started
        if not given:
            return None
    elif _answers(given):
        return given
    # Ray itself would go on trying for minutes.
    raise InputError(
        f"RAY_ADDRESS is {given}, but no Ray cluster answers there; start one or unset it"
    )


def _last_started() -> str | None:
    """Read the address that `ray start` leaves in Ray's temporary folder."""
    folder = "/tmp" if sys.platform == "darwin" else tempfile.gettempdir()
    try:
        path = Path(os.environ.get("RAY_TMPDIR", folder), "ray", "ray_current_cluster")
        return path.read_text().strip()
    except OSError:
        return None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError, ValueError):
        return False
    return True
