"""Where a run's folder goes."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from p2p_recon.core.errors import InputError
from p2p_recon.core.files import WriteError
from p2p_recon.experiments.record import BACKBONE, CLASSIFIERS, PROJECTION

CHECKPOINT, _LOCK = "checkpoint.msgpack", ".p2p-recon.lock"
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
    BACKBONE,
    PROJECTION,
    CLASSIFIERS,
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
def run_folder(
    given: Path | None, name: str, option: str, *, may_be_unfinished: bool = False
) -> Iterator[Path]:
    """Make the folder first, so that no result is lost to a bad path."""
    folder = lasting_path(given, name)

    def check() -> None:
        is_unfinished = (folder / CHECKPOINT).exists() and not (folder / "summary.json").exists()
        taken = [file for file in (*RUN_FILES, CHECKPOINT) if os.path.lexists(folder / file)]
        if taken and not (is_unfinished and may_be_unfinished):
            cause = f"{folder} already holds {taken[0]}; remove it or pick another folder"
            raise InputError(f"{option}: {cause}")

    if given is None:
        with _writing(folder.parent, "run folder", option):
            folder = _numbered_folder(folder.parent, name)
    with _writing(folder, "run folder", option):
        check()
    with claimed(folder, "run", option, is_new=given is None):
        check()  # Another run may have ended here meanwhile.
        yield folder


@contextmanager
def claimed(folder: Path, kind: str, option: str, *, is_new: bool = False) -> Iterator[None]:
    """Make the folder, keep others out, and leave no empty one. A killed process's lock is free."""
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    with _writing(folder, "run folder" if kind == "run" else kind, option):
        is_new = is_new or not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            cause = f"another {kind} is running in {folder}; wait for it, or pick another folder"
            raise InputError(f"{option}: {cause}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def _writing(folder: Path, what: str, option: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise WriteError(error.errno, error.strerror, str(folder)) from None
        raise InputError(f"{option}: can't write a {what} at {folder}: {error.strerror}") from None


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
