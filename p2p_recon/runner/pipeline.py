"""One run, from a scenario to its record: plan it, prepare its assets, simulate it, and record it.

The quick checks come first, so that a bad graph, file or GPU request is refused before pretraining.
"""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.errors import InputError
from p2p_recon.core.learner import Deployment
from p2p_recon.core.machine import (
    blas_threads,
    can_keep_ray_private,
    rare_collections,
    usable_cores,
)
from p2p_recon.core.plugins import naming_plugins
from p2p_recon.core.progress import Progress
from p2p_recon.core.units import counted
from p2p_recon.core.workload import Dataset
from p2p_recon.data.backbones.hardware import has_gpu
from p2p_recon.data.sources import load_dataset, resplit
from p2p_recon.data.space import fit_space
from p2p_recon.engine.fleet import Fleet, Layout, Shared, local_fleet
from p2p_recon.engine.plan import (
    MissionInputs,
    Plan,
    ResolvedScenario,
    make_plan,
    mission_inputs_of,
    resolve,
)
from p2p_recon.engine.slot import host_specs
from p2p_recon.engine.tampering import check_range, tampered
from p2p_recon.families.prototypes.privacy import GaussianMechanism, epsilon, opaque_ids
from p2p_recon.families.prototypes.table import Space
from p2p_recon.families.references import References, TrainedReferences
from p2p_recon.network.topology import expected_links
from p2p_recon.results.folder import inputs_already_in
from p2p_recon.results.record import Record
from p2p_recon.results.trace_files import Spool
from p2p_recon.runner.beat_notes import beat_notes
from p2p_recon.runner.checkpoint import Checkpoint, CheckpointManager, Driver, input_digests
from p2p_recon.runner.deliverable import check_deliverable
from p2p_recon.runner.notes import (
    check_memory,
    early_spending_notes,
    model_notes,
    plan_notes,
)
from p2p_recon.runner.outcome import Ascent, Outcome
from p2p_recon.runner.recording import make_record, scenario_to_store
from p2p_recon.scenario.data import PYTHON
from p2p_recon.scenario.loading import Loaded, RawScenario, replace_key
from p2p_recon.scenario.schema import Scenario


def engine_here(asked: str, progress: Progress) -> str:
    """Return the engine to use. If Ray can't be private, it needs a cluster or open session."""
    if asked == "local" or can_keep_ray_private():
        return asked
    is_open = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if is_open or os.environ.get("RAY_ADDRESS", "") not in ("", "local"):
        return asked
    progress.note(
        "Note: a private Ray is kept from the network only on Linux and macOS, "
        "so this runs with runtime.engine: local, which gives the same results"
    )
    return "local"


class PretrainedAssets(NamedTuple):
    """These assets are made before deployment, and shared by a sweep's cells that can use them."""

    embeddings: Floats
    """This is the driver's own embedding of every row."""
    weights: Arrays | None = None
    joint_weights: Arrays | None = None
    """These are the weights from all classes, for a learner that asks for those."""


def load_data(scenario: Scenario) -> Dataset:
    """Load the data set, with its images as the backbone takes them."""
    data, backbone = scenario.data, scenario.backbone
    if data.inputs == "tensors" and backbone.name.startswith(PYTHON):
        from p2p_recon.data.backbones.own_module import embedded

        return embedded(load_dataset(data), backbone, _drivers_device(scenario))
    if not scenario.uses_library_preprocessing:
        return load_dataset(data)
    from p2p_recon.data.backbones.preprocessing import find_preprocessing, resizing_of

    preprocessing = find_preprocessing(backbone, data.image_size)
    resizing = resizing_of(preprocessing)
    dataset = load_dataset(data, resizing)
    notes = dataset.notes
    if not data.has_image_files and (side := dataset.inputs.shape[-1]) < resizing.width:
        notes += (
            f"images of {side} pixels are enlarged to the {resizing.width} that {backbone.name} "
            "takes; backbone.preprocessing: square leaves them as they are, which is quicker",
        )
    return replace(
        dataset, preprocessing=preprocessing, awaits_resizing=not data.has_image_files, notes=notes
    )


