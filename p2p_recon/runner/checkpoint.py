"""Running a fleet to its end, with a checkpoint now and then, and a rollback if an actor dies.

An unfinished run is one file, checkpoint.msgpack, which docs/checkpoints.md describes.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import safetensors.numpy
import xxhash

from p2p_recon.core.arrays import Arrays
from p2p_recon.core.errors import InputError, RunError
from p2p_recon.core.files import replacing
from p2p_recon.core.plugins import KINDS, LEARNERS, PROTOCOLS, name_of
from p2p_recon.core.progress import Progress, Update
from p2p_recon.core.scoring import Score
from p2p_recon.core.streams import digest
from p2p_recon.core.units import SECOND_US, counted, format_bytes
from p2p_recon.core.workload import Dataset
from p2p_recon.data.archives import digest_of_files
from p2p_recon.engine.evaluator import PartialMetrics
from p2p_recon.engine.fleet import (
    ActorDiedError,
    Ending,
    Fleet,
    Layout,
    Shared,
    Worker,
    call_all,
    run_lockstep,
    run_virtual,
    run_wall,
)
from p2p_recon.engine.host import HostResult, Report
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.slot import HostSpec
from p2p_recon.families.references import References
from p2p_recon.families.sgd.interface import WeightSpread
from p2p_recon.results.folder import CHECKPOINT, write_attachments
from p2p_recon.results.record import BACKBONE
from p2p_recon.results.trace_files import Spool
from p2p_recon.runner.outcome import Ascent
from p2p_recon.scenario.fields import as_list, setting_at
from p2p_recon.scenario.plugins import names_a_module
from p2p_recon.scenario.schema import CODE_KEYS

CHECKPOINT_FORMAT = 2
"""This version covers the `Saved` attributes of every built-in class.

tests/stored has format 1 checkpoints of each protocol and learner, which must go on resuming.
"""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds an unfinished run. With no snapshots, it only names a folder's run."""

    keys: dict[str, Any]
    """These are the scenario's keys, less any objects from Python."""

    folder: str
    """The user's plug-in modules are looked for in this folder."""

    digests: dict[str, str] = field(default_factory=dict)
    """These hash what the keys name but don't hold, such as the data."""

    hosts: list[list[int]] = field(default_factory=list)
    snapshots: list[bytes] = field(default_factory=list)
    tallies: list[PartialMetrics] = field(default_factory=list)
    time_us: int = 0
    simulate_s: float = 0
    recoveries: dict[str, int] = field(default_factory=lambda: {"resumes": 0, "rollbacks": 0})
    names_rows: bool = False
    """If so, peers may hold examples as rows of the driver's embeddings, and still need those."""
    trace_bytes: int = 0
    """The spool of any trace was this long."""


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    body = msgpack.packb(
        vars(checkpoint), default=lambda numbers: numbers.tolist(), unicode_errors="surrogateescape"
    )
    header = msgpack.packb({"format": CHECKPOINT_FORMAT, "digest": xxhash.xxh3_128_hexdigest(body)})
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.writelines([header, body])


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file:
            reader = msgpack.Unpacker(file, max_buffer_size=4096)
            header = next(reader)
            if header["format"] > CHECKPOINT_FORMAT:
                cause = f"{header['format']} is newer than format {CHECKPOINT_FORMAT}"
                raise InputError(f"{path}: format: {cause}; upgrade p2p-recon")
            file.seek(reader.tell())
            body = file.read()
        if xxhash.xxh3_128_hexdigest(body) != header["digest"]:
            raise ValueError
        parts = msgpack.unpackb(body, strict_map_key=False, unicode_errors="surrogateescape")
        return Checkpoint(**parts | {"tallies": list(map(_partial_metrics, parts["tallies"]))})
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}") from None
    except (ValueError, TypeError, LookupError, StopIteration, msgpack.UnpackException):
        cause = "damaged, or not written by p2p-recon; remove its folder to start again"
        raise InputError(f"{path}: {cause}") from None


