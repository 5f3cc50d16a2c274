"""`p2p-recon export` writes the classifier of a client of a finished run to one file."""

from argparse import Namespace

from p2p_recon.core.units import format_bytes
from p2p_recon.experiments.commands.predict import opened_classifier
from p2p_recon.experiments.export import export


def main(options: Namespace) -> bool:
    path = options.out.expanduser()
    with opened_classifier(options) as classifier:
        export(classifier, path, "out")
    print(f"Wrote client {classifier.client} to {path} ({format_bytes(path.stat().st_size)})")
    return True
