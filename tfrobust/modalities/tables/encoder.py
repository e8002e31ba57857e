"""The encoding of a table's rows as the feature vectors that a network takes."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from tfrobust.data.csv_files import MISSING_VALUES, find_column, normalize_category, normalize_name
from tfrobust.utils.errors import InputError, format_names

MAX_CATEGORY_COUNT = 200
_MIN_SENTENCE_WORD_COUNT = 4
_MAX_MAGNITUDE = 1e38  # Near the limit of float32.
# Such as 3,750, (5), $12, USD 842 or 13 mg/dL: a number to a reader, and text to a parser.
FORMATTED_NUMBER_PATTERN = re.compile(
    r"(?:[^\w\s#]{1,2} ?|[A-Z]{3} |USD|EUR|GBP|[A-Z]{1,2}\$ ?|(?:Rs|Rp|kr|Fr)\.? ?)?[-−]?"
    r"\d+(?:[.,'\s]\d{3}|,\d\d)*(?:[.,]\d+)?"
    r"(?:-|\s?(?!(?:st|nd|rd|th)\b)[^\d\s_.,:-][^\d\s]{0,11}[23]?(?: [a-z]{1,6})?)?"
)
_ID_NAME_PATTERN = re.compile(r"(^|[\W_])(id|uuid|index|rowid|key)$|^(unnamed: 0|input)$")
_COUNTER_NAME_PATTERN = re.compile(r"(id|#|(^|[\W_])(no|nr|num|number|row|idx|serial))\.?$")


def _factorize_cells(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's index into the distinct texts, in which "" is a missing value."""
    codes, values = pd.factorize(cells)
    texts = (str(value).strip() for value in values.tolist())
    texts_or_empty = ["" if text.lower() in MISSING_VALUES else text for text in texts]
    return codes, np.array([*texts_or_empty, ""], object)


