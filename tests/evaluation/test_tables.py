"""Evaluation on rows, against exhaustive enumeration: edits, the audit, detectors and trees."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import ensemble, linear_model, neighbors, pipeline, preprocessing

import tfrobust
from tfrobust.evaluation import Report, predict_logits
from tfrobust.experiments.threat import resolve_threat
from tfrobust.modalities.tables import single_edit
from tfrobust.modalities.tables.adversarial_rows import build_changes_table
from tfrobust.modalities.tables.encoder import TableEncoder
from tfrobust.modalities.tables.modality import TableModality
from tfrobust.models.tree_reader import read_trees
from tfrobust.reporting.examples import build_examples_table
from tfrobust.reporting.text import format_headline, render_text
from tfrobust.threats import L0, L2, Linf
from tfrobust.threats.options import ThreatOptions
from tfrobust.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def evaluate(model, data, threat, *arguments, **options):
    options = {"radii": (), "gammas": (), "progress": False} | options
    return tfrobust.evaluate(model, data, threat, *arguments, **options)


def build_linear_model(weights, bias=0.0):
    model = keras.Sequential([keras.Input((len(weights),)), keras.layers.Dense(weights.shape[1])])
    model.set_weights([weights, np.broadcast_to(bias, weights.shape[1])])
    return model


def create_rows(count=200, feature_count=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, feature_count)).astype(np.float32)
    return x, (x[:, 0] * x[:, 1] + x[:, 2] + 0.3 * rng.normal(size=count) > 0).astype(int)


def test_edits_of_a_linear_model_equal_the_exact_worst_case():
    rng = np.random.default_rng(0)
    numbers = [rng.uniform(0, 1, 150), rng.integers(0, 4, 150), rng.uniform(0, 1, 150)]
    x = np.column_stack([*numbers, rng.normal(size=150), np.eye(3)[rng.integers(0, 3, 150)]])
    x = x.astype(np.float32)
    weights = rng.normal(size=(7, 3)) * np.c_[[1, 0.4, 1, 3, 0.5, 0.5, 0.5]]
    y = (x @ weights).argmax(1)
    threat = L0(
        2,
        bounds=(0, np.array([1, 3.5, 1, 0, 1, 1, 1])),
        scale=np.arange(7) != 3,
        integer=np.arange(7) == 1,
        increase_only=np.arange(7) == 2,
        categories=np.array([-1, -1, -1, -1, 0, 0, 0]),
    )
    edits = {"a": (0, [0, 1]), "b": (1, [0, 3]), "c": (2, [1]), "e": (slice(4, 7), np.eye(4, 3))}

    def find_flips(names):
        flip_mask = np.zeros(len(x), bool)
        for values in itertools.product(*(edits[name][1] for name in names)):
            edited = x.copy()
            for name, value in zip(names, values, strict=True):
                edited[:, edits[name][0]] = value
            flip_mask |= (edited @ weights).argmax(1) != y
        return flip_mask

    single = {name: find_flips([name]) for name in edits}
    single_mask = np.any(list(single.values()), 0)
    double_mask = single_mask | np.any([find_flips(p) for p in itertools.combinations(edits, 2)], 0)
    assert 0 < single_mask.sum() < double_mask.sum() < len(x)

    model = build_linear_model(weights)
    report = evaluate(model, (x, y), threat, radii=None, column_names=list("abcdeee"))
    assert report.trusted
    np.testing.assert_array_equal(report.verdicts.robust, ~double_mask)
    expected_curve = [1, 1 - single_mask.mean(), 1 - double_mask.mean()]
    assert [point["accuracy"] for point in report.radius_curve] == pytest.approx(expected_curve)
    assert report.single_edit_accuracy == pytest.approx(expected_curve[1])
    rates = {entry["column"]: entry["flip_rate"] for entry in report.column_sensitivity}
    assert rates == pytest.approx({name: mask.mean() for name, mask in single.items()})
    assert list(rates.values()) == sorted(rates.values(), reverse=True)
    x_adv = report.verdicts.x_adv
    assert threat.contains(x, x_adv, 2).all()
    np.testing.assert_array_equal(threat.count_edits(x, x_adv), 2 * double_mask - single_mask)
    for options, message in (
        ({"attacks": "fab-t"}, "does not apply to --norm=l0"),
        ({"radii": [1.5]}, "Under l0, radii"),
        ({"gammas": [1.0]}, "does not apply to edits"),
    ):
        with pytest.raises(InputError, match=message):
            evaluate(model, (x, y), threat, **options)


@pytest.mark.parametrize("ball", [Linf, L2])
def test_integer_and_one_sided_columns_of_a_linear_model_are_exact(ball):
    rng = np.random.default_rng(0)
    x, weights = rng.integers(-6, 7, (150, 4)).astype(np.float32), np.c_[[1.1, -0.73, 0.47, 0.9]]
    y = (x @ weights + 0.005 > 0)[:, 0].astype(int)
    threat = ball(2.5, bounds=None, integer=True, increase_only=np.arange(4) == 0)
    steps = np.array(list(itertools.product(range(3), *[range(-2, 3)] * 3)))
    flip_mask = (((x[:, None] + steps) @ weights + 0.005 > 0)[..., 0] != y[:, None]).astype(bool)
    norms = np.linalg.norm(steps, ball.order, 1)

    report = evaluate(build_linear_model(weights, 0.005), (x, y), threat, radii=[1.5])
    assert report.trusted
    assert len(report.radius_curve) == 3
    for point in report.radius_curve:
        expected = 1 - flip_mask[:, norms <= point["radius"]].any(1).mean()
        assert point["accuracy"] == pytest.approx(expected)
    assert threat.contains(x, report.verdicts.x_adv, 2.5).all()
    if ball is Linf:
        expected_counts = np.where(flip_mask, np.count_nonzero(steps, 1), 5).min(1) % 5
        np.testing.assert_array_equal((report.verdicts.x_adv != x).sum(1), expected_counts)


class Window:
    """Predicts 1 only where the column 1 is between 0.55 and 0.6."""

    def predict_proba(self, x):
        probabilities = 1 / (1 + np.square((x[:, 1] - 0.575) / 0.025))
        return np.stack([1 - probabilities, probabilities], 1)


@pytest.mark.parametrize("max_cost", [single_edit._MAX_COST, 1e6])
def test_the_audit_finds_interior_values_and_names_immovable_columns(max_cost, monkeypatch):
    monkeypatch.setattr(single_edit, "_MAX_COST", max_cost)
    index = np.arange(120)
    frame = pd.DataFrame({"frozen": index, "share": index % 3 / 2, "flag": index % 2})
    threat = Linf(0.01, bounds=None, scale=[0, 1, 1])
    report = evaluate(Window(), (frame, np.zeros(120, int)), threat, "fgsm", self_check=False)
    assert (report.robust_accuracy, report.single_edit_accuracy) == (1, 0)
    assert report.single_edit_examples == (120 if max_cost > 1e6 else 37)
    assert report.column_sensitivity == [
        {"column": "share", "flip_rate": 1},
        {"column": "flag", "flip_rate": 0},
    ]
    assert report.immovable_columns == ["flag"]
    assert "--norm=l0 --epsilon=1 --mutable_columns=share\n" in render_text(report)


class LinearEstimator:
    """Predicts 1 where `x @ weights + bias` is positive, and counts its queries."""

    def __init__(self, weights, bias=0.0):
        self.weights, self.bias, self.query_count = np.asarray(weights), bias, 0

    def predict_proba(self, x):
        self.query_count += len(x)
        probabilities = special.expit(x @ self.weights + self.bias)
        return np.stack([1 - probabilities, probabilities], 1)


def evaluate_table(model, frame, label, **options):
    """Resolves the threat `options` on the whole `frame`, and scores its first rows."""
    table = TableEncoder.fit([frame], [])
    config = resolve_threat(ThreatOptions(**options), TableModality(table))
    data = table.encode(frame[:3]), np.full(3, label)
    audit_options = {"analyses": TableModality(table).list_analyses(config.options)}
    report = evaluate(model, data, config.ball, "fgsm", self_check=False, **audit_options)
    return report, build_changes_table(report.verdicts, range(3), table)


@pytest.mark.parametrize(
    ("name", "weights", "bias"), [("amount", [0, -2, 0, 0], 1), ("shop", [0, 0, 2, 2], -1)]
)
def test_an_emptied_cell_is_an_edit(name, weights, bias):
    frame = pd.DataFrame({"amount": [0.1, 7.3, 2.9, None], "shop": list("abab")})
    model = LinearEstimator(weights, bias)
    report, changes = evaluate_table(model, frame, 1, norm="l0", epsilon=1)
    assert (report.clean_accuracy, report.robust_accuracy, report.single_edit_accuracy) == (1, 0, 0)
    assert changes[["column", "adversarial"]].to_numpy().tolist() == [[name, ""]] * 3
    report, _ = evaluate_table(model, frame, 1, norm="linf", epsilon=0.1)
    assert (report.robust_accuracy, report.single_edit_accuracy) == (1, 0)
    assert report.column_sensitivity[0] == {"column": name, "flip_rate": 1}


@pytest.mark.parametrize("norm", ["linf", "l0"])
def test_the_audit_names_a_constant_column_that_the_model_reads(norm):
    frame = pd.DataFrame({"share": [0, 0, 0, 0.7], "read": 0, "ignored": 0})
    report, _ = evaluate_table(LinearEstimator([0.1, 2, 0], 1), frame, 1, norm=norm, epsilon=1)
    assert (report.robust_accuracy, report.single_edit_accuracy) == (1, 0)
    assert report.immovable_columns == ["read"]


@pytest.mark.parametrize(("bounds", "expected"), [((0, 9), 0), ((0, np.inf), 0), (None, 1)])
def test_the_audit_prefers_finite_bounds_to_the_scored_rows(bounds, expected):
    data = np.linspace(7, 8, 10)[:, None], np.ones(10, int)
    report = evaluate(
        LinearEstimator([1], -5), data, Linf(0.1, bounds=bounds), "fgsm", self_check=False
    )
    assert report.single_edit_accuracy == expected
    assert ("range in the scored rows" in format_headline(report)) == (bounds != (0, 9))


@pytest.mark.parametrize("max_cost", [1e5, 1e7])
def test_the_audit_of_a_wide_table_stays_within_its_cost(max_cost, monkeypatch):
    monkeypatch.setattr(single_edit, "_MAX_COST", max_cost)
    x, model = create_rows(50, 300)[0], LinearEstimator(np.full(300, 0.01), 5)
    query_counts, reports = [], []
    for edit_threat in (False, True):
        options = {"self_check": False, "edit_threat": edit_threat}
        reports.append(evaluate(model, (x, [1] * 50), Linf(0.1, bounds=None), "fgsm", **options))
        query_counts.append(model.query_count - sum(query_counts))
    assert query_counts[1] - query_counts[0] <= max_cost / (300 + single_edit._QUERY_OVERHEAD)
    if max_cost < 1e7:
        assert reports[1].single_edit_accuracy is None
    else:
        assert reports[1].single_edit_examples == 27
        assert reports[1].intervals["single_edit_accuracy"] == pytest.approx([0.025 ** (1 / 27), 1])


@pytest.mark.parametrize("max_cost", [single_edit._MAX_COST, 1e6])
def test_the_audit_is_balanced_where_the_headline_is(max_cost, monkeypatch):
    monkeypatch.setattr(single_edit, "_MAX_COST", max_cost)
    y = np.arange(1000) < 10
    x = np.float32(np.outer(y, [1, 1]))  # One edit hides the rare class, and none imitates it.
    report = evaluate(
        LinearEstimator([1, 1], -1.5), (x, y.astype(int)), Linf(0.01), "fgsm", self_check=False
    )
    assert report.headline == ("balanced_robust_accuracy", 1)
    assert report.single_edit_accuracy == pytest.approx(0.99)
    assert report.balanced_single_edit_accuracy == pytest.approx(0.5)
    assert report.column_sensitivity[0]["flip_rate"] == pytest.approx(0.01)
    low, high = report.intervals["balanced_single_edit_accuracy"]
    assert 0.4 < low < 0.5 < high < 0.7
    assert "balanced accuracy is 50.0%" in format_headline(report)


def test_a_detector_is_attacked_on_one_class_and_its_curve_is_exact(tmp_path):
    x, _ = create_rows(400)
    weights = np.c_[[1.0, -0.5, 0.25, 0.0]]
    scores = (x @ weights)[:, 0] - 1
    is_fraud = scores + x[:, 3] / 2 > 0
    data, classes = (x, np.where(is_fraud, "fraud", "ok")), ["ok", "fraud"]
    model, threat = build_linear_model(weights, -1), Linf(0.2, bounds=None)
    report = evaluate(model, data, threat, classes=classes, attacked_class="fraud")

    lowest_scores = scores[is_fraud] - 0.2 * 1.75
    assert report.trusted
    assert report.robust_accuracy is report.balanced_robust_accuracy is None
    assert report.headline == ("robust_recall", pytest.approx(np.mean(lowest_scores > 0)))
    assert report.recall == pytest.approx(np.mean(scores[is_fraud] > 0))
    assert report.false_positive_rate == pytest.approx(np.mean(scores[~is_fraud] > 0))
    for metric in ("recall", "robust_recall", "false_positive_rate"):
        assert report.intervals[metric][0] < getattr(report, metric) < report.intervals[metric][1]
    assert len(report.detection_curve) == 7
    for point in report.detection_curve:
        threshold = np.sort(scores[~is_fraud])[::-1][
            int(point["false_positive_rate"] * np.sum(~is_fraud))
        ]
        assert point["recall"] == pytest.approx(np.mean(scores[is_fraud] > threshold))
        assert point["robust_recall"] == pytest.approx(np.mean(lowest_scores > threshold))
    np.testing.assert_array_equal(build_examples_table(report, range(400)).robust.isna(), ~is_fraud)
    np.testing.assert_array_equal(report.verdicts.x_adv[~is_fraud], x[~is_fraud])
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report

    negatives = x[~is_fraud], data[1][~is_fraud]
    report = evaluate(model, negatives, threat, classes=classes, attacked_class="fraud")
    assert not report.trusted
    assert report.robust_recall is None
    assert "No example has the class fraud" in render_text(report)
    with pytest.raises(InputError, match="fraud"):
        evaluate(model, data, threat, classes=classes, attacked_class="frod")


def test_a_detector_of_images(trained_network, digits):
    data = digits[0][:200], digits[1][:200]
    report = evaluate(trained_network, data, Linf(0.1), attacked_class=3)
    assert report.attacked_examples == np.sum(data[1] == 3)
    assert report.robust_recall < report.recall
    assert report.single_edit_accuracy is None
    logits = trained_network(data[0]).numpy()
    scores = logits[:, 3] - np.delete(logits, 3, 1).max(1)
    negative_scores = np.sort(scores[data[1] != 3])[::-1]
    for point in report.detection_curve:
        threshold = negative_scores[int(point["false_positive_rate"] * len(negative_scores))]
        assert point["recall"] == pytest.approx(np.mean(scores[data[1] == 3] > threshold))
    strictest, *_, loosest = report.detection_curve
    assert strictest["robust_recall"] < strictest["recall"]
    assert strictest["robust_recall"] < loosest["robust_recall"]
    assert set(data[1][list(report.verdicts.adversarial_examples)]) == {3}


def enumerate_robust_mask(forest, x, y, threat):
    """Classifies the nearest point of every cell of the forest's thresholds within the threat."""
    trees, robust = [member.tree_ for member in forest.estimators_], []
    for row, label in zip(x, y, strict=True):
        axes = []
        for index, value in enumerate(row):
            cuts = np.unique(np.concatenate([t.threshold[t.feature == index] for t in trees]))
            values = np.append(cuts + 1e-6 * np.sign(cuts - value), value)
            axes.append(values[(np.abs(values - value) <= threat.epsilon) | (threat.order == 0)])
        points = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(row))
        points = points[np.linalg.norm(points - row, threat.order, 1) <= threat.epsilon]
        robust.append((forest.predict(points) == label).all())
    return np.array(robust)


