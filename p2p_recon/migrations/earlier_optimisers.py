"""Until version 0.3 no optimiser of gossip SGD had its own rate, and `adamw` had its own decay."""

from functools import partial
from typing import Any

import torch


def earlier_optimiser(given: Any, rate: float) -> Any:
    return partial(torch.optim.AdamW, lr=rate) if given == "adamw" else given
