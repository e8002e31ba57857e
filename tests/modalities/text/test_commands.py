"""From a file of messages to a served filter, and the audit of other filters."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import joblib
import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import feature_extraction, linear_model, metrics, pipeline

import tfrobust
from tfrobust import InputError, TextEdits, cli
from tfrobust.commands.train import TrainOptions
from tfrobust.experiments.plan import resolve_plan
from tfrobust.export import saved_model_format
from tfrobust.modalities.text import arrays
from tfrobust.modalities.text.filters import NetworkFilter
from tfrobust.modalities.text.folding import fold_code_points
from tfrobust.modalities.text.teacher import TextTeacher

TUTORIAL = (Path(__file__).parents[3] / "docs/tutorial.md").read_text("utf-8")
SECTION = TUTORIAL.partition("## From messages")[2]
WORDS = {
    "spam": "winner prize claim urgent 免费大奖 cash reward txt voucher guaranteed",
    "ham": "lunch tomorrow meeting sorry 明天见面 home thanks love train garden",
}
THREAT = {"attacked_class": "spam", "norm": "edit", "epsilon": 2}


def sample_messages(count, seed):
    rng = np.random.default_rng(seed)
    labels = np.where(rng.random(count) < 0.3, "spam", "ham")
    texts = [
        " ".join(rng.choice([*WORDS[label].split(), "you", "now"], rng.integers(2, 9)))
        + f' "{index}", ok'
        for index, label in enumerate(labels)
    ]
    return pd.DataFrame({"text": texts, "label": labels})


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The tutorial's commands have run in it."""
    path, frame = tmp_path_factory.mktemp("messages"), sample_messages(1200, 0)
    frame.assign(label=frame.label[:400]).to_csv(path / "messages.csv", index=False)
    sample_messages(50, 1)[["text"]].to_csv(path / "new_messages.csv", index=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(path)
        for line in re.findall(r"^tfrobust (.*)", SECTION, re.MULTILINE):
            assert cli.run_command(shlex.split(line)) == 0
    return path


def test_the_report_has_the_proof_the_search_and_the_plain_model(directory):
    report = tfrobust.Report.load(directory / "runs/spam/report.json")
    assert report.trusted, report.warnings
    assert 0.6 < report.verified_recall == report.robust_recall <= report.recall
    recalls = report.remarks["Verified recall"]["values"]
    assert (recalls["0"], recalls["3"]) == (report.recall, report.verified_recall)
    assert recalls["5"] < recalls["0"]
    assert report.remarks["False positives by length"]["values"]
    assert report.plain_baseline["recall"] > 0.9
    assert report.plain_baseline["robust_recall"] < report.verified_recall - 0.2


def test_the_tutorial_serves_what_predict_gives(directory):
    expected = pd.read_csv(directory / "flags.csv")
    (example,) = re.findall(r"```python\n(.*?)```", SECTION, re.DOTALL)
    texts = pd.read_csv(directory / "new_messages.csv").text.tolist()
    script = "import sys; sys.modules.update(tensorflow=None, tfrobust=None)\n"
    script += re.sub(r"(?m)^texts = .*", lambda _: f"texts = {texts!a}", example)
    script += "calibrated.tofile('scores.bin')"
    subprocess.run([sys.executable, "-c", script], cwd=directory, check=True)
    actual = np.fromfile(directory / "scores.bin", "f")[1::2]
    np.testing.assert_allclose(actual, expected.probability_spam, atol=1e-4)

    model, x = directory / "runs/spam/model.keras", arrays.encode_texts(texts, 300)
    tfrobust.export_model(model, directory / "served")
    outputs = saved_model_format.compute_outputs(directory / "served", {"code_points": x})
    np.testing.assert_allclose(outputs["probabilities"][:, 1], expected.score_spam, atol=1e-4)
    assert outputs["outlier"].tolist() == expected.outlier.tolist()
    assert (
        np.argmax(keras.models.load_model(model)(x), 1).tolist()
        == (expected.prediction == "spam").tolist()
    )


def test_an_exhaustive_search_at_one_edit_breaks_no_verified_message(directory):
    model, frame = (
        tfrobust.networks.load(directory / "runs/spam/model.keras"),
        sample_messages(60, 2),
    )
    texts = [*frame.text, "prize", "a cash voucher", "urgent"]
    data = texts, [*frame.label, *["spam"] * 3]
    report = tfrobust.evaluate(model, data, TextEdits(1), attacked_class="spam", radii=())
    classify, characters = NetworkFilter(model), ["", *sorted(set("".join(texts))), "\ufffd"]
    assert report.verdicts.verified.sum() > 10
    for text in np.array(texts)[report.verdicts.verified]:
        edited = [
            text[:p] + c + text[p + n :]
            for p in range(len(text))
            for c in characters
            for n in (0, 1)
        ]
        assert classify(arrays.encode_texts(edited)).argmax(1).all()


def test_a_pickled_pipeline_is_evaded_by_real_strings(tmp_path):
    frame = sample_messages(260, 3)
    steps = feature_extraction.text.TfidfVectorizer(), linear_model.LogisticRegression()
    model = pipeline.make_pipeline(*steps).fit(frame.text[:200], frame.label[:200])
    joblib.dump(model, tmp_path / "filter.joblib")
    options = {"model": tmp_path / "filter.joblib", "trust_model_code": True, "data": frame[200:]}
    scores = tfrobust.predict(**options).filter(like="score_")
    np.testing.assert_allclose(scores, model.predict_proba(frame.text[200:]), atol=1e-6)
    report = tfrobust.runs.evaluate_file(
        **options, **THREAT, query_budget=200, run_dir=tmp_path / "run"
    )
    assert report.robust_recall == 0 < report.recall
    assert report.queries <= 200 * 60
    edited = pd.read_csv(tmp_path / "run/adversarial.csv")
    assert set(model.predict(edited.original)) == {"spam"}
    assert set(model.predict(edited.adversarial)) == {"ham"}


@pytest.mark.parametrize(("edit_count", "expected"), [(1, 0.5), (2, 0)])
def test_typos_evade_a_function_that_folds_and_ignores_other_words(edit_count, expected):
    def count_keywords(texts):
        symbols = [
            fold_code_points(x).astype("<i4").tobytes().decode("utf-32-le")
            for x in arrays.encode_texts(texts)
        ]
        return np.float32([[0.5, text.count("cash")] for text in symbols])

    texts = [f"{words} {n}" for n in range(5) for words in ("get cash", "cash, cash", "hello")]
    data = texts, [1, 1, 0] * 5
    report = tfrobust.evaluate(
        count_keywords, data, TextEdits(edit_count), attacked_class=1, radii=()
    )
    assert (report.recall, report.robust_recall) == (1, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm": "linf"}, "--attacked_class=CLASS --norm=edit"),
        ({"attacked_class": None}, "--attacked_class=CLASS --norm=edit"),
        ({"epsilon": 0.5}, "number of edited characters"),
        ({"method": "pass"}, "--method=certified"),
        ({"network": "mlp"}, "--network=ngrams"),
        ({"data": "digits"}, "for texts only"),
        ({"data": (["a" * 10_001, "b"], [0, 1])}, "Text 1 of the table has 10,001 characters"),
        (
            {"data": sample_messages(50, 0).assign(subject=lambda x: "Re: " + x.text)},
            "--input_column",
        ),
    ],
)
def test_unsupported_requests_say_what_is_supported(changes, message):
    with pytest.raises(InputError, match=message):
        resolve_plan(TrainOptions(**{"data": sample_messages(100, 0), **THREAT, **changes}))


