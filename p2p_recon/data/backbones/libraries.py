"""Loading a pretrained model's library, and telling a user why that failed."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from p2p_recon.core.errors import InputError, suggest
from p2p_recon.scenario.data import TORCHVISION, Backbone

KEY = "backbone.name"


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
        advice = "; with no network, give backbone.weights" * downloads
        cause = f"{settings.name} can't be loaded: {first_line(error)}{advice}"
        raise InputError(cause, key=KEY) from None


def torchvision_weights(settings: Backbone) -> Any:
    from torchvision import models

    if (name := settings.name.removeprefix(TORCHVISION)) not in (
        names := models.list_models(models)
    ):
        raise InputError(f"torchvision has no {name}; {suggest(name, names)}", key=KEY)
    return models.get_model_weights(name).DEFAULT


def hugging_face_source(settings: Backbone) -> str:
    if settings.weights is not None and not Path(settings.weights).is_dir():
        cause = "must be the model's folder, with config.json and model.safetensors"
        raise InputError(f"{settings.weights}: {cause}", key="backbone.weights")
    return settings.weights or settings.name


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
