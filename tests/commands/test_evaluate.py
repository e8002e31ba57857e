"""`evaluate` and `predict` on a model that tfrobust did not train."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import tfrobust
from tfrobust import Report
from tfrobust.runs import evaluate_file

FAST = "--epsilon=0.08 --attacks=fgsm --radii="


@pytest.fixture(scope="module")
def model_path(trained_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.keras"
    trained_network.save(path)
    return path


@pytest.fixture(scope="module")
def pixels(digits):
    return np.uint8(np.rint(digits[0][:120] * 255)), digits[1][:120]


def write_source(directory, container, splits):
    if container == "npz":
        arrays = {
            f"{axis}_{name}": a
            for name, pair in splits.items()
            for axis, a in zip("xy", pair, strict=True)
        }
        np.savez(directory / "data.npz", **arrays)
        return directory / "data.npz"
    for name, (x, y) in splits.items():
        for index, (image, label) in enumerate(zip(x, y, strict=True)):
            path = directory / "data" / name / str(label) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(path)
    return directory / "data"


@pytest.fixture(scope="module")
def reference_report(trained_network, pixels):
    options = {"radii": (), "gammas": (), "self_check": False}
    return tfrobust.evaluate(trained_network, pixels, tfrobust.Linf(0.08), "pgd-20", **options)


@pytest.mark.usefixtures("skip_checks", "skip_verification")
@settings(max_examples=6)
@given(
    seed=st.integers(0, 99),
    split=st.sampled_from(["test", "testing", "val", "valid", "validation"]),
    form=st.sampled_from(["npz uint8", "npz float32", "npz float64", "npz int64", "png uint8"]),
)
def test_order_split_names_dtype_and_container_do_not_change_the_figure(
    seed, split, form, model_path, pixels, digits, reference_report, tmp_path_factory
):
    order, (container, dtype) = np.random.default_rng(seed).permutation(120), form.split()
    splits = {"train": (np.uint8(digits[0][-50:] * 255), digits[1][-50:])}
    splits[split] = pixels[0][order], pixels[1][order]
    scale = 255 if "float" in dtype else 1
    splits = {name: ((x / scale).astype(dtype), y) for name, (x, y) in splits.items()}
    directory = tmp_path_factory.mktemp("source")
    report = evaluate_file(
        model=model_path,
        data=write_source(directory, container, splits),
        epsilon=0.08,
        attacks="pgd-20",
        radii=[],
        attack_gammas=[],
        run_dir=directory / "run",
    )
    assert (report.examples, report.split) == (120, split)
    assert report.clean_accuracy == reference_report.clean_accuracy
    assert report.robust_accuracy == pytest.approx(reference_report.robust_accuracy, abs=0.02)


@pytest.mark.usefixtures("skip_verification")
def test_examples_is_a_random_sample_and_a_colon_takes_the_head(run_cli, model_path, digits):
    x, y = digits[0][:600], digits[1][:600]
    np.savez("easy_first.npz", x_test=x, y_test=np.where(np.arange(600) < 300, y, (y + 1) % 10))
    line = f"evaluate --model={model_path} --data=easy_first.npz --epsilon=0.1 --attacks=none"
    for examples, expected in (("200", 0.5), (":200", 1.0)):
        assert run_cli(f"{line} --examples={examples} --run_dir=r --overwrite")[0] == 0
        assert Report.load("r/report.json").clean_accuracy == pytest.approx(expected, abs=0.1)


def test_a_training_split_alone_is_not_trusted(run_cli, model_path, pixels):
    np.savez("data.npz", x_train=pixels[0], y_train=pixels[1])
    line = f"evaluate --model={model_path} --data=data.npz {FAST} --epsilon=0 --run_dir=r"
    status, _, stderr = run_cli(f"{line} --min_robust_accuracy=0")
    assert status == 1
    assert "not trusted" in stderr
    assert "only a training split" in Report.load("r/report.json").warnings[0]


@pytest.mark.usefixtures("skip_verification")
def test_the_same_weights_in_another_architecture_are_another_run(run_cli, build_test_network):
    for name in ("relu", "sigmoid"):
        build_test_network(keras.layers.Activation(name)).save(f"{name}.keras")
    line = "evaluate --attacks=none --run_dir=r --model"
    assert run_cli(f"{line}=relu.keras")[0] == 0
    status, _, stderr = run_cli(f"{line}=sigmoid.keras")
    assert status == 2
    assert "holds another run: the model changed" in stderr


@pytest.mark.usefixtures("skip_checks", "skip_verification")
def test_a_flat_array_needs_the_unit_of_its_radius(run_cli, trained_network, pixels):
    keras.Sequential([keras.Input((64,)), *trained_network.layers[1:]]).save("flat.keras")
    x = np.float32(pixels[0].reshape(-1, 64) / 255)
    np.savez("flat.npz", x_test=x, y_test=pixels[1])
    line = f"--model=flat.keras --data=flat.npz {FAST.removesuffix(' --radii=')}"
    for command in ("evaluate", "predict"):
        status, _, stderr = run_cli(f"{command} {line}")
        assert status == 2
        assert "--epsilon_unit=raw" in stderr
    assert (
        run_cli(f"evaluate {line} --radii= --epsilon_unit=raw --save_adversarial --run_dir=r")[0]
        == 0
    )
    x_adv = np.load("r/adversarial.npz")["x_adv"]
    assert np.abs(x_adv - x).max() == pytest.approx(0.08, abs=1e-6)
    assert (x_adv.min(), x_adv.max()) == (0, 1)  # Flattened pixels keep an image's bounds.
    assert x_adv[:, x.max(0) == 0].max() > 0  # A constant column can change too.


def test_the_gate_uses_the_balanced_figure_where_a_class_is_rare(run_cli):
    labels = np.arange(1000) < 30
    x = np.float32(np.linspace(0, 1, 1000) + 9 * (np.arange(1000) < 3))[:, None]
    np.savez("rare.npz", x_test=x, y_test=np.int32(labels))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
    model.set_weights([np.ones((1, 1)), np.array([-5.0])])
    model.save("low_recall.keras")
    line = f"evaluate --model=low_recall.keras --data=rare.npz {FAST} --epsilon_unit=std"
    status, stdout, stderr = run_cli(f"{line} --min_robust_accuracy=0.9 --run_dir=r")
    assert Report.load("r/report.json").robust_accuracy > 0.97
    assert status == 1
    assert "balanced" in stdout.lower()
    assert "balanced robust accuracy is 55.0%" in stderr


def test_predict_does_not_mark_examples_robust_after_an_untrusted_attack(run_cli, model_path):
    line = f"predict --model={model_path} --data=digits --epsilon=0.08 --attacks=square-1"
    status, _, stderr = run_cli(f"{line} --out=out.csv")
    predictions = pd.read_csv("out.csv")
    assert status == 0
    assert "not trusted" in stderr
    assert not predictions.trusted.any()
    assert set(predictions.robust.dropna()) == {False}
    assert Path("out.csv").read_text("utf-8").startswith("input,prediction,confidence,robust,")
