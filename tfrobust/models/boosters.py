"""LightGBM and XGBoost models, with their native categories and their own files."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from tfrobust.models.formats import ModelFormat, import_extra
from tfrobust.models.trees import Trees, concatenate_trees, create_tree
from tfrobust.utils.errors import InputError


def _create_tree(
    features: Any, thresholds: Any, left: Any, right: Any, is_categorical: np.ndarray
) -> Trees:
    """No threshold describes a split on categories, so its children become further roots."""
    left, right = np.asarray(left), np.asarray(right)
    tree = create_tree(np.asarray(features), thresholds, np.where(is_categorical, 0, left), right)
    return tree._replace(roots=np.concatenate([[0], left[is_categorical], right[is_categorical]]))


class Booster:
    """A model of either library, with scikit-learn's interface.

    Attributes:
        named_categories: The categories of each column that needs the dtype `category`.
    """

    named_categories: dict[str, list[object]]
    classes_: np.ndarray

    def __init__(self, model: Any, names: list[str] | None, class_count: int) -> None:
        self.model, self.classes_ = model, getattr(model, "classes_", np.arange(class_count))
        if names is not None:
            self.feature_names_in_ = np.array(names, object)

    def _convert_inputs(self, x: Any) -> Any:
        if not isinstance(x, pd.DataFrame):
            return x
        x = x.set_axis(getattr(self, "feature_names_in_", x.columns), axis=1)
        for name, categories in self.named_categories.items():
            codes = pd.Index(categories).get_indexer(x[name])  # Any other value is a missing one.
            x[name] = pd.Categorical.from_codes(codes, categories)
        return x

    def _predict_natively(self, x: Any) -> np.ndarray:
        raise NotImplementedError

    def predict_proba(self, x: Any) -> np.ndarray:
        predict = getattr(self.model, "predict_proba", self._predict_natively)
        scores = np.asarray(predict(self._convert_inputs(x)), float)
        return scores if scores.ndim == 2 else np.stack([1 - scores, scores], 1)

    def read_trees(self) -> Trees | None:
        raise NotImplementedError


def _require_classifier(objective: str, names: tuple[str, ...]) -> None:
    if not objective.startswith(names):
        raise InputError(
            f"The booster has the objective {objective!r}, and gives no class probabilities. "
            f"Train it with {' or '.join(names)}."
        )


class _LightGbm(Booster):
    def __init__(self, model: Any) -> None:
        self._booster = booster = getattr(model, "booster_", model)
        names, text = booster.feature_name(), booster.model_to_string(num_iteration=1)
        if not hasattr(model, "predict_proba"):
            objective = re.findall(r"^objective=(\S*)", text, re.MULTILINE) or ["custom"]
            _require_classifier(objective[0], ("binary", "multiclass", "cross_entropy"))
        has_names = names != [f"Column_{index}" for index in range(len(names))]
        class_count = max(booster.num_model_per_iteration(), 2)
        super().__init__(model, names if has_names else None, class_count)
        indices = re.findall(r"\d+", "".join(re.findall(r"\[categorical_feature: (.*)]", text)))
        categories = booster.pandas_categorical or []
        if categories and len(indices) != len(categories):
            raise InputError(
                f"The booster has {len(indices)} categorical features and {len(categories)} "
                "columns of the dtype category, so it does not say which columns those are. Train "
                "it with categorical_feature='auto' and unordered categories."
            )
        pairs = zip(sorted(map(int, indices)), categories, strict=False)
        self.named_categories = {names[index]: values for index, values in pairs}

    def _predict_natively(self, x: Any) -> np.ndarray:
        return self._booster.predict(x)

    def read_trees(self) -> Trees | None:
        trees = []
        for block in self._booster.model_to_string().split("\nTree=")[1:]:
            fields = dict(re.findall(r"^(\w+)=(.*)", block, re.MULTILINE))
            features, thresholds, left, right, kinds = (
                np.append(np.array(fields[name].split(), float), 0)  # One leaf stands for all.
                for name in (
                    "split_feature",
                    "threshold",
                    "left_child",
                    "right_child",
                    "decision_type",
                )
            )
            leaf = len(left) - 1
            left, right = (np.where(x < 0, leaf, x).astype(int) for x in (left, right))
            trees.append(_create_tree(features, thresholds, left, right, kinds % 2 == 1))
        return concatenate_trees(trees)


class _XgBoost(Booster):
    def __init__(self, model: Any) -> None:
        self._booster = booster = model.get_booster() if hasattr(model, "get_booster") else model
        learner = json.loads(booster.save_raw("json"))["learner"]
        if not hasattr(model, "predict_proba"):
            _require_classifier(learner["objective"]["name"], ("binary:logi", "multi:"))
        class_count = max(int(learner["learner_model_param"]["num_class"]), 2)
        super().__init__(model, booster.feature_names, class_count)
        self._content = learner["gradient_booster"].get("gbtree", learner["gradient_booster"])[
            "model"
        ]
        kinds = booster.feature_types or []
        encodings = self._content.get("cats", {}).get("enc", [])
        if "c" in kinds and booster.feature_names and not encodings:
            raise InputError(
                "The booster has categorical columns, and does not store their categories. Train "
                "it on a DataFrame with XGBoost 3.1 or later."
            )
        columns = zip(booster.feature_names or [], kinds, encodings, strict=False)
        self.named_categories = {
            name: _decode_categories(e) for name, kind, e in columns if kind == "c"
        }

    def _predict_natively(self, x: Any) -> np.ndarray:
        """As in XGBClassifier, the trees after an early stop's best iteration do not count."""
        end = getattr(self._booster, "best_iteration", -1) + 1
        margins = self._booster.inplace_predict(x, iteration_range=(0, end), predict_type="margin")
        return special.softmax(margins, 1) if margins.ndim == 2 else special.expit(margins)

    def read_trees(self) -> Trees | None:
        trees = []
        for tree in self._content.get("trees", []):
            # An input goes left if, rounded to float32, it is below the condition.
            above = np.array(tree["split_conditions"], np.float32)
            thresholds = np.mean([above, np.nextafter(above, -np.inf)], 0, float)
            left, right = tree["left_children"], tree["right_children"]
            is_categorical = np.equal(tree["split_type"], 1) & np.greater(left, 0)
            trees.append(
                _create_tree(tree["split_indices"], thresholds, left, right, is_categorical)
            )
        return concatenate_trees(trees) if trees else None


