import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tfrobust import InputError
from tfrobust.data import DataOptions, Schema, SourceOptions, load_examples, load_splits, sources

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=[*"ab"]).assign(
    split=["train", "Test", "", "val", "unlabeled"] * 12, label=[*"xy"] * 30
)


def read_source(data, schema=None, **options):
    context = sources.create_context(SourceOptions(), schema or Schema(), (), (0, 1))
    source = sources.open_source(data, context, needs_labels=False, **options)
    return {role: sources.read_split(reader, context) for role, reader in source.items()}


@pytest.mark.parametrize("form", ["file", "frame", "pair"])
def test_a_split_column_gives_the_splits_and_is_no_feature(form, tmp_path):
    ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
    data = {"file": path, "frame": ROWS, "pair": (ROWS.drop(columns="label"), ROWS.label)}[form]
    splits = load_splits(DataOptions(data=data))
    assert (splits.schema.modality.table.features, splits.test_split_name) == ([*"ab"], "test")
    assert splits.test.names.tolist() == [*range(2, 61, 5)]
    assert sorted(splits.validation.names) == [*range(4, 61, 5)]
    assert (len(splits.labeled), len(splits.pool)) == (24, 12)
    examples = load_examples(SourceOptions(data=data), schema=splits.schema, for_evaluation=True)
    assert examples.names.tolist() == [*range(2, 61, 5)]


def test_merged_splits_have_every_row_in_order():
    assert read_source(ROWS)["test"].has_split_column
    [split] = read_source(ROWS, merge_splits=True).values()
    assert (split.example_names.tolist(), list(split.x)) == ([*range(1, 61)], [*"ab"])


def test_training_holds_out_labels_if_no_test_row_has_one():
    rows = ROWS.assign(split=["train", "train", "test"] * 20)
    splits = load_splits(DataOptions(data=rows.assign(label=rows.label[rows.split == "train"])))
    assert (len(splits.labeled), len(splits.test)) == (32, 8)
    assert (splits.test.names % 3).all()


def test_other_values_make_an_ordinary_column():
    schema = load_splits(DataOptions(data=ROWS.assign(split=["bus", "train"] * 30))).schema
    assert schema.modality.table.features == ["a", "b", "split=bus", "split=train"]
    [split] = read_source(ROWS, schema).values()
    assert "split" in split.x


def test_a_misspelled_split_is_refused_unless_the_column_is_ignored():
    rows = ROWS.replace({"val": "holdout"})
    with pytest.raises(InputError, match="'holdout' beside split names"):
        load_splits(DataOptions(data=rows))
    assert len(load_splits(DataOptions(data=rows, ignore="split")).labeled) == 48


def test_an_image_list_has_a_split_column(tmp_path):
    rows = ROWS[["split", "label"]][:10].assign(input=[f"{index}.png" for index in range(10)])
    for index, name in enumerate(rows.input):
        Image.new("L", (2, 2), 20 * index).save(tmp_path / name)
    rows.to_csv(tmp_path / "labels.csv", index=False)
    test = read_source(tmp_path / "labels.csv")["test"]
    assert (test.example_names.tolist(), test.labels.tolist()) == (["1.png", "6.png"], [*"yx"])
    assert test.x[:][:, 0, 0, 0].tolist() == [20, 120]
