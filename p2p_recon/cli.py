"""The command line. It imports the rest only when needed, so that `--help` answers at once."""

import argparse
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from p2p_recon import __version__
from p2p_recon.errors import InputError, RunError

DONE, FAILED, BAD_INPUT = 0, 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # As Ctrl-C.
    try:
        _run(options.scenario, options.set, options.out)
    except InputError as error:
        print(f"p2p-recon: {error}", file=sys.stderr)
        return BAD_INPUT
    except (RunError, OSError) as error:
        print(f"p2p-recon: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("p2p-recon: interrupted", file=sys.stderr)
        return FAILED
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    return DONE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="p2p-recon",
        description="Simulate a fleet of clients that learn class prototypes and gossip them.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="run a scenario and write its run folder",
        description="Run a scenario and write its run folder.",
        epilog="example: p2p-recon run demo --set gossip.protocol=naive --set network.loss=10%",
        allow_abbrev=False,
    )
    run.add_argument(
        "scenario",
        nargs="?",
        metavar="SCENARIO",
        help="a YAML file, or a bundled scenario such as omniglot "
        "(default: demo, rendered glyphs on 4 client actors)",
    )
    run.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change a scenario key"
    )
    run.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (default: runs/NAME-DATE-TIME)"
    )
    return parser


def _run(given: str | None, overrides: list[str], out: Path | None) -> None:
    started = time.monotonic()
    from p2p_recon.files import bundled_folder
    from p2p_recon.scenario.loading import find_scenario, load_scenario

    path = bundled_folder("scenarios") / "demo.yaml" if given is None else find_scenario(given)
    scenario, origin = load_scenario(path, overrides)

    from p2p_recon.progress import Progress
    from p2p_recon.results.destination import run_folder
    from p2p_recon.results.folder import write_run_folder
    from p2p_recon.results.table import summary_rows
    from p2p_recon.simulation import simulate

    with run_folder(out, path.stem) as folder:
        try:
            outcome = simulate(scenario, Progress())
        except InputError as error:
            raise origin.locate(error) from None
        summary = write_run_folder(folder, outcome, started)
    seconds = summary["seconds"]
    for name, text in [
        *summary_rows(summary),
        ("Took", f"{seconds['total']:.1f} s, of which {seconds['simulate']:.1f} s simulating"),
        ("Results", str(folder)),
        ("Report", str(folder / "report.html")),
    ]:
        print(f"{name:<12} {text}")
