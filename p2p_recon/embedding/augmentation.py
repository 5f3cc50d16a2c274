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
    luck = torch.rand(6, count) * 2 - 1
    warps = _crops(luck) if kind == "photos" else _wobbles(luck)
    shape = [count, channels, side or usual_side, side or usual_side]
    grid = functional.affine_grid(warps.T.reshape(count, 2, 3).to(images), shape, False)
    views = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return views.contiguous(memory_format=torch.channels_last)


def _crops(luck: torch.Tensor) -> torch.Tensor:
    size = _LEAST_CROP + (1 - _LEAST_CROP) * luck[0].abs()
    stretch = _MOST_STRETCH ** luck[1]
    width, height = (size * stretch).clamp(max=1), (size / stretch).clamp(max=1)
    across, down, none = luck[2] * (1 - width), luck[3] * (1 - height), torch.zeros_like(size)
    return torch.stack([width.copysign(luck[4]), none, across, none, height, down])


def _wobbles(luck: torch.Tensor) -> torch.Tensor:
    angle, shear = luck[0] * _TURN, luck[1] * _SHEAR
    width, height = 1 + luck[2:4] * _ZOOM
    across, down = luck[4:] * _SHIFT
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([width * cos, shear - sin, across, sin, height * cos, down])
