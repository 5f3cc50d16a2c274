"""One run, from a scenario to its record.

The quick checks come first, so that a bad graph, file or GPU request is refused before pretraining.
"""

import math
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

from p2p_recon.basics.machine import rare_collections
from p2p_recon.basics.progress import Progress
from p2p_recon.basics.wording import counted
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.sources import load_dataset
from p2p_recon.engine.clocks import Ending, run_lockstep, run_virtual, run_wall
from p2p_recon.engine.examiner import Tally
from p2p_recon.engine.layout import Layout
from p2p_recon.engine.local_fleet import local_fleet
from p2p_recon.engine.specs import host_specs
from p2p_recon.engine.worker import Fleet, Shared, Worker, call_all
from p2p_recon.gossip.peer import Peer
from p2p_recon.gossip.protocols import loaded_protocol
from p2p_recon.gradient.outfit import make_outfit
from p2p_recon.network.generators import expected_links
from p2p_recon.planning.equipment import Equipment, check_embeddings, equip, fit_space
from p2p_recon.planning.learners import peer_class
from p2p_recon.planning.notes import plan_notes, slow_link_notes
from p2p_recon.planning.plan import Cast, Plan, make_cast, make_plan
from p2p_recon.results.ascent import Ascent
from p2p_recon.results.outcome import Outcome
from p2p_recon.results.record import Record
from p2p_recon.results.recording import make_record
from p2p_recon.results.references import References
from p2p_recon.scenario.loading import Draft
from p2p_recon.scenario.schema import Scenario
from p2p_recon.scenario.units import SECOND_US, format_bytes
from p2p_recon.simulation.memory import check_memory

_QUICK_GRAPH_NODES = 10_000
"""A larger graph takes a while to generate, so memory is checked before that too."""
_WORTH_THREADS = 2_000_000
"""Numbers in the test set. With fewer, BLAS's threads spend more on waiting than they save."""


def simulate(draft: Draft, progress: Progress, started: float) -> Record:
    scenario = draft.with_files_found()
    folders = draft.folder, draft.folder / "inputs"
    with rare_collections():
        with draft.locating(), loaded_protocol(scenario.gossip.protocol, folders) as code:
            cast, dataset = _cast_and_data(scenario, code.kind)
            outcome = carry_out(make_plan(cast, dataset), dataset, progress)
        return make_record(outcome, code.sources, started)


def _cast_and_data(scenario: Scenario, protocol: type[Peer]) -> tuple[Cast, Dataset]:
    dataset, count = None, scenario.clients.count
    if scenario.topology.generator and count > _QUICK_GRAPH_NODES:
        dataset, peer = load_dataset(scenario.data), peer_class(scenario, protocol)
        links = count if peer.aggregator else expected_links(scenario.topology, count)
        check_memory(scenario, peer, dataset, links)
    cast = make_cast(scenario, protocol)
    dataset = dataset or load_dataset(scenario.data)
    check_memory(cast.scenario, cast.protocol, dataset, cast.wiring.graph.number_of_edges())
    return cast, dataset


def carry_out(
    plan: Plan, dataset: Dataset, progress: Progress, equipment: Equipment | None = None
) -> Outcome:
    scenario, notes = plan.scenario, plan_notes(plan, dataset)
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
        fleet, layout = _open_fleet(stack, plan, dataset, progress)
        equipment = equipment or equip(scenario, dataset, progress)
        check_embeddings(scenario, dataset, equipment.embeddings)
        if scenario.backbone.is_frozen and plan.protocol.takes_images:
            dataset = replace(dataset, inputs=equipment.embeddings)
        space = fit_space(scenario, dataset, equipment.embeddings)
        vectors = space(equipment.embeddings)
        if dataset.is_test.sum() * vectors.shape[1] < _WORTH_THREADS:
            stack.enter_context(threadpool_limits(1, "blas"))
        references = References(plan, dataset, vectors, space)
        ascent = Ascent(references, plan, len(fleet))
        shared = _shared(plan, layout, dataset, equipment, references)
        for note in slow_link_notes(plan, shared.outfit):
            notes.append(note)
            progress.note(f"Note: {note}")
        by_row = shared.embeddings is not None
        specs = host_specs(plan, layout.hosts, dataset, references.dimension, by_row=by_row)
        actors = fleet.load(specs, shared)
        progress.note(_describe_actors(plan, layout, actors[0], dataset.has_images))

        started = time.monotonic()
        ending = _run_clock(fleet, plan, layout, ascent, progress)
        if (ending.worst_lag_us or 0) > scenario.gossip.every_us:
            notes.append(
                "events ran more than one gossip.every late, so regret and bytes reflect "
                "this machine as much as the protocol; lower runtime.speed"
            )
            progress.note(f"Note: {notes[-1]}")
        if plan.missions_cut:
            ending = ending._replace(time_us=plan.until_us)
        hosts = call_all(fleet, Worker.result, ending.time_us)
        simulate_s = time.monotonic() - started
    for host in hosts:
        for tally in host.tallies:
            ascent.add(tally)
    return Outcome(
        plan,
        dataset,
        equipment.weights,
        references,
        ascent,
        ending,
        hosts,
        actors,
        notes,
        simulate_s,
    )


