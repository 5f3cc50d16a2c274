"""Weka's ARFF files, dense or sparse. liac-arff does the parsing."""

import re
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from p2p_recon.core.files import read_text
from p2p_recon.data.archives import source_error
from p2p_recon.data.feature_tables import MAX_BYTES, Table, as_texts, whole_if_all
from p2p_recon.scenario.data import SOURCE_KEY

_MOST_CELLS = 100_000_000
_NAME = r"""(@attribute ('[^']*'|"[^"]*"|\S+))"""


class ArffTable(Table):
    def __init__(self, path: Path) -> None:
        import arff
        import pyarrow

        lines = [
            line.strip()
            for line in read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY).split("\n")
        ]
        lines = [_declared(line) if line.startswith("@") else line for line in lines]
        self._lines = [number for number, line in enumerate(lines, 1) if line[:1] not in "%@"]
        if len(self._lines) * sum(line.startswith("@") for line in lines) > _MOST_CELLS:
            raise source_error(f"is over the limit of {_MOST_CELLS:,} cells", path)
        try:
            content = arff.load(lines)
        except arff.ArffException as error:
            # The library's own text fails on a row that has a per cent sign.
            cause = error.message.replace("%d", str(error.line), 1)[:200]
            raise source_error(f"not readable as ARFF: {cause}", path) from None
        except (ValueError, OverflowError) as error:
            raise source_error(f"not readable as ARFF: {error}", path) from None
        if not content["data"]:
            raise source_error("has no rows", path)
        kinds = dict(content["attributes"])
        columns = map(list, zip(*content["data"], strict=True))
        super().__init__(pyarrow.table(dict(zip(kinds, columns, strict=True))), str(path))
        self.declared = [name.strip() for name, kind in kinds.items() if isinstance(kind, list)]
        self.usual_label = self.header[-1]

    def place(self, row: int) -> str:
        return f"{self.title}, line {self._lines[row]}"

    def labels(self, name: str, rows: Any = slice(None)) -> NDArray[Any]:
        cells = super().labels(name, rows)
        return whole_if_all(as_texts(cells)) if name in self.declared else cells


def _declared(line: str) -> str:
    """Weka takes tabs, dates, and fractions in an integer attribute. The library doesn't."""
    line = re.sub(r"^(@\w+)\s+", r"\1 ", line)
    line = re.sub(rf"(?i)^{_NAME}\s+date\b.*", r"\1 string", line)
    return re.sub(rf"(?i)^{_NAME}\s+(integer|real|numeric)\b.*", r"\1 numeric", line)
