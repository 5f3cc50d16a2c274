"""From `learner.model` to the network that every client starts with."""

import copy
import copyreg
import inspect
import io
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from p2p_recon.core.arrays import Arrays
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.learner import Deployment
from p2p_recon.core.parts import map_parts
from p2p_recon.core.streams import derive_seed
from p2p_recon.data.backbones.device import seeded_everything
from p2p_recon.data.space import Scaling
from p2p_recon.families.sgd.training.blame import blaming
from p2p_recon.families.sgd.training.layers import (
    AS_GIVEN,
    FLAT,
    Convert,
    OwnUnits,
    Scores,
    Standardise,
    as_tensor,
    layouts_of,
    scores_of,
    spread_if_taken,
)
from p2p_recon.families.sgd.training.network import TRIAL_EXAMPLES, Network
from p2p_recon.families.sgd.training.optimiser import optimiser_of, own_rate
from p2p_recon.families.sgd.training.targets import ModelTargets, SteadyRate
from p2p_recon.migrations.earlier_defaults import EARLIER
from p2p_recon.migrations.earlier_optimisers import earlier_optimiser

BUILT_IN_MODELS = None, "linear", "mlp"
_KEY = "learner.model"


def _fitted_module(deployment: Deployment, rows: NDArray[Any], classes: int) -> nn.Sequential:
    """Return the model for rows like these as `model`, after any `convert` and `standardise`.

    The model gets the rows as they are. Only pixels, and rows that it refuses, are converted.
    """
    options, are_pixels, refusals = deployment.options, deployment.dataset.has_images, []
    for layout, shape in layouts_of(rows.shape[1:]):
        model = new_model(options.model, options.hidden, classes, shape)
        spread_if_taken(model, inputs := as_tensor(rows))
        for convert in _conversions(inputs, model, layout, are_pixels):
            layers: dict[str, nn.Module] = {"convert": convert} if convert else {}
            if options.standardises:
                layers["standardise"] = Standardise(shape)
            module = nn.Sequential(OrderedDict(layers | {"model": model}))
            try:
                _check_scores(module, rows, deployment.dataset, deployment.device)
            except InputError as refusal:
                refusals.append(refusal)
            else:
                return module
    # An error about types would hide what no conversion mends.
    raise min(refusals, key=lambda refusal: "type" in str(refusal))


def _conversions(
    rows: Any, model: nn.Module, layout: int, are_pixels: bool
) -> Iterator[Convert | None]:
    """Yield what may be done to the rows, beginning with the least."""
    if not isinstance(rows, torch.Tensor):
        yield None  # Inputs of several parts stay as they are.
        return
    if not are_pixels:
        yield None if layout == AS_GIVEN else Convert(rows.dtype, layout=layout)
        if not rows.is_floating_point():
            yield Convert(torch.int64, layout=layout)
    is_double = any(each.dtype == torch.float64 for each in model.parameters())
    are_images = rows.dtype == torch.uint8 and rows.ndim > 2 and (are_pixels or layout != FLAT)
    yield Convert(torch.float64 if is_double else torch.float32, 255 if are_images else 1, layout)


def _check_scores(module: nn.Module, rows: NDArray[Any], dataset: Dataset, device: str) -> None:
    """Score some rows, which also gives lazy layers their shapes. Each layer keeps its mode."""
    modes = {layer: layer.training for layer in module.modules()}
    given = f"an input of the shape {list(rows.shape)}"
    if rows.dtype.names:
        given = f"the input {map_parts(lambda part: f'{part.dtype} {list(part.shape)}', rows)}"
    try:
        with torch.no_grad(), blaming(_KEY, given):
            scores = scores_of(module.to(device).eval()(as_tensor(rows, device)))
    finally:
        module.cpu().train()
        for layer, is_training in modes.items():
            layer.training = is_training
    width, shapes = dataset.outputs, [(len(rows), dataset.outputs)]
    wanted = f"a score for each of {width} classes"
    if dataset.task:
        wanted = f"a number for each target of data.task: {dataset.task.name}, which is {width}"
        shapes += [(1, len(rows))] if width == 1 else []  # The model has squeezed its one output.
    if scores.shape not in shapes:
        cause = f"for {len(rows)} inputs gives {list(scores.shape)}"
        raise InputError(f"must give {wanted}, but {cause}", key=_KEY)


