"""Examples as a source holds them, before labels and tables are encoded."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.labels import UNLABELED, to_class_names
from tfrobust.utils.errors import InputError, format_names

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality

MAX_IMAGE_SIDE = 1024
MAX_COLUMN_COUNT = 50_000
_BIT_DEPTHS = (10, 12, 14, 16)
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class ImageShape:
    """The size and channel count to which images are converted. None keeps the source's."""

    size: tuple[int, int] | None = None
    channels: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None and max(self.size) > MAX_IMAGE_SIDE:
            raise InputError(
                f"Images of {self.size[0]}×{self.size[1]} exceed the limit of {MAX_IMAGE_SIDE} a "
                "side. Pass a smaller --image_size."
            )

    @classmethod
    def from_shape(cls, shape: Sequence[int | None], side: int | None = None) -> "ImageShape":
        """Reads the shape of one example, which may have unknown axes. `side` overrides it."""
        height, width, channels = shape if len(shape) == 3 else (None,) * 3
        height, width = side or height, side or width
        return cls((height, width) if height and width else None, channels)

    def choose_size(self, source_sizes: Iterable[tuple[int, int]]) -> tuple[int, int]:
        """Returns `size`; else a size of up to 128 that all `source_sizes` share; else 64×64."""
        if self.size is not None:
            return self.size
        sizes = iter(source_sizes)
        if max(first_size := next(sizes, (1, 1))) <= 128 and all(s == first_size for s in sizes):
            return first_size
        logging.getLogger("tfrobust").info(
            "The images are large or differ in size, so they are resized to 64×64 (--image_size)."
        )
        return 64, 64


@dataclasses.dataclass(frozen=True)
class RawSplit:
    """Examples with their labels.

    Attributes:
        x: The inputs, in the form that `modality_type` encodes.
        labels: Each example's class name, or `UNLABELED`. Markers such as -1 are still names.
        name: The source and split, for messages.
        paths: Each image's file.
        file_names: Each image's file, relative to its source.
        row_numbers: Each example's row in its whole table or image list, from 1.
        metadata: The columns of an image list other than its files, labels and splits.
        has_split_column: Whether a `split` column assigned these examples to their role.
    """

    x: IndexedArray | pd.DataFrame
    labels: np.ndarray
    name: str
    modality_type: "type[Modality]"
    paths: np.ndarray | None = None
    file_names: np.ndarray | None = None
    has_named_columns: bool = False
    has_class_directories: bool = False
    metadata: pd.DataFrame | None = None
    has_split_column: bool = False
    row_numbers: np.ndarray | None = None

    def with_labels(self, labels: ArrayLike | None) -> "RawSplit":
        if labels is None:
            return self
        return dataclasses.replace(self, labels=convert_labels(labels, len(self), self.name))

    @classmethod
    def from_inputs(
        cls, x: IndexedArray | pd.DataFrame, name: str, modality_type: "type[Modality]"
    ) -> "RawSplit":
        return cls(x, np.full(len(x), UNLABELED, object), name, modality_type)

    @property
    def frame(self) -> pd.DataFrame | None:
        """The inputs, if they are the columns of a table."""
        return self.x if isinstance(self.x, pd.DataFrame) else None

    @property
    def is_image_list(self) -> bool:
        return self.paths is not None and not self.has_class_directories

    @property
    def example_names(self) -> np.ndarray:
        """Each example's file name, or its row number from 1."""
        if self.file_names is not None:
            return self.file_names
        return np.arange(1, len(self) + 1) if self.row_numbers is None else self.row_numbers

    def __len__(self) -> int:
        return len(self.labels)


class SplitReader(NamedTuple):
    """A split that is read on demand, under the name that its source gives it."""

    name: str
    read: Callable[[], RawSplit]


Source = dict[str, SplitReader]  # By role. A source without splits has the role TRAIN.


@dataclasses.dataclass
class ReadContext:
    """The state that the sources of one command share, so that all are read alike.

    Attributes:
        group_column: The normalized name of `--group_column`.
        has_header: `--header`. None means that a header is expected, and validated.
        norm: `--norm`, which may decide the kind of input.
        expects_table: Whether the model takes rows, so that no table is an image list.
        classes: The model's classes, if they are known.
        known_columns: Normalized names that identify a line as a header.
        declared_columns: Normalized names of the columns that an option or the model gives a
            purpose. None of them is inferred to hold splits or image files.
        text_columns: Normalized names of the columns whose cells must not be parsed as numbers.
        ignored_columns: The columns that must not become features.
        pixel_max: The value of white in integer images other than uint8. None means 255 until
            `read_with_bit_depth` finds a larger value.
        max_pixel_value: The largest value read from such images.
    """

    shape: ImageShape = ImageShape()
    label_column: str | None = None
    input_column: str | None = None
    group_column: str = ""
    has_header: bool | None = None
    norm: str | None = None
    expects_table: bool = False
    classes: list[str] = dataclasses.field(default_factory=list)
    decimal_mark: str | None = None
    known_columns: set[str] = dataclasses.field(default_factory=set)
    declared_columns: set[str] = dataclasses.field(default_factory=set)
    text_columns: set[str] = dataclasses.field(default_factory=set)
    ignored_columns: list[str] = dataclasses.field(default_factory=list)
    pixel_bounds: tuple[float, float] = (0.0, 1.0)
    pixel_max: int | None = None
    max_pixel_value: int = 0
    warnings: list[str] = dataclasses.field(default_factory=list)

    def warn_unread(self, names: Iterable[str], source_name: object, advice: str = "") -> None:
        if names := sorted(names):
            self.warnings.append(f"Not read from {source_name}: {format_names(names)}.{advice}")

    def read_with_bit_depth(self, read: Callable[[], _Result]) -> _Result:
        """Calls `read`, and again at the smallest sufficient bit depth if pixels exceed 255."""
        result, value = read(), self.max_pixel_value
        if value <= (self.pixel_max or 255):
            return result
        bit_depth = next((depth for depth in _BIT_DEPTHS if value < 2**depth), None)
        if self.pixel_max is not None or bit_depth is None:
            raise InputError(
                f"The images have the pixel value {value}, and the expected maximum is "
                f"{self.pixel_max or 65535}. Rescale them, or train with their range as --bounds."
            )
        self.pixel_max = 2**bit_depth - 1
        self.warnings.append(
            f"Pixel values reach {value}, so the images are read as {bit_depth}-bit: 0 to "
            f"{self.pixel_max} spans the bounds. For another range, pass --bounds=0:MAX and a "
            "radius on that scale."
        )
        return read()


def convert_labels(labels: ArrayLike, example_count: int, source_name: str) -> np.ndarray:
    """Returns one class name for each example. Markers such as -1 stay names."""
    names = to_class_names(labels, keep_minus_one=True)
    if len(names) != example_count:
        raise InputError(f"{source_name} has {example_count:,} inputs but {len(names):,} labels.")
    return names


def validate_column_count(column_count: int, name: object) -> None:
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"{name} has {column_count:,} columns, and the limit is {MAX_COLUMN_COUNT:,}. Remove "
            "columns, or transpose it if its examples are columns."
        )
