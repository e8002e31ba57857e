import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfrobust import InputError
from tfrobust.data import (
    DataOptions,
    Schema,
    SourceOptions,
    load_examples,
    load_splits,
    sample_examples,
)

# Images that hold their own index, of three classes in the ratio 6:3:1.
X = np.arange(1000, dtype=np.float32).reshape(-1, 1, 1, 1) * np.ones((1, 2, 2, 1), np.float32)
Y = np.digitize(np.arange(1000) % 10, [6, 9])


def get_indices(x):
    return x[:][:, 0, 0, 0].astype(int).tolist()


def load_for_evaluation(data, splits=None):
    return load_examples(
        SourceOptions(data=data),
        schema=splits and splits.schema,
        training_index=splits and splits.training_index,
        for_evaluation=True,
    )


@given(st.integers(3, 800), st.integers(0, 9))
def test_splits_are_disjoint_complete_stratified_and_within_the_label_budget(label_count, seed):
    splits = load_splits(DataOptions(data=(X, Y), labels=label_count), seed=seed)
    x = splits.inputs + splits.validation.x + splits.held_out + splits.test.x
    assert sorted(get_indices(x)) == [*range(1000)]
    y = np.concatenate([splits.labeled.y, splits.validation.y])
    assert len(y) == label_count
    assert set(splits.labeled.y) == {0, 1, 2}
    assert np.abs(np.bincount(y) - label_count * np.array([0.6, 0.3, 0.1])).max() <= 1.5
    for examples in (splits.labeled, splits.validation, splits.test, splits.train_sample):
        assert get_indices(examples.x) == examples.index.tolist() == (examples.names - 1).tolist()
        assert (Y[examples.index] == examples.y).all()


def test_the_fingerprint_of_stored_runs_is_stable_and_depends_on_the_seed():
    first, second = (load_splits(DataOptions(), seed=s).compute_fingerprint() for s in (1, 2))
    assert first.startswith("29ad5bfd25cc")
    assert first != second


def test_a_transductive_run_evaluates_on_test_examples_outside_the_pool():
    splits = load_splits(DataOptions(data=(X, Y), labels=30, transductive=True))
    assert (len(splits.test), len(splits.pooled_test)) == (40, 160)
    assert set(splits.pooled_test.index) <= set(get_indices(splits.pool + splits.held_out))
    assert set(splits.test.index).isdisjoint(get_indices(splits.inputs))


def test_copies_are_excluded_from_the_test_set_unless_all_are_copies():
    data = (X[:300], Y[:300])
    splits = load_splits(DataOptions(data=data, test=(X[290:], Y[290:])))
    assert (splits.exclusion.count, splits.is_test_leaked) == (10, False)
    assert get_indices(splits.test.x) == [*range(300, 1000)]
    splits = load_splits(DataOptions(data=data, test=data))
    assert (len(splits.test), splits.is_test_leaked) == (300, True)


def test_copies_are_excluded_from_validation():
    data = (np.concatenate([X[:100], X[:200]]), np.concatenate([Y[:100], Y[:200]]))
    splits = load_splits(DataOptions(data=data, test=(X[200:], Y[200:]), validation=60))
    assert 0 < splits.validation_copy_count == 60 - len(splits.validation)
    assert set(get_indices(splits.validation.x)).isdisjoint(get_indices(splits.inputs))


def test_examples_that_a_reused_model_has_seen_are_excluded():
    teacher = load_splits(DataOptions(data=(X, Y)), seed=1)
    splits = load_splits(DataOptions(data=(X, Y)), seed=2, reused_index=teacher.training_index)
    assert 0 < len(splits.test) < 200
    assert {*splits.test.index, *splits.validation.index} <= set(teacher.test.index)
    examples = load_for_evaluation((X, Y), splits)
    assert examples.index.tolist() == sorted(set(teacher.test.index) & set(splits.test.index))


