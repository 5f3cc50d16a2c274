"""The sentence at the top of a report, which says what happened."""

from p2p_recon.core.units import counted, format_bytes
from p2p_recon.results.record import Record
from p2p_recon.results.time_unit import time_unit


def outcome_sentence(record: Record) -> str:
    summary = record.summary
    troubles = record.presenter.troubles(summary)
    if not summary["settled"]:
        troubles.append("time ran out before the run settled")
    sent = f"{format_bytes(summary['bytes_per_client'])} sent per client"
    sent = sent if summary["bytes"]["sent"] else "nothing sent"
    time = time_unit(summary["time"]).text(summary["time"], 1)
    text = f"after {time} of simulated time, with {sent}, {_result(record)}."
    if troubles:
        text = f"{', and '.join(troubles)}: {text}"
    return text[0].upper() + text[1:]


def _result(record: Record) -> str:
    summary, measure = record.summary, record.measure
    clients, mean = summary["clients"], summary["accuracy"]["mean"]
    scored = record.metrics.get("clients_evaluated", [summary["clients_running"]])[-1]
    if not scored:
        return f"no {'sound ' if summary['clients_running'] else ''}client was left running"
    if mean is None:
        return f"there were no test examples on which to measure {measure.name}"
    who = f"the {counted(clients, 'client')}"
    if scored < clients:
        state = "running and sound" if summary["clients_faulty"] else "running"
        who = f"the {scored:,} of {clients:,} clients still {state}"
    name = f"{'a mean ' if scored > 1 else 'a final '}{measure.name}"
    return f"{who} had {name} of {measure.text(mean)}{_comparison(record, mean)}"


def _comparison(record: Record, mean: float) -> str:
    presenter, text = record.presenter, record.measure.text
    pooled, isolated = (record.summary["accuracy"][key] for key in ("pooled", "isolated"))
    others = [] if pooled is None else [f"{text(pooled)} for {presenter.pooled_words}"]
    worse = ""
    if isolated is not None:
        alone = f"{text(isolated)} for {presenter.isolated_words}"
        if mean < isolated and text(mean) != text(isolated):
            worse = f", which is worse than the {alone}"
        else:
            others.append(alone)
    if not others:
        return worse
    return f"{worse}{' and compares with' if worse else ', against'} {' and '.join(others)}"
