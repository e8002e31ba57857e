import json
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf

import tfrobust
from tfrobust import InputError, RunError, networks
from tfrobust.data.schema import Schema
from tfrobust.export import onnx_format, saved_model_format
from tfrobust.modalities.images.modality import ImageModality
from tfrobust.modalities.tables.encoder import TableEncoder
from tfrobust.modalities.tables.modality import TableModality
from tfrobust.runs.model_file import StoredModel, save_model

PAGE = (Path(__file__).parents[2] / "docs/serving.md").read_text("utf-8")
ONNX_EXAMPLE, SAVED_MODEL_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
CLASSES = ["Adélie", "Chinstrap", "Gentoo"]


def save_table_model(path, frame, classes=CLASSES, threat=None):
    keras.utils.set_random_seed(0)
    table = TableEncoder.fit([frame], [])
    network = networks.build("mlp", table.encode(frame), len(classes))
    save_model(
        Path(path),
        StoredModel(network, Schema(classes, table and TableModality(table)), threat or {}),
    )


def predict_scores(model, data):
    return tfrobust.predict(model, data).filter(like="score_").to_numpy()


@pytest.fixture
def model_path(tmp_path, build_test_network):
    build_test_network(keras.layers.Activation("gelu")).save(tmp_path / "model.keras")
    return tmp_path / "model.keras"


def test_the_manual_serves_rows_without_tensorflow(run_cli):
    training = {
        "island": ["Dream", "None", "Île Verte", "007"],
        "bill_length_mm": [39.1, 46.5, np.nan, 50.2],
        "body_mass_g": [3750.5, 5200, 3400, 4100],
    }
    save_table_model("runs/penguins/model.keras", pd.DataFrame(training))
    rows = ["body_mass_g,island,bill_length_mm", ",Dream,39.5", "4000,ÎLE  verte ,NA", "5100,NA,44"]
    rows += ["1,Elba,3", "?,None, ? ", "n/a,,41", "4100,007,null"]
    Path("penguins.csv").write_text("\n".join(rows), "utf-8")
    for line in re.findall(r"^tfrobust (export .*)", PAGE, re.MULTILINE):
        status, output, _ = run_cli(line)
        assert status == 0
        assert "island: string (N,), bill_length_mm: float32 (N,)" in output
    expected = predict_scores("runs/penguins/model.keras", "penguins.csv")

    block_imports = "import sys; sys.modules.update(tensorflow=None, keras=None, tfrobust=None)"
    script = f"{block_imports}\n{ONNX_EXAMPLE}probabilities.tofile('scores.bin')"
    process = subprocess.run([sys.executable, "-Xutf8", "-c", script], capture_output=True)
    assert process.stdout.decode().strip() == str([CLASSES[k] for k in expected.argmax(1)])
    np.testing.assert_allclose(np.fromfile("scores.bin", "f"), expected.ravel(), atol=1e-5)

    exec(SAVED_MODEL_EXAMPLE, variables := {})
    np.testing.assert_allclose(variables["outputs"]["probabilities"], expected[:1], atol=1e-5)
    metadata = Path("serving/penguins/1/assets.extra/tfrobust.json").read_text("utf-8")
    assert json.loads(metadata)["classes"] == CLASSES


def test_a_residual_network_takes_unit_pixels_whatever_its_bounds(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)
    network = networks.build("wrn-10-1-silu", images.astype("f"), 2)
    threat = {"norm": "linf", "epsilon": "8"}
    model = StoredModel(network, Schema(["a", "b"], ImageModality((0.0, 255.0))), threat)
    save_model(tmp_path / "model.keras", model)
    tfrobust.export_model(tmp_path / "model.keras", tmp_path / "model.onnx")

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("inputs", ["N", 8, 8, 3])]
    (scores,) = session.run(["probabilities"], {"inputs": images / np.float32(255)})
    np.testing.assert_allclose(scores, predict_scores(tmp_path / "model.keras", images), atol=1e-5)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["threat"]), metadata["threshold"]) == (threat, "0.5")


