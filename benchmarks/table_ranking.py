"""Compares the default student's AUC and Brier score with plain models' on the same 300 labels.

python benchmarks/table_ranking.py NAME ...

NAME_train.csv and NAME_test.csv have two classes, in the column `label`.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import pandas as pd
from sklearn import ensemble, impute, linear_model, metrics, pipeline, preprocessing

import tfrobust
from tfrobust.commands.train import DegenerateModelError

PEERS = {
    "forest": ensemble.RandomForestClassifier(random_state=0),
    "regression": linear_model.LogisticRegression(max_iter=1000),
}


def compare_models(name: str, run_directory: Path) -> dict[tuple[str, str], float]:
    paths = {"data": f"{name}_train.csv", "test": f"{name}_test.csv"}
    with contextlib.suppress(DegenerateModelError):  # Its files are written, and it has a ranking.
        tfrobust.train(**paths, labels=300, epsilon=0.1, attacks="none", run_dir=run_directory)
    train, test = map(pd.read_csv, paths.values())
    positive = train.label.max()
    predictions = tfrobust.predict(model=run_directory / "model.keras", data=paths["test"])
    probabilities = {"tfrobust": predictions[f"probability_{positive}"]}

    split = pd.read_csv(run_directory / "split.csv")
    rows = split.input[split.split.isin(["labeled", "validation"])].astype(int) - 1
    x = pd.get_dummies(pd.concat([train, test]).drop(columns="label")).to_numpy(float)
    for peer_name, peer in PEERS.items():
        model = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler(), peer)
        model.fit(x[rows], train.label[rows] == positive)
        probabilities[peer_name] = model.predict_proba(x[len(train) :])[:, 1]
    scorers = {"AUC": metrics.roc_auc_score, "Brier": metrics.brier_score_loss}
    return {
        (metric, model_name): score(test.label == positive, values)
        for metric, score in scorers.items()
        for model_name, values in probabilities.items()
    }


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as directory:
            figures = compare_models(name, Path(directory))
        print(pd.DataFrame({name: figures}).T.round(4).to_string(), flush=True)
