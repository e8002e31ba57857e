"""Branches for accelerators, forced on a CPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tfrobust import L2, Linf, attacks
from tfrobust.evaluation import Round, engine, trace_cache
from tfrobust.models.keras_model import KerasClassifier
from tfrobust.utils import hardware

ATTACKS_ONLY = {"radii": (), "gammas": (), "self_check": False}


@pytest.fixture
def network(trained_network):
    """A copy, so that no trace of another test is reused."""
    copy = keras.models.clone_model(trained_network)
    copy.set_weights(trained_network.get_weights())
    return copy


@pytest.fixture
def data(digits):
    return digits[0][:10], digits[1][:10]


def uses_xla(network, x, jit_compile=None):
    functions = engine.get_engine(
        KerasClassifier(network, None), x, jit_compile
    )._traces._functions.values()
    graphs = [function.get_concrete_function().graph.as_graph_def() for function in functions]
    return [any(f.attr["_XlaMustCompile"].b for f in graph.library.function) for graph in graphs]


def test_attacks_compile_with_xla_on_a_gpu(monkeypatch, network, data):
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    report = tfrobust.evaluate(
        network, data, L2(1.0), "apgd-t-9,fab-t-9,square-200", **ATTACKS_ONLY
    )
    assert [attack["broken"] > 3 for attack in report.attacks] == [True] * 3
    assert uses_xla(network, data[0]) == [True] * 4
    tfrobust.evaluate(network, data, L2(1.0), "none", jit_compile=False)
    assert uses_xla(network, data[0], jit_compile=False) == [False]


def test_an_op_without_an_xla_gradient_falls_back_to_a_plain_graph(monkeypatch, network, data):
    monkeypatch.setattr(engine, "supports_xla", lambda *_: True)
    resizing = keras.layers.Resizing(8, 8, "bicubic")
    model = keras.Sequential([keras.Input((8, 8, 1)), resizing, network])
    report = tfrobust.evaluate(model, data, Linf(0.3), "pgd-5", jit_compile=True, **ATTACKS_ONLY)
    assert report.robust_accuracy == 0 < report.clean_accuracy
    assert not any(uses_xla(model, data[0], jit_compile=True))


def test_xla_padding_is_capped_by_the_attack_width(network, data):
    batch_sizes = []

    class WideAttack(attacks.Attack):
        width = 300

        def find_perturbation(self, problem):
            batch_sizes.append(problem.region.x.shape[0])
            return 0 * problem.region.x

    tf.config.run_functions_eagerly(True)
    try:
        rounds = [Round("wide", WideAttack(), 1)]
        tfrobust.evaluate(network, data, Linf(0.1), rounds, jit_compile=True, **ATTACKS_ONLY)
    finally:
        tf.config.run_functions_eagerly(False)
    assert max(batch_sizes) == 2048 // 300


@pytest.mark.parametrize("max_batch_size", [4, 1])
def test_the_batch_is_halved_when_memory_runs_out(monkeypatch, network, data, max_batch_size):
    run_function = trace_cache.TraceCache.run_function

    def run_with_memory_limit(self, key, batch_fn, batch, *arguments):
        if len(batch[0]) > max_batch_size:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        return run_function(self, key, batch_fn, batch, *arguments)

    expected = tfrobust.evaluate(network, data, Linf(0.1), "fgsm", **ATTACKS_ONLY)
    monkeypatch.setattr(trace_cache.TraceCache, "run_function", run_with_memory_limit)
    if max_batch_size < hardware.MIN_BATCH_SIZE:
        with pytest.raises(tf.errors.ResourceExhaustedError):
            tfrobust.evaluate(network, data, Linf(0.1), "fgsm", **ATTACKS_ONLY)
    else:
        report = tfrobust.evaluate(network, data, Linf(0.1), "fgsm", **ATTACKS_ONLY)
        np.testing.assert_array_equal(report.verdicts.x_adv, expected.verdicts.x_adv)


def test_the_cache_key_ignores_numerical_noise_but_not_the_architecture(
    monkeypatch, network, data, tmp_path
):
    def count_cache_entries():
        tfrobust.evaluate(network, data, Linf(0.1), "fgsm", journal=tmp_path, **ATTACKS_ONLY)
        return len(list(tmp_path.iterdir()))

    assert count_cache_entries() == 2  # the bounds and the attack
    compute_logits = engine.Engine.compute_logits
    monkeypatch.setattr(engine.Engine, "compute_logits", lambda *a: 1.01 * compute_logits(*a))
    assert count_cache_entries() == 2
    network.layers[1].activation = keras.activations.leaky_relu
    assert count_cache_entries() == 4


def test_candidates_are_classified_without_tf32():
    tf32_by_input = {}

    def compute_logit(x):
        if tf.executing_eagerly():
            enabled = tf.config.experimental.tensor_float_32_execution_enabled()
            tf32_by_input[round(float(x[0, 0]), 2)] = enabled
        return x - 0.5

    tfrobust.evaluate(compute_logit, np.float32([[0.55]]), Linf(0.1), "fgsm", **ATTACKS_ONLY)
    assert tf32_by_input[0.45] is False
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_a_bfloat16_search_is_confirmed_in_float32(monkeypatch, network, trained_network, digits):
    data, threat, options = (digits[0][:30], digits[1][:30]), Linf(0.1), ATTACKS_ONLY
    expected = tfrobust.evaluate(trained_network, data, threat, "apgd-t", **options)
    monkeypatch.setattr(hardware, "get_native_precision", lambda: "bfloat16")
    compute_dtypes, call = set(), keras.layers.Dense.call

    def record_dtype(layer, *arguments, **keywords):
        compute_dtypes.add((tf.executing_eagerly(), layer.compute_dtype))
        return call(layer, *arguments, **keywords)

    monkeypatch.setattr(keras.layers.Dense, "call", record_dtype)
    report = tfrobust.evaluate(network, data, threat, "standard", **options)
    assert compute_dtypes == {(True, "float32"), (False, "float32"), (False, "bfloat16")}
    assert "float32" in report.attacks[-1]["name"]
    np.testing.assert_array_equal(report.verdicts.robust, expected.verdicts.robust)
