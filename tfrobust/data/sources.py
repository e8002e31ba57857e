"""From a value of `--data`, `--unlabeled` or `--test` to its raw splits."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust.data import arrays, csv_files, directories, labels, named, split_names
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.options import DataSource, SourceOptions
from tfrobust.data.raw_split import ImageShape, RawSplit, ReadContext, Source, SplitReader
from tfrobust.data.schema import Schema
from tfrobust.utils.errors import InputError, format_names

_DEFAULT_LABEL_COLUMN = "label"


def is_path(source: object) -> bool:
    if isinstance(source, str):
        return source != named.DIGITS and not source.startswith(named.TFDS_PREFIX)
    return isinstance(source, os.PathLike)


def create_context(
    options: SourceOptions,
    schema: Schema,
    input_shape: Sequence[int | None],
    pixel_bounds: tuple[float, float],
    text_columns: Sequence[str] = (),
) -> ReadContext:
    columns = schema.table.columns if schema.table else []
    label_column = options.label_column or (schema.table.label_column if schema.table else None)
    text_columns = [*text_columns, label_column or _DEFAULT_LABEL_COLUMN]
    text_columns += [column.name for column in columns if column.categories is not None]
    low, high = map(float, pixel_bounds)
    return ReadContext(
        shape=ImageShape.from_shape(input_shape, options.image_size),
        label_column=label_column,
        decimal_mark={"point": ".", "comma": ","}.get(options.decimal_mark or ""),
        known_columns=set(map(normalize_name, text_columns + [c.name for c in columns])),
        text_columns=set(map(normalize_name, text_columns)),
        pixel_bounds=(low, high),
        pixel_max=int(high) if 255 < high < np.inf else schema.pixel_max,
    )


def _parse_label_cells(cells: pd.Series) -> np.ndarray:
    text = cells.astype("string").str.strip().str.replace(r"^(-?\d+)(\.0*|,0)$", r"\1", regex=True)
    return labels.to_class_names(text.to_numpy(object, na_value=None))


def _find_image_column(frame: pd.DataFrame) -> str | None:
    """Returns the column of image files of a frame that has at most one other column."""
    for name, cells in frame.items() if len(frame.columns) <= 2 else ():
        if cells.iloc[:100].map(lambda c: directories.is_image_file(str(c).strip())).mean() > 0.5:
            return name
    return None


def _read_frame(
    frame: pd.DataFrame, path: Path | None, context: ReadContext, needs_labels: bool
) -> RawSplit:
    """Separates the label column. Without one, the rows are unlabeled unless `needs_labels`."""
    label_column, columns = context.label_column or _DEFAULT_LABEL_COLUMN, list(frame.columns)
    if (image_column := _find_image_column(frame)) and context.label_column is None:
        label_column = next((name for name in columns if name != image_column), label_column)
    split = RawSplit.from_inputs(frame, str(path or "The table"))
    has_labels = normalize_name(label_column) in map(normalize_name, columns)
    if needs_labels and not has_labels and context.label_column is None:
        raise InputError(f"Name the column of labels with --label_column: {format_names(columns)}.")
    if needs_labels or has_labels:
        name = csv_files.find_column(label_column, columns, "--label_column")
        split = RawSplit(frame.drop(columns=name), _parse_label_cells(frame[name]), split.name)
    if image_column is not None and split.x.shape[1] == 1:
        cells = frame[image_column].fillna("").astype(str).str.strip()
        file_names = list(map(csv_files.unescape_formula, cells))
        directory = path.parent if path else Path()
        return directories.read_image_list(file_names, directory, split.labels, context)
    return dataclasses.replace(split, has_named_columns=True)


def _read_unsplit(source: DataSource, context: ReadContext, needs_labels: bool) -> RawSplit:
    if isinstance(source, Path):
        if source.suffix.lower() == ".npy":
            return arrays.read_npy(source, context)
        if directories.is_image_file(source.name):
            no_label = np.array([labels.UNLABELED], object)
            return directories.read_image_list([source.name], source.parent, no_label, context)
        if source.suffix.lower() not in (".csv", ".tsv"):
            raise InputError(f"Cannot read {source}. Use a .csv, an .npz or a directory of images.")
        return _read_frame(csv_files.read_csv(source, context), source, context, needs_labels)
    if isinstance(source, tf.data.Dataset):
        return arrays.read_dataset(source, context, "The data set")
    x, y = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    if not isinstance(x, pd.DataFrame):
        return arrays.read_batches(
            [np.array(x, copy=None, ndmin=1)], context, "The data"
        ).with_labels(y)
    if x.empty:
        raise InputError(f"The table must have rows and columns; got the shape {x.shape}.")
    frame = csv_files.clean_column_names(x, "The table")
    if y is None:
        return _read_frame(frame, None, context, needs_labels)
    split = RawSplit.from_inputs(frame, "The table").with_labels(y)
    return dataclasses.replace(split, has_named_columns=True)


def open_source(source: DataSource, context: ReadContext, *, needs_labels: bool) -> Source:
    """Lists the splits of a name, a path, a DataFrame, a data set, an array or a pair (x, y)."""
    if isinstance(source, str) and not is_path(source):
        is_demo = named.is_demo(source)
        return named.open_digits(context) if is_demo else named.open_tfds(source, context)
    if isinstance(source, str | os.PathLike):
        if not (path := Path(source).expanduser()).exists():
            raise InputError(
                f"There is no file or directory {source}. Give a path, digits, or tfds:NAME."
            )
        if path.is_dir():
            return directories.open_directory(path, context)
        if path.suffix.lower() == ".npz":
            return arrays.open_npz(path, context)
        source = path
    read = functools.partial(_read_unsplit, source, context, needs_labels)
    return {split_names.TRAIN: SplitReader(split_names.UNSPLIT, read)}


def read_split(reader: SplitReader, context: ReadContext) -> RawSplit:
    """Reads a split, and updates `context` so that later splits get its shape and column names."""
    split = reader.read()
    if not isinstance(split.x, pd.DataFrame):
        context.shape = ImageShape.from_shape(split.x.shape[1:])
    else:
        context.known_columns.update(map(normalize_name, split.x.columns))
    return split


def read_test_split(
    source: Source, context: ReadContext, roles: Sequence[str]
) -> tuple[str, RawSplit] | None:
    """Reads the first of `roles` that has labels, else the first. Returns its role too."""
    first = None
    for role in filter(source.__contains__, roles):
        split = read_split(source[role], context)
        if set(split.labels) - {labels.UNLABELED, "-1"}:
            return role, split
        first = first or (role, split)
    return first
