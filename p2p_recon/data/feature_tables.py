"""Tables of features with a row per example: CSV files, Parquet files and data frames."""

import io
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.cells import (
    DECIMAL_COMMA,
    Row,
    TableError,
    commonest_delimiter,
    split_rows,
    to_number,
    to_whole,
)
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.files import read_text
from p2p_recon.data.archives import source_error
from p2p_recon.data.row_numbers import names_rows
from p2p_recon.scenario.data import SOURCE_KEY

MAX_BYTES = 500_000_000
MAX_MAGNITUDE = 1e15
"""Squared distances must fit in float32."""
_MOST_TITLE_ROWS = 10
_BLANKS = " \t\xa0\u202f"
_TRUTHS = {"true": "1", "false": "0"}


class Table(NamedTuple):
    """Some columns of a table as numbers, and others as they were given."""

    names: list[str]
    features: Floats
    others: dict[str, NDArray[Any]]
    place: Callable[[int], str]
    """This says where a row is, for a message."""
    notes: tuple[str, ...] = ()


Chooser: TypeAlias = Callable[[list[str], list[str]], tuple[list[str], list[str]]]
"""A chooser is given a header, and those of its names that are pandas' index.

It returns the features' columns and the other wanted ones.
"""


def every_column(header: list[str], index: list[str]) -> tuple[list[str], list[str]]:
    return [name for name in header if name and name not in index], []


def read_table(given: Any, choose: Chooser, title: str = "the data frame") -> Table:
    """Read a path or a data frame, and refuse any feature that isn't a finite number."""
    if not isinstance(given, Path):
        table = _of_frame(given, choose, title)
    elif given.suffix.lower() == ".parquet":
        table = _of_frame(_read_parquet(given), choose, str(given))
    else:
        table = _read_csv(given, choose)
    check_finite(table.features, lambda row, at: f"{table.place(row)}, column {table.names[at]!r}")
    return table


def read_features(given: Any, names: list[str] | None) -> Floats:
    """Read the named columns in that order, or else all of them."""

    def choose(header: list[str], index: list[str]) -> tuple[list[str], list[str]]:
        wanted = names or [name for name in every_column(header, index)[0] if not names_rows(name)]
        return [column_named(name, header) for name in wanted], []

    return read_table(Path(given) if isinstance(given, str) else given, choose).features


def column_named(name: str, header: Sequence[str], key: str = SOURCE_KEY) -> str:
    """Find a column whatever its case, unless that would leave a choice."""
    alike = [each for each in header if each.casefold() == name.casefold()]
    if name not in header and len(alike) != 1:
        raise InputError(f"there is no column {name!r}; {suggest(name, header)[:300]}", key=key)
    return name if name in header else alike[0]


def check_finite(features: NDArray[Any], place: Callable[[int, int], str]) -> None:
    magnitudes = np.maximum(features.max(axis=1), -features.min(axis=1).astype(float))
    if not (is_sound := magnitudes <= MAX_MAGNITUDE).all():
        row = int(is_sound.argmin())
        column = int((np.abs(features[row].astype(float)) <= MAX_MAGNITUDE).argmin())
        cause = f"holds NaN, infinity or a number beyond ±{MAX_MAGNITUDE:g}"
        raise source_error(f"{place(row, column)} {cause}")


def _chosen(
    header: list[str], index: list[str], choose: Chooser, title: str
) -> tuple[list[str], list[str]]:
    try:
        names, others = choose(header, index)
    except InputError as error:
        raise InputError(f"{title}: {str(error).partition(': ')[2]}", key=error.key) from None
    for name in (name for name in (*names, *others) if header.count(name) > 1):
        raise source_error(f"two columns are called {name!r}", title)
    if not names:
        raise source_error("has no column of features", title)
    return names, others


def _text_error(value: object, place: str, name: str) -> InputError:
    cause = f"holds {value!r:.40}, which is not a number" if str(value) else "is empty"
    advice = "; data.ignore_columns leaves a column out" * bool(str(value))
    return source_error(f"{place}, column {name!r} {cause}{advice}")


