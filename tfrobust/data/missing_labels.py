"""Labels such as -1 and NA, which are classes in some sources and mean unlabeled in others."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfrobust.data import labels
from tfrobust.data.csv_files import MISSING_VALUES, normalize_name
from tfrobust.data.raw_split import RawSplit
from tfrobust.utils.errors import InputError, format_names

_MARKERS = {*MISSING_VALUES, "-1", "unlabeled", "unlabelled"}
_CLASS_LIKE_MARKERS = ("na", "null")  # North America; the null class.


def _infer_missing_labels(label_sets: list[set[str]], markers: set[str]) -> set[str]:
    """Returns the `markers` that mean unlabeled, given the distinct labels of each split."""
    classes = set().union(*label_sets) - markers
    labeled_sets = [label_set for label_set in label_sets if label_set - markers]
    for marker in sorted(markers):
        occurrences = [marker in label_set for label_set in labeled_sets]
        if marker == "-1" and any(occurrences):
            if classes <= {"1", "+1"} or any(re.fullmatch(r"-\d+", name) for name in classes):
                markers = markers - {marker}
                continue
            is_ambiguous = classes <= {"0", "1", "+1"} and all(occurrences)
        else:
            has_names = not all(name.lstrip("-").isdecimal() for name in classes)
            is_ambiguous = has_names and marker.lower() in _CLASS_LIKE_MARKERS and any(occurrences)
        if is_ambiguous:
            raise InputError(
                f"The label {marker!r}, beside {format_names(map(repr, sorted(classes)), 5)}, is "
                f"ambiguous. Pass --missing_label={marker} if it means unlabeled, or "
                "--missing_label=none if it is a class."
            )
    return markers


def _normalize_label(name: str) -> str:
    return normalize_name(name).rstrip(".")


def _unify_spellings(split: RawSplit, classes: set[str]) -> RawSplit:
    """Renames each label that differs from one of `classes` only in case, spacing or a period."""
    spellings, names = collections.defaultdict(list), set(split.labels) - {labels.UNLABELED}
    for name in classes - {labels.UNLABELED}:
        spellings[_normalize_label(name)].append(name)
    counts = collections.Counter(map(_normalize_label, names))
    renamed = {
        name: spellings[key][0]
        for name in names - classes
        if len(spellings[(key := _normalize_label(name))]) == counts[key] == 1
    }
    new_labels = np.array([renamed.get(name, name) for name in split.labels], object)
    return dataclasses.replace(split, labels=new_labels)


def _validate_spellings(names: set[str]) -> None:
    spellings = collections.defaultdict(list)
    for name in labels.list_classes(np.array(list(names), object)):
        spellings[_normalize_label(name)].append(repr(name))
    if duplicates := next((group for group in spellings.values() if len(group) > 1), None):
        raise InputError(
            f"The labels {format_names(duplicates)} differ only in case, spacing or a period. "
            "Spell each class one way, or give distinct classes distinct names."
        )


def _clear_labels(split: RawSplit, markers: set[str]) -> RawSplit:
    is_missing = pd.Index(split.labels, dtype=object).isin(markers)
    return dataclasses.replace(split, labels=np.where(is_missing, labels.UNLABELED, split.labels))


def clear_missing_labels(
    splits: Sequence[RawSplit], missing_label: str | None, classes: list[str], warnings: list[str]
) -> list[RawSplit]:
    """Replaces the labels that mean unlabeled by `UNLABELED`.

    `missing_label` decides which those are; else a model's `classes`; else the other labels.
    A class takes its spelling from `classes`, else from the first split.
    """
    splits = [_unify_spellings(split, set(classes or splits[0].labels)) for split in splits]
    label_sets = [set(split.labels) - {labels.UNLABELED} for split in splits]
    names = set().union(*label_sets)
    markers = {name for name in names if name.lower() in _MARKERS}
    is_array = not splits[0].has_named_columns and splits[0].paths is None
    if missing_label is not None:
        key = str(missing_label)
        markers = {n for n in names if key != "none" and normalize_name(n) == normalize_name(key)}
    else:
        markers = markers - set(classes) if classes else _infer_missing_labels(label_sets, markers)
        if reported_markers := sorted(markers - {"-1"} if is_array else markers):
            warnings.append(
                f"Examples labeled {format_names(map(repr, reported_markers))} are read as "
                "unlabeled. If that is a class, train with --missing_label=none."
            )
    if splits[0].has_named_columns or splits[0].is_image_list:
        _validate_spellings(names - markers)
    return [_clear_labels(split, markers) for split in splits]


def clear_markers(split: RawSplit, classes: list[str]) -> RawSplit:
    """Takes every marker outside `classes` as unlabeled, where no result depends on the labels."""
    markers = {name for name in set(split.labels) if name.lower() in _MARKERS}
    return _clear_labels(split, markers - set(classes))
