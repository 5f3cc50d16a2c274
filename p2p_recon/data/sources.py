"""From the keys of `data` to a data set."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from p2p_recon.basics.errors import InputError
from p2p_recon.data.dataset import Dataset, last_of_each_class, places_in_class
from p2p_recon.data.domains.sources import load_domains
from p2p_recon.data.embeddings_file import load_embeddings_file
from p2p_recon.data.photos.decoding import Resizing
from p2p_recon.scenario.data import SOURCE_KEY, Data, names_images

_HELD_OUT_SHARE = 6


def load_dataset(settings: Data, resizing: Resizing | None = None) -> Dataset:
    """`resizing` applies to a source of image files, and not to one of a fixed small size."""
    dataset = (_load_source if settings.domains is None else load_domains)(settings, resizing)
    if settings.hold_out:
        dataset = _for_tuning(dataset, settings.hold_out)
    if (count := settings.field_classes) is not None:
        if count > dataset.field_classes:
            cause = f"is {count}, but {dataset.title} has {dataset.field_classes}"
            raise InputError(cause, key="data.field_classes")
        dataset = dataset.with_field_classes(count)
    return _with_fewer_examples(dataset, settings)


def _load_source(settings: Data, resizing: Resizing | None) -> Dataset:
    if settings.source == "glyphs":
        from p2p_recon.data.glyphs import load_glyphs

        return load_glyphs()
    if settings.source == "omniglot":
        from p2p_recon.data import omniglot

        return omniglot.load_omniglot(settings.image_size or omniglot.SIDE)
    if settings.source == "mini-imagenet":
        from p2p_recon.data.mini_imagenet import SIDE, load_mini_imagenet

        return load_mini_imagenet(settings.split, settings.image_size or SIDE)
    if not names_images(settings.source):
        return load_embeddings_file(settings)
    path = Path(settings.source)
    if not (settings.is_table or path.is_dir() or path.suffix.lower() == ".zip"):
        cause = "must be a folder or a .zip of images, a .csv of them, or an .npz of embeddings"
        raise InputError(f"{path}: a path {cause}", key=SOURCE_KEY)
    from p2p_recon.data.photos.source import load_photos

    return load_photos(settings, resizing)


def _for_tuning(dataset: Dataset, held_out: int) -> Dataset:
    """Nothing but the base classes' training rows, split afresh."""
    kept = dataset.base_classes - held_out
    if kept < 2:
        cause = f"is {held_out}, but must leave 2 of the {dataset.base_classes} base classes"
        raise InputError(cause, key="data.hold_out")
    base = dataset.with_rows(dataset.training_rows(field=False))
    labels = (base.labels - dataset.field_classes + held_out) % dataset.base_classes
    if (smallest := int(np.bincount(labels).min())) < 3:
        cause = f"needs 3 training examples of each base class, and one has {smallest}"
        raise InputError(cause, key="data.hold_out")
    return replace(
        base,
        title=f"{dataset.title}, {held_out} base classes held out",
        labels=labels,
        is_test=last_of_each_class(labels, max(1, smallest // _HELD_OUT_SHARE)),
        class_names=np.roll(dataset.class_names[dataset.field_classes :], held_out),
        field_classes=held_out,
        diary=None,
    )


def _with_fewer_examples(dataset: Dataset, settings: Data) -> Dataset:
    if settings.field_examples is None and settings.test_examples is None:
        return dataset
    is_field = dataset.labels < dataset.field_classes
    most = np.where(is_field, settings.field_examples or np.inf, np.inf)
    most[dataset.is_test] = settings.test_examples or np.inf
    places = places_in_class(2 * dataset.cells + dataset.is_test)
    return dataset.with_rows(np.flatnonzero(places < most))