def make_assets(
    resolved: ResolvedScenario, dataset: Dataset, progress: Progress, weights: Arrays | None = None
) -> PretrainedAssets:
    """Pretrain or load the backbone, and embed every row. A resumed run gives its `weights`."""
    if not dataset.has_images:
        return PretrainedAssets(dataset.flattened())
    if resolved.takes_pixels:
        # Nothing reads these. Their length keeps the floor what it is for prototypes.
        shape = len(dataset.labels), max(1, dataset.dimension(resolved.scenario.backbone))
        return PretrainedAssets(np.broadcast_to(np.float32(0), shape))
    from p2p_recon.data.backbones.preparation import embed_all, pretrained_weights

    device, backbone, joint = _drivers_device(resolved.scenario), resolved.scenario.backbone, None
    if backbone.is_frozen:
        progress.note(f"Loading {backbone.weights or backbone.name}...")
    weights = weights or pretrained_weights(dataset, backbone, device, progress)
    if resolved.learner.pretrains_on_all_classes:
        joint = pretrained_weights(dataset, backbone, device, progress, joint=True)
    embeddings = embed_all(dataset, backbone, weights, device, progress)
    if device == "cuda":
        from p2p_recon.data.backbones.device import release_gpu_memory

        release_gpu_memory()
    return PretrainedAssets(embeddings, weights, joint)


def _drivers_device(scenario: Scenario) -> str:
    return "cuda" if scenario.clients.gpu_fraction != 0 and has_gpu() else "cpu"


def check_embeddings(resolved: ResolvedScenario, dataset: Dataset, embeddings: Floats) -> None:
    """Refuse a projection, a head or a codec that doesn't suit the embeddings."""
    scenario = resolved.scenario
    gossip, base = scenario.gossip, dataset.training_rows(field=False)
    most = min(embeddings.shape[1], max(0, len(base) - 1))
    if gossip.projection is not None and gossip.projection > most:
        raise InputError(
            f"is {gossip.projection}, but {counted(len(base), 'base example')} of "
            f"{counted(embeddings.shape[1], 'number')} allow at most {most:,}",
            key="gossip.projection",
        )
    head = resolved.plugins.head
    dimension = gossip.projection or embeddings.shape[1]
    if problem := head.kind.data_problem(dataset.labels[base], dimension):
        raise InputError(f"{head.name} {problem}", key="head")
    if gossip.codec == "float16" and not resolved.plugins.give("gradients"):
        vectors = fit_space(scenario, dataset, embeddings, scales=True)(embeddings)
        largest, limits = float(np.abs(vectors).max()), np.finfo(np.float16)
        if not float(limits.smallest_normal) <= largest <= float(limits.max):
            cause = f"float16 can't hold embeddings that reach {largest:.3g}; int8 scales itself"
            raise InputError(cause, key="gossip.codec")


_QUICK_GRAPH_NODES = 10_000
"""A larger graph takes a while to generate, so memory is checked before that too."""
_WORTH_THREADS = 2_000_000
"""With fewer numbers than this in the test set, BLAS's threads cost more than they save."""


def simulate(
    raw: RawScenario,
    loaded: Loaded,
    progress: Progress,
    started: float,
    checkpoints: CheckpointManager | None = None,
) -> Record:
    engine = engine_here(loaded.scenario.runtime.engine, progress)
    loaded = loaded._replace(scenario=replace_key(loaded.scenario, "runtime.engine", engine))
    with rare_collections(), raw.locating(), naming_plugins():
        plan, dataset = planned(loaded)
        digests = input_digests(plan, dataset, loaded.sources)
        stored = scenario_to_store(plan, loaded.sources)
        dataset = replace(dataset, notes=dataset.notes + stored.notes)
        if checkpoints and checkpoints.folder:
            checkpoints.note_inputs(plan, digests)
            inputs_already_in(checkpoints.folder, stored.inputs)  # A clash is told before the run.
        outcome = execute(plan, dataset, progress, checkpoints=checkpoints)
        return make_record(outcome, stored, digests, started)


