"""A run's latest checkpoint: in memory to roll back to, and in its folder to resume from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.numpy

from p2p_recon.basics.cache import Arrays, digest
from p2p_recon.basics.progress import Progress
from p2p_recon.engine.layout import Layout
from p2p_recon.planning.plan import Plan
from p2p_recon.results.destination import CHECKPOINT
from p2p_recon.results.folder import write_attachments
from p2p_recon.results.record import BACKBONE
from p2p_recon.simulation.checkpoint import Checkpoint, write_checkpoint
from p2p_recon.simulation.digests import PROTOCOL, check_digests, unchecked_code_notes


class Keeper:
    def __init__(self, latest: Checkpoint, folder: Path | None, progress: Progress) -> None:
        self.latest, self.folder, self._progress = latest, folder, progress
        self.notes: list[str] = []
        self._unwritten_weights: Arrays | None = None

    @property
    def is_lasting(self) -> bool:
        return self.folder is not None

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
        if self.folder is None or not self.latest.snapshots:
            return None
        try:
            stored = safetensors.numpy.load((self.folder / BACKBONE).read_bytes())
        except (OSError, safetensors.SafetensorError):
            return None
        return stored if digest(stored) == self.latest.digests.get("backbone") else None

    def note_inputs(self, plan: Plan, digests: dict[str, str]) -> None:
        """A protocol that was mended after a crash may go on, but the results must say so."""
        self.notes = unchecked_code_notes(plan) if self.latest.snapshots else []
        if (began := self.latest.digests.get(PROTOCOL)) and began != digests.get(PROTOCOL):
            self.notes.append("the protocol's files have been edited since this run began")
            digests = digests | {PROTOCOL: began}
        self._note_digests(digests)

    def _note_digests(self, digests: dict[str, str]) -> None:
        check_digests(digests, self.latest.digests, self.folder)
        self.latest = replace(self.latest, digests=self.latest.digests | digests)

    def note_weights(self, weights: Arrays | None) -> None:
        if self.folder is not None and weights is not None:
            self._note_digests({"backbone": digest(weights)})
            self._unwritten_weights = weights

    def count(self, recovery: str) -> None:
        counts = self.latest.recoveries
        self.latest = replace(self.latest, recoveries=counts | {recovery: counts[recovery] + 1})

    def keep(self, **parts: Any) -> None:
        """A disk that is full may be cleared before the run ends, so that doesn't end it."""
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
