import sys

import numpy as np
import pandas as pd
import pytest

from tfrobust import InputError
from tfrobust.data import DataOptions, Schema, SourceOptions, load_examples, load_splits

INDICES = np.arange(60)
ROWS = pd.DataFrame(
    {
        "load": INDICES * 37 % 101 + 0.25,
        "count": pd.array([None, *INDICES[1:] % 7], "Int64"),
        "material": pd.Categorical(["oak", "None", "steel"] * 20),
        "grade": pd.Categorical([1, 2, 3, None] * 15),
        "is_new": INDICES % 5 == 0,
        "is_sold": pd.array([True, False, None] * 20, "boolean"),
        "day": pd.to_datetime(["2024-03-01", "2024-03-02", None, "2024-03-01"] * 15),
        "label": ["01", "02", "01", "02", None] * 12,
    }
)
PLAIN_ROWS = ROWS[["label", "load", "material", "count"]].dropna()


def write_table(frame, path, **options):
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".xlsx":
        frame.to_excel(path, index=False, **options)
    else:
        frame.to_csv(path, index=False, **options)
    return path


def summarize_splits(data, **options):
    splits = load_splits(DataOptions(data=data, **options))
    return splits.schema, splits.compute_fingerprint(), splits.test.names.tolist()


def read_inputs(data, schema, **options):
    options = SourceOptions(data=data, **options)
    return load_examples(options, schema=schema, for_evaluation=False).x[:].tolist()


@pytest.mark.parametrize(
    "suffix", ["parquet", "xlsx", "csv.gz", "CSV.bz2", "csv.xz", "zip", "txt", "data", "tsv.gz"]
)
def test_every_format_gives_the_result_of_the_csv(suffix, tmp_path):
    options = {"sep": "\t"} if "tsv" in suffix else {}
    summary = summarize_splits(write_table(ROWS, tmp_path / f"rows.{suffix}", **options))
    assert summary == summarize_splits(write_table(ROWS, tmp_path / "rows.csv"))
    assert summary[0].classes == ["01", "02"]


def test_a_named_parquet_index_is_a_column_and_an_unnamed_one_is_not(tmp_path):
    expected = summarize_splits(write_table(ROWS, tmp_path / "rows.csv"))
    for frame in (ROWS.set_index("load"), ROWS.set_axis(INDICES**2)):
        assert summarize_splits(write_table(frame, tmp_path / "rows.parquet")) == expected


def test_spaces_separate_columns_outside_a_csv(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text(PLAIN_ROWS.to_string(index=False))
    assert summarize_splits(path) == summarize_splits(write_table(PLAIN_ROWS, tmp_path / "a.csv"))


def test_only_the_first_worksheet_is_read_wherever_its_table_starts(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "rows.xlsx") as writer:
        ROWS.to_excel(writer, sheet_name="Rows", index=False, startrow=2, startcol=1)
        ROWS[:1].to_excel(writer, sheet_name="Legend")
    assert summarize_splits(path) == summarize_splits(write_table(ROWS, tmp_path / "rows.csv"))
    assert "Not read from rows.xlsx: Legend" in load_splits(DataOptions(data=path)).warnings[0]


def test_a_missing_reader_is_named(tmp_path, monkeypatch):
    path = write_table(ROWS, tmp_path / "rows.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match="pip install openpyxl"):
        summarize_splits(path)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "csv.gz", "zip", "json"])
def test_a_damaged_or_unknown_file_is_named(suffix, tmp_path):
    (path := tmp_path / f"rows.{suffix}").write_text("a,label\n1,x\n")
    with pytest.raises(InputError, match=f"Cannot read .*rows.{suffix}"):
        summarize_splits(path)


def test_a_column_of_lists_is_refused_unless_it_is_ignored(tmp_path):
    path = write_table(ROWS.assign(embedding=[[1, 2]] * 60), tmp_path / "rows.parquet")
    with pytest.raises(InputError, match="'embedding' holds lists"):
        summarize_splits(path)
    assert summarize_splits(path, ignore="embedding")[0].modality.table.features[0] == "load"


def test_a_csv_is_parsed_once_beyond_its_first_rows(tmp_path, monkeypatch):
    frame = ROWS.assign(split=["train", "test"] * 30, ratio="1.032")
    path, row_limits, read_csv = write_table(frame, tmp_path / "rows.csv"), [], pd.read_csv
    path.write_text(path.read_text() + "\n\n")

    def record_call(*arguments, **options):
        row_limits.append(options.get("nrows"))
        return read_csv(*arguments, **options)

    monkeypatch.setattr(pd, "read_csv", record_call)
    summarize_splits(path)
    assert row_limits.count(None) == 1