def _open_fleet(
    stack: ExitStack, plan: Plan, dataset: Dataset, progress: Progress
) -> tuple[Fleet, Layout]:
    if plan.scenario.runtime.engine == "local":
        return stack.enter_context(
            local_fleet(plan, has_images=dataset.has_images or plan.protocol.takes_images)
        )
    from p2p_recon.engine.ray_fleet import ray_fleet
    from p2p_recon.engine.ray_session import ray_session

    progress.note(f"Using {stack.enter_context(ray_session())}")
    return stack.enter_context(ray_fleet(plan))


def _shared(
    plan: Plan, layout: Layout, dataset: Dataset, equipment: Equipment, references: References
) -> Shared:
    scenario, (_, weights, joint_weights) = plan.scenario, equipment
    shared = Shared(layout.host_of(), references.exam, None)
    if plan.protocol.takes_images:
        start = joint_weights if joint_weights and scenario.learner.name == "upper" else weights
        return replace(shared, outfit=make_outfit(scenario, dataset, start))
    if weights is None or not layout.runs_networks(plan):
        return replace(shared, embeddings=references.vectors)
    return replace(shared, backbone=(scenario.backbone, weights, references.space))


def _run_clock(
    fleet: Fleet, plan: Plan, layout: Layout, ascent: Ascent, progress: Progress
) -> Ending:
    with progress.bar("Simulating") as update:

        def observe(time_us: int, tallies: list[Tally]) -> None:
            for tally in tallies:
                ascent.add(tally)
            status = f"{time_us / SECOND_US:,.1f} s"
            if ascent.points and not math.isnan((point := ascent.points[-1]).accuracy_mean):
                status += f": {point.accuracy_mean:.1%}, pooled {point.accuracy_pooled:.1%}"
                status += f", {format_bytes(point.bytes_per_client)} a client"
            update(min(0.99, time_us / max(1, plan.last_planned_us)), status)

        if plan.scenario.runtime.clock == "wall":
            return run_wall(fleet, plan, observe)
        run = run_lockstep if layout.runs_in_lockstep(plan) else run_virtual
        return run(fleet, plan, observe, layout.lookahead_us(plan))


def _describe_actors(plan: Plan, layout: Layout, first: dict[str, Any], has_images: bool) -> str:
    runtime = plan.scenario.runtime
    if runtime.engine == "local":
        text = "Clients run in this process"
    else:
        text = counted(layout.client_hosts, "client actor")
        if layout.client_hosts < plan.clients:
            text += f", shared by {plan.clients:,} clients"
        text += " and an aggregator" if plan.aggregator is not None else ""
    if plan.protocol.takes_images:
        text += ", each with a network of its own"
    elif has_images:
        embeds = layout.runs_networks(plan)
        text += ", embedding their own images" if embeds else ", on cached embeddings"
    text += (
        f", with {first['gpu_fraction']:g} GPU each" if first["gpu_fraction"] else ", with no GPU"
    )
    if first["gpu_fraction"] and first["device"] == "cpu":
        text += " (torch finds no CUDA device, so they embed on the CPU)"
    return f"{text}, on the {runtime.clock} clock"
