"""Training a backbone from random weights. An interrupted run resumes exactly."""

import math
import pkgutil
import statistics
import time
from abc import ABC, abstractmethod
from collections import deque
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from p2p_recon.core.arrays import Arrays, Images, Integers
from p2p_recon.core.cache import Entry
from p2p_recon.core.errors import RunError
from p2p_recon.core.machine import reused_memory
from p2p_recon.core.progress import Update, roughly
from p2p_recon.core.registry import LOSSES
from p2p_recon.core.streams import Stream, derive_seed
from p2p_recon.data.backbones import networks
from p2p_recon.data.backbones.device import seeded_torch
from p2p_recon.scenario.data import HEAD, Backbone, Pretraining

SAVE_EVERY_S = 30.0
MOMENTUM = 0.9
_WARM_UP = 0.05
_LEAST_CROP, _MOST_STRETCH = 0.55, 1.15
"""These limits are shares of a photo's side."""
_TURN, _SHEAR, _ZOOM, _SHIFT = math.radians(12), 0.15, 0.12, 0.12
"""A drawing is changed by at most this much either way. Its side is 2 long."""


class Episode(NamedTuple):
    images: Images
    """The images come class after class, each with its support and then its queries."""
    labels: Integers
    """Labels count among all the classes that pretraining draws from."""
    support: int = 0
    queries: int = 0
    """`support` and `queries` are both 0 in a shuffled batch."""


