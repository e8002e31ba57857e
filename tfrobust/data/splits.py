"""The assignment of examples to training, validation and testing."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfrobust.data import encoding, labels, missing_labels, named, sources
from tfrobust.data.digests import hash_rows
from tfrobust.data.examples import shuffle_if_sorted
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.labels import LabelEncoder, split_stratified
from tfrobust.data.options import DataOptions
from tfrobust.data.raw_split import RawSplit, ReadContext
from tfrobust.data.schema import Schema
from tfrobust.data.split_names import TEST, TRAIN, UNLABELED, UNSPLIT, VALIDATION
from tfrobust.data.tables import TableEncoder
from tfrobust.utils import fields
from tfrobust.utils.errors import InputError, format_names

_HOLDOUT_FRACTION = 0.2
_HOLDOUT_NAME = "held-out fifth"
_POOL = "pool"  # The role of a split of --unlabeled.


@dataclasses.dataclass(frozen=True)
class Examples:
    """Labeled examples.

    Attributes:
        y: Class indices.
        index: Each example's index in its source's split.
        names: Each example's file name, or its row number from 1.
    """

    x: IndexedArray
    y: np.ndarray
    index: np.ndarray
    names: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def select(self, indices: slice | np.ndarray) -> "Examples":
        x = self.x.select(indices)
        return Examples(x, self.y[indices], self.index[indices], self.names[indices])


@dataclasses.dataclass(frozen=True)
class Splits:
    """The data of a training run.

    Attributes:
        held_out: Unlabeled inputs for validation.
        test: In source order.
        pooled_test: Test examples whose inputs are in `pool`, under `transductive`.
        train_sample: Training examples in random order. Only these have hidden labels, and only
            the report reads them.
        test_copy_count: Copies of training or validation inputs that were removed from `test`.
        validation_copy_count: Copies of training inputs that were removed from `validation`.
        is_test_leaked: Whether every test example is such a copy. Then none is removed.
        training_digests: The sorted digests of all that training and validation read.
        input_paths: The file of each row of `inputs`, if all have one.
        fingerprint_parts: The input groups and label arrays that `compute_fingerprint` hashes.
    """

    labeled: Examples
    validation: Examples
    pool: IndexedArray
    held_out: IndexedArray
    test: Examples
    pooled_test: Examples
    train_sample: Examples
    schema: Schema
    has_named_columns: bool
    test_split_name: str
    test_copy_count: int
    validation_copy_count: int
    is_test_leaked: bool
    training_digests: np.ndarray
    warnings: list[str]
    input_paths: np.ndarray | None
    fingerprint_parts: tuple[list[IndexedArray], list[np.ndarray]]

    @property
    def inputs(self) -> IndexedArray:
        """Every input that training reads."""
        return self.labeled.x + self.pool

    def compute_fingerprint(self) -> str:
        """Identifies the data of a stored run, as it was before copies were removed."""
        input_groups, label_arrays = self.fingerprint_parts
        digests = [
            hash_rows(row for x in group.iter_chunks() for row in x) for group in input_groups
        ]
        content = b"".join(array.tobytes() for array in digests + label_arrays)
        return hashlib.sha256(content + repr(self.schema.classes).encode()).hexdigest()

    def read_inputs_at(self, size: int) -> IndexedArray:
        """Returns the images of `inputs` at `size`×`size`, decoded again if they have files."""
        return encoding.read_images_at(size, self.inputs, self.input_paths, self.schema.pixel_max)


def _read_sources(options: DataOptions, context: ReadContext) -> tuple[dict[str, RawSplit], str]:
    """Returns the raw splits by role, and the name of the test split."""
    source = sources.open_source(options.data, context, needs_labels=True)
    if TRAIN not in source:
        raise InputError(
            f"--data has no training split, only {format_names(r.name for r in source.values())}."
            " Add train/ or x_train and y_train."
        )
    splits = {TRAIN: sources.read_split(source.pop(TRAIN), context)}
    if UNLABELED in source:
        splits[UNLABELED] = sources.read_split(source.pop(UNLABELED), context)
    if options.unlabeled is not None:
        pools = sources.open_source(options.unlabeled, context, needs_labels=False)
        if TRAIN not in pools and UNLABELED not in pools:
            raise InputError("--unlabeled holds only a test or validation split. Give a pool.")
        for role in filter(pools.__contains__, (TRAIN, UNLABELED)):
            splits[f"{_POOL} {role}"] = sources.read_split(pools.pop(role), context)
        context.warn_unread((reader.name for reader in pools.values()), "--unlabeled")

    test_source, test_name = source, _HOLDOUT_NAME
    if options.test is not None:
        test_source = sources.open_source(options.test, context, needs_labels=True)
    roles = [TEST, VALIDATION] if test_source.keys() & {TEST, VALIDATION} else [*test_source][:1]
    if test := sources.read_test_split(test_source, context, roles):
        test_name, splits[TEST] = test_source.pop(test[0]).name, test[1]
        test_name = "test" if test_name == UNSPLIT else test_name
    if VALIDATION in source and options.labels is None and options.validation != 0:
        splits[VALIDATION] = sources.read_split(source.pop(VALIDATION), context)
    advice = " Under --labels or --validation=0, a validation split is not used."
    unread_names = (reader.name for reader in source.values())
    context.warn_unread(unread_names, "--data", advice if VALIDATION in source else "")
    return splits, test_name


def _validate_sources(splits: dict[str, RawSplit], options: DataOptions) -> None:
    train = splits[TRAIN]
    for split in splits.values():
        has_same_shape = split.is_table or split.x.shape[1:] == train.x.shape[1:]
        if split.is_table != train.is_table or not has_same_shape:
            raise InputError(
                f"The training examples have the shape {train.x.shape[1:]}, and those of "
                f"{split.name} have {split.x.shape[1:]}. All sources must hold one kind of input."
            )
    is_listed = any(split.is_image_list for split in splits.values())
    has_column_options = options.text_columns or options.ignore
    if not train.is_table and (has_column_options or (options.label_column and not is_listed)):
        raise InputError("--label_column, --text_columns and --ignore are for tables only.")


class _Catalog:
    """The examples of all raw splits under one index, from which each final split selects."""

    def __init__(self, splits: dict[str, RawSplit], options: DataOptions) -> None:
        self._splits, self._options = splits, options
        sizes = [len(split) for split in splits.values()]
        self._ranges = dict(
            zip(splits, np.split(np.arange(sum(sizes)), np.cumsum(sizes)), strict=False)
        )
        self.labels = np.concatenate([split.labels for split in splits.values()])
        self.index = np.concatenate([np.arange(size) for size in sizes])
        self.names = np.concatenate([split.example_names for split in splits.values()])

    def get_indices(self, *roles: str) -> np.ndarray:
        ranges = [self._ranges[role] for role in roles if role in self._ranges]
        return np.concatenate([np.arange(0), *ranges])

    def get_labeled_indices(self, role: str) -> np.ndarray:
        indices = self.get_indices(role)
        return indices[self.labels[indices] != labels.UNLABELED]

    def get_paths(self, indices: np.ndarray) -> np.ndarray | None:
        splits = self._splits.values()
        paths = np.concatenate([[None] * len(s) if s.paths is None else s.paths for s in splits])
        return paths[indices] if all(paths[indices]) else None

    def fit_table(self, indices: np.ndarray, warnings: list[str]) -> TableEncoder | None:
        """Returns the encoder of the rows at `indices`, or None for images."""
        frames = [
            split.x[is_selected]
            for role, split in self._splits.items()
            if isinstance(split.x, pd.DataFrame)
            and (is_selected := np.isin(self._ranges[role], indices)).any()
        ]
        options = self._options
        text_columns, ignore = map(fields.parse_list, (options.text_columns, options.ignore))
        if not frames:
            return None
        return TableEncoder.fit(frames, warnings, options.label_column, text_columns, ignore)

    def list_pool(self, pixel_bounds: tuple[float, float]) -> np.ndarray:
        """Returns the unlabeled examples. One in --data or an image list is not counted twice."""
        train = self.get_indices(TRAIN)
        own_pool = [train[self.labels[train] == labels.UNLABELED], self.get_indices(UNLABELED)]
        added = self.get_indices(f"{_POOL} {TRAIN}", f"{_POOL} {UNLABELED}")
        if len(added):
            is_test_listed = TEST in self._splits and self._splits[TEST].is_image_list
            own = self.get_indices(TRAIN, UNLABELED, *[TEST] * is_test_listed)
            table = self.fit_table(np.concatenate([own, added]), [])
            _, digests = encoding.encode_splits([*self._splits.values()], table, pixel_bounds, [])
            added_digests = pd.Series(digests[added])
            own_counts = added_digests.map(pd.Series(digests[own]).value_counts()).fillna(0)
            added = added[added_digests.groupby(digests[added]).cumcount() >= own_counts]
        return np.concatenate([*own_pool, added])


def _count_labels(
    options: DataOptions, available_count: int, class_count: int, validation_fraction: float | None
) -> tuple[int, int]:
    """Returns the number of visible labels, and the number of those that validation takes."""
    default_count = named.DIGITS_LABEL_COUNT if named.is_demo(options.data) else available_count
    label_count = options.labels or default_count
    if not class_count <= label_count <= available_count:
        raise InputError(
            f"--labels={label_count} must lie between the {class_count} classes and the "
            f"{available_count:,} labeled training examples."
        )
    validation_count = options.validation
    if validation_count is None:
        fraction = validation_fraction or (0.05 if label_count >= 200 else 0.0)
        validation_count = min(int(label_count * fraction), 1000, label_count - class_count)
    if validation_count > label_count - class_count:
        raise InputError(
            f"--validation={validation_count} leaves too few of the {label_count} labels. Lower it."
        )
    return label_count, validation_count


def _assign_labeled_examples(
    catalog: _Catalog,
    options: DataOptions,
    classes: list[str],
    validation_fraction: float | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the indices of the labeled, hidden-label, validation and test examples."""
    train, validation, test = map(catalog.get_labeled_indices, (TRAIN, VALIDATION, TEST))
    for role, indices in ((TEST, test), (VALIDATION, validation)):
        if unknown_classes := sorted(set(catalog.labels[indices]) - set(classes)):
            raise InputError(
                f"The {role} set has the class {format_names(map(repr, unknown_classes))}, which "
                f"the training labels lack ({format_names(classes)}). Rename or remove it."
            )
    if not len(test):
        holdout_count = max(round(_HOLDOUT_FRACTION * len(train)), 1)
        train_count = max(len(train) - holdout_count, len(classes))
        if train_count == len(train):
            raise InputError("Each class has one label, so none is left to test on. Give --test.")
        train, test = split_stratified(catalog.labels, train, train_count, rng)
    if len(validation):
        count = options.validation or len(validation)
        validation, _ = split_stratified(catalog.labels, validation, count, rng)
        return rng.permutation(train), train[:0], validation, test
    label_count, count = _count_labels(options, len(train), len(classes), validation_fraction)
    visible, hidden = split_stratified(catalog.labels, train, label_count, rng)
    labeled, validation = split_stratified(catalog.labels, visible, label_count - count, rng)
    return labeled, hidden, validation, test


