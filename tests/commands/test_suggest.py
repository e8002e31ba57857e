import dataclasses
import io
import os
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tfrobust
from tfrobust import data
from tfrobust.data.schema import Schema
from tfrobust.modalities.tables.encoder import TableEncoder
from tfrobust.modalities.tables.modality import TableModality
from tfrobust.runs.model_file import load_model, save_model
from tfrobust.runs.record import RunRecord
from tfrobust.utils.errors import InputError

COLORS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
TRAIN = "train --steps=2 --attacks=none --epsilon=0.01 --run_dir=run"


@pytest.fixture
def pool_directory(tmp_path):
    """Writes 12 noisy images of each color, named after it, and `encoder.keras`."""
    directory, rng = tmp_path / "pool", np.random.default_rng(0)
    directory.mkdir()
    for name, color in COLORS.items():
        for index in range(12):
            pixels = np.uint8(color + rng.integers(-20, 20, (8, 8, 3)))
            Image.fromarray(pixels).save(directory / f"{name}_{index}.png")
    keras.utils.set_random_seed(0)
    layers = [keras.Input((12, 12, 3)), keras.layers.Conv2D(8, 3, activation="tanh")]
    keras.Sequential(layers).save(tmp_path / "encoder.keras")
    return directory


def get_colors(paths):
    return [Path(path).name.partition("_")[0] for path in paths]


def create_rows():
    rng, kinds = np.random.default_rng(0), np.arange(90) % 3
    columns = {
        "amount": 1e6 * kinds + rng.normal(size=90),
        "rate": np.where(kinds == 2, np.nan, -1e-7 * (1 + kinds + rng.random(90) / 10)),
        "country": np.array(["de", "=fr", "uk"])[kinds],
    }
    return pd.DataFrame(columns)


@pytest.mark.usefixtures("skip_extra_attacks")
def test_filled_in_suggestions_train_and_are_not_suggested_again(run_cli, pool_directory):
    suggest = "suggest --data=pool --encoder=encoder.keras"
    assert run_cli(suggest, "--label_budget=12", "--out=work/labels.csv")[0] == 0
    table = pd.read_csv("work/labels.csv")
    assert list(table) == ["input", "split", "label"]
    assert table["label"].isna().all()
    assert Path("work/labels.html").read_text().count("data:image/jpeg") == 12
    table["label"] = [*get_colors(table["input"][:-1]), ""]
    table.to_csv("work/labels.csv", index=False)

    sources = "--data=work/labels.csv", "--unlabeled=pool", "--encoder=encoder.keras"
    status, _, stderr = run_cli(TRAIN, *sources)
    assert status == 0, stderr
    assert Path(os.environ["XDG_CACHE_HOME"], "tfrobust/features.sqlite").exists()
    assert set(pd.read_csv("run/examples.csv")["input"]) == set(table["input"][[0, 5]])
    status, stdout, stderr = run_cli(suggest, "--model=run/model.keras", "--label_budget=36")
    assert "only 25 distinct examples" in stderr
    suggested = {Path(path).name for path in pd.read_csv(io.StringIO(stdout))["input"]}
    assert suggested.isdisjoint(Path(path).name for path in table["input"][:-1])


def test_images_are_diverse_without_an_encoder(pool_directory):
    table = tfrobust.suggest_examples(data=pool_directory, label_budget=3)
    assert sorted(get_colors(table["input"])) == ["blue", "green", "red"]


def test_a_model_selects_examples_near_its_boundary(tmp_path):
    save_linear_model(tmp_path / "model.keras")
    rows = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (600, 2)), columns=["a", "b"])
    table = tfrobust.suggest_examples(data=rows, model=tmp_path / "model.keras", label_budget=3)
    assert table["a"].abs().max() < 0.1
    assert np.ptp(table["b"]) > 1


