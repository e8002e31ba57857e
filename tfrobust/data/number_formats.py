"""Decimal and thousands marks. pandas's own `thousands` option would read 1.5 as 15."""

import contextlib
import re
from collections.abc import Iterable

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


def parse_numbers(cells: pd.Series, file_mark: str | None) -> pd.Series:
    """Reads 1.234,5 or 1,234.5 as 1234.5. A column with any other text remains text."""
    sample = [cell.strip() for cell in cells.dropna().iloc[:1000]]
    if 2 * sum(bool(list_decimal_marks(cell)) for cell in sample) < len(sample):
        return cells
    cells = cells.str.strip()
    mark = file_mark or infer_decimal_mark(cells.dropna().unique())
    if mark is None and cells.str.contains(",", regex=False).any():
        return cells  # 1,234 is ambiguous, and the table encoder reports it.
    pattern = _NUMBER_PATTERNS[mark := mark or "."]
    cells = cells.map(lambda c: to_plain_number(c, mark) if pattern.fullmatch(c) else c, "ignore")
    with contextlib.suppress(ValueError):
        return pd.to_numeric(cells)
    return cells


def may_be_point_grouped(cells: Iterable[str]) -> bool:
    """True if every number among `cells` is like 844 or 1.032."""
    return all(map(_POINT_GROUPED_PATTERN.fullmatch, cells))


def validate_points(cells: pd.Series, source_name: object, is_suspect: bool = False) -> None:
    """Rejects 1.032, whose point may be a thousands mark, beside 844 or if `is_suspect`."""
    cells = cells.dropna().str.strip()
    if not may_be_point_grouped(cells) or (grouped := cells[cells.str.contains(r"\d\.\d")]).empty:
        return
    if is_suspect or cells.str.fullmatch(r"[-+]?\d{3}").any():
        line_number, cell = next(grouped.items())
        raise InputError(
            f"{source_name}: line {line_number} has {cell!r} under {cells.name!r}, which is "
            f"ambiguous. Pass --decimal_mark=comma if it means {cell.replace('.', '')} (a "
            "thousands mark), or --decimal_mark=point if it is a decimal."
        )
