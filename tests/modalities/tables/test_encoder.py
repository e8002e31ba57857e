import io
import json

import numpy as np
import pandas as pd
import pytest

from tfrobust import InputError
from tfrobust.data import (
    DataOptions,
    Schema,
    SourceOptions,
    csv_files,
    load_examples,
    load_splits,
)
from tfrobust.modalities.tables import modality

CLEAN = "id,size,mass,town,flat,kind\n" + "".join(
    f"{n},{n * 7 % 13 + 0.25},{'' if n == 4 else 1000 + n * n},"
    f"{'Äb' if n % 3 else 'Cd'},1,{'xy'[n % 2] if n < 30 else ''}\n"
    for n in range(40)
)
AREAS = np.arange(60) % 30 * 37 + 600
ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=[*"abc"]).assign(
    label=np.arange(100) % 2
)


@pytest.fixture
def load_csv(tmp_path):
    def load_text(text, encoding="utf-8", **options):
        (tmp_path / "rows.csv").write_bytes(text.encode(encoding))
        return load_splits(DataOptions(data=tmp_path / "rows.csv", label_column="kind", **options))

    return load_text


def format_areas(template, separator=",", swap_marks=False):
    cells = [template.format(area) for area in AREAS]
    cells = [cell.translate(str.maketrans(",.", ".,")) for cell in cells] if swap_marks else cells
    frame = pd.DataFrame({"area": cells, "kind": np.arange(60) % 2})
    return frame.to_csv(index=False, sep=separator)


def test_each_kind_of_column(load_csv):
    test = pd.read_csv(io.StringIO(CLEAN)).iloc[[0, 4], ::-1].assign(size=1e6)
    splits = load_csv(CLEAN, test=test)
    table = splits.schema.modality.table
    assert table.features == ["size", "mass", "mass is missing", "town=cd", "town=äb", "flat"]
    assert splits.test.x[:].tolist() == [[1e6, 1000, 0, 1, 0, 1], [1e6, 1400, 1, 0, 1, 1]]
    assert [index for index, _ in table.iter_numeric_columns()] == [0, 1, 5]
    size, mass, *_ = table.columns
    assert size.deviation == pytest.approx(np.std(np.arange(40) * 7 % 13))
    assert (size.minimum, size.maximum) == (0.25, 12.25)
    assert (size.is_integer, mass.is_integer) == (False, True)
    assert (splits.schema.classes, len(splits.pool)) == (["x", "y"], 10)
    assert "'id' is left out" in splits.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace("mass", '"mass, in g, dry, a, b, c, d"'),
        "\n" + CLEAN.replace("\n", ",\n").replace("\n9,", "\n  \n9,") + ",,,,,,\n\n",
        CLEAN.replace("kind", " Kind").replace("Äb", "A\u0308B ", 3).replace("Cd", "Cd.", 1),
        CLEAN.replace(",x\n", ",x\0\n", 1).replace("Cd", "Cd\x1f", 1),
        CLEAN.replace(",,", ",NA,"),
        CLEAN.replace(",,", ",Null,"),
        CLEAN.replace("1009", '"1,009"'),
        CLEAN.replace("\n", ",\n").replace("kind,", "kind,note").replace(",x,", ',x,"a,\nb"', 1),
    ],
)
def test_spreadsheet_variants_give_the_same_splits(text, load_csv):
    splits = load_csv(text, ignore="note" if "note" in text else None)
    assert splits.compute_fingerprint() == load_csv(CLEAN).compute_fingerprint()


def test_a_dataframe_gives_the_same_splits(load_csv):
    splits = load_splits(DataOptions(data=pd.read_csv(io.StringIO(CLEAN)), label_column="kind"))
    assert splits.compute_fingerprint() == load_csv(CLEAN).compute_fingerprint()


