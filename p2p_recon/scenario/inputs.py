"""What `data.inputs: auto` comes to, which depends on the data and on what will be given it."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.migrations.earlier_data import as_read_earlier
from p2p_recon.migrations.earlier_defaults import EARLIER
from p2p_recon.scenario.data import CONV4_STRIDE, Backbone, Data, InMemory
from p2p_recon.scenario.fields import as_list, setting_at
from p2p_recon.scenario.peeking import PARTS, first_input, holds_tokens
from p2p_recon.scenario.plugins import Plugins
from p2p_recon.scenario.schema import Scenario


def with_data_settled(scenario: Scenario, plugins: Plugins, *, is_auto: bool) -> Scenario:
    """Say how the data is to be read. `is_auto` means that the user left `data.inputs` open."""
    data: Data = scenario.data
    kind, options = plugins.learner.kind, plugins.learner.options
    is_trained_on = kind.kind_of_input(scenario, options) == "raw"
    has_own_model = "learner.model" in plugins.learner.code()
    if scenario.began_with in EARLIER:
        data = as_read_earlier(data)
    elif is_auto and data.has_rows and (inputs := _chosen(scenario, is_trained_on, has_own_model)):
        data = data.model_copy(update={"inputs": inputs})
    elif data.inputs == "tensors" and not (is_trained_on or scenario.backbone.module is not None):
        data = data.model_copy(update={"inputs": "vectors"})
    return scenario.model_copy(update={"data": data})


def _chosen(scenario: Scenario, is_trained_on: bool, has_own_model: bool) -> str | None:
    """Return None for tables, Pillow images, and images that are to be resized."""
    data, backbone = scenario.data, scenario.backbone
    name, first = first_input(data.source)
    is_kept = first is None and is_trained_on and has_own_model
    if is_kept and (name == PARTS or _takes_tokens(scenario)):
        return "tensors"
    if not isinstance(first, np.ndarray) or data.image_size:
        return None
    if backbone.module is not None:
        is_for_pixels = _may_be_an_image(first) and not _takes(backbone.module, first)
        return "images" if is_for_pixels else "tensors"
    if is_trained_on and has_own_model:
        return "vectors" if first.ndim == 1 and first.dtype == np.float32 else "tensors"
    if first.ndim == 1 or data.has_embeddings:
        return "vectors"
    if is_trained_on:
        sides = _sides(first)
        is_kept_whole = first.dtype == np.uint8 and min(sides) == max(sides) >= CONV4_STRIDE
        return "images" if is_kept_whole else "tensors"
    has_own_backbone = backbone not in (Backbone(), Backbone(name="conv3"))
    is_declared = name.startswith("im") or has_own_backbone or not isinstance(data.source, InMemory)
    return "images" if is_declared or _looks_like_a_photograph(first) else "vectors"


def _takes_tokens(scenario: Scenario) -> bool:
    """Say whether a table's integers are tokens, which mustn't become floats."""
    models = as_list(setting_at(scenario, "learner.model"))
    built = (each for each in models if hasattr(each, "modules") and not isinstance(each, type))
    layers = (layer for each in built for layer in each.modules())
    has_embedding = any(hasattr(layer, "num_embeddings") for layer in layers)
    return scenario.data.has_embeddings and (has_embedding or holds_tokens(scenario.data.source))


def _sides(first: NDArray[Any]) -> tuple[int, ...]:
    """Return the height and the width that this has as an image, or (0,) if it can't be one."""
    if first.ndim == 3 and (len(first) in (1, 3) or first.shape[2] in (1, 3)):
        return first.shape[1:] if len(first) in (1, 3) else first.shape[:2]
    return first.shape if first.ndim == 2 else (0,)


def _may_be_an_image(first: NDArray[Any]) -> bool:
    return min(_sides(first)) > 0 and bool(-0.25 <= first.min() <= first.max() <= 255)


def _looks_like_a_photograph(first: NDArray[Any]) -> bool:
    """Oblong grey inputs are more often sensors' windows or spectrograms."""
    sides = _sides(first)
    is_shaped = min(sides) == max(sides) or first.size == 3 * np.prod(sides)
    return bool(is_shaped and min(sides) >= CONV4_STRIDE and _may_be_an_image(first))


def _takes(module: Any, first: NDArray[Any]) -> bool:
    import torch

    batch = torch.tensor(np.stack([first, first]))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            network = copy.deepcopy(module).cpu().float().eval()
            return len(network(batch.float() if batch.is_floating_point() else batch)) == 2
    except Exception:  # A user's module may raise anything.
        return False
