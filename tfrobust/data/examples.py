"""The examples on which a stored model is evaluated or run, and samples of them."""

import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tfrobust.data import groups, missing_labels, sources
from tfrobust.data.copies import Exclusion, TrainingIndex
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.labels import list_classes, split_stratified
from tfrobust.data.options import SourceOptions
from tfrobust.data.raw_split import RawSplit
from tfrobust.data.records import Records
from tfrobust.data.schema import Schema
from tfrobust.data.split_names import TEST, TRAIN, UNLABELED, UNSPLIT, VALIDATION
from tfrobust.utils.errors import InputError

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality

_SAME_GROUPS = (
    " A training example's group counts too. If these subjects are new, give them other ids."
)


@dataclasses.dataclass(frozen=True)
class LoadedExamples:
    """One split of a source, in the form that a model takes.

    Attributes:
        labels: Class names, with "" for an unlabeled example.
        index: Each example's index in its split.
        names: Each example's file name, or its row number from 1.
        groups: Each example's value in the group column, or "".
        paths: Each image's file, if it has one.
        frame: A table's rows before encoding, without the label column.
        modality: The schema's, or for a model without one, one that is fitted to these examples.
        split_name: The split's name in its source, or "all" if the source has no splits.
        is_training_split: Whether the source has only a split that is named as training data.
        excluded_count: The number of examples that were removed as training examples.
        exclusion: Those that `load_examples` removed.
    """

    x: IndexedArray
    labels: np.ndarray
    index: np.ndarray
    names: np.ndarray
    groups: np.ndarray
    paths: np.ndarray | None
    frame: pd.DataFrame | None
    modality: "Modality"
    has_named_columns: bool
    split_name: str
    is_training_split: bool
    excluded_count: int
    exclusion: Exclusion
    warnings: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, indices: slice | np.ndarray) -> "LoadedExamples":
        return dataclasses.replace(
            self,
            x=self.x.select(indices),
            labels=self.labels[indices],
            index=self.index[indices],
            names=self.names[indices],
            groups=self.groups[indices],
            paths=None if self.paths is None else self.paths[indices],
            frame=None if self.frame is None else self.frame.iloc[indices],
        )


