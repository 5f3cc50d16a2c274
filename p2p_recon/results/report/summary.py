"""A summary in words, for the terminal and for the report."""

from typing import Any, TypeAlias

from p2p_recon.core.units import counted, format_bytes

Rows: TypeAlias = list[tuple[str, str]]


def title_of(summary: dict[str, Any]) -> str:
    return f"{counted(summary['clients'], 'client')} on {summary['data']}"


def method_of(summary: dict[str, Any]) -> str:
    return method_name(summary["learner"], summary["protocol"])


def method_name(learner: str, protocol: str) -> str:
    """Name a learner and its protocol. The default learner goes without saying."""
    return protocol if learner in ("prototypes", protocol) else f"{learner} over {protocol}"


def printable(text: object) -> str:
    """Drop line breaks and control characters from a user's text."""
    return "".join(filter(str.isprintable, str(text)))


def summary_rows(summary: dict[str, Any]) -> Rows:
    """List the rows of a run's summary table, each as a heading and a text."""
    accuracy, examples = summary["accuracy"], summary["examples"]
    state = "settled" if summary["settled"] else "not settled; out of time"
    mean, worst, pooled, isolated = (
        percent(accuracy[key]) for key in ("mean", "min", "pooled", "isolated")
    )
    parts = f"; base {percent(accuracy['base'])}, field {percent(accuracy['field'])}"
    parts *= accuracy["base"] is not None
    clients = counted(summary["clients"], "client")
    stopped = summary["clients"] - summary["clients_running"]
    absent = f", with {counted(stopped, 'client')} not running" if stopped else ""
    rows = [
        ("Run", f"{method_of(summary)}, {clients}, {summary['data']}"),
        ("Ended", f"{state} at {summary['time']:,.1f} s of simulated time{absent}"),
        ("Accuracy", f"{mean} (worst client {worst}, pooled {pooled}, isolated {isolated}){parts}"),
        *((f"Eval {row['eval']}", _eval_text(row)) for row in summary["evals"]),
        *_domain_rows(summary["domains"]),
        *_loss_rows(summary),
        *(("Metric", _metric_text(*each)) for each in summary["metrics"].items()),
        ("Regret", _regret_text(summary)),
        ("Examples", "{distinct:,} distinct, in {observed:,} observations".format(**examples)),
        *([("Exact", _exactness(summary))] if summary["exact"] else []),
        *_privacy_rows(summary["privacy"]),
        *_faulty_rows(summary),
        *_reach_rows(summary),
        ("Traffic", _traffic_text(summary)),
        *_packet_rows(summary),
        *_spending_rows(summary),
        *_recovery_rows(summary["recoveries"]),
    ]
    if summary["fingerprint"]:
        return [*rows, ("Fingerprint", summary["fingerprint"])]
    lag = f"{summary['worst_lag']:,.2f} s of simulated time behind the clock"
    return [*rows, ("Worst lag", lag)]


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.1%}"


def _points(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.2f} points"


def _eval_text(row: dict[str, Any]) -> str:
    when = ("before deployment", "in round {}, before merging", "after round {}")[row["eval"]]
    parts = [f"{part} {percent(row[f'accuracy_{part}'])}" for part in ("base", "field")]
    if row["cross_entropy"] is not None:
        parts.append(f"cross-entropy {row['cross_entropy']:.3f}")
    return f"{percent(row['accuracy'])} {when.format(row['round'])} ({', '.join(parts)})"


def _domain_rows(found: dict[str, Any] | None) -> Rows:
    if not found or not found["matrix"]:
        return []
    finals = zip(found["names"], map(percent, found["matrix"][-1]), strict=True)
    stages = f"{percent(found['average_accuracy'])} on the domains met so far, "
    stages += f"{percent(found['stage_accuracy'])} on each stage's own; "
    converged = counted(found["rounds_to_converge"], "round")
    if found["bytes_to_converge"] is not None:
        converged += f" over the stages; {format_bytes(found['bytes_to_converge'])} per client"
    return [
        ("Domains", ", ".join(map(" ".join, finals))),
        ("Stages", f"{stages}forgetting {_points(found['forgetting'])}"),
        ("Pool", "n/a" if found["pool_size"] is None else f"{found['pool_size']:.3g} per client"),
        ("Converged", converged),
    ]


def _loss_rows(summary: dict[str, Any]) -> Rows:
    mean, pooled = (summary["cross_entropy"][key] for key in ("mean", "pooled"))
    if mean is None or summary["evals"]:
        return []
    reference = "n/a" if pooled is None else f"{pooled:.3f}"
    return [("Cross-entropy", f"{mean:.3f} (pooled {reference})")]


def _metric_text(name: str, value: float | None) -> str:
    return f"{printable(name)}: {'n/a' if value is None else format(value, '.6g')}"


def _regret_text(summary: dict[str, Any]) -> str:
    text = _points(summary["regret"])
    if error := summary["regret_error"]:
        text += f" ± {100 * error:.2f} from sampling the clients"
    return f"{text} (isolated {_points(summary['isolated_regret'])})"