def _decode_categories(encoding: dict[str, Any]) -> list[object]:
    """XGBoost stores numbers as they are, and texts as one array of bytes with offsets."""
    if "offsets" not in encoding:
        return encoding["values"]
    if min(encoding["values"], default=0) < 0:  # Its offsets count characters in UTF-8 bytes.
        raise InputError(
            "The booster has a category with a non-ASCII character, and XGBoost stores such names "
            "cut short. Train it with ASCII names or integer codes."
        )
    content = bytes(encoding["values"]).decode()
    return [content[start:end] for start, end in itertools.pairwise(encoding["offsets"])]


_LIBRARIES = {"lightgbm": _LightGbm, "xgboost": _XgBoost}


def wrap_booster(model: Any) -> Any:
    """Returns a model of LightGBM or XGBoost as a `Booster`, and any other object unchanged."""
    kind = _LIBRARIES.get(type(model).__module__.partition(".")[0])
    return kind(model) if kind else model


def _load_booster(path: Path, trust_model_code: bool) -> Booster:
    with path.open("rb") as file:
        is_lightgbm = file.read(4) == b"tree"
    if is_lightgbm:
        lightgbm = import_extra("lightgbm", None, path)
        return _LightGbm(lightgbm.Booster(model_str=path.read_text("utf-8")))
    booster = import_extra("xgboost", None, path).Booster()
    booster.load_model(bytearray(path.read_bytes()))
    return _XgBoost(booster)


FORMAT = ModelFormat(
    description="a LightGBM or XGBoost model (.txt, .json, .ubj)",
    matches_path=lambda path: path.suffix in (".txt", ".json", ".ubj", ".model") and path.is_file(),
    load_model=_load_booster,
    runs_code=False,
)
