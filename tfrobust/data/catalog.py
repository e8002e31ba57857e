"""The examples of all of a training run's sources, under one index."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tfrobust.data import groups, labels, sources
from tfrobust.data.options import DataOptions
from tfrobust.data.raw_split import RawSplit, ReadContext
from tfrobust.data.split_names import TEST, TRAIN, UNLABELED, UNSPLIT, VALIDATION
from tfrobust.utils import fields
from tfrobust.utils.errors import InputError, format_names

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality

HOLDOUT_NAME = "held-out fifth"
_POOL = "pool"  # The role of a split of --unlabeled.


def read_sources(options: DataOptions, context: ReadContext) -> tuple[dict[str, RawSplit], str]:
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

    test_source, test_name = source, HOLDOUT_NAME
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


def validate_sources(splits: dict[str, RawSplit], options: DataOptions) -> None:
    train = splits[TRAIN]
    for split in splits.values():
        has_same_shape = split.frame is not None or split.x.shape[1:] == train.x.shape[1:]
        if split.modality_type is not train.modality_type or not has_same_shape:
            raise InputError(
                f"The training examples have the shape {train.x.shape[1:]}, and those of "
                f"{split.name} have {split.x.shape[1:]}. All sources must hold one kind of input."
            )
    train.modality_type.validate_options(options)
    has_columns = any(
        s.frame is not None or s.metadata is not None or s.is_image_list for s in splits.values()
    )
    if options.label_column and not has_columns:
        raise InputError("--label_column is for tables only, and for lists of images.")


class Catalog:
    """The examples of all raw splits under one index, from which each final split selects.

    Attributes:
        groups: Each example's value in the group column, or "".
    """

    def __init__(
        self, splits: dict[str, RawSplit], options: DataOptions, context: ReadContext
    ) -> None:
        self._splits, self._options, warnings = splits, options, context.warnings
        sizes = [len(split) for split in splits.values()]
        self._ranges = dict(
            zip(splits, np.split(np.arange(sum(sizes)), np.cumsum(sizes)), strict=False)
        )
        self.labels = np.concatenate([split.labels for split in splits.values()])
        self.index = np.concatenate([np.arange(size) for size in sizes])
        self.names = np.concatenate([split.example_names for split in splits.values()])
        ignored_columns = context.ignored_columns + self._find_id_columns(warnings)
        self._context = dataclasses.replace(context, ignored_columns=ignored_columns)
        self.groups = np.concatenate([self._read_groups(role, warnings) for role in splits])

    def _find_id_columns(self, warnings: list[str]) -> list[str]:
        """Returns the group column and the other repeated ids, none of which is a feature."""
        train, column = self._splits[TRAIN], self._options.group_column
        text_columns, ignore = map(
            fields.parse_list, (self._options.text_columns, self._options.ignore)
        )
        if column is None:
            groups.require_group_column(train, text_columns)
            return []
        own_names = [] if column == groups.INDEPENDENT else [column]
        names = groups.list_repeated_ids(train, [*text_columns, *ignore, *own_names])
        if train.frame is not None:
            warnings += [f"The column {name!r} is left out, as a repeated id." for name in names]
        return own_names + names

    def _read_groups(self, role: str, warnings: list[str]) -> np.ndarray:
        split, column = self._splits[role], self._options.group_column
        if column is not None and column != groups.INDEPENDENT:
            is_required = role == TRAIN or bool(len(self.get_labeled_indices(role)))
            is_required &= not role.startswith(_POOL)
            if (names := groups.read_groups(split, column, is_required)) is not None:
                return names
            warnings.append(
                f"{split.name} has no column {column!r}, so its unlabeled examples may belong to "
                "the subjects of the test set. If they do, the figures are too high."
            )
        return np.full(len(split), "", object)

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

    def fit_modality(self, indices: np.ndarray, warnings: list[str]) -> "Modality":
        """Returns the modality, fitted to the examples at `indices`."""
        parts = [
            split.x[mask] if isinstance(split.x, pd.DataFrame) else split.x.select(mask)
            for role, split in self._splits.items()
            if (mask := np.isin(self._ranges[role], indices)).any()
        ]
        context = dataclasses.replace(self._context, warnings=warnings)
        return self._splits[TRAIN].modality_type.fit(parts, self._options, context)

    def list_pool(self) -> np.ndarray:
        """Returns the unlabeled examples. One that --data has too is not counted twice."""
        train = self.get_indices(TRAIN)
        own_pool = [train[self.labels[train] == labels.UNLABELED], self.get_indices(UNLABELED)]
        added = self.get_indices(f"{_POOL} {TRAIN}", f"{_POOL} {UNLABELED}")
        if len(added):
            listed_roles = [
                role
                for role, split in self._splits.items()
                if role in (VALIDATION, TEST) and (split.is_image_list or split.has_split_column)
            ]
            own = self.get_indices(TRAIN, UNLABELED, *listed_roles)
            modality = self.fit_modality(np.concatenate([own, added]), [])
            digests = modality.encode_splits([*self._splits.values()], [])[1].digests
            added_digests = pd.Series(digests[added])
            own_counts = added_digests.map(pd.Series(digests[own]).value_counts()).fillna(0)
            added = added[added_digests.groupby(digests[added]).cumcount() >= own_counts]
        return np.concatenate([*own_pool, added])
