"""mini-ImageNet (Vinyals et al., 2016), split as in Federated Reconnaissance.

The first half of the classes are base classes, in the order of `classes.txt`. The last sixth of a
class's images by name are for testing, which is 100 of the full set's 600.
"""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from p2p_recon.core.arrays import Images
from p2p_recon.core.dataset import Dataset, content_ids, last_of_each_class
from p2p_recon.core.errors import InputError
from p2p_recon.core.files import read_text
from p2p_recon.data.mini_imagenet_files import Photo, read_photos
from p2p_recon.data.named_sets import find_data, where_to_put
from p2p_recon.scenario.data import SOURCE_KEY

SIDE = 84
TEST_SHARE = 6
_FOLDERS = ("mini-imagenet", "mini_imagenet", "miniImagenet", "miniimagenet")


def load_mini_imagenet(split: str = "halves", side: int = SIDE) -> Dataset:
    folder = find_data([""], _FOLDERS)
    if folder is None or not folder.is_dir():
        raise InputError(
            "mini-ImageNet is not on this machine, and its licence allows no download. Put its "
            "class folders, or its images and CSV files, or one zip of either, in "
            f"{where_to_put(_FOLDERS[0])}",
            key=SOURCE_KEY,
        )
    found = read_photos(folder)
    order, is_listed = _class_order(folder, {photo.label for photo in found})
    base, field = order[: len(order) // 2], order[len(order) // 2 :]
    if split == "standard":
        base, field = (_classes_of(part, order, found, folder) for part in ("train", "test"))
    class_names = field + base
    label_of = {name: label for label, name in enumerate(class_names)}
    photos = sorted(
        (photo for photo in found if photo.label in label_of),
        key=lambda photo: (label_of[photo.label], photo.file),
    )
    labels = np.array([label_of[photo.label] for photo in photos])
    sizes = np.bincount(labels)
    if len(order) < 2 or sizes.min() < TEST_SHARE:
        cause = f"{len(order)} classes, and {class_names[sizes.argmin()]} has {sizes.min()} images"
        raise InputError(f"{folder} is incomplete: it has {cause}", key=SOURCE_KEY)
    images = np.empty((len(photos), 3, side, side), dtype=np.uint8)
    for row, photo in enumerate(photos):
        images[row] = _decode(photo, side)
    return Dataset(
        title="mini-ImageNet" + ("" if is_listed else " (no classes.txt, so in sorted order)"),
        inputs=images,
        ids=content_ids([photo.content for photo in photos]),
        names=np.array([photo.name for photo in photos]),
        labels=labels,
        is_test=last_of_each_class(labels, int(sizes.min()) // TEST_SHARE),
        class_names=np.array(class_names),
        field_classes=len(field),
    )


def _classes_of(part: str, order: list[str], photos: list[Photo], folder: Path) -> list[str]:
    own = {photo.label for photo in photos if photo.part == part}
    if own & {photo.label for photo in photos if photo.part != part}:
        raise InputError(f"{folder} has classes both in {part} and outside it", key="data.split")
    if classes := [name for name in order if name in own]:
        return classes
    cause = f"standard needs a {part} folder or {part}.csv with classes, and {folder} has none"
    raise InputError(cause, key="data.split")


def _class_order(folder: Path, found: set[str]) -> tuple[list[str], bool]:
    """The classes, and whether a file gave their order."""
    path = folder / "classes.txt"
    if not path.exists():
        return sorted(found), False
    order: list[str] = []
    for number, line in enumerate(read_text(path, max_bytes=10**6, key=SOURCE_KEY).split("\n"), 1):
        if not (name := line.strip()):
            continue
        if name in order or name not in found:
            cause = "is listed twice" if name in order else "has no images"
            raise InputError(f"{path}, line {number}: {name!r} {cause}", key=SOURCE_KEY)
        order.append(name)
    if not order:
        raise InputError(f"{path} lists no class", key=SOURCE_KEY)
    return order, True


def _decode(photo: Photo, side: int) -> Images:
    try:
        image = Image.open(io.BytesIO(photo.content), formats=["JPEG", "PNG"]).convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise InputError(
            f"mini-ImageNet's {photo.name} is not a readable image", key=SOURCE_KEY
        ) from None
    if image.size != (side, side):
        image = ImageOps.fit(image, (side, side))
    return np.asarray(image).transpose(2, 0, 1)
