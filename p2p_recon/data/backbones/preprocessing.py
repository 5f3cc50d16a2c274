"""Loading a pretrained model's library, and preparing images as that library does.

The preparation is split in two. Resizing and cropping give bytes, which a data set can hold. The
rest is one affine map of each pixel, which becomes the network's first layer. A library's settings
are kept as JSON, so that a stored run needs no download.
"""

import importlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from p2p_recon.core.arrays import Floats, Images
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.data.photos.decoding import Resizing
from p2p_recon.migrations.earlier_data import IMAGENET_PIXELS
from p2p_recon.scenario.data import TIMM, TORCHVISION, Backbone

FORMAT = 1
_PIXEL_STEPS = ("do_rescale", "do_normalize", "do_flip_channel_order", "include_top")
KEY = "backbone.name"


class PixelMap(NamedTuple):
    """A pixel map turns a pixel's RGB, each from 0 to 1, into what the model takes."""

    matrix: Floats
    offset: Floats

    @classmethod
    def normalising(cls, mean: Any = (0, 0, 0), deviation: Any = (1, 1, 1)) -> Self:
        mean, deviation = (np.array(each, np.float32) for each in (mean, deviation))
        return cls(np.eye(3, dtype=np.float32) / deviation[:, None], -mean / deviation)


def find_preprocessing(settings: Backbone, side: int | None) -> str:
    """Return the library's settings for a model. A `side` scales its sizes, and keeps its crop."""
    with loading(settings, downloads=settings.weights is None):
        if settings.name.startswith(TORCHVISION):
            preset = torchvision_weights(settings).transforms()
            scale = (side or preset.crop_size[0]) / preset.crop_size[0]
            library, config = "torchvision", {"interpolation": preset.interpolation.value}
            for key in ("resize_size", "crop_size"):
                config[key] = round(getattr(preset, key)[0] * scale)
        elif settings.name.startswith(TIMM):
            timm, name = optional("timm"), settings.name.removeprefix(TIMM)
            if not timm.is_model(name) or not (trained := timm.get_pretrained_cfg(name)):
                cause = f"timm has no {name}; timm.list_pretrained() has its names"
                raise InputError(cause, key=KEY)
            library = "timm"
            config = timm.data.resolve_data_config(pretrained_cfg=trained.to_dict())
        elif (processor := _load_processor(settings)) is None:
            raise InputError(
                f"{settings.weights or settings.name} has no preprocessor_config.json, so nothing "
                "says which size and scale its pixels have. Save the model's image processor "
                "beside it",
                key=KEY if settings.weights is None else "backbone.weights",
            )
        elif hasattr(processor, "data_config"):
            library, config = "timm", dict(processor.data_config)  # transformers wraps timm.
        else:
            library, config = "transformers", _processor_config(processor, side)
        config |= {"input_size": (3, side, side)} if side and library == "timm" else {}
    return json.dumps({"format": FORMAT, "library": library, "config": config}, sort_keys=True)


def resizing_of(preprocessing: str) -> Resizing:
    stored = json.loads(preprocessing)
    if stored["format"] > FORMAT:
        raise InputError(f"its preprocessing is newer than format {FORMAT}; upgrade p2p-recon")
    try:
        resize = _resizer(stored["library"], stored["config"])
        wide, tall = (resize(_probe_image(*size)).shape for size in ((300, 420), (420, 300)))
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(f"its preprocessing can't be used: {first_line(error)}", key=KEY) from None
    if wide != tall:
        cause = "its image processor gives images of any shape, which can't be batched"
        raise InputError(f"{cause}; save one that crops, and set backbone.weights", key=KEY)
    return Resizing(wide[1], wide[2], resize)


