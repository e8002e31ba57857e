import hypothesis
import pytest
import tensorflow as tf
from hypothesis import strategies

from tfrobust.data.csv_files import normalize_category
from tfrobust.modalities.tables.patterns import create_category_pattern

CELLS = [
    *["New York", " new   YORK\t", "new\u00a0york.", "NewYork", "new york city", "Ｎｅｗ York"],
    *["Straße", "STRASSE", "strase", "Maßstab", "ΟΔΟΣ", "οδος", "İzmir", "izmir", "ﬁsh", "Fish"],
    *["café", "CAFE\u0301", "cafe", "東京", "น้ำ", "20 ℃", "20 °C", "m²", "M2", "😀", "a\nb", "a b"],
    *["12", "12.0", "12.00", "12.", "120", "12.5", "-3", "'-3", "-3.0", "a.b", "axb", "(a|b)", "a"],
]


def assert_patterns_invert_normalization(cells):
    categories = list(map(normalize_category, cells))
    for category in set(categories) - {""}:
        matches = tf.strings.regex_full_match(cells, create_category_pattern(category))
        assert matches.numpy().tolist() == [other == category for other in categories], category


def test_patterns_match_exactly_the_spellings_of_a_category():
    assert_patterns_invert_normalization(CELLS)


@hypothesis.given(strategies.lists(strategies.text("sSßtﬆ É\t.*\\[", max_size=5), min_size=20))
def test_patterns_invert_normalization_on_random_text(cells):
    assert_patterns_invert_normalization(cells)


@pytest.mark.parametrize("text", ["s" * 60, "mississippi street, no. 3... " * 5 + "end"])
def test_a_long_category_with_overlapping_expansions_compiles(text):
    assert tf.strings.regex_full_match(text.upper(), create_category_pattern(text))
