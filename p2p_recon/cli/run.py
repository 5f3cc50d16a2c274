"""`p2p-recon run` runs or resumes a scenario, and prints its summary."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from p2p_recon.core.errors import InputError
from p2p_recon.core.files import bundled_folder
from p2p_recon.core.user_code import importing_afresh
from p2p_recon.engine.callbacks import Callbacks
from p2p_recon.results.folder import output_path
from p2p_recon.scenario.finding import find_code, names_a_module
from p2p_recon.scenario.loading import RawScenario, dotted, find_scenario, parse_overrides


def main(options: Namespace) -> bool:
    changes = parse_overrides(options.set)
    raw, out = _stored_run(options.scenario, options.out) if options.resume else (None, options.out)
    raw = raw or _scenario(options.scenario, dict(dotted(dict(changes))))
    raw = raw.changed(changes, "--set")
    raw.with_files_found()  # A mistake is told before the slow imports.

    from p2p_recon.core.progress import Progress
    from p2p_recon.core.units import as_lines
    from p2p_recon.results.report.summary import summary_rows
    from p2p_recon.runner.in_folder import run_in_folder

    name = raw.path.stem if raw.path else "run"
    with _imported_callbacks(options.callback, raw.folder) as callbacks:
        record, folder = run_in_folder(
            raw, out, name, "--out", Progress(), options.started, callbacks, resume=options.resume
        )
    seconds = record.summary["seconds"]
    rows = [
        *summary_rows(record),
        ("Took", f"{seconds['total']:.1f} s, of which {seconds['simulate']:.1f} s simulating"),
        ("Results", str(folder)),
    ]
    if (report := folder / "report.html").exists():
        rows.append(("Report", str(report)))
    print(as_lines(rows))
    return True


@contextmanager
def _imported_callbacks(paths: list[str], folder: Path) -> Iterator[Callbacks]:
    if not all(map(names_a_module, paths)):
        raise InputError("must be module:callable, such as logger:log", key="--callback")
    with importing_afresh([folder, Path.cwd()]) if paths else nullcontext():
        yield Callbacks(find_code("--callback", path) for path in paths)


def _stored_run(given: str | None, out: Path | None) -> tuple[RawScenario | None, Path | None]:
    """Return any stored scenario, and the folder. A folder as `--out` or SCENARIO is enough."""
    folder = out if given is None else Path(given)
    if folder and not (given and out):
        from p2p_recon.runner.in_folder import stored_scenario

        if raw := stored_scenario(output_path(folder, "")):
            return raw, folder
    return None, out


def _scenario(given: str | None, changes: dict[str, Any]) -> RawScenario:
    """With no scenario, run the demo. Its clients, missions and faults suit only its own data."""
    if given is not None:
        return RawScenario.read(find_scenario(given))
    if "data.source" in changes:
        return RawScenario()
    return RawScenario.read(bundled_folder("scenarios") / "demo.yaml")
