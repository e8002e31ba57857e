"""The description of a model's inputs and outputs that is stored with it."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfrobust import migrations
from tfrobust.registries import MODALITIES
from tfrobust.utils.errors import InputError

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality


@dataclasses.dataclass(frozen=True)
class Schema:
    """What is needed to read new examples as the training examples were read.

    Attributes:
        classes: The class names in output order; empty if unknown.
        modality: The fitted modality; None if unknown.
        group_column: The value of `--group_column` in training.
    """

    classes: list[str] = dataclasses.field(default_factory=list)
    modality: "Modality | None" = None
    group_column: str | None = None

    def to_dict(self) -> dict[str, Any]:
        content = self.modality.to_dict() if self.modality else {}
        name = self.modality and self.modality.name
        return content | {
            "classes": self.classes,
            "modality": name,
            "group_column": self.group_column,
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Schema":
        """Ignores unknown keys, and takes defaults for absent ones."""
        content, modality = migrations.upgrade_schema(content), None
        if (name := content["modality"]) is not None:
            if (kind := next((kind for kind in MODALITIES if kind.name == name), None)) is None:
                raise InputError(f"The model takes {name}, and no such modality is registered.")
            modality = kind.from_dict(content)
        return cls(list(content.get("classes") or []), modality, content.get("group_column"))
