"""From a value of `--data`, `--unlabeled` or `--test` to its raw splits."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust.data import (
    arrays,
    csv_files,
    frames,
    label_columns,
    labels,
    named,
    split_names,
    table_files,
)
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.options import DataSource, SourceOptions
from tfrobust.data.raw_split import ImageShape, RawSplit, ReadContext, Source, SplitReader
from tfrobust.data.schema import Schema
from tfrobust.registries import MODALITIES
from tfrobust.utils import fields, paths
from tfrobust.utils.errors import InputError


def create_context(
    options: SourceOptions,
    schema: Schema,
    input_shape: Sequence[int | None],
    pixel_bounds: tuple[float, float],
    text_columns: Sequence[str] = (),
) -> ReadContext:
    modality, (low, high) = schema.modality, map(float, pixel_bounds)
    label_column = options.label_column or (modality and modality.get_label_column()) or None
    text_columns = [*text_columns, label_column or label_columns.DEFAULT_LABEL_COLUMN]
    ignored_columns = fields.parse_list(getattr(options, "ignore", None))
    declared_columns = [*text_columns, *ignored_columns]
    text_columns += [options.input_column] if options.input_column else []
    context = ReadContext(
        shape=ImageShape.from_shape(input_shape, options.image_size),
        label_column=label_column,
        input_column=options.input_column,
        group_column=normalize_name(options.group_column or ""),
        has_header=options.header,
        norm=getattr(options, "norm", None),
        expects_table=len(input_shape) == 1,
        classes=schema.classes,
        decimal_mark={"point": ".", "comma": ","}.get(options.decimal_mark or ""),
        known_columns=set(map(normalize_name, text_columns)),
        declared_columns=set(map(normalize_name, declared_columns)),
        text_columns=set(map(normalize_name, text_columns)),
        ignored_columns=ignored_columns,
        pixel_bounds=(low, high),
        pixel_max=int(high) if 255 < high < np.inf else None,
    )
    if modality is not None:
        modality.configure_context(context)
    return context


def _read_unsplit(source: DataSource, context: ReadContext) -> RawSplit:
    if isinstance(source, Path):
        return arrays.read_npy(source, context)
    if isinstance(source, tf.data.Dataset):
        return arrays.read_dataset(source, context, "The data set")
    x, y = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    split = arrays.read_batches([np.array(x, copy=None, ndmin=1)], context, "The data")
    return split.with_labels(y)


def _open_other_path(path: Path, context: ReadContext) -> Source:
    for modality in MODALITIES:
        if (source := modality.open_path(path, context)) is not None:
            return source
    raise InputError(
        f"Cannot read {path}. Use a table (.csv, .tsv, .txt, .data, .parquet, .xlsx), an .npz or a "
        "directory of images."
    )


def open_source(
    source: DataSource, context: ReadContext, *, needs_labels: bool, merge_splits: bool = False
) -> Source:
    """Lists the splits of a name, a path, a DataFrame, a data set, an array or a pair (x, y).

    Args:
        needs_labels: Whether a table or an image list without a label column is an error.
        merge_splits: Whether one with a `split` column is read as one split, in its row order.
    """
    open_frame = functools.partial(
        frames.open_frame, context=context, needs_labels=needs_labels, merge_splits=merge_splits
    )
    if isinstance(source, str) and not paths.is_source_path(source):
        is_demo = named.is_demo(source)
        return named.open_digits(context) if is_demo else named.open_tfds(source, context)
    if isinstance(source, str | os.PathLike):
        path = paths.find_source(source)
        if table_files.is_table_path(path):
            return open_frame(table_files.read_table(path, context), None, path)
        if path.suffix.lower() == ".npz" and path.is_file():
            return arrays.open_npz(path, context)
        if path.suffix.lower() != ".npy" or path.is_dir():
            return _open_other_path(path, context)
        source = path
    x, y = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    if isinstance(x, list | np.ndarray | pd.Series) and isinstance(next(iter(x), None), str):
        x = pd.DataFrame({"text": list(x)})
    if isinstance(x, pd.DataFrame):
        if x.empty:
            raise InputError(f"The table must have rows and columns; got the shape {x.shape}.")
        return open_frame(csv_files.clean_column_names(x, "The table"), y, None)
    read = functools.partial(_read_unsplit, source, context)
    return {split_names.TRAIN: SplitReader(split_names.UNSPLIT, read)}


def read_split(reader: SplitReader, context: ReadContext) -> RawSplit:
    """Reads a split, and updates `context` so that later splits get its shape and column names."""
    split = reader.read()
    if not isinstance(split.x, pd.DataFrame):
        context.shape = ImageShape.from_shape(split.x.shape[1:])
    else:
        context.expects_table = True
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
