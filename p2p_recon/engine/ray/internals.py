"""All that rests on Ray's private modules, which is why pyproject.toml bounds its minor version.

Left alone, a Ray listens on the outward interface and asks the cloud metadata addresses who its
provider is. `ray.init` has no option against either.
"""

import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray._private import ray_constants, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from p2p_recon.core.machine import environment


@contextmanager
def private_settings(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield options with which a Ray that starts within this context stays on this machine."""
    with environment(private_environment(folder)):
        was_open_to_clusters = ray_constants.ENABLE_RAY_CLUSTER
        ray_constants.ENABLE_RAY_CLUSTER = False  # This process read the variable on importing Ray.
        try:
            yield {"address": "local", "include_dashboard": False, "_temp_dir": str(folder)}
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = was_open_to_clusters


def private_environment(folder: Path) -> dict[str, str]:
    """Return the environment variables for a private Ray's processes.

    Even with usage statistics off, Ray asks who its provider is unless HOME holds a
    `ray_bootstrap_config.yaml`. So `folder` is made into such a HOME.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Ray caches its token in this process, so it has to stay in the real HOME.
    ensure_token_if_auth_enabled()
    (folder / ".ray").symlink_to(Path.home() / ".ray")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray can report that reports are off.
    }


def can_grow() -> bool:
    """Say whether Ray may scale up. One that this process started has no autoscaler."""
    node: Any = worker.global_worker.node
    return not (node and node.is_head())