def new_model(given: Any, hidden: int, classes: int, shape: tuple[int, ...]) -> nn.Module:
    """Make the model that `learner.model` names. A module that is given is copied."""
    width = math.prod(shape)
    if given in (None, "linear"):
        return nn.Sequential(nn.Flatten(), nn.Linear(width, classes))
    if given == "mlp":
        layers = nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, classes)
        return nn.Sequential(nn.Flatten(), *layers)
    with blaming(_KEY, "making the model"):
        if isinstance(given, nn.Module):
            model = copied(given)
        else:
            model = given(shape[0], classes) if _needs_arguments(given) else given()
    if not isinstance(model, nn.Module):
        raise InputError(f"must give an nn.Module, not {type(model).__name__}", key=_KEY)
    types = {each.dtype for each in model.parameters()}
    if any(each.is_complex for each in types):
        raise InputError("has complex parameters; keep them as torch.view_as_real", key=_KEY)
    return model.float() if types & {torch.float16, torch.bfloat16} else model


def _resting_layers(module: nn.Sequential) -> frozenset[str]:
    """Name the layers that the user has put in eval mode to keep them so.

    A model that is in eval mode as a whole has only been loaded or tested. Its frozen layers rest.
    """
    resting = set[nn.Module]()
    for layer in module[-1].modules():
        are_trained = [each.requires_grad for each in layer.parameters()]
        if module[-1].training and not layer.training:
            resting.add(layer)
        elif are_trained and not (layer.training or any(are_trained)):
            resting.update(layer.modules())
    return frozenset(name for name, layer in module.named_modules() if layer in resting)


def _own(given: Any, name: str) -> Any:
    """Return a user's loss or transform, or None if there is none."""
    if not callable(given):
        return None
    with blaming(f"learner.{name}", f"making the {name}"):
        return given() if isinstance(given, type) else copy.deepcopy(given)


def _needs_arguments(make: Callable[..., Any]) -> bool:
    try:
        inspect.signature(make).bind()
    except TypeError:
        return True
    return False


def copied(module: nn.Module) -> nn.Module:
    """Copy a module. A scripted one's copied parameters would stay joined to the original's."""
    module = copy.deepcopy(module)
    for parameter in module.parameters():
        if not parameter.is_leaf:
            parameter.detach_().requires_grad_()
    return module


def _pickled_script(module: torch.jit.ScriptModule) -> tuple[Callable[..., Any], tuple[bytes]]:
    return _loaded_script, (module.save_to_buffer(),)


def _loaded_script(content: bytes) -> Any:
    return torch.jit.load(io.BytesIO(content))  # type: ignore[no-untyped-call]


# Ray pickles the model for its actors, which torch alone refuses for a scripted one.
copyreg.pickle(torch.jit.RecursiveScriptModule, _pickled_script)  # type: ignore[attr-defined]
copyreg.pickle(torch.jit.TopLevelTracedModule, _pickled_script)  # type: ignore[attr-defined]


def restored_module(
    given: Any,
    hidden: int,
    shape: tuple[int, ...],
    classes: int,
    weights: Arrays,
    example: NDArray[Any] | None = None,
) -> nn.Sequential:
    """Build a finished run's model again, with a client's weights, to give float32 scores."""
    state = {name: torch.tensor(each) for name, each in weights.items()}
    layers: dict[str, nn.Module] = {}
    inputs = torch.zeros(2, *shape) if example is None else as_tensor(example)
    if (divisor := state.get("convert.divisor")) is not None:
        layers["convert"] = Convert(divisor.dtype, int(divisor), int(state["convert.layout"]))
        shape = tuple(layers["convert"](inputs).shape[1:])
    if "standardise.mean" in state:
        layers["standardise"] = standardise = Standardise(shape)
        standardise.whitening = state.get("standardise.whitening")
    with seeded_everything(0, "cpu"):
        layers |= {"model": new_model(given, hidden, classes, shape), "scores": Scores(classes)}
        layers |= {"own_units": OwnUnits(classes)} if "own_units.centre" in state else {}
        spread_if_taken(layers["model"], inputs)
        module = nn.Sequential(OrderedDict(layers)).cpu().eval()
        with torch.no_grad(), suppress(Exception):  # A model may refuse made-up rows.
            module(inputs)  # Lazy layers take shape.
    with blaming(_KEY, "loading the run's weights"):
        module.load_state_dict(state)
    return module


