"""The columns of results.csv that a cell's summary gives."""

from typing import Any

CONTENTS = ("vectors", "ids", "control")
USES = ("useful", "duplicate", "dropped", "in_flight")
MEASURES = (
    "regret",
    "accuracy",
    "bytes_per_client",
    "isolated_regret",
    "pooled",
    "isolated",
    "gain",
    "floor",
    "floors",
    *(f"bytes_{part}" for part in (*CONTENTS, *USES)),
    "most_sent",
    "withheld_bytes",
    "seconds",
)
"""Numbers, which are NaN where they are undefined."""
FACTS = ("settled", "fingerprint", "status", "error", "cell")
RESERVED = ("seed", "seeds", "front", *MEASURES, *FACTS, "regret_ci", "accuracy_ci", "bytes_ci")
"""No axis may have the name of another column."""


def gain_of(regret: float | None, isolated_regret: float | None) -> float | None:
    """The share of isolated's regret that is gone. There is none to gain if it has no regret."""
    if regret is None or isolated_regret is None or not isolated_regret > 0:
        return None
    return 1 - regret / isolated_regret


def measures_of(summary: dict[str, Any]) -> dict[str, Any]:
    accuracy, parts = summary["accuracy"], summary["bytes_by_content"] | summary["bytes_by_use"]
    return {
        **{key: summary[key] for key in ("regret", "isolated_regret", "bytes_per_client", "floor")},
        "accuracy": accuracy["mean"],
        "pooled": accuracy["pooled"],
        "isolated": accuracy["isolated"],
        "gain": gain_of(summary["regret"], summary["isolated_regret"]),
        "floors": summary["bytes_per_client"] / summary["floor"],
        **{f"bytes_{part}": parts[part] / summary["clients"] for part in (*CONTENTS, *USES)},
        "most_sent": summary["budget"]["most_sent"],
        "withheld_bytes": summary["budget"]["withheld_bytes"] / summary["clients"],
        "seconds": summary["seconds"]["total"],
        "settled": summary["settled"],
        "fingerprint": summary["fingerprint"],
    }
