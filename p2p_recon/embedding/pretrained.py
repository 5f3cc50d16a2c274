"""Frozen networks that others made: torchvision's, timm's, Hugging Face's, or a user's module.

Each is wrapped to take pixels from 0 to 1 and give a row an image. Its arrays are all that is
needed to make it again with no download.
"""

import copy
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from p2p_recon.basics.cache import Arrays
from p2p_recon.basics.downloads import downloading
from p2p_recon.basics.errors import InputError, suggest
from p2p_recon.embedding.networks import load_weights, weights_of
from p2p_recon.embedding.weights_file import load_weights_file
from p2p_recon.scenario.backbone import PYTHON, TIMM, TORCHVISION, Backbone

_KEY, _CONFIG = "backbone.name", "config"
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class _Found(NamedTuple):
    network: nn.Module
    mean: Sequence[float] = (0, 0, 0)
    deviation: Sequence[float] = (1, 1, 1)
    """Of the pixels that it was trained on."""

    config: str = ""


def fetched(settings: Backbone, channels: int, side: int) -> Arrays:
    found = _find(settings, None)
    if settings.weights is not None and not found.config:
        load_weights_file(found.network, settings)
    network = _wrapped(found, channels)
    try:
        with torch.inference_mode():
            rows = network(torch.zeros(2, channels, side, side))
    except Exception as error:
        cause = f"{settings.name} can't embed images of {side} pixels: {_first_line(error)}"
        raise InputError(cause, key="data.image_size") from error
    if len(rows) != 2:
        raise InputError(f"{settings.name} must give a row for each image", key=_KEY)
    config = {_CONFIG: np.frombuffer(found.config.encode(), np.uint8)} if found.config else {}
    return weights_of(network) | config


def restored(settings: Backbone, weights: Arrays) -> nn.Sequential:
    network = _wrapped(_find(settings, weights), channels=weights["0.weight"].shape[1])
    try:
        load_weights(network, weights)
    except (KeyError, RuntimeError) as error:
        cause = f"the stored weights don't fit this {settings.name}: {_first_line(error)}"
        raise InputError(cause, key=_KEY) from None
    return network


def _find(settings: Backbone, stored: Arrays | None) -> _Found:
    name, downloads = settings.name, stored is None and settings.weights is None
    try:
        if name.startswith(PYTHON):
            return _from_python(settings)
        if name.startswith(TORCHVISION):
            return _from_torchvision(name.removeprefix(TORCHVISION), downloads)
        if name.startswith(TIMM):
            return _from_timm(name.removeprefix(TIMM), downloads)
        return _from_hugging_face(settings) if stored is None else _from_config(stored)
    except InputError:
        raise
    except Exception as error:  # Each library, the hub's client and the network have their kinds.
        advice = "; with no network, give backbone.weights" * downloads
        raise InputError(
            f"{name} can't be loaded: {_first_line(error)}{advice}", key=_KEY
        ) from None


def _wrapped(found: _Found, channels: int) -> nn.Sequential:
    """The first layer scales pixels as the network's own training did, and makes grey colour."""
    mean, deviation = torch.tensor(found.mean), torch.tensor(found.deviation)
    colours = torch.eye(3) if channels == 3 else torch.ones(3, channels)
    weights = {"weight": (colours / deviation[:, None])[..., None, None], "bias": -mean / deviation}
    scaling = nn.Conv2d(channels, 3, 1)
    scaling.load_state_dict(weights)
    network = nn.Sequential(scaling, found.network, nn.Flatten())
    return network.float().cpu().eval().requires_grad_(False)


def _from_python(settings: Backbone) -> _Found:
    if settings.module is None:
        cause = f"{settings.name} was a module in Python, whose code isn't stored; give it again"
        raise InputError(cause, key=_KEY)
    return _Found(copy.deepcopy(settings.module))


def _from_torchvision(name: str, downloads: bool) -> _Found:
    import torchvision.models as models

    if name not in (names := models.list_models(models)):
        raise InputError(f"torchvision has no {name}; {suggest(name, names)}", key=_KEY)
    weights = models.get_model_weights(name).DEFAULT
    # These two would otherwise be built in one way with their weights, and in another without.
    is_inception = name in ("googlenet", "inception_v3")
    options = {"transform_input": True, "init_weights": False} if is_inception else {}
    with downloading():
        network = models.get_model(name, weights=weights if downloads else None, **options)
    if is_inception:
        for unused in ("aux1", "aux2", "AuxLogits"):
            setattr(network, unused, None)
    if name.startswith("squeezenet"):
        network.classifier = nn.AdaptiveAvgPool2d(1)
    else:
        *_, last = (at for at, layer in network.named_modules() if isinstance(layer, nn.Linear))
        owner, _, attribute = last.rpartition(".")
        setattr(network.get_submodule(owner), attribute, nn.Identity())
    scaling = weights.transforms()
    return _Found(network, scaling.mean, scaling.std)


def _from_timm(name: str, downloads: bool) -> _Found:
    timm = _optional("timm")
    network = timm.create_model(name, pretrained=downloads, num_classes=0)
    config = timm.data.resolve_model_data_config(network)
    return _Found(network, config["mean"], config["std"])


class _Transformer(nn.Module):
    """Its pooled output; or its first token, where the weights came without a pooler's."""

    def __init__(self, model: Any, has_pooler: bool) -> None:
        super().__init__()
        self.model, self._has_pooler = getattr(model, "vision_model", model), has_pooler

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        output = self.model(pixel_values=pixels)
        pooled = getattr(output, "pooler_output", None) if self._has_pooler else None
        rows: torch.Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled
        return rows


def _from_hugging_face(settings: Backbone) -> _Found:
    """No code of the model's own is run, and no pickle is read."""
    source, transformers = settings.weights or settings.name, _optional("transformers")
    if settings.weights is not None and not Path(source).is_dir():
        cause = f"{source}: must be the model's folder, with config.json and model.safetensors"
        raise InputError(cause, key="backbone.weights")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list the classifier that is left out.
    try:
        model, report = transformers.AutoModel.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if getattr(model, "vision_model", model).main_input_name != "pixel_values":
        raise InputError(f"{settings.name} is not a model of images", key=_KEY)
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise InputError(f"{source} has no weights for {missing[0]}", key=_KEY)
    try:
        scaling, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
    except OSError:
        scaling = {}
    has_pooler = not report["missing_keys"]
    config = model.config.to_dict() | {"_name_or_path": ""}
    return _Found(
        _Transformer(model, has_pooler),
        scaling.get("image_mean", _IMAGENET[0]),
        scaling.get("image_std", _IMAGENET[1]),
        json.dumps({"model": config, "has_pooler": has_pooler}, default=str, sort_keys=True),
    )


def _from_config(stored: Arrays) -> _Found:
    transformers, config = _optional("transformers"), json.loads(stored[_CONFIG].tobytes())
    layers = transformers.AutoConfig.for_model(**config["model"])
    model = transformers.AutoModel.from_config(layers, trust_remote_code=False)
    return _Found(_Transformer(model, config["has_pooler"]))


def _optional(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError:
        cause = f"this backbone needs {library}: pip install 'p2p-recon[models]'"
        raise InputError(cause, key=_KEY) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
