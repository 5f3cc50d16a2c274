"""The baselines of pFedDIL that train a discriminator beside the model."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from p2p_recon.core.arrays import Integers
from p2p_recon.core.model import Model
from p2p_recon.core.plugins import listed
from p2p_recon.data.backbones.device import seeded_torch
from p2p_recon.families.domains.fedavg import FedAvg, Strength, half
from p2p_recon.families.domains.pfeddil import binary_loss
from p2p_recon.families.domains.round_learner import TaskData
from p2p_recon.families.incremental.training import (
    TEMPERATURE,
    TrainingBatch,
    TrainingJob,
    linear,
    network_of,
)

_DOMAIN_HIDDEN, _NOISE, _HIDDEN = 64, 32, 128


class Dann(FedAvg):
    """DANN (Ganin et al., 2016) puts a domain discriminator behind a gradient reversal.

    With no replay a client has one domain at a time, so the other is that of its decoys.
    """

    @dataclass(frozen=True)
    class Options(FedAvg.Options):
        strength: Strength = listed(0.01)

    def parts(self) -> nn.ModuleDict:
        layers = nn.Linear(self.width, _DOMAIN_HIDDEN), nn.ReLU(), nn.Linear(_DOMAIN_HIDDEN, 1)
        return nn.ModuleDict({"discriminator": nn.Sequential(*layers)})

    def train(self, work: TaskData, job: TrainingJob) -> Model:
        parts, strength = self.parts_of(self.model), self.settings.strength

        def penalty(batch: TrainingBatch) -> torch.Tensor:
            own, other = reversal(batch.features, strength), reversal(batch.companions, strength)
            return binary_loss(parts["discriminator"](own), parts["discriminator"](other))

        job = job._replace(penalty=penalty, parameters=[*parts.parameters()])
        return self.with_parts(super().train(work, self.with_decoys(work, job)), parts)


def reversal(features: torch.Tensor, strength: float) -> torch.Tensor:
    """Return the same numbers, whose gradient is multiplied by −strength."""
    return (1 + strength) * features.detach() - strength * features


class FedCil(FedAvg):
    """FedCIL (Qi et al., 2023) replays earlier domains from a conditional GAN, under distillation.

    The classifier's layers are the discriminator's too, as in an ACGAN. The generator and the model
    as they were when a task came give the replay and its soft labels. The next generator learns
    both.
    """

    @dataclass(frozen=True)
    class Options(FedAvg.Options):
        strength: Strength = listed(10.0)

    def parts(self) -> nn.ModuleDict:
        first = nn.Linear(_NOISE + len(self._initial.classes), _HIDDEN)
        last = nn.Linear(_HIDDEN, math.prod(self.initial_model.input_shape))
        pixels = [nn.Sigmoid()] if self.initial_model.has_images else []
        shaped = nn.Unflatten(1, self.initial_model.input_shape)
        generator = nn.Sequential(first, nn.LeakyReLU(0.2), last, *pixels, shaped)
        return nn.ModuleDict({"generator": generator, "critic": nn.Linear(self.width, 1)})

    def begin(self, work: TaskData) -> bool:
        self.earlier = dict(self._pool)
        return True

    def train(self, work: TaskData, job: TrainingJob) -> Model:
        parts = self.parts_of(self.model)
        generator, critic = parts["generator"], parts["critic"]
        optimiser = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999), fused=True)
        labels = torch.tensor(work.labels, device=self.initial_model.device)
        replay, taught = self._replay(len(work), job.seed)

        def companions(rows: Integers) -> torch.Tensor:
            with torch.no_grad():
                fakes = self.draw(generator, labels[half(rows)])
            return fakes if replay is None else torch.cat([fakes, replay[half(rows)]])

        def penalty(batch: TrainingBatch) -> torch.Tensor:
            rows = half(batch.rows)
            fakes, replayed = batch.companions.tensor_split([len(rows)])
            wanted = labels[rows]
            loss = binary_loss(critic(torch.cat([batch.features, replayed])), critic(fakes))
            if taught is not None:
                kept = functional.cross_entropy(batch.head(replayed) / TEMPERATURE, taught[rows])
                loss = loss + self.settings.strength * kept
            features = batch.network(self.draw(generator, wanted))
            fooling = functional.softplus(-critic(features)).mean()
            fooling += functional.cross_entropy(batch.head(features), wanted)
            optimiser.zero_grad()
            torch.autograd.backward(fooling, inputs=list(generator.parameters()))
            optimiser.step()
            return loss

        job = job._replace(
            penalty=penalty, companions=companions, parameters=[*critic.parameters()]
        )
        return self.with_parts(super().train(work, job), parts)

    def draw(self, generator: nn.Module, labels: torch.Tensor) -> torch.Tensor:
        classes = functional.one_hot(labels, len(self._initial.classes)) * _NOISE**0.5
        noise = classes.new_empty(len(labels), _NOISE).normal_()
        drawn: torch.Tensor = generator(torch.cat([classes, noise], dim=1))
        return drawn.contiguous(memory_format=torch.channels_last) if drawn.ndim == 4 else drawn

    def _replay(
        self, count: int, seed: int
    ) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
        if (old := self.earlier.get(self._identity)) is None:
            return None, None
        with seeded_torch(seed, self.initial_model.device), torch.no_grad():
            labels = torch.randint(len(old.classes), (count,), device=self.initial_model.device)
            replay = self.draw(self.parts_of(old)["generator"], labels)
            network = network_of(old, self.initial_model).eval()
            features = torch.cat([network(part) for part in torch.split(replay, 256)])
            return replay, (linear(replay.new_tensor(old.head), features) / TEMPERATURE).softmax(1)
