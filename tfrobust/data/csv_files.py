"""Delimited text as a DataFrame indexed by line number, its header, and column names."""

import csv
import functools
import re
import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from tfrobust.data import number_formats
from tfrobust.data.raw_split import ReadContext, validate_column_count
from tfrobust.utils.errors import InputError, format_names, suggest_name

MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "?")
HEADER_ADVICE = "If the file has no header, pass --header=false: its columns are then 0, 1, ..."
_MISSING_SPELLINGS = [*MISSING_VALUES, *map(str.upper, MISSING_VALUES), "NaN"]
_SAMPLE_CELL_COUNT = 20_000


def unescape_formula(text: str) -> str:
    """Removes the apostrophe that keeps a spreadsheet from running a cell as a formula."""
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text


def normalize_name(name: object) -> str:
    """Removes differences in case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", unescape_formula(str(name))).split()).casefold()


def normalize_category(text: str) -> str:
    """Also equates 12 with 12.0, and a word with the same word before a period."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", normalize_name(text)).rstrip(".")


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
            f"{source_name} has two columns named {format_names(duplicates)}. Rename one. "
            f"{HEADER_ADVICE}"
        )
    return frame.set_axis(names, axis=1)


def _detect_layout(lines: Iterable[str], allows_spaces: bool) -> tuple[int, str, int]:
    """Returns the number of lines above the table, the separator and the column count."""
    text = "\n".join(lines)
    body = re.sub(r"\A(sep=.\n)?([\s,;]*\n)?", "", text)
    rows = re.sub(r'(?<![^,;\s|]) *"(?:[^"]|"")*+"', "_", body).strip(" ").split("\n", 2)[:2]
    separator = max(",;\t|", key=lambda s: sorted(row.count(s) for row in rows))
    is_spaced = allows_spaces and separator not in rows[0]
    column_count = len(rows[0].split(None if is_spaced else separator))
    return text.count("\n") - body.count("\n"), r"\s+" if is_spaced else separator, column_count


def _validate_header(header: list[str], path: Path, context: ReadContext) -> None:
    """Rejects a first row of data. Numbers are valid names if they form a sequence."""
    numbers = [
        float(number_formats.to_plain_number(cell, marks[0]))
        for cell in header
        if (marks := number_formats.list_decimal_marks(cell))
    ]
    steps = np.diff(numbers)
    is_sequence = (steps == 1).all() or (len(steps) > 8 and abs(np.sign(steps).sum()) == len(steps))
    label_column = context.label_column or ""
    lacks_label_number = label_column.isdecimal() and label_column not in header
    if (3 * len(numbers) >= len(header) or lacks_label_number) and not (is_sequence and len(steps)):
        raise InputError(
            f"{path}: the first line ({format_names(header, 4)}) seems to hold data. "
            f"{HEADER_ADVICE} If it is the header, pass --header=true."
        )


def _number_columns(sample: np.ndarray, context: ReadContext) -> list[str]:
    """Returns 0, 1, ..., without the label column's number if only the training file had it."""
    names = list(map(str, range(sample.shape[1] + 1)))
    if context.label_column in names[:-1]:
        cells = pd.Series(sample[:, int(context.label_column)]).str.lower().str.rstrip(".")
        labels = [*(name.lower().rstrip(".") for name in context.classes), *MISSING_VALUES, "-1"]
        has_other_values = bool(context.classes) and cells.isin(labels).mean() < 0.5
        if names[-1] in context.known_columns or has_other_values:
            return [name for name in names if name != context.label_column]
    return names[:-1]


