"""Running one cell, in whatever process. This is all that a Ray worker imports of a sweep."""

import json
import time
import traceback
from dataclasses import replace
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from p2p_recon.basics.machine import rare_collections
from p2p_recon.basics.progress import Progress
from p2p_recon.data.dataset import Dataset
from p2p_recon.planning.equipment import Equipment
from p2p_recon.planning.plan import Cast, make_plan
from p2p_recon.results.ascent import Point
from p2p_recon.results.rounds import Eval
from p2p_recon.results.stages import DomainRow
from p2p_recon.scenario.loading import replace_key
from p2p_recon.simulation.running import carry_out


class Materials(NamedTuple):
    dataset: Dataset
    """Of embeddings; or of images, which then come with the equipment."""
    equipment: Equipment | None = None


class Finished(NamedTuple):
    summary: dict[str, Any]
    points: list[Point]
    evals: list[Eval]
    domains: list[DomainRow]


class Failure(NamedTuple):
    cause: str
    """One line."""
    details: str = ""


def run_cell(materials: Materials, cast: Cast) -> Finished | Failure:
    """Unless it trains a network, the cell has no use for a GPU, or for torch."""
    started, (dataset, equipment) = time.monotonic(), materials
    share = "auto" if cast.protocol.takes_images and cast.scenario.clients.gpu_fraction else 0
    cast = replace(cast, scenario=replace_key(cast.scenario, "clients.gpu_fraction", share))
    try:
        with rare_collections(), threadpool_limits(1):  # Each core has a cell of its own.
            outcome = carry_out(make_plan(cast, dataset), dataset, Progress(quiet=True), equipment)
            summary = json.loads(json.dumps(outcome.summary(), allow_nan=False))
    except (Exception, SystemExit) as error:
        said = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]
        return Failure(" ".join(", ".join(said).split()), traceback.format_exc())
    summary["seconds"]["total"] = round(time.monotonic() - started, 3)
    return Finished(
        summary,
        outcome.ascent.points,
        outcome.evals,
        outcome.stages.rows() if outcome.stages else [],
    )
