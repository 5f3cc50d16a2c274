"""The trainings of a Host's clients, worked out together with `torch.func.vmap`.

A step of a small model costs little but torch's overhead, so many cost little more than one.

Invariant: a client's batches and dropout come from its own stream. So which clients are trained
together changes only the last bits of any result.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.func import functional_call
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.errors import InputError
from p2p_recon.data.backbones.device import seeded_torch
from p2p_recon.learners.sgd.network import Network, Standardise, as_tensor

LARGEST_WEIGHT = 1e18
"""A model with a larger weight has diverged, and all its weights become NaN."""
_NUMBERS_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}
"""Clients are trained together until their weights and activations reach this many numbers."""
_WITHOUT_WEIGHTS = Standardise, nn.Flatten, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Tanh, nn.Sigmoid
_TESTED_AT_ONCE = 2**19
_IGNORED = -100
_DROPOUTS: dict[Any, int | None] = {
    functional.dropout: None,
    functional.dropout1d: -1,
    functional.dropout2d: 2,
    functional.dropout3d: -3,
}
"""Each kind of dropout draws a number for every place in its input's shape up to this."""


class ClientOptimiser:
    """This holds one client's torch optimiser, whose state stays with the client."""

    def __init__(self, network: Network, device: str) -> None:
        assert network.optimiser is not None
        self._sizes = network.sizes[: len(network.parameters)]
        self._weights = torch.zeros(network.trainable, device=device)
        parts = zip(
            self._weights.split_with_sizes(self._sizes), network.parameters.values(), strict=True
        )
        self._parameters = [nn.Parameter(part.view(shape)) for part, shape in parts]
        self._optimiser = network.optimiser(self._parameters)
        held = {id(each) for group in self._optimiser.param_groups for each in group["params"]}
        if not held <= set(map(id, self._parameters)):
            cause = "must use the parameters that it is given, since each client has its own"
            raise InputError(cause, key="learner.optimiser")
        self._rates = [group["lr"] for group in self._optimiser.param_groups]

    def step(self, weights: torch.Tensor, gradient: torch.Tensor, scale: float) -> None:
        self._weights.copy_(weights)
        for parameter, part in zip(
            self._parameters, gradient.split_with_sizes(self._sizes), strict=True
        ):
            parameter.grad = part.view_as(parameter)
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = scale * rate
        self._optimiser.step()
        self._optimiser.zero_grad()
        weights.copy_(self._weights)

    def state(self) -> dict[int, dict[str, Any]]:
        return _converted(self._optimiser.state_dict()["state"], torch.Tensor, _as_array)

    def restore(self, state: dict[int, dict[str, Any]]) -> None:
        tensors = _converted(state, np.ndarray, torch.from_numpy)
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": tensors})


