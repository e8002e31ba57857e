"""CSV files as DataFrames with distinct column names, indexed by line number."""

import functools
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfrobust.data import number_formats
from tfrobust.data.raw_split import ReadContext, validate_column_count
from tfrobust.utils.errors import InputError, format_names, suggest_name

MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "?")
_MISSING_SPELLINGS = [*MISSING_VALUES, *map(str.upper, MISSING_VALUES), "NaN"]
_TOTAL_WORDS = ("total", "totals", "grand total", "sum")
_SAMPLE_CELL_COUNT = 20_000


def unescape_formula(text: str) -> str:
    """Removes the apostrophe that keeps a spreadsheet from running a cell as a formula."""
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text


def normalize_name(name: object) -> str:
    """Removes differences in case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", unescape_formula(str(name))).split()).casefold()


def find_column(name: str, columns: Iterable[str], flag: str) -> str:
    columns, normalized_name = list(columns), normalize_name(name)
    for column in columns:
        if normalize_name(column) == normalized_name:
            return column
    raise InputError(f"{flag}: there is no column {name!r}. {suggest_name(name, columns)}")


def clean_column_names(frame: pd.DataFrame, source_name: object) -> pd.DataFrame:
    validate_column_count(len(frame.columns), source_name)
    names = pd.Index([str(column).strip() for column in frame.columns])
    if len(duplicates := names[names.map(normalize_name).duplicated()]):
        raise InputError(
            f"{source_name} has two columns named {format_names(duplicates)}. Rename one."
        )
    return frame.set_axis(names, axis=1)


def _detect_layout(path: Path) -> tuple[int, str, int]:
    """Returns the number of lines above the header, the separator and the column count."""
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(2**22)
    body = re.sub(r"\A(sep=.\n)?([\s,;]*\n)?", "", text)
    lines = re.sub(r'(?<![^,;\t|\n]) *"(?:[^"]|"")*+"', "", body).split("\n", 2)[:2]
    separator = max(",;\t|", key=lambda s: sorted(line.count(s) for line in lines))
    return text.count("\n") - body.count("\n"), separator, lines[0].count(separator) + 1


def _validate_header(header: list[str], path: Path, context: ReadContext) -> None:
    """Rejects a first line of data. Numbers are valid names if they form a sequence."""
    numbers = [
        float(number_formats.to_plain_number(cell, marks[0]))
        for cell in header
        if (marks := number_formats.list_decimal_marks(cell))
    ]
    steps = np.diff(numbers)
    is_sequence = (steps == 1).all() or (len(steps) > 8 and abs(np.sign(steps).sum()) == len(steps))
    is_known = not context.known_columns.isdisjoint(map(normalize_name, header))
    if 3 * len(numbers) >= len(header) and not is_known and not (is_sequence and len(steps)):
        raise InputError(
            f"{path}: the first line holds numbers ({format_names(header, 4)}): is the header "
            "missing? Add a line that names the columns."
        )


def _validate_text_cells(cells: pd.Series, column_count: int, separator: str, path: Path) -> None:
    """Rejects a row of totals, and a cell in which stray quotes have joined several rows."""
    index = int(cells.name)
    for line_number, cell in cells[cells.str.contains("\n", regex=False, na=False)].items():
        first, *middle, last = (line.count(separator) for line in cell.split("\n"))
        has_whole_rows = set(middle) == {column_count - 1} if middle else last == index
        if first == column_count - 1 - index and has_whole_rows:
            raise InputError(
                f'{path}: a stray quote (") on line {line_number} joins {len(middle) + 2} rows '
                "into one. Remove it."
            )
    last_cell = cells.iloc[-1]
    if normalize_name(last_cell).rstrip(":") in _TOTAL_WORDS and (cells == last_cell).sum() == 1:
        raise InputError(f"{path} ends in a row of totals, on line {cells.index[-1]}. Remove it.")


def _drop_blank_rows(frame: pd.DataFrame, read: Callable[..., pd.DataFrame]) -> pd.DataFrame:
    """Keeps a row of markers such as NA, which is an example. Row 0 of the file is the header."""
    if not (missing_rows := set(frame.index[frame.isna().all(axis=1)] + 1)):
        return frame
    cells = read(dtype=object, skiprows=lambda row: row > 0 and row not in missing_rows)
    is_blank = cells.isna().all(axis=1).to_numpy()[1:]
    return frame.drop(index=np.array(sorted(missing_rows))[is_blank] - 1)


def _parse_csv(path: Path, context: ReadContext) -> pd.DataFrame:
    skipped_line_count, separator, column_count = _detect_layout(path)
    validate_column_count(column_count, path)

    def read(**options: Any) -> pd.DataFrame:
        # pandas warns of a column whose chunks differ in type. Those are read again as text.
        ignore_mixed_types = warnings.catch_warnings(
            action="ignore", category=pd.errors.DtypeWarning
        )
        with path.open(encoding="utf-8-sig") as file, ignore_mixed_types:
            for _ in range(skipped_line_count):
                file.readline()
            defaults = {"header": None, "na_values": [""], "keep_default_na": False}
            return pd.read_csv(
                file,
                sep=separator,
                skipinitialspace=True,
                skip_blank_lines=False,
                **defaults | options,
            )

    sample = read(dtype=object, nrows=max(_SAMPLE_CELL_COUNT // column_count, 3)).to_numpy()
    sample = np.frompyfunc(lambda cell: cell.strip() if isinstance(cell, str) else "", 1, 1)(sample)
    header = list(sample[0])
    _validate_header(header, path, context)
    is_text = np.array([normalize_name(name) in context.text_columns for name in header])
    mark = context.decimal_mark or number_formats.infer_decimal_mark(sample[1:, ~is_text].ravel())
    read_rows = functools.partial(read, header=0, names=range(len(header)), index_col=False)
    frame = read_rows(
        decimal=mark or ".",
        dtype=dict.fromkeys(np.flatnonzero(is_text).tolist(), str),
        na_values={i: [""] if is_text[i] else _MISSING_SPELLINGS for i in range(len(header))},
    )
    reread_indices = [
        index
        for index, dtype in frame.dtypes.items()
        if dtype == np.dtype(object)
        or (
            dtype.kind == "f"
            and number_formats.may_have_thousands_points(frame[index], sample[1:, index])
        )
    ]
    if reread_indices:
        frame[reread_indices] = read_rows(usecols=reread_indices, dtype=str)
    frame = _drop_blank_rows(frame, read)
    if frame.empty:
        raise InputError(f"{path} has no rows under its header.")
    frame.index += skipped_line_count + 2

    frame = frame.drop(columns=[i for i in frame if not header[i] and frame[i].isna().all()])
    if unnamed_indices := [index for index in frame.columns[1:] if not header[index]]:
        raise InputError(
            f"{path}: column {unnamed_indices[0] + 1} has no name. The first line must name every "
            "column: remove any title above it."
        )
    for index, cells in frame.select_dtypes("str").items():
        _validate_text_cells(cells, len(header), separator, path)
        if not is_text[index]:
            if context.decimal_mark is None:
                number_formats.validate_points(cells, header[index], mark, separator, path)
            frame[index] = number_formats.to_plain_numbers(cells, mark)
    return frame.set_axis([header[index] or "index" for index in frame], axis=1)


def read_csv(path: Path, context: ReadContext) -> pd.DataFrame:
    """Returns numeric columns as numbers, and others and `context.text_columns` as text."""
    try:
        return clean_column_names(_parse_csv(path, context), path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(
            f"Cannot read {path}: {str(error).strip()}. The first line must name the columns, "
            "with no title above it, and no line may have more cells."
        ) from None
