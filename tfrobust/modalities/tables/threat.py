"""From options that name columns to a `Ball` over a table's features."""

import dataclasses

import numpy as np

from tfrobust.data.csv_files import find_column
from tfrobust.modalities.tables.encoder import Column, TableEncoder
from tfrobust.threats import BALLS, L0, Ball
from tfrobust.threats.options import NORM_SYMBOLS, ThreatOptions, parse_entries, parse_range
from tfrobust.utils.errors import InputError, format_names
from tfrobust.utils.fields import format_value, parse_list, parse_number

_UNBOUNDED = (-np.inf, np.inf)
_CONSTRAINT_PHRASES = {
    "integer": "by integers",
    "increase_only": "only increasing",
    "decrease_only": "only decreasing",
}


def _find_numeric_column(name: str, table: TableEncoder, flag: str) -> str:
    name = find_column(name, [column.name for column in table.columns], flag)
    if name not in [column.name for _, column in table.iter_numeric_columns()]:
        raise InputError(f"{flag} takes numeric columns, and {name!r} holds text.")
    return name


def _parse_column_entries(flag: str, value: object, table: TableEncoder) -> dict[str, str]:
    entries = parse_entries(flag, value).items()
    return {name and _find_numeric_column(name, table, f"--{flag}"): text for name, text in entries}


def _find_mutable_columns(options: ThreatOptions, table: TableEncoder) -> set[str]:
    names = [column.name for column in table.columns]
    frozen, mutable = (
        {find_column(name, names, f"--{flag}") for name in parse_list(getattr(options, flag))}
        for flag in ("frozen", "mutable_columns")
    )
    if both := sorted(frozen & mutable):
        raise InputError(f"{format_names(both)} cannot be in both --frozen and --mutable_columns.")
    return mutable or set(names) - frozen


def _find_editable_columns(options: ThreatOptions, table: TableEncoder) -> set[str]:
    """Returns the mutable columns, except those whose own radius is zero."""
    radii = _parse_column_entries("epsilon", options.epsilon, table).items()
    frozen = {name for name, text in radii if not parse_number(text, "--epsilon")}
    return _find_mutable_columns(options, table) - frozen


def _create_mask(table: TableEncoder, names: set[str]) -> np.ndarray:
    """Returns whether each feature is the number of a column in `names`."""
    mask = np.zeros(table.feature_count, bool)
    mask[[index for index, column in table.iter_numeric_columns() if column.name in names]] = True
    return mask


def _resolve_constraints(options: ThreatOptions, table: TableEncoder) -> dict[str, np.ndarray]:
    """Returns the masks and the fill values of `Threat`, by field name."""

    def find_columns(flag: str) -> set[str]:
        names = parse_list(getattr(options, flag))
        if flag == "integer_columns" and names == ["auto"]:
            is_known = all(c.is_integer is not None for _, c in table.iter_numeric_columns())
            if is_known and "auto" not in table.features:
                return {column.name for column in table.columns if column.is_integer}
        return {_find_numeric_column(name, table, f"--{flag}") for name in names}

    increasing, decreasing = find_columns("increase_only"), find_columns("decrease_only")
    if both := sorted(increasing & decreasing):
        raise InputError(
            f"{format_names(both)} cannot be in both --increase_only and --decrease_only. Use "
            "--frozen for a column that never changes."
        )
    marked = {column.name for column in table.columns if column.marks_missing}
    return {
        "integer": _create_mask(table, find_columns("integer_columns")),
        "increase_only": _create_mask(table, increasing),
        "decrease_only": _create_mask(table, decreasing),
        "missing_marks": np.roll(_create_mask(table, marked), 1),
        "fill_values": np.array([c.median for c in table.columns for _ in c.features]),
    }


def _resolve_bounds(options: ThreatOptions, table: TableEncoder) -> tuple[np.ndarray, np.ndarray]:
    entries = _parse_column_entries("bounds", options.bounds, table)
    bounds = {name: parse_range(text) for name, text in entries.items()}
    low, high = (np.full(table.feature_count, limit) for limit in _UNBOUNDED)
    for index, column in table.iter_numeric_columns():
        low[index], high[index] = bounds.get(column.name, bounds.get("", _UNBOUNDED))
    return low, high


def _close_range(column: Column, low: float, high: float) -> tuple[float, float]:
    """Replaces an infinite end by that of the column's training range."""
    if np.isfinite(high - low):
        return low, high
    if column.minimum is None or column.maximum is None:
        raise InputError(
            f"The model does not store the training range of {column.name!r}, which --norm=l0 "
            f"needs. Give it as --bounds={column.name}=LOW:HIGH."
        )
    return (
        low if np.isfinite(low) else min(column.minimum, high),
        high if np.isfinite(high) else max(column.maximum, low),
    )


def _resolve_edit_threat(options: ThreatOptions, table: TableEncoder, edit_count: int) -> L0:
    """Returns the threat of `edit_count` edits under the column constraints of `options`."""
    mutable = _find_editable_columns(options, table)
    low, high = _resolve_bounds(options, table)
    scale, categories = np.zeros(table.feature_count), np.full(table.feature_count, -1)
    for index, column in table.iter_columns():
        is_mutable = column.name in mutable
        if column.categories is not None:
            features = slice(index, index + len(column.categories))
            scale[features], categories[features] = is_mutable, index
        elif is_mutable:
            scale[index] = 1
            low[index], high[index] = _close_range(column, low[index], high[index])
    constraints = _resolve_constraints(options, table)
    return L0(edit_count, bounds=(low, high), scale=scale, categories=categories, **constraints)


