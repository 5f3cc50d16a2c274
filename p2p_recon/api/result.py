"""Running a scenario from Python, and what comes back."""

import os
import time
import warnings
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import networkx as nx
from matplotlib.figure import Figure

from p2p_recon.api.scenario import PathLike, Scenario
from p2p_recon.basics.errors import InputError, suggest
from p2p_recon.basics.progress import Progress
from p2p_recon.basics.wording import as_lines
from p2p_recon.network.wiring import by_name, names_in
from p2p_recon.results.destination import run_folder
from p2p_recon.results.figures.ascent import ascent_figure
from p2p_recon.results.figures.domains import domains_figure
from p2p_recon.results.figures.graph import traffic_figure
from p2p_recon.results.figures.spread import spread_figure
from p2p_recon.results.folder import read_run_folder, write_run_folder
from p2p_recon.results.prediction import Knowledge, Prediction
from p2p_recon.results.record import Columns, Record
from p2p_recon.results.report import ascent_picture, summary_table
from p2p_recon.results.table import method_of, summary_rows, title_of
from p2p_recon.scenario.stored import read_stored_scenario
from p2p_recon.simulation.resuming import as_run_in, run_in_folder
from p2p_recon.simulation.running import simulate


class Result:
    """A finished run, from `run` or `open_run`.

    `summary` is the run folder's summary.json. `metrics`, `observations`, `links`, `faults`,
    `rounds`, `domains`, `prototypes` and `spread` are its files of those names, each a dict of
    numpy arrays, which is empty if the run has no such file. They give clients by number, and
    `names[number]` is what the topology calls one. An aggregator is last.
    """

    def __init__(self, record: Record, scenario: Scenario) -> None:
        self._record = record
        self.scenario = scenario
        self.summary: dict[str, Any] = record.summary
        self.metrics: Columns = record.metrics
        self.observations: Columns = record.observations
        self.links: Columns = record.links
        self.faults: Columns = record.faults
        self.rounds: Columns = record.rounds
        self.domains: Columns = record.domains
        self.prototypes: Columns = record.prototypes
        self.spread: Columns = record.spread
        self.names: list[Hashable] = names_in(record.graph)

    @cached_property
    def graph(self) -> "nx.Graph[Any]":
        """The graph that was used, with names for nodes."""
        return by_name(self._record.graph)

    def plot(
        self,
        kind: Literal["ascent", "traffic", "spread", "domains"] = "ascent",
        *,
        beside: Mapping[str, "Result"] | None = None,
    ) -> Figure:
        """A figure of the report. `beside` adds other runs to the ascent, under those names."""
        if kind == "ascent":
            others = [(name, other._record) for name, other in (beside or {}).items()]
            runs = [(method_of(self.summary), self._record), *others]
            return ascent_figure(runs, title_of(self.summary))
        if kind not in (kinds := ("traffic", "spread", "domains")):
            raise InputError(suggest(kind, ("ascent", *kinds)), key="kind")
        if beside:
            raise InputError("only the ascent can show other runs", key="beside")
        if kind == "domains":
            if not self.summary["domains"]:
                raise InputError("this run has no domains", key="kind")
            return domains_figure(self.summary["domains"], self.domains)
        return traffic_figure(self._record) if kind == "traffic" else spread_figure(self.spread)

    def predict(
        self,
        images: PathLike | Iterable[PathLike],
        *,
        client: Hashable | None = None,
        unknown: float | str = 0.05,
    ) -> list[Prediction]:
        """Classify image files with the final knowledge of a client, by default a sound one.

        Each answer has a `label`, which is None for unknown; the `nearest` class; the `distance` to
        the nearest prototype; and the `threshold` on that, which the share `unknown` of the base
        classes' test images would pass.
        """
        knowledge = Knowledge(self._record, self.scenario._checked, client, unknown)
        for note in knowledge.notes:
            warnings.warn(note, stacklevel=2)
        given = [images] if isinstance(images, str | os.PathLike) else images
        return list(knowledge.predict(knowledge.read(Path(each).expanduser()) for each in given))

    def save(self, folder: PathLike) -> Path:
        """Write the run folder, and return its path. One that holds a run already is refused."""
        with run_folder(Path(folder), "run", "folder") as made:
            write_run_folder(made, self._record)
        return made

    def __repr__(self) -> str:
        return as_lines(summary_rows(self.summary) + [("Note", at) for at in self.summary["notes"]])

    def _repr_html_(self) -> str:
        return summary_table(self._record) + ascent_picture(self._record)


def run(
    scenario: Scenario | PathLike,
    *,
    out: PathLike | None = None,
    progress: bool = False,
    resume: bool = False,
) -> Result:
    """Run a scenario, a scenario file or a bundled one. It writes a run folder only to `out`.

    With `resume`, it goes on from the checkpoint there, if there is one. A Ray session that is open
    is used and left open. Raises InputError for bad input, and RunError if the run can't go on.
    """
    started = time.monotonic()
    if not isinstance(scenario, Scenario):
        scenario = Scenario.load(scenario)
    draft, shown = scenario._draft, Progress(quiet=not progress)
    if out is not None:
        record, folder = run_in_folder(
            draft, Path(out), "run", "out", shown, started, resume=resume
        )
        if resume:
            scenario = Scenario()._take(as_run_in(folder, draft))
    elif resume:
        raise InputError("needs out, the folder of the run", key="resume")
    else:
        record = simulate(draft, shown, started)
    return Result(record, scenario)


def open_run(folder: PathLike) -> Result:
    """Read a run folder. That needs none of the run's inputs, and imports none of its code."""
    path = Path(folder).expanduser()
    return Result(read_run_folder(path), Scenario()._take(read_stored_scenario(path)))
