"""Measures text detectors: recall, an exhaustive search at one edit, and the speed of the export.

python benchmarks/text_detector.py TRAIN.csv TEST.csv ATTACKED_CLASS LABEL_COUNT [search]

With `search`, the last model is also exported, timed and searched.
"""

import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from sklearn import feature_extraction, linear_model, pipeline

import tfrobust
from tfrobust.modalities.text import arrays, filters, folding, network

FALSE_POSITIVE_RATE, EDIT_COUNTS = 0.01, (0, 1, 3)
SEED_COUNT, BATCH_SIZE = 3, 32


def create_scorer(model_path: Path):
    """Returns the exported model's probabilities as a function of code points, on one thread."""
    tfrobust.export_model(model_path, model_path.with_suffix(".onnx"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path.with_suffix(".onnx"), options)
    return lambda x: session.run(["probabilities"], {"code_points": x})[0]


def compare_speed(score, train: pd.DataFrame, texts: list[str]) -> None:
    def run_export() -> None:
        ordered = sorted(texts, key=len)
        for start in range(0, len(texts), BATCH_SIZE):
            score(arrays.encode_texts(ordered[start : start + BATCH_SIZE]))

    functions = {"export": run_export}
    for name, options in {
        "characters": {"analyzer": "char", "ngram_range": (2, 5)},
        "words": {},
    }.items():
        steps = (
            feature_extraction.text.TfidfVectorizer(**options),
            linear_model.LogisticRegression(),
        )
        peer = pipeline.make_pipeline(*steps).fit(train.text[:200], train.label[:200])
        functions[f"TF-IDF of {name}"] = lambda peer=peer: peer.predict_proba(texts)
    for name, function in functions.items():
        seconds = min(timeit.repeat(function, timer=time.process_time, repeat=5, number=1))
        print(f"{name}: {1e6 * seconds / len(texts):.0f} µs for each text")


def count_evasions(score, texts: list[str], label: int) -> tuple[int, int]:
    """Tries each deletion, and each insertion and replacement by each symbol of `texts`."""
    characters = sorted(set("".join(texts)))
    symbols = {tuple(folding.fold_code_points(np.array([ord(c)]))): c for c in characters}
    alphabet, evasion_count, edit_count = ["", "\ufffd", *symbols.values()], 0, 0
    for text in texts:
        edited = [
            text[:index] + character + text[index + removed :]
            for index in range(len(text))
            for character in alphabet
            for removed in (0, 1)
        ]
        batches = np.array_split(arrays.encode_texts(edited), len(edited) // 128 + 1)
        evasion_count += any((score(batch).argmax(1) != label).any() for batch in batches)
        edit_count += len(edited)
    return evasion_count, edit_count


def measure_text(
    train_path: str, test_path: str, attacked_class: str, label_count: str, search: str = ""
) -> None:
    test, figures = pd.read_csv(test_path, keep_default_na=False), []
    x, is_positive = arrays.encode_texts(test.text.tolist()), test.label == attacked_class
    directory = tempfile.TemporaryDirectory()
    for seed in range(SEED_COUNT):
        run_directory = Path(directory.name, str(seed))
        report = tfrobust.train(
            data=train_path,
            test=test_path,
            labels=int(label_count),
            attacked_class=attacked_class,
            norm="edit",
            epsilon=3,
            seed=seed,
            run_dir=run_directory,
        )
        model = tfrobust.networks.load(run_directory / "model.keras")
        label, classify = network.get_positive_class(model), filters.NetworkFilter(model)
        edited = [
            tfrobust.TextEdits(k, network=model).apply_worst_edits(x[is_positive])
            for k in EDIT_COUNTS[1:]
        ]
        margins = [classify(inputs)[:, label] for inputs in (x[is_positive], *edited)]
        threshold = np.quantile(
            classify(x[~is_positive])[:, label], 1 - FALSE_POSITIVE_RATE, method="higher"
        )
        plain = report.plain_baseline
        figures.append(
            {
                f"verified at {k}": np.mean(m > threshold)
                for k, m in zip(EDIT_COUNTS, margins, strict=True)
            }
            | {"TF-IDF": plain["recall"], "TF-IDF, attacked": plain["robust_recall"]}
            | {
                "stored: false positives": report.false_positive_rate,
                "recall": report.recall,
                "verified": report.verified_recall,
            }
        )
    table = 100 * pd.DataFrame(figures)
    print(pd.concat([table, table.mean().to_frame("mean").T]).round(1).to_string(), flush=True)
    if not search:
        return
    score = create_scorer(run_directory / "model.keras")
    compare_speed(score, pd.read_csv(train_path, keep_default_na=False), test.text.tolist())
    is_verified = tfrobust.TextEdits(1, network=model).verify_predictions(x[is_positive], label)
    verified = test.text[is_positive][is_verified].tolist()
    evasion_count, edit_count = count_evasions(score, verified, label)
    print(f"{edit_count:,} single edits broke {evasion_count} of {len(verified)} verified texts.")


if __name__ == "__main__":
    measure_text(*sys.argv[1:])
