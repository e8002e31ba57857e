"""The two infinite streams, labeled and unlabeled, that `RobustModel.fit` takes."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfrobust.data import labels
from tfrobust.data.indexed_array import IndexedArray, as_indexed_array
from tfrobust.data.labels import LabelEncoder
from tfrobust.utils.errors import InputError

_SHUFFLE_BUFFER_SIZE = 10_000
_LABEL_CHECK_COUNT = 1024
_VALUES_PER_READ, _MAX_STEPS_PER_READ = (
    2**21,
    32,
)  # A call into Python costs as much as a small step.
_NON_INTEGER_LABELS = "The labels of a tf.data.Dataset must be integers or one-hot rows"


@dataclasses.dataclass(frozen=True)
class _MixState:
    """What `mix` attaches to the data set that it returns, as the attribute `mix_state`."""

    label_encoder: LabelEncoder | None
    start_at: Callable[[int], tf.data.Dataset]


def _create_array_stream(
    arrays: list[IndexedArray], batch_size: int, seed: list[int], start: int
) -> tf.data.Dataset:
    """Batches of shuffled epochs. Each depends on its step alone, so resuming reads nothing."""
    example_count = len(arrays[0])

    batch_value_count = batch_size * math.prod(arrays[0].shape[1:])
    step_count = int(np.clip(_VALUES_PER_READ // batch_value_count, 1, _MAX_STEPS_PER_READ))

    @functools.lru_cache(maxsize=2)
    def get_permutation(epoch: int) -> np.ndarray:
        return np.random.default_rng([*seed, epoch]).permutation(example_count)

    def read_batches(step: np.int64) -> list[np.ndarray]:
        positions = step * batch_size + np.arange(step_count * batch_size)
        epochs, offsets = np.divmod(positions, example_count)
        indices = np.concatenate(
            [get_permutation(epoch)[offsets[epochs == epoch]] for epoch in np.unique(epochs)]
        )
        return [array[indices] for array in arrays]

    @tf.autograph.experimental.do_not_convert
    def read_tensors(step: tf.Tensor) -> tuple[tf.Tensor, ...]:
        dtypes = [array.dtype for array in arrays]
        tensors = tf.numpy_function(read_batches, [step], dtypes, stateful=False)
        shapes = [(step_count, batch_size, *array.shape[1:]) for array in arrays]
        return tuple(map(tf.reshape, tf.nest.flatten(tensors), shapes))

    return tf.data.Dataset.counter(start, step_count).map(read_tensors).unbatch()


def unbatch_examples(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a data set of (x,) or (x, y) tuples, one example each."""
    spec = dataset.element_spec
    if isinstance(spec, dict):
        if "image" not in spec:
            raise InputError("A data set of dicts needs the keys 'image' and 'label'.")
        dataset = dataset.map(lambda e: tuple(e[key] for key in ("image", "label") if key in e))
    elif not isinstance(spec, tuple):
        dataset = dataset.map(lambda x: (x,))
    x, *y = dataset.element_spec
    # Images of unknown height have rank 3, so there a leading None is no batch axis.
    is_batched = x.shape.rank == 4 or (
        x.shape.rank > 1 and x.shape[0] is None and x.shape[1] is not None
    )
    is_batched |= bool(y) and y[0].shape.rank == 2
    return dataset.unbatch() if is_batched else dataset


def _create_dataset_stream(
    examples: tf.data.Dataset, batch_size: int, seed: int
) -> tf.data.Dataset:
    shuffled = examples.shuffle(_SHUFFLE_BUFFER_SIZE, seed).repeat()
    return shuffled.batch(batch_size, drop_remainder=True).prefetch(2)


def _validate_dataset_labels(examples: tf.data.Dataset) -> None:
    """Checks the first labels at once. `_to_class_indices` checks all of them during training."""
    if len(examples.element_spec) != 2:
        raise InputError("The labeled data set must yield (x, y) pairs.")
    dtype = examples.element_spec[1].dtype
    if dtype == tf.string:
        raise InputError(f"{_NON_INTEGER_LABELS}; got strings. Map the names to class indices.")
    if dtype.is_floating:
        for y in examples.map(lambda _, y: y).batch(_LABEL_CHECK_COUNT).take(1):
            labels.to_class_names(y.numpy())


def _to_class_indices(y: tf.Tensor) -> tf.Tensor:
    if len(y.shape) == 2 and y.shape[1] > 1:
        return tf.argmax(y, 1, tf.int32)
    if y.dtype.is_floating:
        tf.debugging.assert_equal(y, tf.round(y), f"{_NON_INTEGER_LABELS}.")
    return tf.cast(tf.reshape(y, [-1]), tf.int32)


def _encode_labeled_arrays(
    labeled: tuple[ArrayLike | IndexedArray, ArrayLike],
) -> tuple[list[IndexedArray], LabelEncoder | None]:
    """Returns [x, class indices], and the encoder if the labels are names."""
    if not isinstance(labeled, tuple | list) or len(labeled) != 2:
        raise InputError("labeled must be a pair (x, y), or a tf.data.Dataset of such pairs.")
    x, names = as_indexed_array(labeled[0]), labels.to_class_names(labeled[1])
    if len(x) != len(names) or not len(x):
        raise InputError(f"labeled has {len(x)} inputs and {len(names)} labels.")
    if labels.UNLABELED in names:
        raise InputError("labeled holds examples without a label. Pass those as unlabeled.")
    encoder = LabelEncoder.fit(names)
    if all(name.isdecimal() for name in encoder.classes):
        return [x, as_indexed_array(names.astype(np.int32))], None
    return [x, as_indexed_array(encoder.encode(names))], encoder


