"""A table through `train`, `evaluate` and `predict`."""

import contextlib
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import tfrobust
from tfrobust import Report
from tfrobust.experiments.options import ExperimentOptions
from tfrobust.experiments.plan import resolve_plan

CLASS_NAMES = np.array(["<script>x</script>", "=1+1"])[np.arange(200) % 2]
SHORT = {"steps": 30, "epsilon": 0.1, "attacks": "fgsm", "radii": [], "method": "pgd"}


def create_rows(seed=0):
    rng = np.random.default_rng(seed)
    pay = rng.normal(5e4 + 3e4 * (CLASS_NAMES == "=1+1"), 6e3).round(2)
    return pd.DataFrame(
        {
            "age": np.where(np.arange(200) % 19, rng.normal(40, 9, 200).round(2), np.nan),
            "pay": pay,
            "town": rng.choice(["<b>", "c"], 200),
            "kind": np.where(np.arange(200) < 150, CLASS_NAMES, ""),
        }
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    create_rows().to_csv(directory / "rows.csv", index=False)
    with contextlib.chdir(directory):
        tfrobust.train(
            data="rows.csv",
            label_column="kind",
            epsilon=0.7,
            frozen="age",
            steps=40,
            save_adversarial=True,
            run_dir="run",
        )
    return directory / "run"


def test_the_report_obeys_the_threat_and_escapes_the_users_text(run):
    report = Report.load(run / "report.json")
    assert 0 < report.robust_accuracy < report.clean_accuracy
    assert "never changing age; not covering town (text)" in report.threat["description"]
    with np.load(run / "adversarial.npz") as saved:
        ages = create_rows().age.to_numpy("float32")[saved["index"]]
        np.testing.assert_array_equal(saved["x_adv"][ages > 0, 0], ages[ages > 0])
    page = (run / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "<td>pay</td>" in page
    assert str(run.parent) not in page


def test_evaluate_takes_the_stored_threat_and_scores_only_held_out_rows(run, run_cli):
    line = f"evaluate --model={run}/model.keras --data={run.parent}/rows.csv"
    assert run_cli(f"{line} --radii= --attack_gammas= --run_dir=stored")[0] == 0
    trained, evaluated = (Report.load(Path(path, "report.json")) for path in (run, "stored"))
    assert (evaluated.examples, evaluated.excluded_examples) == (30, 170)
    assert evaluated.threat == trained.threat
    assert evaluated.robust_accuracy == trained.robust_accuracy
    split = pd.read_csv(run / "split.csv")
    assert list(pd.read_csv("stored/examples.csv").input) == list(
        split.input[split.split == "test"]
    )
    assert "<td>pay</td>" not in Path("stored/report.html").read_text("utf-8")

    assert run_cli(f"{line} --epsilon=0.2 --attacks=none --run_dir=replaced")[0] == 0
    assert Report.load("replaced/report.json").threat["scale"][0] > 0


@pytest.mark.usefixtures("skip_checks")
def test_a_file_of_one_class_is_scored_under_the_stored_ranges(run, tmp_path):
    rows = create_rows(seed=1)[:40].dropna()
    options = {"norm": "l0", "epsilon": 1, "mutable_columns": "pay", "attacks": "fgsm"}
    report = tfrobust.runs.evaluate_file(
        model=run / "model.keras", data=rows[rows.kind == "=1+1"], run_dir=tmp_path, **options
    )
    assert report.clean_accuracy > 0.9
    assert report.robust_accuracy == report.single_edit_accuracy == 0


def test_predict_finds_columns_by_name_and_attacks_only_when_asked(run, run_cli):
    create_rows()[["pay", "town", "age"]].to_csv("new.csv", index=False)
    line = f"predict --model={run}/model.keras --data=new.csv --out=out.csv"
    assert run_cli(line)[0] == 0
    assert list(pd.read_csv("out.csv"))[3:5] == ["score_<script>x</script>", "score_=1+1"]
    assert run_cli(f"{line} --attacks=quick")[0] == 0
    predictions = pd.read_csv("out.csv")
    assert np.mean(predictions.prediction.str.lstrip("'") == CLASS_NAMES) > 0.9
    assert "=1+1" not in set(predictions.prediction)
    assert (0 < predictions.robust.mean() < 1, predictions.trusted.all()) == (True, True)

    for column in ("reviewed", "score_by_reviewer"):
        predictions.assign(**{column: 1}).to_csv("out.csv", index=False)
        assert run_cli(line)[0] == 2
        assert column in pd.read_csv("out.csv")
    predictions.iloc[:, :3].join(create_rows()).to_csv("out.csv", index=False)
    assert run_cli(f"{line} --data=out.csv")[0] == 2
    assert "pay" in pd.read_csv("out.csv")
    create_rows()[["pay", "age"]].to_csv("new.csv", index=False)
    assert "'town'" in run_cli(f"predict --model={run}/model.keras --data=new.csv")[2]


def test_predict_refuses_a_false_positive_rate_that_it_would_ignore(run):
    options = {"attacked_class": "=1+1", "false_positive_rate": 0.05}
    with pytest.raises(tfrobust.InputError, match="--false_positive_rate has no effect"):
        tfrobust.predict(run / "model.keras", create_rows(), **options)


@pytest.mark.usefixtures("skip_extra_attacks")
def test_a_model_that_memorizes_its_subjects_is_reported_at_chance(tmp_path):
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame(rng.normal(size=(80, 30))).add_prefix("x")
    subjects = subjects.assign(patient_id=subjects.index, label=subjects.index % 2)
    rows = subjects.loc[subjects.index.repeat(5)].reset_index(drop=True)
    rows.iloc[:, :30] += rng.normal(0, 0.05, (400, 30))
    options = {"method": "supervised", "steps": 200, "attacks": "none", "run_dir": tmp_path}
    report = tfrobust.train(data=rows, epsilon=0.1, group_column="patient_id", **options)
    assert report.clean_accuracy < 0.6 < 0.9 < report.training["train"]["clean_accuracy"]
    assert not report.trusted
    assert any("fits its training examples" in warning for warning in report.warnings)


def test_the_saved_model_imputes_missing_numbers_as_predict_does(run):
    rows = pd.DataFrame({"age": [np.nan, 30], "pay": [6.5e4, np.nan], "town": "c"})
    vectors = np.float32([[np.nan, 0, 6.5e4, 0, 1], [30, 0, np.nan, 0, 1]])
    scores = keras.ops.softmax(keras.models.load_model(run / "model.keras")(vectors))
    expected = tfrobust.predict(run / "model.keras", rows).filter(like="score_")
    np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.usefixtures("skip_extra_attacks")
def test_copies_of_training_rows_are_excluded_and_a_leaked_test_set_is_not_trusted(tmp_path):
    rows = create_rows()[:150].rename(columns={"kind": "label"})
    others = create_rows(seed=1)[:100].rename(columns={"kind": "label"})
    test = pd.concat([rows[:4], others])
    report = tfrobust.train(data=rows, test=test, run_dir=tmp_path / "a", **SHORT)
    assert (report.examples, report.excluded_examples, report.trusted) == (100, 4, True)

    bookings = np.random.default_rng(0).choice(10**6, (2, 150), replace=False)
    data, test = (rows.assign(booking=numbers) for numbers in bookings)
    report = tfrobust.train(data=data, test=test, run_dir=tmp_path / "b", **SHORT)
    assert not report.trusted
    assert any("copy of a training example" in warning for warning in report.warnings)


@pytest.mark.parametrize(("method", "expected"), [("pgd", [0, 0, 1]), ("vat", [0, 1, 1])])
def test_the_network_ignores_what_is_constant_in_the_rows_that_it_trains_on(method, expected):
    rows = create_rows().assign(version=3, pooled=np.arange(200) // 190)
    data = rows[["version", "pooled", "pay", "kind"]]
    options = ExperimentOptions(data=data, label_column="kind", epsilon=0.1, method=method)
    plan = resolve_plan(options)
    x = plan.splits.test.x[:]
    logits = [plan.network(x + change).numpy() for change in 99 * np.eye(4, 3, dtype="f")]
    assert [(changed != logits[-1]).any() for changed in logits[:-1]] == expected


@pytest.mark.usefixtures("skip_extra_attacks")
def test_default_training_learns_a_rare_class(tmp_path):
    rng = np.random.default_rng(0)
    is_attack = rng.random(3000) < 0.03
    x = rng.normal(size=(3000, 4)) + 1.7 * np.outer(is_attack, [1, 1, 0, 0])
    options = {"steps": 300, "epsilon": 0.3, "radii": [], "attack_gammas": []}
    report = tfrobust.train(data=(x, is_attack), run_dir=tmp_path, **options)
    assert report.headline[0] == "balanced_robust_accuracy"
    assert report.balanced_robust_accuracy > 0.65  # The optimum is 0.78, and a constant has 0.5.