@pytest.mark.parametrize("file_format", [onnx_format, saved_model_format])
def test_inputs_keep_the_names_of_their_columns(tmp_path, file_format):
    frame = pd.DataFrame({"Länge (mm)": [1.5, 2.5, 4], "0": ["NA.", "x", "NA"]})
    save_table_model(tmp_path / "model.keras", frame)
    path = tmp_path / ("model.onnx" if file_format is onnx_format else "model")
    assert list(tfrobust.export_model(tmp_path / "model.keras", path).inputs) == list(frame)
    inputs = {"0": frame["0"].to_numpy(object), "Länge (mm)": frame["Länge (mm)"].to_numpy("f")}
    expected = predict_scores(tmp_path / "model.keras", frame)
    np.testing.assert_allclose(
        file_format.compute_outputs(path, inputs)["probabilities"], expected, atol=1e-5
    )


@pytest.mark.parametrize("suffix", ["", ".onnx"])
def test_columns_may_be_named_like_keywords_outputs_or_each_other(tmp_path, suffix):
    names = ["class", "self", "area (m²)", "a b", "a_b", "outlier", "probabilities"]
    frame = pd.DataFrame(np.random.default_rng(0).random((4, len(names)), "f"), columns=names)
    save_table_model(tmp_path / "model.keras", frame)
    summary = tfrobust.export_model(tmp_path / "model.keras", path := tmp_path / f"served{suffix}")
    renamed = [*(f"column__{index}" for index in range(5)), *names[5:]]
    assert list(summary.inputs) == (names if suffix else renamed)
    file_format = onnx_format if suffix else saved_model_format
    outputs = file_format.compute_outputs(
        path, dict(zip(summary.inputs, frame.to_numpy().T, strict=True))
    )
    expected = predict_scores(tmp_path / "model.keras", frame)
    np.testing.assert_allclose(outputs["probabilities_"], expected, atol=1e-5)


def test_only_an_earlier_export_is_replaced(tmp_path, model_path):
    (tmp_path / "other.onnx").write_text("Not an export.")
    for _ in range(2):
        tfrobust.export_model(model_path, tmp_path / "served")
        tfrobust.export_model(model_path, tmp_path / "served.onnx")
    (tmp_path / "served/notes.txt").write_text("Added later.")
    paths = sorted(tmp_path.rglob("*"))
    for name in ("other.onnx", "served", "served/notes.txt", "."):
        with pytest.raises(InputError, match=r"did not write|not a directory|reads as --model"):
            tfrobust.export_model(model_path, tmp_path / name)
    (tmp_path / "served/notes.txt").rename(tmp_path / "notes.txt")
    with pytest.raises(InputError, match="reads as --model"):
        tfrobust.export_model(tmp_path / "served", tmp_path / "served")
    (tmp_path / "notes.txt").rename(tmp_path / "served/notes.txt")
    with pytest.raises(InputError, match=r"FILE\.onnx"):
        tfrobust.export_model(model_path, model_path)
    assert sorted(tmp_path.rglob("*")) == paths


def test_a_file_that_differs_from_predict_is_not_written(tmp_path, model_path, monkeypatch):
    monkeypatch.setattr(tf.nn, "softmax", tf.sigmoid)
    with pytest.raises(RunError, match="differ from those of `predict`"):
        tfrobust.export_model(model_path, tmp_path / "served")
    assert list(tmp_path.iterdir()) == [model_path]


def test_onnx_without_its_packages_names_the_extra(run_cli, model_path, monkeypatch):
    monkeypatch.delitem(sys.modules, onnx_format.__name__)
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    status, _, stderr = run_cli("export --model=model.keras --out=model.onnx")
    assert status == 2
    assert "[export]" in stderr
    assert run_cli("export --model=model.keras --out=served")[0] == 0
