"""The assignment of examples to training, validation and testing."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfrobust.data import groups, labels, missing_labels, named, sources
from tfrobust.data.catalog import HOLDOUT_NAME, Catalog, read_sources, validate_sources
from tfrobust.data.copies import Exclusion, TrainingIndex
from tfrobust.data.digests import hash_examples
from tfrobust.data.examples import shuffle_if_sorted
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.labels import LabelEncoder, split_stratified
from tfrobust.data.options import DataOptions
from tfrobust.data.schema import Schema
from tfrobust.data.split_names import TEST, TRAIN, VALIDATION
from tfrobust.utils import fields
from tfrobust.utils.errors import InputError, format_names

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality

_HOLDOUT_FRACTION = 0.2


@dataclasses.dataclass(frozen=True)
class Examples:
    """Encoded examples.

    Attributes:
        y: Class indices, or -1 for an unlabeled example.
        index: Each example's index in its source's split.
        names: Each example's file name, or its row number from 1.
        groups: Each example's value in the group column, or "".
    """

    x: IndexedArray
    y: np.ndarray
    index: np.ndarray
    names: np.ndarray
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def select(self, indices: slice | np.ndarray) -> "Examples":
        x, *arrays = vars(self).values()
        return Examples(x.select(indices), *(array[indices] for array in arrays))

    def __add__(self, other: "Examples") -> "Examples":
        (x, *arrays), (other_x, *other_arrays) = vars(self).values(), vars(other).values()
        return Examples(x + other_x, *map(np.append, arrays, other_arrays))


@dataclasses.dataclass(frozen=True)
class Splits:
    """The data of a training run.

    Attributes:
        held_out: Unlabeled inputs for validation.
        unlabeled_test: The examples of `held_out` that are no copies of training examples.
        test: In source order. It has no copy, unless every test example is one.
        exclusion: The copies of training or validation inputs among the test examples.
        pooled_test: Test examples whose inputs are in `pool`, under `transductive`.
        train_sample: Training examples in random order. Only these have hidden labels, and only
            the report reads them.
        validation_copy_count: Copies of training inputs that were removed from `validation`.
        training_index: All that training and validation read.
        input_paths: The file of each row of `inputs`, if all have one.
        fingerprint_parts: The input groups and label arrays that `compute_fingerprint` hashes.
    """

    labeled: Examples
    validation: Examples
    pool: IndexedArray
    pool_groups: np.ndarray
    held_out: IndexedArray
    unlabeled_test: Examples
    test: Examples
    exclusion: Exclusion
    pooled_test: Examples
    train_sample: Examples
    classes: list[str]
    modality: "Modality"
    group_column: str | None
    test_split_name: str
    validation_copy_count: int
    training_index: TrainingIndex
    warnings: list[str]
    input_paths: np.ndarray | None
    fingerprint_parts: tuple[list[IndexedArray], list[np.ndarray]]

    @property
    def schema(self) -> Schema:
        return Schema(self.classes, self.modality, self.group_column)

    @property
    def is_test_leaked(self) -> bool:
        return not self.exclusion.kept_count

    @property
    def inputs(self) -> IndexedArray:
        """Every input that training reads."""
        return self.labeled.x + self.pool

    def compute_fingerprint(self) -> str:
        """Identifies the data of a stored run, as it was before copies were removed."""
        input_groups, label_arrays = self.fingerprint_parts
        digests = list(map(hash_examples, input_groups))
        content = b"".join(array.tobytes() for array in digests + label_arrays)
        return hashlib.sha256(content + repr(self.schema.classes).encode()).hexdigest()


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
    catalog: Catalog,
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
        train, test = groups.split_by_group(catalog.labels, catalog.groups, train, train_count, rng)
        if not len(test):
            raise InputError(
                "Each class has one value of --group_column, so no group is left to test on. Add "
                "groups, or give --test."
            )
    if len(validation):
        count = options.validation or len(validation)
        validation, _ = split_stratified(catalog.labels, validation, count, rng)
        return rng.permutation(train), train[:0], validation, test
    label_count, count = _count_labels(options, len(train), len(classes), validation_fraction)
    visible, hidden = split_stratified(catalog.labels, train, label_count, rng)
    labeled, validation = groups.split_by_group(
        catalog.labels, catalog.groups, visible, label_count - count, rng
    )
    return labeled, hidden, validation, test


def load_splits(
    options: DataOptions,
    *,
    seed: int = 0,
    input_shape: Sequence[int | None] = (),
    pixel_bounds: tuple[float, float] = (0.0, 1.0),
    validation_fraction: float | None = None,
    reused_index: TrainingIndex | None = None,
) -> Splits:
    """Reads the sources and splits them, by `seed` and in proportion to the classes.

    Args:
        input_shape: The input shape of a given network, without the batch axis.
        validation_fraction: Replaces the default fraction of labels and pool for validation.
        reused_index: The training index of the models that this run reuses. Its copies are
            removed from the test and validation examples too.
    """
    if options.transductive and options.group_column not in (None, groups.INDEPENDENT):
        raise InputError("--transductive trains on test inputs, which --group_column forbids.")
    text_columns = fields.parse_list(options.text_columns)
    context = sources.create_context(options, Schema(), input_shape, pixel_bounds, text_columns)
    raw_splits, test_name = context.read_with_bit_depth(lambda: read_sources(options, context))
    warnings = context.warnings
    validate_sources(raw_splits, options)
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

    catalog, rng = Catalog(raw_splits, options, context), np.random.default_rng(seed)
    labeled, hidden, validation, test = _assign_labeled_examples(
        catalog, options, encoder.classes, validation_fraction, rng
    )
    has_own_test = bool(len(catalog.get_labeled_indices(TEST)))
    if not has_own_test and not catalog.groups.astype(bool).any():
        warnings += groups.check_time_order(raw_splits[TRAIN])
    pool = np.concatenate([hidden, catalog.list_pool()])
    pool = groups.remove_groups(catalog.groups, pool, np.append(validation, test))
    modality = catalog.fit_modality(np.concatenate([labeled, pool]), warnings)
    x, records = modality.encode_splits([*raw_splits.values()], warnings)
    records = dataclasses.replace(records, groups=catalog.groups)
    visible_labels = np.full(len(x), labels.UNLABELED, object)
    visible_labels[labeled] = catalog.labels[labeled]

    def select_examples(indices: np.ndarray, names: np.ndarray = catalog.labels) -> Examples:
        arrays = catalog.index[indices], catalog.names[indices], catalog.groups[indices]
        return Examples(x.select(indices), encoder.encode(names[indices]), *arrays)

    def build_index(indices: np.ndarray) -> TrainingIndex:
        index = TrainingIndex.fit(records.select(indices), visible_labels[indices])
        return index + (reused_index or TrainingIndex())

    def remove_copies(indices: np.ndarray) -> np.ndarray:
        return indices[~input_index.find_matches(records.select(indices)).is_copy]

    held_count = min(int(len(pool) * (validation_fraction or 0.05)), 512) if len(pool) >= 400 else 0
    pool, held_out = groups.draw_groups(catalog.groups, pool, labeled, held_count, rng)
    train_sample = np.concatenate([labeled, hidden[np.isin(hidden, pool)]])
    test = test[shuffle_if_sorted(catalog.labels[test], seed)]
    test, pooled_test = np.split(test, [-(-len(test) // 5) if options.transductive else len(test)])
    pool = np.concatenate([pool, pooled_test])

    inputs, validation_inputs = np.append(labeled, pool), np.append(validation, held_out)
    input_index = build_index(inputs)
    training_index = build_index(np.append(inputs, validation_inputs))
    distinct_validation = remove_copies(validation)
    matches = training_index.find_matches(records.select(test))
    return Splits(
        labeled=select_examples(labeled),
        validation=select_examples(distinct_validation),
        pool=x.select(pool),
        pool_groups=catalog.groups[pool],
        held_out=x.select(held_out),
        unlabeled_test=select_examples(remove_copies(held_out), visible_labels),
        test=select_examples(np.sort(test[~matches.is_copy | matches.is_copy.all()])),
        exclusion=Exclusion.create(x.select(test), catalog.labels[test], matches),
        pooled_test=select_examples(pooled_test),
        train_sample=select_examples(train_sample[rng.permutation(len(train_sample))]),
        classes=encoder.classes,
        modality=modality,
        group_column=options.group_column,
        test_split_name=test_name if has_own_test else HOLDOUT_NAME,
        validation_copy_count=len(validation) - len(distinct_validation),
        training_index=training_index,
        warnings=list(dict.fromkeys(warnings)),
        input_paths=catalog.get_paths(inputs),
        fingerprint_parts=(
            [x.select(indices) for indices in (inputs, validation_inputs, test)],
            [encoder.encode(catalog.labels[indices]) for indices in (labeled, validation, test)],
        ),
    )


def withhold_examples(splits: Splits, label_count: int, pool_count: int, seed: int) -> Splits:
    """Moves about `label_count` labels to `validation`, and `pool_count` inputs to `held_out`."""
    rng, labeled = np.random.default_rng(seed), splits.labeled
    kept_count = max(len(labeled) - label_count, len(splits.classes))
    kept, holdout_indices = groups.split_by_group(
        labeled.y, labeled.groups, np.arange(len(labeled)), kept_count, rng
    )
    input_groups = np.append(labeled.groups, splits.pool_groups)
    pool = groups.remove_groups(
        input_groups, len(labeled) + np.arange(len(splits.pool)), holdout_indices
    )
    pool, held_out = groups.draw_groups(input_groups, pool, kept, pool_count, rng)
    kept_inputs = np.append(kept, pool)
    inputs, label_arrays = splits.fingerprint_parts
    return dataclasses.replace(
        splits,
        labeled=labeled.select(kept),
        validation=splits.validation + labeled.select(holdout_indices),
        pool=splits.inputs.select(pool),
        pool_groups=input_groups[pool],
        held_out=splits.held_out + splits.inputs.select(np.sort(held_out)),
        input_paths=None if splits.input_paths is None else splits.input_paths[kept_inputs],
        fingerprint_parts=(inputs, [*label_arrays, kept_inputs]),
    )
