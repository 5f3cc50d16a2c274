"""From the keys of `data` to a data set."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.files import read_text
from p2p_recon.core.streams import random_keys
from p2p_recon.data import omniglot
from p2p_recon.data.archives import located, source_error
from p2p_recon.data.domains import load_domains
from p2p_recon.data.examples import Examples
from p2p_recon.data.features import of_arrays
from p2p_recon.data.mini_imagenet import load_mini_imagenet
from p2p_recon.data.photos.decoding import SIDE, Resizing
from p2p_recon.data.photos.source import load_photos
from p2p_recon.data.reading import read_examples
from p2p_recon.data.rows import dataset_of
from p2p_recon.data.splits import last_of_each_class, last_share_of_each, places_in_class
from p2p_recon.scenario.data import PYTHON, SOURCE_KEY, Data
from p2p_recon.scenario.schema import Scenario

CIFAR_SIDE, _HELD_OUT_SHARE = 32, 6


def load_dataset(settings: Data, resizing: Resizing | None = None) -> Dataset:
    """Load a data set. `resizing` applies to image files, and not to sets of a fixed small size."""
    dataset = _chosen_rows(_load_source(settings, resizing), settings)
    if settings.validation and settings.domains is None:
        dataset = _with_validation(dataset, settings.validation)
    if dataset.encoder is None:
        return dataset
    return dataset.encoder(dataset, np.flatnonzero(~dataset.is_test))


def _chosen_rows(dataset: Dataset, settings: Data) -> Dataset:
    if settings.hold_out:
        dataset = _for_tuning(dataset, settings.hold_out)
    if (count := settings.field_classes) is not None:
        if count > dataset.field_classes:
            cause = f"is {count}, but {dataset.title} has {dataset.field_classes}"
            raise InputError(cause, key="data.field_classes")
        dataset = dataset.with_field_classes(count)
    if settings.field_examples is None and settings.test_examples is None:
        return dataset
    is_field = dataset.labels < dataset.field_classes
    most = np.where(is_field, settings.field_examples or np.inf, np.inf)
    most[dataset.is_test] = settings.test_examples or np.inf
    places = places_in_class(3 * dataset.cells + dataset.is_test + dataset.is_validation)
    return dataset.with_rows(np.flatnonzero(places < most))


def _with_validation(dataset: Dataset, share: float) -> Dataset:
    """Keep a share of each class's training examples for validation, with all their copies."""
    if len(dataset.validation_rows):
        cause = f"can't be used with {dataset.title}, which has val rows of its own"
        raise InputError(cause, key="data.validation")
    rows = dataset.distinct(np.flatnonzero(~dataset.is_test))
    rows = rows[dataset.ids[rows].argsort(kind="stable")]  # This shuffles them across clients.
    chosen = dataset.ids[rows[last_share_of_each(dataset.labels[rows], share)]]
    is_val = ~dataset.is_test & np.isin(dataset.ids, chosen)
    return replace(
        dataset, is_test=dataset.is_test | is_val, validation_rows=np.flatnonzero(is_val)
    )


def _load_source(settings: Data, resizing: Resizing | None) -> Dataset:
    if settings.learning_task and not settings.has_rows:
        cause = (
            f"{settings.task} needs arrays or a table with targets, which {settings.source} lacks"
        )
        raise InputError(f"{cause}. In a table, data.label_column names them", key="data.task")
    if settings.domains is not None:
        return load_domains(settings, resizing)
    if settings.source == "glyphs":
        from p2p_recon.data.glyphs import load_glyphs  # This imports matplotlib, which is slow.

        return load_glyphs()
    if settings.source == "omniglot":
        return omniglot.load_omniglot(settings.image_size or omniglot.SIDE)
    if settings.source == "mini-imagenet":
        return load_mini_imagenet(settings.split, settings.image_size or SIDE)
    if settings.source == "cifar100":
        return _cifar100(settings, resizing)
    if settings.source == "spambase":
        return dataset_of(_spambase(settings), settings)
    if settings.has_rows:
        return dataset_of(read_examples(settings), settings)
    path = Path(settings.source)
    if not (settings.is_table or path.is_dir() or path.suffix.lower() == ".zip"):
        cause = "must be a folder or a .zip of images, or a file of rows: CSV, Parquet, .npz, ARFF,"
        cause += " LIBSVM or LEAF's JSON. For a file whose name doesn't tell, set data.format"
        raise source_error(f"{path}: a path {cause}")
    return load_photos(settings, resizing)