@pytest.mark.parametrize("threat", [Linf(0.3, bounds=None), L2(0.4, bounds=None)])
def test_a_small_forest_is_within_a_point_of_the_exact_answer(threat):
    forest = ensemble.RandomForestClassifier(7, max_depth=5, random_state=0)
    forest.fit(*create_rows(seed=1))
    x, y = create_rows()
    report = evaluate(forest, (x, y), threat)
    expected = enumerate_robust_mask(forest, x, y, threat)
    assert report.trusted
    assert 0.1 < expected.mean() <= report.robust_accuracy <= expected.mean() + 0.01
    assert threat.contains(x, report.verdicts.x_adv, threat.epsilon).all()
    np.testing.assert_array_equal(
        forest.predict(report.verdicts.x_adv) == y, report.verdicts.robust
    )


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.GradientBoostingClassifier(n_estimators=3),
        ensemble.HistGradientBoostingClassifier(max_iter=3),
        ensemble.BaggingClassifier(n_estimators=3, max_features=2, random_state=0),
        pipeline.make_pipeline(preprocessing.MinMaxScaler(), ensemble.ExtraTreesClassifier(3)),
    ],
)
def test_the_trees_that_are_read_determine_the_probabilities(estimator):
    trees = read_trees(estimator.fit(*create_rows(40)))
    x = create_rows(2000, seed=1)[0]
    nodes = np.tile(trees.roots, (len(x), 1))
    while (is_split := trees.features[nodes] >= 0).any():
        is_above = np.take_along_axis(x, trees.features[nodes], 1) > trees.thresholds[nodes]
        nodes = np.where(is_split, trees.children[nodes, is_above.astype(int)], nodes)
    probabilities = pd.Series(estimator.predict_proba(x)[:, 0]).groupby(list(nodes.T))
    assert probabilities.size().max() > 1
    assert probabilities.nunique().max() == 1