def _widen_constant_range(column: Column) -> Column:
    if column.minimum is None or column.minimum != column.maximum:
        return column
    value, margin = column.minimum, max(abs(column.minimum), 1)
    return dataclasses.replace(column, minimum=value - margin, maximum=value + margin)


def resolve_audit_threat(options: ThreatOptions, table: TableEncoder) -> L0 | None:
    """Returns one edit, or None if a column's range is unknown.

    A constant column gets a range, which exposes a model that reads it.
    """
    if any(column.minimum is None for _, column in table.iter_numeric_columns()):
        return None
    return _resolve_edit_threat(
        options, TableEncoder(list(map(_widen_constant_range, table.columns))), 1
    )


def _resolve_l0_threat(options: ThreatOptions, table: TableEncoder) -> tuple[Ball, str]:
    text = format_value("epsilon", options.epsilon)
    edit_count = np.nan if "=" in text else parse_number(text, "--epsilon")
    if not edit_count >= 0 or edit_count % 1:
        raise InputError(
            f"Under --norm=l0, --epsilon is the number of edited columns, such as 1; got {text}."
        )
    description = f"any value in {edit_count:.0f} column{'s' * (edit_count != 1)} (L0)"
    return _resolve_edit_threat(options, table, int(edit_count)), description


def _resolve_radius_threat(options: ThreatOptions, table: TableEncoder) -> tuple[Ball, str]:
    radii = {
        name: parse_number(text, "--epsilon")
        for name, text in _parse_column_entries("epsilon", options.epsilon, table).items()
    }
    if not all(0 <= radius < np.inf for radius in radii.values()):
        raise InputError(f"--epsilon must be finite and not negative; got {options.epsilon}.")
    mutable = _find_mutable_columns(options, table)
    text_names = [c.name for c in table.columns if c.categories is not None and c.name in mutable]
    if options.mutable_columns and text_names:
        raise InputError(
            f"--mutable_columns names the text column {format_names(text_names)}, which only "
            "--norm=l0 can change. Pass --norm=l0 --epsilon=1 for an edit of any one column."
        )
    columns = [(index, c) for index, c in table.iter_numeric_columns() if c.name in mutable]
    if "" not in radii and (missing := [c.name for _, c in columns if c.name not in radii]):
        raise InputError(
            f"--epsilon gives no radius for {format_names(missing)}. Add them, name them in "
            "--frozen, or add a bare radius for all other columns, as in 0.1,age=2."
        )
    # With radii by column, each radius becomes that column's scale, and epsilon is 1.
    is_uniform, is_raw = list(radii) == [""], options.epsilon_unit == "raw"
    multiplier, scale = 1.0 if is_uniform else radii.get("", 0.0), np.zeros(table.feature_count)
    for index, column in columns:
        scale[index] = radii.get(column.name, multiplier * (1 if is_raw else column.deviation))
    if not scale.any():
        raise InputError(
            "The radius changes no column, as each holds text, is constant or is frozen. Pass "
            "--norm=l0 --epsilon=1 for an edit of any one mutable column, including its category."
        )
    ball = BALLS[str(options.norm)](
        radii[""] if is_uniform else 1.0,
        bounds=_resolve_bounds(options, table),
        scale=scale,
        **_resolve_constraints(options, table),
    )
    unit = "in the columns' own units" if is_raw or "" not in radii else "standard deviations"
    if not is_uniform and "" in radii and not is_raw:
        unit = "in standard deviations, or in a named column's own units"
    radius_text = format_value("epsilon", options.epsilon)
    return ball, f"{NORM_SYMBOLS[ball.norm]} radius {radius_text} {unit}"


def _describe_constraints(ball: Ball, options: ThreatOptions, table: TableEncoder) -> list[str]:
    """Distinguishes the frozen columns from the mutable ones that `ball` cannot change."""

    def select_columns(mask: np.ndarray) -> set[str]:
        return {column.name for index, column in table.iter_columns() if mask[index]}

    (low, high, scale), mutable = ball.limits, _find_editable_columns(options, table)
    covered = select_columns((scale > 0) & (low < high))
    text = {column.name for column in table.columns if column.categories is not None}
    constant = {column.name for column in table.columns if not column.deviation} - text
    names = [column.name for column in table.columns]
    groups = {"never changing {}": set(names) - mutable}
    if options.mutable_columns:
        groups = {"changing only {}": mutable}
    groups["not covering {} (text)"] = (mutable & text) - covered
    groups["not covering {} (constant)"] = (mutable & constant) - covered
    for name, phrase in _CONSTRAINT_PHRASES.items():
        groups[phrase + " in {}"] = select_columns(getattr(ball, name)) & covered
    return [
        template.format(format_names([name for name in names if name in group], 8))
        for template, group in groups.items()
        if group
    ]


def _is_flat_image(options: ThreatOptions, table: TableEncoder) -> bool:
    """Unnamed columns in [0, 1] under a raw radius are flattened pixels, with an image's bounds."""
    return (options.epsilon_unit, options.bounds) == ("raw", None) and all(
        column.name == str(index)
        and column.minimum is not None
        and 0 <= column.minimum <= (column.maximum or 0) <= 1
        for index, column in enumerate(table.columns)
    )


def resolve_table_threat(options: ThreatOptions, table: TableEncoder) -> tuple[Ball, str]:
    """Returns the threat and its description."""
    resolve = _resolve_l0_threat if options.norm == L0.norm else _resolve_radius_threat
    if is_flat_image := _is_flat_image(options, table):
        options = dataclasses.replace(options, bounds="0:1")
    ball, description = resolve(options, table)
    description += " within 0 to 1" * is_flat_image
    constraints = _describe_constraints(ball, options, table)
    return ball, ", ".join([description, "; ".join(constraints)]) if constraints else description