def test_rows_are_written_exactly_and_labeled_ones_are_covered_already(tmp_path):
    rows = create_rows()
    rows.assign(kind=["a"] + [""] * 89).to_csv(tmp_path / "rows.csv", index=False)
    path = tmp_path / "labels.csv"
    tfrobust.suggest_examples(
        data=tmp_path / "rows.csv", label_column="kind", label_budget=2, out=path
    )
    table = pd.read_csv(path)
    assert list(table) == ["input", "amount", "rate", "country", "split", "kind"]
    assert sorted(table["country"]) == ["'=fr", "uk"]
    numbers = ["amount", "rate"]
    np.testing.assert_allclose(table[numbers], rows[numbers].iloc[table["input"] - 1], rtol=1e-9)
    assert '"country"' in path.with_suffix(".html").read_text("utf-8")


def test_images_of_an_array_are_saved_so_that_the_csv_lists_them(tmp_path, digits):
    images = np.uint8(255 * digits[0][:100])
    table = tfrobust.suggest_examples(data=images, label_budget=5, out=tmp_path / "labels.csv")
    indices = [int(Path(path).name.partition("-")[0]) - 1 for path in table["input"]]
    pixels = [np.array(Image.open(tmp_path / path)) for path in table["input"]]
    np.testing.assert_array_equal(pixels, images[indices, ..., 0])


def test_file_names_stay_text_in_the_labeling_page(pool_directory):
    (pool_directory / "red_0.png").rename(pool_directory / "=a&b'.png")
    path = pool_directory / "labels.csv"
    tfrobust.suggest_examples(data=pool_directory, label_budget=36, out=path)
    assert r"=a\u0026b\u0027.png" in path.with_suffix(".html").read_text("utf-8")
    assert "\n'=a&b'.png,t" in path.read_text()


@pytest.mark.parametrize("pattern", ["labels.csv", "labels.html", "labels_images/*.png"])
def test_a_changed_output_is_never_replaced(tmp_path, digits, pattern):
    options = {"data": digits[0][:50], "label_budget": 3, "out": tmp_path / "labels.csv"}
    tfrobust.suggest_examples(**options)
    path = next(tmp_path.glob(pattern))
    path.write_bytes(content := path.read_bytes() + b"cat")
    with pytest.raises(InputError, match=f"{path.name} exists"):
        tfrobust.suggest_examples(**options)
    assert path.read_bytes() == content


def test_labels_in_the_pools_own_column_and_the_pool_itself_are_never_replaced(tmp_path):
    pool_path, path = tmp_path / "pool.csv", tmp_path / "labels.csv"
    create_rows().assign(kind="").to_csv(pool_path, index=False)
    tfrobust.suggest_examples(data=pool_path, out=path, label_budget=5)
    with pytest.raises(InputError, match="reads as --data"):
        tfrobust.suggest_examples(data=path, out=path, label_budget=2)
    pd.read_csv(path).assign(kind="cat").to_csv(path, index=False)
    with pytest.raises(InputError, match="has changed"):
        tfrobust.suggest_examples(data=pool_path, out=path, label_budget=5)
    assert list(pd.read_csv(path)["kind"]) == ["cat"] * 5


def test_unfilled_suggestions_are_replaced(pool_directory):
    for budget in (2, 3):
        path = pool_directory / "labels.csv"
        tfrobust.suggest_examples(data=pool_directory, label_budget=budget, out=path)
        assert len(pd.read_csv(path)) == budget


def test_filled_in_rows_join_their_pool_without_the_row_number(tmp_path):
    pool_path, path = tmp_path / "rows.csv", tmp_path / "labels.csv"
    create_rows().to_csv(pool_path, index=False)
    tfrobust.suggest_examples(data=pool_path, label_budget=15, out=path)
    table = pd.read_csv(path, dtype=str)
    table.assign(label=table["country"].eq("uk")).to_csv(path, index=False)
    splits = data.load_splits(data.DataOptions(data=path, unlabeled=pool_path))
    columns = splits.schema.modality.table.columns
    assert [column.name for column in columns] == ["amount", "rate", "country"]
    assert len(columns[2].categories) == 3
    assert len(splits.test) == 3
    assert not splits.is_test_leaked


