import joblib
import numpy as np
import pandas as pd
import pytest

import tfrobust
from tfrobust import InputError
from tfrobust.models.boosters import wrap_booster
from tfrobust.models.tree_reader import read_trees

lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")


def create_rows(seed, class_count):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "unit price": np.where(rng.random(300) < 0.1, np.nan, rng.normal(size=300).round(3)),
            "city": rng.choice([" Oslo", "Oslo", "Zurich", "?"], 300),
            "code": rng.choice([20240101, 20240102, 7], 300),
        }
    )
    keys = (
        (frame["unit price"] > 0) + frame.city.isin(["Oslo", "?"]).astype(int) + (frame.code == 7)
    )
    return frame, keys % class_count


def fit_booster(library, x, y):
    if library == "lightgbm":
        options = {"min_child_samples": 2, "min_data_per_group": 2, "verbose": -1}
        return lightgbm.LGBMClassifier(n_estimators=8, n_jobs=1, **options).fit(x, y)
    return xgboost.XGBClassifier(n_estimators=8, n_jobs=1, enable_categorical=True).fit(x, y)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "name", ["lightgbm.txt", "lightgbm.pkl", "xgboost.json", "xgboost.ubj", "xgboost.pkl"]
)
def test_predictions_equal_the_boosters_own_with_native_categories(name, class_count, tmp_path):
    frame, y = create_rows(class_count, class_count)
    x, path = frame.astype({"city": "category", "code": "category"}), tmp_path / name
    model = fit_booster(path.stem, x, y)
    is_pickle = path.suffix == ".pkl"
    joblib.dump(model, path) if is_pickle else getattr(model, "booster_", model).save_model(path)
    subset = frame.city != " Oslo"  # The codes of the other categories must not shift.
    frame.assign(y=y)[subset].iloc[:, ::-1].to_csv(tmp_path / "rows.csv", index=False)
    result = tfrobust.predict(
        path, tmp_path / "rows.csv", trust_model_code=is_pickle, label_column="y"
    )
    np.testing.assert_allclose(
        result.filter(like="score_"), model.predict_proba(x[subset]), atol=1e-6
    )
    assert result.prediction.tolist() == model.predict(x[subset]).astype(str).tolist()


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_split_values_lie_on_both_sides_of_each_split(library):
    x = np.random.default_rng(0).normal(size=(300, 1))
    model = fit_booster(library, x, np.sin(5 * x[:, 0]) > 0)
    trees = read_trees(model)
    below, above = (
        values[(trees.features >= 0) & (abs(trees.thresholds) > 1e-30), None].astype(float)
        for values in trees.get_split_values()
    )
    find_leaves = getattr(model, "apply", None) or (lambda x: model.predict(x, pred_leaf=True))
    assert (find_leaves(below) != find_leaves(above)).any(1).all()


def test_a_booster_file_is_attacked_along_its_splits_and_categories(tmp_path):
    frame, y = create_rows(0, 2)
    fit_booster("xgboost", frame.astype({"city": "category"}), y).save_model(tmp_path / "b.json")
    data = frame.assign(label=np.array(["ok", "fraud"])[y])
    options = {
        "classes": "ok,fraud",
        "epsilon": 0.5,
        "frozen": "code",
        "radii": [],
        "examples": 100,
    }
    report = tfrobust.runs.evaluate_file(
        model=tmp_path / "b.json", data=data, run_dir=tmp_path / "run", **options
    )
    assert report.trusted, report.warnings
    assert report.clean_accuracy > 0.9
    assert report.robust_accuracy == pytest.approx(0.65, abs=0.1)
    assert report.single_edit_accuracy == 0


def test_a_regression_is_refused(tmp_path):
    xgboost.XGBRegressor(n_estimators=1).fit([[0], [1]], [0, 1]).save_model(tmp_path / "b.json")
    with pytest.raises(InputError, match="no class probabilities"):
        tfrobust.predict(tmp_path / "b.json", np.zeros((2, 1)))


def test_categories_that_xgboost_has_cut_short_are_refused():
    x = pd.DataFrame({"city": pd.Categorical(["Zürich", "zug"])})
    with pytest.raises(InputError, match="non-ASCII"):
        wrap_booster(fit_booster("xgboost", x, [0, 1]))
