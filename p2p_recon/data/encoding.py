"""One-hot categories and filled cells, which are fitted on the training rows alone.

Until the split is known, a category is its place in a sorted list, and a missing cell is NaN.
"""

import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.dataset import Dataset, Encoding
from p2p_recon.core.errors import InputError
from p2p_recon.data.archives import MAX_ARRAY_BYTES, source_error
from p2p_recon.data.feature_tables import MISSING_ADVICE, Table

MOST_CATEGORIES = 1000
_UNSEEN = -1
Categories = dict[str, list[str]]


def coded(
    table: Table, names: list[str], categorical: Collection[str], *, has_gaps: bool
) -> tuple[list[str], Floats, Categories]:
    """Return a table's features, its numbers, and the categories that some of those stand for."""
    if not categorical:
        return *table.features(names, has_gaps=has_gaps), {}
    numbers, categories = np.empty((len(table), len(names)), np.float32), {}
    if (is_plain := np.array([name not in categorical for name in names])).any():
        plain = list(itertools.compress(names, is_plain))
        if len((found := table.features(plain, has_gaps=has_gaps))[0]) > len(plain):
            raise source_error("a column of vectors must be the only feature", table.title)
        numbers[:, is_plain] = found[1]
    for column in np.flatnonzero(~is_plain):
        texts = table.categories(name := names[column])
        if (is_gap := texts == "").any() and not has_gaps:
            cell = f"{table.place(int(is_gap.argmax()))}, column {name!r}"
            raise source_error(f"{cell} is missing; {MISSING_ADVICE}")
        categories[name] = (known := np.unique(texts[~is_gap])).tolist()
        numbers[:, column] = np.where(is_gap, np.nan, known.searchsorted(texts))
    return names, numbers, categories


def recoded(numbers: Floats, names: list[str], old: Categories, new: Categories) -> Floats:
    """Number the categories by other lists, which may lack some of them."""
    numbers = numbers.copy() if old else numbers
    for name, texts in old.items():
        column = numbers[:, names.index(name)]
        place_of = {text: place for place, text in enumerate(new[name])}
        places = np.array([place_of.get(text, _UNSEEN) for text in texts])
        is_known = ~np.isnan(column)
        column[is_known] = places[column[is_known].astype(int)]
    return numbers


def encoded(numbers: Floats, categories: Categories, encoding: Encoding) -> Floats:
    """Fill the gaps, and give each category a column. An unseen category has 0 in all of them."""
    names = encoding.columns or []
    numbers = recoded(numbers, names, categories, encoding.categories)
    if encoding.fills is not None:
        numbers = np.where(np.isnan(numbers), np.array(encoding.fills, np.float32), numbers)
    if not encoding.categories:
        return numbers
    columns = [
        column[:, None] == np.arange(len(encoding.categories[name]))
        if name in encoding.categories
        else column[:, None]
        for name, column in zip(names, numbers.T, strict=True)
    ]
    return np.hstack(columns, dtype=np.float32)


def feature_names(encoding: Encoding) -> list[str] | None:
    return encoding.columns and [
        feature
        for name in encoding.columns
        for feature in (
            [f"{name}={text}" for text in encoding.categories[name]]
            if name in encoding.categories
            else [name]
        )
    ]


class Encoder(NamedTuple):
    """This keeps a source's numbers, so that they can be encoded again for another split."""

    numbers: NDArray[Any]
    rows: Integers
    """These are the numbers that the source gives those rows, in rising order."""
    names: list[str] | None
    categories: Categories
    missing: str

    def __call__(self, dataset: Dataset, training_rows: Integers) -> Dataset:
        numbers = self.numbers[self.rows.searchsorted(dataset.names)]
        numbers, shape = numbers.reshape(len(numbers), -1), numbers.shape
        encoding = self._fitted(numbers[training_rows], dataset.title)
        encoding = encoding._replace(header=dataset.encoding.header if dataset.encoding else None)
        width = len(names := feature_names(encoding) or ())
        if 4 * len(numbers) * width > MAX_ARRAY_BYTES:
            cause = f"would make {width:,} features, over the limit of {MAX_ARRAY_BYTES:,} bytes"
            raise InputError(cause, key="data.categories")
        inputs = encoded(numbers, self.categories, encoding)
        inputs = inputs if self.categories else inputs.reshape(shape)
        return replace(
            dataset,
            inputs=inputs,
            feature_names=list(names) or None,
            encoding=encoding,
            tensors=dataset.tensors and dataset.tensors._replace(shape=inputs.shape[1:]),
        )

    def _fitted(self, numbers: Floats, title: str) -> Encoding:
        categories, fills = {}, []
        for place, column in enumerate(numbers.T):
            name, known = self.names[place] if self.names else str(place), column[~np.isnan(column)]
            if not len(known):
                cause = f"{title}: the column {name!r} is missing in every training row"
                raise InputError(f"{cause}; leave it out", key="data.ignore_columns")
            if name not in self.categories:
                average = np.median if self.missing == "median" else np.mean
                fills.append(float(average(known.astype(float))))
                continue
            codes, counts = np.unique(known.astype(int), return_counts=True)
            if len(codes) > MOST_CATEGORIES:
                cause = (
                    f"{title}: the column {name!r} has {len(codes):,} categories, over the limit"
                )
                raise InputError(
                    f"{cause} of {MOST_CATEGORIES:,}; leave it out", key="data.ignore_columns"
                )
            categories[name] = [self.categories[name][code] for code in codes]
            fills.append(int(counts.argmax()))
        return Encoding(
            self.names, categories, fills if self.missing in ("mean", "median") else None
        )
