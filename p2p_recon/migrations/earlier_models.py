"""How version 0.1 made one vector of a Hugging Face model's output."""

from typing import Any

import torch
from torch import nn


class PooledOrFirstToken(nn.Module):
    def __init__(self, model: Any, has_pooler: bool) -> None:
        super().__init__()
        self.model, self._has_pooler = getattr(model, "vision_model", model), has_pooler

    def forward(self, pixels: torch.Tensor) -> Any:
        output = self.model(pixel_values=pixels)
        pooled = getattr(output, "pooler_output", None) if self._has_pooler else None
        return output.last_hidden_state[:, 0] if pooled is None else pooled
