"""The unit of splitting: groups of examples that are not independent, such as one patient's."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from tfrobust.data.csv_files import MISSING_VALUES, find_column, normalize_category, normalize_name
from tfrobust.data.labels import UNLABELED, split_stratified
from tfrobust.data.raw_split import RawSplit
from tfrobust.utils.errors import InputError

INDEPENDENT = "none"  # The value of --group_column for examples without groups.

_SUBJECT = "patient|subject|participant|person|user|customer|client|speaker|account|household"
_SUBJECT_PATTERN = re.compile(rf"({_SUBJECT})\W?(id|no|nr|num|number|code|name)?")
_ID_PATTERN = re.compile(r"(^|\W)(id|uuid|guid|mrn)$|^id\W")
_MIN_ID_COUNT, _MIN_REPEATED_FRACTION = 10, 0.1
_MAX_ROW_COUNT, _MAX_COLUMN_COUNT = 20_000, 100  # of the tests for dependence
_MAX_DISTANCE_RATIO, _MIN_LABEL_AGREEMENT, _MIN_AUTOCORRELATION = 0.35, 0.9, 0.5
_TIME_NAME_PATTERN = re.compile(r"(^|\W)(date|datetime|time|timestamp)$|\Wat$")


def _get_columns(split: RawSplit) -> pd.DataFrame:
    return next((x for x in (split.metadata, split.frame) if x is not None), pd.DataFrame())


def _split_words(name: str) -> str:
    """Returns `patient id` for `PatientID` or `patient_id`."""
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name))


def to_group_names(cells: pd.Series) -> np.ndarray:
    """Returns an object array of names, with "" for a missing value."""
    codes, values = pd.factorize(cells)
    names = [normalize_category(str(value)) for value in values]
    names = ["" if name in MISSING_VALUES else name for name in names]
    return np.array([*names, ""], object)[codes]


def read_groups(split: RawSplit, column: str, is_required: bool) -> np.ndarray | None:
    """Returns each example's group, or "" for an empty cell. None if `split` lacks `column`."""
    frame = _get_columns(split)
    if normalize_name(column) not in map(normalize_name, frame.columns):
        if not is_required:
            return None
        if frame.columns.empty:
            raise InputError(
                f"--group_column={column} needs a table or an image list with that column, and "
                f"{split.name} has no further columns."
            )
    return to_group_names(frame[find_column(column, frame.columns, "--group_column")])


def encode_groups(groups: np.ndarray) -> np.ndarray:
    """Returns an integer for each group. An example without a group is a group of its own."""
    return pd.factorize(np.where(groups == "", np.arange(len(groups)), groups))[0]


