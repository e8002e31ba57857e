import io
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tfrobust
from tfrobust import data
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


def test_filled_in_suggestions_train_and_are_not_suggested_again(run_cli, pool_directory):
    suggest = "suggest --data=pool --encoder=encoder.keras"
    assert run_cli(suggest, "--label_budget=12", "--out=work/labels.csv")[0] == 0
    table = pd.read_csv("work/labels.csv")
    assert list(table) == ["input", "label"]
    assert table["label"].isna().all()
    assert Path("work/labels.html").read_text().count("data:image/jpeg") == 12
    table["label"] = [*get_colors(table["input"][:-1]), ""]
    table.to_csv("work/labels.csv", index=False)

    sources = "--data=work/labels.csv", "--unlabeled=pool", "--encoder=encoder.keras"
    status, _, stderr = run_cli(TRAIN, *sources)
    assert status == 0, stderr
    assert len(list(Path("run/features").glob("*.npy"))) == 2
    status, stdout, stderr = run_cli(suggest, "--model=run/model.keras", "--label_budget=36")
    assert "only 25 distinct examples" in stderr
    suggested = {Path(path).name for path in pd.read_csv(io.StringIO(stdout))["input"]}
    assert suggested.isdisjoint(Path(path).name for path in table["input"][:-1])


def test_images_are_diverse_without_an_encoder(pool_directory):
    table = tfrobust.suggest_examples(data=pool_directory, label_budget=3)
    assert sorted(get_colors(table["input"])) == ["blue", "green", "red"]


def test_a_model_selects_examples_near_its_boundary(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.array([[1.0, -1.0], [0.0, 0.0]])])
    model.save(tmp_path / "model.keras")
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
    assert list(table) == ["input", "amount", "rate", "country", "kind"]
    assert sorted(table["country"]) == ["'=fr", "uk"]
    numbers = ["amount", "rate"]
    np.testing.assert_allclose(table[numbers], rows[numbers].iloc[table["input"] - 1], rtol=1e-9)
    assert not path.with_suffix(".html").exists()


def test_images_of_an_array_are_saved_so_that_the_csv_lists_them(tmp_path, digits):
    images = np.uint8(255 * digits[0][:100])
    table = tfrobust.suggest_examples(data=images, label_budget=5, out=tmp_path / "labels.csv")
    indices = [int(Path(path).name.partition("-")[0]) - 1 for path in table["input"]]
    options = data.SourceOptions(data=tmp_path / "labels.csv")
    listed = data.load_examples(options, schema=None, for_evaluation=False)
    np.testing.assert_array_equal(listed.x[:], images[indices])


def test_file_names_stay_text_in_the_contact_sheet(pool_directory):
    (pool_directory / "red_0.png").rename(pool_directory / "=a&b'.png")
    path = pool_directory / "labels.csv"
    tfrobust.suggest_examples(data=pool_directory, label_budget=36, out=path)
    assert "<small>=a&amp;b&#39;.png</small>" in path.with_suffix(".html").read_text()
    assert "\n'=a&b'.png,\n" in path.read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "input,label\na.png,\nb.png,red\n"),
        ("labels.csv", "input;label\na.png;red\n"),
        ("labels.csv", "input,label\na.png,,red\n"),
        ("labels.csv", "input,label,note\na.png,red,\n"),
        ("labels.csv", "age,label\n3,\n"),
        ("labels.html", "<h1>Notes</h1>"),
    ],
)
def test_a_file_with_a_users_work_is_never_replaced(tmp_path, pool_directory, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="exists"):
        tfrobust.suggest_examples(data=pool_directory, out=tmp_path / "labels.csv")
    assert (tmp_path / name).read_text() == content


def test_unfilled_suggestions_are_replaced(tmp_path, pool_directory):
    for budget in (2, 3):
        tfrobust.suggest_examples(data=pool_directory, label_budget=budget, out=tmp_path / "a.csv")
        assert len(pd.read_csv(tmp_path / "a.csv")) == budget


def test_filled_in_rows_join_their_pool_without_the_row_number(tmp_path):
    pool_path, path = tmp_path / "rows.csv", tmp_path / "labels.csv"
    create_rows().to_csv(pool_path, index=False)
    tfrobust.suggest_examples(data=pool_path, label_budget=15, out=path)
    table = pd.read_csv(path, dtype=str)
    table.assign(label=table["country"].eq("uk")).to_csv(path, index=False)
    splits = data.load_splits(data.DataOptions(data=path, unlabeled=pool_path))
    columns = splits.schema.table.columns
    assert [column.name for column in columns] == ["amount", "rate", "country"]
    assert len(columns[2].categories) == 3
    assert len(splits.test) == 3
    assert not splits.is_test_leaked
