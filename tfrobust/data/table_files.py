"""Table files of any format as DataFrames with distinct column names, indexed by row number."""

from pathlib import Path

import numpy as np
import pandas as pd

from tfrobust.data import csv_files, number_formats
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.raw_split import ReadContext
from tfrobust.utils.errors import InputError

_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".zst")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat", ".test")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_EXCEL_PACKAGES = {".xlsx": "openpyxl", ".xlsm": "openpyxl", ".xls": "xlrd", ".ods": "odfpy"}
_PACKAGES = dict.fromkeys(_PARQUET_SUFFIXES, "pyarrow") | _EXCEL_PACKAGES | {".zst": "zstandard"}
_TOTAL_WORDS = ("total", "totals", "grand total", "sum")


def is_table_path(path: Path) -> bool:
    """True for a file with a table's suffix, and for a directory of Parquet partitions."""
    suffixes = (*_TEXT_SUFFIXES, *_COMPRESSION_SUFFIXES, *_EXCEL_PACKAGES) if path.is_file() else ()
    return path.suffix.lower() in (*suffixes, *_PARQUET_SUFFIXES)


def _convert_cells(cells: pd.Series, path: Path, context: ReadContext) -> pd.Series:
    """Returns a typed column as numbers, booleans or text, as its CSV would be read."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    cells = cells.infer_objects()
    if cells.dtype.kind in "iuf" or cells.dtype == bool:
        return cells
    is_text = isinstance(cells.dtype, pd.StringDtype)
    name = normalize_name(cells.name)
    if cells.dtype == object and cells.map(pd.api.types.is_list_like).any():
        if name not in context.declared_columns and not context.expects_table:
            raise InputError(
                f"{path}: the column {cells.name!r} holds lists or records. Give each number a "
                "column and each image a file, or name the column in --ignore."
            )
        cells = cells.map(repr)
    cells = cells.astype("str").mask(cells.isna())
    if not is_text or name in context.text_columns:
        return cells
    if context.decimal_mark is None:
        number_formats.validate_points(cells, path)
    return number_formats.parse_numbers(cells, context.decimal_mark)


def _read_parquet(path: Path) -> pd.DataFrame:
    frame = pd.read_parquet(path)
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(levels).set_axis(range(1, len(frame) + 1)).rename(columns=str)


def _read_worksheet(path: Path, context: ReadContext) -> pd.DataFrame:
    sheets = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False)
    name, *other_names = [name for name, sheet in sheets.items() if sheet.size] or sheets
    context.warn_unread(other_names, path.name, " Only the first worksheet is read.")
    frame = sheets[name].mask(sheets[name].eq("")).dropna(how="all")
    if frame.empty:
        return frame
    sample = frame.iloc[:100].fillna("").map(lambda cell: str(cell).strip()).to_numpy()
    names, header_count = csv_files.read_header(sample, path, context)
    return frame.set_axis(frame.index + 1).iloc[header_count:].set_axis(names, axis=1)


def _read_cells(path: Path, context: ReadContext) -> pd.DataFrame:
    if (suffix := path.suffix.lower()) not in (*_PARQUET_SUFFIXES, *_EXCEL_PACKAGES):
        return csv_files.read_csv(path, context)
    frame = _read_worksheet(path, context) if suffix in _EXCEL_PACKAGES else _read_parquet(path)
    columns = [_convert_cells(cells, path, context) for _, cells in frame.items()]
    return pd.concat(columns, axis=1) if columns else frame


def _drop_unnamed_columns(frame: pd.DataFrame, path: Path, context: ReadContext) -> pd.DataFrame:
    """Keeps only a first column without a name, which is the `index` that pandas and R write."""
    if (is_kept := frame.columns != "").all():
        return frame
    for index in np.flatnonzero(~is_kept):
        if frame.iloc[:, index].notna().any():
            is_kept[index] = index == 0
            if index:
                message = f"Column {index + 1} of {path.name} is left out, as it has no name."
                context.warnings.append(message)
    return frame.loc[:, is_kept].rename(columns={"": "index"})


def read_table(path: Path, context: ReadContext) -> pd.DataFrame:
    """Reads delimited text, which may be compressed, a Parquet file or a workbook."""
    try:
        frame = _read_cells(path, context)
    except InputError:
        raise
    except ImportError as error:
        package = _PACKAGES.get(path.suffix.lower(), error.name)
        raise InputError(f"Reading {path} needs {package}: pip install {package}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(
            f"Cannot read {path}: {str(error).strip()}. The first line must name the columns, "
            "with no title above it, and no line may have more cells."
        ) from None
    except Exception as error:  # Each decompressor and reader has its own exception types.
        raise InputError(f"Cannot read {path} as a table: {error!r:.300}") from error
    if frame.empty:
        raise InputError(f"{path} has no rows under its header.")
    for _, cells in frame.select_dtypes("str").items():
        last_cell = cells.iloc[-1]
        if normalize_name(last_cell).rstrip(":") in _TOTAL_WORDS and cells.eq(last_cell).sum() == 1:
            raise InputError(
                f"{path} ends in a row of totals, on line {frame.index[-1]}. Remove it."
            )
    return csv_files.clean_column_names(_drop_unnamed_columns(frame, path, context), path)
