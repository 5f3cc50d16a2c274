"""The global generators of Python, numpy and torch, which a user's transforms draw from."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


@contextmanager
def seeded_globally(seed: int) -> Iterator[Callable[[], object]]:
    """Seed the generators, and put them back afterwards. This never imports torch.

    It yields a function that gives their state, which any draw changes.
    """
    torch = sys.modules.get("torch")
    python, numpy = random.getstate(), get_bit_generator()
    own = torch and torch.get_rng_state()
    random.seed(seed)
    set_bit_generator(seeded := np.random.PCG64(seed))
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield lambda: (random.getstate(), seeded.state, torch and torch.get_rng_state().tolist())
    finally:
        random.setstate(python)
        set_bit_generator(numpy)
        if torch:
            torch.set_rng_state(own)
