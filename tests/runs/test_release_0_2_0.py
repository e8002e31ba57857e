"""What release 0.2.0 stored opens and resumes. That release wrote the fixture, by these calls."""

import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import tfrobust

COMMON = {"attacks": "fgsm", "examples": 30, "radii": []}
TRAINING = {**COMMON, "steps": 40, "learning_rate": 0.05, "precision": "float32"}
IMAGES = {**TRAINING, "method": "pgd", "compare": False}
TABLE = {**TRAINING, "data": "rows.csv", "unlabeled": "pool.csv", "epsilon": 0.1}
EVALUATION = {**COMMON, "model": "table/model.keras", "data": "new_rows.csv"}
TABLE_SHAPE = (6,)  # size and its missing-value marker, three towns, and a constant column


def build_network(shape, class_count):
    hidden = [keras.layers.Flatten(), keras.layers.Dense(8, "tanh")]
    model = keras.Sequential([keras.Input(shape), *hidden, keras.layers.Dense(class_count)])
    model.set_weights([np.sin(np.arange(w.size)).reshape(w.shape) / 4 for w in model.get_weights()])
    return model


def train_table(run_dir):
    return tfrobust.train(network=build_network(TABLE_SHAPE, 2), run_dir=run_dir, **TABLE)


def train_images(run_dir):
    return tfrobust.train(network=build_network((8, 8, 1), 10), run_dir=run_dir, **IMAGES)


def evaluate_table(run_dir, **options):
    return tfrobust.runs.evaluate_file(run_dir=run_dir, **EVALUATION, **options)


@pytest.fixture(autouse=True)
def extract_fixture(tmp_path, monkeypatch):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/release_0_2_0.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("run_dir", ["table", "images", "evaluation"])
def test_a_report_keeps_every_key(run_dir):
    stored = json.loads(Path(run_dir, "report.json").read_text("utf-8"))
    loaded = tfrobust.Report.load(f"{run_dir}/report.json").to_dict()
    assert stored.pop("intervals").items() <= loaded["intervals"].items()
    assert stored == {key: loaded[key] for key in stored}


def test_a_table_model_predicts_the_same():
    predictions = tfrobust.predict("table/model.keras", "new_rows.csv")
    expected = pd.read_csv("predictions.csv")
    assert list(predictions.prediction) == list(expected.prediction)
    np.testing.assert_allclose(predictions.score_yes, expected.score_yes, atol=1e-5)


@pytest.mark.parametrize(
    ("run_command", "run_dir"),
    [(train_table, "table"), (train_images, "images"), (evaluate_table, "evaluation")],
)
def test_a_finished_run_returns_its_report_unchanged(run_command, run_dir):
    contents = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert run_command(run_dir) == tfrobust.Report.load(f"{run_dir}/report.json")
    assert all(path.read_bytes() == content for path, content in contents.items())


def test_a_killed_run_resumes_to_the_weights_of_the_finished_one(caplog, load_weights):
    caplog.set_level("INFO")
    train_table("killed")
    assert "Resuming student at step 20" in caplog.text
    np.testing.assert_allclose(load_weights("killed"), load_weights("table"), atol=1e-3)


def test_overwrite_replaces_a_finished_run():
    assert evaluate_table("evaluation", overwrite=True, seed=1).examples == 30
    assert "--seed=1" in Path("evaluation/flags.cfg").read_text("utf-8")
