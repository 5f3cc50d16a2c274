"""`p2p-recon explain` tells how a class came to a client of a finished run, or where it stopped."""

from argparse import Namespace

from p2p_recon.results.explaining import explain
from p2p_recon.results.folder import read_run_folder


def main(options: Namespace) -> bool:
    print(explain(read_run_folder(options.run.expanduser()), options.client, options.label))
    return True
