"""`p2p-recon predict` classifies images with what a client of a finished run knows."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from p2p_recon.core.arrays import Images
from p2p_recon.core.errors import InputError
from p2p_recon.core.progress import Progress
from p2p_recon.data.archives import list_files
from p2p_recon.data.photos.decoding import is_image
from p2p_recon.experiments.folder import read_run_folder
from p2p_recon.experiments.prediction import ClientClassifier, Prediction
from p2p_recon.scenario.loading import read_stored_scenario


def main(options: Namespace) -> bool:
    folder = options.run.expanduser()
    record = read_run_folder(folder)
    scenario = read_stored_scenario(folder).checked()
    paths = [path for given in options.images for path in _images_at(given)]
    try:
        classifier = ClientClassifier(record, scenario, options.client, options.unknown)
    except InputError as error:
        raise InputError(f"{folder}: {'--' * bool(error.key)}{error}") from None
    for note in classifier.notes:
        Progress().note(f"Note: {note}")
    readable: list[Path] = []
    refusals: list[str] = []

    def images() -> Iterator[Images]:
        for path in paths:
            try:
                image = classifier.read(path)
            except InputError as error:
                refusals.append(str(error))
            else:
                readable.append(path)
                yield image

    found = list(classifier.predict(images()))
    if options.json:
        print(json.dumps(list(map(_as_json, readable, found)), indent=2))
    else:
        sys.stdout.writelines(map(_as_line, readable, found))
    if refusals:
        raise InputError("\n".join(refusals))
    return True


def _as_line(path: Path, found: Prediction) -> str:
    answer = f"unknown\t(nearest: {found.nearest})" if found.label is None else found.label
    return f"{path}\t{answer}\n"


def _images_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (names := sorted(list_files(path, is_image))):
        raise InputError(f"{path}: a folder with no image")
    return [path / name for name in names]


def _as_json(path: Path, found: Prediction) -> dict[str, object]:
    threshold = None if found.threshold == math.inf else found.threshold
    return {"image": str(path), **found._asdict(), "threshold": threshold}
