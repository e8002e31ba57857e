import json
import re
from pathlib import Path

import joblib
import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import compose, impute, linear_model, pipeline, preprocessing

import tfrobust
from tfrobust import InputError
from tfrobust.data import load_splits
from tfrobust.data.options import DataOptions
from tfrobust.runs.model_file import StoredModel, save_model

DOCS = Path(__file__).parents[2] / "docs"
PAGE = "".join((DOCS / name).read_text("utf-8") for name in ("auditing.md", "masks_and_signals.md"))
FOREST_EXAMPLE, MASK_EXAMPLE, SIGNAL_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SHORT_FLAGS = "--attacks=fgsm --radii= --attack_gammas="


def get_command(word):
    (command,) = re.findall(rf"^tfrobust (evaluate .*{word}.*)", PAGE, re.MULTILINE)
    return f"{command} {SHORT_FLAGS}"


def read_report(run_dir):
    return json.loads(Path(run_dir, "report.json").read_text("utf-8"))


def build_linear_model(shape, kernel, bias, *first_layers):
    layers = [*first_layers, keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(shape), *layers])
    model.layers[-1].set_weights([np.reshape(kernel, (-1, 1)), np.array([bias])])
    return model


@pytest.fixture
def _write_photos(run_cli):
    """Grey levels of 104 to 150: the class `light` starts at 128."""
    for level in range(104, 152, 2):
        path = Path("photos", "light" if level >= 128 else "dark", f"{level}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (level, level, level)).save(path)


def build_brightness_model(boundary):
    return build_linear_model((2, 2, 3), np.ones(12), -12 * boundary / 255)


@pytest.mark.usefixtures("_write_photos")
def test_every_format_of_an_image_model_gives_the_same_trusted_figure(run_cli):
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    model = build_linear_model((2, 2, 3), np.tile(std, 4), 4 * mean.sum() - 12 * 127 / 255)
    model.save("vendor.h5")
    model.save("vendor.keras")
    build_brightness_model(127).export("vendor_saved_model", verbose=False)
    for name, command in (
        ("vendor.keras", get_command("vendor.h5").replace(".h5", ".keras")),
        ("vendor.h5", get_command("vendor.h5")),
        ("vendor_saved_model", get_command("vendor_saved_model")),
    ):
        assert run_cli(command, f"--run_dir=runs/{name}")[0] == 0
        report = read_report(f"runs/{name}")
        assert (report["clean_accuracy"], report["robust_accuracy"]) == (1, 22 / 24)
        assert report["trusted"], report["warnings"]
    assert "trust_model_code" not in Path("runs/vendor_saved_model/flags.cfg").read_text("utf-8")

    build_brightness_model(120).export("vendor_saved_model", verbose=False)
    status, _, stderr = run_cli(get_command(name), f"--run_dir=runs/{name}")
    assert status == 2
    assert "the model changed" in stderr


@pytest.mark.usefixtures("skip_checks", "_write_photos")
def test_a_comparison_is_in_every_output(run_cli):
    build_brightness_model(127).save("new.keras")
    build_brightness_model(141).save("old.keras")
    status, output, _ = run_cli(get_command("baseline_model"), "--run_dir=run")
    assert status == 0
    comparison = read_report("run")["comparison"]
    assert [(d["gained"], d["lost"]) for d in comparison["differences"]] == [(7, 0), (7, 1)]
    assert [Path(name).name for name in comparison["lost_inputs"]] == ["126.png"]
    assert pd.read_csv("run/examples.csv")["change"].value_counts().tolist() == [7, 1]
    for text in (" ".join(output.split()), Path("run/report.html").read_text("utf-8")):
        assert "Robust accuracy: 91.7% against 66.7%, +25.0 points" in text
    assert run_cli(get_command("baseline_model"), "--run_dir=run")[1] == output


@pytest.mark.usefixtures("skip_checks")
def test_a_comparison_holds_out_both_training_sets_under_one_threat(run_cli):
    values = np.random.default_rng(0).permutation(np.linspace(-3, 3, 120))
    rows = pd.DataFrame({"size": values, "kind": np.where(values > 0, "big", "small")})
    rows.to_csv("rows.csv", index=False)
    for name, training in {"new": rows[:30], "old": rows[rows["size"].abs() > 2.5]}.items():
        training.to_csv("training.csv", index=False)
        splits = load_splits(DataOptions(data="training.csv", test="rows.csv", label_column="kind"))
        network = build_linear_model((1,), [-1.0], 0.0)
        model = StoredModel(network, splits.schema, {"epsilon": "0.5"}, splits.training_index)
        save_model(Path(f"{name}.keras"), model)
    command = "evaluate --model=new.keras --baseline_model=old.keras --data=rows.csv --run_dir=run"
    assert run_cli(f"{command} {SHORT_FLAGS}")[0] == 0
    held_out = [index + 1 for index in range(30, 120) if abs(values[index]) <= 2.5]
    assert pd.read_csv("run/examples.csv")["input"].tolist() == held_out
    report = read_report("run")
    assert report["excluded_examples"] == 120 - len(held_out)
    robust = report["comparison"]["differences"][1]
    assert 0 < robust["model"] == robust["baseline"] < 1
    with pytest.raises(InputError, match="Remove --input_mean"):
        tfrobust.predict("new.keras", "rows.csv", input_mean=0.5)


def test_a_pipeline_gets_its_own_columns_with_text_and_missing_values(run_cli):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"amount": rng.normal(size=40), "city": rng.choice(["Oslo", "Rome"], 40)})
    kinds = np.where(rows["amount"] + (rows["city"] == "Oslo") > 0.5, "fraud", "normal")
    rows.loc[3, "amount"] = rows.loc[5, "city"] = np.nan
    encoder = compose.make_column_transformer(
        (impute.SimpleImputer(), ["amount"]), (preprocessing.OneHotEncoder(), ["city"])
    )
    estimator = pipeline.make_pipeline(encoder, linear_model.LogisticRegression()).fit(rows, kinds)
    joblib.dump(estimator, "forest.joblib")
    rows.assign(kind=kinds, unused=1.5).iloc[:, ::-1].to_csv("rows.csv", index=False)

    predictions = tfrobust.predict("forest.joblib", "rows.csv", trust_model_code=True)
    scores = predictions[["score_fraud", "score_normal"]]
    np.testing.assert_allclose(scores, estimator.predict_proba(rows), atol=1e-5)
    assert run_cli(get_command("--data=rows.csv"), "--attacks=none", "--run_dir=run")[0] == 0
    assert read_report("run")["clean_accuracy"] == estimator.score(rows, kinds)
    rows.assign(kind=kinds)[kinds == "fraud"].to_csv("fraud_only.csv", index=False)
    assert run_cli(get_command("reference_data"), "--attacks=none", "--run_dir=fraud")[0] == 0
    with pytest.raises(InputError, match="must be a bool"):
        tfrobust.predict("forest.joblib", "rows.csv", trust_model_code="false")


def test_the_forest_of_the_manual_is_attacked():
    exec(FOREST_EXAMPLE, variables := {})
    assert variables["report"].trusted
    assert 0.5 < variables["report"].robust_recall <= variables["report"].recall


def test_the_mask_of_the_manual_confines_the_attack(trained_network, digits):
    images, labels = (values[:40] for values in digits)
    exec(MASK_EXAMPLE, variables := {"model": trained_network, "images": images, "labels": labels})
    report = variables["report"]
    assert report.trusted
    assert 0 < report.robust_accuracy < report.clean_accuracy
    changed_mask = (report.verdicts.x_adv != images).any(0)
    assert changed_mask.any()
    assert not changed_mask[variables["mask"] == 0].any()


def test_the_signals_of_the_manual_train_and_evaluate():
    keras.utils.set_random_seed(0)
    exec(SIGNAL_EXAMPLE, variables := {})
    assert variables["report"].trusted
    assert variables["report"].robust_accuracy > 0.9