def create_recurring_rows():
    """Returns 1,000 rows, of which 80% are all zero."""
    values = np.random.default_rng(0).normal(size=(1000, 2)) * (np.arange(1000) % 5 == 0)[:, None]
    return pd.DataFrame(values.round(4) + 0.0, columns=["a", "b"])


def save_linear_model(path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.array([[1.0, -1.0], [0.0, 0.0]])])
    model.save(path)
    return path


def test_test_rows_keep_the_pools_frequencies_and_do_not_depend_on_the_model(tmp_path):
    options = {"data": create_recurring_rows(), "label_budget": 150}
    table = tfrobust.suggest_examples(**options)
    assert list(table["split"]) == ["test", "train", "train", "train", "train"] * 30
    test, train = table[::5], table[table["split"] == "train"]
    assert (test["a"] == 0).mean() == pytest.approx(0.8, abs=0.15)
    assert train["a"].is_unique
    assert not train["a"].isin(test["a"]).any()
    model_path = save_linear_model(tmp_path / "model.keras")
    other = tfrobust.suggest_examples(model=model_path, **options)
    assert list(other["input"][::5]) == list(test["input"])


def test_a_second_round_omits_the_labeled_rows_and_keeps_the_frequencies(tmp_path):
    pool_path, path = tmp_path / "pool.csv", tmp_path / "labels.csv"
    create_recurring_rows().to_csv(pool_path, index=False)
    first = tfrobust.suggest_examples(data=pool_path, label_budget=50)
    first.assign(label=np.arange(50) % 2).to_csv(path, index=False)
    model_path = save_linear_model(tmp_path / "model.keras")
    model = load_model(model_path)
    schema = Schema(["0", "1"], TableModality(TableEncoder.fit([first[["a", "b"]]], [])))
    save_model(model_path, dataclasses.replace(model, schema=schema))
    RunRecord("train", {"data": str(path)}, {}).save(tmp_path)

    second = tfrobust.suggest_examples(data=pool_path, model=model_path, label_budget=1000)
    assert set(second["input"]).isdisjoint(first["input"])
    is_test = second["split"] == "test"
    assert (second["a"][is_test] == 0).mean() == pytest.approx(0.84, abs=0.07)
    assert not second["a"][~is_test].isin(first["a"]).any()


@pytest.mark.parametrize("values", [["train", "train", "test"], ["a", "b", "c"]])
def test_a_pools_own_split_column_is_replaced(values):
    pool = create_rows().assign(Split=values * 30)
    table = tfrobust.suggest_examples(data=pool, label_budget=10)
    assert list(table) == ["input", "amount", "rate", "country", "split", "label"]
    assert list(table["split"]).count("test") == 2
    assert "test" not in set(pool["Split"][table["input"] - 1])


@pytest.mark.parametrize("group_count", [3, 30])
def test_no_training_row_shares_a_group_with_a_test_row(group_count):
    pool = create_rows().assign(patient=np.arange(90) * group_count // 90)
    table = tfrobust.suggest_examples(data=pool, label_budget=30, group_column="patient")
    groups = table.groupby("split")["patient"].agg(set)
    assert len(table) == 30
    assert groups["test"].isdisjoint(groups["train"])


def test_an_image_list_keeps_its_group_column(pool_directory):
    paths = sorted(map(str, pool_directory.iterdir()))
    pool = pd.DataFrame({"file": paths, "patient": np.arange(36) // 4})
    table = tfrobust.suggest_examples(data=pool, label_budget=15, group_column="patient")
    assert list(table) == ["input", "patient", "split", "label"]
    groups = table.groupby("split")["patient"].agg(set)
    assert groups["test"].isdisjoint(groups["train"])
