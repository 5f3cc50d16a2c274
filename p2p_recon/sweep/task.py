"""Running one cell, in whatever process. This is all that a Ray worker imports of a sweep."""

import json
import time
import traceback
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from threadpoolctl import threadpool_limits

from p2p_recon.core.arrays import Columns
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.machine import rare_collections
from p2p_recon.core.plugins import culprit_of
from p2p_recon.core.progress import Progress
from p2p_recon.data.backbones.hardware import has_gpu
from p2p_recon.data.sources import resplit
from p2p_recon.engine.plan import ResolvedScenario, make_plan
from p2p_recon.runner.assets import PretrainedAssets
from p2p_recon.runner.pipeline import execute
from p2p_recon.runner.resolving import family_of
from p2p_recon.scenario.schema import replace_key


class CellInputs(NamedTuple):
    """This holds what cells on one data set and backbone share."""

    dataset: Dataset
    """This holds embeddings, or else images, which come with `assets` if a backbone is trained."""
    assets: PretrainedAssets | None = None


class Finished(NamedTuple):
    summary: dict[str, Any]
    tables: dict[str, Columns]


class Failure(NamedTuple):
    cause: str
    """The cause is one line of text."""
    details: str = ""


def gpu_wanted(resolved: ResolvedScenario) -> float | Literal["auto"]:
    """Return a cell's share of a GPU. It has a use for one only if it trains a network."""
    return resolved.scenario.clients.gpu_fraction if resolved.learner.takes_images else 0


def run_cell(cell_inputs: CellInputs, resolved: ResolvedScenario) -> Finished | Failure:
    """Run one cell. Unless it trains a network, it uses neither a GPU nor torch."""
    started, (dataset, assets) = time.monotonic(), cell_inputs
    share = gpu_wanted(resolved) if gpu_wanted(resolved) and has_gpu() else 0
    scenario = replace_key(resolved.scenario, "clients.gpu_fraction", share)
    # A sweep keeps no trace. Repeating the cell alone gives it.
    resolved = replace(resolved, scenario=replace_key(scenario, "evaluation.trace", False))
    try:
        dataset = resplit(dataset, resolved.scenario)
        with rare_collections(), threadpool_limits(1):  # Each core has a cell of its own.
            family = family_of(resolved.scenario, resolved.plugins)
            plan = make_plan(resolved, dataset, family)
            outcome = execute(plan, dataset, family, Progress(quiet=True), assets)
            summary = outcome.summary(family.summary(outcome))
            summary = json.loads(json.dumps(summary, allow_nan=False))
    except (Exception, SystemExit) as error:
        said = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]
        said += [f"in {culprit.method}"] if (culprit := culprit_of(error)) else []
        return Failure(" ".join(", ".join(said).split()), traceback.format_exc())
    summary["seconds"]["total"] = round(time.monotonic() - started, 3)
    return Finished(summary, outcome.tables() | family.tables(outcome))
