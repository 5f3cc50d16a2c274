"""FedCIL (Qi et al., 2023): a conditional GAN replays earlier domains, under distillation.

The classifier's layers are the discriminator's too, as in an ACGAN. The generator and the model as
they were when a task came give the replay and its soft labels. The next generator learns both.
"""

import math

import torch
from torch import nn
from torch.nn import functional

from p2p_recon.basics.arrays import Integers
from p2p_recon.embedding.device import seeded_torch
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains.auxiliary import binary_loss
from p2p_recon.gradient.domains.fedavg import FedAvg
from p2p_recon.gradient.domains.work import Work
from p2p_recon.gradient.training import Batch, Lesson, linear, network_of

_NOISE, _HIDDEN = 32, 128
_GENERATOR_RATE, _GENERATOR_BETAS = 1e-3, (0.5, 0.999)
TEMPERATURE = 2


class FedCil(FedAvg):
    usual_strength = 10.0

    def parts(self) -> nn.ModuleDict:
        first = nn.Linear(_NOISE + len(self.initial.classes), _HIDDEN)
        last = nn.Linear(_HIDDEN, math.prod(self.outfit.image_shape))
        pixels = [nn.Sigmoid()] if self.outfit.has_images else []
        shaped = nn.Unflatten(1, self.outfit.image_shape)
        generator = nn.Sequential(first, nn.LeakyReLU(0.2), last, *pixels, shaped)
        return nn.ModuleDict({"generator": generator, "critic": nn.Linear(self.width, 1)})

    def begin(self, work: Work) -> bool:
        self.earlier = dict(self.pool)
        return True

    def train(self, work: Work, lesson: Lesson) -> Classifier:
        parts = self.parts_of(self.model)
        generator, critic = parts["generator"], parts["critic"]
        optimiser = torch.optim.Adam(
            generator.parameters(), _GENERATOR_RATE, _GENERATOR_BETAS, fused=True
        )
        labels = torch.tensor(work.labels, device=self.outfit.device)
        replay, taught = self._replay(len(work), lesson.seed)

        def half(rows: Integers) -> Integers:
            return rows[: (len(rows) + 1) // 2]

        def companions(rows: Integers) -> torch.Tensor:
            with torch.no_grad():
                fakes = self.draw(generator, labels[half(rows)])
            return fakes if replay is None else torch.cat([fakes, replay[half(rows)]])

        def penalty(batch: Batch) -> torch.Tensor:
            rows = half(batch.rows)
            fakes, replayed = batch.companions.tensor_split([len(rows)])
            wanted = labels[rows]
            loss = binary_loss(critic(torch.cat([batch.features, replayed])), critic(fakes))
            if taught is not None:
                kept = functional.cross_entropy(batch.head(replayed) / TEMPERATURE, taught[rows])
                loss = loss + self.strength * kept
            features = batch.network(self.draw(generator, wanted))
            fooling = functional.softplus(-critic(features)).mean()
            fooling += functional.cross_entropy(batch.head(features), wanted)
            optimiser.zero_grad()
            torch.autograd.backward(fooling, inputs=list(generator.parameters()))
            optimiser.step()
            return loss

        lesson = lesson._replace(
            penalty=penalty, companions=companions, parameters=list(critic.parameters())
        )
        return self.with_parts(super().train(work, lesson), parts)

    def draw(self, generator: nn.Module, labels: torch.Tensor) -> torch.Tensor:
        classes = functional.one_hot(labels, len(self.initial.classes)) * _NOISE**0.5
        drawn: torch.Tensor = generator(
            torch.cat([classes, classes.new_empty(len(labels), _NOISE).normal_()], dim=1)
        )
        return drawn.contiguous(memory_format=torch.channels_last) if drawn.ndim == 4 else drawn

    def _replay(
        self, count: int, seed: int
    ) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
        if (old := self.earlier.get(self.identity)) is None:
            return None, None
        with seeded_torch(seed, self.outfit.device), torch.no_grad():
            labels = torch.randint(len(old.classes), (count,), device=self.outfit.device)
            replay = self.draw(self.parts_of(old)["generator"], labels)
            features = torch.cat(
                list(map(network_of(old, self.outfit).eval(), torch.split(replay, 256)))
            )
            return replay, (linear(replay.new_tensor(old.head), features) / TEMPERATURE).softmax(1)
