"""`p2p-recon export` writes a finished run's classifier, trace or animation to one file."""

from argparse import Namespace

from p2p_recon.cli.predict import opened_classifier
from p2p_recon.core.units import format_bytes
from p2p_recon.results.export import export, export_fleet, is_of_the_fleet
from p2p_recon.runner.stored_runs import read_run


def main(options: Namespace) -> bool:
    path = options.out.expanduser()
    if is_of_the_fleet(path):
        export_fleet(read_run(options.run), path, "out", options.client, options.domain)
        print(f"Wrote {path} ({format_bytes(path.stat().st_size)})")
        return True
    with opened_classifier(options) as classifier:
        export(classifier, path, "out")
    print(f"Wrote client {classifier.client} to {path} ({format_bytes(path.stat().st_size)})")
    return True
