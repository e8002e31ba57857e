"""The options that select the data and its splits."""

import dataclasses
from typing import TypeAlias

import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import ArrayLike

from tfrobust.data import named
from tfrobust.utils.fields import NameList, PathLike, ValidatedOptions, define_option

DataSource: TypeAlias = (
    PathLike
    | np.ndarray
    | pd.DataFrame
    | tf.data.Dataset
    | tuple[np.ndarray | pd.DataFrame, ArrayLike]
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceOptions(ValidatedOptions):
    """Data"""

    data: DataSource = define_option(
        named.DIGITS,
        "digits, tfds:NAME, an .npz, a table (.csv, .parquet, .xlsx) of rows or of image files, or "
        "a directory of class directories (or of train/, val/, test/, unlabeled/).",
    )
    label_column: str | None = define_option(None, "A table's column of labels. Default: label.")
    input_column: str | None = define_option(
        None,
        "A table's column of image files, of their ids, or of free text. Required only where "
        "several could be. none: the rows themselves are the inputs.",
    )
    header: bool | None = define_option(
        None, "false: tables have no header, and their columns are named 0, 1 and so on."
    )
    group_column: str | None = define_option(
        None,
        "The column that names each example's subject, such as a patient. One subject is never on "
        "both sides of a split, and intervals count subjects. none: the rows are independent.",
    )
    image_size: int | None = define_option(
        None, "Resize images to this side. Default: their own or the network's, else 64.", low=1
    )
    missing_label: str | None = define_option(
        None,
        "The label that means unlabeled, such as -1 or NA; none makes every label a class. "
        "Required only where the labels are ambiguous.",
    )
    decimal_mark: str | None = define_option(
        None,
        "The decimal mark of a .csv. Required only where a number such as 1.032 is ambiguous.",
        choices=("point", "comma"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(SourceOptions):
    """Data"""

    unlabeled: DataSource | None = define_option(
        None, "A further source, none of whose labels is read."
    )
    test: DataSource | None = define_option(
        None,
        "The test set. Default: the data's test split, else its validation split, else a fifth of "
        "the labels.",
    )
    labels: int | None = define_option(
        None,
        "Keep this many labels, validation included, and hide the rest. Default: all, and 50 of "
        "the digits.",
        low=2,
    )
    validation: int | None = define_option(
        None,
        "Labels used for validation. Default: the data's validation split, else 5%, and none "
        "under 200; in tune, 20%.",
        low=0,
    )
    transductive: bool = define_option(
        False, "Put four fifths of the test inputs into the pool, and evaluate on the rest."
    )
    text_columns: NameList | None = define_option(
        None, "Columns whose numbers are codes, and not quantities."
    )
    ignore: NameList | None = define_option(None, "Columns that the model must not read.")
