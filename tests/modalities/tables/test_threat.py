import dataclasses

import numpy as np
import pandas as pd
import pytest

from tfrobust import InputError
from tfrobust.evaluation.criteria import Evasion
from tfrobust.experiments.threat import fill_default_radius, resolve_threat
from tfrobust.modalities.images.modality import ImageModality
from tfrobust.modalities.tables.encoder import TableEncoder
from tfrobust.modalities.tables.modality import TableModality
from tfrobust.threats.options import ThreatOptions

FRAME = pd.DataFrame(
    {
        "items": [1, 2, 2, 5],
        "amount": [0.5, None, 2, 9],
        "country": list("abca"),
        "age": [3, 3, 4, 4],
    }
)
# Features: items, amount, amount is missing, country=a, country=b, country=c, age.
TABLE = TableEncoder.fit([FRAME], [])


def resolve_edit_threat(table=TABLE, **options):
    analyses = TableModality(table).list_analyses(
        fill_default_radius(ThreatOptions(**options), None)
    )
    return analyses[0].edit_threat if analyses else None


def resolve_options(table=TABLE, **options):
    return resolve_threat(fill_default_radius(ThreatOptions(**options), None), TableModality(table))


def test_column_options_become_masks_over_the_features():
    config = resolve_options(
        epsilon=2,
        epsilon_unit="raw",
        mutable_columns="Items,amount",
        integer_columns="auto",
        increase_only=["amount"],
    )
    indices = {
        name: np.flatnonzero(mask).tolist() for name, mask in config.ball.constraints.items()
    }
    assert indices == {"integer": [0, 6], "increase_only": [1], "missing_marks": [2]}
    assert config.ball.scale.tolist() == [1, 1, 0, 0, 0, 0, 0]
    assert config.description.endswith(
        "changing only items, amount; by integers in items; only increasing in amount"
    )


def test_l0_takes_the_training_range_where_bounds_leave_an_end_open():
    ball = resolve_options(norm="l0", epsilon=2, frozen="age", bounds="amount=0:").ball
    low, high, scale = ball.limits
    assert (low[:2].tolist(), high[:2].tolist()) == ([1, 0], [5, 9])
    assert scale.tolist() == [1, 1, 0, 1, 1, 1, 0]
    x = TABLE.encode(FRAME)
    x_adv = TABLE.encode(FRAME.assign(amount=7.0, country="b"))
    assert ball.count_edits(x, x_adv).tolist() == [2, 1, 2, 2]
    assert ball.contains(x, x_adv, 2).all()


def test_the_single_edit_threat_keeps_frozen_columns_and_can_change_text():
    threat = resolve_edit_threat(epsilon="0.1,items=0", frozen="age")
    assert (threat.epsilon, threat.scale.tolist()) == (1, [0, 1, 0, 1, 1, 1, 0])


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, "changing age; not covering country (text); not covering version (constant)"),
        ({"norm": "l0"}, "(L0), never changing age; not covering version (constant)"),
        ({"epsilon": "1,version=1", "frozen": "country"}, "units, never changing country"),
    ],
)
def test_only_a_frozen_column_is_described_as_never_changing(options, ending):
    table = TableEncoder.fit([FRAME.assign(version=3)], [])
    options = {"epsilon": 1, "frozen": "age"} | options
    assert resolve_options(table, **options).description.endswith(ending)
    assert [limit[-1] for limit in resolve_edit_threat(table, **options).limits] == [0, 6, 1]


def test_a_radius_on_categories_alone_is_refused_with_the_flags_of_l0():
    with pytest.raises(InputError, match="--norm=l0 --epsilon=1"):
        resolve_options(TableEncoder.fit([FRAME[["country"]]], []), epsilon=0.1)


@pytest.mark.parametrize("text_columns", [[], ["message"]])
def test_free_text_is_no_category(text_columns):
    frame = pd.DataFrame({"message": [f"see you at gate {index}" for index in range(30)]})
    with pytest.raises(InputError, match="'message' is left out, as it holds free text") as error:
        TableEncoder.fit([frame], [], text_columns=text_columns)
    assert "image" not in str(error.value)
    warnings = []
    table = TableEncoder.fit([frame.assign(size=0.5)], warnings, text_columns=text_columns)
    assert table.features == ["size"]
    assert "free text" in warnings[0]


def test_a_table_without_stored_ranges_needs_bounds_under_l0_only():
    columns = [dataclasses.replace(c, minimum=None, maximum=None) for c in TABLE.columns]
    assert resolve_edit_threat(TableEncoder(columns), epsilon=0.1) is None
    with pytest.raises(InputError, match="--bounds=items=LOW:HIGH"):
        resolve_options(TableEncoder(columns), norm="l0", epsilon=1)


def test_the_attacked_class_is_found_by_name():
    config = resolve_options(epsilon=0.1, attacked_class="honest")
    assert config.criterion == Evasion("honest", 0.01)
    with pytest.raises(InputError, match="fraud"):
        resolve_options(epsilon=0.1, attacked_class="frau").criterion.find_class_index(["fraud"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mutable_columns": "country"}, "only --norm=l0"),
        ({"mutable_columns": "age", "frozen": "age"}, "both --frozen and"),
        ({"increase_only": "age", "decrease_only": "age"}, "both --increase_only and"),
        ({"integer_columns": "country"}, "holds text"),
        ({"decrease_only": "agee"}, "no column 'agee'"),
        ({"norm": "l0", "epsilon": 0.5}, "number of edited columns"),
        ({"norm": "l0", "epsilon": "age=1"}, "number of edited columns"),
        ({"false_positive_rate": 0.1}, "needs --attacked_class"),
    ],
)
def test_contradictory_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        resolve_options(**{"epsilon": 1} | options)


def test_the_options_of_rows_are_refused_for_images():
    with pytest.raises(InputError, match="--norm=l0 is for tables only"):
        resolve_threat(ThreatOptions(norm="l0", epsilon=1), ImageModality())
    with pytest.raises(InputError, match="--increase_only is for tables only"):
        ImageModality.validate_options(ThreatOptions(increase_only="age"))
