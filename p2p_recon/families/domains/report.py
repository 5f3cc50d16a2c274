"""What a run's and a sweep's reports say of stages and domains."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from p2p_recon.core.arrays import Columns
from p2p_recon.core.scoring import mean_of_defined
from p2p_recon.core.units import counted, format_bytes
from p2p_recon.families.prototypes.report import OF_PROTOTYPES, PrototypePresenter
from p2p_recon.results.presenter import AscentPoint, CellDetails, Rows, Summary
from p2p_recon.results.record import Record
from p2p_recon.results.report.summary import percent, points

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class DomainPresenter(PrototypePresenter):
    run_page, sweep_page = "domains/run.html", "domains/sweep.html"
    accuracy_scope = "over all domains"
    compares_by_accuracy = True
    final_shares: ClassVar = {
        "Average": "average_accuracy",
        "Own stage": "stage_accuracy",
        "Forgetting": "forgetting",
    }
    final_amounts: ClassVar = {
        "Pool": ("pool_size", "{:.3g}".format),
        "Rounds": ("rounds_to_converge", "{:.0f}".format),
        "Bytes to converge": ("bytes_to_converge", format_bytes),
    }

    def accuracy_rows(self, summary: Summary) -> Rows:
        references = [] if summary["exact"] else [OF_PROTOTYPES]
        if not (found := summary["domains"])["matrix"]:
            return references
        finals = zip(found["names"], map(percent, found["matrix"][-1]), strict=True)
        stages = f"{percent(found['average_accuracy'])} on the domains met so far, "
        stages += f"{percent(found['stage_accuracy'])} on each stage's own; "
        pool = "n/a" if found["pool_size"] is None else f"{found['pool_size']:.3g} per client"
        converged = counted(found["rounds_to_converge"], "round")
        if found["bytes_to_converge"] is not None:
            converged += f" over the stages; {format_bytes(found['bytes_to_converge'])} per client"
        return [
            *references,
            ("Domains", ", ".join(map(" ".join, finals))),
            ("Stages", f"{stages}forgetting {points(found['forgetting'])}"),
            ("Pool", pool),
            ("Converged", converged),
        ]

    def run_figures(self) -> Mapping[str, Callable[[Record], "Figure"]]:
        from p2p_recon.families.domains.figures import domains_figure  # `predict` draws nothing.

        return {"domains": domains_figure}

    def round_points(self, tables: dict[str, Columns]) -> list[AscentPoint]:
        if not len(times := (table := tables["domains"])["time"]):
            return super().round_points(tables)
        rounds = (table["stage"] - 1) * table["round"].max() + table["round"]
        return [
            AscentPoint(
                int(rounds[first]),
                float(table["bytes_per_client"][first]),
                mean_of_defined(*table["accuracy"][times == time]),
                float(time),
            )
            for time, first in zip(*np.unique(times, return_index=True), strict=True)
        ]

    def cell_details(self, summary: Summary) -> Any:
        return summary["domains"]

    def sweep_figures(self) -> Mapping[str, Callable[[CellDetails], "Figure"]]:
        from p2p_recon.families.domains.figures import matrices_figure

        return {"domains": matrices_figure}

    def trend_labels(self, means: Sequence[Mapping[str, float]]) -> dict[str, str]:
        return {"pool_size": "Pool size"} if any(each["pool_size"] > 1 for each in means) else {}
