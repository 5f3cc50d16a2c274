"""Random views of a batch of images, each made by one affine warp."""

import math

import torch
from torch.nn import functional

_LEAST_CROP, _MOST_STRETCH = 0.55, 1.15
"""Of a photo's side."""
_TURN, _SHEAR, _ZOOM, _SHIFT = math.radians(12), 0.15, 0.12, 0.12
"""The most that a drawing is changed, either way. Its side is 2 long."""


def augmented(images: torch.Tensor, kind: str, side: int | None) -> torch.Tensor:
    if kind == "none":
        return images
    count, channels, usual_side, _ = images.shape
    rng = torch.rand(6, count) * 2 - 1
    warps = _crops(rng) if kind == "photos" else _wobbles(rng)
    shape = [count, channels, side or usual_side, side or usual_side]
    grid = functional.affine_grid(warps.T.reshape(count, 2, 3).to(images), shape, False)
    views = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return views.contiguous(memory_format=torch.channels_last)


def _crops(rng: torch.Tensor) -> torch.Tensor:
    size = _LEAST_CROP + (1 - _LEAST_CROP) * rng[0].abs()
    stretch = _MOST_STRETCH ** rng[1]
    width, height = (size * stretch).clamp(max=1), (size / stretch).clamp(max=1)
    across, down, none = rng[2] * (1 - width), rng[3] * (1 - height), torch.zeros_like(size)
    return torch.stack([width.copysign(rng[4]), none, across, none, height, down])


def _wobbles(rng: torch.Tensor) -> torch.Tensor:
    angle, shear = rng[0] * _TURN, rng[1] * _SHEAR
    width, height = 1 + rng[2:4] * _ZOOM
    across, down = rng[4:] * _SHIFT
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([width * cos, shear - sin, across, sin, height * cos, down])
