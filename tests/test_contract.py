"""Every modality works with every kind of model. A toy of each is defined here, and only here."""

import contextlib
import dataclasses
import json
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import tfrobust
from tfrobust.data.frames import FrameInputs
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.raw_split import RawSplit
from tfrobust.evaluation.analysis import Section
from tfrobust.modalities.base import Modality
from tfrobust.models.base import NumpyClassifier
from tfrobust.models.formats import ModelFormat
from tfrobust.registries import CLASSIFIER_TYPES, MODALITIES, MODEL_FORMATS


@dataclasses.dataclass(frozen=True)
class ChordModality(Modality):
    """Cells such as `0.1|0.7|0.2|0.9` in a column named `chord`, within a fitted peak."""

    peak: float
    name = "chords"

    @classmethod
    def read_frame(cls, frame, roles, path, context):
        if "chord" not in frame:
            return None
        x = IndexedArray([np.float32([cell.split("|") for cell in frame["chord"]])])
        return FrameInputs(lambda _, rows: RawSplit.from_inputs(x.select(rows), "", cls), "chord")

    @classmethod
    def fit(cls, parts, options, context):
        return cls(peak=max(float(np.ceil(part[:].max())) for part in parts))

    def get_bounds(self):
        return 0.0, self.peak

    def list_analyses(self, options):
        def count_chords(examples):
            count = len(examples.labels)
            remark = {"sentences": [f"{count} <chords> were attacked."], "values": {"count": count}}
            return Section(remarks={"Chords": remark})

        return [count_chords]


@dataclasses.dataclass
class MeanThreshold:
    threshold: float


class MeanThresholdClassifier(NumpyClassifier):
    """Predicts class 1 where the mean of the inputs exceeds a threshold. It has no gradients."""

    @staticmethod
    def accepts_model(model, sample):
        return isinstance(model, MeanThreshold)

    def compute_logits(self, x):
        scores = x.reshape(len(x), -1).mean(1) - np.float32(self.model.threshold)
        return np.stack([-scores, scores], 1)


THRESHOLD_FORMAT = ModelFormat(
    description="a .threshold file",
    matches_path=lambda path: path.suffix == ".threshold",
    load_model=lambda path, _: MeanThreshold(float(path.read_text("utf-8"))),
    runs_code=False,
)
PLUGINS = {
    MODALITIES: ChordModality,
    CLASSIFIER_TYPES: MeanThresholdClassifier,
    MODEL_FORMATS: THRESHOLD_FORMAT,
}
OPTIONS = {"epsilon": 0.1, "radii": [], "attack_gammas": []}


def sample_values(seed):
    x = np.random.default_rng(seed).random((80, 4)).round(4)
    return x, (x.mean(1) > 0.5).astype(int)


def create_source(modality, seed):
    x, y = sample_values(seed)
    return {
        "chords": pd.DataFrame({"chord": ["|".join(map(str, row)) for row in x], "label": y}),
        "tables": pd.DataFrame(x, columns=[*"abcd"]).assign(label=y),
        "images": (x.reshape(-1, 2, 2, 1), y),
    }[modality]


@pytest.fixture(scope="module", autouse=True)
def register_plugins():
    with contextlib.ExitStack() as stack:
        for registry, entry in PLUGINS.items():
            stack.callback(registry.unregister, registry.register(entry))
        yield


@pytest.mark.parametrize("kind", ["threshold", "joblib"])
@pytest.mark.parametrize("modality", ["chords", "tables", "images"])
def test_each_kind_of_model_is_evaluated_exactly_on_each_modality(modality, kind, tmp_path):
    path, (x, y) = tmp_path / f"model.{kind}", sample_values(1)
    estimator = LogisticRegression().fit(x, y)
    estimator.coef_[:], estimator.intercept_[:] = 1, -2
    joblib.dump(estimator, path) if kind == "joblib" else path.write_text("0.5", "utf-8")
    options = {"model": path, "data": create_source(modality, 1), "trust_model_code": True}
    assert tfrobust.predict(**options).prediction.tolist() == y.astype(str).tolist()

    options |= {"epsilon_unit": "raw", "bounds": "0:1"} if modality == "tables" else {}
    report = tfrobust.runs.evaluate_file(**options | OPTIONS, run_dir=tmp_path / "run")
    worst = np.clip(x + np.where(y, -0.1, 0.1)[:, None], 0, 1)
    assert report.robust_accuracy == np.mean((worst.mean(1) > 0.5) == y)
    assert report.trusted, report.warnings
    assert ("Chords" in report.remarks) == (modality == "chords")
    assert (report.single_edit_accuracy is not None) == (modality == "tables")


@pytest.mark.usefixtures("skip_extra_attacks")
def test_a_new_modality_is_trained_stored_reported_and_served(tmp_path):
    data, test, run = create_source("chords", 0), create_source("chords", 1), tmp_path / "run"
    options = OPTIONS | {"epsilon": 0.02, "attacks": "pgd-5"}
    report = tfrobust.train(data=data, test=test, method="pgd", steps=60, run_dir=run, **options)
    assert 0.6 < report.robust_accuracy < report.clean_accuracy
    assert "80 &lt;chords&gt; were attacked." in Path(run, "report.html").read_text("utf-8")
    stored = json.loads(Path(run, "report.json").read_text("utf-8"))
    assert stored["remarks"]["Chords"]["values"] == {"count": 80}

    model = run / "model.keras"
    assert tfrobust.networks.read_metadata(model)["peak"] == 1
    predictions = tfrobust.predict(model, test).prediction
    assert np.mean(predictions == test["label"].astype(str)) == report.clean_accuracy
    both = pd.concat([data, test])
    evaluated = tfrobust.runs.evaluate_file(
        model=model, data=both, run_dir=tmp_path / "e", **options
    )
    assert (evaluated.excluded_examples, evaluated.clean_accuracy) == (80, report.clean_accuracy)
    assert tfrobust.export_model(model, tmp_path / "served").inputs == {"inputs": "float32 (N, 4)"}
    assert len(tfrobust.suggest_examples(data=test.drop(columns="label"), label_budget=5)) == 5
    with pytest.raises(tfrobust.InputError, match="trained on chords, and --data holds tables"):
        tfrobust.predict(model, create_source("tables", 1))
    with pytest.raises(tfrobust.InputError, match=r"--frozen is for tables only.*holds chords"):
        tfrobust.train(data=data, frozen="a", run_dir=run, **options)
