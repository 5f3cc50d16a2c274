"""The choice of a reader for a user's file of rows, for a run and for its predictions alike."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from p2p_recon.data.archives import ArraysInFile
from p2p_recon.data.arff_files import ArffTable
from p2p_recon.data.feature_tables import Table, read_parquet
from p2p_recon.data.leaf_files import read_leaf
from p2p_recon.data.libsvm_files import read_libsvm
from p2p_recon.data.text_tables import TextTable
from p2p_recon.scenario.formats import Format


def open_rows(
    path: Path, kind: Format, header: bool | Literal["auto"], known: Collection[str]
) -> Table | Mapping[str, NDArray[Any]]:
    """Return a table, or arrays by name. `known` has the names of some columns or features."""
    match kind:
        case "csv":
            return TextTable(path, header, known)
        case "parquet":
            return read_parquet(path)
        case "arff":
            return ArffTable(path)
        case "npz":
            return ArraysInFile(path)
        case "leaf":
            return read_leaf(path)
        case "libsvm":
            return read_libsvm(path)
