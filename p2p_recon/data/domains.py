"""Data sets that show the same classes in several domains: letters, digits, photos or rows."""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter, ImageOps

from p2p_recon.core.arrays import Ids
from p2p_recon.core.cache import cache_folder, find_data
from p2p_recon.core.dataset import Dataset, ObservationLog
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.streams import Stream
from p2p_recon.data import rows, splits
from p2p_recon.data.archives import ArraysInFile, downloading_data, located, source_error
from p2p_recon.data.columns import as_column, as_labels
from p2p_recon.data.photos import domain_folders
from p2p_recon.data.photos.decoding import Resizing, decode_all
from p2p_recon.data.reading import read_examples
from p2p_recon.scenario.data import MAX_STAGES, Data

_STYLE_CLASSES, _STYLE_TRAIN_PER_CLASS, _STYLE_TEST_PER_CLASS = 10, 80, 30
DIGIT_SIDE = 32
_Digits: TypeAlias = tuple[NDArray[np.uint8], NDArray[Any]]
"""Digits are images [n, height, width] or [n, height, width, 3], and their labels."""
PHOTO_SIDE = 128
_NAMED = {
    "office31": ("Office-31", ["office31", "office-31", "Office31", "Office-31"]),
    "domainnet": ("DomainNet", ["domainnet", "domain-net", "DomainNet"]),
}


class Domain(NamedTuple):
    inputs: NDArray[Any]
    ids: Ids
    names: NDArray[Any]
    classes: NDArray[Any]
    """Each row's class is given by name."""
    is_test: NDArray[np.bool_] | None = None
    """This is None if the source has no split of its own."""
    skipped: Mapping[str, str] = MappingProxyType({})
    clients: NDArray[np.str_] | None = None


def load_domains(settings: Data, resizing: Resizing | None) -> Dataset:
    if settings.source == "glyphs":
        dataset = _glyph_styles(settings)
    elif settings.source == "digits":
        dataset = _digit_sets(settings)
    elif settings.has_rows:
        dataset = _examples_by_domain(settings)
    else:
        dataset = _image_folders(settings, resizing)
    if not settings.validation:
        return dataset
    kept = dataset.with_rows(np.flatnonzero(~dataset.is_test))
    is_test = splits.last_share_of_each(kept.cells, settings.validation)
    return replace(kept, title=f"{kept.title}, for validation", is_test=is_test)


def _joined(title: str, names: list[str], read: Callable[[str], Domain], settings: Data) -> Dataset:
    """Read only the domains that the settings choose among `names`, and join them."""
    wanted = settings.domains if isinstance(settings.domains, tuple) else names
    if len(wanted) > MAX_STAGES:
        cause = f"{title} has {len(wanted):,}, over the limit of {MAX_STAGES}; name some"
        raise InputError(cause, key="data.domains")
    for name in wanted:
        if name not in names:
            cause = f"{title} has no domain {name!r}; {suggest(name, names)}"
            raise InputError(cause, key="data.domains")
    domains = {name: read(name) for name in dict.fromkeys(wanted)}
    parts = list(domains.values())
    classes = np.concatenate([part.classes for part in parts])
    class_names, labels = np.unique(classes, return_inverse=True)
    if len(class_names) < 2:
        raise source_error(f"{title} has only the class {class_names[0]!s}")
    held = [part.clients for part in parts if part.clients is not None]
    log = ObservationLog(np.arange(len(labels)), np.concatenate(held), None) if held else None
    return Dataset(
        title=title,
        inputs=np.concatenate([part.inputs for part in parts]),
        ids=np.concatenate([part.ids for part in parts]),
        names=np.concatenate([part.names for part in parts]),
        labels=labels,
        is_test=np.concatenate([_split(*each, settings) for each in domains.items()]),
        class_names=class_names,
        field_classes=len(class_names),
        domains=np.repeat(np.arange(len(parts)), [len(part.ids) for part in parts]),
        domain_names=tuple(domains),
        has_own_split=all(part.is_test is not None for part in parts),
        observation_log=log,
        owners=log,
        skipped={name: why for part in parts for name, why in part.skipped.items()},
    )


