import zipfile

import numpy as np
import pytest
import tensorflow as tf

from tfrobust import InputError
from tfrobust.data import (
    DataOptions,
    SourceOptions,
    indexed_array,
    load_examples,
    load_splits,
)
from tfrobust.data.indexed_array import IndexedArray, as_indexed_array

X = np.random.default_rng(0).integers(0, 256, (100, 5, 5, 1), np.uint8)
Y = np.arange(100) % 3


@pytest.fixture
def write_npz(tmp_path):
    def write_arrays(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return write_arrays


@pytest.mark.parametrize(
    ("convert", "high"),
    [
        (np.asarray, 1),
        (np.asfortranarray, 1),
        (lambda x: x[..., 0], 1),
        (lambda x: x / 255, 1),
        (np.int64, 1),
        (np.float32, 255),
        (lambda x: x / 255 * 4095, 4095),
    ],
)
def test_all_splits_share_one_pixel_scale(convert, high, write_npz):
    y = np.where(np.arange(90) < 60, Y[:90], -1)[:, None]
    path = write_npz(x_train=convert(X[:90]), y_train=y, x_test=X[85:], y_test=Y[85:])
    splits = load_splits(DataOptions(data=path), pixel_bounds=(0, high))
    assert (len(splits.labeled), splits.exclusion.count, splits.warnings) == (60, 5, [])
    x = (splits.pool + splits.test.x).to_float_pixels(0, high)
    np.testing.assert_allclose(x[:], X[60:] / 255 * high, rtol=1e-6)


def test_integer_pixels_above_255():
    options = DataOptions(data=(np.int32(X) * 16, Y))
    splits = load_splits(options)
    assert splits.modality.pixel_max == 4095
    assert "12-bit" in splits.warnings[0]
    np.testing.assert_allclose(splits.test.x[:], X[splits.test.index], atol=1)
    splits_in_bounds = load_splits(options, pixel_bounds=(0, 5000))
    np.testing.assert_array_equal(splits_in_bounds.test.x[:], X[splits.test.index] * 16.0)
    with pytest.raises(InputError, match="expected maximum is 4095"):
        load_examples(
            SourceOptions(data=np.int32(X) * 32), schema=splits.schema, for_evaluation=False
        )
    with pytest.raises(InputError, match="negative pixel value"):
        load_splits(DataOptions(data=(np.int32(X) - 9, Y)))


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_val y_val x_unlabelled",
        "X_train Y_train X_Test y_test X_unlabeled",
        "train_images train_labels valid_images val_labels unlabeled_images",
        "trainX trainY testX testY unlabeledX",
        "x y x_testing y_testing x_train_unlabeled",
    ],
)
def test_npz_key_names(keys, write_npz):
    arrays = dict(zip(keys.split(), (X[:60], Y[:60], X[60:90], Y[60:90], X[90:]), strict=True))
    path = write_npz(**arrays, weights=Y)
    splits = load_splits(DataOptions(data=path))
    examples = load_examples(SourceOptions(data=path), schema=None, for_evaluation=True)
    assert (len(splits.labeled), len(splits.pool)) == (60, 10)
    np.testing.assert_array_equal(splits.test.x[:], X[60:90])
    np.testing.assert_array_equal(examples.x[:], X[60:90])
    assert splits.warnings == examples.warnings
    assert splits.warnings[0].startswith("Not read from data.npz: weights.")


def test_a_validation_split_beside_a_test_split_is_used_or_named(write_npz):
    splits = {"train": slice(60), "val": slice(60, 80), "test": slice(80, 100)}
    path = write_npz(
        **{f"{key}_{name}": a[s] for name, s in splits.items() for key, a in (("x", X), ("y", Y))}
    )
    splits = load_splits(DataOptions(data=path))
    assert (len(splits.labeled), len(splits.validation), splits.warnings) == (60, 20, [])
    np.testing.assert_array_equal(splits.validation.x[:], X[60 + splits.validation.index])
    splits = load_splits(DataOptions(data=path, labels=9))
    assert (len(splits.labeled), len(splits.validation)) == (9, 0)
    assert "Not read from --data: val." in splits.warnings[0]


def test_a_pickle_in_an_npz_is_never_run(write_npz, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    with pytest.raises(InputError, match="plain arrays"):
        load_splits(DataOptions(data=write_npz(x_train=np.array([[Payload()]]), y_train=[0])))
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("y_train", (10**12,), "limits are 20,000,000 examples"),
        ("x_train", (1, 20_000, 20_000), "limits are"),
        ("x_train", (100, 200_000), "limit is 50,000"),
        ("x_train", (10**6, 8, 8), "cut short"),
    ],
)
def test_declared_array_sizes_are_checked_before_reading(key, shape, message, write_npz):
    path = write_npz(**{name: a for name, a in (("x_train", X), ("y_train", Y)) if name != key})
    with zipfile.ZipFile(path, "a") as archive, archive.open(f"{key}.npy", "w") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match=rf"{key} in .*data\.npz.*{message}"):
        load_splits(DataOptions(data=path))


def test_image_size_limit():
    with pytest.raises(InputError, match="limit of 1024"):
        load_splits(DataOptions(image_size=5000))


def test_flat_float32_rows_are_not_copied():
    x = np.float32(X).reshape(100, -1)
    splits = load_splits(DataOptions(data=(x, Y)))
    assert splits.modality.table.columns[0].name == "0"
    assert np.shares_memory(splits.labeled.x._stores[0], x)


def test_tf_data_sources_batched_or_not():
    dataset = tf.data.Dataset.from_tensor_slices((X, Y))
    sources = (dataset, dataset.batch(8), (X, Y))
    assert len({load_splits(DataOptions(data=data)).compute_fingerprint() for data in sources}) == 1
    with pytest.raises(InputError, match="infinite cardinality"):
        load_splits(DataOptions(data=dataset.repeat()))


def test_tfds_by_name_with_withheld_test_labels(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    class LocalShapes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(None, None, 3)),
                "label": tfds.features.ClassLabel(num_classes=2),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            ranges = {"train": range(12), "val": range(12, 16), "test": range(16, 18)}
            return {name: self._generate_examples(values) for name, values in ranges.items()}

        def _generate_examples(self, values):
            for value in values:
                image = np.full((5 + value, 9, 3), value, np.uint8)
                yield value, {"image": image, "label": value % 2 if value < 16 else -1}

    monkeypatch.setattr(tfds, "builder", lambda name: LocalShapes(data_dir=tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    splits = load_splits(DataOptions(data="tfds:local_shapes", labels=4, image_size=6))
    assert (splits.labeled.x.shape, len(splits.pool)) == ((4, 6, 6, 3), 8)
    assert (splits.test_split_name, len(splits.test)) == ("val", 4)
    assert (splits.labeled.x[:][:, 0, 0, 0] % 2 == splits.labeled.y).all()


def test_rows_past_the_memory_limit_are_read_from_disk(monkeypatch):
    monkeypatch.setattr(indexed_array, "MEMORY_LIMIT", 1000)
    stored = IndexedArray.from_batches(np.split(X, 20))
    assert not isinstance(stored._stores[0], np.ndarray)
    view = (stored + as_indexed_array(X[:5])).select(np.array([102, 99, 3]))
    np.testing.assert_array_equal(view[:], X[[2, 99, 3]])
