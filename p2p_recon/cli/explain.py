"""`p2p-recon explain` tells how a class came to a client of a finished run, or where it stopped."""

from argparse import Namespace

from p2p_recon.runner.stored_runs import read_run


def main(options: Namespace) -> bool:
    record = read_run(options.run)
    print(record.presenter.explain(record, options.client, options.label))
    return True