def _traffic_text(summary: dict[str, Any]) -> str:
    sent, floor, messages = summary["bytes_per_client"], summary["floor"], summary["messages"]
    size = f"{format_bytes(sent)} per client" + (f", {sent / floor:,.1f} floors" if floor else "")
    drops = [f"{n:,} {cause.replace('_', ' ')}" for cause, n in summary["drops"].items() if n]
    return f"{size}; {messages['sent']:,} messages in all, {', '.join(drops) or 'none lost'}"


def _packet_rows(summary: dict[str, Any]) -> Rows:
    if not (packets := summary["packets"]):
        return []
    return [
        ("Packets", f"{packets['sent']:,} in all, of which {packets['retries']:,} were retries")
    ]


def _spending_rows(summary: dict[str, Any]) -> Rows:
    def shares(parts: dict[str, int]) -> str:
        total = sum(parts.values())
        named = ((name.replace("_", " "), size) for name, size in parts.items() if size)
        return ", ".join(f"{size / total:.0%} {name}" for name, size in named)

    rows, budget = [], summary["budget"]
    if budget and summary["bytes"]["sent"]:
        splits = summary["bytes_by_content"], summary["bytes_by_use"]
        rows.append(("Bytes", "; ".join(map(shares, splits))))
    if budget and budget["allowed"] is not None:
        most, allowed = format_bytes(budget["most_sent"]), format_bytes(budget["allowed"])
        withheld = counted(budget["withheld_messages"], "message")
        rows.append(("Budget", f"the busiest client sent {most} of {allowed}; {withheld} withheld"))
    return rows


def _privacy_rows(found: dict[str, Any] | None) -> Rows:
    if not found:
        return []
    rows = []
    if (least := found["min_examples"]) > 1:
        text = f"no vector has under {least} examples behind it. That kept back "
        text += f"{found['withheld']:,} of {found['withheld'] + found['released']:,}"
        if again := found["released_again"]:
            text += f", and left {again:,} that are in several batches unpatched"
        rows.append(("Privacy", text))
    if found["clip"] is not None:
        text = f"{found['clipped']:.0%} of the embeddings were clipped, to {found['clip']:.3g}"
        if found["epsilon"] is not None:
            bound = f"ε = {found['epsilon']:.3g} at δ = {found['delta']:g}"
            if found["most_releases"] > 1:
                bound += f" for an example in {found['most_releases']} batches, and "
                bound += f"{found['epsilon_once']:.3g} for one in a single batch"
            text = f"{bound}; {text}"
        rows.append(("Noise" if found["noise"] else "Clipping", text))
    return rows


def _faulty_rows(summary: dict[str, Any]) -> Rows:
    if not (faulty := len(summary["clients_faulty"])):
        return []
    judged = "; accuracy and exactness are the others'" * (faulty < summary["clients"])
    return [("Faulty", counted(faulty, "client") + judged)]


def _recovery_rows(found: dict[str, int]) -> Rows:
    parts = [counted(count, name[:-1]) for name, count in found.items() if count]
    return [("Recovered", f"by {' and '.join(parts)}")] if parts else []


def _reach_rows(summary: dict[str, Any]) -> Rows:
    """Say what was in reach, if the network kept some example from some client."""
    groups, distinct = summary["reach"], summary["examples"]["distinct"]
    if all(group["examples"] == distinct for group in groups):
        return []
    bests = sorted(group["best"] for group in groups if group["best"] is not None) or [None]
    best = " to ".join(dict.fromkeys([percent(bests[0]), percent(bests[-1])]))
    clients = sum(len(group["clients"]) for group in groups)
    codec = rounding_codec(summary)
    key, have = ("exact_counts", "have exact counts") if codec else ("exact", "are exact")
    exact = sum(len(group["clients"]) for group in groups if group[key])
    components = len({group["component"] for group in groups})
    text = f"at best {best}, in {counted(components, 'component')}; "
    text += f"{exact:,} of {clients:,} clients {have} on what could reach them"
    return [("In reach", text + f", and {codec} rounds their means" * bool(codec))]


def rounding_codec(summary: dict[str, Any]) -> str | None:
    """Return the run's codec, if it may keep means from being exact."""
    codec: str | None = summary["codec"]
    return codec if codec != "float32" and summary["bytes"]["sent"] else None


def _exactness(summary: dict[str, Any]) -> str:
    exact, codec = summary["exact"], rounding_codec(summary)
    error, excess = exact["largest_mean_error"], exact["largest_count_excess"]
    if exact["counts"] and exact["means"]:
        return f"yes: every count equals pooled, and every mean is within {error:.1e}"
    rounding = f"; {codec} {'' if exact['counts'] else 'also '}rounds them" if codec else ""
    counts = "counts equal pooled" if exact["counts"] else "some counts fall short of pooled"
    if excess:
        counts = f"counts up to {excess:.3g} too high"
    return f"no: {counts}; means off by up to {error:.2g} of their length{rounding}"
