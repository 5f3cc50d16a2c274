"""What a family of methods adds to a stored run or sweep: its rows, sections and classifier."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from p2p_recon.core.arrays import Columns
from p2p_recon.core.errors import InputError
from p2p_recon.results.prediction import ClientClassifier, StoredClassifiers
from p2p_recon.results.record import Record, rows_of
from p2p_recon.results.trace_files import check_traced
from p2p_recon.scenario.schema import Scenario

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Summary: TypeAlias = dict[str, Any]
Rows: TypeAlias = list[tuple[str, str]]
"""Each row of a run's summary table has a heading and a text."""
CellDetails: TypeAlias = Sequence[tuple[str, list[Any]]]
"""Each setting of a sweep has its name, and the `cell_details` of each seed."""


class AscentPoint(NamedTuple):
    """This is a cell's accuracy after a round, or without rounds at some time."""

    step: float
    bytes: float
    accuracy: float
    time: float


class Presenter:
    """A presenter reads only what is stored, so it needs neither the user's code nor torch."""

    run_page: ClassVar[str] = "run.html"
    sweep_page: ClassVar[str] = "sweep.html"
    """A family's own templates extend these, and are named by their paths under families/."""
    accuracy_scope: ClassVar[str] = "on the classes seen so far"
    pooled_words: ClassVar[str] = "pooled"
    isolated_words: ClassVar[str] = "isolated"
    """These name the references in the sentence that opens a report."""
    column_labels: ClassVar[Mapping[str, str]] = {}
    """These columns of metrics.csv are the family's and not a user's. Each has its axis's label."""

    def troubles(self, summary: Summary) -> list[str]:
        """Return a clause for each thing that went wrong, with which a report then opens."""
        return []

    def spread_titles(self, record: Record) -> Mapping[str, str]:
        """Give a title to each array of spread.npz that tells how classes travelled in this run."""
        return {}

    def accuracy_rows(self, summary: Summary) -> Rows:
        """Return the rows that follow the accuracy."""
        return []

    def example_rows(self, summary: Summary) -> Rows:
        """Return the rows that follow the count of examples."""
        return []

    def network_rows(self, summary: Summary) -> Rows:
        """Return the rows that come before the traffic."""
        return []

    def run_figures(self) -> Mapping[str, Callable[[Record], "Figure"]]:
        """Return figures by the names that `Result.plot` and `run_page` have for them."""
        return {}

    def page_values(self, record: Record) -> dict[str, Any]:
        """Return anything else that `run_page` shows."""
        return {}

    def explain(self, record: Record, client: object, label: object) -> str:
        check_traced(record)
        raise InputError(f"{record.summary['learner']} keeps no prototypes, so no class travels")

    def classifier_kind(self, stored: StoredClassifiers) -> type[ClientClassifier]:
        return ClientClassifier

    compares_by_accuracy: ClassVar[bool] = False
    """If true, a sweep leads with accuracy, which has no base and field, and not with regret."""
    sweep_notes: ClassVar[tuple[str, ...]] = ()
    final_shares: ClassVar[Mapping[str, str]] = {}
    final_amounts: ClassVar[Mapping[str, tuple[str, Callable[[float], str]]]] = {}
    """These add headings to a sweep's final table, each with its measure and perhaps its format."""

    def model_name(self, scenario: Scenario) -> str:
        """Name a cell's model, if its references are trained with it."""
        return ""

    def round_points(self, tables: dict[str, Columns]) -> list[AscentPoint]:
        """Return a cell's ascent after each round's merge, or nothing if it had no rounds."""
        if not (table := tables["rounds"]):
            return []
        rows = rows_of(table, "eval", "round", "bytes_per_client", "accuracy", "time")
        return [AscentPoint(*point) for kind, *point in rows if kind == 2]

    def cell_details(self, summary: Summary) -> Any:
        """Return what `sweep_figures` need of a cell."""

    def sweep_figures(self) -> Mapping[str, Callable[[CellDetails], "Figure"]]:
        return {}

    def trend_labels(self, means: Sequence[Mapping[str, float]]) -> dict[str, str]:
        """Label any measures to draw beside accuracy, given each setting's means."""
        return {}