def read_header(sample: np.ndarray, path: Path, context: ReadContext) -> tuple[list[str], int]:
    """Returns the column names of the first rows `sample`, and the header's row count, 0 or 1."""
    header = list(sample[0])
    is_from_suggest = header[0] == "input" and "split" in header
    if context.has_header is False and not is_from_suggest:
        return _number_columns(sample, context), 0
    names = {name for name in map(normalize_name, header) if not name.isdecimal()}
    if context.has_header is None and context.known_columns.isdisjoint(names):
        unnamed_count = ((sample[0] == "") & (sample != "").any(0))[1:].sum()
        if unnamed_count >= max(sum(map(bool, header)), 1):
            raise InputError(
                f"{path}: {unnamed_count} columns have no name. The first line must name the "
                "columns: remove any title above it."
            )
        _validate_header(header, path, context)
    return header, 1


def _validate_quotes(cells: pd.Series, column_count: int, separator: str, path: Path) -> None:
    """Rejects a cell in which stray quotes have joined several rows."""
    index = int(cells.name)
    for line_number, cell in cells[cells.str.contains("\n", regex=False, na=False)].items():
        first, *middle, last = (line.count(separator) for line in cell.split("\n"))
        has_whole_rows = set(middle) == {column_count - 1} if middle else last == index
        if first == column_count - 1 - index and has_whole_rows:
            raise InputError(
                f'{path}: a stray quote (") on line {line_number} joins {len(middle) + 2} rows '
                "into one. Remove it."
            )


def read_csv(path: Path, context: ReadContext) -> pd.DataFrame:
    """Returns numeric columns as numbers, and others and `context.text_columns` as text."""
    read = functools.partial(
        pd.read_csv, path, header=None, keep_default_na=False, skip_blank_lines=False
    )
    # The first lines, whole and decompressed: the unit separator delimits no table.
    lines = read(sep="\x1f", names=[0], usecols=[0], quoting=csv.QUOTE_NONE, dtype=str, nrows=100)[
        0
    ]
    offset, separator, column_count = _detect_layout(lines, ".csv" not in path.name.lower())
    validate_column_count(column_count, path)
    read = functools.partial(read, sep=separator, skipinitialspace=True, skiprows=offset)
    sample = read(dtype=object, nrows=max(_SAMPLE_CELL_COUNT // column_count, 3)).to_numpy()
    sample = np.frompyfunc(str.strip, 1, 1)(sample)
    names, header_count = read_header(sample, path, context)
    cells = sample[header_count:]
    is_text = np.array([normalize_name(name) in context.text_columns for name in names])
    mark = context.decimal_mark or number_formats.infer_decimal_mark(cells[:, ~is_text].ravel())
    may_be_grouped = np.array(list(map(number_formats.may_be_point_grouped, cells.T)))
    has_point = np.array(["." in "".join(column) for column in cells.T])
    read = functools.partial(
        read,
        header=0 if header_count else None,
        names=range(len(names)),
        index_col=False,
        # Markers stay text in the first column, so that a row of markers is no blank row.
        na_values={
            i: [""] if text or not i else _MISSING_SPELLINGS for i, text in enumerate(is_text)
        },
    )
    text_indices = np.flatnonzero(is_text | (may_be_grouped & has_point)).tolist()
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = read(decimal=mark or ".", dtype=dict.fromkeys(text_indices, str))
    # Only a column whose type changes after the sample is parsed again, as text.
    indices = [
        index
        for index, dtype in frame.dtypes.items()
        if (dtype == "O" and infer_dtype(frame[index]) != "boolean")
        or (dtype.kind == "f" and may_be_grouped[index] and (frame[index] % 1 > 0).any())
    ]
    if indices:
        frame[indices] = read(usecols=indices, dtype=str)
    frame.index += offset + header_count + 1
    if (is_blank := frame.isna().all(axis=1)).any():
        frame = frame[~is_blank]
    for index, column in frame.select_dtypes("str").items():
        _validate_quotes(column, len(names), separator, path)
        if not is_text[index]:
            column = column.mask(column.isin(_MISSING_SPELLINGS)).rename(names[index])
            if context.decimal_mark is None and mark != ",":
                number_formats.validate_points(column, path, separator == ";" and mark is None)
            frame[index] = number_formats.parse_numbers(column, mark)
    return frame.set_axis(names, axis=1)
