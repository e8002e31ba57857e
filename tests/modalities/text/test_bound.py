"""No edit of a raw string scores below the worst case, which a real edit attains."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from tfrobust import TextEdits
from tfrobust.modalities.text import arrays, folding, network
from tfrobust.modalities.text.filters import NetworkFilter

ALPHABET = "abc I1а\u0301\u200b\nßﬁ你🙂\ufffd\U000e0041"
CHARACTERS = strategies.sampled_from(ALPHABET) | strategies.characters(codec="utf-8")
TEXTS = strategies.text(CHARACTERS, max_size=24)
EDITS = strategies.tuples(
    strategies.integers(0, 24), strategies.integers(0, 1), strategies.text(CHARACTERS, max_size=1)
)


@pytest.fixture(scope="module")
def model():
    model = network.build_ngram_network(1)
    weights = np.random.default_rng(0).exponential(size=(network.BUCKET_COUNT, 1)) ** 2
    model.get_layer("weights").set_weights([weights])
    return model


@pytest.fixture(scope="module")
def score_texts(model):
    call_network = NetworkFilter(model)
    return lambda texts: call_network(arrays.encode_texts(texts))[:, 1]


def find_worst_text(model, text, edit_count):
    x = arrays.encode_texts([text]).astype(np.float32)
    return arrays.decode_texts(TextEdits(edit_count, network=model).apply_worst_edits(x))[0]


def count_edits(text, edited):
    return TextEdits(1).count_edits(*(arrays.encode_texts([x]) for x in (text, edited)))[0]


@hypothesis.settings(max_examples=150)
@hypothesis.given(TEXTS, strategies.lists(EDITS, min_size=1, max_size=3), TEXTS, TEXTS)
def test_no_edits_score_below_the_worst_case(model, score_texts, text, edits, prefix, suffix):
    edited = text
    for position, removed_count, inserted in edits:
        edited = edited[:position] + inserted + edited[position + removed_count :]
    variants = [(folding.list_variants(c) or [c])[0] + "\u200d" for c in edited]
    edited = prefix + "".join(variants) + suffix
    worst = find_worst_text(model, text, len(edits))
    assert max(count_edits(text, edited), count_edits(text, worst)) <= len(edits)
    actual, bound = score_texts([edited, worst])
    assert actual >= bound - 1e-3


@pytest.mark.parametrize("edit_count", [1, 2, 3])
def test_the_worst_case_equals_an_exhaustive_search(model, score_texts, edit_count):
    text = "Frée\u200b prize 4 уou"
    candidates = [
        "".join("\ufffd" if index in positions else c for index, c in enumerate(text))
        for positions in itertools.combinations(range(len(text)), edit_count)
    ]
    worst = find_worst_text(model, text, edit_count)
    assert score_texts([worst])[0] == pytest.approx(score_texts(candidates).min(), abs=1e-3)


@pytest.mark.parametrize(
    ("text", "other", "expected"),
    [
        ("paypal", "РауPаІ", 0),
        ("free money", "Ｆ𝐫е\u0301é\u00a0m0\u00adney\u200b", 0),
        ("привет", "ПРИВЕТ", 0),
        ("call 0845", "call O927 now", 0),
        ("prize", "a big przie!", 2),
        ("你好", "你们", 1),
        ("prize", "", 5),
    ],
)
def test_only_changes_of_the_folded_text_are_edits(text, other, expected):
    assert count_edits(text, other) == expected


def test_a_negative_weight_or_another_folding_is_not_verified():
    model = network.build_ngram_network(0)
    assert network.is_verifiable(model)
    for name, index in (("weights", 7), ("folding", ord("A"))):
        (original,) = (layer := model.get_layer(name)).get_weights()
        layer.set_weights([np.where(np.arange(len(original))[:, None] == index, -1, original)])
        assert not network.is_verifiable(model)
        layer.set_weights([original])
