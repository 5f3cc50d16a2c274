"""Frozen networks from torchvision, timm, Hugging Face or a user's module.

Each is wrapped to take pixels from 0 to 1 and give a row per image. Its arrays are all that is
needed to make it again with no download.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from p2p_recon.core.arrays import Arrays
from p2p_recon.core.errors import InputError
from p2p_recon.data.archives import downloading
from p2p_recon.data.backbones import networks
from p2p_recon.data.backbones.preprocessing import (
    KEY,
    PixelMap,
    first_line,
    hugging_face_source,
    loading,
    optional,
    processor_pixel_map,
    torchvision_weights,
)
from p2p_recon.migrations.earlier_models import PooledOrFirstToken
from p2p_recon.scenario.data import PRETRAINED_SIDE, PYTHON, TIMM, TORCHVISION, Backbone

_CONFIG, _PREPROCESSING = "config", "preprocessing"


class _Model(NamedTuple):
    """A model is a library's network, the scaling of its pixels, and any JSON that rebuilds it."""

    network: nn.Module
    pixels: PixelMap = PixelMap.normalising()
    config: str = ""


def fetched(settings: Backbone, shape: tuple[int, ...], preprocessing: str | None) -> Arrays:
    """Fetch a model's arrays. `shape` is that of an image as the network will get it."""
    found = _find(settings, None)
    if settings.weights is not None and not found.config:
        networks.load_weights_file(found.network, settings)
    network = _wrapped(found, channels=shape[0])
    try:
        with torch.inference_mode():
            rows = network(torch.zeros(2, *shape))
    except Exception as error:
        cause = f"{settings.name} can't embed images of {shape[-1]} pixels: {first_line(error)}"
        raise InputError(cause, key="data.image_size") from error
    if len(rows) != 2:
        raise InputError(f"{settings.name} must give a row for each image", key=KEY)
    texts = {_CONFIG: found.config, _PREPROCESSING: preprocessing}
    return networks.weights_of(network) | {
        name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items() if text
    }


def stored_preprocessing(weights: Arrays) -> str | None:
    return weights[_PREPROCESSING].tobytes().decode() if _PREPROCESSING in weights else None


