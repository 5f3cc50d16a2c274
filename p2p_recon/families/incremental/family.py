"""The family of learners that keep a model of their own, and are judged beside prototypes."""

from collections.abc import Iterator

from p2p_recon.core.plugins import traits_of
from p2p_recon.core.run_size import RunSize
from p2p_recon.engine.deliverable import NeededMessage
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.references import ReadyRun
from p2p_recon.families.incremental.model_learner import InitialModel
from p2p_recon.families.prototypes.family import JudgedByPrototypes
from p2p_recon.scenario.plugins import Plugins

_PARAMETERS = {"conv4": 114_000, "conv3": 98_000, "resnet18": 11_200_000}


class IncrementalFamily(JudgedByPrototypes):
    name = "incremental"

    def memory(self, size: RunSize, plugins: Plugins) -> float:
        """Add each client's models, their copies elsewhere, and its exemplars."""
        if not plugins.learner.kind.takes_images:
            return super().memory(size, plugins)
        dataset, options = size.dataset, plugins.learner.options
        parameters = size.dimension * getattr(options, "hidden", 0)
        if dataset.has_images:
            parameters = _PARAMETERS.get(size.scenario.backbone.name, parameters)
        model = 4 * (parameters + len(dataset.class_names) * size.dimension)
        exemplars = min(getattr(options, "exemplars", 0), len(dataset.labels))
        each = (4 + len(dataset.domain_names)) * model + exemplars * dataset.inputs[0].nbytes
        return super().memory(size, plugins) + size.clients * float(each)

    def plan_notes(self, plan: Plan) -> Iterator[str]:
        scenario, defaults = plan.scenario, traits_of(plan.learner).defaults
        backbone, loss = scenario.backbone, scenario.backbone.pretraining.loss
        hidden = getattr(plan.plugins.learner.options, "hidden", 0)
        if hidden and backbone.is_frozen and not scenario.data.has_embeddings:
            yield (
                f"{backbone.name} stays frozen as it was given: the learner trains only a layer of "
                f"{hidden:,} units on its embeddings. conv3, conv4 and resnet18 "
                "are trained whole"
            )
        if defaults.get("backbone.pretraining.loss") == "oml" != loss:
            yield f"the backbone is pretrained with the {loss} loss, not meta-trained for OML"
        if scenario.head != defaults.get("head", "nearest-mean"):
            name = plan.plugins.learner.name
            yield f"the head is pooled's and isolated's only; {name} has its own"

    def unused_options(self, plan: Plan) -> Iterator[tuple[tuple[str, ...], str]]:
        if not (plan.scenario.backbone.is_frozen or plan.scenario.data.has_embeddings):
            yield ("hidden",), "when the backbone itself is trained"

    def needed_message(self, run: ReadyRun) -> NeededMessage | None:
        if not isinstance(run.prepared, InitialModel):
            return None
        *_, tensors = run.prepared.model.pack(run.plan.plugins.codecs())
        return NeededMessage("model", sum(map(len, tensors)))
