"""One run, from a scenario to its record.

The quick checks come first, so that a bad graph, file or GPU request is refused before pretraining.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.basics.machine import blas_threads, rare_collections, usable_cores
from p2p_recon.basics.progress import Progress
from p2p_recon.basics.wording import counted
from p2p_recon.data.dataset import Dataset
from p2p_recon.engine.layout import Layout
from p2p_recon.engine.local_fleet import local_fleet
from p2p_recon.engine.specs import host_specs
from p2p_recon.engine.systems import engine_here
from p2p_recon.engine.worker import Fleet, Shared
from p2p_recon.gossip.peer import Peer
from p2p_recon.gossip.protocols import loaded_protocol
from p2p_recon.gradient.outfit import make_outfit
from p2p_recon.network.generators import expected_links
from p2p_recon.planning.equipment import Equipment, check_embeddings, equip, fit_space, load_data
from p2p_recon.planning.learners import peer_class
from p2p_recon.planning.notes import early_spending_notes, plan_notes, slow_link_notes
from p2p_recon.planning.plan import Cast, Plan, make_cast, make_plan
from p2p_recon.planning.privacy import Gate, epsilon
from p2p_recon.planning.sightings import Sightings, check_range, sightings_of
from p2p_recon.planning.tampering import tampered
from p2p_recon.results.folder import inputs_already_in
from p2p_recon.results.outcome import Outcome
from p2p_recon.results.record import Record
from p2p_recon.results.recording import make_record, scenario_to_store
from p2p_recon.results.references import References
from p2p_recon.scenario.loading import Change, Draft
from p2p_recon.scenario.schema import Scenario
from p2p_recon.simulation.checkpoint import Checkpoint
from p2p_recon.simulation.digests import input_digests
from p2p_recon.simulation.driving import Driver
from p2p_recon.simulation.keeper import Keeper
from p2p_recon.simulation.memory import check_memory

_QUICK_GRAPH_NODES = 10_000
"""A larger graph takes a while to generate, so memory is checked before that too."""
_WORTH_THREADS = 2_000_000
"""Numbers in the test set. With fewer, BLAS's threads spend more on waiting than they save."""


def simulate(
    draft: Draft, progress: Progress, started: float, keeper: Keeper | None = None
) -> Record:
    if engine_here(draft.checked().runtime.engine, progress) == "local":
        draft = draft.with_changes([Change("runtime.engine", "local")])
    with rare_collections():
        with planned(draft) as (plan, dataset, sources):
            digests = input_digests(plan, dataset, sources)
            stored = scenario_to_store(plan, sources)
            if keeper and keeper.folder:
                keeper.note_inputs(plan, digests)
                inputs_already_in(keeper.folder, stored.inputs)  # A clash is told before the run.
            outcome = carry_out(plan, dataset, progress, keeper=keeper)
        return make_record(outcome, stored, digests, started)


@contextmanager
def planned(draft: Draft) -> Iterator[tuple[Plan, Dataset, dict[str, bytes]]]:
    """And the files of a user's protocol, which stays loaded while this is open."""
    scenario, folders = draft.with_files_found(), (draft.folder, draft.folder / "inputs")
    with draft.locating(), loaded_protocol(scenario.gossip.protocol, folders) as code:
        cast, dataset = _cast_and_data(scenario, code.kind)
        yield make_plan(cast, dataset), dataset, code.sources


def _cast_and_data(scenario: Scenario, protocol: type[Peer]) -> tuple[Cast, Dataset]:
    dataset, count = None, scenario.clients.count
    if scenario.topology.generator and count > _QUICK_GRAPH_NODES:
        dataset, peer = load_data(scenario), peer_class(scenario, protocol)
        links = count if peer.aggregator else expected_links(scenario.topology, count)
        check_memory(scenario, peer, dataset, links)
    cast = make_cast(scenario, protocol)
    dataset = dataset or load_data(scenario)
    check_memory(cast.scenario, cast.protocol, dataset, cast.wiring.graph.number_of_edges())
    return cast, dataset


