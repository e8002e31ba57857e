"""RE2 patterns that match the cells which `TableEncoder` reads as a category or as missing.

Neither format can fold case and Unicode forms, but both have RE2. So each pattern lists the
spellings that normalize to its category.
"""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable

from tfrobust.data.csv_files import MISSING_VALUES

_MAX_EXPANSION_LENGTH = 4  # of one character, such as ß to ss


@functools.cache
def _get_spellings() -> dict[str, list[str]]:
    """Maps normalized text to the characters of the Basic Multilingual Plane that yield it."""
    spellings = collections.defaultdict(list)
    for character in map(chr, range(0x10000)):
        folded = unicodedata.normalize("NFKC", character).casefold()
        spellings[" " if folded.isspace() else folded].append(character)
    return dict(spellings)


def _match_any(characters: Iterable[str]) -> str:
    return "[" + "".join(f"\\x{{{ord(character):x}}}" for character in characters) + "]"


def _match_character(character: str) -> str:
    def match_spellings(text: str) -> str:
        return "".join(_match_any(_get_spellings().get(part, part)) for part in text)

    if (decomposed := unicodedata.normalize("NFD", character)) != character:
        return f"(?:{match_spellings(character)}|{match_spellings(decomposed)})"
    return match_spellings(character) + "+" * (character == " ")


def _match_text(text: str) -> str:
    """Splits `text` in half, and adds an alternative for each expansion that spans the split."""
    if len(text) <= 1:
        return text and _match_character(text)
    middle = len(text) // 2
    alternatives = [_match_text(text[:middle]) + _match_text(text[middle:])]
    for start in range(max(middle - _MAX_EXPANSION_LENGTH + 1, 0), middle):
        for end in range(middle + 1, min(start + _MAX_EXPANSION_LENGTH, len(text)) + 1):
            if characters := _get_spellings().get(text[start:end]):
                before, after = _match_text(text[:start]), _match_text(text[end:])
                alternatives.append(before + _match_any(characters) + after)
    return alternatives[0] if len(alternatives) == 1 else f"(?:{'|'.join(alternatives)})"


def _allow_padding(pattern: str) -> str:
    padding = _match_any(_get_spellings()[" "]) + "*"
    return f"{padding}(?:{pattern}){padding}"


def create_category_pattern(category: str) -> str:
    """Returns the inverse of `normalize_category` for one of its results."""
    prefix = "'?" if category.startswith(tuple("=+-@")) else ""
    suffix = _match_any([c for n in (1, 2, 3) for c in _get_spellings()["." * n]]) + "*"
    if re.fullmatch(r"-?\d+", category):
        suffix = f"(?:{_match_text('.')}{_match_text('0')}+|{suffix})"
    return _allow_padding(prefix + _match_text(category) + suffix)


def create_missing_pattern() -> str:
    return _allow_padding("(?i)" + "|".join("".join(map(_match_any, v)) for v in MISSING_VALUES))
