import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tfrobust import migrations
from tfrobust.data import DataOptions, SourceOptions, load_examples, load_splits
from tfrobust.data.copies import TrainingIndex


def create_rows(row_count, seed=0, column_count=3):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    return frame.assign(label=rng.integers(2, size=row_count))


def create_accounts(row_count, seed, template_count=1):
    """60% of the rows are one of a few templates, whose labels are random."""
    rows, rng = create_rows(row_count, seed).round(3), np.random.default_rng(seed + 10)
    templates = np.random.default_rng(99).normal(size=(template_count, 3)).round(3)
    is_template = rng.random(row_count) < 0.6
    values = templates[rng.integers(template_count, size=is_template.sum())]
    rows.iloc[is_template, :3] = values * (template_count > 1) + 0.0
    return rows


def create_counts(row_count, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.geometric(0.1, (row_count, 2)), columns=["links", "digits"])
    return rows.assign(label=rng.integers(2, size=row_count))


def split_data(data, test=None):
    return load_splits(DataOptions(data=data, test=test))


def load_held_out(data, splits):
    index = TrainingIndex.from_arrays(splits.training_index.to_arrays())
    options = SourceOptions(data=data)
    return load_examples(options, schema=splits.schema, training_index=index, for_evaluation=True)


@pytest.mark.parametrize("template_count", [1, 8, 60])
@pytest.mark.parametrize("first_test_id", [None, 0, 5000])
def test_rows_that_recur_in_the_population_stay(template_count, first_test_id):
    train, test = create_accounts(2000, 0, template_count), create_accounts(1000, 1, template_count)
    if first_test_id is not None:
        train["customer_id"], test["customer_id"] = range(2000), np.arange(1000) + first_test_id
    exclusion = split_data(train, test).exclusion
    assert exclusion.count == 0
    assert 550 < exclusion.coincidence_count < 650


def test_copies_are_excluded_beside_recurring_rows():
    train, others = create_accounts(2000, 0), create_accounts(800, 1)
    splits = split_data(train, pd.concat([train[:200], others]))
    assert len(splits.test) == pytest.approx(800, abs=25)
    assert np.mean(splits.test.x[:].any(1)) == pytest.approx(others.x0.ne(0).mean(), abs=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_rows_of_few_values_coincide(seed):
    exclusion = split_data(create_counts(3000, seed), create_counts(1000, seed + 10)).exclusion
    assert exclusion.count == 0
    assert exclusion.coincidence_count > 850


def test_two_matches_coincide_although_no_training_row_recurs():
    rows = pd.DataFrame(np.random.default_rng(0).choice([*"abc"], (400, 9))).add_prefix("x")
    rows = rows.drop_duplicates()[:300].assign(label=np.arange(300) % 2)
    exclusion = split_data(rows[:240], rows[238:]).exclusion
    assert (exclusion.count, exclusion.coincidence_count) == (0, 2)
    assert split_data(rows[:240], rows[220:]).exclusion.count == 20


def test_a_column_that_the_model_does_not_read_identifies_a_row():
    rows = create_counts(2000, 0).assign(text=[f"message {index}" for index in range(2000)])
    splits = split_data(rows[:1500], rows[1450:])
    assert splits.test.index.tolist() == [*range(50, 550)]


def test_the_training_file_of_coinciding_rows_is_reduced_to_its_held_out_rows():
    rows = create_counts(2000, 0)
    splits = split_data(rows)
    examples = load_held_out(rows, splits)
    assert sorted(examples.x[:].tolist()) == sorted(splits.test.x[:].tolist())


@pytest.mark.parametrize("copy_count", [2, 10])
def test_rows_that_a_file_repeats_are_copies(copy_count):
    rows = create_rows(1000).round(3)
    splits = split_data(pd.concat([rows, *[rows[:100]] * (copy_count - 1)]))
    assert splits.exclusion.count > 10 * copy_count
    assert set(map(tuple, splits.test.x[:])).isdisjoint(map(tuple, splits.inputs[:]))


@pytest.mark.parametrize(("column_count", "decimals"), [(1, 6), (3, 3), (10, 2), (100, 1)])
def test_rounded_rows_are_copies(column_count, decimals):
    rows = create_rows(600, column_count=column_count)
    splits = split_data(rows)
    assert load_held_out(rows.round(decimals), splits).index.tolist() == splits.test.index.tolist()
    new_rows = create_rows(600, 1, column_count).round(decimals)
    assert load_held_out(new_rows, splits).exclusion.count <= 6


@pytest.mark.parametrize("column_count", [1, 2])
def test_neighbors_in_few_columns_are_no_copies(column_count):
    rows = create_rows(900, column_count=column_count)
    tests = (rows[start : start + 10] for start in range(600, 900, 10))
    assert sum(split_data(rows[:600], test).exclusion.count for test in tests) == 0


def test_rounded_rows_within_one_file_are_copies():
    rows = create_rows(500, column_count=6)
    splits = split_data(pd.concat([rows, rows[:200].round(3)]))
    distances = np.abs(splits.test.x[:][:, None] - splits.inputs[:]).max(2).min(1)
    assert distances.min() > 0.01
    assert splits.exclusion.count > 40


def save_as_jpeg(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75)
    return Image.open(buffer)


def halve_resolution(image):
    return image.resize((16, 16), Image.Resampling.BICUBIC).resize((32, 32))


@pytest.mark.parametrize("transform", [save_as_jpeg, halve_resolution])
def test_images_that_were_saved_anew_are_copies(transform):
    blocks = np.random.default_rng(0).integers(256, size=(300, 5, 5, 3), dtype=np.uint8)
    images = [Image.fromarray(block).resize((32, 32)) for block in blocks]
    x, changed, y = np.stack(images), np.stack(list(map(transform, images))), np.arange(300) % 2
    splits = split_data((x[:200], y[:200]), (changed[150:], y[150:]))
    assert splits.test.index.tolist() == [*range(50, 150)]
    assert split_data((x[:200], y[:200]), (changed[:200], y[:200])).is_test_leaked


def test_similar_images_are_no_copies(digits):
    assert split_data(digits).exclusion.count == 0
    centers = np.random.default_rng(0).uniform(4, 12, (1000, 2, 1, 1))
    blobs = np.exp(-np.square(np.indices((16, 16)) - centers).sum(1) / 8)
    assert split_data((blobs, centers[:, 0, 0, 0] > 8)).exclusion.count <= 2


def test_the_index_of_release_0_2_0_excludes_equal_examples():
    rows = create_rows(100)
    splits = split_data(rows)
    index = TrainingIndex.from_arrays(
        migrations.upgrade_digests(splits.training_index.parts[0].digests.tobytes())
    )
    examples = load_examples(
        SourceOptions(data=rows), schema=splits.schema, training_index=index, for_evaluation=True
    )
    assert examples.index.tolist() == splits.test.index.tolist()
