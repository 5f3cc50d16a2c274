"""Choosing torch's device, and limiting how much of the machine it may take."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from p2p_recon.core.machine import usable_cores


def claim_device(gpu_fraction: float, threads: int | None = None) -> str:
    """Choose CUDA, with its memory capped at the fraction, or the CPU. Ray itself caps nothing."""
    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))
    if not gpu_fraction or not torch.cuda.is_available():
        return "cpu"
    torch.cuda.set_per_process_memory_fraction(gpu_fraction)
    return "cuda"


def release_gpu_memory() -> None:
    torch.cuda.empty_cache()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def deterministic_cudnn() -> Iterator[None]:
    """Make cuDNN choose repeatable algorithms, and leave its other settings to the user.

    `cudnn.flags` would reset those, and raises once `fp32_precision` has been set.
    """
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextmanager
def full_precision_cudnn() -> Iterator[None]:
    """Keep cuDNN's convolutions from TF32, which is their default."""
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        with deterministic_cudnn():
            yield
    finally:
        conv.fp32_precision = before


@contextmanager
def seeded_torch(seed: int, device: str) -> Iterator[None]:
    """Make torch's work repeatable, and leave the calling program's draws alone."""
    with torch.random.fork_rng(devices=[0] if device == "cuda" else []), deterministic_cudnn():
        torch.default_generator.manual_seed(seed)
        if device == "cuda":
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def seeded_everything(seed: int, device: str) -> Iterator[None]:
    """Do as `seeded_torch` for a user's code, which may also draw from Python or from numpy."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded_torch(seed, device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
