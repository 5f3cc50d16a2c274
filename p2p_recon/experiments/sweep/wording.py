"""A sweep's results in words and plain tables, for the terminal and for the report."""

import math
from collections.abc import Sequence

from p2p_recon.core.units import counted, format_bytes
from p2p_recon.experiments.sweep.settings import GAINS, Curve, Estimate, Panel, in_domains, names_of
from p2p_recon.experiments.sweep.store import DONE, FAILED, PENDING, SweepRecord

_MOST_FAILURES = _MOST_NOTES = 5
_FINALS = {
    "Accuracy, %": "accuracy",
    "Base": "accuracy_base",
    "Field": "accuracy_field",
    "Cross-entropy": "cross_entropy",
    "Eval 0": "eval_0",
    "Eval 1": "eval_1",
    "Eval 2": "eval_2",
    "Average": "average_accuracy",
    "Own stage": "stage_accuracy",
    "Forgetting": "forgetting",
}
_TO_CONVERGE = {
    "Pool": ("pool_size", "{:.3g}".format),
    "Rounds": ("rounds_to_converge", "{:.0f}".format),
    "Bytes to converge": ("bytes_to_converge", format_bytes),
}


def cell_counts(record: SweepRecord) -> str:
    words = {DONE: "done", FAILED: "failed", PENDING: "still to run"}
    counts = {word: len(record.with_status(status)) for status, word in words.items()}
    seeds = counted(len({row.seed for row in record.rows}), "seed")
    states = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    return f"{counted(len(record.rows), 'cell')} over {seeds}: {states}"


def need_rows(panel: Panel) -> list[list[str]]:
    """The bytes a client that each curve needs, under a header."""
    header = ["Bytes a client for", *(f"{gain:.0%} of the gain" for gain in GAINS), "Best gain"]
    return [header] + [
        [curve.name, *(_need(curve, gain) for gain in GAINS), _best_gain(curve)]
        for curve in panel.curves
    ]


def accuracy_rows(panels: Sequence[Panel]) -> list[list[str]]:
    """Every setting's final figures, under a header. A column that none has is left out."""
    names = names_of([setting for panel in panels for setting in panel.settings])
    columns = [["At the end", *names.values()]]
    for heading, measure in _FINALS.items():
        estimates = [setting.estimates[measure] for setting in names]
        is_repeat = measure == "accuracy_field" and in_domains(list(names))
        if not (is_repeat or all(math.isnan(mean) for mean, _ in estimates)):
            scale = 1 if measure == "cross_entropy" else 100
            columns.append([heading, *(with_margin(each, scale) for each in estimates)])
    for heading, (measure, form) in _TO_CONVERGE.items() if in_domains(list(names)) else ():
        means = (setting.mean(measure) for setting in names)
        columns.append([heading, *("n/a" if math.isnan(mean) else form(mean) for mean in means)])
    columns.append(["Bytes a client", *(format_bytes(setting.bytes) for setting in names)])
    return list(map(list, zip(*columns, strict=True)))


def with_margin(estimate: Estimate, scale: int = 100) -> str:
    margin = "" if math.isnan(estimate.margin) else f" ± {scale * estimate.margin:.2f}"
    return shown(scale * estimate.mean, ".2f") + margin


def _need(curve: Curve, gain: float) -> str:
    if (need := curve.need(gain)) is None:
        return "n/a" if _best_gain(curve) == "n/a" else "not reached"
    floors = need.bytes / curve.best[0].mean("floor")
    return f"{'≤ ' * need.is_bound}{format_bytes(need.bytes)} ({floors:,.1f}×)"


def _best_gain(curve: Curve) -> str:
    return shown(curve.best[-1].gain if curve.best else math.nan, ".1%")


def shown(number: float, form: str) -> str:
    return "n/a" if math.isnan(number) else format(number, f"z{form}")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def overview(record: SweepRecord, panels: Sequence[Panel]) -> str:
    has_domains = in_domains([setting for panel in panels for setting in panel.settings])
    parts = [
        f"{panel.title}\n{aligned(need_rows(panel))}".lstrip()
        for panel in panels
        if len(panel.settings) > 1 and panel.front and not has_domains
    ]
    has_one_each = all(len(curve.settings) == 1 for panel in panels for curve in panel.curves)
    if has_domains or (panels and has_one_each) or not all(panel.front for panel in panels):
        parts.append(aligned(accuracy_rows(panels)))
    if notes := [f"Note: in some cells, {note}" for note in record.notes[:_MOST_NOTES]]:
        more = len(record.notes) - _MOST_NOTES
        parts.append(
            "\n".join(notes) + f"\nand {more:,} more, in the cells' summaries" * (more > 0)
        )
    if failed := record.with_status(FAILED):
        lines = [f"Failed: {row.name}: {row.values['error']}" for row in failed[:_MOST_FAILURES]]
        more = len(failed) - _MOST_FAILURES
        parts.append("\n".join(lines) + f"\nand {more:,} more, in results.csv" * (more > 0))
    return "\n\n".join([*parts, f"{record.name}: {cell_counts(record)}"])
