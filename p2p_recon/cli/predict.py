"""`p2p-recon predict` classifies images or vectors with what a client of a finished run knows."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from p2p_recon.core.errors import InputError
from p2p_recon.core.progress import Progress
from p2p_recon.data.archives import list_files
from p2p_recon.data.new_inputs import holds_array
from p2p_recon.data.photos.decoding import is_image
from p2p_recon.results.prediction import ClientClassifier, open_classifier
from p2p_recon.runner.stored_runs import read_run
from p2p_recon.scenario.loading import read_stored_scenario


@contextmanager
def opened_classifier(options: Namespace) -> Iterator[ClientClassifier]:
    """Yield the classifier that the options choose. Errors name the folder, and notes follow."""
    folder = options.run.expanduser()
    record = read_run(folder)
    scenario = read_stored_scenario(folder).checked()
    try:
        yield (classifier := open_classifier(record, scenario, options.client, options.domain))
    except InputError as error:
        dashes = "--" if error.key in vars(options) else ""
        raise InputError(f"{folder}: {dashes}{error}") from None
    for note in classifier.notes:
        Progress().note(f"Note: {note}")


def main(options: Namespace) -> bool:
    with opened_classifier(options) as classifier:
        threshold = classifier.threshold(options.unknown)
    paths = options.inputs
    if classifier.has_images:
        paths = [path for given in paths for path in _images_at(given)]
    places: list[dict[str, object]] = []
    refusals: list[str] = []

    def inputs() -> Iterator[NDArray[Any]]:
        for path in paths:
            has_rows = holds_array(path) or not classifier.has_images
            try:
                for row, each in enumerate(classifier.read(path)):
                    places.append({"file": path, "row": row} if has_rows else {"image": path})
                    yield each
            except InputError as error:
                refusals.append(str(error))

    found = zip(places, classifier.predict(inputs(), threshold), strict=True)
    if options.json:
        answers = [place | classifier.as_json(answer) for place, answer in found]
        print(json.dumps(answers, indent=2, default=str))
    else:
        for place, answer in found:
            print(":".join(map(str, place.values())), classifier.as_text(answer), sep="\t")
    if refusals:
        raise InputError("\n".join(dict.fromkeys(refusals)))
    return True


def _images_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (names := sorted(list_files(path, is_image))):
        raise InputError(f"{path}: a folder with no image")
    return [path / name for name in names]
