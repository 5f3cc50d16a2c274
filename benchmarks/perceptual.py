"""What `data.ids: perceptual` misses and confuses, in a folder or zip of class folders.

python benchmarks/perceptual.py PATH
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from p2p_recon.data.archives import list_files
from p2p_recon.data.photos.decoding import (
    MOST_DIFFERING_BITS,
    is_image,
    perceptual_hash,
    shared_ids,
    upright,
)

BITS = (0, 2, MOST_DIFFERING_BITS, 6, 8, 10)
RESHARES = {
    "JPEG at quality 75": (lambda image: image, 75),
    "JPEG at quality 30": (lambda image: image, 30),
    "Half the size, quality 75": (lambda image: image.reduce(2), 75),
    "Twice the size, quality 75": (lambda image: ImageOps.scale(image, 2), 75),
    "A fifth brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.2), 95),
    "5% cut from each edge": (lambda image: ImageOps.crop(image, min(image.size) // 20), 95),
}


def look_of_copy(image, change, quality):
    change(image).save(copy := io.BytesIO(), "JPEG", quality=quality)
    return perceptual_hash(Image.open(copy))


def main(path):
    originals = {}
    for name, file in sorted(list_files(path, is_image).items()):
        image, content_id = upright(file, 512)
        copies = [look_of_copy(image, *how) for how in RESHARES.values()]
        originals.setdefault(content_id, (str(name.parent), [perceptual_hash(image), *copies]))
    labels = np.unique([folder for folder, _ in originals.values()], return_inverse=True)[1]
    evaluations = np.array([each for _, each in originals.values()], np.uint64)
    ids = np.arange(len(labels), dtype=np.uint64)

    def row(title, shares):
        print(f"| {title} |", " | ".join(f"{share:.2%}" for share in shares), "|")

    print(f"{len(ids):,} distinct files\n\n| Bits that may differ |", *(f"{at} |" for at in BITS))
    for column, title in enumerate(RESHARES, 1):
        both = np.arange(2 * len(ids)), evaluations[:, [0, column]].T.ravel(), np.tile(labels, 2)
        found = (shared_ids(*both, bits).reshape(2, -1) for bits in BITS)
        row(f"Missed: {title}", ((original != copy).mean() for original, copy in found))
    merged = ((shared_ids(ids, evaluations[:, 0], labels, bits) != ids).mean() for bits in BITS)
    row("Taken for another file", merged)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
