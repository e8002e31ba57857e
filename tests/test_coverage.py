"""A few populations of `benchmarks/coverage.py`: the report's interval holds on new data."""

import importlib.util
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture(scope="module")
def benchmark():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(BENCHMARKS)
        spec = importlib.util.spec_from_file_location("benchmark", BENCHMARKS / "coverage.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("kind", "metric", "has_copies"),
    [
        ("few_labels", "pool_estimate", False),
        ("groups", "robust_accuracy", False),
        ("recurring_rows", "robust_accuracy", False),
        ("jpeg_copies", "robust_accuracy", True),
    ],
)
def test_the_interval_contains_the_figure_on_new_data(kind, metric, has_copies, benchmark):
    result = benchmark.measure_population(kind, seed=0, steps=100)
    assert result["trusted"], result["message"]
    assert result["metric"] == metric
    assert result["low"] <= result["truth"] <= result["high"]
    assert bool(result["excluded"]) == has_copies