def own_weights(weights: Arrays) -> Arrays:
    """Return a frozen network's weights under the keys that its library or its class gives them."""
    prefix = "1.model." if _CONFIG in weights else "1."
    return {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


def restored(settings: Backbone, weights: Arrays) -> nn.Sequential:
    network = _wrapped(_find(settings, weights), channels=weights["0.weight"].shape[1])
    try:
        networks.load_weights(network, weights)
    except (KeyError, RuntimeError) as error:
        cause = f"the stored weights don't fit this {settings.name}: {first_line(error)}"
        raise InputError(cause, key=KEY) from None
    return network


def _find(settings: Backbone, stored: Arrays | None) -> _Model:
    name, downloads = settings.name, stored is None and settings.weights is None
    with loading(settings, downloads=downloads):
        if name.startswith(PYTHON):
            return _Model(networks.given_module(settings))
        if name.startswith(TORCHVISION):
            return _from_torchvision(settings, downloads)
        if name.startswith(TIMM):
            timm = optional("timm")
            network = timm.create_model(name[len(TIMM) :], pretrained=downloads, num_classes=0)
            config = timm.data.resolve_model_data_config(network)
            return _Model(network, PixelMap.normalising(config["mean"], config["std"]))
        return _from_hugging_face(settings) if stored is None else _from_config(stored)


def _wrapped(found: _Model, channels: int) -> nn.Sequential:
    """The first layer scales pixels as the network's own training did, and makes grey colour."""
    matrix, offset = (torch.tensor(each, dtype=torch.float32) for each in found.pixels)
    matrix = matrix if channels == 3 else matrix.sum(dim=1, keepdim=True)
    scaling = nn.Conv2d(channels, 3, 1)
    scaling.load_state_dict({"weight": matrix[..., None, None], "bias": offset})
    network = nn.Sequential(scaling, found.network, nn.Flatten())
    return network.float().cpu().eval().requires_grad_(False)


def _from_torchvision(settings: Backbone, downloads: bool) -> _Model:
    from torchvision import models

    name, weights = settings.name.removeprefix(TORCHVISION), torchvision_weights(settings)
    # torchvision would otherwise build these two differently with and without their weights.
    is_inception = name in ("googlenet", "inception_v3")
    options = {"transform_input": True, "init_weights": False} if is_inception else {}
    with downloading():
        network = models.get_model(name, weights=weights if downloads else None, **options)
    if is_inception:
        network.aux1 = network.aux2 = network.AuxLogits = None
    if name.startswith("squeezenet"):
        network.classifier = nn.AdaptiveAvgPool2d(1)
    else:
        *_, last = (key for key, layer in network.named_modules() if isinstance(layer, nn.Linear))
        network.set_submodule(last, nn.Identity())
    scaling = weights.transforms()
    return _Model(network, PixelMap.normalising(scaling.mean, scaling.std))


class _Pooled(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.model(pixel_values=pixels).pooler_output


class _BeforeClassifier(nn.Module):
    """This module gives what the last layer of the library's image classifier would read."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, model.classifier = model, nn.Identity()

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.model(pixel_values=pixels).logits


def _from_hugging_face(settings: Backbone) -> _Model:
    source, transformers = hugging_face_source(settings), optional("transformers")
    model, missing = _load_transformer(transformers.AutoModel, source)
    vision = getattr(model, "vision_model", model)
    if vision.main_input_name != "pixel_values":
        raise InputError(f"{settings.name} is not a model of images", key=KEY)
    network: nn.Module
    if has_pooler := _gives_pooled_output(vision) and not any("pooler" in key for key in missing):
        network = _Pooled(model)
    else:
        if type(model.config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            model, missing = _load_transformer(_classifier_of(model.config), source)
        if not hasattr(model, "classifier"):
            raise InputError(
                f"transformers has no way to pool {model.config.model_type}'s output into one "
                "vector. Use timm's copy of the model, or give your own nn.Module from Python",
                key=KEY,
            )
        network = _BeforeClassifier(model)
        # The classifier's own norm starts as no change, so it needs no weights.
        kept = model.state_dict()
        missing = [key for key in missing if key in kept and not _is_added_norm(model, key)]
    if missing:
        raise InputError(f"{source} has no weights for {missing[0]}", key=KEY)
    layers = model.config.to_dict() | {"_name_or_path": ""}
    config = {"model": layers, "has_pooler": has_pooler, "reads_classifier": not has_pooler}
    text = json.dumps(config, default=str, sort_keys=True)
    return _Model(network, processor_pixel_map(settings), text)


def _classifier_of(config: Any) -> Any:
    """A distilled model has several classes of classifier, and the first is the plain one."""
    found = optional("transformers").MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found


def _load_transformer(loader: Any, source: str) -> tuple[Any, list[str]]:
    """Load a model, and list the weights that it lacks. No code of its own is run, nor a pickle."""
    logging = optional("transformers").logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # transformers would list the classifier that is left out.
    try:
        model, report = loader.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
    return model.float(), sorted(report["missing_keys"])


def _gives_pooled_output(model: Any) -> bool:
    size = getattr(model.config, "image_size", None) or PRETRAINED_SIDE
    shape = (size, size) if isinstance(size, int) else size
    with torch.inference_mode():
        output = model(pixel_values=torch.zeros(1, 3, *shape))
    pooled = getattr(output, "pooler_output", None)
    return pooled is not None and pooled.numel() == pooled.shape[1]


def _is_added_norm(model: Any, weight: str) -> bool:
    is_added = "pooler" in weight or not weight.startswith(f"{model.base_model_prefix}.")
    layer = model.get_submodule(weight.rpartition(".")[0])
    return is_added and isinstance(layer, nn.LayerNorm | nn.GroupNorm)


def _from_config(stored: Arrays) -> _Model:
    transformers, config = optional("transformers"), json.loads(stored[_CONFIG].tobytes())
    layers = transformers.AutoConfig.for_model(**config["model"])
    if config.get("reads_classifier"):
        return _Model(_BeforeClassifier(_classifier_of(layers)(layers)))
    model = transformers.AutoModel.from_config(layers, trust_remote_code=False)
    if "reads_classifier" not in config:
        return _Model(PooledOrFirstToken(model, config["has_pooler"]))
    return _Model(_Pooled(model))
