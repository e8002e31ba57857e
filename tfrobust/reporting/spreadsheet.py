"""Tables as CSV, with spreadsheet formulas escaped."""

from pathlib import Path

import pandas as pd

from tfrobust.utils import files

FORMULA_PATTERN = r"^(?![-+]?\d+(?:\.\d+)?$)([=+\-@\t\r])"


def render_csv(table: pd.DataFrame) -> str:
    """Prepends an apostrophe to any text that a spreadsheet would run as a formula."""
    text_columns = table.select_dtypes(exclude=["number", "bool"]).columns
    escaped = {
        name: table[name].astype(object).str.replace(FORMULA_PATTERN, r"'\1", regex=True)
        for name in text_columns
    }
    return table.assign(**escaped).to_csv(index=False, lineterminator="\n", float_format="%.6g")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Writes UTF-8. Non-ASCII text gets a byte-order mark, without which Excel misreads it."""
    text = render_csv(table)
    files.write_text(path, text if text.isascii() else f"\ufeff{text}")