def _parse_numbers(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Returns float64 values, and a mask of the cells that are neither numbers nor missing."""
    if cells.dtype.kind in "iuf":
        values = cells.to_numpy(float, na_value=np.nan)
        return values, np.abs(values) >= _MAX_MAGNITUDE
    codes, texts = _factorize_cells(cells)
    signed_texts = np.array([text.replace("−", "-") for text in texts], object)
    values = pd.to_numeric(signed_texts, errors="coerce").astype(float)
    return values[codes], (~(np.abs(values) < _MAX_MAGNITUDE) & (texts != ""))[codes]


def _is_numeric_column(cells: pd.Series, values: np.ndarray, is_invalid: np.ndarray) -> bool:
    """True if most cells are numbers, plain or formatted."""
    number_count = np.count_nonzero(~np.isnan(values))
    if not is_invalid.any():
        return bool(number_count)
    codes, texts = _factorize_cells(cells[is_invalid])
    if not number_count and len(texts) <= 13 and all(map(str.isalnum, texts[:-1])):
        return False  # A few codes such as 2A.
    is_formatted = np.array([bool(FORMATTED_NUMBER_PATTERN.fullmatch(t)) for t in texts])[codes]
    return bool(number_count + is_formatted.sum() > (~is_formatted).sum())


def _are_integers(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _has_distinct_integers(values: np.ndarray) -> bool:
    return _are_integers(values) and len(pd.unique(values)) > 0.9 * len(values)


def _is_id(name: str, values: np.ndarray) -> bool:
    """True for distinct integers that are named as an id, or that count the rows."""
    if not _has_distinct_integers(values):
        return False
    if _ID_NAME_PATTERN.search(normalize_name(name)):
        return True
    is_dense = len(values) > 20 and np.ptp(values) < 2 * len(values)
    is_monotonic = abs(np.sign(np.diff(values)).sum()) > 0.9 * len(values)
    return bool(is_dense and (is_monotonic or _COUNTER_NAME_PATTERN.search(normalize_name(name))))


@dataclasses.dataclass(frozen=True)
class Column:
    """A numeric column, or a text column with one-hot `categories`.

    Attributes:
        median: The median of the training rows, which replaces a missing number.
        deviation: The standard deviation.
        marks_missing: Whether a 0/1 feature for a missing value follows the number.
        minimum: None, like `maximum` and `is_integer`, for text and in older model files.
        is_id_like: Whether the column is ignored when rows are compared for copies.
    """

    name: str
    categories: list[str] | None = None
    median: float = 0.0
    deviation: float = 0.0
    marks_missing: bool = False
    minimum: float | None = None
    maximum: float | None = None
    is_integer: bool | None = None
    is_id_like: bool = False

    @classmethod
    def from_numbers(cls, name: str, values: np.ndarray) -> "Column":
        present = values[np.abs(values) < _MAX_MAGNITUDE]
        if not len(present):
            return cls(name)  # Parsing will name the first invalid cell.
        minimum, maximum = float(present.min()), float(present.max())
        return cls(
            name,
            median=float(np.median(present)),
            deviation=float(present.std()) if minimum < maximum else 0.0,
            marks_missing=len(present) < len(values),
            minimum=minimum,
            maximum=maximum,
            is_integer=_are_integers(present),
        )

    @property
    def features(self) -> list[str]:
        if self.categories is not None:
            return [f"{self.name}={category}" for category in self.categories]
        return [self.name, f"{self.name} is missing"][: 1 + self.marks_missing]

    def parse_cells(self, cells: pd.Series, source_name: str, warnings: list[str]) -> np.ndarray:
        """Returns numbers or category indices, with NaN for a missing or unknown value."""
        if self.categories is None:
            values, is_invalid = _parse_numbers(cells)
            if is_invalid.any():
                index = int(np.argmax(is_invalid))
                cell = str(cells.iloc[index]).strip()
                advice = "pass --decimal_mark; or " if "," in cell else ""
                raise InputError(
                    f"{source_name}: the column {self.name!r} holds numbers, but row "
                    f"{cells.index[index]} has {cell!r}. Write plain finite numbers such as "
                    f"1234.5, or empty the cell; or {advice}name the column in --text_columns or "
                    "--ignore."
                )
            return values
        codes, texts = _factorize_cells(cells)
        indices = {normalize_category(text): index for index, text in enumerate(self.categories)}
        categories = list(map(normalize_category, texts))
        unknown_values = sorted(set(categories) - set(indices) - {""})
        if unknown_values and len(self.categories) < MAX_CATEGORY_COUNT:
            warnings.append(
                f"{self.name!r} has values not seen in training: {format_names(unknown_values, 5)}."
            )
        return np.array([indices.get(category, np.nan) for category in categories])[codes]


def _fit_column(
    name: str, parts: list[pd.Series], is_text: bool, warnings: list[str]
) -> Column | str:
    """Fits a column to its cells in each source. Returns the reason if it is no feature."""
    cells = pd.concat(parts) if len(parts) > 1 else parts[0]
    values, is_invalid = _parse_numbers(cells)
    if not is_text and _is_numeric_column(cells, values, is_invalid):
        # Ids are distinct within one source, and may repeat in another.
        ids = _parse_numbers(max(parts, key=len))[0] if len(parts) > 1 else values
        if not is_invalid.any() and _is_id(name, ids[~np.isnan(ids)]):
            return "it looks like an id"
        return Column.from_numbers(name, values)
    codes, texts = _factorize_cells(cells)
    categories, inverse = np.unique(list(map(normalize_category, texts)), return_inverse=True)
    # The first category is "", for missing values.
    categories, counts = categories[1:], np.bincount(inverse[codes], minlength=len(categories))[1:]
    if not len(categories):
        return "it is empty"
    if len(categories) > max(counts.sum() / 2, 20):
        if np.median([len(text.split()) for text in texts if text]) >= _MIN_SENTENCE_WORD_COUNT:
            return "it holds free text, which only --norm=edit reads"
        if not is_text:
            return "it looks like an id or free text"
    if len(categories) > MAX_CATEGORY_COUNT:
        warnings.append(f"Only the {MAX_CATEGORY_COUNT} commonest values of {name!r} are encoded.")
    commonest_indices = np.argsort(-counts, kind="stable")[:MAX_CATEGORY_COUNT]
    return Column(name, categories[np.sort(commonest_indices)].tolist())


def _mark_id_like_columns(columns: list[Column], frame: pd.DataFrame) -> list[Column]:
    """Marks features of distinct integers, if rows rarely agree in all other columns by chance."""
    id_like_names = {
        column.name
        for column in columns
        if column.is_integer and _has_distinct_integers(_parse_numbers(frame[column.name])[0])
    }
    if not id_like_names or len(frame) <= 20:
        return columns
    chance_match_count = float(len(frame))  # For one new row, if the columns are independent.
    for column in columns:
        if column.name not in id_like_names:
            frequencies = frame[column.name].value_counts(normalize=True, dropna=False)
            chance_match_count *= (frequencies**2).sum()
            if chance_match_count < 0.01:
                return [dataclasses.replace(c, is_id_like=c.name in id_like_names) for c in columns]
    return columns


@dataclasses.dataclass(frozen=True)
class TableEncoder:
    """The columns that a model reads, in order. Numbers stay in their own units."""

    columns: list[Column]
    label_column: str | None = None

    @classmethod
    def fit(
        cls,
        frames: Sequence[pd.DataFrame],
        warnings: list[str],
        label_column: str | None = None,
        text_columns: Sequence[str] = (),
        ignore: Sequence[str] = (),
    ) -> "TableEncoder":
        """Fits the columns of the first frame to the rows of all, each in its source's order."""
        names = list(frames[0].columns)
        text_names = {find_column(name, names, "--text_columns") for name in text_columns}
        ignored_names = {find_column(name, names, "--ignore") for name in ignore}
        tables = [{normalize_name(name): cells for name, cells in f.items()} for f in frames]
        columns, omissions = [], []
        for name in (name for name in names if name not in ignored_names):
            key = normalize_name(name)
            parts = [table[key] for table in tables if key in table]
            column = _fit_column(name, parts, name in text_names, warnings)
            if isinstance(column, Column):
                columns.append(column)
            elif key != "input":  # The row numbers that `suggest` writes need no warning.
                omissions.append(f"The column {name!r} is left out, as {column}.")
        if not columns:
            summary = "The table has no usable column beside its labels."
            advice = "Add a column of numbers, or of categories that recur."
            raise InputError(" ".join([summary, *omissions[:5], advice]))
        warnings += omissions
        columns = _mark_id_like_columns(columns, frames[0])
        if id_like_names := [repr(column.name) for column in columns if column.is_id_like]:
            warnings.append(
                f"The model reads {format_names(id_like_names)}, with a different integer in "
                "almost every row. If that identifies rows, name it in --ignore."
            )
        return cls(columns, label_column)

    @classmethod
    def fit_numbers(cls, frame: pd.DataFrame) -> "TableEncoder":
        """For a model trained elsewhere, which takes every column as an unchanged number."""
        columns = [Column.from_numbers(n, _parse_numbers(cells)[0]) for n, cells in frame.items()]
        if names := [c.name for c in columns if c.marks_missing or c.minimum is None]:
            cls(columns).encode(frame)  # Names an invalid cell, if there is one.
            raise InputError(
                f"{format_names(names)} have missing values. Fill them as the model expects."
            )
        return cls(_mark_id_like_columns(columns, frame))

    @property
    def features(self) -> list[str]:
        return [feature for column in self.columns for feature in column.features]

    def iter_columns(self) -> Iterator[tuple[int, Column]]:
        """Yields each column with the index of its first feature."""
        index = 0
        for column in self.columns:
            yield index, column
            index += len(column.features)

    def iter_numeric_columns(self) -> Iterator[tuple[int, Column]]:
        return (item for item in self.iter_columns() if item[1].categories is None)

    def parse_frame(self, frame: pd.DataFrame, source_name: str, warnings: list[str]) -> np.ndarray:
        """Returns `Column.parse_cells` of each column as float32. Columns are found by name."""
        names = {normalize_name(name): name for name in frame.columns}
        if absent_names := [c.name for c in self.columns if normalize_name(c.name) not in names]:
            raise InputError(
                f"{source_name} lacks the column {format_names(map(repr, absent_names))}, which "
                f"the model reads. It has {format_names(frame.columns)}."
            )
        numeric_names = [column.name for _, column in self.iter_numeric_columns()]
        if list(frame.columns) == numeric_names and set(frame.dtypes) == {np.dtype(np.float32)}:
            values = frame.to_numpy()  # A flat array needs no copy.
            if -_MAX_MAGNITUDE < values.min() <= values.max() < _MAX_MAGNITUDE:
                return values
        values, imputed_names = np.empty((len(frame), len(self.columns)), np.float32), []
        for index, column in enumerate(self.columns):
            cells = frame[names[normalize_name(column.name)]]
            values[:, index] = parsed = column.parse_cells(cells, source_name, warnings)
            if column.categories is None and np.isnan(parsed).any():
                imputed_names.append(repr(column.name))
        if imputed_names:
            warnings.append(
                f"Missing values become the training median in {format_names(imputed_names)}."
            )
        return values

    @functools.cached_property
    def _column_arrays(self) -> list[np.ndarray]:
        """Each column's first feature index, whether it is text or marked, and its median."""
        records = [
            (index, column.categories is not None, column.marks_missing, np.float32(column.median))
            for index, column in self.iter_columns()
        ]
        return list(map(np.array, zip(*records, strict=True)))

    @functools.cached_property
    def feature_count(self) -> int:
        return len(self.features)

    def expand_values(self, values: np.ndarray) -> np.ndarray:
        """Imputes and one-hot encodes rows from `parse_frame`."""
        offset, is_text, is_marked, median = self._column_arrays
        features = np.zeros((len(values), self.feature_count), np.float32)
        is_missing = np.isnan(values)
        imputed = np.where(is_missing, median, values)
        features[:, offset[~is_text]] = imputed[:, ~is_text]
        features[:, offset[is_marked] + 1] = is_missing[:, is_marked]
        rows, columns = np.nonzero(is_text & ~is_missing)
        features[rows, offset[columns] + values[rows, columns].astype(int)] = 1
        return features

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """Returns the float32 features of each row, whatever the order of the frame's columns."""
        return self.expand_values(self.parse_frame(frame, "The table", []))

    def collapse_features(self, x: np.ndarray) -> np.ndarray:
        """The inverse of `expand_values`, except for a missing value that has no mark."""

        def collapse_column(features: np.ndarray, column: Column) -> np.ndarray:
            if column.categories is None:
                return np.where(features[:, 1:].any(1), np.nan, features[:, 0])
            return np.where(features.any(1), features.argmax(1), np.nan)

        columns = [
            collapse_column(x[:, i : i + len(c.features)], c) for i, c in self.iter_columns()
        ]
        return np.stack(columns, 1).astype(np.float32)
