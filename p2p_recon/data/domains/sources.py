"""From the keys of `data` to a data set with domains."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from p2p_recon.core.dataset import Dataset, content_ids, last_share_of_each
from p2p_recon.data.domains.domain import Domain, Source, chosen_domains
from p2p_recon.data.photos.decoding import Resizing
from p2p_recon.data.sources import read_embeddings, read_labels, unread_notes
from p2p_recon.scenario.data import Data


def load_domains(settings: Data, resizing: Resizing | None) -> Dataset:
    dataset = chosen_domains(_source(settings, resizing), settings)
    if not settings.validation:
        return dataset
    kept = dataset.with_rows(np.flatnonzero(~dataset.is_test))
    is_test = last_share_of_each(kept.cells, settings.validation)
    return replace(kept, title=f"{kept.title}, for validation", is_test=is_test)


def _source(settings: Data, resizing: Resizing | None) -> Source:
    if settings.source == "glyphs":
        from p2p_recon.data.domains.styles import glyph_styles

        return glyph_styles()
    if settings.source == "digits":
        from p2p_recon.data.domains.digits import digit_sets

        return digit_sets(settings.image_size)
    if settings.has_embeddings:
        return _embeddings_by_domain(Path(settings.source))
    from p2p_recon.data.domains.folders import image_folders

    return image_folders(settings, resizing)


def _embeddings_by_domain(path: Path) -> Source:
    embeddings = read_embeddings(path)
    labels, domains = (read_labels(path, name, len(embeddings)) for name in ("labels", "domains"))

    def read(name: str) -> Domain:
        rows = np.flatnonzero(domains.astype(str) == name)
        return Domain(embeddings[rows], content_ids(embeddings[rows]), rows, labels[rows])

    names = list(map(str, np.unique(domains).tolist()))
    return Source(path.name, names, read, unread_notes(path, "embeddings", "labels", "domains"))