def test_the_pool_helps_the_teacher_even_if_the_labels_are_balanced():
    frame = sample_messages(1500, 4)
    labeled = frame[:100].groupby("label").head(4)
    pool = frame[100:1000].query("label == 'ham' or index % 6 == 0")

    def compute_accuracy(**options):
        options |= {"data": labeled, "test": frame[1000:], "validation": 2, **THREAT}
        splits = resolve_plan(TrainOptions(**options)).splits
        return metrics.roc_auc_score(
            splits.test.y, TextTeacher(splits, 0).compute_logits(splits.test.x)[:, 1]
        )

    assert compute_accuracy(unlabeled=pool) > compute_accuracy(unlabeled=pool[:1])


def test_suggested_messages_are_labeled_tuned_on_replicas_and_resumed(tmp_path, load_weights):
    frame, path = sample_messages(500, 5), tmp_path / "labels.csv"
    table = tfrobust.suggest_examples(data=frame[["text"]], label_budget=60, out=path)
    table.assign(label=frame.label[table.input - 1].tolist()).to_csv(path, index=False)
    options = {"data": path, "unlabeled": frame[["text"]], "steps": 6, **THREAT}
    result = tfrobust.tune(**options, trials=2, run_dir=tmp_path / "search")
    assert result.best.keys() == {"kappa", "overshoot", "temperature"}

    tfrobust.train(**options, attacks="none", run_dir=tmp_path / "one")
    tfrobust.train(**options, attacks="none", virtual_devices=2, run_dir=tmp_path / "two")
    expected = load_weights(tmp_path / "one")
    assert np.mean(np.abs(load_weights(tmp_path / "two") - expected) > 1e-4) < 1e-4
    (tmp_path / "one/report.json").unlink()
    tfrobust.train(**options, attacks="none", run_dir=tmp_path / "one")
    np.testing.assert_array_equal(load_weights(tmp_path / "one"), expected)