def load_splits(
    options: DataOptions,
    *,
    seed: int = 0,
    input_shape: Sequence[int | None] = (),
    pixel_bounds: tuple[float, float] = (0.0, 1.0),
    validation_fraction: float | None = None,
    seen_digests: np.ndarray | None = None,
) -> Splits:
    """Reads the sources and splits them, by `seed` and in proportion to the classes.

    Args:
        input_shape: The input shape of a given network, without the batch axis.
        validation_fraction: Replaces the default fraction of labels and pool for validation.
        seen_digests: The training digests of a model that this run reuses. Test and validation
            examples among them are removed, as copies are.
    """
    text_columns = fields.parse_list(options.text_columns)
    context = sources.create_context(options, Schema(), input_shape, pixel_bounds, text_columns)
    raw_splits, test_name = context.read_with_bit_depth(lambda: _read_sources(options, context))
    warnings, bounds = context.warnings, context.pixel_bounds
    _validate_sources(raw_splits, options)
    roles = [role for role in (TRAIN, VALIDATION, TEST) if role in raw_splits]
    labeled_splits = missing_labels.clear_missing_labels(
        [raw_splits[role] for role in roles], options.missing_label, [], warnings
    )
    raw_splits.update(zip(roles, labeled_splits, strict=True))
    encoder = LabelEncoder.fit(raw_splits[TRAIN].labels)
    if len(encoder.classes) < 2:
        raise InputError(
            "--data needs labeled training examples of at least two classes: class directories, "
            "x_train and y_train in an .npz, or a table's --label_column."
        )
    for role in roles[1:]:
        if count := np.count_nonzero(raw_splits[role].labels == labels.UNLABELED):
            warnings.append(f"{count:,} {role} examples have no label, and are not used.")

    catalog, rng = _Catalog(raw_splits, options), np.random.default_rng(seed)
    labeled, hidden, validation, test = _assign_labeled_examples(
        catalog, options, encoder.classes, validation_fraction, rng
    )
    pool = np.concatenate([hidden, catalog.list_pool(bounds)])
    table = catalog.fit_table(np.concatenate([labeled, pool]), warnings)
    x, digests = encoding.encode_splits([*raw_splits.values()], table, bounds, warnings)

    def select_examples(indices: np.ndarray) -> Examples:
        y = encoder.encode(catalog.labels[indices])
        return Examples(x.select(indices), y, catalog.index[indices], catalog.names[indices])

    order = rng.permutation(len(pool))
    held_count = min(int(len(pool) * (validation_fraction or 0.05)), 512) if len(pool) >= 400 else 0
    pool, held_out = pool[np.sort(order[held_count:])], pool[order[:held_count]]
    train_sample = np.concatenate([labeled, hidden[~np.isin(hidden, held_out)]])
    test = test[shuffle_if_sorted(catalog.labels[test], seed)]
    test, pooled_test = np.split(test, [-(-len(test) // 5) if options.transductive else len(test)])
    pool = np.concatenate([pool, pooled_test])

    inputs, validation_inputs = np.append(labeled, pool), np.append(validation, held_out)
    seen_digests = np.append(digests[inputs], digests[:0] if seen_digests is None else seen_digests)
    training_digests = np.union1d(seen_digests, digests[validation_inputs])
    is_validation_copy = np.isin(digests[validation], seen_digests)
    is_test_copy = np.isin(digests[test], training_digests)
    return Splits(
        labeled=select_examples(labeled),
        validation=select_examples(validation[~is_validation_copy]),
        pool=x.select(pool),
        held_out=x.select(held_out),
        test=select_examples(np.sort(test if is_test_copy.all() else test[~is_test_copy])),
        pooled_test=select_examples(pooled_test),
        train_sample=select_examples(train_sample[rng.permutation(len(train_sample))]),
        schema=Schema(encoder.classes, table, None if table else bounds, context.pixel_max),
        has_named_columns=raw_splits[TRAIN].has_named_columns,
        test_split_name=test_name if len(catalog.get_labeled_indices(TEST)) else _HOLDOUT_NAME,
        test_copy_count=int(is_test_copy.sum()),
        validation_copy_count=int(is_validation_copy.sum()),
        is_test_leaked=bool(is_test_copy.all()),
        training_digests=training_digests,
        warnings=list(dict.fromkeys(warnings)),
        input_paths=catalog.get_paths(inputs),
        fingerprint_parts=(
            [x.select(indices) for indices in (inputs, validation_inputs, test)],
            [encoder.encode(catalog.labels[indices]) for indices in (labeled, validation, test)],
        ),
    )
