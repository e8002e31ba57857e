"""A scikit-learn estimator as a classifier of tfrobust's feature vectors."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.extensions import take
from sklearn import compose, impute, pipeline

from tfrobust.data import LoadedExamples
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.labels import to_class_names
from tfrobust.data.options import DataSource, SourceOptions
from tfrobust.data.schema import Schema
from tfrobust.modalities.tables.encoder import MAX_CATEGORY_COUNT
from tfrobust.modalities.tables.estimator_table import ColumnCodec, EstimatorTable
from tfrobust.modalities.tables.source_rows import read_all_rows, select_cells
from tfrobust.models.estimator import Estimator, predict_class_indices
from tfrobust.models.tree_reader import get_wrapped_estimator
from tfrobust.runs.model_file import Predictions, StoredModel
from tfrobust.threats import Linf
from tfrobust.utils.errors import InputError

_NEW_CATEGORY = "(new value)"
_BOOLEANS = {"false": False, "true": True, "0": False, "1": True}
_MAX_ENCODED_CATEGORY_COUNT = 2000
_MAX_PROBED_COLUMN_COUNT = 200  # In a wider table, only columns with missing values accept them.


def _to_inputs(estimator: Estimator, cells: pd.DataFrame) -> np.ndarray | pd.DataFrame:
    return cells if hasattr(estimator, "feature_names_in_") else cells.to_numpy()


@dataclasses.dataclass(frozen=True, eq=False)
class EstimatorAdapter:
    """Calls `estimator` on flat arrays or, given `table`, on the cells that they encode."""

    estimator: Estimator
    table: EstimatorTable | None = None

    def decode_inputs(self, x: ArrayLike) -> np.ndarray | pd.DataFrame:
        x = np.asarray(x, float)
        if self.table is None:
            return x.reshape(len(x), -1)
        return _to_inputs(self.estimator, self.table.decode_rows(x))

    def replace_rejected_cells(self, x: np.ndarray) -> np.ndarray:
        return x if self.table is None else self.table.replace_rejected_cells(x)

    def predict_proba(self, x: ArrayLike) -> np.ndarray:
        return self.estimator.predict_proba(self.decode_inputs(x))

    __call__ = predict_proba


@dataclasses.dataclass(frozen=True)
class StoredEstimator(StoredModel):
    """A model whose `network` is an `EstimatorAdapter`."""

    def classify_examples(self, examples: LoadedExamples) -> Predictions:
        """The scores are `predict_proba`, and `predict` decides. Cells are not rounded."""
        adapter, threat = self.network, Linf(0.0, bounds=examples.modality.get_bounds())
        classes = super().classify_examples(examples.select(slice(16))).classes
        batches: Iterable[np.ndarray | pd.DataFrame] = (
            [_to_inputs(adapter.estimator, adapter.table.select_cells(examples.frame))]
            if adapter.table
            else map(adapter.decode_inputs, map(threat.convert_inputs, examples.x.iter_chunks()))
        )
        scores, predictions = [], []
        for inputs in batches:
            scores.append(np.asarray(adapter.estimator.predict_proba(inputs)))
            predictions.append(predict_class_indices(adapter.estimator, inputs, scores[-1]))
        return Predictions(np.concatenate(scores), np.concatenate(predictions), classes)


def _find_categories(step: Any, names: Sequence[str]) -> dict[str, list[object]]:
    """Returns the `categories_` of each encoder that receives the columns `names` unchanged."""
    if hasattr(step, "named_categories"):
        pairs = zip(names, getattr(step, "feature_names_in_", ()), strict=False)
        return {n: step.named_categories[own] for n, own in pairs if own in step.named_categories}
    if hasattr(step, "categories_"):
        return {name: v.tolist() for name, v in zip(names, step.categories_, strict=False)}
    if isinstance(step, pipeline.Pipeline):
        steps = (s for _, s in step.steps if not isinstance(s, impute.SimpleImputer | str | None))
        return _find_categories(next(steps, None), names)
    if isinstance(step, compose.ColumnTransformer):
        categories: dict[str, list[object]] = {}
        for _, transformer, columns in step.transformers_:
            selected = getattr(transformer, "feature_names_in_", None)
            if selected is None and np.asarray(columns).dtype.kind != "U":
                selected = np.array(names, object)[columns if np.size(columns) else []]
            categories |= _find_categories(transformer, [] if selected is None else selected)
        return categories
    # Histogram boosting encodes its categorical features with a ColumnTransformer.
    candidates = [get_wrapped_estimator(step), getattr(step, "_preprocessor", None)]
    candidates += [c.estimator for c in getattr(step, "calibrated_classifiers_", [])]
    inner = next((candidate for candidate in candidates if candidate is not None), None)
    return {} if inner is None else _find_categories(inner, names)


def _compute_probabilities(estimator: Estimator, cells: pd.DataFrame) -> np.ndarray:
    """Returns NaN if the estimator rejects `cells`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.asarray(estimator.predict_proba(_to_inputs(estimator, cells)), float)
    except Exception:  # A pipeline's own code can raise any exception.
        return np.array(np.nan)


def _accepts_cells(estimator: Estimator, cells: pd.DataFrame, name: str, values: Sized) -> bool:
    """Whether the estimator classifies the first row with each of `values` in the column `name`."""
    rows = cells.iloc[[0] * len(values)].copy()
    rows[name] = values
    return bool(np.isfinite(_compute_probabilities(estimator, rows)).all())