def _split(name: str, domain: Domain, settings: Data) -> NDArray[np.bool_]:
    if domain.is_test is not None:
        return domain.is_test
    labels = np.unique(domain.classes, return_inverse=True)[1]
    if (is_test := rows.last_rows(labels, domain.ids, domain.clients, settings)).all():
        cause = f"{settings.test_per_class} leaves nothing to learn the domain {name!r} from"
        raise InputError(cause, key="data.test_per_class")
    return is_test


def _examples_by_domain(settings: Data) -> Dataset:
    examples, numbers = rows.usable(read_examples(settings), settings)
    if (domains := examples.columns.get("domain")) is None:
        raise source_error(f"{examples.title} has no array or column 'domain' or 'domains'")
    if (is_empty := domains == "").any():
        raise source_error(f"{examples.place(int(is_empty.argmax()), 'domain')} is empty")
    if "time" in examples.columns:
        cause = f"{examples.title} gives times, and domains have a timetable of their own"
        raise InputError(f"{cause}; leave one of them out", key="data.ignore_columns")
    labels, clients = examples.columns["label"], examples.columns.get("client")
    rows.observation_log(examples, is_test := rows.given_split(examples, labels))
    ids = rows.ids_of(examples, numbers, settings)

    def read(name: str) -> Domain:
        inputs = examples.inputs[own := np.flatnonzero(domains == name)]
        own_split = None if is_test is None else is_test[own]
        holders = None if clients is None else clients[own]
        return Domain(inputs, ids[own], numbers[own], labels[own], own_split, clients=holders)

    names = np.unique(domains).tolist()
    names = sorted(names, key=int) if all(re.fullmatch(r"-?\d+", n) for n in names) else names
    dataset = _joined(examples.title, names, read, settings)
    fields = rows.described(examples, ids, numbers, settings)
    return replace(dataset, notes=examples.notes, **fields)


def _outline(drawing: Image.Image) -> Image.Image:
    return ImageChops.subtract(drawing.filter(ImageFilter.MaxFilter(7)), drawing)


