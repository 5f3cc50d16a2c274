"""`p2p-recon run` runs or resumes a scenario, and prints its summary."""

from argparse import Namespace
from pathlib import Path

from p2p_recon.core.files import bundled_folder
from p2p_recon.experiments.folder import output_path
from p2p_recon.scenario.loading import RawScenario, find_scenario, parse_overrides


def main(options: Namespace) -> bool:
    raw, out = _scenario_and_folder(options.scenario, options.out, resume=options.resume)
    raw = raw.changed(parse_overrides(options.set), "--set")
    raw.with_files_found()  # A mistake is told before the slow imports.

    from p2p_recon.core.progress import Progress
    from p2p_recon.core.units import as_lines
    from p2p_recon.experiments.report.table import summary_rows
    from p2p_recon.experiments.resuming import run_in_folder

    name = raw.path.stem if raw.path else "run"
    record, folder = run_in_folder(
        raw, out, name, "--out", Progress(), options.started, resume=options.resume
    )
    seconds = record.summary["seconds"]
    rows = [
        *summary_rows(record.summary),
        ("Took", f"{seconds['total']:.1f} s, of which {seconds['simulate']:.1f} s simulating"),
        ("Results", str(folder)),
        ("Report", str(folder / "report.html")),
    ]
    print(as_lines(rows))
    return True


def _scenario_and_folder(
    given: str | None, out: Path | None, *, resume: bool
) -> tuple[RawScenario, Path | None]:
    """Return the scenario and folder. To resume, a folder as `--out` or SCENARIO is enough."""
    folder = out if given is None else Path(given)
    if resume and folder and not (given and out):
        from p2p_recon.experiments.resuming import stored_scenario

        if raw := stored_scenario(output_path(folder, "")):
            return raw, folder
    demo = bundled_folder("scenarios") / "demo.yaml"
    return RawScenario.read(demo if given is None else find_scenario(given)), out
