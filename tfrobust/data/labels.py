"""Labels in any of their usual forms, as class names and as class indices."""

import dataclasses
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfrobust.utils.errors import InputError, format_names

UNLABELED = ""
MAX_CLASS_COUNT = 10_000
_MAX_OVERSAMPLING_FACTOR = 10


def _format_label(label: Any) -> str:
    if isinstance(label, bytes):
        label = label.decode()
    if isinstance(label, str):
        # macOS and Linux encode an accented directory name with different code points.
        return unicodedata.normalize("NFC", label.strip())
    if not float(label).is_integer():
        raise InputError(f"Labels must be integers or class names; got {label}.")
    return str(int(label))


def to_class_names(labels: ArrayLike, *, keep_minus_one: bool = False) -> np.ndarray:
    """Converts labels of shape (N,) or (N, 1), or one-hot rows, to an object array of names.

    None, NaN and an empty name become `UNLABELED`. So does the number -1, unless `keep_minus_one`.
    """
    labels = np.asarray(labels)
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        sums = labels.sum(1)
        if labels.min(initial=0) < 0 or not np.all(np.isclose(sums, 1, atol=1e-3) | (sums == 0)):
            raise InputError("Labels with several columns must be one-hot: one class in each row.")
        labels = np.where(sums > 0, labels.argmax(1), np.nan)
    if labels.ndim == 0 or labels.size != len(labels):
        raise InputError(f"Expected one label for each example; got the shape {labels.shape}.")
    codes, values = pd.factorize(labels.ravel())
    names = [UNLABELED if v == -1 and not keep_minus_one else _format_label(v) for v in values]
    return np.array([*names, UNLABELED], dtype=object)[codes]


def list_classes(names: np.ndarray) -> list[str]:
    """Returns the distinct classes, sorted by value if all are numbers, else by name."""
    classes = sorted(set(names) - {UNLABELED})
    if len(classes) > MAX_CLASS_COUNT:
        raise InputError(
            f"There are {len(classes):,} classes, and the limit is {MAX_CLASS_COUNT:,}. Check that "
            "the labels are classes, and not ids or measurements."
        )
    return sorted(classes, key=int) if all(name.isdecimal() for name in classes) else classes


@dataclasses.dataclass(frozen=True)
class LabelEncoder:
    """Maps labels, in any form that `to_class_names` takes, to a model's output indices."""

    classes: list[str]

    @classmethod
    def fit(cls, labels: ArrayLike) -> "LabelEncoder":
        """Takes the distinct labels, sorted, as the classes."""
        return cls(list_classes(to_class_names(labels)))

    @classmethod
    def for_indices(cls, class_count: int) -> "LabelEncoder":
        """Returns the encoder of labels that are output indices already."""
        return cls([str(index) for index in range(class_count)])

    @classmethod
    def for_model(cls, labels: ArrayLike, output_count: int) -> "LabelEncoder":
        """Infers the classes of a model without class names from the labels it is evaluated on.

        Integers count from 0, or from 1 if they include `output_count` and not 0.
        """
        present = cls.fit(labels).classes
        if all(name.isdecimal() and name == str(int(name)) for name in present):
            first = int("0" not in present and str(output_count) in present)
            return cls([str(first + index) for index in range(output_count)])
        if len(present) != output_count:
            raise InputError(
                f"The model has {output_count} classes and the labels name {len(present)} "
                f"({format_names(present)}). List the model's classes in the order of its "
                "outputs, with --classes or classes=."
            )
        return cls(present)

    def encode(self, labels: ArrayLike) -> np.ndarray:
        """Returns each label's index in `classes` as int32, and -1 for an unlabeled example."""
        names = to_class_names(labels, keep_minus_one="-1" in self.classes)
        indices = pd.Index(self.classes, dtype=object).get_indexer(names)
        if unknown_classes := sorted(set(names[indices < 0]) - {UNLABELED}):
            raise InputError(
                f"The model lacks the class {format_names(map(repr, unknown_classes))}: its "
                f"classes are {format_names(self.classes)}. Rename or remove those examples."
            )
        return indices.astype(np.int32)

    def decode(self, indices: ArrayLike) -> np.ndarray:
        """Returns the class names as an object array, with `UNLABELED` for -1."""
        return np.array([*self.classes, UNLABELED], dtype=object)[np.asarray(indices, int)]


def has_rare_class(indices: ArrayLike) -> bool:
    """True if 5 * min_count < max_count and max_count >= 15, over the classes present."""
    indices = np.asarray(indices)
    counts = np.unique(indices[indices >= 0], return_counts=True)[1]
    return bool(len(counts) and 5 * counts.min() < counts.max() >= 15)


def oversample_rare_classes(indices: ArrayLike) -> np.ndarray:
    """Returns example indices, repeated so that the classes are about equally frequent.

    If no class is rare, each example occurs once.
    """
    _, codes, counts = np.unique(indices, return_inverse=True, return_counts=True)
    if not has_rare_class(indices):
        return np.arange(len(codes))
    target_count = min(counts.max(), _MAX_OVERSAMPLING_FACTOR * len(codes) / len(counts))
    repeats = np.maximum(np.rint(target_count / counts), 1).astype(int)
    return np.repeat(np.arange(len(codes)), repeats[codes])


def split_stratified(
    labels: np.ndarray,
    indices: np.ndarray,
    count: int,
    rng: np.random.Generator,
    min_per_class: int = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `count` of `indices` into `labels`, shuffled and stratified, and the others."""
    order = rng.permutation(len(indices))
    shuffled_labels = labels[indices[order]]
    groups = pd.Series(shuffled_labels).groupby(shuffled_labels)
    rank, class_size = groups.cumcount().to_numpy(), groups.transform("size").to_numpy()
    priority = np.where(rank < min_per_class, -1.0, (rank + 0.5) / class_size)
    drawn = order[np.sort(np.argsort(priority, kind="stable")[:count])]
    return indices[drawn], np.delete(indices, drawn)
