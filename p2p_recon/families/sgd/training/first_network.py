"""From a scenario and its data to the network that every client starts with."""

from functools import partial
from typing import cast

import numpy as np

from p2p_recon.core.learner import Deployment
from p2p_recon.core.streams import derive_seed
from p2p_recon.data.backbones.device import seeded_everything
from p2p_recon.families.sgd.training import building
from p2p_recon.families.sgd.training.layers import Convert, Standardise
from p2p_recon.families.sgd.training.network import Network
from p2p_recon.families.sgd.training.optimiser import optimiser_of, own_rate
from p2p_recon.families.sgd.training.trial import TRIAL_EXAMPLES
from p2p_recon.migrations.earlier_defaults import EARLIER, earlier_optimiser


def network_of(deployment: Deployment) -> Network:
    """Build the model on some real training rows, with its loss and its optimiser."""
    dataset, options, scenario = deployment.dataset, deployment.options, deployment.scenario
    classes, rows = len(dataset.class_names), np.flatnonzero(~dataset.is_test)
    sample = rows[np.linspace(0, len(rows) - 1, TRIAL_EXAMPLES).astype(int)]
    with seeded_everything(derive_seed(scenario.seed, "model"), deployment.device):
        module = building.build_module(
            partial(building.new_model, options.model, options.hidden, classes),
            dataset.inputs[sample],
            classes,
            are_pixels=dataset.has_images,
            standardises=options.standardises,
            device=deployment.device,
        )
    if options.standardises:
        cast(Standardise, module.standardise).fit(dataset.inputs, rows, module[:-2])
    optimiser, rate = options.optimiser, options.learning_rate
    if scenario.began_with in EARLIER:
        optimiser = earlier_optimiser(optimiser, rate)
    elif scenario.learner.learning_rate is None:
        rate = own_rate(optimiser) or rate
    make, penalty = optimiser_of(optimiser, rate, options.momentum, options.weight_decay)
    notes, first = [], module[0]
    if isinstance(first, Convert) and first.reshapes_or_scales and not dataset.has_images:
        notes = [f"the model gets the inputs as {first.describe()}, since it refuses them as given"]
    return Network(
        module=module,
        classes=classes,
        parameters={
            name: each.shape for name, each in module.named_parameters() if each.requires_grad
        },
        resting=building.resting_layers(module),
        loss=building.loss_of(options.loss),
        optimiser=make,
        learning_rate=options.learning_rate,
        penalty=penalty,
        batch=options.batch,
        clients=scenario.clients.count,
        even_share=len(dataset.training_rows(field=True)) / scenario.clients.count,
        redraw=dataset.redraw,
        sample=(dataset.inputs[sample], dataset.labels[sample]),
        notes=tuple(notes),
    )
