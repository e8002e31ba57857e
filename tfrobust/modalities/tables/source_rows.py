"""All rows of a source, and their cells as `pandas.read_csv` gives them to an estimator."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tfrobust.data import sources
from tfrobust.data.csv_files import find_column, normalize_name
from tfrobust.data.options import SourceOptions
from tfrobust.data.raw_split import RawSplit
from tfrobust.data.schema import Schema
from tfrobust.data.split_names import TEST
from tfrobust.utils.paths import is_source_path

_TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".data", ".dat", ".test"}


def read_all_rows(options: SourceOptions, text_columns: Sequence[str] = ()) -> RawSplit | None:
    """Returns the concatenated splits of `options.data`, or None if it holds images."""
    context = sources.create_context(options, Schema(), (), (0.0, 1.0), text_columns)
    readers, splits = sources.open_source(options.data, context, needs_labels=False), []
    for role in sorted(readers, key=lambda role: role != TEST):
        splits.append(sources.read_split(readers[role], context))
        if splits[-1].frame is None:
            return None
    frame, labels = pd.concat([s.x for s in splits]), np.concatenate([s.labels for s in splits])
    return dataclasses.replace(splits[0], x=frame, labels=labels)


def _read_unmodified_cells(
    path: Path, has_header: bool, names: list[str], text_names: list[str]
) -> pd.DataFrame:
    """Returns the columns `names`, indexed by line number. Raises KeyError if one is absent."""
    separator = max(",;\t|", key=",".join(pd.read_csv(path, nrows=0).columns).count)
    read = functools.partial(pd.read_csv, path, sep=separator, header=0 if has_header else None)
    header = {normalize_name(name): name for name in read(nrows=1)}
    columns = [header[normalize_name(name)] for name in names]
    dtypes = {header[normalize_name(name)]: str for name in text_names}
    frame = read(usecols=columns, dtype=dtypes, skip_blank_lines=False, low_memory=False)
    return frame[columns].set_axis(names, axis=1).set_axis(frame.index + 1 + has_header)


def select_cells(
    frame: pd.DataFrame,
    names: list[str],
    options: SourceOptions,
    categories: Mapping[str, list[object]],
    flag: str,
) -> pd.DataFrame:
    """Returns the columns `names`. Reverts the normalization of cells that come from a text file.

    Args:
        frame: Rows of `options.data`, which `flag` names.
        categories: By column, the values that the estimator's encoder was fitted on. A cell stays
            normalized if only that spelling is among them.
    """
    columns = {normalize_name(name): name for name in frame.columns}
    found = [columns.get(normalize_name(n)) or find_column(n, frame.columns, flag) for n in names]
    frame = frame[found].set_axis(names, axis=1)
    path = Path(str(options.data)).expanduser() if is_source_path(options.data) else None
    if path is None or _TEXT_SUFFIXES.isdisjoint(map(str.lower, path.suffixes)):
        return frame
    text_names = [name for name, values in categories.items() if str in map(type, values)]
    restored = dict(frame.items())
    for name in frame.columns.difference(text_names):
        with contextlib.suppress(ValueError):
            restored[name] = pd.to_numeric(frame[name])
    if not (names := [name for name, cells in restored.items() if cells.dtype.kind not in "biuf"]):
        return pd.DataFrame(restored)
    # A layout that pandas rejects, such as a line above the header, keeps its normalized cells.
    with contextlib.suppress(KeyError, ValueError):
        unmodified = _read_unmodified_cells(path, options.header is not False, names, text_names)
        for name, cells in unmodified.reindex(frame.index).items():
            known_values = [value for value in categories.get(name, []) if isinstance(value, str)]
            is_normalized = frame[name].isin(known_values) & ~cells.isin(known_values)
            restored[name] = cells.mask(is_normalized, frame[name]) if any(is_normalized) else cells
    return pd.DataFrame(restored)
