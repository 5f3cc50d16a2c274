"""The global generators of Python, numpy and torch, which a user's transforms draw from."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def global_state() -> tuple[object, ...]:
    """Return a value that any draw changes."""
    torch, numpy = sys.modules.get("torch"), np.random.get_state()
    own = torch and torch.get_rng_state().numpy().tobytes()
    return random.getstate(), own, *(np.asarray(part).tobytes() for part in numpy)


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seed the generators, and then put them back."""
    torch = sys.modules.get("torch")
    python, numpy = random.getstate(), np.random.get_state()
    own = torch and torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch:
            torch.set_rng_state(own)
