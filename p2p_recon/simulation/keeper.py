"""A run's latest checkpoint: in memory to roll back to, and in its folder to resume from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.numpy
import xxhash

from p2p_recon.basics.cache import Arrays, digest
from p2p_recon.basics.errors import InputError
from p2p_recon.basics.progress import Progress
from p2p_recon.data.dataset import Dataset
from p2p_recon.engine.layout import Layout
from p2p_recon.planning.plan import Plan
from p2p_recon.results.destination import CHECKPOINT
from p2p_recon.results.folder import write_attachments
from p2p_recon.simulation.checkpoint import Checkpoint, write_checkpoint

_WEIGHTS = "backbone.safetensors"


class Keeper:
    def __init__(self, latest: Checkpoint, folder: Path | None, progress: Progress) -> None:
        self.latest, self._folder, self._progress = latest, folder, progress
        self._unwritten_weights: Arrays | None = None

    @property
    def is_lasting(self) -> bool:
        return self._folder is not None

    def layout(self, plan: Plan) -> Layout | None:
        """A run goes on with the Hosts that it had, whatever CPUs there are now."""
        hosts = self.latest.hosts
        return (
            Layout(hosts, len(hosts) - (plan.aggregator is not None), plan.clients)
            if hosts
            else None
        )

    def weights(self) -> Arrays | None:
        """Those that the run began with, since another machine would pretrain to others."""
        if self._folder is None or not self.latest.snapshots:
            return None
        try:
            stored = safetensors.numpy.load((self._folder / _WEIGHTS).read_bytes())
        except (OSError, safetensors.SafetensorError):
            return None
        return stored if digest(stored) == self.latest.digests.get("backbone") else None

    def note_plan(self, plan: Plan, dataset: Dataset) -> None:
        if self._folder is not None:
            columns = {"ids": dataset.ids, "labels": dataset.cells, "is_test": dataset.is_test}
            self._note("data.source", digest(columns))
            self._note("missions", _missions_digest(plan))
            self._note("topology", _links_digest(plan))

    def note_weights(self, weights: Arrays | None) -> None:
        if self._folder is not None and weights is not None:
            self._note("backbone", digest(weights))
            self._unwritten_weights = weights

    def _note(self, key: str, found: str) -> None:
        if self.latest.digests.get(key, found) != found:
            cause = f"has changed since the checkpoint in {self._folder}, so that can't be resumed"
            raise InputError(cause, key=key)
        self.latest = replace(self.latest, digests=self.latest.digests | {key: found})

    def count(self, recovery: str) -> None:
        counts = self.latest.recoveries
        self.latest = replace(self.latest, recoveries=counts | {recovery: counts[recovery] + 1})

    def keep(self, **parts: Any) -> None:
        """A disk that is full may be cleared before the run ends, so that doesn't end it."""
        self.latest = replace(self.latest, **parts)
        if self._folder is None:
            return
        try:
            write_checkpoint(self._folder / CHECKPOINT, self.latest)
            if self._unwritten_weights is not None:
                packed = safetensors.numpy.save(self._unwritten_weights)
                write_attachments(self._folder, {_WEIGHTS: packed})
                self._unwritten_weights = None
        except OSError as error:
            self._progress.note(f"Warning: {error}. The run goes on, and tries again")


def _missions_digest(plan: Plan) -> str:
    hasher = xxhash.xxh3_128()
    for time_us, client, rows, _ in plan.missions:
        hasher.update(repr((time_us, client, rows.tolist())).encode())
    return hasher.hexdigest()


def _links_digest(plan: Plan) -> str:
    hasher = xxhash.xxh3_128()
    for source, links in plan.links.items():
        for target, (network, _, uptime) in links.items():
            values = network.latency_us, network.bandwidth_bit_s, network.loss
            hasher.update(
                f"{source} {target} {values} {[list(map(int, at)) for at in uptime]}".encode()
            )
    return hasher.hexdigest()