def _partial_metrics(stored: list[Any]) -> PartialMetrics:
    def score(parts: list[Any]) -> Score:
        return Score._make([*parts[:-1], tuple(parts[-1])])

    # Format 1 had no metrics, counters, weights or clients' totals.
    partial_metrics = PartialMetrics._make([*stored, *[{}, [], None, {}][len(stored) - 8 :]])
    spread = partial_metrics.weights and WeightSpread._make(partial_metrics.weights)
    return partial_metrics._replace(
        weights=spread and spread._replace(mean=np.array(spread.mean)),
        scores={client: score(parts) for client, parts in stored[3].items()},
        holders=np.array(partial_metrics.holders),
        held=np.array(partial_metrics.held),
        aggregator=partial_metrics.aggregator and score(stored[6]),
    )


def input_digests(plan: Plan, dataset: Dataset, sources: dict[str, bytes]) -> dict[str, str]:
    """Hash a run's inputs, by the key to blame for a change. `sources` are plug-ins' files."""
    digests = {
        "data.source": dataset.digest,
        "missions": _missions_digest(plan),
        "topology": _links_digest(plan),
    }
    if (weights := plan.scenario.backbone.weights) is not None:
        digests["backbone.weights"] = digest_of_files(Path(weights), "backbone.weights")
    if sources:
        digests[_code_key(plan)] = xxhash.xxh3_128_hexdigest(repr(sorted(sources.items())).encode())
    return digests


def check_digests(found: dict[str, str], stored: dict[str, str], folder: Path | None) -> None:
    for key in found:
        if stored.get(key, found[key]) != found[key]:
            cause = f"is not what the run in {folder} had, so that can't be resumed"
            raise InputError(cause, key=key)


def unchecked_code_notes(plan: Plan) -> list[str]:
    """Return a note for each plug-in of a resumed run whose code can't be checked."""
    given = (each for kind in KINDS for each in as_list(setting_at(plan.scenario, kind.key)))
    return [
        f"{name_of(each)} is known only by its name, and is taken to be the class that this run "
        "began with"
        for each in given
        if isinstance(each, type)
    ] + [
        f"{key} was given from Python, and is taken to be what this run began with"
        for key in CODE_KEYS
        if callable(setting_at(plan.scenario, key))
    ]


def _code_key(plan: Plan) -> str:
    """Return the key that stands for all of the user's modules."""
    keys = [each.key for each in plan.plugins if names_a_module(each.name)]
    keys += [LEARNERS.key] * bool(plan.plugins.learner.code())
    return PROTOCOLS.key if PROTOCOLS.key in keys or not keys else keys[0]


def _missions_digest(plan: Plan) -> str:
    hasher = xxhash.xxh3_128()
    for time_us, client, rows, _ in plan.missions:
        hasher.update(repr((time_us, client, rows.tolist())).encode())
    return hasher.hexdigest()


def _links_digest(plan: Plan) -> str:
    hasher = xxhash.xxh3_128()
    for source, links in plan.links.items():
        for target, (network, _, uptime, changes) in links.items():
            values = network.latency_us, network.bandwidth_bit_s, network.loss
            for start_us, own in changes:
                hasher.update(
                    f"{start_us} {own.latency_us} {own.bandwidth_bit_s} {own.loss}".encode()
                )
            hasher.update(
                f"{source} {target} {values} {[list(map(int, at)) for at in uptime]}".encode()
            )
    return hasher.hexdigest()