def planned(loaded: Loaded) -> tuple[Plan, Dataset]:
    scenario, plugins, _ = loaded
    dataset, count = None, scenario.clients.count
    if scenario.topology.generator and count > _QUICK_GRAPH_NODES:
        is_star, dataset = plugins.protocol.kind.aggregator, load_data(scenario)
        links = count if is_star else expected_links(scenario.topology, count)
        check_memory(scenario, plugins, dataset, links)
    resolved = resolve(scenario, plugins)
    dataset = dataset or load_data(scenario)
    check_memory(resolved.scenario, plugins, dataset, resolved.topology.graph.number_of_edges())
    dataset = resplit(dataset, scenario)
    return make_plan(resolved, dataset), dataset


def execute(
    plan: Plan,
    dataset: Dataset,
    progress: Progress,
    assets: PretrainedAssets | None = None,
    checkpoints: CheckpointManager | None = None,
) -> Outcome:
    checkpoints = checkpoints or CheckpointManager(Checkpoint({}, ""), None, progress)
    if plan.scenario.privacy.noise:
        epsilon(plan.scenario.privacy, 0)  # Its accountant may not be installed.
    scenario, notes = plan.scenario, plan_notes(plan, dataset) + checkpoints.notes
    input_shape = list(dataset.inputs.shape[1:])
    held = f"{dataset.base_classes} base and {dataset.field_classes} field classes"
    if plan.schedule:
        held = f"{dataset.field_classes} classes in {', '.join(dataset.domain_names)}"
    progress.note(
        f"{dataset.title}: {held}; "
        f"{counted(len(plan.missions), 'mission')} for {counted(plan.clients, 'client')}"
    )
    for note in notes:
        progress.note(f"Note: {note}")
    with ExitStack() as stack:
        has_images = dataset.has_images and not checkpoints.latest.names_rows
        fleet, layout = _open_fleet(stack, plan, checkpoints.layout(plan), has_images, progress)
        assets = assets or make_assets(plan, dataset, progress, checkpoints.weights())
        checkpoints.note_weights(assets.weights)
        check_embeddings(plan, dataset, assets.embeddings)
        if plan.takes_embeddings and plan.learner.takes_images:
            dataset = replace(dataset, inputs=assets.embeddings, redraw=None)
        scales = not plan.plugins.give("gradients")
        space = fit_space(scenario, dataset, assets.embeddings, scales=scales)
        if space.scaling and plan.learner.takes_images:
            dataset = replace(dataset, inputs=space.scaling(dataset.inputs))
        vectors = space(assets.embeddings)
        is_large = dataset.is_test.sum() * vectors.shape[1] >= _WORTH_THREADS
        stack.enter_context(blas_threads(usable_cores() if is_large else 1))
        start = assets.joint_weights if plan.learner.pretrains_on_all_classes else assets.weights
        options = plan.plugins.learner.options
        device = _drivers_device(scenario) if plan.plugins.give("gradients") else "cpu"
        prepared = plan.learner.prepare(
            Deployment(dataset, vectors, start, options, scenario, device)
        )
        plan = plan.with_model(prepared)
        check_deliverable(plan, dataset, prepared, vectors.shape[1])
        references = _references(plan, dataset, vectors, space, prepared)
        embeds = fleet.has_gpu and layout.runs_networks(plan, has_images)
        shared = _shared(plan, layout, assets.weights if embeds else None, references, prepared)
        checkpoints.note_shared(shared)
        for note in beat_notes(plan) + model_notes(
            plan, prepared, has_folder=checkpoints.is_lasting
        ):
            notes.append(note)
            progress.note(f"Note: {note}")
        inputs_of, privacy = _mission_inputs(plan, dataset, vectors, shared)
        specs = host_specs(plan, layout.hosts, dataset, references.dimension, inputs_of)
        spool = Spool(checkpoints.folder) if scenario.evaluation.trace else None
        driver = Driver(fleet, plan, layout, references, checkpoints, progress, spool)
        ascent, ending, hosts, actors, simulate_s = driver.drive(specs, shared, dataset.has_images)
    spending = [(point.time, point.bytes_per_client) for point in ascent.points]
    late_notes = early_spending_notes(plan, dataset.floor_bytes(references.dimension), spending)
    late_notes += _divergence_notes(ascent, references)
    would_send = "budget" not in plan.protocol.ignores
    if plan.training_end_us and would_send and not ascent.points[-1].bytes:
        late_notes.append(
            "no model was sent: that needs a beat within learner.rounds at which a client has a "
            "link, has ended its training, and has the budget"
        )
    if (ending.worst_lag_us or 0) > plan.every_us:
        late_notes.append(
            "events ran more than one gossip.every late, so regret and bytes reflect "
            "this machine as much as the protocol; lower runtime.speed"
        )
    for note in late_notes:
        progress.note(f"Note: {note}")
    return Outcome(
        plan,
        dataset,
        assets.weights,
        references,
        ascent,
        ending,
        hosts,
        actors,
        notes + late_notes,
        simulate_s,
        privacy,
        checkpoints.latest.recoveries,
        input_shape,
        spool,
    )