class Episodes:
    """This draws each step's examples. `quarter_turns` makes each turn a class of its own."""

    def __init__(
        self, images: Images, labels: Integers, settings: Pretraining, *, quarter_turns: bool
    ) -> None:
        self._images, self._labels, self._settings = images, labels, settings
        self._rows_of = [np.flatnonzero(labels == n).tolist() for n in range(labels.max() + 1)]
        self.turns = 4 if quarter_turns else 1
        self.classes = len(self._rows_of) * self.turns
        self.channels, self.side = images.shape[1:3]
        self.rng = Stream(settings.seed, "episodes")

    def draw(self, step: int) -> Episode:
        """Steps must come in order, unless `rng.draws` is put back first."""
        return self._batch(step, size) if (size := self._settings.batch) else self._episode()

    def _episode(self) -> Episode:
        """Draw an episode, with random numbers of support and queries (k-shot augmentation)."""
        settings, rng = self._settings, self.rng
        usual = max(2, statistics.median_low(map(len, self._rows_of)))
        choices = settings.max_shots - settings.min_shots + 1
        support = min(settings.min_shots + rng.below(choices), usual - 1)
        queries = min(settings.min_shots + rng.below(choices), usual - support)
        unused_classes, drawn, blocks = list(range(self.classes)), [], []
        for _ in range(min(settings.classes, self.classes)):
            drawn.append(rng.take(unused_classes))
            label, turns = divmod(drawn[-1], self.turns)
            rows = self._rows_of[label]
            unused_rows = rows * math.ceil((support + queries) / len(rows))  # A tiny class repeats.
            chosen = [rng.take(unused_rows) for _ in range(support + queries)]
            blocks.append(np.rot90(self._images[chosen], turns, axes=(2, 3)))
        labels = np.repeat(drawn, support + queries)
        return Episode(np.concatenate(blocks), labels, support, queries)

    def _batch(self, step: int, size: int) -> Episode:
        count = len(self._images) * self.turns
        epoch, place = divmod(step, max(1, count // size))
        order = _shuffled(count, derive_seed(self._settings.seed, "epoch", epoch))
        rows, turns = np.divmod(order[place * size : (place + 1) * size], self.turns)
        images = self._images[rows]
        for turn in range(1, self.turns):
            images[turns == turn] = np.rot90(images[turns == turn], turn, axes=(2, 3))
        return Episode(images, self._labels[rows] * self.turns + turns)


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int) -> Integers:
    return np.random.default_rng(seed).permutation(count)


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
        self._network = networks.build_network(settings, episodes.channels).to(device)
        self._loss: Loss = pkgutil.resolve_name(f"p2p_recon.{LOSSES[recipe.loss]}")()
        self._loss.prepare(self._network, settings, episodes)
        self._head = self._loss.head.to(device)
        parameters = [*self._network.parameters(), *self._head.parameters()]
        sgd = partial(torch.optim.SGD, momentum=MOMENTUM, nesterov=True)
        optimiser = torch.optim.Adam if recipe.optimiser == "adam" else sgd
        self._optimiser = optimiser(parameters, weight_decay=recipe.weight_decay)
        self.done = 0

    def step(self) -> float:
        recipe, episode = self._recipe, self._episodes.draw(self.done)
        self._optimiser.param_groups[0]["lr"] = learning_rate(recipe, self.done)
        images = augmented(
            networks.as_input(episode.images, self._device), recipe.augment, recipe.crop
        )
        embeddings = self._loss.embeddings(self._network[:-1](images))
        loss = self._loss(functional.dropout(embeddings, recipe.dropout), episode)
        if not math.isfinite(value := loss.item()):
            cause = f"pretraining diverged at episode {self.done + 1}"
            raise RunError(f"{cause}; lower backbone.pretraining.learning_rate")
        self._optimiser.zero_grad()
        torch.autograd.backward(loss)
        self._optimiser.step()
        self.done += 1
        return value

    def weights(self) -> Arrays:
        return networks.weights_of(self._network) | networks.weights_of(self._head, HEAD)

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
        return self.weights() | networks.as_arrays(tensors) | {"place": place}

    def restore(self, state: Arrays) -> None:
        networks.load_weights(self._network, state)
        networks.load_weights(self._head, state, HEAD)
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


class Loss(ABC):
    """A loss of pretraining, which `core/registry.py` finds by its name."""

    head: nn.Module = nn.Identity()
    """This is trained with the network, and kept beside its weights."""

    def prepare(self, network: nn.Module, settings: Backbone, episodes: Episodes) -> None:
        """Make any head, or change how the untrained network starts."""

    def embeddings(self, maps: torch.Tensor) -> torch.Tensor:
        return maps.flatten(1)

    @abstractmethod
    def __call__(self, embeddings: torch.Tensor, episode: Episode) -> torch.Tensor: ...


class Classification(Loss):
    def prepare(self, network: nn.Module, settings: Backbone, episodes: Episodes) -> None:
        # A head on the cells of a crop's small map wouldn't fit the whole image's.
        self._is_averaged = bool(settings.pretraining.crop)
        read = settings.model_copy(update={"pooled": settings.pooled or self._is_averaged})
        self.head = nn.Linear(read.dimension(episodes.side), episodes.classes)

    def embeddings(self, maps: torch.Tensor) -> torch.Tensor:
        return maps.mean(dim=(2, 3)) if self._is_averaged else maps.flatten(1)

    def __call__(self, embeddings: torch.Tensor, episode: Episode) -> torch.Tensor:
        truth = torch.tensor(episode.labels, device=embeddings.device)
        return functional.cross_entropy(self.head(embeddings), truth)


class Prototypical(Loss):
    """The cross-entropy of a softmax over negative squared distances to the support's means."""

    def __call__(self, embeddings: torch.Tensor, episode: Episode) -> torch.Tensor:
        support, queries, truth = support_and_queries(embeddings, episode)
        distances = (queries[:, None] - support.mean(dim=1)).square().sum(dim=2)
        return functional.cross_entropy(-distances, truth)


def support_and_queries(
    embeddings: torch.Tensor, episode: Episode
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the support by class, the queries, and the queries' places among the classes."""
    by_class = embeddings.reshape(-1, episode.support + episode.queries, embeddings.shape[1])
    truth = torch.arange(len(by_class), device=embeddings.device).repeat_interleave(episode.queries)
    return by_class[:, : episode.support], by_class[:, episode.support :].flatten(0, 1), truth


def augmented(images: torch.Tensor, kind: str, side: int | None) -> torch.Tensor:
    """Return a random view of each image, made by one affine warp."""
    if kind == "none":
        return images
    count, channels, usual_side, _ = images.shape
    draws = torch.rand(6, count) * 2 - 1
    warps = _crops(draws) if kind == "photos" else _distortions(draws)
    shape = [count, channels, side or usual_side, side or usual_side]
    grid = functional.affine_grid(warps.T.reshape(count, 2, 3).to(images), shape, False)
    views = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return views.contiguous(memory_format=torch.channels_last)


def _crops(draws: torch.Tensor) -> torch.Tensor:
    size = _LEAST_CROP + (1 - _LEAST_CROP) * draws[0].abs()
    stretch = _MOST_STRETCH ** draws[1]
    width, height = (size * stretch).clamp(max=1), (size / stretch).clamp(max=1)
    across, down, none = draws[2] * (1 - width), draws[3] * (1 - height), torch.zeros_like(size)
    return torch.stack([width.copysign(draws[4]), none, across, none, height, down])


def _distortions(draws: torch.Tensor) -> torch.Tensor:
    angle, shear = draws[0] * _TURN, draws[1] * _SHEAR
    width, height = 1 + draws[2:4] * _ZOOM
    across, down = draws[4:] * _SHIFT
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([width * cos, shear - sin, across, sin, height * cos, down])