def carry_out(
    plan: Plan,
    dataset: Dataset,
    progress: Progress,
    equipment: Equipment | None = None,
    keeper: Keeper | None = None,
) -> Outcome:
    keeper = keeper or Keeper(Checkpoint({}, ""), None, progress)
    epsilon(plan.scenario.privacy, 0)  # Its accountant may not be installed.
    scenario, notes = plan.scenario, plan_notes(plan, dataset) + keeper.notes
    held = f"{dataset.base_classes} base and {dataset.field_classes} field classes"
    if plan.course:
        held = f"{dataset.field_classes} classes in {', '.join(dataset.domain_names)}"
    progress.note(
        f"{dataset.title}: {held}; "
        f"{counted(len(plan.missions), 'mission')} for {counted(plan.clients, 'client')}"
    )
    for note in notes:
        progress.note(f"Note: {note}")
    with ExitStack() as stack:
        fleet, layout = _open_fleet(stack, plan, keeper.layout(plan), dataset, progress)
        equipment = equipment or equip(scenario, dataset, progress, keeper.weights())
        keeper.note_weights(equipment.weights)
        check_embeddings(scenario, dataset, equipment.embeddings)
        if scenario.backbone.is_frozen and plan.protocol.takes_images:
            dataset = replace(dataset, inputs=equipment.embeddings)
        space = fit_space(scenario, dataset, equipment.embeddings)
        vectors = space(equipment.embeddings)
        is_large = dataset.is_test.sum() * vectors.shape[1] >= _WORTH_THREADS
        stack.enter_context(blas_threads(usable_cores() if is_large else 1))
        references = References(plan, dataset, vectors, space)
        shared = _shared(plan, layout, dataset, equipment, references)
        for note in slow_link_notes(plan, shared.outfit):
            notes.append(note)
            progress.note(f"Note: {note}")
        sightings, privacy = _sightings(plan, dataset, vectors, shared)
        specs = host_specs(plan, layout.hosts, dataset, references.dimension, sightings)
        driver = Driver(fleet, plan, layout, references, keeper, progress)
        ascent, ending, hosts, actors, simulate_s = driver.drive(specs, shared, dataset.has_images)
    spending = [(point.time, point.bytes_per_client) for point in ascent.points]
    late_notes = early_spending_notes(plan, dataset.floor_bytes(references.dimension), spending)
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
        equipment.weights,
        references,
        ascent,
        ending,
        hosts,
        actors,
        notes + late_notes,
        simulate_s,
        privacy,
        keeper.latest.recoveries,
    )


def _sightings(
    plan: Plan, dataset: Dataset, vectors: Floats, shared: Shared
) -> tuple[Sightings, dict[str, Any] | None]:
    """And the summary's `privacy`."""
    inputs = dataset.inputs if shared.embeddings is None else np.arange(len(vectors))
    sightings = sightings_of(plan, dataset, vectors if plan.changes_vectors else inputs)
    sightings = tampered(sightings, plan, dataset.field_classes, vectors)
    privacy = None
    if plan.scenario.privacy.is_on:
        gate = Gate(plan, vectors[dataset.training_rows(field=False)])
        sightings, privacy = gate.released(sightings), gate.summary()
    if plan.changes_vectors:
        check_range(sightings, plan.scenario.gossip.codec)
    return sightings, privacy


def _open_fleet(
    stack: ExitStack, plan: Plan, layout: Layout | None, dataset: Dataset, progress: Progress
) -> tuple[Fleet, Layout]:
    if plan.scenario.runtime.engine == "local":
        return stack.enter_context(
            local_fleet(plan, layout, has_images=dataset.has_images or plan.protocol.takes_images)
        )
    from p2p_recon.engine.ray_fleet import ray_fleet
    from p2p_recon.engine.ray_session import ray_session

    progress.note(f"Using {stack.enter_context(ray_session())}")
    return stack.enter_context(ray_fleet(plan, layout, progress))


def _shared(
    plan: Plan, layout: Layout, dataset: Dataset, equipment: Equipment, references: References
) -> Shared:
    scenario, (_, weights, joint_weights) = plan.scenario, equipment
    shared = Shared(layout.host_of(), references.exam, None)
    if plan.protocol.takes_images:
        start = joint_weights if joint_weights and scenario.learner.name == "upper" else weights
        return replace(shared, outfit=make_outfit(scenario, dataset, start))
    if plan.changes_vectors:
        return shared
    if weights is None or not layout.runs_networks(plan):
        return replace(shared, embeddings=references.vectors)
    return replace(shared, backbone=(scenario.backbone, weights, references.space))
