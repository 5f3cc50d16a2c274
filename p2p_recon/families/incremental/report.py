"""What a report says of learners that keep a model, and are judged beside prototypes."""

from collections.abc import Mapping

from p2p_recon.families.prototypes.report import OF_PROTOTYPES, PrototypePresenter
from p2p_recon.results.presenter import Presenter, Rows, Summary
from p2p_recon.results.record import Record


class IncrementalPresenter(Presenter):
    run_page = "incremental/run.html"
    pooled_words = PrototypePresenter.pooled_words
    isolated_words = PrototypePresenter.isolated_words

    def accuracy_rows(self, summary: Summary) -> Rows:
        return [OF_PROTOTYPES]

    def spread_titles(self, record: Record) -> Mapping[str, str]:
        return {"known": "Clients whose model has an output for it"}
