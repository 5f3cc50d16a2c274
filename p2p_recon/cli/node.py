"""`p2p-recon node` runs a node, and controls one that is running.

Each action imports what it needs, so that `status` answers at once.
"""

import json
import logging
import math
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import p2p_recon
from p2p_recon.cli.node_control import ask, control_server
from p2p_recon.core.errors import InputError, RunError
from p2p_recon.core.units import as_lines, counted


def main(options: Namespace) -> bool:
    actions = _key, _run, _learn, _predict, _retract, _status, _replay, _contacts
    try:
        {action.__name__: action for action in actions}[f"_{options.action}"](options)
    except (InputError, RunError) as error:
        # The readers of files blame a key that a node doesn't have.
        error.args = (_shown(error).removeprefix("data.source: "),)
        raise
    return True


def _shown(text: object) -> str:
    """Spell out control characters, so that another node's text can't drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


class _LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(_shown, super().format(record).split("\n")))


def _key(options: Namespace) -> None:
    from p2p_recon.network.sockets.keys import new_key, write_key

    write_key(options.file, new_key())
    print(f"Wrote {options.file}. Whoever has it can join the fleet, so copy it privately.")


def _scenario(options: Namespace) -> Any:
    from p2p_recon.scenario.loading import RawScenario, find_scenario, parse_overrides

    raw = RawScenario.read(find_scenario(options.scenario)) if options.scenario else RawScenario()
    return raw.changed(parse_overrides(options.set), "--set") if options.set else raw


def _run(options: Namespace) -> None:
    from p2p_recon.network.sockets.keys import read_key

    key, folder = read_key(options.key_file), options.folder.expanduser().absolute()
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormat("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("p2p_recon").setLevel(logging.INFO)
    with (
        suppress(KeyboardInterrupt),
        p2p_recon.Node(
            folder,
            key=key,
            listen=options.listen,
            peers=options.peer,
            scenario=_scenario(options),
            record=options.record,
        ) as node,
        control_server(node, folder) as server,
    ):
        print(f"{options.folder} is listening on {node.address}", flush=True)
        server.serve_forever()


def _batches(options: Namespace, **how: Any) -> list[Any]:
    from p2p_recon.cli.node_inputs import read_batches

    return read_batches(options.inputs, options.set, **how)


def _send(options: Namespace, batch: Any, **arguments: Any) -> Any:
    is_flat = batch.file and batch.inputs.ndim == 2  # It would be taken for one grey image.
    if is_flat and ask(options.folder, "status")["settings"].get("backbone.name"):
        raise InputError(f"{batch.file}: holds vectors, and {options.folder} takes images")
    if batch.columns:
        arguments["columns"] = batch.columns
    try:
        return ask(options.folder, options.action, batch.inputs, **arguments)
    except InputError as error:
        raise InputError(f"{batch.file}, for {error}" if batch.file else str(error)) from None


def _learn(options: Namespace) -> None:
    for batch in _batches(options, to_learn=True, label=options.label):
        _send(options, batch, labels=batch.labels)
        labels = _shown(", ".join(dict.fromkeys(map(str, batch.labels))))
        print(f"Learnt {counted(len(batch.inputs), 'example')} of {labels:.200}")


def _predict(options: Namespace) -> None:
    found = []
    for batch in _batches(options):
        for row, answer in enumerate(_send(options, batch)):
            place = {"file": batch.file, "row": row} if batch.file else {"image": batch.inputs[row]}
            found.append((place, answer))
    if options.json:
        answers = [place | _without_infinities(answer) for place, answer in found]
        print(json.dumps(answers, indent=2, default=str))
        return
    for place, answer in found:
        label = answer["label"]
        cells = ["unknown", "(the node has no label for it yet)"] if label is None else [label]
        print(*map(_shown, [":".join(map(str, place.values())), *cells]), sep="\t")


def _without_infinities(answer: dict[str, Any]) -> dict[str, Any]:
    """JSON has no way to write them, or NaN."""
    undefined = (key for key in ("distance", "threshold") if not math.isfinite(answer[key]))
    return answer | dict.fromkeys(undefined)


def _retract(options: Namespace) -> None:
    if options.all == bool(options.inputs):
        raise InputError("give either the files to take back, or --all")
    if options.all:
        ask(options.folder, "retract_all")
        print("Took back all that this node was shown")
        return
    for batch in _batches(options):
        _send(options, batch)
        print(f"Took back {counted(len(batch.inputs), 'example')}, if known to the fleet")


def _status(options: Namespace) -> None:
    status = ask(options.folder, "status")
    if options.json:
        print(json.dumps(status, indent=2))
        return
    errors = f"{status['errors']:,}; the last: {status['last_error']}"
    _print_rows(
        ("Node", f"{status['identity']} on {status['address']}"),
        ("Width", status["width"] or "not yet known"),
        ("Columns", f"{', '.join(status['columns']):.200}"),
        ("Links", ", ".join(map(str, status["links"])) or "none"),
        *(("Refused", f"{where}: {reason}") for where, reason in status["refusals"].items()),
        ("Messages", _listed(status["messages"])),
        ("Bytes", _listed(status["bytes"])),
        ("Errors", status["errors"] and errors),
        ("Disk", status["disk_error"]),
        counts=status["counts"],
    )


def _listed(numbers: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in numbers.items())


def _print_rows(*rows: tuple[str, object], counts: Mapping[str, int]) -> None:
    classes = (("", f"{label}: {counted(counts[label], 'example')}") for label in sorted(counts))
    rows = *rows, ("Classes", f"{len(counts):,}"), *classes
    print(as_lines([(name, _shown(text)) for name, text in rows if text]))


def _replay(options: Namespace) -> None:
    replay = p2p_recon.Node.replay(options.record, _scenario(options))
    _print_rows(
        ("Replayed", f"{counted(replay.inputs, 'input')}, {counted(replay.outputs, 'output')}"),
        ("Outputs", "differ" if replay.difference else "the same as recorded"),
        counts=replay.counts,
    )
    if replay.difference:
        raise RunError(f"{options.record}: {replay.difference}")


def _contacts(options: Namespace) -> None:
    p2p_recon.Node.write_contacts(options.records, options.out)
    print(f"Wrote {options.out}, which a scenario takes as topology.file")
