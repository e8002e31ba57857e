"""Models that tfrobust did not train: the estimator that is audited, and the threat's units."""

import types
from pathlib import Path

import joblib
import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import (
    compose,
    datasets,
    ensemble,
    impute,
    linear_model,
    model_selection,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

import tfrobust
from tfrobust import InputError
from tfrobust.commands.evaluate import EvaluateOptions
from tfrobust.data.schema import Schema
from tfrobust.evaluation import predict_logits
from tfrobust.experiments import stored_model
from tfrobust.experiments.threat import resolve_threat
from tfrobust.models.tree_reader import read_trees
from tfrobust.runs.model_file import StoredModel, save_model
from tfrobust.threats import Linf

FILES = {"model": "model.joblib", "trust_model_code": True, "data": "rows.csv", "label_column": "y"}
NO_THREAT = Linf(0.0, bounds=None)
SPELLINGS = ["a", " a", "A", "a.", "?", "na", "None", "NA", "b c", ""]


@pytest.fixture(autouse=True)
def _enter_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(estimator, x, y):
    joblib.dump(estimator.fit(x, y), "model.joblib")
    pd.DataFrame(x).assign(y=y).to_csv("rows.csv", index=False)
    return estimator


def evaluate_file(**options):
    return tfrobust.runs.evaluate_file(**FILES | {"radii": []} | options)


def load_inputs(**keywords):
    options = EvaluateOptions(**FILES | {"norm": "linf"} | keywords)
    model = stored_model.load_classifier(options)
    return options, model, stored_model.load_model_inputs(options, model, for_evaluation=True)


def load_threat(**keywords):
    options, _, examples = load_inputs(**keywords)
    ball = resolve_threat(options, examples.modality).ball
    audits = examples.modality.list_analyses(options)
    return types.SimpleNamespace(ball=ball, edit_threat=audits[0].edit_threat if audits else None)


def encode_columns(names, classifier, handle_unknown="ignore", remainder="passthrough"):
    encoder = preprocessing.OneHotEncoder(handle_unknown=handle_unknown, sparse_output=False)
    transformer = compose.make_column_transformer((encoder, names), remainder=remainder)
    return make_pipeline(transformer, classifier)


def create_shifted_rows(row_count=200, class_count=2):
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    return np.float32(rng.normal(size=(row_count, 3)) + 1.5 * np.eye(3)[y]), y


class WeightedClassifier:
    """Predicts the class with the largest weighted probability."""

    def fit(self, x, y):
        self.model = linear_model.LogisticRegression().fit(x, y)
        self.classes_ = self.model.classes_
        return self

    def predict_proba(self, x):
        return self.model.predict_proba(x)

    def predict(self, x):
        return self.classes_[(self.predict_proba(x) * [1, 8, 0.2][: len(self.classes_)]).argmax(1)]


class RuleClassifier(WeightedClassifier):
    def predict(self, x):
        return np.where(x[:, 2] > 1, 1, self.model.predict(x))


@pytest.mark.parametrize("seed", range(8))
def test_predictions_equal_those_of_an_estimator_fitted_on_read_csv(seed):
    rng = np.random.default_rng(seed)
    columns = {
        "text": rng.choice(SPELLINGS, 240),
        "code": rng.choice([20240101, 20240102, 20240103], 240),
        "flag": rng.random(240) < 0.5,
        "zip": rng.choice(["01234", "1234", "20000"], 240),
        "amount": np.where(rng.random(240) < 0.1, np.nan, rng.integers(999, size=240) / 1000),
        "name": [f"person {index}" for index in range(240)],
    }
    classes = [[-1, 1], [False, True], ["no", "yes"], [0, 1, 2]][seed % 4]
    keys = sum(pd.factorize(columns[name])[0] for name in ("text", "code", "flag", "zip"))
    y = np.array(classes)[(keys + (columns["amount"] > 0.5)) % len(classes)]
    separator = ",;"[seed % 2]
    pd.DataFrame(columns).assign(y=y).to_csv("rows.csv", index=False, sep=separator)
    x = pd.read_csv("rows.csv", sep=separator, dtype={"zip": str}).drop(columns="y")
    encoder = preprocessing.OneHotEncoder(handle_unknown=["error", "ignore"][seed // 4])
    transformer = compose.make_column_transformer(
        (encoder, ["text", "code", "zip"]),
        (impute.SimpleImputer(), ["amount"]),
        ("passthrough", ["flag"]),
        sparse_threshold=0,
    )
    classifier = [
        ensemble.HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=2),
        model_selection.FixedThresholdClassifier(linear_model.LogisticRegression(), threshold=0.55),
        tree.DecisionTreeClassifier(random_state=0),
        linear_model.LogisticRegression(),
    ][seed % 4]
    estimator = make_pipeline(transformer, classifier).fit(x, y)
    joblib.dump(estimator, "model.joblib")

    predictions, expected = tfrobust.predict(**FILES), estimator.predict(x).astype(str).tolist()
    assert predictions.prediction.tolist() == expected
    np.testing.assert_array_equal(predictions.filter(like="score_"), estimator.predict_proba(x))
    _, model, examples = load_inputs()
    assert examples.labels.tolist() == y.astype(str).tolist()
    pd.testing.assert_frame_equal(
        model.network.decode_inputs(examples.x[:]).iloc[:, :5], x.iloc[:, :5]
    )
    logits, names = predict_logits(model.network, examples.x, NO_THREAT, model.schema.classes)
    assert np.array(names)[logits.argmax(1)].tolist() == expected


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("estimator", "class_count"),
    [
        (model_selection.TunedThresholdClassifierCV(tree.DecisionTreeClassifier(max_depth=2)), 2),
        (svm.SVC(probability=True, class_weight={0: 9}, random_state=0), 2),
        (svm.SVC(probability=True, decision_function_shape="ovo", random_state=0), 3),
        (WeightedClassifier(), 3),
        (RuleClassifier(), 2),
    ],
)
def test_the_logits_follow_predict(estimator, class_count):
    x, y = create_shifted_rows(class_count=class_count)
    logits, _ = predict_logits(estimator.fit(x, y), x, NO_THREAT, None)
    np.testing.assert_array_equal(logits.argmax(1), estimator.predict(x))
    report = tfrobust.evaluate(estimator, (x, y), NO_THREAT, "none", progress=False)
    has_warning = any("no threshold on" in warning for warning in report.warnings)
    assert has_warning == isinstance(estimator, RuleClassifier)


def test_attacks_reach_the_threshold_of_predict():
    x, y = create_shifted_rows()
    model = model_selection.FixedThresholdClassifier(
        linear_model.LogisticRegression(), threshold=0.9
    ).fit(x, y)
    threat = Linf(0.3, bounds=None)
    report = tfrobust.evaluate(model, (x, y), threat, radii=(), edit_threat=False, progress=False)
    worst = x - 0.3 * np.outer(2 * y - 1, np.sign(model.estimator_.coef_))
    assert report.trusted
    np.testing.assert_array_equal(report.verdicts.robust, model.predict(worst) == y)
    margins = np.diff(predict_logits(model, x, threat, None)[0])[:, 0]
    np.testing.assert_allclose(margins, model.decision_function(x) - np.log(9), atol=0.05)


def test_a_saturated_logistic_regression_gets_its_exact_figure():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = np.float32(preprocessing.scale(x))
    model = linear_model.LogisticRegression(C=1e4, max_iter=2000).fit(x[::2], y[::2])
    x, y, threat = x[1::4], y[1::4], Linf(0.2, bounds=None)
    report = tfrobust.evaluate(model, (x, y), threat, radii=(), edit_threat=False, progress=False)
    margins = (2 * y - 1) * model.decision_function(x)
    assert report.trusted
    assert (model.predict_proba(x) == 0).any()
    np.testing.assert_array_equal(report.verdicts.robust, margins > 0.2 * np.abs(model.coef_).sum())


def test_split_values_lie_on_both_sides_of_each_split_after_a_scaler():
    x, y = create_shifted_rows()
    x = np.float64(x) * 7 + 0.3
    estimator = make_pipeline(preprocessing.StandardScaler(), tree.DecisionTreeClassifier())
    trees = read_trees(estimator.fit(x, y))
    nodes = np.flatnonzero(trees.features >= 0)
    for is_above, values in enumerate(trees.get_split_values()):
        scaled = estimator[0].transform(np.float64(values[nodes, None]).repeat(3, 1))
        scaled = np.float32(scaled[np.arange(len(nodes)), trees.features[nodes]])
        assert ((scaled > estimator[1].tree_.threshold[nodes]) == is_above).all()


def test_an_estimator_fitted_on_an_array_gets_missing_values():
    x, y = create_shifted_rows()
    x = np.where(x > 2, np.nan, np.float64(x).round(2))
    estimator = ensemble.RandomForestClassifier(3, random_state=0).fit(x, y)
    joblib.dump(estimator, "model.joblib")
    pd.DataFrame(x, columns=list("abc")).assign(y=y).to_csv("rows.csv", index=False)
    assert evaluate_file(epsilon=0.1, attacks="none").clean_accuracy == estimator.score(x, y)


@pytest.mark.parametrize("handle_unknown", ["error", "ignore"])
def test_only_cells_that_the_estimator_accepts_are_successful_edits(handle_unknown):
    """Only an unknown code, or an empty cell, makes the tree predict `ok` for fraud."""
    x = pd.DataFrame({"code": np.tile([1, 2], 20), "shop": np.repeat(["a", "b"], 20)})
    y = np.where(x.shop == "a", "fraud", "ok")
    estimator = write_files(encode_columns(["code", "shop"], CodeCounter(), handle_unknown), x, y)
    assert (estimator.predict(x) == y).all()
    report = evaluate_file(norm="l0", epsilon=1, frozen="shop", run_dir="run")
    assert report.robust_accuracy == (1 if handle_unknown == "error" else 0.5)
    assert report.single_edit_accuracy == report.robust_accuracy
    if handle_unknown == "error":
        evaluate_file(norm="l0", epsilon=1, run_dir="both")
        assert set(pd.read_csv("both/adversarial.csv").adversarial) == {"a", "b"}


class CodeCounter(tree.DecisionTreeClassifier):
    """Predicts `ok` if the first two one-hot features are both zero."""

    def predict_proba(self, x):
        is_fraud = x[:, :2].any(1) & (x[:, 2] == 1)
        return np.float64(np.stack([is_fraud, ~is_fraud], 1))

    def predict(self, x):
        return self.classes_[self.predict_proba(x).argmax(1)]


def test_a_file_without_a_header_keeps_its_spellings():
    Path("rows.csv").write_text("".join(f"{i}, {'?ab'[i % 3]}, {i % 3}\n" for i in range(12)))
    x = pd.read_csv("rows.csv", header=None)
    estimator = encode_columns([1], tree.DecisionTreeClassifier(), remainder="drop")
    joblib.dump(estimator.fit(x[[0, 1]], x[2]), "model.joblib")
    predictions = tfrobust.predict(**FILES | {"label_column": "2"}, header=False)
    assert predictions.prediction.tolist() == x[2].astype(str).tolist()


def test_categories_of_a_data_frame_and_of_the_reference_are_edits():
    x = pd.DataFrame({"shop": pd.Categorical(["a", "b", "c", None] * 10), "size": np.arange(40)})
    y = np.int64(x.shop == "a")
    estimator = ensemble.HistGradientBoostingClassifier(min_samples_leaf=2, max_iter=9).fit(x, y)
    joblib.dump(estimator, "model.joblib")
    predictions = tfrobust.predict(**FILES | {"data": x, "label_column": None})
    np.testing.assert_array_equal(predictions.score_1, estimator.predict_proba(x)[:, 1])
    rows = x.assign(y=y).astype({"shop": str})
    for data in (x.assign(y=y), rows[::4]):
        _, model, examples = load_inputs(data=data, reference_data=rows)
        assert examples.modality.table.columns[0].categories[-3:] == ["a", "b", "c"]
        expected = estimator.predict_proba(x.loc[data.index])
        np.testing.assert_array_equal(model.network.predict_proba(examples.x[:]), expected)


def test_an_empty_cell_is_an_edit_only_if_the_estimator_accepts_it():
    x = pd.DataFrame({"imputed": np.arange(40.0), "required": np.arange(40.0)})
    transformer = compose.make_column_transformer(
        (impute.SimpleImputer(), ["imputed"]), remainder="passthrough"
    )
    write_files(make_pipeline(transformer, linear_model.LogisticRegression()), x, x.imputed > 19)
    assert load_inputs()[2].modality.table.features == ["imputed", "imputed is missing", "required"]


def write_fraud_files():
    rng = np.random.default_rng(0)
    y = np.tile(["fraud", "ok"], 40)
    amounts = np.where(y == "fraud", 900, 100) + rng.uniform(-50, 50, 80)
    x = pd.DataFrame({"amount": amounts.round(2), "age": rng.normal(40, 9, 80).round(2)})
    write_files(tree.DecisionTreeClassifier(), x, y)
    x.assign(y=y)[::2].to_csv("fraud.csv", index=False)
    layers = [keras.Input((2,)), keras.layers.Dense(2)]
    network = keras.Sequential(layers)
    network.set_weights([np.array([[1.0, 0], [0, 0]]), np.array([0, 500.0])])
    network.save("model.keras")
    return x.assign(y=y)


@pytest.mark.parametrize("model", ["model.joblib", "model.keras"])
@pytest.mark.parametrize("threat", [{"epsilon": 1.2}, {"epsilon": 1, "norm": "l0"}])
def test_the_threat_does_not_depend_on_the_scored_rows(model, threat):
    rows, options = write_fraud_files(), {"model": model, "classes": "fraud,ok", **threat}
    expected = load_threat(**options)
    actual = load_threat(**options, data="fraud.csv", reference_data="rows.csv")
    np.testing.assert_equal(actual.ball.limits, expected.ball.limits)
    np.testing.assert_equal(actual.edit_threat.limits, expected.edit_threat.limits)
    for data, reason in [
        ("fraud.csv", "only 1 of the model's 2 classes"),
        (rows[:10], "fewer than 30 rows"),
        (rows[::2].assign(y=None), "predicts one class"),
        (rows.assign(age=40), "only one value in 'age'"),
    ]:
        with pytest.raises(InputError, match=f"{reason}.*--reference_data"):
            load_threat(**options, data=data)


def test_explicit_units_need_no_reference_and_give_no_audit_range():
    write_fraud_files()
    assert load_threat(data="fraud.csv", epsilon=5, epsilon_unit="raw").edit_threat is None
    assert load_threat(data="fraud.csv", epsilon="amount=5,age=1").edit_threat is None
    for threat in ({"epsilon": "amount=5"}, {"epsilon": 1, "norm": "l0"}):
        threat = load_threat(data="fraud.csv", bounds="amount=0:1000", frozen="age", **threat)
        assert [limit[0] for limit in threat.edit_threat.limits[:2]] == [0, 1000]


def test_the_report_names_the_units_and_their_source():
    rows = write_fraud_files()
    options = {"data": "fraud.csv", "reference_data": "rows.csv", "epsilon": 1.2}
    report = evaluate_file(**options, attacked_class="fraud", examples=10, run_dir="run")
    assert (report.robust_recall, report.single_edit_accuracy) == (0, 0)
    radius, low = 1.2 * rows.amount.std(ddof=0), rows.amount.min()
    expected = f"80 rows of --reference_data: amount ±{radius:.4g} (range {low:g} to"
    assert any(expected in warning for warning in report.warnings)
    assert not tfrobust.predict(**FILES | options).robust.any()
    assert f"--reference_data={Path.cwd() / 'rows.csv'}" in Path("run/flags.cfg").read_text("utf-8")
    rows[:40].to_csv("rows.csv", index=False)
    with pytest.raises(InputError, match="the data changed"):
        evaluate_file(**options, attacked_class="fraud", examples=10, run_dir="run")
    report = evaluate_file(data="fraud.csv", epsilon=5, epsilon_unit="raw", attacks="fgsm")
    assert report.single_edit_accuracy is None


def test_reference_data_is_refused_where_it_would_be_ignored():
    write_fraud_files()
    schema = Schema(["fraud", "ok"], load_inputs(model="model.keras")[2].modality)
    save_model(Path("own.keras"), StoredModel(keras.saving.load_model("model.keras"), schema))
    with pytest.raises(InputError, match="Remove --reference_data"):
        load_inputs(model="own.keras", reference_data="rows.csv")
    images = np.zeros((4, 2, 2, 1), np.float32), np.arange(4) % 2
    with pytest.raises(InputError, match="for tables only"):
        load_inputs(model="model.keras", data=images, reference_data="rows.csv")
