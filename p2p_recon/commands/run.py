"""`p2p-recon run`."""

from argparse import Namespace

from p2p_recon.basics.files import bundled_folder
from p2p_recon.scenario.loading import Draft, find_scenario, parse_overrides


def main(options: Namespace) -> bool:
    given = options.scenario
    path = bundled_folder("scenarios") / "demo.yaml" if given is None else find_scenario(given)
    draft = Draft.read(path).changed(parse_overrides(options.set), "--set")
    draft.with_files_found()  # A mistake is told before the slow imports.

    from p2p_recon.basics.progress import Progress
    from p2p_recon.basics.wording import as_lines
    from p2p_recon.results.destination import run_folder
    from p2p_recon.results.folder import write_run_folder
    from p2p_recon.results.table import summary_rows
    from p2p_recon.simulation.running import simulate

    with run_folder(options.out, path.stem, "--out") as folder:
        record = simulate(draft, Progress(), options.started)
        write_run_folder(folder, record)
    seconds = record.summary["seconds"]
    rows = [
        *summary_rows(record.summary),
        ("Took", f"{seconds['total']:.1f} s, of which {seconds['simulate']:.1f} s simulating"),
        ("Results", str(folder)),
        ("Report", str(folder / "report.html")),
    ]
    print(as_lines(rows))
    return True
