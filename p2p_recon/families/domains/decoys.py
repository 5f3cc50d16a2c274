"""Stand-ins for other domains: a client's own examples in another style.

They have the classes of the real ones, so a head can tell the two apart by style alone.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch.nn import functional

from p2p_recon.data.backbones.device import seeded_torch

_CHANGES, _CHANCE, _CHANCE_OF_ZOOM = 5, 0.25, 0.3
_IMAGES_AT_ONCE = 512


def decoys_of(inputs: NDArray[Any], seed: int) -> NDArray[Any]:
    with seeded_torch(seed, "cpu"):
        if inputs.ndim == 2:
            return _disturbed(torch.tensor(inputs)).numpy()
        parts = torch.split(torch.tensor(inputs), _IMAGES_AT_ONCE)
        return torch.cat([(255 * _restyled(part / 255)).round().byte() for part in parts]).numpy()


def _restyled(images: torch.Tensor) -> torch.Tensor:
    """Zoom, blur, stencil, recolour or blotch each image, doing at least one of those."""
    count, channels, *size = images.shape
    is_picked = torch.rand(count, _CHANGES) < _CHANCE
    is_picked[torch.arange(count), torch.randint(_CHANGES, (count,))] = True
    is_picked[:, 0] |= torch.rand(count) < _CHANCE_OF_ZOOM
    zooms, blurs, stencils, recolours, blotches = is_picked.T[..., None, None, None]

    def within(low: float, high: float, values: int = 1) -> torch.Tensor:
        return low + (high - low) * torch.rand(count, values, 1, 1)

    scales = (zooms * within(0.25, 0.6) * within(-1, 1).sign()).exp()[:, 0]
    grid = functional.affine_grid(scales * torch.eye(2, 3), list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    reach = max(1, size[0] // 12)
    blurred = functional.avg_pool2d(images, 2 * reach + 1, 1, reach, count_include_pad=False)
    images = torch.where(blurs, blurred, images)
    grey = images.mean(dim=1, keepdim=True)
    deviation, mean = torch.std_mean(grey, dim=(2, 3), keepdim=True)
    stencil = (2 * (grey - mean) / (deviation + 1e-3) - within(0, 2)).clamp(0, 1)
    images = torch.where(stencils, stencil, images)
    black, white = within(0, 1, channels), within(0, 1, channels)
    images = torch.where(recolours, black + (white - black) * images, images)
    noise = functional.interpolate(torch.randn(count, channels, 8, 8), size, mode="bilinear")
    return torch.clamp(images + blotches * within(0.05, 0.3) * noise, 0, 1)


def _disturbed(embeddings: torch.Tensor) -> torch.Tensor:
    """Scale each number at random, and mix in another example's numbers, shuffled."""
    count, width = embeddings.shape
    strange = embeddings[torch.randperm(count)][:, torch.randperm(width)]
    gained = embeddings * (torch.randn(count, width) / 2).exp()
    return torch.lerp(gained, strange, torch.rand(count, 1) / 2)