class CheckpointManager:
    """This holds the latest checkpoint, in memory for rollbacks and in the folder for resuming."""

    def __init__(self, latest: Checkpoint, folder: Path | None, progress: Progress) -> None:
        self.latest, self.folder, self._progress = latest, folder, progress
        self.notes: list[str] = []
        self._unwritten_weights: Arrays | None = None

    @property
    def is_lasting(self) -> bool:
        return self.folder is not None

    def layout(self, plan: Plan) -> Layout | None:
        """Return any checkpoint's layout, which a run keeps whatever CPUs there are now."""
        hosts = self.latest.hosts
        return (
            Layout(hosts, len(hosts) - (plan.aggregator is not None), plan.clients)
            if hosts
            else None
        )

    def weights(self) -> Arrays | None:
        """Load the backbone that the run began with, since pretraining varies by machine."""
        if self.folder is None or not self.latest.snapshots:
            return None
        try:
            stored = safetensors.numpy.load((self.folder / BACKBONE).read_bytes())
        except (OSError, safetensors.SafetensorError):
            return None
        return stored if digest(stored) == self.latest.digests.get("backbone") else None

    def note_inputs(self, plan: Plan, digests: dict[str, str]) -> None:
        """Check the inputs. A plug-in that was edited may go on, but the results must say so."""
        self.notes = unchecked_code_notes(plan) if self.latest.snapshots else []
        if (began := self.latest.digests.get(key := _code_key(plan))) and began != digests.get(key):
            noun = next(kind.noun for kind in KINDS if kind.key == key)
            self.notes.append(f"the {noun}'s files have been edited since this run began")
            digests = digests | {key: began}
        self._note_digests(digests)

    def _note_digests(self, digests: dict[str, str]) -> None:
        check_digests(digests, self.latest.digests, self.folder)
        self.latest = replace(self.latest, digests=self.latest.digests | digests)

    def note_weights(self, weights: Arrays | None) -> None:
        if self.folder is not None and weights is not None:
            self._note_digests({"backbone": digest(weights)})
            self._unwritten_weights = weights

    def note_shared(self, shared: Shared) -> None:
        self.latest = replace(self.latest, names_rows=shared.embeddings is not None)

    def count(self, recovery: str) -> None:
        counts = self.latest.recoveries
        self.latest = replace(self.latest, recoveries=counts | {recovery: counts[recovery] + 1})

    def keep(self, **parts: Any) -> None:
        """Update and write the checkpoint. A full disk only warns, as it may be cleared."""
        self.latest = replace(self.latest, **parts)
        if self.folder is None:
            return
        try:
            write_checkpoint(self.folder / CHECKPOINT, self.latest)
            if self._unwritten_weights is not None:
                packed = safetensors.numpy.save(self._unwritten_weights)
                write_attachments(self.folder, {BACKBONE: packed})
                self._unwritten_weights = None
        except OSError as error:
            self._progress.note(f"Warning: {error}. The run goes on, and tries again")


MOST_ROLLBACKS_IN_A_ROW = 3
"""Rollbacks with no checkpoint between are limited, or running out of memory would loop."""


class Simulation(NamedTuple):
    """This holds what came of driving a fleet to its end."""

    ascent: Ascent
    ending: Ending
    hosts: list[HostResult]
    actors: list[dict[str, Any]]
    simulate_s: float