def test_a_smooth_estimator_is_exact_under_l2_and_keeps_its_names():
    x, y = create_rows(feature_count=12)
    frame, labels = pd.DataFrame(x).add_prefix("c"), np.array(["yes", "no"])[y]
    model, threat = linear_model.LogisticRegression().fit(frame, labels), L2(0.5, bounds=None)
    distances = model.decision_function(frame) * (1 - 2 * y) / np.linalg.norm(model.coef_)
    report = evaluate(model, (frame, labels), threat)
    assert report.trusted
    np.testing.assert_array_equal(report.verdicts.robust, distances > 0.5)
    assert report.column_sensitivity[0]["column"] == "c2"
    logits, classes = predict_logits(model, x, threat, None)
    np.testing.assert_array_equal(np.array(classes)[logits.argmax(1)], model.predict(frame))
    with pytest.raises(InputError, match="feature_names_in_"):
        evaluate(model, (frame[frame.columns[::-1]], labels), threat)
    with pytest.raises(InputError, match="predict_proba fails"):
        evaluate(model, (x[:, :3], labels), threat)


def test_flat_probabilities_are_not_trusted():
    x, y = create_rows(60)
    threat = Linf(0.05, bounds=None)
    report = evaluate(
        neighbors.KNeighborsClassifier(1).fit(x, y), (x, y), threat, edit_threat=False
    )
    assert not report.trusted
    assert "no direction" in report.warnings[0]