def _ignores_column(estimator: Estimator, cells: pd.DataFrame, name: str) -> bool:
    """Whether no probability changes if every row gets the first cell of the column `name`."""
    modified = cells.copy()
    modified[name] = cells[name].iloc[0]
    before, after = (_compute_probabilities(estimator, frame) for frame in (cells, modified))
    return np.allclose(before, after, rtol=0, atol=1e-12)


def _fit_codec(
    estimator: Estimator, cells: pd.DataFrame, name: str, categories: list[object] | None
) -> ColumnCodec:
    """Adds `categories` and a new one to the values of the column, unless `categories` is None."""
    values = pd.Index(cells[name].dropna().unique())
    if categories is None:
        values = values.sort_values()
    elif len(values) > _MAX_ENCODED_CATEGORY_COUNT:
        raise InputError(
            f"The estimator reads the column {name!r}, which has more than "
            f"{_MAX_ENCODED_CATEGORY_COUNT:,} values. Call tfrobust.evaluate on encoded features."
        )
    elif isinstance(values, pd.CategoricalIndex):
        values = pd.CategoricalIndex(values.categories, dtype=values.dtype)
    else:
        values = pd.Index([*values, *categories]).dropna().unique()[:_MAX_ENCODED_CATEGORY_COUNT]
        values = pd.Index(sorted(values, key=str))
        if (is_code := values.dtype.kind in "iuf") or values.inferred_type == "string":
            extended = values.insert(0, values.max() + 1 if is_code else _NEW_CATEGORY).unique()
            values = extended if _accepts_cells(estimator, cells, name, extended[:2]) else values
    accepts_missing = cells[name].hasnans or (
        cells.shape[1] <= _MAX_PROBED_COLUMN_COUNT
        and _accepts_cells(estimator, cells, name, take(values.values, [0, -1], allow_fill=True))
    )
    return ColumnCodec(values, categories is not None, accepts_missing)


def _fit_table(
    estimator: Estimator,
    names: list[str],
    options: SourceOptions,
    reference_data: DataSource | None,
) -> EstimatorTable:
    """The categories are those of `--data`, of `reference_data` and of the estimator's encoders."""
    categories = _find_categories(estimator, names)

    def read_cells(source: SourceOptions, flag: str) -> pd.DataFrame:
        if (rows := read_all_rows(source, list(categories))) is None:
            raise InputError(f"The model was trained on a table, and {flag} holds images.")
        return select_cells(rows.x, names, source, categories, flag)

    cells = reference = read_cells(options, "--data")
    if reference_data is not None:
        reference = read_cells(
            dataclasses.replace(options, data=reference_data), "--reference_data"
        )
    try:
        estimator.predict_proba(_to_inputs(estimator, cells))
    except (ValueError, TypeError) as error:
        raise InputError(f"The estimator rejects the rows of --data: {error}") from error
    codecs, constants = {}, {}
    for name in names:
        is_numeric = name not in categories and cells[name].dtype.kind in "iuf"
        has_many_categories = not is_numeric and cells[name].nunique() > MAX_CATEGORY_COUNT
        if has_many_categories and _ignores_column(estimator, cells, name):
            constants[name] = cells[name].iloc[0]
        else:
            values = None if is_numeric else [*reference[name].unique(), *categories.get(name, [])]
            codecs[name] = _fit_codec(estimator, cells, name, values)
    return EstimatorTable(
        [codec.create_column(name) for name, codec in codecs.items()],
        codecs=codecs,
        constants=constants,
        names=names,
        options=options,
        categories=categories,
    )


def _name_classes(estimator: Estimator, labels: Iterable[str]) -> list[str]:
    """Spells the classes False and True as `labels` do."""
    classes = np.asarray(getattr(estimator, "classes_", []))
    if classes.dtype != bool:
        return to_class_names(classes, keep_minus_one=True).tolist()
    spellings = {_BOOLEANS.get(label.lower()): label for label in sorted(set(labels))}
    return [spellings.get(value, str(value)) for value in classes.tolist()]


def adapt_estimator(
    model: StoredModel, options: SourceOptions, create_modality: Callable[[EstimatorTable], Any]
) -> StoredModel:
    """Takes the classes and the columns from the estimator, and their values from the data."""
    estimator, rows, names = model.network, read_all_rows(options), []
    if hasattr(estimator, "feature_names_in_"):
        names = list(map(str, estimator.feature_names_in_))
        if hasattr(estimator, "named_categories") and rows is not None:
            # LightGBM replaces the spaces in a name.
            spellings = {str(name).replace(" ", "_"): name for name in pd.DataFrame(rows.x)}
            names = [spellings.get(name, name) for name in names]
    elif rows is not None and rows.has_named_columns:
        group_name = normalize_name(options.group_column or "")
        names = [name for name in pd.DataFrame(rows.x) if normalize_name(name) != group_name]
    reference_data = getattr(options, "reference_data", None)
    table = _fit_table(estimator, names, options, reference_data) if names else None
    classes = _name_classes(estimator, [] if rows is None else rows.labels)
    schema = Schema(classes, create_modality(table) if table else None)
    return StoredEstimator(
        EstimatorAdapter(estimator, table), schema, file_digest=model.file_digest
    )
