"""From `data.source` to a data set."""

from pathlib import Path

from p2p_recon.data.dataset import Dataset
from p2p_recon.data.embeddings_file import load_embeddings_file
from p2p_recon.errors import InputError
from p2p_recon.scenario.schema import Data


def load_dataset(settings: Data) -> Dataset:
    dataset = _load_source(settings)
    if settings.field_classes is None:
        return dataset
    if settings.field_classes > dataset.field_classes:
        cause = f"is {settings.field_classes}, but {dataset.title} has {dataset.field_classes}"
        raise InputError(cause, key="data.field_classes")
    return dataset.with_field_classes(settings.field_classes)


def _load_source(settings: Data) -> Dataset:
    if settings.source == "glyphs":
        from p2p_recon.data.glyphs import load_glyphs

        return load_glyphs()
    if settings.source == "omniglot":
        from p2p_recon.data.omniglot import load_omniglot

        return load_omniglot()
    if settings.source == "mini-imagenet":
        from p2p_recon.data.mini_imagenet import load_mini_imagenet

        return load_mini_imagenet()
    if Path(settings.source).suffix.lower() != ".npz":
        cause = f"{settings.source}: a path must be an .npz of 'embeddings' and 'labels'"
        raise InputError(cause, key="data.source")
    return load_embeddings_file(settings)