def test_an_unnamed_column_is_left_out_with_a_warning(tmp_path):
    path = write_table(ROWS.assign(**{"": ["checked", *[""] * 59]}), tmp_path / "noted.csv")
    assert summarize_splits(path) == summarize_splits(write_table(ROWS, tmp_path / "rows.csv"))
    assert "Column 9 of noted.csv is left out" in load_splits(DataOptions(data=path)).warnings[0]


@pytest.mark.parametrize("suffix", ["data", "xlsx"])
@pytest.mark.parametrize("label_index", [0, 1, 3])
def test_headerless_files_with_and_without_the_label_column(label_index, suffix, tmp_path):
    features = PLAIN_ROWS.drop(columns="label")
    rows = features.copy()
    rows.insert(label_index, "label", PLAIN_ROWS.label)
    train, test, pool = (
        write_table(frame, tmp_path / f"{name}.{suffix}", header=False)
        for name, frame in {"a": rows[:30], "b": rows[30:40], "c": features[40:]}.items()
    )
    splits = load_splits(
        DataOptions(
            data=train, test=test, unlabeled=pool, header=False, label_column=str(label_index)
        )
    )
    expected = load_splits(DataOptions(data=rows[:30], test=rows[30:40], unlabeled=features[40:]))
    assert splits.compute_fingerprint() == expected.compute_fingerprint()
    assert read_inputs(pool, splits.schema, header=False) == splits.pool[:].tolist()
    assert read_inputs(test, splits.schema, header=False) == splits.test.x[:].tolist()
    with pytest.raises(InputError, match="--header=false"):
        read_inputs(pool, splits.schema)


def test_an_absent_label_column_is_recognized_if_the_last_column_is_no_feature(tmp_path):
    table = {"columns": [{"name": "1"}], "label_column": "0"}
    schema = Schema.from_dict({"classes": ["a", "b"], "table": table})
    for text in ("a,5,1001\nb,6,1002\n", "5,1001\n6,1002\n", ",5,1001\n?,6,1002\n"):
        (path := tmp_path / "rows.csv").write_text(text)
        assert read_inputs(path, schema, header=False) == [[5], [6]]


def test_suggested_rows_keep_their_header_beside_a_headerless_pool(tmp_path):
    rows = PLAIN_ROWS.set_axis([*"0123"], axis=1)
    pool = write_table(rows.drop(columns="0"), tmp_path / "pool.data", header=False)
    chosen = rows[:20].assign(split="train").reset_index(names="input")
    path = write_table(chosen, tmp_path / "labels.csv")
    splits = load_splits(DataOptions(data=path, unlabeled=pool, header=False, label_column="0"))
    assert (splits.schema.classes, len(splits.pool)) == (["01", "02"], len(rows) - 20)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1.5,oak,x\n2.5,oak,y\n", {}, "seems to hold data.*--header=false"),
        ("red,oak,x\nred,elm,y\n", {}, "--label_column.*--header=false"),
        ("red,red,x\nred,elm,y\n", {}, "two columns.*--header=false"),
        ("red,oak,x\nred,elm,y\n", {"label_column": "2"}, "--header=false"),
        ("1.5,oak,x\n2.5,oak,y\n", {"header": False}, "--label_column: 0, 1, 2"),
    ],
)
def test_the_message_for_a_headerless_file_names_the_flag(text, options, message, tmp_path):
    (path := tmp_path / "rows.data").write_text(text)
    with pytest.raises(InputError, match=message):
        summarize_splits(path, **options)


@pytest.mark.parametrize(("train_suffix", "test_suffix"), [("", "."), (".", "")])
def test_each_file_may_spell_a_class_its_own_way(train_suffix, test_suffix):
    rows = ROWS[["load"]].assign(label=["cracked", "intact"] * 30)
    train = rows[:40].assign(label=rows.label + train_suffix)
    test = rows[40:].assign(label=rows.label + test_suffix)
    splits = load_splits(DataOptions(data=train, test=test))
    assert splits.schema.classes == [f"cracked{train_suffix}", f"intact{train_suffix}"]
    assert splits.test.y.tolist() == [0, 1] * 10
    examples = load_examples(SourceOptions(data=test), schema=splits.schema, for_evaluation=True)
    assert examples.labels.tolist() == splits.schema.classes * 10
    with pytest.raises(InputError, match="differ only in"):
        load_splits(DataOptions(data=train, test=pd.concat([test, train])))
