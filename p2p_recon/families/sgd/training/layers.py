"""The fixed layers that stand before and after a model, where its inputs or scores need them."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from p2p_recon.core.parts import map_parts

AS_GIVEN, ONE_CHANNEL, CHANNELS_FIRST, FLAT = range(4)
_LAYOUT_WORDS = "", " with one channel", " with the channels first", " vectors"
_MOST_SCALING_NUMBERS = 10_000_000
_MOST_WHITENED_FEATURES, _ROWS_PER_WHITENED_FEATURE, _LEAST_VARIANCE = 1000, 10, 1e-6


def as_tensor(inputs: NDArray[Any], device: str = "cpu") -> Any:
    """Copy an array, which a model may change in place. Several parts give a tuple or a dict."""
    return map_parts(lambda part: torch.from_numpy(np.array(part, order="C")).to(device), inputs)


def spread_if_taken(model: nn.Module, inputs: Any) -> None:
    """Have a model get the parts of such inputs as arguments of their own, if it takes them so."""
    if isinstance(inputs, tuple | dict):
        args, kwargs = _spread(model, (inputs,), {})
        with suppress(TypeError, ValueError):
            inspect.signature(model.forward).bind(*args, **kwargs)
            model.register_forward_pre_hook(_spread, with_kwargs=True)


def _spread(model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    match args:
        case [Mapping() as parts]:
            return (), {**parts, **kwargs}
        case [tuple() as parts]:
            return parts, kwargs
    return args, kwargs


class Convert(nn.Module):
    """This layer gives inputs the type and the layout that a model takes."""

    divisor: torch.Tensor
    """Bytes are divided by this. All inputs get its type."""
    layout: torch.Tensor

    def __init__(self, dtype: torch.dtype, divisor: int = 1, layout: int = AS_GIVEN) -> None:
        super().__init__()
        self.register_buffer("divisor", torch.tensor(divisor, dtype=dtype))
        self.register_buffer("layout", torch.tensor(layout))
        self._divides, self._layout = divisor != 1, layout

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._layout == ONE_CHANNEL:
            inputs = inputs[:, None]
        elif self._layout == CHANNELS_FIRST:
            inputs = inputs.permute(0, 3, 1, 2).contiguous()
        elif self._layout == FLAT:
            inputs = inputs.flatten(1)
        if self._divides and inputs.dtype == torch.uint8:
            return inputs / self.divisor
        return inputs.to(self.divisor.dtype)

    @property
    def reshapes_or_scales(self) -> bool:
        return self._divides or self._layout != AS_GIVEN

    def describe(self) -> str:
        text = str(self.divisor.dtype).removeprefix("torch.")
        if self._divides:
            text += " from 0 to 1"
        return text + _LAYOUT_WORDS[self._layout]


def layouts_of(shape: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield each layout that a model may want rows of this shape in, with its shape."""
    yield AS_GIVEN, shape
    if len(shape) == 2:
        yield ONE_CHANNEL, (1, *shape)
    if len(shape) == 3 and shape[2] in (1, 3):
        yield CHANNELS_FIRST, (shape[2], *shape[:2])
    if len(shape) > 1:
        yield FLAT, (math.prod(shape),)


class Standardise(nn.Module):
    """This layer gives each feature, or each channel, a mean of 0 and a deviation of 1."""

    mean: torch.Tensor
    deviation: torch.Tensor
    whitening: torch.Tensor | None
    """If this is set, the scaled features are multiplied by it, and are then uncorrelated."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape[0], *[1] * len(shape[1:])))
        self.register_buffer("deviation", torch.ones_like(self.mean))
        self.register_buffer("whitening", None)

    def fit(self, inputs: NDArray[Any], rows: NDArray[Any], before: nn.Module) -> None:
        """Take the statistics of these rows, as they come from the layers `before`."""
        stride = math.ceil(len(rows) * inputs[0].size / _MOST_SCALING_NUMBERS)
        sample = before(as_tensor(inputs[rows[::stride]])).float()
        deviation, mean = torch.std_mean(sample.transpose(0, 1).flatten(1), dim=1, correction=0)
        self.mean.view(-1).copy_(mean)
        self.deviation.view(-1).copy_(deviation.where(deviation > 0, 1))

    def whiten(self, inputs: NDArray[Any], rows: NDArray[Any], before: nn.Module) -> None:
        """Add ZCA whitening, if the rows are vectors and are enough to tell their covariance."""
        most = min(_MOST_WHITENED_FEATURES, len(rows) // _ROWS_PER_WHITENED_FEATURE)
        if self.mean.ndim > 1 or not 1 < len(self.mean) <= most:
            return
        stride = math.ceil(len(rows) * inputs[0].size / _MOST_SCALING_NUMBERS)
        sample = self(before(as_tensor(inputs[rows[::stride]]))).double()
        variances, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
        # No row trains the weights along an empty direction, so it mustn't be stretched.
        stretches = variances.where(variances > _LEAST_VARIANCE, 1).rsqrt()
        # Rounding keeps the last bits, which vary with threads, out of the matrix.
        self.whitening = (axes * stretches @ axes.T).round(decimals=5).float()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        scaled = (inputs - self.mean) / self.deviation
        return scaled if self.whitening is None else scaled @ self.whitening


def scores_of(output: Any) -> torch.Tensor:
    """Find the scores in a model's output: itself, or else its `logits` or its first item."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    elif isinstance(output, tuple | list) or hasattr(output, "logits"):
        output = output.logits if hasattr(output, "logits") else output[0]
    if not isinstance(output, torch.Tensor):
        raise TypeError(f"the scores are a {type(output).__name__}, and not a tensor")
    return output[None] if output.ndim == 1 else output  # A model may squeeze a batch of one.


class Scores(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def forward(self, output: Any) -> torch.Tensor:
        scores = scores_of(output).float()
        return scores.reshape(-1, 1) if self._width == 1 else scores


class OwnUnits(nn.Module):
    """This layer gives outputs the targets' units, if the model learnt them standardised."""

    centre: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs * self.deviation + self.centre