@dataclass
class Driver:
    """The driver moves a fleet through time, and gathers its evaluations."""

    fleet: Fleet
    plan: Plan
    layout: Layout
    references: References
    checkpoints: CheckpointManager
    progress: Progress
    spool: Spool | None

    _rollbacks_in_a_row = 0
    _time_us = 0

    def drive(self, specs: list[HostSpec], shared: Shared, has_images: bool) -> Simulation:
        while True:
            try:
                ascent = Ascent(self.references, self.plan, len(self.fleet))
                actors = self.fleet.load(specs, shared)
                self.progress.note(_describe_actors(self.plan, self.layout, actors[0], has_images))
                with self.progress.bar("Simulating") as update:
                    return self._go_on(ascent, actors, update)
            except ActorDiedError as error:
                self._rollbacks_in_a_row += 1
                if self.plan.scenario.runtime.clock == "wall":
                    raise RunError(f"{error}. Only the virtual clock can roll back") from None
                if self._rollbacks_in_a_row > MOST_ROLLBACKS_IN_A_ROW:
                    cause = f"gave up after {MOST_ROLLBACKS_IN_A_ROW} rollbacks in a row"
                    raise RunError(f"{cause}: {error}") from None
                self.checkpoints.count("rollbacks")
                time_s = self.checkpoints.latest.time_us / SECOND_US
                self.progress.note(f"A Ray actor died; all roll back to {time_s:,.1f} s")

    def _go_on(self, ascent: Ascent, actors: list[dict[str, Any]], update: Update) -> Simulation:
        fleet, plan, latest = self.fleet, self.plan, self.checkpoints.latest
        started, tallies = time.monotonic() - latest.simulate_s, list[PartialMetrics]()

        def observe(time_us: int, reports: Sequence[Report]) -> None:
            self._time_us = time_us
            for report in reports:
                if isinstance(report, PartialMetrics):
                    tallies.append(report)
                    ascent.add(report)
                elif self.spool:
                    self.spool.append(report)
            update(min(0.99, time_us / max(1, plan.last_planned_us)), _status(time_us, ascent))

        if self.spool:
            self.spool.go_back_to(latest.trace_bytes)
        fleet.call(Worker.restore, {at: (each,) for at, each in enumerate(latest.snapshots)})
        observe(latest.time_us, latest.tallies)
        if plan.scenario.runtime.clock == "wall":
            ending = run_wall(fleet, plan, observe)
        else:
            run_interval = run_lockstep if self.layout.runs_in_lockstep(plan) else run_virtual
            interval_s, lookahead_us = self._interval_s(), self.layout.lookahead_us(plan)
            while (found := run_interval(fleet, plan, observe, lookahead_us, interval_s)) is None:
                if not self._checkpoint(tallies, started):
                    interval_s = math.inf
            ending = found
        if plan.missions_cut:
            ending = ending._replace(time_us=plan.until_us)
        hosts = call_all(fleet, Worker.result, ending.time_us)
        simulate_s = time.monotonic() - started
        observe(ending.time_us, [report for host in hosts for report in host.reports])
        hosts = [host._replace(reports=[]) for host in hosts]
        return Simulation(ascent, ending, hosts, actors, simulate_s)

    def _interval_s(self) -> float:
        runtime = self.plan.scenario.runtime
        is_of_use = self.checkpoints.is_lasting or runtime.engine == "ray"
        every_us = runtime.checkpoint_every_us
        return every_us / SECOND_US if every_us and is_of_use else math.inf

    def _checkpoint(self, tallies: list[PartialMetrics], started: float) -> bool:
        """Take a checkpoint, or return False if the protocol allows none."""
        snapshots = call_all(self.fleet, Worker.snapshot)
        for cause in (each for each in snapshots if isinstance(each, str)):
            self.progress.note(f"Warning: there are no checkpoints, since {cause}")
            return False
        if self.spool:
            self.spool.append(b"", sync=True)
        self.checkpoints.keep(
            trace_bytes=self.spool.size if self.spool else 0,
            hosts=self.layout.hosts,
            snapshots=snapshots,
            tallies=list(tallies),
            time_us=self._time_us,
            simulate_s=time.monotonic() - started,
        )
        self._rollbacks_in_a_row = 0
        return True


def _status(time_us: int, ascent: Ascent) -> str:
    status = f"{time_us / SECOND_US:,.1f} s"
    if ascent.points and not math.isnan((point := ascent.points[-1]).accuracy_mean):
        status += f": {point.accuracy_mean:.1%}, pooled {point.accuracy_pooled:.1%}"
        status += f", {format_bytes(point.bytes_per_client)} per client"
    return status


def _describe_actors(plan: Plan, layout: Layout, first: dict[str, Any], has_images: bool) -> str:
    runtime = plan.scenario.runtime
    if runtime.engine == "local":
        text = "Clients run in this process"
    else:
        text = counted(layout.client_hosts, "client actor")
        if layout.client_hosts < plan.clients:
            text += f", shared by {plan.clients:,} clients"
        text += " and an aggregator" if plan.aggregator is not None else ""
    if plan.learner.takes_images:
        text += ", each with a network of its own"
    elif has_images:
        embeds = first["device"] is not None
        text += ", embedding their own images" if embeds else ", on cached embeddings"
    text += (
        f", with {first['gpu_fraction']:g} GPU each" if first["gpu_fraction"] else ", with no GPU"
    )
    if first["gpu_fraction"] and first["device"] == "cpu":
        text += " (torch finds no CUDA device, so they embed on the CPU)"
    return f"{text}, on the {runtime.clock} clock"
