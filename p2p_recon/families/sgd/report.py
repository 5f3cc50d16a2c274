"""How a stored run of gossip SGD is shown, and how its weights become a model again."""

from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Arrays
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.errors import InputError
from p2p_recon.core.tasks import LearningTask
from p2p_recon.core.units import counted
from p2p_recon.core.user_code import importing_afresh
from p2p_recon.results.prediction import ClientClassifier, StoredClassifiers
from p2p_recon.results.presenter import Presenter, Summary
from p2p_recon.results.record import Record
from p2p_recon.scenario.data import PYTHON, name_of_code
from p2p_recon.scenario.fields import as_list, setting_at
from p2p_recon.scenario.finding import find_code, names_a_module
from p2p_recon.scenario.schema import Scenario

if TYPE_CHECKING:
    from torch import nn


class SgdPresenter(Presenter):
    run_page = "sgd/run.html"
    pooled_words = "one model trained on all the examples pooled"
    isolated_words = "clients that train alone"
    column_labels: ClassVar = {
        "consensus_distance": "Consensus distance",
        "staleness_rounds": "Staleness (rounds)",
        "clients_diverged": "Clients that have diverged",
    }
    sweep_notes = (
        "In gossip SGD each setting has its own pooled and isolated, so compare final scores, "
        "and not regrets or gains.",
    )

    def troubles(self, summary: Summary) -> list[str]:
        diverged = int(summary["metrics"].get("clients_diverged") or 0)
        return [f"training diverged on {counted(diverged, 'client')}"] if diverged else []

    def page_values(self, record: Record) -> dict[str, Any]:
        from p2p_recon.results.report.page import column_figures  # `predict` draws nothing.

        stored = {name: record.metrics.get(name, np.empty(0)) for name in self.column_labels}
        if not stored["clients_diverged"].any():
            del stored["clients_diverged"]
        drawn = [name for name, values in stored.items() if np.isfinite(values).any()]
        return {"curves": column_figures(record, drawn)}

    def model_name(self, scenario: Scenario) -> str:
        models = as_list(setting_at(scenario, "learner.model")) or ["linear"]
        return ", ".join(str(name_of_code(each)).removeprefix(PYTHON) for each in models)

    def classifier_kind(self, stored: StoredClassifiers) -> type[ClientClassifier]:
        """A user's learner may have stored layers and a head, in place of one whole network."""
        if stored.task:
            return TargetNetwork
        first = next((stored.classifier(client).models[0] for client in stored.models), None)
        return TrainedNetwork if first and not first.head.size else ClientClassifier


class TrainedNetwork(ClientClassifier):
    @cached_property
    def _state(self) -> Arrays:
        return cast(Classifier, self._head).models[0].weights

    @property
    def input_type(self) -> Any:
        """If the run only cast its tensors to floats for the model, any numbers will do."""
        divisor = self._state.get("convert.divisor") if self._takes_tensors else None
        if divisor is not None and divisor == 1 and divisor.dtype.kind == "f":
            return divisor.dtype.name
        return super().input_type

    @property
    def _takes_tensors(self) -> bool:
        return bool(self._tensors) and not self.embeds_tensors

    @property
    def _given_model(self) -> Any:
        return setting_at(self.scenario, "learner.model")

    @property
    def _outputs(self) -> int:
        return len(self._columns)

    def _head_layers(self) -> "nn.Sequential":
        from p2p_recon.families.sgd.training.building import restored_module

        given, shape = self._given_model, tuple(self._stored.about["model_input"])
        build = partial(
            restored_module,
            hidden=setting_at(self.scenario, "learner.hidden"),
            shape=shape,
            classes=self._outputs,
            weights=self._state,
            example=np.ones((2, *shape), self.input_type) if self._takes_tensors else None,
        )
        if not names_a_module(given):
            return build(given)
        with importing_afresh([*self._folders, Path.cwd()]):
            try:
                model = find_code("learner.model", given)
            except InputError as error:
                hint = "A run folder's code is never imported, so start where your module is"
                error.args = (f"{error}. {hint}, or export the weights as .safetensors",)
                raise
            return build(model)

    def own_weights(self) -> Arrays:
        own = (name for name in self._state if not name.startswith("convert."))
        return {name.removeprefix("model."): self._state[name] for name in own}

    def export_refusal(self, cause: str) -> InputError:
        if "Constraints violated" in cause:
            cause += ". It fixes the batch size, as len(x) does; write x.shape[0] instead"
        return InputError(f"torch can't export the model: {cause}", key="learner.model")


class TargetNetwork(TrainedNetwork):
    """After regression or a multi-label task, the network's outputs are the answers."""

    @property
    def _task(self) -> LearningTask:
        return cast(LearningTask, self._stored.task)

    @cached_property
    def module(self) -> "nn.Sequential":
        module: Any = super().module
        del module.by_class, module.classes
        module.targets = list(self.record.summary["targets"])
        return cast("nn.Sequential", module)

    def predict(self, inputs: Iterable[NDArray[Any]], threshold: float) -> NDArray[Any]:
        from p2p_recon.data.backbones.exportable import scores_of

        outputs = [scores_of(self.module, batch) for batch in self._batches(inputs)]
        none = np.empty((0, len(self.classes)), np.float32)
        return self._task.answers(np.concatenate([none, *outputs]))

    def as_text(self, found: NDArray[Any]) -> str:
        (parts,) = self.as_json(found).values()
        return "\t".join(map(str, parts))

    def as_json(self, found: NDArray[Any]) -> dict[str, Any]:
        return self._task.spelt_out(found, self.record.summary["targets"])

    @property
    def output_names(self) -> dict[str, Any]:
        return {key: self.record.summary[key] for key in ("task", "targets")}
