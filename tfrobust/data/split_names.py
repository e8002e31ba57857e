"""The names by which directories, arrays and TFDS splits declare their role."""

import re
from collections.abc import Iterable

TRAIN, VALIDATION, TEST, UNLABELED = "train", "validation", "test", "unlabeled"
UNSPLIT = "all"  # The name of the only split of a source that declares none.

# In order of priority: `train_unlabeled` is a pool, and `train_val` a training split.
_ROLE_PATTERNS = {
    UNLABELED: "unlabell?ed",
    TRAIN: "train(?:ing)?",
    TEST: "test(?:ing)?",
    VALIDATION: "val(?:id(?:ation)?)?|dev",
}


def get_exact_role(name: str) -> str | None:
    """Returns the role of a name that is only a split name, in any case."""
    matches = (
        role
        for role, pattern in _ROLE_PATTERNS.items()
        if re.fullmatch(f"(?:{pattern})(?:set|data)?", name.lower())
    )
    return next(matches, None)


def get_role(name: str) -> str | None:
    """Returns the role of a name that has a split name as a word: `seg_train`, `TestImages`."""
    roles = set(map(get_exact_role, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)))
    return next((role for role in _ROLE_PATTERNS if role in roles), None)


def assign_roles(names: Iterable[str]) -> dict[str, str]:
    """Maps each role to one of `names`: an exact split name, else the first that contains one."""
    names_by_role: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (get_exact_role(name) is None, name)):
        if role := get_role(name):
            names_by_role.setdefault(role, name)
    return names_by_role
