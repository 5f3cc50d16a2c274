"""LIBSVM's sparse text files, which become dense arrays. scikit-learn does the parsing."""

import importlib.util
import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.files import read_text
from p2p_recon.data.archives import MAX_ARRAY_BYTES, source_error
from p2p_recon.data.feature_tables import MAX_BYTES
from p2p_recon.scenario.data import SOURCE_KEY
from p2p_recon.scenario.formats import LIBSVM_LINE, libsvm_files


def read_libsvm(path: Path, indexes: list[str] | None = None) -> dict[str, NDArray[Any]]:
    """Return the arrays. Each feature is named by its index, and `indexes` picks a run's own."""
    import scipy.sparse

    if not (files := libsvm_files(path)):
        raise source_error("must hold one LIBSVM file, and its test file, ending in .t", path)
    matrices, labels = zip(*map(_parsed, files.values()), strict=True)
    first = 0 if any(0 in each.indices for each in matrices) else 1
    end = max(each.shape[1] for each in matrices)
    if indexes:
        first, end = int(indexes[0]), int(indexes[-1]) + 1
    sizes = [each.shape[0] for each in matrices]
    if 4 * sum(sizes) * end > MAX_ARRAY_BYTES:
        cause = f"has {sum(sizes):,} rows of {end - first:,} features, which as a dense array is"
        raise source_error(f"{cause} over the limit of {MAX_ARRAY_BYTES:,} bytes", path)
    for each in matrices:
        each.resize(each.shape[0], end)
    arrays = {
        "features": scipy.sparse.vstack(matrices, format="csr")[:, first:end].toarray(),
        "feature_names": np.arange(first, end).astype(str),
        "labels": _labels([row for each in labels for row in each]),
    }
    return arrays | ({"split": np.repeat(list(files), sizes)} if len(files) > 1 else {})


def _labels(rows: list[tuple[float, ...]]) -> NDArray[Any]:
    """Return one label for each row, or else a set of them."""
    if all(len(row) == 1 for row in rows):
        return np.array(rows).ravel()
    return np.array(list(map(set, rows)))


def _parsed(path: Path) -> tuple[Any, list[tuple[float, ...]]]:
    if importlib.util.find_spec("sklearn") is None:
        raise source_error("is a LIBSVM file, which needs: pip install 'p2p-recon[libsvm]'", path)
    from sklearn.datasets import load_svmlight_file

    text = read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY)

    def load(text: str) -> Any:
        content = io.BytesIO(text.encode())
        return load_svmlight_file(content, dtype=np.float32, multilabel=True, zero_based=True)

    try:
        matrix, labels = load(text)
    except (ValueError, OverflowError) as error:
        lines = enumerate((line.partition("#")[0] for line in text.split("\n")), 1)
        line = next((f", line {n}" for n, each in lines if not LIBSVM_LINE.fullmatch(each)), "")
        cause = f"not readable as LIBSVM, whose lines are such as '1 3:0.5 7:2': {error!s:.200}"
        raise source_error(cause, f"{path}{line}") from None
    if not matrix.nnz:
        raise source_error("has no features", path)
    return matrix, labels
