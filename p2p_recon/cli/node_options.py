"""The options of `p2p-recon node`."""

from argparse import ArgumentParser
from pathlib import Path


def add_node_commands(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="COMMAND")

    def add(name: str, purpose: str, example: str) -> ArgumentParser:
        return actions.add_parser(
            name,
            help=purpose,
            description=f"{purpose.capitalize()}.",
            epilog=f"example: p2p-recon node {name} {example}",
            allow_abbrev=False,
        )

    key = add("key", "make a key for a new fleet", "fleet.key")
    run = add("run", "run a node until it is stopped", "bob --key-file fleet.key --peer alice:7400")
    learn = add("learn", "show labelled examples to a node", "bob photos/*.jpg --label mug")
    predict = add("predict", "ask a node to classify images or vectors", "bob photo.jpg")
    retract = add("retract", "take examples back from the whole fleet", "bob photo.jpg")
    status = add("status", "show a node's links and classes", "bob --json")
    replay = add("replay", "check that a record's inputs give its outputs", "bob.record")
    contacts = add("contacts", "write recorded contacts as a trace", "*.record --out contacts.csv")

    key.add_argument("file", type=Path, metavar="FILE", help="a new file, for its owner alone")
    for action in (run, learn, predict, retract, status):
        action.add_argument("folder", type=Path, metavar="DIR", help="the node's folder")
    run.add_argument("--key-file", type=Path, required=True, metavar="FILE", help="the fleet's key")
    run.add_argument("--listen", metavar="HOST:PORT", help="(default: a free port on 127.0.0.1)")
    run.add_argument(
        "--peer", action="append", default=[], metavar="HOST:PORT", help="dial it; may be repeated"
    )
    run.add_argument("--record", type=Path, metavar="FILE", help="add inputs and outputs to this")
    for action in (run, replay):
        action.add_argument("--scenario", metavar="FILE", help="the node's backbone and protocol")
        action.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="change a scenario key"
        )
    for action in (learn, predict, retract):
        action.add_argument(
            "inputs",
            type=Path,
            nargs="*" if action is retract else "+",
            metavar="FILE",
            help="an image or a folder of them; or an .npy, an .npz, or a CSV or Parquet table",
        )
        action.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="say how a table is read, as in data.label_column=species",
        )
    learn.add_argument("--label", help="of all the inputs (default: a column, or a folder's name)")
    retract.add_argument("--all", action="store_true", help="all that this node has been shown")
    for action in (predict, status):
        action.add_argument("--json", action="store_true", help="print JSON")
    replay.add_argument("record", type=Path, metavar="RECORD", help="a file from run --record")
    contacts.add_argument("records", type=Path, nargs="+", metavar="RECORD", help="one per node")
    contacts.add_argument("--out", type=Path, required=True, metavar="FILE", help="a CSV file")
