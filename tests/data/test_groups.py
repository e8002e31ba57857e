import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tfrobust import InputError
from tfrobust.data import DataOptions, SourceOptions, load_examples, load_splits
from tfrobust.data.splits import withhold_examples


def create_visits(subject_count=60, column="patient_id", first_id=0, noise=0.3):
    """Eight similar rows for each subject, who has one label."""
    rng, subjects = np.random.default_rng(first_id), np.arange(8 * subject_count) % subject_count
    x = rng.normal(size=(subject_count, 6))[subjects] + noise * rng.normal(size=(len(subjects), 6))
    columns = {column: first_id + subjects, "label": rng.integers(2, size=subject_count)[subjects]}
    return pd.DataFrame(x).add_prefix("x").assign(**columns)


def assert_disjoint_groups(rows, splits):
    subjects = dict(zip(rows.x0.astype("float32"), rows.patient_id, strict=True))
    parts = splits.inputs, splits.validation.x, splits.held_out, splits.test.x
    sets = [{subjects[value] for value in x[:][:, 0]} for x in parts]
    assert all(sets)
    assert sum(map(len, sets)) == len(set().union(*sets))


@pytest.mark.parametrize("column", ["patient_id", "PatientID", "subject", "case id", "chart"])
@pytest.mark.parametrize("ignore", [False, True])
def test_a_repeated_id_gets_a_question(column, ignore):
    options = DataOptions(data=create_visits(column=column), ignore=column if ignore else None)
    with pytest.raises(InputError, match=f"--group_column={column},.*--group_column=none"):
        load_splits(options)


def test_categories_and_measurements_get_no_question():
    rng = np.random.default_rng(0)
    size = rng.normal(size=600)
    rows = pd.DataFrame(size[:, None] + 0.05 * rng.normal(size=(600, 3))).add_prefix("x")
    rows = rows.assign(age=np.rint(8 * size + 40), weather_id=rng.integers(4, size=600))
    rows = rows.assign(shop=[f"s{i}" for i in 2 * rng.integers(20, size=600) + (size > 0)])
    table = load_splits(DataOptions(data=rows.assign(label=size > 0))).schema.modality.table
    assert [column.name for column in table.columns] == list(rows.columns)


def test_a_repeated_id_is_a_feature_only_as_a_declared_category():
    def list_columns(**options):
        table = load_splits(DataOptions(data=create_visits(), **options)).schema.modality.table
        return [column.name for column in table.columns]

    assert "patient_id" not in list_columns(group_column="patient_id")
    assert "patient_id" not in list_columns(group_column="none")
    assert "patient_id" in list_columns(text_columns="patient_id")


@pytest.mark.parametrize("seed", range(3))
def test_no_group_is_on_both_sides_of_any_split(seed):
    rows = create_visits(300)
    data, pool = rows[:900][rows[:900].patient_id < 150], rows.drop(columns="label")
    options = DataOptions(data=data, unlabeled=pool, group_column="patient_id")
    splits = load_splits(options, seed=seed)
    assert len(splits.test) == 90
    assert_disjoint_groups(rows, splits)
    withheld = withhold_examples(splits, 60, 200, seed)
    assert len(withheld.validation) > len(splits.validation)
    assert len(withheld.held_out) > len(splits.held_out)
    assert_disjoint_groups(rows, withheld)


def test_examples_of_a_training_group_are_not_scored():
    train, test = create_visits(noise=1), create_visits(first_id=50, noise=1)
    splits = load_splits(DataOptions(data=train, test=test, group_column="patient_id"))
    assert set(splits.test.groups) == set(map(str, range(60, 110)))
    examples = load_examples(
        SourceOptions(data=test.astype({"patient_id": float})),
        schema=splits.schema,
        training_index=splits.training_index,
        for_evaluation=True,
    )
    assert examples.index.tolist() == splits.test.index.tolist()


def test_an_image_list_has_groups(tmp_path):
    rows = create_visits(12)[["patient_id", "label"]]
    rows["file"] = [f"{index}.png" for index in rows.index]
    for name, pixels in zip(rows.file, np.random.default_rng(0).random((96, 6, 6)), strict=True):
        Image.fromarray(np.uint8(255 * pixels)).save(tmp_path / name)
    rows.to_csv(tmp_path / "list.csv", index=False)
    with pytest.raises(InputError, match="--group_column=patient_id"):
        load_splits(DataOptions(data=tmp_path / "list.csv"))
    splits = load_splits(DataOptions(data=tmp_path / "list.csv", group_column="patient_id"))
    assert len(splits.test) == 16
    assert set(splits.test.groups).isdisjoint(splits.labeled.groups)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_column": "patient"}, "Did you mean 'patient_id'"),
        ({"group_column": "label2", "data": "digits"}, "needs a table or an image list"),
        ({"group_column": "patient_id", "transductive": True}, "--transductive"),
        ({"group_column": "patient_id", "data": create_visits(2).assign(label=[0, 1] * 8)}, "Add"),
    ],
)
def test_invalid_groups(options, message):
    with pytest.raises(InputError, match=message):
        load_splits(DataOptions(**{"data": create_visits()} | options))


def test_rows_in_time_order_get_a_warning():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(300, 3))).add_prefix("x").assign(label=[0, 1] * 150)
    dated = rows.assign(day=pd.date_range("2024-01-01", periods=300).astype(str))
    drifting = rows.assign(**rows.drop(columns="label").cumsum())

    def has_warning(data, test=None):
        warnings = load_splits(DataOptions(data=data, test=test)).warnings
        return any("later data" in warning for warning in warnings)

    assert has_warning(dated)
    assert has_warning(drifting)
    assert not has_warning(dated[:200], dated[200:])
    assert not has_warning(dated.sample(frac=1, random_state=0))
    assert not has_warning(rows.sort_values(["label", "x0"]))
