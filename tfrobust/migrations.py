"""Every conversion of what an earlier release stored, as a function of its parsed content."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Content = dict[str, Any]

# Release 0.2.0 stored the digests of the training examples in this member of `model.keras`.
DIGESTS_MEMBER = "tfrobust_training_digests.bin"


def upgrade_record(content: Content) -> Content:
    """Adds to `run.json` the values that format version 1 implied."""
    if content["format_version"] > 1:
        return content
    flags = dict(content["flags"])
    if "method" in flags:
        flags.setdefault("compare", "false")
    if flags.get("method") == "self_training":
        flags.setdefault("teacher", "consistency")
    return content | {"flags": flags, "release": "0.1.0"}


def list_ineffective_flags(command: str, format_version: int) -> set[str]:
    """Returns the flags that such a `run.json` records, although they had no effect."""
    return {"false_positive_rate"} if command == "evaluate" and format_version < 3 else set()


def is_same_digest(stored: str | None, digest: str) -> bool:
    """A model's digest in version 1 of `run.json` is the first part of its fingerprint."""
    return stored in (digest, digest.partition(":")[0])


def upgrade_report(content: Content, add_balanced_metrics: Callable[[Content], Content]) -> Content:
    """Adds the diagnostics and the balanced metrics to a report of release 0.1.0."""
    if "diagnostics" in content:
        return content
    is_failure = not content["trusted"]
    diagnostics = [{"message": text, "is_failure": is_failure} for text in content["warnings"]]
    return add_balanced_metrics(content | {"diagnostics": diagnostics})


def upgrade_trial(content: Content) -> Content:
    """Drops the intermediate scores by which release 0.2.0 stopped trials."""
    return {name: value for name, value in content.items() if name != "rung_scores"}


def upgrade_schema(content: Mapping[str, Any]) -> Content:
    """Names the modality of a model that releases 0.1.0 and 0.2.0 stored."""
    return {"modality": "images" if content.get("table") is None else "tables", **content}


def upgrade_digests(content: bytes) -> dict[str, np.ndarray]:
    """Returns `DIGESTS_MEMBER` as a training index in which every equal example is a copy."""
    digests = np.frombuffer(content, "<u8")
    empty_names = ("sketches", "scale", "identifiers", "identified_digests", "group_digests")
    arrays = {"digests": digests, **dict.fromkeys(empty_names, digests[:0])}
    arrays |= {"counts": np.ones(len(digests)), "is_distinctive": np.ones(len(digests), bool)}
    return {f"0/{name}": array for name, array in arrays.items()}
