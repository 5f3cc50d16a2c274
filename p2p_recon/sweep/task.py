"""Running one cell, in whatever process. This is all that a Ray worker imports of a sweep."""

import json
import time
import traceback
from dataclasses import replace
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from p2p_recon.data.dataset import Dataset
from p2p_recon.machine import rare_collections
from p2p_recon.plan import Cast, make_plan
from p2p_recon.progress import Progress
from p2p_recon.results.ascent import Point
from p2p_recon.scenario.loading import replace_key
from p2p_recon.simulation import carry_out


class Finished(NamedTuple):
    summary: dict[str, Any]
    points: list[Point]


class Failure(NamedTuple):
    cause: str
    """One line."""
    details: str = ""


def run_cell(dataset: Dataset, cast: Cast) -> Finished | Failure:
    """`dataset` is embedded already, so the cell has no use for a GPU, or for torch."""
    started = time.monotonic()
    cast = replace(cast, scenario=replace_key(cast.scenario, "clients.gpu_fraction", 0))
    try:
        with rare_collections(), threadpool_limits(1):  # Each core has a cell of its own.
            outcome = carry_out(make_plan(cast, dataset), dataset, Progress(quiet=True))
            summary = json.loads(json.dumps(outcome.summary(), allow_nan=False))
    except (Exception, SystemExit) as error:
        said = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]
        return Failure(" ".join(", ".join(said).split()), traceback.format_exc())
    summary["seconds"]["total"] = round(time.monotonic() - started, 3)
    return Finished(summary, outcome.ascent.points)
