"""`train`, from the user's files to a model and a report."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tfrobust
from tfrobust import Report, methods
from tfrobust.experiments import callbacks, plan

SHORT = "--network=mlp --steps=20 --examples=20 --precision=float32 --attacks=none"


def load_report(run_directory):
    return Report.load(Path(run_directory, "report.json"))


def test_the_demo_and_its_run_directory(run_cli):
    status, stdout, stderr = run_cli(
        "train --network=mlp --steps=60 --examples=60 --save_adversarial --min_robust_accuracy=0.3"
    )
    assert status == 0, stderr
    assert all(row in stdout for row in ("training data", "labels only", "defence success rate"))
    assert all(text in stderr for text in ("--optimizer=", "--crop=", "CPU"))
    run = Path("runs/train-1")
    report = load_report(run)
    assert (report.examples, report.trusted, report.split) == (60, True, "test")
    assert [stage["name"] for stage in report.training["stages"]] == ["teacher", "student"]
    assert pd.read_csv(run / "split.csv").split.value_counts().to_dict() == {
        "labeled": 50,
        "test": 359,
    }

    examples = pd.read_csv(run / "examples.csv")
    with np.load(run / "adversarial.npz") as saved:
        predictions = keras.models.load_model(run / "model.keras")(saved["x_adv"]).numpy().argmax(1)
        np.testing.assert_array_equal(predictions == examples.label, saved["robust"])
        np.testing.assert_array_equal(examples.input, np.sort(saved["index"]) + 1)
    assert examples.robust.mean() == report.robust_accuracy

    events = EventAccumulator(str(run / "tensorboard/student"))
    events.Reload()
    assert set(events.Tags()["tensors"]) >= {
        *("loss/total", "loss/adversarial", "labeled/robust_accuracy", "unlabeled/stability"),
        *("pseudo_label_share/3", "train/examples_per_second", "adversarial_examples"),
    }


@pytest.mark.usefixtures("skip_extra_attacks")
def test_a_flagfile_repeats_a_run_and_typed_flags_beat_it(run_cli, load_weights, request):
    assert run_cli(f"train {SHORT} --method=pass --labels=300 --epsilon=8/255 --run_dir=a")[0] == 0
    assert run_cli("train --flagfile=a/flags.cfg --run_dir=b")[0] == 0
    np.testing.assert_array_equal(load_weights("a"), load_weights("b"))
    assert "validation/robust_accuracy" in load_report("a").training["stages"][0]["history"][-1]

    modified_time = Path("a/model.keras").stat().st_mtime_ns
    assert "finished" in run_cli("train --flagfile=a/flags.cfg --run_dir=a")[2]
    status, _, stderr = run_cli("train --steps=21 --flagfile a/flags.cfg --run_dir=a")
    assert (status, Path("a/model.keras").stat().st_mtime_ns) == (2, modified_time)
    assert "--steps was 20 and is 21" in stderr
    request.getfixturevalue("skip_training")
    assert run_cli("train --steps=21 --flagfile=a/flags.cfg --run_dir=a --overwrite")[0] == 0
    assert load_report("a").training["stages"][0]["steps"] == 21
    for line in ("train --network=a/model.keras", "evaluate --model=a/model.keras"):
        status, _, stderr = run_cli(f"{line} --run_dir=a --overwrite")
        assert (status, Path("a/model.keras").exists()) == (2, True)
        assert "would delete" in stderr


@pytest.mark.usefixtures("skip_extra_attacks")
def test_hidden_labels_change_nothing_and_changed_data_is_noticed(digits, tmp_path, load_weights):
    x, y = digits[0][:500], digits[1][:500]
    options = {"network": "mlp", "steps": 10, "epsilon": 0.1, "attacks": "none", "labels": 50}
    options["test"] = digits[0][-20:], digits[1][-20:]
    tfrobust.train(data=(x, y), run_dir=tmp_path / "a", **options)
    visible = pd.read_csv(tmp_path / "a/split.csv").query("split == 'labeled'").input - 1
    load_splits = plan.load_splits

    def load_with_wrong_hidden_labels(*arguments, **keywords):
        splits = load_splits(*arguments, **keywords)
        is_hidden = ~np.isin(splits.train_sample.index, visible)
        splits.train_sample.y[is_hidden] = (splits.train_sample.y[is_hidden] + 1) % 10
        return splits

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "load_splits", load_with_wrong_hidden_labels)
        report = tfrobust.train(data=(x, y), run_dir=tmp_path / "b", **options)
    np.testing.assert_array_equal(load_weights(tmp_path / "a"), load_weights(tmp_path / "b"))
    expected = load_report(tmp_path / "a").training["train"]["clean_accuracy"]
    assert report.training["train"]["clean_accuracy"] < expected
    with pytest.raises(tfrobust.InputError, match="the data changed"):
        tfrobust.train(data=(x[:499], y[:499]), run_dir=tmp_path / "a", **options)


@pytest.mark.usefixtures("skip_extra_attacks")
def test_image_directories_with_a_users_network_and_teacher(run_cli, digits, build_test_network):
    for index in np.flatnonzero(digits[1] < 2)[:60]:
        directory = Path("photos", ["zero", "one"][digits[1][index]])
        directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(np.uint8(digits[0][index, ..., 0] * 255))
        image.resize((16, 16)).save(directory / f"{index}.png")
    build_test_network(classes=1, activation="sigmoid").save("mine.keras")
    common = "train --data=photos --epsilon=0.05 --steps=150 --attacks=none"
    assert run_cli(f"{common} --network=mine.keras --method=trades --run_dir=a")[0] == 0
    assert run_cli(f"{common} --network=mlp --teacher=a/model.keras --labels=4 --run_dir=b")[0] == 0
    assert keras.models.load_model("a/model.keras").output_shape == (None, 2)
    assert [stage["name"] for stage in load_report("b").training["stages"]] == ["student"]
    predictions = tfrobust.predict("b/model.keras", "photos")
    labels = [Path(name).parent.name for name in predictions.input]
    assert np.mean(predictions.prediction == labels) > 0.95


@pytest.mark.usefixtures("skip_extra_attacks")
def test_a_runs_teacher_is_reused_and_what_it_saw_is_not_scored(run_cli, digits, request):
    np.savez("digits.npz", x_train=digits[0][:400], y_train=digits[1][:400])
    common = f"train {SHORT} --data=digits.npz --labels=60 --examples=400 --steps=40"
    assert run_cli(f"{common} --epsilon=0.1 --run_dir=a")[0] == 0
    request.getfixturevalue("skip_training")
    assert run_cli(f"{common} --epsilon=0.05 --teacher=a --seed=1 --run_dir=b")[0] == 0
    assert [stage["name"] for stage in load_report("b").training["stages"]] == ["student"]
    first, second = (set(pd.read_csv(f"{run}/examples.csv").input) for run in "ab")
    assert set() < second < first


@pytest.mark.usefixtures("skip_extra_attacks")
def test_a_subclassed_network_is_trained_in_place(digits, tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class SubclassedNetwork(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.flatten, self.dense = keras.layers.Flatten(), keras.layers.Dense(10, "softmax")

        def call(self, x):
            return self.dense(self.flatten(x))

    network = SubclassedNetwork()
    options = {"steps": 60, "learning_rate": 0.05, "attacks": "none", "compare": False}
    assert tfrobust.train(network=network, run_dir=tmp_path, **options).clean_accuracy > 0.6
    assert network.dense.activation is keras.activations.softmax
    saved = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(saved.get_weights()[0], network.get_weights()[0])
    report = tfrobust.evaluate(network, digits, tfrobust.Linf(0.1), "none")
    assert (report.examples, report.excluded_examples) == (359, 1438)


@pytest.mark.usefixtures("skip_extra_attacks")
def test_noise_training_and_certification(run_cli):
    line = "train --method=gaussian --sigma=0.25 --certify_sigma=0.25 --certify_samples=300"
    assert "certified at L2" in run_cli(f"{line} {SHORT} --steps=100 --run_dir=r")[1]
    curve = [point["accuracy"] for point in load_report("r").certified["curve"]]
    # 300 samples certify at most 2.0 sigma, and the curve ends at 3 sigma.
    assert (curve[1] > 0.4, curve[-1]) == (True, 0)


@pytest.mark.usefixtures("skip_extra_attacks")
def test_a_collapsed_teacher_is_replaced(run_cli, monkeypatch):
    find_inputs = methods.Consistency.find_adversarial_inputs

    def assign_one_class(self, network, batch):
        views, probabilities = find_inputs(self, network, batch)
        return views * 0, probabilities * 0 + np.eye(10, dtype="f")[0]

    monkeypatch.setattr(methods.Consistency, "find_adversarial_inputs", assign_one_class)
    assert run_cli(f"train {SHORT} --steps=60 --nocompare --run_dir=r")[0] == 0
    assert "collapsed" in " ".join(load_report("r").warnings)
    assert load_report("r").clean_accuracy > 0.6


@pytest.mark.usefixtures("skip_verification")
def test_a_late_collapse_restores_the_best_weights(run_cli, monkeypatch):
    validate = callbacks.PeriodicValidation.on_train_batch_end

    def collapse_at_last_step(self, batch, logs):
        if batch == 19:
            for variable in [*self.model.network.weights, *self.model.state.variables[2:]]:
                variable.assign(0 * variable.numpy())
        validate(self, batch, logs)

    monkeypatch.setattr(callbacks.PeriodicValidation, "on_train_batch_end", collapse_at_last_step)
    assert run_cli(f"train {SHORT} --method=pgd --run_dir=r")[0] == 0
    assert "weights were kept" in " ".join(load_report("r").warnings)
    assert load_report("r").clean_accuracy > 0.6


@pytest.mark.usefixtures("skip_verification")
def test_a_radius_too_large_to_learn_fails_with_a_message(run_cli):
    line = "train --method=pgd --epsilon=1 --ramp=0 --nokeep_best --labels=1000"
    line += f" --learning_rate=0.05 --run_dir=r {SHORT} --steps=200 --examples=200"
    status, _, stderr = run_cli(line)
    assert (status, load_report("r").trusted) == (1, False)
    assert "too large to learn" in stderr
