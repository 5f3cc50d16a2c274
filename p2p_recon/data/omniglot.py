"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015).

As in Federated Reconnaissance, `images_background` holds the base classes and `images_evaluation`
the field classes. The last 5 by name of a character's 20 drawings are for testing.
"""

import tempfile
from collections import Counter
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from p2p_recon.core.arrays import Images
from p2p_recon.core.cache import cache_folder, find_data
from p2p_recon.core.dataset import Dataset
from p2p_recon.data.archives import download_failed, downloading, read_files, source_error
from p2p_recon.data.photos.decoding import benchmark_image
from p2p_recon.data.splits import content_ids, last_of_each_class

FIELD_PART, BASE_PART = "images_evaluation", "images_background"
TEST_PER_CLASS = 5
SIDE = 28
MAX_ZIP_BYTES = 200_000_000


def load_omniglot(side: int = SIDE) -> Dataset:
    parts = [_read_part(_found(part), part) for part in (FIELD_PART, BASE_PART)]
    files = parts[0] | parts[1]
    characters = [name.rpartition("/")[0] for name in files]
    numbers = {character: number for number, character in enumerate(dict.fromkeys(characters))}
    labels = np.array([numbers[character] for character in characters])
    return Dataset(
        title="Omniglot",
        inputs=np.stack([_decode(*file, side) for file in files.items()])[:, None],
        ids=content_ids(list(files.values())),
        names=np.array(list(files)),
        labels=labels,
        is_test=last_of_each_class(labels, TEST_PER_CLASS),
        class_names=np.array([character.partition("/")[2] for character in numbers]),
        field_classes=sum(character.startswith(FIELD_PART) for character in numbers),
        quarter_turns=True,
    )


def _found(part: str) -> Path:
    folders = "omniglot", "omniglot-py", "omniglot/python", ""
    if path := find_data(folders, (f"{part}.zip", part)):
        return path
    from torchvision.datasets import Omniglot

    target = cache_folder() / "omniglot" / f"{part}.zip"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch, downloading():
            Omniglot(scratch, background=part == BASE_PART, download=True)
            return Path(scratch, Omniglot.folder, target.name).replace(target)
    except (OSError, RuntimeError) as error:
        advice = (
            f"Take {BASE_PART}.zip and {FIELD_PART}.zip from the python folder of "
            "github.com/brendenlake/omniglot; put them, or their unzipped folders,"
        )
        raise download_failed(f"Omniglot's {part}", error, advice, "omniglot") from None


def _read_part(path: Path, part: str) -> dict[str, bytes]:
    """Return the drawings in order, as `part/alphabet/character/file`, whatever wraps them."""
    found = read_files(path, _is_drawing, MAX_ZIP_BYTES)
    files = {"/".join((part, *name.parts[-3:])): content for name, content in found.items()}
    if not files:
        raise source_error(f"{path} holds no ALPHABET/CHARACTER/*.png")
    for character, drawings in Counter(name.rpartition("/")[0] for name in files).items():
        if drawings <= TEST_PER_CLASS:
            cause = f"{path} is incomplete: {character} has {drawings} of its 20 drawings"
            raise source_error(cause)
    return dict(sorted(files.items()))


def _is_drawing(name: PurePosixPath) -> bool:
    return name.suffix.lower() == ".png" and len(name.parts) >= 3


def _decode(name: str, content: bytes, side: int) -> Images:
    drawing = benchmark_image(content, "L", f"Omniglot's {name}")
    return np.asarray(ImageOps.invert(drawing.resize((side, side), Image.Resampling.BOX)))
