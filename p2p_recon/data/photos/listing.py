"""What a folder or a table says of each image, before any is read."""

from typing import NamedTuple

from p2p_recon.data.archives import File

SPLITS = ("train", "val", "test")
SPLIT_OF = {split: split for split in SPLITS}
SPLIT_OF |= {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


class Listed(NamedTuple):
    name: str
    """Its path from the source."""

    file: File
    label: str
    place: str
    """The folder, or the table and its line."""

    split: str | None = None
    client: str | None = None
    time_us: int | None = None


def tested_split(splits: set[str | None]) -> str:
    """`val` is tested on if there is no `test`, and otherwise trained on."""
    return "test" if "test" in splits else "val"
