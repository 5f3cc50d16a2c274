"""How versions 0.1 and 0.2 read data, where no key says so. Their unfinished runs depend on it."""

from typing import Any, ClassVar, cast

from numpy.typing import NDArray

from p2p_recon.scenario.data import Data

PER_IMAGE = "per-image"
"""Runs of version 0.1 have this for their `data.white_level`."""
IMAGENET_PIXELS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""Under `backbone.preprocessing: square`, a model with no processor got this mean and deviation."""


class EarlierData(Data):
    trains_on_val: ClassVar[bool] = True
    tests_each_client: ClassVar[bool] = False
    follows_frames_in_pairs: ClassVar[bool] = False
    redraws: ClassVar[bool] = False
    doubts_fractional_labels: ClassVar[bool] = False


def levels_by_brightest(levels: NDArray[Any], mode: str) -> NDArray[Any]:
    """Bring a deep image to 8 bits by guessing its range from its brightest pixel."""
    if levels.max() > 255:
        return cast(NDArray[Any], levels // 256)
    return levels * 255 if mode == "F" and levels.max() <= 1 else levels


def as_read_earlier(settings: Data) -> Data:
    return EarlierData.model_construct(settings.model_fields_set, **dict(settings))