def shuffle_if_sorted(labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns all indices in order, or in a seeded random order if `labels` are sorted by class."""
    run_count, class_count = 1 + np.count_nonzero(labels[1:] != labels[:-1]), len(set(labels))
    is_sorted = class_count > 1 and run_count <= max(class_count, len(labels) // 50)
    indices = np.arange(len(labels))
    return np.random.default_rng(seed).permutation(indices) if is_sorted else indices


def sample_examples(labels: np.ndarray, request: int | str | None, seed: int) -> np.ndarray:
    """Returns sorted indices: a stratified sample for N, the first N for ":N", all for None."""
    labels, indices = np.asarray(labels), np.arange(len(labels))
    if request is None:
        return indices
    if not (match := re.fullmatch(r"(:?)0*([1-9]\d*)", str(request).strip())):
        raise InputError(
            "--examples must be N, for a random sample, or :N, for the first N, with N at least "
            f"1; got {request!r}."
        )
    count = int(match[2])
    if count >= len(labels):
        return indices
    if match[1]:
        return np.sort(shuffle_if_sorted(labels, seed)[:count])
    # One example of each class keeps a rare class in the sample, but would bias a small sample.
    min_per_class = int(count >= 10 * len(set(labels)))
    rng = np.random.default_rng(seed)
    return np.sort(split_stratified(labels, indices, count, rng, min_per_class)[0])


def _validate_directory_order(split: RawSplit) -> None:
    classes = list_classes(split.labels)
    if split.has_class_directories and classes != sorted(classes):
        raise InputError(
            f"The order of the model's outputs is ambiguous for the directories of {split.name}. "
            f"If it was trained from directories by Keras, which sorts them as text, pass "
            f"--classes={','.join(sorted(classes))}. For numeric order, pass "
            f"--classes={','.join(classes)}."
        )


def _read_groups(
    split: RawSplit, options: SourceOptions, schema: Schema, warnings: list[str]
) -> np.ndarray:
    """Reads the column that `options` names, or else the one that the model was trained with."""
    column = options.group_column or schema.group_column
    if column is None:
        groups.require_group_column(
            split, schema.modality.list_category_columns() if schema.modality else []
        )
    elif column != groups.INDEPENDENT:
        if (names := groups.read_groups(split, column, bool(options.group_column))) is not None:
            return names
        warnings.append(
            f"{split.name} lacks the model's group column {column!r}, so its examples are taken "
            "to be independent, and of new subjects."
        )
    return np.full(len(split), "", object)


def load_examples(
    options: SourceOptions,
    *,
    schema: Schema | None,
    input_shape: Sequence[int | None] = (),
    pixel_bounds: tuple[float, float] = (0.0, 1.0),
    training_index: TrainingIndex | None = None,
    for_evaluation: bool,
    for_labeling: bool = False,
) -> LoadedExamples:
    """Reads the test split of `options.data`, else its validation split, else what it has.

    Args:
        schema: The model's schema, as far as it is known.
        input_shape: The model's input shape without the batch axis.
        training_index: `Splits.training_index` of the model.
        for_evaluation: Whether to prefer a split with labels, and to exclude the examples in
            `training_index` and copies of the source's own training split.
        for_labeling: Whether to read the unlabeled split, else the training split, and never
            another. Without a modality in `schema`, text and missing values are then accepted.
    """
    schema = schema or Schema()
    context = sources.create_context(options, schema, input_shape, pixel_bounds)
    needs_labels = for_evaluation and options.label_column is not None
    merge_splits = not (for_evaluation or for_labeling)
    source = sources.open_source(
        options.data, context, needs_labels=needs_labels, merge_splits=merge_splits
    )

    def read_splits() -> tuple[str, list[RawSplit]]:
        if for_evaluation and (
            test := sources.read_test_split(source, context, [TEST, VALIDATION])
        ):
            training = [sources.read_split(source[TRAIN], context)] if TRAIN in source else []
            return test[0], [test[1], *training]
        roles = (UNLABELED, TRAIN) if for_labeling else (TEST, VALIDATION, TRAIN, UNLABELED)
        if not (role := next(filter(source.__contains__, roles), None)):
            raise InputError("--data holds only a test or validation split. Give a pool.")
        return role, [sources.read_split(source[role], context)]

    role, (split, *training_splits) = context.read_with_bit_depth(read_splits)
    if for_evaluation:
        [split] = missing_labels.clear_missing_labels(
            [split], options.missing_label, schema.classes, context.warnings
        )
        if not schema.classes:
            _validate_directory_order(split)
    else:
        split = missing_labels.clear_markers(split, schema.classes)
        context.warn_unread((source[r].name for r in source if r != role), "--data")
    kind, stored = split.modality_type, schema.modality
    kind.validate_options(options)
    if stored is not None and not isinstance(stored, kind):
        raise InputError(f"The model was trained on {stored.name}, and --data holds {kind.name}.")
    modality = (
        stored.adopt_context(context)
        if stored
        else kind.fit_external(split, options, context, for_labeling)
    )

    def encode_split(split: RawSplit, warnings: list[str]) -> tuple[IndexedArray, Records]:
        x, records = modality.encode_splits([split], warnings)
        if for_evaluation or options.group_column:
            names = _read_groups(split, options, schema, warnings)
            records = dataclasses.replace(records, groups=names)
        return x, records

    x, records = encode_split(split, context.warnings)
    index = (for_evaluation and training_index) or TrainingIndex()
    for training_split in training_splits:
        if training_split.x.shape[1:] == split.x.shape[1:]:
            index += TrainingIndex.fit(encode_split(training_split, [])[1], training_split.labels)
    matches = index.find_matches(records)
    is_copy = matches.is_copy
    if is_copy.all():
        raise InputError(
            f"All {len(split):,} examples of {split.name} are training examples or copies of "
            "them. Pass held-out examples as --data."
            + (_SAME_GROUPS if records.groups.astype(bool).any() else "")
        )
    examples = LoadedExamples(
        x=x,
        labels=split.labels,
        index=np.arange(len(split)),
        names=split.example_names,
        groups=records.groups,
        paths=split.paths,
        frame=split.frame,
        modality=modality,
        has_named_columns=split.has_named_columns,
        split_name=source[role].name,
        is_training_split=role == TRAIN and source[role].name != UNSPLIT,
        excluded_count=int(is_copy.sum()),
        exclusion=Exclusion.create(x, split.labels, matches),
        warnings=list(dict.fromkeys(context.warnings)),
    )
    return examples.select(np.flatnonzero(~is_copy)) if is_copy.any() else examples
