"""checkpoint.msgpack: an unfinished run, in one file. docs/checkpoints.md describes it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import xxhash

from p2p_recon.basics.errors import InputError
from p2p_recon.basics.files import replacing
from p2p_recon.engine.examiner import Tally
from p2p_recon.prototypes.exam import Score

FORMAT = 1
"""It covers every built-in peer's state. tests/stored has a checkpoint of each protocol and each
learner, which must go on resuming."""


@dataclass(frozen=True)
class Checkpoint:
    """One with no snapshots only tells which run a folder is for."""

    keys: dict[str, Any]
    """The scenario's, less any objects from Python."""

    folder: str
    """Where its protocol's module is looked for."""

    digests: dict[str, str] = field(default_factory=dict)
    """Of what the keys name but don't hold, such as the data."""

    hosts: list[list[int]] = field(default_factory=list)
    snapshots: list[bytes] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)
    time_us: int = 0
    simulate_s: float = 0
    recoveries: dict[str, int] = field(default_factory=lambda: {"resumes": 0, "rollbacks": 0})


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    body = msgpack.packb(
        vars(checkpoint), default=lambda numbers: numbers.tolist(), unicode_errors="surrogateescape"
    )
    header = msgpack.packb({"format": FORMAT, "digest": xxhash.xxh3_128_hexdigest(body)})
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.writelines([header, body])


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file:
            reader = msgpack.Unpacker(file, max_buffer_size=4096)
            header = next(reader)
            if header["format"] > FORMAT:
                cause = f"{header['format']} is newer than format {FORMAT}; upgrade p2p-recon"
                raise InputError(f"{path}: format: {cause}")
            file.seek(reader.tell())
            body = file.read()
        if xxhash.xxh3_128_hexdigest(body) != header["digest"]:
            raise ValueError
        parts = msgpack.unpackb(body, strict_map_key=False, unicode_errors="surrogateescape")
        return Checkpoint(**parts | {"tallies": list(map(_tally, parts["tallies"]))})
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}") from None
    except (ValueError, TypeError, LookupError, StopIteration, msgpack.UnpackException):
        cause = "damaged, or not written by p2p-recon; remove its folder to start again"
        raise InputError(f"{path}: {cause}") from None


def _tally(stored: list[Any]) -> Tally:
    def score(parts: list[Any]) -> Score:
        return Score._make([*parts[:-1], tuple(parts[-1])])

    tally = Tally._make(stored)
    return tally._replace(
        scores={client: score(parts) for client, parts in stored[3].items()},
        holders=np.array(tally.holders),
        held=np.array(tally.held),
        aggregator=tally.aggregator and score(stored[6]),
    )