def test_evaluation_on_the_training_source_keeps_the_held_out_examples_alone():
    splits = load_splits(DataOptions(data=(X, Y), labels=300))
    examples = load_for_evaluation((np.float64(X[::-1]), Y[::-1]), splits)
    assert get_indices(examples.x) == splits.test.index[::-1].tolist()
    assert (examples.split_name, examples.excluded_count) == ("all", 800)
    with pytest.raises(InputError, match="All 10 examples"):
        load_for_evaluation(splits.pool[:10], splits)


def test_evaluation_excludes_copies_of_the_training_split_and_prediction_does_not(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x_train=X[:10], y_train=Y[:10], x_val=X[7:20], y_val=Y[7:20])
    examples = load_for_evaluation(path)
    assert (examples.index.tolist(), examples.is_training_split) == ([*range(3, 13)], False)
    assert len(load_examples(SourceOptions(data=path), schema=None, for_evaluation=False)) == 13
    np.savez(path, x_train=X[:10], y_train=Y[:10])
    assert load_for_evaluation(path).is_training_split


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize(
    ("labels", "missing_label", "expected_classes"),
    [
        ([-1, 0, 1], None, None),
        ([-1, 0, 1], "-1", ["0", "1"]),
        ([-1, 0, 1], "none", ["-1", "0", "1"]),
        ([-1, 1], None, ["-1", "1"]),
        ([-2, -1, 0], None, ["-1", "-2", "0"]),
        ([-1, 0, 1, 2], None, ["0", "1", "2"]),
        (["-1", "a", "b"], None, ["a", "b"]),
        (["NA", "EU", "APAC"], None, None),
        (["NA", "EU", "APAC"], "NA", ["APAC", "EU"]),
        (["NA", "EU", "APAC"], "none", ["APAC", "EU", "NA"]),
        (["NA", "0", "1"], None, ["0", "1"]),
        (["?", "Unlabeled", "a", "b"], None, ["a", "b"]),
    ],
)
def test_missing_label_markers(labels, missing_label, expected_classes, is_table, tmp_path):
    y = np.resize(labels, 24)
    data = tmp_path / "rows.csv" if is_table else (X[:24], y)
    pd.DataFrame({"size": np.arange(24) / 8, "label": y}).to_csv(tmp_path / "rows.csv", index=False)
    options = DataOptions(data=data, missing_label=missing_label)
    if expected_classes is None:
        with pytest.raises(InputError, match=f"--missing_label={labels[0]} .*--missing_label=none"):
            load_splits(options)
        return
    splits = load_splits(options)
    assert splits.schema.classes == expected_classes
    assert len(splits.pool) == 24 - 24 * len(expected_classes) // len(labels)
    examples = load_examples(
        SourceOptions(data=data), schema=Schema(expected_classes), for_evaluation=True
    )
    assert sorted(set(examples.labels) - {""}) == expected_classes


def test_minus_one_means_unlabeled_if_the_test_set_lacks_it():
    options = DataOptions(data=(X[:30], np.arange(30) % 3 - 1), test=(X[30:40], np.arange(10) % 2))
    assert len(load_splits(options).pool) == 10


def test_a_sample_is_random_stratified_and_seeded():
    sample = sample_examples(Y, 100, seed=0)
    assert np.bincount(Y[sample]).tolist() == [60, 30, 10]
    assert 400 < sample.mean() < 600
    assert sample.tolist() == sorted(sample_examples(Y.astype(str), "100", seed=0))
    assert sample.tolist() != sample_examples(Y, 100, seed=1).tolist()
    assert len(sample_examples(Y, None, 0)) == len(sample_examples(Y, 5000, 0)) == 1000


def test_a_prefix_is_shuffled_only_if_the_source_is_sorted_by_class():
    assert sample_examples(Y, ":50", seed=0).tolist() == [*range(50)]
    assert set(np.sort(Y)[sample_examples(np.sort(Y), ":50", seed=0)]) == {0, 1, 2}


@pytest.mark.parametrize("request_text", [0, "-5", "5:", ":", "1.5", "all"])
def test_invalid_sample_requests(request_text):
    with pytest.raises(InputError, match="--examples must be"):
        sample_examples([], request_text, seed=0)
