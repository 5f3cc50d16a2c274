"""A summary in words, for the terminal and for the report."""

from typing import Any

from p2p_recon.scenario.units import format_bytes


def summary_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    accuracy, messages, examples = summary["accuracy"], summary["messages"], summary["examples"]
    state = "settled" if summary["settled"] else "not settled; out of time"
    mean, worst, pooled, isolated = (
        _percent(accuracy[key]) for key in ("mean", "min", "pooled", "isolated")
    )
    rows = [
        ("Run", f"{summary['protocol']}, {summary['clients']:,} clients, {summary['data']}"),
        ("Ended", f"{state} at {summary['time']:,.1f} s of simulated time"),
        ("Accuracy", f"{mean} (worst client {worst}, pooled {pooled}, isolated {isolated})"),
        (
            "Regret",
            f"{_points(summary['regret'])} (isolated {_points(summary['isolated_regret'])})",
        ),
        (
            "Examples",
            f"{examples['distinct']:,} distinct, in {examples['observed']:,} observations",
        ),
        ("Exact", _exactness(summary["exact"])),
        (
            "Traffic",
            f"{format_bytes(summary['bytes_per_client'])} a client; "
            f"{messages['sent']:,} messages in all, {messages['dropped']:,} lost",
        ),
    ]
    if summary["fingerprint"]:
        return [*rows, ("Fingerprint", summary["fingerprint"])]
    return [
        *rows,
        ("Worst lag", f"{summary['worst_lag']:,.2f} s of simulated time behind the clock"),
    ]


def _percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.1%}"


def _points(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.2f} points"


def _exactness(exact: dict[str, Any]) -> str:
    error, excess = exact["largest_mean_error"], exact["largest_count_excess"]
    if exact["counts"] and exact["means"]:
        return f"yes: every count equals pooled, and every mean is within {error:.1e}"
    counts = "counts equal pooled" if exact["counts"] else "some counts fall short of pooled"
    if excess:
        counts = f"counts up to {excess:.3g} too high"
    return f"no: {counts}; means off by up to {error:.2g} of their length"
