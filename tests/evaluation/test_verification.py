"""Verified accuracy, and the work that complete suites skip."""

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfrobust
from tfrobust import Linf, RunError
from tfrobust.bounds import Verifier, crown
from tfrobust.evaluation import verification
from tfrobust.reporting.examples import build_examples_table
from tfrobust.reporting.page import render_page
from tfrobust.reporting.tensorboard import SummaryWriter
from tfrobust.reporting.text import render_text

# At the radius 0.1: 70 robust examples, 20 at four smaller distances, and 10 misclassified.
X = np.repeat(np.float32([0.9, 0.1, 0.59, 0.57, 0.54, 0.51, 0.2, 0.45]), [35, 35] + [5] * 6)[
    :, None
]
DATA = X, np.repeat([1, 0, 1], [35, 35, 30])


@pytest.fixture(scope="module")
def model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.set_weights([np.float32([[1]]), np.float32([-0.5])])
    return model


@pytest.fixture(scope="module")
def report(model):
    return tfrobust.evaluate(model, DATA, Linf(0.1), gammas=())


def test_verified_and_misclassified_examples_skip_the_suite(report):
    assert (report.verified_accuracy, report.robust_accuracy, report.stability) == (0.7, 0.7, 0.75)
    assert report.attacks[0]["attacked"] == 20
    assert report.trusted


def test_the_minimum_norm_search_gives_the_exact_curve(report):
    assert [point["accuracy"] for point in report.radius_curve] == [0.9, 0.85, 0.8, 0.75, 0.7]


def test_verified_accuracy_is_in_every_output(report, tmp_path):
    assert "Bounds prove 70.0% robust" in render_text(report)
    assert "Bounds prove 70.0% robust" in render_page(report, "evaluate", {}, None, False)
    assert build_examples_table(report, np.arange(100)).verified.tolist() == [1] * 70 + [0] * 30
    with SummaryWriter(tmp_path, []) as writer:
        writer.write_report(0, report)
    assert "test/verified_accuracy" in EventAccumulator(str(tmp_path)).Reload().Tags()["tensors"]


@pytest.mark.parametrize("attacks", ["quick", "apgd-ce-5"])
def test_a_broken_verified_example_is_an_error(model, monkeypatch, attacks):
    monkeypatch.setattr(Verifier, "verify", lambda _, x, *__: np.ones(len(x), bool))
    with pytest.raises(RunError, match="unsound"):
        tfrobust.evaluate(model, DATA, Linf(0.1), attacks, radii=(), gammas=())


def test_bounds_stop_after_a_chunk_that_verifies_nothing(model, monkeypatch):
    batch_sizes, compute_margins = [], crown.compute_crown_margins

    def record_size(graph, region, labels, refine):
        batch_sizes.append(len(labels))
        return compute_margins(graph, region, labels, refine)

    monkeypatch.setattr(crown, "compute_crown_margins", record_size)
    monkeypatch.setattr(verification, "_MAX_CHUNK_VALUE_COUNT", 50)
    report = tfrobust.evaluate(model, DATA, Linf(0.45), "none")
    assert report.verified_accuracy == 0
    assert batch_sizes == [32, 32]  # one group in each stage of CROWN, for the first chunk alone
    assert "verified" not in render_text(report)


def test_an_unsupported_layer_gives_null_and_its_name(model):
    layer = keras.layers.Lambda(lambda x: x, name="custom_step")
    report = tfrobust.evaluate(
        keras.Sequential([keras.Input((1,)), layer, model]), DATA, Linf(0.1), "none"
    )
    assert report.to_dict()["verified_accuracy"] is None
    assert "custom_step" in report.unsupported_layer
    assert "custom_step" in render_text(report)