def _cifar100(settings: Data, resizing: Resizing | None) -> Dataset:
    """Load CIFAR-100 (Krizhevsky, 2009) from image files, since its usual files are pickles."""
    what = "its train/CLASS/IMAGE and test/CLASS/IMAGE"
    path = located("cifar100", ["cifar100", ""], ["cifar100.zip", "train"], what)
    side = CIFAR_SIDE if resizing else settings.image_size or CIFAR_SIDE
    update = {"source": str(path.parent if path.is_dir() else path), "image_size": side}
    return replace(load_photos(settings.model_copy(update=update), None), title="CIFAR-100")


def _spambase(settings: Data) -> Examples:
    """Read Spambase (Hopkins et al., 1999), with or without a header. The label is last."""
    path = located("spambase", ["spambase", ""], ["spambase.data", "spambase.csv"], "spambase.data")
    try:
        lines = read_text(path, max_bytes=10**7, key=SOURCE_KEY).splitlines()
        rows = np.loadtxt(lines[any(map(str.isalpha, lines[0])) :], delimiter=",", ndmin=2)
    except (ValueError, IndexError) as error:
        raise source_error(f"not Spambase: {error}", path) from None
    arrays = {"features": rows[:, :-1], "labels": rows[:, -1]}
    return of_arrays(arrays, settings, "Spambase", str(path))


def resplit(dataset: Dataset, scenario: Scenario) -> Dataset:
    """Return the data set with this scenario's split, and any encoding fitted to that."""
    dataset, is_private = _split_anew(dataset, scenario), scenario.privacy.is_on
    if dataset.encoder is None or not (scenario.data.resplit or is_private):
        return dataset
    key = "data.categories" if dataset.encoding and dataset.encoding.categories else "data.missing"
    if dataset.tensors and scenario.backbone.name.startswith(PYTHON):
        raise InputError("can't be fitted before a backbone, with data.resplit or privacy", key=key)
    rows = dataset.training_rows(field=False) if is_private else np.flatnonzero(~dataset.is_test)
    if not len(rows):
        cause = "under privacy, this is fitted on the base classes, which alone are public"
        raise InputError(f"{cause}; set data.base_classes, or prepare the table yourself", key=key)
    return dataset.encoder(dataset, rows)


def _split_anew(dataset: Dataset, scenario: Scenario) -> Dataset:
    """Draw each field class's test rows anew if that is asked for, as many as before.

    Base classes keep theirs, since a backbone has been pretrained on the rest.
    """
    if not scenario.data.resplit:
        return dataset
    if dataset.observation_log is not None and dataset.has_own_split:
        cause = f"can't be used with {dataset.title}, whose test rows have no client or time"
        raise InputError(cause, key="data.resplit")
    rows = np.flatnonzero((dataset.labels < dataset.field_classes) & ~dataset.is_validation)
    cells, is_test = dataset.cells[rows], dataset.is_test.copy()
    drawn = rows[np.lexsort((random_keys(len(rows), scenario.seed, "split"), cells))]
    is_test[drawn] = dataset.is_test[rows[cells.argsort(kind="stable")]]
    return replace(dataset, is_test=is_test)


def _for_tuning(dataset: Dataset, held_out: int) -> Dataset:
    """Keep only the base classes' training rows, and split them afresh."""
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
        observation_log=None,
        owners=None,
    )
