"""Where a run's folder goes."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from p2p_recon.basics.errors import InputError

RUN_FILES = (
    "scenario.yaml",
    "summary.json",
    "metrics.csv",
    "observations.csv",
    "links.csv",
    "faults.csv",
    "rounds.csv",
    "domains.csv",
    "prototypes.npz",
    "spread.npz",
    "graph.json",
    "backbone.safetensors",
    "projection.safetensors",
    "classifiers.safetensors",
    "report.html",
    "sweep.json",
)


def is_in_job_copy(path: Path) -> bool:
    """Whether this lies in the copy of a job's working directory, which Ray later deletes."""
    return "/runtime_resources/working_dir_files/" in path.absolute().as_posix()


def lasting_path(given: Path | None, name: str) -> Path:
    """The given folder, or else `runs/NAME`. A job's go outside its working directory."""
    in_job = is_in_job_copy(Path.cwd())
    root = Path.home() / "p2p-recon-runs" if in_job else Path.cwd()
    if given is None:
        return root / name if in_job else root / "runs" / name
    return root / given.expanduser()


@contextmanager
def run_folder(given: Path | None, name: str, option: str) -> Iterator[Path]:
    """Make the folder first, so that no result is lost to a bad path. Leave no empty one."""
    folder = lasting_path(given, name)
    try:
        if given is None:
            folder, is_new = _numbered_folder(folder.parent, name), True
        else:
            is_new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = f"can't write a run folder at {given or folder.parent}: {error.strerror}"
        raise InputError(f"{option}: {cause}") from None
    if taken := [file for file in RUN_FILES if (folder / file).exists()]:
        raise InputError(
            f"{option}: {folder} already holds {taken[0]}; remove it or pick another folder"
        )
    try:
        yield folder
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def _numbered_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    numbers, folder = count(2), parent / stem
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = parent / f"{stem}-{next(numbers)}"
        else:
            return folder
