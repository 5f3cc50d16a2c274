"""Training a backbone from random weights. An interrupted run resumes, to the same weights."""

import math
import time
from collections import deque

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from p2p_recon.core.cache import Arrays, Entry
from p2p_recon.core.errors import RunError
from p2p_recon.core.machine import reused_memory
from p2p_recon.core.progress import Update, roughly
from p2p_recon.data.backbones.augmentation import augmented
from p2p_recon.data.backbones.device import seeded_torch
from p2p_recon.data.backbones.episodes import Episode, Episodes
from p2p_recon.data.backbones.losses import oml_loss, prototypical_loss
from p2p_recon.data.backbones.networks import (
    as_arrays,
    as_input,
    build_network,
    load_weights,
    weights_of,
)
from p2p_recon.scenario.data import HEAD, Backbone, Pretraining

SAVE_EVERY_S = 30.0
MOMENTUM = 0.9
_WARM_UP = 0.05
_SPARSE_BIAS = -2.0
"""OML needs embeddings that are mostly 0, and takes very long to find that out for itself."""


def pretrain(
    episodes: Episodes, settings: Backbone, device: str, update: Update, checkpoint: Entry
) -> Arrays:
    total = settings.pretraining.episodes
    with seeded_torch(settings.pretraining.seed, device), reused_memory():
        training = _Training(episodes, settings, device)
        if (saved := checkpoint.load()) is not None:
            training.restore(saved)
        losses: deque[float] = deque(maxlen=50)
        first, started = training.done, time.monotonic()
        saved_at = started
        while training.done < total:
            losses.append(training.step())
            if (now := time.monotonic()) - saved_at >= SAVE_EVERY_S:
                checkpoint.store(training.state())
                saved_at = now
            left = roughly((now - started) / (training.done - first) * (total - training.done))
            status = f"episode {training.done}/{total}, loss {np.mean(losses):.2f}, {left} left"
            update(training.done / total, status)
    return training.weights()


def learning_rate(settings: Pretraining, step: int) -> float:
    if settings.schedule == "cosine":
        done = (step + 0.5) / settings.episodes
        return settings.learning_rate * min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)
    fall = 0.5 if settings.schedule == "halves" else 0.1
    return settings.learning_rate * fall ** (step // settings.halve_every)


class _Training:
    def __init__(self, episodes: Episodes, settings: Backbone, device: str) -> None:
        self._episodes, self._device = episodes, device
        self._recipe = recipe = settings.pretraining
        self._network = build_network(settings, episodes.channels).to(device)
        if recipe.loss == "oml":
            *_, norm = (at for at in self._network.modules() if isinstance(at, nn.BatchNorm2d))
            nn.init.constant_(norm.bias, _SPARSE_BIAS)
        self._head: nn.Module = nn.Identity()
        self._is_averaged = bool(recipe.crop) and recipe.loss == "classification"
        """A head on a small map's cells wouldn't fit the whole image's."""
        if recipe.loss == "classification":
            read = settings.model_copy(update={"pooled": settings.pooled or self._is_averaged})
            self._head = nn.Linear(read.dimension(episodes.side), episodes.classes).to(device)
        parameters = [*self._network.parameters(), *self._head.parameters()]
        self._optimiser = (
            torch.optim.Adam(parameters, weight_decay=recipe.weight_decay)
            if recipe.optimiser == "adam"
            else torch.optim.SGD(
                parameters, momentum=MOMENTUM, nesterov=True, weight_decay=recipe.weight_decay
            )
        )
        self.done = 0

    def step(self) -> float:
        self._optimiser.param_groups[0]["lr"] = learning_rate(self._recipe, self.done)
        loss = self._loss(self._episodes.draw(self.done))
        if not math.isfinite(value := loss.item()):
            raise RunError(
                f"pretraining diverged at episode {self.done + 1}; "
                "lower backbone.pretraining.learning_rate"
            )
        self._optimiser.zero_grad()
        torch.autograd.backward(loss)
        self._optimiser.step()
        self.done += 1
        return value

    def _loss(self, episode: Episode) -> torch.Tensor:
        recipe = self._recipe
        images = augmented(as_input(episode.images, self._device), recipe.augment, recipe.crop)
        maps = self._network[:-1](images)
        embeddings = maps.mean(dim=(2, 3)) if self._is_averaged else maps.flatten(1)
        embeddings = functional.dropout(embeddings, recipe.dropout)
        if recipe.loss == "classification":
            truth = torch.tensor(episode.labels, device=self._device)
            return functional.cross_entropy(self._head(embeddings), truth)
        return (oml_loss if recipe.loss == "oml" else prototypical_loss)(embeddings, episode)

    def weights(self) -> Arrays:
        return weights_of(self._network) | weights_of(self._head, HEAD)

    def state(self) -> Arrays:
        tensors = {
            f"optimiser.{parameter}.{name}": tensor
            for parameter, kept in self._optimiser.state_dict()["state"].items()
            for name, tensor in kept.items()
        }
        tensors["random.cpu"] = torch.get_rng_state()
        if self._device == "cuda":
            tensors["random.cuda"] = torch.cuda.get_rng_state()
        place = np.array([self.done, self._episodes.rng.draws])
        return self.weights() | as_arrays(tensors) | {"place": place}

    def restore(self, state: Arrays) -> None:
        load_weights(self._network, state)
        load_weights(self._head, state, HEAD)
        optimiser = self._optimiser.state_dict()
        for key, array in state.items():
            if key.startswith("optimiser."):
                _, parameter, name = key.split(".")
                optimiser["state"].setdefault(int(parameter), {})[name] = torch.tensor(array)
        self._optimiser.load_state_dict(optimiser)
        torch.set_rng_state(torch.tensor(state["random.cpu"]))
        if self._device == "cuda":
            torch.cuda.set_rng_state(torch.tensor(state["random.cuda"]))
        self.done, self._episodes.rng.draws = state["place"].tolist()
