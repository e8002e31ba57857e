"""The folding of code points, under which look-alikes, case and invisible characters are free.

Each code point folds to one symbol or to none, so one edit of a text is at most one edit of its
folded form.
"""

import functools
import sys
import unicodedata

import numpy as np
import regex
from confusable_homoglyphs.confusables import confusables_data

DROPPED = 0  # The symbol of an invisible character, and of padding.
BREAK, BREAK_CODE_POINT = 1, 0xFFFD  # No n-gram with this symbol has a weight.

_INVISIBLE_PATTERN = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}\p{Cf}\p{Cc}[\p{M}&&\p{Script=Inherited}]]", regex.V1
)
# Unicode lists I, l, 1 and | as look-alikes, and O and 0. The other digits fold to one symbol.
_ASCII_TABLE = str.maketrans("i1|03456789", "lllo2222222")


def _list_look_alikes(character: str) -> list[str]:
    """The data links each character with the prototype of its class, so two steps reach all."""

    def list_neighbors(text: str) -> list[str]:
        return [entry["c"] for entry in confusables_data.get(text, ())]

    prototypes = list_neighbors(character)
    members = {*prototypes, *(x for prototype in prototypes for x in list_neighbors(prototype))}
    return sorted(member for member in members if len(member) == 1)


def _remove_marks(character: str) -> str:
    """Returns the one base character of a compatibility decomposition, else `character`."""
    base = _INVISIBLE_PATTERN.sub("", unicodedata.normalize("NFKD", character))
    return base if len(base) == 1 else character


@functools.cache
def _fold_character(character: str) -> str:
    if character.isspace():
        return " "
    if _INVISIBLE_PATTERN.match(character):
        return ""
    if character.isascii():
        return character.lower().translate(_ASCII_TABLE)
    # A character's own shape takes precedence over that of its other case.
    cases = [x for x in (character, character.lower(), character.upper()) if len(x) == 1]
    for case in cases:
        for form in (_remove_marks(case), *_list_look_alikes(case)):
            if form.isascii():
                return _fold_character(form)
    if (base := _remove_marks(character)) != character:
        return _fold_character(base)
    lower = cases[1] if len(character.lower()) == 1 else character
    smallest = min([lower, *(x.lower() for x in _list_look_alikes(lower) if len(x.lower()) == 1)])
    return (
        smallest
        if smallest == lower or _remove_marks(smallest) != smallest
        else _fold_character(smallest) or lower
    )


@functools.cache
def get_folding_table() -> np.ndarray:
    """Returns the int32 symbol of every code point."""
    table = np.arange(sys.maxunicode + 1, dtype=np.int32)
    characters = table.tobytes().decode("utf-32-le", "replace")
    # Any other character folds to itself.
    changing = regex.findall(
        r"[\p{ASCII}\p{Cased}\s\p{M}\p{Cf}\p{Cc}\p{Default_Ignorable_Code_Point}\p{NFKC_QC=N}]",
        characters,
    )
    for character in {*changing, *(text for text in confusables_data if len(text) == 1)}:
        table[ord(character)] = ord(_fold_character(character) or chr(DROPPED))
    table[BREAK_CODE_POINT] = BREAK
    return table


def fold_code_points(code_points: np.ndarray) -> np.ndarray:
    """Returns the symbols of one text, without the dropped ones."""
    symbols = get_folding_table()[code_points.astype(np.int32)]
    return symbols[symbols != DROPPED]


@functools.cache
def list_variants(character: str) -> list[str]:
    """Returns the other characters that look like `character`, and fold as it does."""
    table = get_folding_table()
    variants = _list_look_alikes(character) + _list_look_alikes(character.swapcase())
    return [x for x in variants if not x.isascii() and table[ord(x)] == table[ord(character)]]