def mix(
    labeled: tuple[ArrayLike | IndexedArray, ArrayLike] | tf.data.Dataset,
    unlabeled: ArrayLike | IndexedArray | tf.data.Dataset | None = None,
    batch_sizes: tuple[int, int] = (64, 64),
    *,
    seed: int = 0,
    start: int = 0,
    teacher_logits: np.ndarray | None = None,
    teacher_features: np.ndarray | None = None,
) -> tf.data.Dataset:
    """Zips labeled and unlabeled examples into one infinite, shuffled data set of batches.

    Args:
        labeled: A pair (x, y) of arrays, or a `tf.data.Dataset` of such pairs. Labels are class
            indices, one-hot rows, or names, which are numbered in sorted order. A data set is
            shuffled 10,000 examples at a time, so a larger one must not be sorted by class.
        unlabeled: An array, a `tf.data.Dataset`, or None. Any labels in it are never read.
        batch_sizes: Labeled and unlabeled examples in each step, over all replicas.
        seed: Determines the order.
        start: The first step. Arrays continue exactly from there; data sets take a new order.
        teacher_logits: One row for each example of the array `unlabeled`. Each batch then holds
            the rows of its unlabeled examples, under the key "teacher_logits".
        teacher_features: Likewise, rows of unit norm for a network that has outputs for them.

    Returns:
        Dictionaries with "x" (labeled, ...), "y" (labeled,) and "unlabeled" (unlabeled, ...).
    """
    if len(batch_sizes) != 2 or batch_sizes[0] < 1 or batch_sizes[1] < 0:
        raise InputError(f"batch_sizes must be two counts, such as (25, 225); got {batch_sizes}.")
    targets = {"teacher_logits": teacher_logits, "teacher_features": teacher_features}
    targets = {name: values for name, values in targets.items() if values is not None}
    label_encoder = None
    if isinstance(labeled, tf.data.Dataset):
        examples = unbatch_examples(labeled)
        _validate_dataset_labels(examples)
        counts = [int(examples.cardinality())]
        streams = [_create_dataset_stream(examples, batch_sizes[0], seed + start)]
    else:
        arrays, label_encoder = _encode_labeled_arrays(labeled)
        counts = [len(arrays[0])]
        streams = [_create_array_stream(arrays, batch_sizes[0], [seed, 0], start)]
    if isinstance(unlabeled, tf.data.Dataset):
        if targets:
            raise InputError("teacher_logits needs unlabeled as an array; got a tf.data.Dataset.")
        if batch_sizes[1]:
            examples = unbatch_examples(unlabeled)
            counts.append(int(examples.cardinality()))
            streams.append(_create_dataset_stream(examples, batch_sizes[1], seed + 1 + start))
    elif unlabeled is not None and batch_sizes[1] and len(pool := as_indexed_array(unlabeled)):
        arrays = [pool, *(as_indexed_array(np.asarray(x, np.float32)) for x in targets.values())]
        for name, array in zip(targets, arrays[1:], strict=True):
            if len(array) != len(pool):
                raise InputError(f"{name} has {len(array)} rows; expected {len(pool)}.")
        counts.append(len(pool))
        streams.append(_create_array_stream(arrays, batch_sizes[1], [seed, 1], start))
    shapes = [stream.element_spec[0].shape[1:] for stream in streams]
    if not shapes[0].is_fully_defined() or shapes[0] != shapes[-1]:
        raise InputError(
            f"All examples need one fixed shape; got {shapes[0]} (labeled) and {shapes[-1]} "
            "(unlabeled). Resize them."
        )

    @tf.autograph.experimental.do_not_convert
    def build_batch(
        labeled_batch: tuple[tf.Tensor, ...], unlabeled_batch: tuple[tf.Tensor, ...] = ()
    ) -> dict[str, tf.Tensor]:
        x, y = labeled_batch
        batch = {"x": x, "y": _to_class_indices(y)}
        batch["unlabeled"] = unlabeled_batch[0] if unlabeled_batch else x[:0]
        batch.update(zip(targets, unlabeled_batch[1:], strict=False))
        if min(counts) > 0:
            batch["labeled_fraction"] = tf.constant(counts[0] / sum(counts))
        return batch

    # Arrays are read by Python, and a prefetching thread can hang the interpreter's exit.
    options = tf.data.Options()
    options.autotune.enabled = False
    batches = tf.data.Dataset.zip(tuple(streams)).map(build_batch).with_options(options)
    batches.mix_state = _MixState(
        label_encoder,
        lambda step: mix(
            labeled,
            unlabeled,
            batch_sizes,
            seed=seed,
            start=start + step,
            **targets,
        ),
    )
    return batches


def get_label_encoder(batches: tf.data.Dataset) -> LabelEncoder | None:
    """Returns the encoder with which `mix` numbered class names, or None if it took indices."""
    return batches.mix_state.label_encoder if hasattr(batches, "mix_state") else None


def skip_batches(batches: tf.data.Dataset, step_count: int) -> tf.data.Dataset:
    """Skips the first batches, without reading them if `batches` is as `mix` returned it."""
    if not step_count:
        return batches
    if hasattr(batches, "mix_state"):
        return batches.mix_state.start_at(step_count)
    return batches.skip(step_count)
