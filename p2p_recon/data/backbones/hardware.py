"""What torch would compute on. Where it can, this avoids importing torch, which takes seconds."""

import ctypes
import json
import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from p2p_recon.core.arrays import Arrays
from p2p_recon.core.cache import cached


def has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    if "torch" not in sys.modules and not _may_have_gpu():
        return False
    import torch

    return torch.cuda.is_available()


def _may_have_gpu() -> bool:
    """Say whether there may be a driver for CUDA or ROCm, without which torch finds no GPU."""
    if sys.platform != "linux":
        return sys.platform != "darwin"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    return True


def describe_torch(device: str) -> dict[str, str]:
    """Return torch's version and its processor. For a CPU, the answer is cached."""
    if device == "cuda":
        return _ask_torch(device)

    def make() -> Arrays:
        return {"json": np.frombuffer(json.dumps(_ask_torch(device)).encode(), np.uint8)}

    package = Path(getattr(find_spec("torch"), "origin", ""))
    # Machines may share a cache, so the key holds all that torch's answer depends on.
    key = {
        "build": package.with_name("version.py").read_text(),
        "machine": platform.machine(),
        "features": np.show_config("dicts").get("SIMD Extensions"),
        "override": os.environ.get("ATEN_CPU_CAPABILITY"),
    }
    return dict(json.loads(cached("hardware", key, make)["json"].tobytes()))


def _ask_torch(device: str) -> dict[str, str]:
    import torch

    is_gpu = device == "cuda"
    processor = torch.cuda.get_device_name() if is_gpu else torch.backends.cpu.get_cpu_capability()
    return {"torch": torch.__version__, "processor": processor}