def _mission_inputs(
    plan: Plan, dataset: Dataset, vectors: Floats, shared: Shared
) -> tuple[MissionInputs, dict[str, Any] | None]:
    """Return each client's mission inputs, after faults and privacy, and `privacy`'s summary."""
    inputs = dataset.inputs if shared.embeddings is None else np.arange(len(vectors))
    named = dataset
    if plan.scenario.privacy.is_on:
        named = replace(dataset, ids=opaque_ids(dataset, plan.scenario))
    inputs_of = mission_inputs_of(plan, named, vectors if plan.changes_vectors else inputs)
    if plan.scenario.faults:
        inputs_of = tampered(inputs_of, plan, dataset.field_classes, vectors)
    privacy = None
    if plan.scenario.privacy.is_on:
        base = vectors[dataset.training_rows(field=False)]
        mechanism = GaussianMechanism(plan, base, dataset.digest)
        inputs_of, privacy = mechanism.released(inputs_of), mechanism.summary()
    if plan.changes_vectors:
        check_range(inputs_of, plan.scenario.gossip.codec)
    return inputs_of, privacy


def _open_fleet(
    stack: ExitStack, plan: Plan, layout: Layout | None, has_images: bool, progress: Progress
) -> tuple[Fleet, Layout]:
    if plan.scenario.runtime.engine == "local":
        return stack.enter_context(local_fleet(plan, layout, has_images=has_images))
    from p2p_recon.engine.ray.actors import ray_fleet
    from p2p_recon.engine.ray.session import ray_session

    progress.note(f"Using {stack.enter_context(ray_session())}")
    return stack.enter_context(ray_fleet(plan, layout, progress, has_images=has_images))


def _references(
    plan: Plan, dataset: Dataset, vectors: Floats, space: Space, prepared: Any
) -> References:
    if not plan.plugins.give("gradients"):
        return References(plan, dataset, vectors, space)
    device = _drivers_device(plan.scenario)
    return TrainedReferences(plan, dataset, vectors, space, prepared, device)


def _divergence_notes(ascent: Ascent, references: References) -> list[str]:
    if not isinstance(references, TrainedReferences):
        return []
    notes = ["pooled diverged, so there is no regret"] if references.has_diverged else []
    counts = [int(row["clients_diverged"]) for row in ascent.measures]
    if counts[-1]:
        first = next(point for point, count in zip(ascent.points, counts, strict=True) if count)
        notes.append(
            f"training diverged by {first.time:,.1f} s. At the end that holds for "
            f"{counted(counts[-1], 'client')}; try a lower learner.learning_rate"
        )
    return notes


def _shared(
    plan: Plan, layout: Layout, weights: Arrays | None, references: References, prepared: Any
) -> Shared:
    """Gather what all Hosts get. They embed for themselves only if they are given `weights`."""
    shared = Shared(layout.host_of(), references.test_set, None, None, prepared)
    if plan.learner.takes_images or plan.changes_vectors:
        return shared
    if weights is None:
        return replace(shared, embeddings=references.vectors)
    return replace(shared, backbone=(plan.scenario.backbone, weights, references.space))