def _read_parquet(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise source_error("needs pyarrow: pip install 'p2p-recon[parquet]'", path) from None
    try:
        table = pyarrow.parquet.read_table(path)
    except (OSError, pyarrow.ArrowException) as error:
        raise source_error(f"not a readable Parquet file: {error}", path) from None
    # pandas stores an index that isn't a range as a column.
    return table.drop_columns([at for at in table.column_names if at.startswith("__index_level_")])


def index_of_frame(frame: Any) -> list[str]:
    """Return the names of a pandas frame's index, less any that a column has too."""
    names = getattr(getattr(frame, "index", None), "names", ())
    return [name for name in names if isinstance(name, str) and name not in frame.columns]


def _of_frame(frame: Any, choose: Chooser, title: str) -> Table:
    """Read a frame of pandas, polars or Arrow. A column may hold a whole vector in each row."""
    if index := index_of_frame(frame):
        frame = frame.reset_index(index)
    elif stored := getattr(getattr(frame, "schema", None), "pandas_metadata", None):
        index = [name for name in stored.get("index_columns", ()) if isinstance(name, str)]
    keys = list(getattr(frame, "column_names", None) or frame.columns)
    header = [str(key).strip() for key in keys]
    header = [re.sub(r"^Unnamed: \d+$", "", name) for name in header]
    names, others = _chosen(header, index, choose, title)
    if not len(frame):
        raise source_error("has no rows", title)

    def column(name: str) -> NDArray[Any]:
        return np.asarray(frame[keys[header.index(name)]].to_numpy())

    def place(row: int) -> str:
        return f"{title}, row {row}"

    notes = _index_note(header, title, lambda: column("").tolist())
    if len(names) == 1 and np.ndim(column(names[0])[0]):
        vectors = as_array(list(column(names[0])), f"{title}, column {names[0]!r}")
        features, names = as_float32(vectors), names * vectors.shape[1]
    else:
        features = np.empty((len(frame), len(names)), np.float32)
        for at, name in enumerate(names):
            values = column(name)
            for row, value in enumerate(values.tolist() if values.dtype.kind not in "biuf" else ()):
                if values.dtype.kind in "mM" or not isinstance(value, Real | Decimal):
                    raise _text_error("" if is_missing(value) else values[row], place(row), name)
            features[:, at] = as_float32(values)
    return Table(names, features, {name: column(name) for name in others}, place, notes)


def _index_note(header: list[str], title: str, cells: Callable[[], list[Any]]) -> tuple[str, ...]:
    """pandas and R write their row numbers first, with no name."""
    if header[0] or header.count("") > 1:
        return ()
    numbers = [to_whole(str(each)) for each in cells()]
    if None in numbers or len(set(numbers)) == len(numbers):
        return (f"{title}: the first column has no name, and is taken for an index",)
    raise source_error("the first column has no name; name it, or remove it", title)


def is_missing(value: object) -> bool:
    """Recognise None, NaN, and pandas' NA and NaT."""
    is_text = isinstance(value, str)
    return value is None or (not is_text and str(value) in ("nan", "<NA>", "NaT"))


def as_float32(values: NDArray[Any]) -> Floats:
    """Convert without a copy where that is possible. Too large a number becomes infinity."""
    with np.errstate(over="ignore"):
        return np.require(values, "<f4", ["C"])


def as_array(given: Any, what: str) -> NDArray[Any]:
    """Convert a tensor, a sparse matrix or a list of rows, and name any row of another shape."""
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        return np.asarray(given.float() if "bfloat" in str(given.dtype) else given)
    if not isinstance(given, list | tuple):
        return np.asarray(given.toarray() if hasattr(given, "toarray") else given)
    rows = [as_array(row, what) if hasattr(row, "detach") else np.asarray(row) for row in given]
    for number, row in enumerate(rows):
        if row.shape != rows[0].shape:
            cause = f"has the shape {list(row.shape)}, and row 0 has {list(rows[0].shape)}"
            raise source_error(f"{what}, row {number} {cause}")
    return np.array(rows)


def _read_csv(path: Path, choose: Chooser) -> Table:
    text = read_text(path, max_bytes=MAX_BYTES, key=SOURCE_KEY)
    if "\0" in text:
        raise source_error("is not text; save it as CSV in UTF-8", path)
    top = text.split("\n", 2 * _MOST_TITLE_ROWS)[:-1] or [text]
    delimiter = commonest_delimiter(top, "\t;|,", once_per_line=True)
    # A title above the table has one cell.
    titled = itertools.islice(_rows(path, text, delimiter), _MOST_TITLE_ROWS)
    first = next((row for row in titled if sum(map(bool, row.cells)) > 1), None)
    if first is None:
        raise source_error("needs a header, and then a row of two or more cells per example", path)
    header = list(itertools.dropwhile(operator.not_, first.cells[::-1]))[::-1]
    if _is_an_example(header, _rows(path, text, delimiter)):
        cause = f"has no header: it begins {delimiter.join(header)!r:.60}; add a line of names"
        raise source_error(f"{cause}, with the labels' column called label", path)
    names, others = _chosen(header, [], choose, f"{path}, line {first.line}")
    pick = operator.itemgetter(*map(header.index, names), 0)
    lines, kept, rows = [], {name: header.index(name) for name in (*others, header[0])}, []
    cells_of: dict[str, list[str]] = {name: [] for name in kept}

    def body() -> Iterator[Row]:
        for row in _rows(path, text, delimiter):
            if row.line > first.line and row.cells[: len(header)] != header:
                if len(row.cells) < len(header) or any(row.cells[len(header) :]):
                    beyond = f"it has no column {header[min(len(row.cells), len(header) - 1)]!r}"
                    extra = f"cell {len(header) + 1} is beyond the last column, {header[-1]!r}"
                    cause = f"has {len(row.cells)} cells, and the header has {len(header)}"
                    which = beyond if len(row.cells) < len(header) else extra
                    raise source_error(f"{cause}: {which}", f"{path}, line {row.line}")
                yield row

    cells = (cell for row in body() for cell in pick(row.cells)[:-1])
    has_commas = (delimiter != "," or '"' in text) and "," in text
    is_decimal_comma = has_commas and any(map(DECIMAL_COMMA.fullmatch, cells))
    for row in body():
        given = pick(row.cells)[:-1]
        try:
            if is_decimal_comma or "_" in "".join(given):
                raise ValueError
            rows.append(as_float32(np.array(given, np.float64)))
        except ValueError:
            place = f"{path}, line {row.line}"
            numbers = (
                _number(*each, place, is_decimal_comma) for each in zip(given, names, strict=True)
            )
            rows.append(as_float32(np.array(list(numbers))))
        lines.append(row.line)
        for name, at in kept.items():
            cells_of[name].append(row.cells[at])
    if not rows:
        raise source_error("has a header, but no rows", path)
    notes = _index_note(header, path.name, lambda: cells_of[""])
    notes += (f"{path.name}: a column with no name is left out",) * ("" in header[1:])
    others_by_name = {name: np.array(cells_of[name]) for name in others}
    return Table(
        names, np.array(rows), others_by_name, lambda at: f"{path}, line {lines[at]}", notes
    )


def _is_an_example(header: list[str], rows: Iterator[Row]) -> bool:
    """Tell an example from a header. Names may be numbers, such as 0, 1, 2 or wavelengths."""
    numbers = [to_number(cell.replace(",", ".")) for cell in header]
    found = [number for number in numbers if number is not None]
    texts = [place for place, number in enumerate(numbers) if number is None and header[place]]
    if not texts:
        return len(found) < 2 or any(later != one + 1 for one, later in itertools.pairwise(found))
    if len(found) < len(texts):
        return False
    # A label recurs in its column, and a column's name doesn't.
    others = (row.cells for row in rows if row.cells[: len(header)] != header)
    names = {(place, header[place]) for place in texts}
    return any(not names.isdisjoint(enumerate(cells)) for cells in others)


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    try:
        for row in split_rows(
            io.StringIO(text), delimiter, lambda at: at.strip(_BLANKS), strict=True
        ):
            if any(row.cells):
                yield row
    except TableError as error:
        raise source_error(f"not CSV: {error}", f"{path}, line {error.line}") from None


def _number(cell: str, name: str, place: str, is_decimal_comma: bool) -> float:
    """A file that has any decimal comma has them throughout, so a point can't be one too."""
    text = _TRUTHS.get(cell.lower(), re.sub(r"(?<=\d)[ \xa0\u202f](?=\d{3}\b)", "", cell))
    if re.fullmatch(r"[-+]?\d+\.\d+" if is_decimal_comma else r"[-+]?\d{1,3},\d{3}", text):
        cause = f"holds {cell}, which may have a decimal mark or a mark of thousands"
        raise source_error(f"{place}, column {name!r} {cause}; save numbers as 1234.5")
    if (
        number := to_number(text.replace(".", "").replace(",", ".") if is_decimal_comma else text)
    ) is None:
        raise _text_error(cell, place, name)
    return number
