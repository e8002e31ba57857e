"""Decimal and thousands marks. pandas's own `thousands` option would read 1.5 as 15."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from tfrobust.utils.errors import InputError

_SPACES = " \u00a0\u202f'’"
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(?=[.,]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}})+)"
        rf"(?:[{decimal}]\d+)?(?:[eE][-+]?\d+)?"
    )
    for decimal, thousands in (".,", ",.")
}
_POINT_GROUPED_PATTERN = re.compile(r"[-+]?(?:\d{0,3}|[1-9]\d{0,2}\.\d{3})|\D*")


def list_decimal_marks(cell: str) -> list[str]:
    """Returns the decimal marks under which `cell` is a number."""
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the mark that some cells require, unless others require the other."""
    marks = {m[0] for cell in set(cells) if len(m := list_decimal_marks(cell)) == 1}
    return marks.pop() if len(marks) == 1 else None


def to_plain_number(cell: str, mark: str) -> str:
    return re.sub(f"[^-+\\deE{mark}]", "", cell).replace(mark, ".")


def to_plain_numbers(cells: pd.Series, file_mark: str | None) -> pd.Series:
    """Rewrites 1.234,5 or 1,234.5 as 1234.5, in a column that holds mostly numbers."""
    sample = [cell.strip() for cell in cells.dropna().iloc[:1000]]
    if 2 * sum(bool(list_decimal_marks(cell)) for cell in sample) < len(sample):
        return cells
    cells = cells.str.strip()
    mark = file_mark or infer_decimal_mark(cells.dropna().unique())
    if mark is None and cells.str.contains(",", regex=False).any():
        return cells  # 1,234 is ambiguous, and the table encoder reports it.
    pattern = _NUMBER_PATTERNS[mark := mark or "."]
    return cells.map(
        lambda cell: to_plain_number(cell, mark) if pattern.fullmatch(cell) else cell, "ignore"
    )


def may_have_thousands_points(values: pd.Series, sample_cells: np.ndarray) -> bool:
    """True if the text of the first `values` is all like 844 or 1.032, and any has a point."""
    if not all(map(_POINT_GROUPED_PATTERN.fullmatch, sample_cells)):
        return False
    return any("." in cell for cell in sample_cells) or bool((values % 1 > 0).any())


def validate_points(
    cells: pd.Series, column: str, file_mark: str | None, separator: str, source_name: object
) -> None:
    """Rejects a column in which a point may be a thousands mark, as in 1.032 beside 844."""
    cells = cells.dropna().str.strip()
    if file_mark == "," or not all(map(_POINT_GROUPED_PATTERN.fullmatch, cells)):
        return
    has_point = cells.str.contains(r"\d\.\d")
    has_large_integers = cells.str.fullmatch(r"[-+]?\d{3}").any()
    if has_point.any() and (has_large_integers or (separator == ";" and file_mark is None)):
        line_number = has_point.idxmax()
        cell = cells[line_number]
        raise InputError(
            f"{source_name}: line {line_number} has {cell!r} under {column!r}, which is "
            f"ambiguous. Pass --decimal_mark=comma if it means {cell.replace('.', '')} (a "
            "thousands mark), or --decimal_mark=point if it is a decimal."
        )
