"""The description of a model's inputs and outputs that is stored with it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfrobust.data.tables import Column, TableEncoder


@dataclasses.dataclass(frozen=True)
class Schema:
    """What is needed to read new examples as the training examples were read.

    Attributes:
        classes: The class names in output order; empty if unknown.
        table: The encoder of a model of rows.
        pixel_bounds: The pixel range of a model of images.
        pixel_max: The value of white in integer images of more than 8 bits.
        group_column: The value of `--group_column` in training.
    """

    classes: list[str] = dataclasses.field(default_factory=list)
    table: TableEncoder | None = None
    pixel_bounds: tuple[float, float] | None = None
    pixel_max: int | None = None
    group_column: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "table": self.table and dataclasses.asdict(self.table),
            "bounds": self.pixel_bounds and [float(bound) for bound in self.pixel_bounds],
            "pixel_max": self.pixel_max,
            "group_column": self.group_column,
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Schema":
        """Ignores unknown keys, and takes defaults for absent ones."""
        table, bounds = content.get("table"), content.get("bounds")
        if table is not None:
            columns = [Column(**column) for column in table["columns"]]
            table = TableEncoder(columns, table["label_column"])
        classes = list(content.get("classes") or [])
        pixel_max, group_column = content.get("pixel_max"), content.get("group_column")
        return cls(classes, table, bounds and tuple(bounds), pixel_max, group_column)