@pytest.mark.parametrize(
    ("text", "decimal_mark"),
    [
        (format_areas("{:,.1f}"), None),
        (format_areas("{:,.2f}", ";", swap_marks=True), None),
        (format_areas("{:_}").replace("_", "\u00a0"), None),
        (format_areas("{:,}"), "point"),
        (format_areas("{:,}", ";", swap_marks=True), "comma"),
    ],
)
def test_thousands_marks(text, decimal_mark, load_csv):
    expected = load_csv(format_areas("{}")).compute_fingerprint()
    assert load_csv(text, decimal_mark=decimal_mark).compute_fingerprint() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1009", "about 1009"), "row 5 has 'about 1009'"),
        (CLEAN.replace("1009", "inf"), "finite"),
        (format_areas("{:,}"), "'1,007'.*--decimal_mark"),
        (format_areas("{:,}", swap_marks=True), r"line 13 has '1\.007'.*--decimal_mark=comma"),
        ("area;kind\n3.750;x\n4.250;y\n", "--decimal_mark=comma"),
        *[
            (format_areas(template), f"row 2 has '{template.format(600)}'")
            for template in ("{} mg/dL", "₹{}", "USD {}", "{}%", "{} kg/m2", "{} sq ft", "{} €")
        ],
        ("My table\n" + CLEAN, "first line must name"),
        ("My table,,,,,\n" + CLEAN, "title"),
        (CLEAN.partition("\n")[2], "seems to hold data.*--header=false"),
        (CLEAN.replace("mass", "Size"), "two columns"),
        (CLEAN.replace("kind", "kinds"), "Did you mean 'kinds'"),
        (CLEAN.replace(",x\n", ",X\n", 1), "differ only in case"),
        (CLEAN.replace("1009,Cd", '1009,"Cd').replace("1049,Äb", '1049,Äb"'), "line 5 joins 5"),
        (CLEAN + "Total,240,60000,,40,\n", "row of totals"),
        (CLEAN.partition("\n")[0], "no rows"),
        ("a," * 50_000 + "kind\n", "50,001 columns, and the limit is 50,000"),
        ("", "Cannot read"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_ambiguous_or_invalid_files_are_refused(text, message, load_csv):
    with pytest.raises(InputError, match=message):
        load_csv(text)


def test_another_encoding_is_named(load_csv):
    with pytest.raises(InputError, match="UTF-8"):
        load_csv(CLEAN, "cp1252")


@pytest.mark.parametrize("template", ["town_{}", "Zone {}", "A{}", "{}th floor", "1.2.{}"])
def test_codes_with_digits_are_categories(template, load_csv):
    text = format_areas(template) + format_areas(template).partition("\n")[2]
    assert len(load_csv(text).schema.modality.table.columns[0].categories) == 30


def test_text_after_the_sampled_rows_and_rows_of_markers(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "_SAMPLE_CELL_COUNT", 1)
    path = tmp_path / "rows.csv"
    path.write_text("a,b\n1,01\n2,01\n\nNA,NA\n3,02\n")
    schema = Schema.from_dict(
        {
            "table": {
                "columns": [{"name": "a", "median": 9}, {"name": "b", "categories": ["01", "02"]}],
                "label_column": None,
            }
        }
    )
    examples = load_examples(SourceOptions(data=path), schema=schema, for_evaluation=False)
    assert examples.x[:].tolist() == [[1, 1, 0], [2, 1, 0], [9, 0, 0], [3, 0, 1]]
    path.write_text("a\n844\n845\n846\n1.032\n")
    with pytest.raises(InputError, match="--decimal_mark"):
        load_examples(SourceOptions(data=path), schema=None, for_evaluation=False)


@pytest.mark.parametrize(
    ("name", "is_shuffled", "is_feature"),
    [
        ("temperature", True, True),
        ("customer", False, False),
        ("PassengerId", True, False),
        ("input", True, False),
    ],
)
def test_id_detection(name, is_shuffled, is_feature):
    values = np.random.default_rng(0).permutation(100) if is_shuffled else np.arange(100)
    table = load_splits(DataOptions(data=ROWS.assign(**{name: values}))).schema.modality.table
    assert (name in table.features) == is_feature


def test_copies_are_found_whatever_their_ids_and_column_order():
    bookings = np.random.default_rng(0).choice(10**6, (2, 100), replace=False)
    train, test = (ROWS.assign(booking=values) for values in bookings)
    splits = load_splits(DataOptions(data=train, test=test))
    assert splits.is_test_leaked
    reordered = load_splits(DataOptions(data=ROWS.iloc[:, ::-1], test=ROWS))
    digests = [s.training_index.parts[0].digests for s in (reordered, splits)]
    np.testing.assert_array_equal(*digests)
    assert Schema.from_dict(json.loads(json.dumps(splits.schema.to_dict()))) == splits.schema


def test_distinct_integers_count_where_other_columns_do_not_identify_rows():
    rows = ROWS[["label"]].assign(income=np.arange(100) * 7919 % 10007, sex=ROWS.a > 0)
    assert load_splits(DataOptions(data=rows)).exclusion.count == 0


def test_suggested_rows_are_not_counted_again_in_the_pool():
    chosen = ROWS[::-3].reset_index(names="input").astype({"label": float})
    chosen.loc[30:, "label"] = None
    splits = load_splits(DataOptions(data=chosen, unlabeled=ROWS.drop(columns="label")))
    assert (splits.schema.modality.table.features, splits.warnings) == ([*"abc"], [])
    assert (len(splits.labeled), len(splits.test), len(splits.pool)) == (24, 6, 70)
    assert splits.exclusion.count == 0


def test_many_categories_give_one_warning_and_are_encoded_in_batches(monkeypatch):
    monkeypatch.setattr(modality, "CHUNK_VALUE_COUNT", 100)
    rows = pd.DataFrame({"town": [f"town_{n % 300}" for n in range(1200)]})
    rows = rows.assign(size=np.arange(1200) / 7, label=np.arange(1200) % 2)
    splits = load_splits(DataOptions(data=rows))
    assert splits.warnings == ["Only the 200 commonest values of 'town' are encoded."]
    assert not isinstance(splits.test.x._stores[0], np.ndarray)
    expected = splits.schema.modality.table.encode(rows.iloc[splits.test.index])
    np.testing.assert_array_equal(splits.test.x[:], expected)


def test_a_foreign_model_takes_every_column_and_no_missing_value():
    examples = load_examples(SourceOptions(data=ROWS), schema=None, for_evaluation=True)
    np.testing.assert_array_equal(examples.x[:], np.float32(ROWS[[*"abc"]]))
    with pytest.raises(InputError, match="missing values"):
        load_examples(SourceOptions(data=ROWS.shift()), schema=None, for_evaluation=False)