def _targets_for(
    module: nn.Sequential, deployment: Deployment, rows: NDArray[Any]
) -> ModelTargets | None:
    """A user's loss may depend on the targets' units, so only the task's own has them scaled."""
    dataset, options, scaling, rate = deployment.dataset, deployment.options, None, None
    if (task := dataset.task) is None or dataset.targets is None:
        return None
    if options.standardises and not callable(options.loss):
        scaling = Scaling.fit(dataset.targets[rows]) if task.has_units else None
        is_open = options.optimiser == "sgd" and deployment.scenario.learner.learning_rate is None
        if is_open and options.model in BUILT_IN_MODELS:
            # Least squares' answer is the same for whitened inputs, and SGD finds it far sooner.
            # Ridge regression's is not.
            is_linear = task.has_units and options.model != "mlp"
            if is_linear and not options.weight_decay and options.standardise == "auto":
                cast(Standardise, module.standardise).whiten(dataset.inputs, rows, module[:-2])
            rate = SteadyRate.fit(module, dataset.inputs[rows], task, options.learning_rate)
    is_double = any(each.dtype == torch.float64 for each in module.parameters())
    dtype = torch.float64 if is_double else torch.float32
    return ModelTargets(task, scaling, (dataset.outputs,), dtype, rate)


def network_of(deployment: Deployment) -> Network:
    """Build the model on some real training rows, with its loss and its optimiser."""
    dataset, options, scenario = deployment.dataset, deployment.options, deployment.scenario
    classes, rows = dataset.outputs, np.flatnonzero(~dataset.is_test)
    sample = rows[np.linspace(0, len(rows) - 1, TRIAL_EXAMPLES).astype(int)]
    if dataset.inputs.dtype.names and options.standardises:
        cause = "can't be true for inputs of several parts"
        raise InputError(cause, key="learner.options.standardise")
    with seeded_everything(derive_seed(scenario.seed, "model"), deployment.device):
        module = _fitted_module(deployment, dataset.inputs[sample], classes)
    if options.standardises:
        cast(Standardise, module.standardise).fit(dataset.inputs, rows, module[:-2])
    optimiser, rate = options.optimiser, options.learning_rate
    if scenario.began_with in EARLIER:
        optimiser = earlier_optimiser(optimiser, rate)
    elif scenario.learner.learning_rate is None:
        rate = own_rate(optimiser) or rate
    make, penalty = optimiser_of(
        optimiser,
        rate,
        options.momentum,
        options.weight_decay,
        is_scheduled=options.scheduler is not None,
    )
    notes, first = [], module[0]
    if isinstance(first, Convert) and first.reshapes_or_scales and not dataset.has_images:
        notes = [f"the model gets the inputs as {first.describe()}, since it refuses them as given"]
    targets = _targets_for(module, deployment, rows)
    if "standardise.whitening" in module.state_dict():
        notes.append(
            "the features are whitened with all the training rows' covariance, for no bytes; "
            "learner.options.standardise: true only scales them"
        )
    if targets and targets.rate and (steady := targets.rate.at(options.batch)) != rate:
        notes.append(f"learner.learning_rate is {steady:.2g} here, to suit the inputs and targets")
    trained = {name: each.shape for name, each in module.named_parameters() if each.requires_grad}
    return Network(
        module=module,
        classes=classes,
        parameters=trained,
        resting=_resting_layers(module),
        loss=_own(options.loss, "loss"),
        targets=targets,
        transform=_own(options.transform, "transform"),
        optimiser=make,
        scheduler=options.scheduler,
        max_grad_norm=options.max_grad_norm,
        learning_rate=options.learning_rate,
        penalty=penalty,
        batch=options.batch,
        clients=scenario.clients.count,
        even_share=len(dataset.training_rows(field=True)) / scenario.clients.count,
        redraw=dataset.redraw,
        sample=(
            dataset.inputs[sample],
            (dataset.labels if dataset.targets is None else dataset.targets)[sample],
        ),
        notes=tuple(notes),
    )