def _standardize_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns the ranks, in [0, 1], of the numeric columns that have many values."""
    numbers = frame.select_dtypes("number").iloc[:, :_MAX_COLUMN_COUNT].astype(float)
    return numbers.loc[:, numbers.nunique() > _MIN_ID_COUNT].rank(pct=True).fillna(0.5)


def _determines_rows(cells: pd.Series, numbers: pd.DataFrame, labels: np.ndarray) -> bool:
    """Whether rows with one value agree in label and numbers, unlike rows with adjacent values."""
    codes, label_codes = pd.factorize(cells, sort=True)[0], pd.factorize(labels)[0]
    class_counts = pd.Series(labels).where(labels != UNLABELED).groupby(codes).nunique()
    if numbers.shape[1] < 2 or np.mean(class_counts <= 1) < _MIN_LABEL_AGREEMENT:
        return False
    order = np.lexsort([np.random.default_rng(0).random(len(codes)), codes, label_codes])
    distances = np.abs(np.diff(numbers.to_numpy()[order], axis=0)).mean(1)
    is_pair, is_same = np.diff(label_codes[order]) == 0, np.diff(codes[order]) == 0
    within, between = distances[is_pair & is_same], distances[is_pair & ~is_same]
    if min(len(within), len(between)) < _MIN_ID_COUNT:
        return False
    return bool(0 < within.mean() < _MAX_DISTANCE_RATIO * between.mean())


def list_repeated_ids(split: RawSplit, feature_names: Collection[str]) -> list[str]:
    """Returns the columns that name a subject of several examples, other than `feature_names`.

    Such a column has the name of an id, or determines the label and, nearly, the other numbers.
    """
    frame, skipped = _get_columns(split)[:_MAX_ROW_COUNT], set(map(normalize_name, feature_names))
    if split.metadata is None and not split.has_named_columns:
        return []
    is_distinct = ~frame.duplicated().to_numpy() | (split.frame is None)
    frame, labels = frame[is_distinct], split.labels[:_MAX_ROW_COUNT][is_distinct]
    numbers, names = _standardize_numbers(frame if (split.frame is not None) else frame[[]]), []
    for index, (name, cells) in enumerate(frame.items()):
        words = _split_words(name)
        is_subject, is_id = _SUBJECT_PATTERN.fullmatch(words), _ID_PATTERN.search(words)
        is_candidate = is_subject or is_id or index < _MAX_COLUMN_COUNT
        if not is_candidate or normalize_name(name) in skipped:
            continue
        values = cells.dropna()
        is_fractional = values.dtype.kind == "f" and (values % 1 != 0).any()
        has_repeats = values.duplicated().sum() > _MIN_REPEATED_FRACTION * len(frame)
        min_count = 3 if is_subject and is_id else _MIN_ID_COUNT
        if is_fractional or not has_repeats or values.nunique() < min_count:
            continue
        others = numbers.drop(columns=name, errors="ignore")
        if is_subject or is_id or _determines_rows(cells, others, labels):
            names.append(name)
    return names


def require_group_column(split: RawSplit, feature_names: Collection[str]) -> None:
    """Raises `InputError` if `split` has a repeated id, as only the user knows what it means."""
    for name in list_repeated_ids(split, feature_names):
        cells = _get_columns(split)[name]
        raise InputError(
            f"{split.name} has {len(cells):,} examples and {cells.nunique():,} values of {name!r}. "
            f"Do the examples with one value belong to one subject? Then pass "
            f"--group_column={name}, or the figures would not hold for new subjects. If the "
            f"examples are independent, pass --group_column={INDEPENDENT}. To train on the column "
            "as a category, name it in --text_columns."
        )


def check_time_order(split: RawSplit) -> list[str]:
    """Returns a warning if the rows are sorted by time, or each resembles the one before it."""
    if not isinstance(split.x, pd.DataFrame) or len(split) < 50:
        return []
    frame, labels = split.x[:_MAX_ROW_COUNT], split.labels[:_MAX_ROW_COUNT]
    causes = []
    for name, cells in frame.iloc[:, :_MAX_COLUMN_COUNT].items():
        if cells.dtype.kind == "O":
            cells = pd.to_datetime(cells[:200], errors="coerce", format="ISO8601", utc=True)
        is_time = cells.dtype.kind == "M" or _TIME_NAME_PATTERN.search(_split_words(name))
        is_sorted = cells.is_monotonic_increasing or cells.is_monotonic_decreasing
        if is_time and is_sorted and cells.nunique() > 2:
            causes.append(f"The rows are sorted by {name!r}")
    numbers = _standardize_numbers(frame)
    residuals = (numbers - numbers.groupby(labels).transform("mean")).to_numpy()
    correlations = (residuals[1:] * residuals[:-1]).sum(0) / (np.square(residuals).sum(0) + 1e-12)
    if len(correlations) > 2 and np.median(correlations) > _MIN_AUTOCORRELATION:
        causes.append("Consecutive rows resemble each other")
    return [
        f"{cause}, and the test set is a random fifth of them. The figures may then not hold for "
        "later data. Give the latest rows as --test, or name the subject in --group_column."
        for cause in causes[:1]
    ]


def split_by_group(
    labels: np.ndarray,
    groups: np.ndarray,
    indices: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Like `split_stratified`, but no group is on both sides, so `count` is approximate.

    A group counts for its rarest class, and the first part gets a group of each class.
    """
    if not groups[indices].astype(bool).any():
        return split_stratified(labels, indices, count, rng)
    codes = encode_groups(groups[indices])
    classes, class_codes, class_counts = np.unique(labels[indices], False, True, True)
    order = np.argsort(class_counts[class_codes], kind="stable")
    group_labels = classes[class_codes[order[np.unique(codes[order], return_index=True)[1]]]]
    group_count = len(group_labels)
    drawn_count = min(
        round(group_count * count / len(indices)), group_count - (count < len(indices))
    )
    drawn_count = max(drawn_count, len(set(group_labels)))
    drawn, _ = split_stratified(group_labels, np.arange(group_count), drawn_count, rng)
    is_drawn = np.isin(codes, drawn)
    return rng.permutation(indices[is_drawn]), indices[~is_drawn]


def remove_groups(groups: np.ndarray, indices: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the `indices` into `groups` that share no group with any of `others`."""
    return indices[~pd.Index(groups[indices], dtype=object).isin(set(groups[others]) - {""})]


def draw_groups(
    groups: np.ndarray,
    indices: np.ndarray,
    others: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rest of `indices`, and at most `count` in whole groups that `others` lack."""
    candidates = remove_groups(groups, indices[rng.permutation(len(indices))], others)
    codes = encode_groups(groups[candidates])
    if len(set(codes)) < len(codes):  # The order of first occurrence would favor large groups.
        codes = rng.permutation(codes.max() + 1)[codes]
    drawn = candidates[np.cumsum(np.bincount(codes))[codes] <= count]
    return indices[~np.isin(indices, drawn)], drawn