def _as_array(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.numpy(force=True)


def _converted(
    state: dict[int, dict[str, Any]], kind: type, convert: Callable[[Any], Any]
) -> dict[int, dict[str, Any]]:
    return {
        number: {name: convert(at) if isinstance(at, kind) else at for name, at in values.items()}
        for number, values in state.items()
    }


class Client(Protocol):
    """This is what the trainer reads of a client."""

    @property
    def batch_size(self) -> int: ...

    @property
    def rng(self) -> np.random.Generator: ...

    @property
    def optimiser(self) -> ClientOptimiser | None: ...

    def next_batch(self) -> tuple[NDArray[Any], Integers]: ...


@dataclass(eq=False, slots=True)
class Training:
    """A training has the weights that it starts from, until it has been run."""

    client: Client
    weights: Floats
    scales: Sequence[float]
    """There is a step for each of these factors of the learning rate."""
    is_pending: bool = True


class _Dropout(TorchFunctionMode):
    """This mode draws each client's dropout from its own stream, inside `vmap` or not."""

    def __init__(self, rngs: Sequence[np.random.Generator], client: torch.Tensor | int) -> None:
        super().__init__()
        self._rngs, self._client = rngs, client

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _DROPOUTS or not (kwargs["training"] and 0 < kwargs["p"] < 1):
            return func(*args, **kwargs or {})
        (inputs,) = args
        shape = inputs.shape[: _DROPOUTS[func]]
        draws = np.stack([rng.random(shape, np.float32) for rng in self._rngs])
        factors = torch.from_numpy(draws >= kwargs["p"]).to(inputs.device) / (1 - kwargs["p"])
        return inputs * factors[self._client].view(*shape, *[1] * (inputs.ndim - len(shape)))


class Batches(NamedTuple):
    """This holds one step's examples for some clients, the first dimension being the client."""

    inputs: torch.Tensor
    labels: torch.Tensor
    rngs: Sequence[np.random.Generator]


def _like(kind: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Give values a tensor's type. A counter such as batch norm's has been averaged as a float."""
    return values if kind.is_floating_point() else values.round().to(kind.dtype)


def _dense_layers(module: nn.Module, network: Network) -> list[tuple[str, nn.Module]]:
    """List a module's layers if they are only dense ones and activations, one after another."""
    named = module.named_modules(remove_duplicate=False)
    layers = [(name, layer) for name, layer in named if type(layer) is not nn.Sequential]
    wanted = [
        f"{name}.{part}"
        for name, layer in layers
        if type(layer) not in _WITHOUT_WEIGHTS
        for part in ("weight", "bias")
    ]
    are_known = all(type(layer) in (nn.Linear, *_WITHOUT_WEIGHTS) for _, layer in layers)
    return layers if are_known and network.loss is None and wanted == list(network.shapes) else []


class Trainer:
    """A trainer keeps a Host's pending trainings, and the one module that its clients share."""

    def __init__(self, network: Network, device: str) -> None:
        self.network, self.device, self._pending = network, device, dict[int, Training]()
        self._module, self._loss = copy.deepcopy(network.module).to(device).train(), network.loss
        if isinstance(self._loss, nn.Module):
            self._loss = copy.deepcopy(self._loss).to(device)
        self._parameters = network.tensors(self._module)[: len(network.parameters)]
        self._dense_layers = _dense_layers(self._module, network)
        uses = list(self._module.named_parameters(remove_duplicate=False))
        self._has_ties = len(uses) > len(list(self._module.parameters()))
        self._last_scored: tuple[Floats, NDArray[Any], Floats] | None = None
        self._at_once = 1
        if network.numbers_a_step is not None:
            self._at_once = max(1, _NUMBERS_AT_ONCE[device] // network.numbers_a_step)

    def begin(
        self, address: int, client: Client, weights: Floats, scales: Sequence[float]
    ) -> Training:
        """Put off a training. It replaces any of an earlier incarnation of the client."""
        training = Training(client, weights, scales, is_pending=len(scales) > 0)
        if training.is_pending:
            self._pending[address] = training
        return training

    def result(self, training: Training) -> Floats:
        """Return a training's weights. If it is pending, run it with all others that are."""
        if training.is_pending:
            pending, self._pending = self._pending.values(), {}
            groups: dict[int, list[Training]] = {}
            for each in sorted(pending, key=lambda each: -len(each.scales)):
                size = 0 if self.network.can_pad else each.client.batch_size
                groups.setdefault(size, []).append(each)
            for group in groups.values():
                for start in range(0, len(group), self._at_once):
                    self._run(group[start : start + self._at_once])
        return training.weights

    def logits(self, weights: Floats, inputs: NDArray[Any]) -> Floats:
        """Score the test inputs. The clients of a star have one model, which is scored once."""
        last = self._last_scored
        if not (last and last[1] is inputs and np.array_equal(last[0], weights)):
            module, size = self.loaded(weights), max(1, _TESTED_AT_ONCE // inputs[0].size)
            batches = (inputs[start : start + size] for start in range(0, len(inputs), size))
            is_random = self.network.has_dropout
            with torch.no_grad(), seeded_torch(0, self.device) if is_random else nullcontext():
                scores = torch.cat([module(as_tensor(batch, self.device)) for batch in batches])
            self._last_scored = last = weights, inputs, scores.numpy(force=True)
        return last[2]

    def loaded(self, weights: Floats) -> nn.Module:
        """Return the shared module, in eval mode, with these weights until its next use."""
        self._load(self._stacked([weights])[0], is_training=False)
        return self._module

    def _stacked(self, models: Sequence[Floats]) -> torch.Tensor:
        return torch.from_numpy(self.network.valid(np.array(models, np.float32))).to(self.device)

    def _run(self, trainings: list[Training]) -> None:
        """Run trainings that are in order of falling length."""
        network, weights = self.network, self._stacked([each.weights for each in trainings])
        active = trainings
        for step in range(len(trainings[0].scales)):
            active = [each for each in active if step < len(each.scales)]
            rows, scales = weights[: len(active)], [each.scales[step] for each in active]
            batches = self._batches([each.client for each in active])
            gradients = (self.together if len(active) > 1 else self.one_at_a_time)(rows, batches)
            rows = rows[:, : network.trainable]
            if network.weight_decay:
                gradients.add_(rows, alpha=network.weight_decay)
            if network.optimiser is None:
                rates = torch.tensor(scales, device=self.device)[:, None]
                rows.addcmul_(gradients, rates, value=-network.learning_rate)
            for at, each in enumerate(active if network.optimiser else ()):
                if each.client.optimiser is not None:
                    each.client.optimiser.step(rows[at], gradients[at], scales[at])
        results = weights.numpy(force=True)
        results[~(np.abs(results).max(axis=1) <= LARGEST_WEIGHT)] = np.nan
        for each, result in zip(trainings, results, strict=True):
            each.weights, each.is_pending = result.copy(), False

    def _batches(self, clients: list[Client]) -> Batches:
        """Gather a batch for each client. Short ones are filled with rows that have no label."""
        drawn = [client.next_batch() for client in clients]
        (first, _), size = drawn[0], max(len(labels) for _, labels in drawn)
        inputs = np.zeros((len(drawn), size, *first.shape[1:]), first.dtype)
        labels = np.full((len(drawn), size), _IGNORED)
        for at, (own_inputs, own_labels) in enumerate(drawn):
            inputs[at, : len(own_labels)], labels[at, : len(own_labels)] = own_inputs, own_labels
        rngs = [client.rng for client in clients]
        return Batches(
            as_tensor(inputs, self.device), torch.from_numpy(labels).to(self.device), rngs
        )

    def together(self, weights: torch.Tensor, batches: Batches) -> torch.Tensor:
        """Return each client's gradient from one pass, and update the buffers in `weights`."""
        network, count = self.network, len(weights)
        self._set_mode(is_training=True)
        parts = dict(zip(network.shapes, weights.split_with_sizes(network.sizes, 1), strict=True))
        tensors = {name: parts[name].view(count, *shape) for name, shape in network.shapes.items()}
        parameters = [tensors[name].requires_grad_() for name in network.parameters]
        for name in network.buffers:
            tensors[name] = _like(self._module.get_buffer(name), tensors[name]).clone()
        with torch.enable_grad():
            forward = self._dense_scores if self._dense_layers else self._mapped
            losses = forward(tensors, batches)
            if self._loss is None:
                losses = functional.cross_entropy(losses.mT, batches.labels, reduction="none")
                losses = losses.sum(dim=1) / (batches.labels != _IGNORED).sum(dim=1)
            gradients = torch.autograd.grad(losses.sum(), parameters, materialize_grads=True)
        for name in network.buffers:
            parts[name].copy_(tensors[name].view(count, -1))
        return torch.cat([each.reshape(count, -1) for each in gradients], dim=1)

    def _mapped(self, tensors: dict[str, torch.Tensor], batches: Batches) -> torch.Tensor:
        """Return each client's scores, or its loss if that is a user's."""

        def forward(inputs: torch.Tensor, labels: torch.Tensor, client: Any, *own: Any) -> Any:
            named = dict(zip(tensors, own, strict=True))
            with self._dropout(batches.rngs, client):
                scores = functional_call(self._module, named, inputs, tie_weights=self._has_ties)
            return scores if self._loss is None else self._loss(scores, labels).mean()

        clients = torch.arange(len(batches.rngs), device=self.device)
        return torch.as_tensor(torch.vmap(forward)(*batches[:2], clients, *tensors.values()))

    def _dense_scores(self, tensors: dict[str, torch.Tensor], batches: Batches) -> torch.Tensor:
        """Apply a stack of dense layers by batched products, which spares `vmap`'s overhead."""
        values, count = batches.inputs.flatten(0, 1), len(batches.rngs)
        for name, layer in self._dense_layers:
            if type(layer) is nn.Linear:
                weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
                rows = values.reshape(count, -1, layer.in_features)
                values = bias[:, None].baddbmm(rows, weight.mT).view(*values.shape[:-1], -1)
            else:
                values = layer(values)
        return values.view(*batches.labels.shape, -1)

    def one_at_a_time(self, weights: torch.Tensor, batches: Batches) -> torch.Tensor:
        """Do what `together` does with plain torch, which takes any module."""
        rows, loss = [], self._loss or functional.cross_entropy
        for own, inputs, labels, rng in zip(weights, *batches, strict=True):
            self._load(own, is_training=True)
            with torch.enable_grad(), self._own_draws(rng):
                with self._dropout([rng], 0):
                    scores = self._module(inputs)
                gradients = torch.autograd.grad(
                    loss(scores, labels).mean(), self._parameters, materialize_grads=True
                )
            rows.append(torch.cat([each.to_dense().flatten() for each in gradients]))
            if buffers := list(map(self._module.get_buffer, self.network.buffers)):
                own[self.network.trainable :] = torch.cat([at.detach().flatten() for at in buffers])
        return torch.stack(rows)

    def _own_draws(self, rng: np.random.Generator) -> AbstractContextManager[Any]:
        """Seed torch for a module that `vmap` refuses, since only such a one can draw from it."""
        if self.network.numbers_a_step is not None:
            return nullcontext()
        return seeded_torch(int(rng.integers(2**62)), self.device)

    def _dropout(self, rngs: Sequence[Any], client: Any) -> AbstractContextManager[Any]:
        return _Dropout(rngs, client) if self.network.has_dropout else nullcontext()

    def _set_mode(self, *, is_training: bool) -> None:
        if self._module.training != is_training:
            self._module.train(is_training)

    def _load(self, weights: torch.Tensor, *, is_training: bool) -> None:
        self._set_mode(is_training=is_training)
        tensors = [*self._parameters, *map(self._module.get_buffer, self.network.buffers)]
        with torch.no_grad():
            for tensor, part in zip(
                tensors, weights.split_with_sizes(self.network.sizes), strict=True
            ):
                tensor.copy_(_like(tensor, part).view_as(tensor))
