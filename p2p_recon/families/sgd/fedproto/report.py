"""How a stored run of FedProto is shown, and how a client's network and prototypes answer again."""

from typing import TYPE_CHECKING, Any, cast

from p2p_recon.core.classifier import Classifier, Rule
from p2p_recon.core.model import Model
from p2p_recon.families.sgd.report import SgdPresenter, TrainedNetwork
from p2p_recon.results.prediction import ClientClassifier, StoredClassifiers
from p2p_recon.scenario.fields import as_list

if TYPE_CHECKING:
    from torch import nn


class FedProtoPresenter(SgdPresenter):
    run_page = "sgd/fedproto/run.html"
    sweep_notes = (
        "With fedproto each setting has its own pooled and isolated, so compare final scores, "
        "and not regrets or gains.",
    )

    def classifier_kind(self, stored: StoredClassifiers) -> type[ClientClassifier]:
        return OwnNetwork


class OwnNetwork(TrainedNetwork):
    def _head_of(self, client: int, domain: object) -> tuple[Rule | Classifier, list[Any]]:
        self._number = client
        return super()._head_of(client, domain)

    @property
    def _given_model(self) -> Any:
        models = as_list(super()._given_model)
        return models[self._number % len(models)]

    @property
    def _outputs(self) -> int:
        return len(self._stored.classes)

    def _head_layers(self) -> "nn.Sequential":
        from p2p_recon.families.sgd.fedproto.pull import Embedding, NearestPrototype

        layers = super()._head_layers()
        stored: Model = cast(Classifier, self._head).models[0]
        if stored.head.size:
            layers.embedding = Embedding(layers.get_submodule("model"))
            layers.nearest = NearestPrototype(stored.head[:, :-1] / 2)
            del layers.model, layers.scores
        return layers