def _faint_and_small(drawing: Image.Image) -> Image.Image:
    small = ImageOps.expand(drawing, drawing.width // 4).resize(drawing.size)
    return small.point(lambda level: level // 2)


_STYLES: dict[str, tuple[Callable[[Image.Image], Image.Image], bool]] = {
    "chalk": (Image.Image.copy, False),
    "ink": (Image.Image.copy, True),
    "outline": (_outline, False),
    "pencil": (_faint_and_small, True),
}
"""A style says what is done to a drawing, and whether it is then dark on light."""


def _glyph_styles(settings: Data) -> Dataset:
    from p2p_recon.data.glyphs import distorted, letter_drawings

    drawings = dict(itertools.islice(letter_drawings().items(), _STYLE_CLASSES))
    letters, per_class = np.array(list(drawings)), _STYLE_TRAIN_PER_CLASS + _STYLE_TEST_PER_CLASS

    def read(name: str) -> Domain:
        (restyle, is_inverted), rng = _STYLES[name], Stream(0, "style", name)
        styled = (list(map(restyle, faces)) for faces in drawings.values())
        images = np.concatenate([distorted(faces, per_class, rng) for faces in styled])
        images = np.invert(images) if is_inverted else images
        labels = np.repeat(np.arange(_STYLE_CLASSES), per_class)
        names = np.array([f"{name}/{row}" for row in range(len(labels))])
        is_test = splits.last_of_each_class(labels, _STYLE_TEST_PER_CLASS)
        return Domain(images, splits.content_ids(images), names, letters[labels], is_test)

    return _joined("glyph styles (rendered letters)", list(_STYLES), read, settings)


def _digit_sets(settings: Data) -> Dataset:
    """FEMNIST's digits come from the same forms as EMNIST's, and stand in if they are at hand."""
    second = "femnist" if _find_digits("femnist") and not _find_digits("emnist") else "emnist"
    read = partial(_read_digits, side=settings.image_size or DIGIT_SIDE)
    return _joined("digits", ["mnist", second, "usps", "svhn"], read, settings)


def _find_digits(name: str) -> Path | None:
    return find_data(("digits", ""), (f"{name}.npz", f"{name}_digits.npz"))


def _read_digits(name: str, side: int) -> Domain:
    path, images, ids, names, labels = _find_digits(name), [], [], [], []
    for part in ("train", "test"):
        given, classes = _stored_digits(path, part) if path else _downloaded_digits(name, part)
        for pixels in given:
            image = Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR)
            images.append(np.asarray(image.convert("RGB")).transpose(2, 0, 1))
        ids.append(splits.content_ids(np.ascontiguousarray(given)))
        names += [f"{name}/{part}/{row}" for row in range(len(given))]
        labels.append(classes)
    is_test = np.arange(len(images)) >= len(labels[0])
    classes = np.concatenate(labels)
    return Domain(np.stack(images), np.concatenate(ids), np.array(names), classes, is_test)


def _stored_digits(path: Path, part: str) -> _Digits:
    images = (arrays := ArraysInFile(path))[f"{part}_images"]
    has_shape = images.ndim >= 3 and images.shape[3:] in ((), (3,))
    if images.dtype != np.uint8 or not images.size or not has_shape:
        wanted = "uint8 of shape [n, height, width] or [n, height, width, 3]"
        found = f"{images.dtype} {list(images.shape)}"
        raise source_error(f"'{part}_images' must be {wanted}, not {found}", path)
    labels = as_column(arrays[name := f"{part}_labels"], len(images), str(path), name)
    return images, as_labels(labels, lambda row: f"{path}: row {row} of {name!r}")


def _downloaded_digits(name: str, part: str) -> _Digits:
    from torchvision import datasets

    root = str(cache_folder() / "digits")
    advice = f"Put {name}.npz, with train_images, train_labels, test_images and test_labels,"
    with downloading_data(name.upper(), advice, "digits"):
        if name == "svhn":
            found = datasets.SVHN(root, split=part, download=True)
            return found.data.transpose(0, 2, 3, 1), found.labels
        extra = {"split": "digits"} if name == "emnist" else {}
        found = getattr(datasets, name.upper())(root, train=part == "train", download=True, **extra)
    images = np.asarray(found.data)
    # EMNIST's files hold each image column by column.
    return images.transpose(0, 2, 1) if name == "emnist" else images, np.asarray(found.targets)


def _image_folders(settings: Data, resizing: Resizing | None) -> Dataset:
    title, path = Path(settings.source).name, Path(settings.source)
    if settings.source in _NAMED:
        title, folders = _NAMED[settings.source]
        what = "its DOMAIN/CLASS/IMAGE folders, or zips of them,"
        path = located(title, [""], [*folders, f"{settings.source}.zip"], what)
    layout, side = domain_folders.read_layout(path), settings.image_size or PHOTO_SIDE

    def read(domain: str) -> Domain:
        own = sorted(layout.domains[domain].items(), key=lambda each: each[0].split("/"))
        test_list = domain + domain_folders.TEST_LIST
        listed = layout.lists.get(test_list)
        found = {domain_folders.split_of(name) for name, _ in own}
        if splits.keeps_val_apart(found if listed is None else {*found, "test"}, settings):
            own = [(name, file) for name, file in own if domain_folders.split_of(name) != "val"]
        files = {f"{domain}/{name}": file for name, file in own}
        names, images, ids, _, skipped = decode_all(files, side, settings, lambda _: path, resizing)
        if not names:
            raise source_error(f"{path}: {domain} has no readable image")
        is_test = domain_folders.split_by_folder([name.partition("/")[2] for name in names])
        if listed is not None:
            is_test = domain_folders.split_by_list(path / test_list, listed, names)
        classes = np.array(list(map(domain_folders.class_of, names)))
        return Domain(images, ids, np.array(names), classes, is_test, skipped)

    return _joined(title, sorted(layout.domains), read, settings)
