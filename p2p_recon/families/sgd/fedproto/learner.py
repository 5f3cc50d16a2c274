"""`fedproto`: federated prototype learning (Tan et al., AAAI 2022).

A client trains its own network on: cross-entropy + λ × the mean squared difference between each
embedding and the shared prototype of its class. It then shares its mean embedding of each class.

docs/fedproto.md lists the departures from the authors' code.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.errors import InputError
from p2p_recon.core.learner import Counts, Deployment, LearnerSetup
from p2p_recon.core.peer import Peer
from p2p_recon.core.plugins import listed, option
from p2p_recon.core.scoring import UNKNOWN, Answers, Logits, Queries
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.families.sgd.client import Sgd, SgdSettings
from p2p_recon.families.sgd.fedproto.pull import SHARED, shared_in, width_of, with_pull
from p2p_recon.families.sgd.training.network import Network
from p2p_recon.scenario.data import code
from p2p_recon.scenario.fields import as_list


@dataclass(frozen=True)
class FedProtoSettings(SgdSettings):
    model: Annotated[Any, code("linear", "mlp", may_be_a_list=True)] = listed(
        "mlp", "In [`fedproto`](fedproto.md) it is `mlp`, and a list is dealt to clients in turn."
    )
    pull: Annotated[float, Field(ge=0, le=1e6)] = listed(
        1.0, "In `fedproto` it is the weight of the pull, and is 1.", name="lambda"
    )
    weighted: bool = option(False, "Whether a client's mean counts once for each of its examples.")
    answers: Literal["prototypes", "scores"] = option(
        "prototypes", "Whether a client answers by the nearest prototype, or by its own scores."
    )
    own_classes: bool = option(True, "Whether only the prototypes of its own classes compete.")

    def __post_init__(self) -> None:
        if self.answers == "scores" and not self.own_classes:
            raise ValueError("own_classes makes no difference with answers: scores")


@dataclass(frozen=True, eq=False)
class Known(Counts):
    """These are the client's own classes and counts, with the prototypes that it has heard."""

    shared: Prototypes | None


class FedProto(Sgd):
    Options = FedProtoSettings
    traits = Sgd.traits._replace(
        gives=("changing means",), defaults={**Sgd.traits.defaults, "gossip.protocol": "ledger"}
    )
    options: FedProtoSettings
    width: int
    _architectures: int

    def __init__(self, setup: LearnerSetup) -> None:
        networks: tuple[Network, ...] = setup.prepared
        # Pooled, whose address follows the clients', has the first model.
        is_client = setup.address < sum(each.clients for each in networks)
        place = setup.address % len(networks) if is_client else 0
        cache = setup.host_cache
        if cache is not None:
            cache = cache.setdefault(FedProto, {}).setdefault(place, {})
        super().__init__(setup._replace(prepared=networks[place], host_cache=cache))
        self.setup, self._architectures = setup, len(networks)
        self.width = width_of(networks[place])

    @classmethod
    def conflicts(cls, scenario: Any) -> Iterator[tuple[str, str]]:
        yield from super().conflicts(scenario)
        for name in ("private", "fine_tune"):
            if scenario.learner.options.get(name):
                yield f"learner.options.{name}", "isn't for fedproto, whose networks never travel"
        if scenario.evaluation.base:
            yield "evaluation.base", "can't be true, since fedproto has no base class's prototype"

    @classmethod
    def _network_of(cls, deployment: Deployment) -> Network:
        network = super()._network_of(deployment)
        return with_pull(network, deployment.options.pull, deployment.device)

    @classmethod
    def prepare(cls, deployment: Deployment) -> tuple[Network, ...]:
        """Make each model that some client gets."""
        clients, networks = deployment.scenario.clients.count, []
        models = as_list(deployment.options.model)[:clients]
        for place, model in enumerate(models):
            own = deployment._replace(options=replace(deployment.options, model=model))
            holders = len(range(place, clients, len(models)))
            networks.append(replace(super().prepare(own), clients=holders))
        if len(set(widths := list(map(width_of, networks)))) > 1:
            cause = f"has embeddings of the widths {', '.join(map(str, widths))}"
            advice = "clients average their prototypes, so all must have one width"
            raise InputError(f"{cause}; {advice}", key="learner.model")
        return tuple(networks)

    @property
    def _number(self) -> int:
        return self.setup.address // self._architectures

    def train_towards(self, shared: Prototypes) -> None:
        """Begin a training. A class that has no shared prototype isn't pulled."""
        rows = shared_in(self._trainer.network, start := self.weights.copy())
        rows[:] = 0
        rows[shared.classes, :-1], rows[shared.classes, -1] = shared.means, 1
        self.train(start)

    def _embeddings(self, inputs: NDArray[Any]) -> Floats:
        parts = self._trainer.outputs(self.weights, inputs, attrgetter("embedding"))
        return torch.cat(parts).float().numpy(force=True)

    def own_means(self) -> Prototypes:
        if self._inputs is None:
            return Prototypes.of_rows({}, self.width)
        return Prototypes.of_examples(self._labels, self._embeddings(self._inputs))

    def contribution(self) -> Prototypes:
        """Return the means to share. A network that has diverged would pull the others after it."""
        if self.has_diverged():
            return Prototypes.of_rows({}, self.width)
        own = self.own_means()
        return own if self.options.weighted else replace(own, counts=np.ones_like(own.counts))

    def knowledge_of(self, peer: Peer | None = None) -> Known:
        own = super().knowledge_of()
        return Known(own.classes, own.counts, cast(Any, peer).prototypes() if peer else None)

    @property
    def has_classifier(self) -> bool:
        return not self.setup.is_aggregator

    def _competing(self, known: Known) -> Prototypes:
        """Return the prototypes to answer by. Its own mean stands in for one that it lacks."""
        rows, own = known.shared.rows() if known.shared else {}, known.classes.tolist()
        if not rows.keys() >= set(own):
            rows = self.own_means().rows() | rows
        if self.options.own_classes:
            rows = {label: rows[label] for label in own}
        return Prototypes.of_rows(rows, self.width)

    def predict(self, known: Any, queries: Queries) -> Answers:
        if self.options.answers == "scores":
            return super().predict(known, queries)
        table = self._competing(known)
        if not (queries.count and len(table.classes)):
            return np.full(queries.count, UNKNOWN)
        head, embeddings = _head_of(table), self._embeddings(cast(NDArray[Any], queries.inputs))
        with np.errstate(all="ignore"):
            logits = embeddings @ head[:, :-1].T + head[:, -1]
        is_finite = np.isfinite(logits).all()
        return Logits(table.classes, logits) if is_finite else np.full(queries.count, UNKNOWN)

    def final_classifier(self, known: Any) -> Classifier:
        """Give the weights under the user's own names, and any prototypes as a linear head."""
        whole = cast(Classifier, super().final_classifier(known))
        model = replace(whole.models[0], weights=_as_given(whole.models[0].weights))
        if self.options.answers == "prototypes":
            table = self._competing(known)
            model = replace(model, classes=table.classes, head=_head_of(table), counts=table.counts)
        return Classifier([model], frozen=_as_given(whole.frozen or {}))


def _head_of(table: Prototypes) -> Floats:
    """Return the weights and biases whose best score is that of the nearest prototype."""
    means = table.means.astype(np.float64)
    return np.column_stack([2 * means, -np.square(means).sum(axis=1)])


def _as_given(state: Arrays) -> Arrays:
    return {name.replace("model.own", "model", 1): state[name] for name in state if name != SHARED}
