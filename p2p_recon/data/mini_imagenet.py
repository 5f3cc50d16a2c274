"""mini-ImageNet (Vinyals et al., 2016), split as in Federated Reconnaissance.

The first half of the classes are base classes, in the order of `classes.txt`. The last sixth of a
class's images by name are for testing, which is 100 of the full set's 600.
"""

import io
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from p2p_recon.arrays import Images
from p2p_recon.data.dataset import Dataset, content_ids, last_of_each_class
from p2p_recon.data.image_files import find_data, read_files, where_to_put
from p2p_recon.errors import InputError
from p2p_recon.files import read_text

SIDE = 84
TEST_SHARE = 6
MAX_ZIP_BYTES = 8_000_000_000
_FOLDERS = ("mini-imagenet", "mini_imagenet", "miniImagenet", "miniimagenet")
_KEY = "data.source"


def load_mini_imagenet() -> Dataset:
    folder = find_data([""], _FOLDERS)
    if folder is None or not folder.is_dir():
        raise InputError(
            "mini-ImageNet is not on this machine, and its licence allows no download. Put its "
            f"class folders, or one zip of them, in {where_to_put(_FOLDERS[0])}",
            key=_KEY,
        )
    files = _read_images(folder)
    order, is_listed = _class_order(folder, {name.parent.name for name in files})
    base_classes = len(order) // 2
    class_names = order[base_classes:] + order[:base_classes]
    label_of = {name: label for label, name in enumerate(class_names)}
    names = sorted(
        (name for name in files if name.parent.name in label_of),
        key=lambda name: (label_of[name.parent.name], name.name),
    )
    labels = np.array([label_of[name.parent.name] for name in names])
    sizes = np.bincount(labels)
    if len(order) < 2 or sizes.min() < TEST_SHARE:
        cause = f"{len(order)} classes, and {class_names[sizes.argmin()]} has {sizes.min()} images"
        raise InputError(f"{folder} is incomplete: it has {cause}", key=_KEY)
    images = np.empty((len(names), 3, SIDE, SIDE), dtype=np.uint8)
    for row, name in enumerate(names):
        images[row] = _decode(name, files[name])
    return Dataset(
        title="mini-ImageNet" + ("" if is_listed else " (no classes.txt, so in sorted order)"),
        inputs=images,
        ids=content_ids([files[name] for name in names]),
        names=np.array([f"{name.parent.name}/{name.name}" for name in names]),
        labels=labels,
        is_test=last_of_each_class(labels, int(sizes.min()) // TEST_SHARE),
        class_names=np.array(class_names),
        field_classes=len(order) - base_classes,
    )


def _read_images(folder: Path) -> dict[PurePosixPath, bytes]:
    def is_image(name: PurePosixPath) -> bool:
        return name.suffix.lower() in (".jpg", ".jpeg", ".png") and len(name.parts) >= 2

    if files := read_files(folder, is_image, MAX_ZIP_BYTES):
        return files
    zips = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".zip")
    if len(zips) > 1:
        cause = f"{folder} holds {' and '.join(path.name for path in zips)}; leave one zip there"
        raise InputError(cause, key=_KEY)
    if zips and (files := read_files(zips[0], is_image, MAX_ZIP_BYTES)):
        return files
    raise InputError(f"{folder} holds no CLASS/*.jpg, and no zip of them", key=_KEY)


def _class_order(folder: Path, found: set[str]) -> tuple[list[str], bool]:
    """The classes, and whether a file gave their order."""
    path = folder / "classes.txt"
    if not path.exists():
        return sorted(found), False
    order: list[str] = []
    for number, line in enumerate(read_text(path, max_bytes=10**6, key=_KEY).split("\n"), 1):
        if not (name := line.strip()):
            continue
        if name in order or name not in found:
            cause = "is listed twice" if name in order else "has no folder of images"
            raise InputError(f"{path}, line {number}: {name!r} {cause}", key=_KEY)
        order.append(name)
    if not order:
        raise InputError(f"{path} lists no class", key=_KEY)
    return order, True


def _decode(name: PurePosixPath, content: bytes) -> Images:
    try:
        image = Image.open(io.BytesIO(content), formats=["JPEG", "PNG"]).convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise InputError(f"mini-ImageNet's {name} is not a readable image", key=_KEY) from None
    if image.size != (SIDE, SIDE):
        image = ImageOps.fit(image, (SIDE, SIDE))
    return np.asarray(image).transpose(2, 0, 1)
