"""What release 0.1.0 stored opens and resumes. That release wrote the fixture, by these calls."""

import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import tfrobust

COMMON = {"steps": 40, "learning_rate": 0.05, "attacks": "fgsm", "precision": "float32"}
DIGITS = {**COMMON, "teacher_steps": 60, "compare": False, "examples": 30, "radii": []}
INDEX = np.arange(120)
ROWS = pd.DataFrame(
    {
        "size": np.where(INDEX % 17 == 0, np.nan, np.sin(INDEX).round(4) + INDEX % 2),
        "town": np.array(list("abc"))[INDEX % 3],
        "label": np.array(["no", "yes"])[INDEX % 2],
    }
)


def build_network(shape=(8, 8, 1), class_count=10):
    hidden = [keras.layers.Flatten(), keras.layers.Dense(8, "tanh")]
    model = keras.Sequential([keras.Input(shape), *hidden, keras.layers.Dense(class_count)])
    model.set_weights([np.sin(np.arange(w.size)).reshape(w.shape) / 4 for w in model.get_weights()])
    return model


@pytest.fixture(autouse=True)
def extract_fixture(tmp_path, monkeypatch):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/release_0_1_0.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_report_keeps_every_key():
    stored = json.loads(Path("finished/report.json").read_text("utf-8"))
    loaded = tfrobust.Report.load("finished/report.json").to_dict()
    assert stored.pop("intervals").items() <= loaded["intervals"].items()
    assert stored == {key: loaded[key] for key in stored}


def test_a_table_model_predicts_the_same():
    predictions, expected = (
        tfrobust.predict("table/model.keras", ROWS),
        pd.read_csv("table_predictions.csv"),
    )
    assert list(predictions.prediction) == list(expected.prediction)
    np.testing.assert_allclose(predictions.confidence, expected.confidence, atol=1e-5)


def test_finished_runs_return_their_results_unchanged(load_weights):
    contents = {path: path.read_bytes() for path in Path().rglob("*.*")}
    network = build_network()
    report = tfrobust.train(network=network, run_dir="finished", **DIGITS)
    assert report == tfrobust.Report.load("finished/report.json")
    np.testing.assert_array_equal(network.get_weights()[0].ravel(), load_weights("finished")[:512])
    options = {**COMMON, "epsilon": 0.1, "radii": []}
    report = tfrobust.train(data=ROWS, network=build_network((5,), 2), run_dir="table", **options)
    assert report.versions["tfrobust"] == "0.1.0"
    options = {
        "method": "pass",
        "steps": 10,
        "trials": 2,
        "attacks": "fgsm",
        "precision": "float32",
    }
    result = tfrobust.tune(network=build_network(), run_dir="search", **options)
    assert list(result.trials.trial) == list(pd.read_csv("search/trials.csv").trial)
    assert all(path.read_bytes() == content for path, content in contents.items())


def test_a_killed_run_resumes_to_the_weights_of_the_finished_one(caplog, load_weights):
    caplog.set_level("INFO")
    tfrobust.train(network=build_network(), run_dir="killed", **DIGITS)
    assert "Resuming student at step 20" in caplog.text
    np.testing.assert_allclose(load_weights("killed"), load_weights("finished"), atol=1e-3)
