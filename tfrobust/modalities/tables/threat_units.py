"""The deviations and ranges of a threat on rows, for a model that does not store them."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from tfrobust import evaluation
from tfrobust.data import LoadedExamples
from tfrobust.data.csv_files import find_column, normalize_name
from tfrobust.data.labels import UNLABELED
from tfrobust.data.missing_labels import clear_markers
from tfrobust.data.raw_split import RawSplit
from tfrobust.modalities.tables.encoder import Column, TableEncoder
from tfrobust.modalities.tables.source_rows import read_all_rows
from tfrobust.modalities.tables.threat import resolve_audit_threat, resolve_table_threat
from tfrobust.runs.model_file import StoredModel
from tfrobust.threats import L0, Linf
from tfrobust.threats.options import ThreatOptions
from tfrobust.utils.errors import InputError, format_names

_MIN_ROW_COUNT = 30
_STATISTICS = ("deviation", "minimum", "maximum", "is_integer")


def _copy_statistics(table: TableEncoder, reference: TableEncoder) -> TableEncoder:
    """Returns `table` with the statistics of `reference`, from which a threat takes its units."""
    statistics = {
        normalize_name(column.name): {name: getattr(column, name) for name in _STATISTICS}
        for _, column in reference.iter_numeric_columns()
    }
    columns = [
        dataclasses.replace(column, **statistics.get(normalize_name(column.name), {}))
        for column in table.columns
    ]
    return dataclasses.replace(table, columns=columns)


def _fit_statistics(table: TableEncoder, rows: RawSplit, flag: str) -> TableEncoder:
    frame, columns = pd.DataFrame(rows.x), []
    for _, column in table.iter_numeric_columns():
        cells = frame[find_column(column.name, frame.columns, flag)]
        columns.append(Column.from_numbers(column.name, column.parse_cells(cells, rows.name, [])))
    return _copy_statistics(table, TableEncoder(columns))


def _list_dependent_columns(options: ThreatOptions, table: TableEncoder) -> list[Column]:
    """Returns the columns in which the threat changes with the statistics of `table`."""

    def resolve_limits(size: float, is_integer: bool) -> np.ndarray:
        statistics: dict[str, Any] = {"deviation": size, "minimum": -size, "maximum": size}
        columns = [
            dataclasses.replace(c, **statistics, is_integer=is_integer) for c in table.columns
        ]
        ball = resolve_table_threat(options, TableEncoder(columns))[0]
        return np.stack([*ball.limits, np.asarray(ball.integer) & (ball.limits.scale > 0)])

    is_dependent = (resolve_limits(1e30, True) != resolve_limits(2e30, False)).any(0)
    return [column for index, column in table.iter_numeric_columns() if is_dependent[index]]


def _find_sample_defect(rows: RawSplit, model: StoredModel, examples: LoadedExamples) -> str | None:
    """Returns the reason why `rows` cannot represent the model's inputs, if there is one."""
    if len(rows) < _MIN_ROW_COUNT:
        return f"it has fewer than {_MIN_ROW_COUNT} rows"
    classes = model.schema.classes if model.schema else []
    labels = {*clear_markers(rows, classes).labels, *examples.labels} - {UNLABELED}
    indices = np.flatnonzero(examples.labels == UNLABELED)
    x = examples.x.select(indices if len(indices) else slice(1))
    logits, _ = evaluation.predict_logits(model.network, x, Linf(0.0, bounds=None), None)
    if len(labels) >= logits.shape[1] or np.ptp(logits.argmax(1)):
        return None
    if labels:
        return f"it has only {len(labels)} of the model's {logits.shape[1]} classes"
    return "the model predicts one class for all its rows"


def _find_constant_defect(columns: list[Column]) -> str | None:
    names = [repr(column.name) for column in columns if not column.deviation]
    return f"it has only one value in {format_names(names, 5)}" if names else None


