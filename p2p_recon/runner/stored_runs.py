"""Opening what was stored, with the presenter of the family that made it."""

import pkgutil
from functools import cache
from pathlib import Path

from p2p_recon.core.registry import PRESENTERS
from p2p_recon.results.folder import read_run_folder
from p2p_recon.results.presenter import Presenter
from p2p_recon.results.record import Record


@cache
def presenter_of(family: str) -> Presenter:
    kind: type[Presenter] = pkgutil.resolve_name(f"p2p_recon.{PRESENTERS[family]}")
    return kind()


def read_run(folder: Path) -> Record:
    return read_run_folder(folder.expanduser(), presenter_of)