@pytest.mark.usefixtures("skip_validation_attack")
def test_adversarial_csv_has_valid_edits_in_the_tables_units(run_cli, tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "amount": np.where(rng.random(300) < 0.1, np.nan, rng.normal(size=300).round(2)),
            "items": rng.integers(0, 6, 300),
            "country": rng.choice(["de", "fr", "us"], 300),
        }
    )
    is_fraud = rows.amount.fillna(0) + 2 * (rows.country == "us") - rows["items"] / 2 > 0
    rows.assign(kind=np.where(is_fraud, "fraud", "ok")).to_csv("rows.csv", index=False)
    status, stdout, stderr = run_cli(
        "train --data=rows.csv --label_column=kind --attacked_class=fraud --norm=l0 --epsilon=1 "
        "--false_positive_rate=0.1 --integer_columns=items --increase_only=items --frozen=amount "
        "--method=supervised --steps=150 --run_dir=run --min_robust_accuracy=1"
    )
    assert status == 1
    assert "robust recall is" in stderr
    assert "stayed detected" in stdout
    changes = pd.read_csv("run/adversarial.csv", dtype=str, keep_default_na=False)
    examples = pd.read_csv("run/examples.csv", dtype=str)
    broken = examples[(examples.prediction == "fraud") & (examples.robust == "0")]
    assert len(broken)
    assert changes.input.tolist() == broken.input.tolist()
    offset = int(pd.read_csv("run/split.csv").input.min())
    edited = rows.astype(str).iloc[changes.input.astype(int) - offset].reset_index(drop=True)
    for index, (_, column, original, adversarial) in changes.iterrows():
        assert edited.loc[index, column] == original
        assert adversarial in {"de", "fr", "us", ""} or int(original) < int(adversarial) <= 5
        edited.loc[index, column] = adversarial
    edited.to_csv("edited.csv", index=False)
    assert set(tfrobust.predict("run/model.keras", "edited.csv").prediction) == {"ok"}
    assert "Single edits" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize(("has_interior_flips", "expected_count"), [(False, 2), (True, 32)])
def test_the_audit_scans_coarsely_only_where_the_pilot_allows_it(
    has_interior_flips, expected_count, monkeypatch
):
    def compute_logit(x):  # A narrow peak near 0.5 flips rows, and neither end of its range does.
        peak = 4 * has_interior_flips * keras.ops.relu(1 - 30 * abs(x[:, 2:3] - 0.5))
        return 1.5 - x[:, :1] - x[:, 1:2] - peak

    x = np.random.default_rng(0).random((500, 3), np.float32) * np.float32([0.7, 0.7, 0.3])
    scan_rows, value_counts = single_edit._scan_rows, []

    def record_count(runner, threat, indices, value_count, is_coarse):
        value_counts.append(value_count)
        return scan_rows(runner, threat, indices, value_count, is_coarse)

    monkeypatch.setattr(single_edit, "_scan_rows", record_count)
    data = x, np.ones(len(x), int)
    report = tfrobust.evaluate(compute_logit, data, Linf(0.01), "fgsm", radii=(), self_check=False)
    expected = 0 if has_interior_flips else np.mean(x[:, :2].max(1) < 0.5)
    assert report.single_edit_accuracy == pytest.approx(expected)
    assert value_counts[-1] == expected_count