def _keep_bounded_ranges(options: ThreatOptions, table: TableEncoder) -> TableEncoder:
    """Takes each mutable column's range from the threat's bounds, or None if they are infinite."""
    (low, high, scale), columns = resolve_table_threat(options, table)[0].limits, []
    for index, column in table.iter_columns():
        if column.categories is None and scale[index]:
            is_bounded = np.isfinite(high[index] - low[index])
            ends = (float(low[index]), float(high[index])) if is_bounded else (None, None)
            column = dataclasses.replace(column, minimum=ends[0], maximum=ends[1])
        columns.append(column)
    return dataclasses.replace(table, columns=columns)


def _describe_units(options: ThreatOptions, table: TableEncoder) -> str:
    ball, texts = resolve_table_threat(options, table)[0], []
    (low, high, scale), radii = (
        (resolve_audit_threat(options, table) or ball).limits,
        ball.limits.scale,
    )
    for index, column in table.iter_numeric_columns():
        radius = f" ±{ball.epsilon * radii[index]:.4g}" * (ball.norm != L0.norm)
        if scale[index]:
            texts.append(f"{column.name}{radius} (range {low[index]:.6g} to {high[index]:.6g})")
    return format_names(texts) or "only categories change"


def resolve_units(
    table: TableEncoder,
    reference: TableEncoder | None,
    examples: LoadedExamples,
    model: StoredModel,
    options: Any,
) -> tuple[TableEncoder, list[str]]:
    """Returns `table` with the statistics that the threat uses, and messages on their source.

    They come from `reference`, else the model, else `--reference_data`, else `--data`.

    Raises:
        InputError: The threat needs statistics that `--data` cannot give.
    """
    has_stored_units = bool(model.is_own and model.schema and model.schema.modality)
    is_flat_array = not examples.has_named_columns and not (model.schema and model.schema.modality)
    if is_flat_array and options.epsilon_unit is None:
        raise InputError(
            "The data is a flat array, so the unit of --epsilon is ambiguous. Pass "
            "--epsilon_unit=raw for the values' own units (flattened pixels), or "
            "--epsilon_unit=std for each column's standard deviation."
        )
    if reference is not None:
        names = [{normalize_name(column.name) for column in t.columns} for t in (table, reference)]
        message = f"Only one of the two models reads {format_names(sorted(names[0] ^ names[1]))}."
        return _copy_statistics(table, reference), [] if names[0] == names[1] else [message]
    if has_stored_units:
        return table, []
    has_reference = options.reference_data is not None
    flag = "--reference_data" if has_reference else "--data"
    source = options.reference_data if has_reference else options.data
    if (rows := read_all_rows(dataclasses.replace(options, data=source))) is None:
        raise InputError(f"{flag} must hold rows of a table, and it holds images.")
    table = _fit_statistics(table, rows, flag)
    message = f"The threat's deviations and ranges are those of the {len(rows):,} rows of {flag}"
    if not has_reference:
        defect = _find_sample_defect(rows, model, examples)
        dependent_columns = _list_dependent_columns(options, table)
        if dependent_columns and (reason := defect or _find_constant_defect(dependent_columns)):
            raise InputError(
                f"The model does not store the deviations and ranges of its columns, and --data "
                f"cannot give them, as {reason}. Pass --reference_data=FILE with typical rows, "
                "such as the training data; or give the units with --epsilon_unit=raw, a radius "
                "for each column (--epsilon=age=2,amount=50) or, under --norm=l0, --bounds."
            )
        scale = resolve_table_threat(options, table)[0].limits.scale
        mutable_columns = [column for index, column in table.iter_numeric_columns() if scale[index]]
        if not dependent_columns and (reason := defect or _find_constant_defect(mutable_columns)):
            table = _keep_bounded_ranges(options, table)
            message = f"--data cannot give the columns' ranges, as {reason}"
            if resolve_audit_threat(options, table) is None:
                message += ", so the single-edit audit needs --reference_data or --bounds"
            message += ". The threat's units are those of the options"
    return table, [f"{message}: {_describe_units(options, table)}."]
