"""A scikit-learn estimator as a classifier of tfrobust's feature vectors."""

import dataclasses

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfrobust.data import load_examples
from tfrobust.data.csv_files import find_column
from tfrobust.data.labels import to_class_names
from tfrobust.data.options import SourceOptions
from tfrobust.data.schema import Schema
from tfrobust.data.tables import MAX_CATEGORY_COUNT, Column, TableEncoder
from tfrobust.networks.foreign import Estimator
from tfrobust.runs.model_file import StoredModel
from tfrobust.utils.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class EstimatorAdapter:
    """Calls `estimator` on flat arrays or, given `table`, on the DataFrame that they encode.

    Attributes:
        cells: For each text column, the cell of each category as the data spells it.
    """

    estimator: Estimator
    table: TableEncoder | None = None
    cells: dict[str, list[object]] = dataclasses.field(default_factory=dict)

    def _decode_column(self, column: Column, features: np.ndarray) -> np.ndarray:
        if column.categories is None:
            return np.where(features[:, 1:].any(1), np.nan, features[:, 0].astype(float))
        indices = np.where(features.any(1), features.argmax(1), -1)
        return np.array([*self.cells[column.name], np.nan], object)[indices]

    def decode_inputs(self, x: ArrayLike) -> np.ndarray | pd.DataFrame:
        x = np.asarray(x)
        if self.table is None:
            return x.reshape(len(x), -1)
        columns = {
            column.name: self._decode_column(column, x[:, index : index + len(column.features)])
            for index, column in self.table.iter_columns()
        }
        return pd.DataFrame(columns).infer_objects()

    def predict_proba(self, x: ArrayLike) -> np.ndarray:
        return self.estimator.predict_proba(self.decode_inputs(x))

    __call__ = predict_proba


def _fit_text_column(name: str, cells: pd.Series) -> tuple[Column, list[object]]:
    """Returns the column and the cell of each category, which must have only one spelling."""
    distinct_cells = pd.Series(cells.dropna().unique())
    (column,) = TableEncoder.fit([distinct_cells.to_frame(name)], [], text_columns=[name]).columns
    indices = column.parse_cells(distinct_cells, name, [])
    if len(distinct_cells) != len(set(indices)) or np.isnan(indices).any():
        raise InputError(
            f"The column {name!r} must have at most {MAX_CATEGORY_COUNT} values, which differ by "
            "more than case or spacing. Clean it, or call tfrobust.evaluate on encoded features."
        )
    return column, distinct_cells.iloc[np.argsort(indices)].tolist()


def adapt_estimator(model: StoredModel, options: SourceOptions) -> StoredModel:
    """Takes the classes and the columns from the estimator, and their statistics from the data."""
    estimator, table, categories = model.network, None, {}
    classes = to_class_names(getattr(estimator, "classes_", [])).tolist()
    if hasattr(estimator, "feature_names_in_"):
        frame = load_examples(options, schema=None, for_evaluation=False, for_labeling=True).frame
        if frame is None:
            raise InputError("The model was trained on a table, and --data holds images.")
        columns = []
        for name in estimator.feature_names_in_:
            cells = frame[find_column(name, frame.columns, "--data")]
            if cells.dtype.kind in "iuf":
                column = Column.from_numbers(name, cells.to_numpy(float, na_value=np.nan))
            else:
                column, categories[name] = _fit_text_column(name, cells)
            columns.append(column)
        table = TableEncoder(columns)
    adapter = EstimatorAdapter(estimator, table, categories)
    return dataclasses.replace(model, network=adapter, schema=Schema(classes, table))