def _resizer(library: str, config: dict[str, Any]) -> Callable[[Image.Image], Images]:
    if library == "transformers":
        transformers = optional("transformers")
        kind: Any = getattr(transformers, config["image_processor_type"], None)
        if transformers.ImageProcessingMixin not in getattr(kind, "__mro__", ()):
            raise InputError(f"transformers has no {config['image_processor_type']}", key=KEY)
        return partial(_resized_by, kind.from_dict(config))
    if library == "timm":
        config = config | {"input_size": tuple(config["input_size"])}
        transform = optional("timm").data.create_transform(**config, normalize=False)
    elif library == "torchvision":
        from torchvision import transforms

        mode = transforms.InterpolationMode(config["interpolation"])
        steps = [transforms.Resize(config["resize_size"], mode)]
        steps += [transforms.CenterCrop(config["crop_size"]), transforms.PILToTensor()]
        transform = transforms.Compose(steps)
    else:
        raise KeyError(library)
    return lambda image: transform(image).numpy()


def _load_processor(settings: Backbone) -> Any:
    """Load the model's image processor, or return None. No code of the model's own is run."""
    transformers, source = optional("transformers"), hugging_face_source(settings)
    # A model that is missing must fail here, and not pass for one with no processor.
    transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    try:
        return transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except OSError:
        return None


def _processor_config(processor: Any, side: int | None) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(processor.to_json_string())
    if side:
        scale = side / _resized_by(processor, _probe_image(300, 300)).shape[1]
        for name in (name for name in ("size", "crop_size") if isinstance(config.get(name), dict)):
            config[name] = {key: round(n * scale) for key, n in config[name].items() if n}
    return config


def _resized_by(processor: Any, image: Image.Image) -> Images:
    without = {step: False for step in _PIXEL_STEPS if getattr(processor, step, None)}
    pixels = processor(image, return_tensors="pt", **without)["pixel_values"][0]
    resized: Images = pixels.numpy().round().clip(0, 255).astype(np.uint8)
    return resized


def processor_pixel_map(settings: Backbone) -> PixelMap:
    """Measure the map on a picture, since processors scale and swap channels in many ways."""
    if (processor := _load_processor(settings)) is None:
        return PixelMap.normalising(*IMAGENET_PIXELS)
    if timm := getattr(processor, "data_config", None):
        return PixelMap.normalising(timm["mean"], timm["std"])
    probe = _probe_image(300, 420)
    given = _resized_by(processor, probe).reshape(3, -1).T / 255
    taken = processor(probe, return_tensors="pt")["pixel_values"][0].reshape(3, -1).T.numpy()
    given = np.column_stack([given, np.ones(len(given))])
    solution = np.linalg.lstsq(given, taken)[0]
    if np.abs(given @ solution - taken).max() > 0.01 * np.ptp(taken):
        cause = f"{type(processor).__name__} does more than resize and scale, so it can't be used"
        raise InputError(cause, key=KEY)
    return PixelMap(solution[:3].T.round(5), solution[3].round(5))


def _probe_image(height: int, width: int) -> Image.Image:
    """Make a picture so coarse that shrinking keeps its range, and so pale that nothing clips."""
    colours = np.random.default_rng(0).integers(32, 224, (6, 6, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR)


def optional(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError:
        cause = f"this backbone needs {library}: pip install 'p2p-recon[models]'"
        raise InputError(cause, key=KEY) from None


@contextmanager
def loading(settings: Backbone, *, downloads: bool) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each library, the hub's client and the network have their kinds.
        advice = "; with no network, give backbone.weights" if downloads else ""
        cause = f"{settings.name} can't be loaded: {first_line(error)}{advice}"
        raise InputError(cause, key=KEY) from None


def torchvision_weights(settings: Backbone) -> Any:
    from torchvision import models

    name, names = settings.name.removeprefix(TORCHVISION), models.list_models(models)
    if name not in names:
        raise InputError(f"torchvision has no {name}; {suggest(name, names)}", key=KEY)
    return models.get_model_weights(name).DEFAULT


def hugging_face_source(settings: Backbone) -> str:
    if settings.weights is not None and not Path(settings.weights).is_dir():
        cause = "must be the model's folder, with config.json and model.safetensors"
        raise InputError(f"{settings.weights}: {cause}", key="backbone.weights")
    return settings.weights or settings.name


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
