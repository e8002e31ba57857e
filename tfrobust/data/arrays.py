"""Sources that are arrays: `.npz` and `.npy` files, NumPy arrays and `tf.data` data sets."""

import contextlib
import functools
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import tensorflow as tf

from tfrobust.data import labels, split_names
from tfrobust.data.indexed_array import CHUNK_VALUE_COUNT, IndexedArray, as_indexed_array
from tfrobust.data.raw_split import (
    RawSplit,
    ReadContext,
    Source,
    SplitReader,
    validate_column_count,
)
from tfrobust.data.streams import unbatch_examples
from tfrobust.registries import MODALITIES
from tfrobust.utils.errors import InputError, format_names

MAX_EXAMPLE_COUNT = 20_000_000
MAX_EXAMPLE_VALUES = 120_000_000
MAX_ARRAY_BYTES = 64 * 2**30
_INPUT_WORDS = "x|images?|imgs|inputs?|features|data"
_LABEL_WORDS = "y|labels?|targets?"
_NPZ_ADVICE = " Name the arrays x_train, y_train, x_val, y_val, x_test, y_test and x_unlabeled."


def resize_images(images: np.ndarray | tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    if tuple(images.shape[-3:-1]) == size:
        return images
    resized = tf.image.resize(images, size, antialias=True)
    is_integer = tf.as_dtype(images.dtype).is_integer
    return tf.saturate_cast(tf.round(resized), images.dtype) if is_integer else resized


def read_batches(batches: Iterable[np.ndarray], context: ReadContext, name: str) -> RawSplit:
    """Reads arrays of examples as the first modality that takes their shape."""
    batches = iter(batches)
    first = next(batches, np.zeros(0))
    if not first.size or first.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold at least one example, as numbers.")
    splits = (modality.read_batches(first, batches, context, name) for modality in MODALITIES)
    return next(split for split in splits if split is not None)


def _iter_npy_batches(file: IO[bytes], byte_count: int, name: str) -> Iterator[np.ndarray]:
    """Validates the declared size, then yields images in batches, and other arrays whole."""
    npy = np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(file)
    example_count, example_size = math.prod(shape[:1]), math.prod(shape[1:])
    declared_bytes = example_count * example_size * dtype.itemsize
    if (
        example_count > MAX_EXAMPLE_COUNT
        or example_size > MAX_EXAMPLE_VALUES
        or declared_bytes > MAX_ARRAY_BYTES
    ):
        raise InputError(
            f"{name} declares the shape {shape}. The limits are {MAX_EXAMPLE_COUNT:,} examples, "
            f"{MAX_EXAMPLE_VALUES:,} values in each, and {MAX_ARRAY_BYTES // 2**30} GiB."
        )
    if len(shape) == 2:
        validate_column_count(example_size, name)
    if declared_bytes > byte_count and not dtype.hasobject:
        raise InputError(f"{name} is cut short: it declares {shape}, in {byte_count:,} bytes.")
    if is_fortran_order or dtype.hasobject or len(shape) < 3 or not declared_bytes:
        file.seek(0)
        yield np.atleast_1d(npy.read_array(file, allow_pickle=False))
        return
    batch_size = max(CHUNK_VALUE_COUNT // example_size, 1)
    for start in range(0, example_count, batch_size):
        batch_shape = (min(batch_size, example_count - start), *shape[1:])
        content = file.read(math.prod(batch_shape) * dtype.itemsize)
        yield np.frombuffer(content, dtype).reshape(batch_shape)


@contextlib.contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Save fewer examples.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Save plain arrays of numbers or strings with np.savez."
        ) from None


def read_npy(path: Path, context: ReadContext) -> RawSplit:
    with _translate_errors(path), path.open("rb") as file:
        batches = _iter_npy_batches(file, path.stat().st_size, str(path))
        return read_batches(batches, context, str(path))


def _read_npz_split(path: Path, x_key: str, y_key: str | None, context: ReadContext) -> RawSplit:
    with _translate_errors(path), zipfile.ZipFile(path) as archive:

        def iter_batches(key: str) -> Iterator[np.ndarray]:
            entry = archive.getinfo(f"{key}.npy")
            with archive.open(entry) as file:
                yield from _iter_npy_batches(file, entry.file_size, f"{key} in {path}")

        y = np.concatenate(list(iter_batches(y_key))) if y_key else None
        return read_batches(iter_batches(x_key), context, f"{x_key} in {path}").with_labels(y)


def _index_keys_by_split(keys: Iterable[str], words: str) -> dict[str, str]:
    """Finds keys such as `x_train`, `trainX` or `x`, and maps each split name to its key."""
    keys_by_split = {}
    for key in keys:
        pattern = f"(?:{words})(?:_?([a-z].*))?|(.+?)_?(?:{words})"
        if match := re.fullmatch(pattern, key.lower()):
            keys_by_split[match[1] or match[2] or split_names.UNSPLIT] = key
    return keys_by_split


def open_npz(path: Path, context: ReadContext) -> Source:
    with _translate_errors(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    y_keys = _index_keys_by_split(keys, _LABEL_WORDS)
    x_keys = _index_keys_by_split([k for k in keys if k not in y_keys.values()], _INPUT_WORDS)
    names_by_role, source, unread_keys = split_names.assign_roles(x_keys), {}, set(keys)
    if split_names.UNSPLIT in x_keys:
        names_by_role.setdefault(split_names.TRAIN, split_names.UNSPLIT)
    if not names_by_role:
        raise InputError(f"{path} holds {format_names(keys) or 'nothing'}.{_NPZ_ADVICE}")
    y_names = split_names.assign_roles(y_keys)
    for role, name in names_by_role.items():
        # `x_valid` pairs with `y_val`, but `x_test` does not pair with `y_test_coarse`.
        y_name = y_names.get(role, "")
        is_alias = split_names.get_exact_role(name) and split_names.get_exact_role(y_name)
        y_key = y_keys.get(y_name if is_alias and name not in y_keys else name)
        y_key = None if role == split_names.UNLABELED else y_key
        read = functools.partial(_read_npz_split, path, x_keys[name], y_key, context)
        source[role] = SplitReader(name, read)
        unread_keys -= {x_keys[name], y_key}
    context.warn_unread(unread_keys, path.name, _NPZ_ADVICE)
    return source


def read_dataset(dataset: tf.data.Dataset, context: ReadContext, name: str) -> RawSplit:
    """Reads a finite data set into arrays, so that each batch can depend on its step alone."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError(f"{name} has infinite cardinality; remove `.repeat()`.")
    examples = unbatch_examples(dataset)
    shape = examples.element_spec[0].shape
    if shape.rank == 3 and not shape.is_fully_defined():
        size = context.shape.choose_size(tuple(x.shape[:2]) for x, *_ in examples.take(64))
        examples = examples.map(lambda x, *y: (resize_images(x, size), *y))
    label_batches: list[np.ndarray] = []

    def iter_inputs() -> Iterator[np.ndarray]:
        for x, *rest in examples.batch(256).as_numpy_iterator():
            label_batches.extend(rest[:1])
            yield x

    split = read_batches(iter_inputs(), context, name)
    return split.with_labels(np.concatenate(label_batches) if label_batches else None)


def read_dataset_arrays(dataset: tf.data.Dataset) -> tuple[IndexedArray, np.ndarray]:
    """Returns a finite data set's inputs and class names. The label -1 means unlabeled."""
    context = ReadContext(pixel_max=255)
    split = context.read_with_bit_depth(lambda: read_dataset(dataset, context, "The data set"))
    return as_indexed_array(split.x), np.where(split.labels == "-1", labels.UNLABELED, split.labels)
