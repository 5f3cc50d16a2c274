"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015).

As in Federated Reconnaissance, `images_background` holds the base classes and `images_evaluation`
the field classes. The last 5 by name of a character's 20 drawings are for testing.
"""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from p2p_recon.core.cache import cache_folder, find_data
from p2p_recon.core.dataset import Dataset
from p2p_recon.data.archives import downloading_data, read_files, source_error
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
    drawings = (benchmark_image(files[name], "L", f"Omniglot's {name}") for name in files)
    small = (drawing.resize((side, side), Image.Resampling.BOX) for drawing in drawings)
    return Dataset(
        title="Omniglot",
        inputs=np.stack([np.asarray(ImageOps.invert(each)) for each in small])[:, None],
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
    advice = (
        f"Take {BASE_PART}.zip and {FIELD_PART}.zip from the python folder of "
        "github.com/brendenlake/omniglot; put them, or their unzipped folders,"
    )
    with downloading_data(f"Omniglot's {part}", advice, "omniglot"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            Omniglot(scratch, background=part == BASE_PART, download=True)
            return Path(scratch, Omniglot.folder, target.name).replace(target)


def _read_part(path: Path, part: str) -> dict[str, bytes]:
    """Return the drawings in order, as `part/alphabet/character/file`, whatever wraps them."""
    found = read_files(path, lambda name: name.match("*/*/*.[pP][nN][gG]"), MAX_ZIP_BYTES)
    files = {"/".join((part, *name.parts[-3:])): content for name, content in found.items()}
    if not files:
        raise source_error(f"{path} holds no ALPHABET/CHARACTER/*.png")
    for character, drawings in Counter(name.rpartition("/")[0] for name in files).items():
        if drawings <= TEST_PER_CLASS:
            cause = f"{path} is incomplete: {character} has {drawings} of its 20 drawings"
            raise source_error(cause)
    return dict(sorted(files.items()))
