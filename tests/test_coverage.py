"""A few populations of `benchmarks/coverage.py`: the report's interval holds on new data."""

import dataclasses
import importlib.util
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
FRESH_COUNT = 500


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
@pytest.mark.usefixtures("skip_validation_attack")
def test_the_interval_contains_the_figure_on_new_data(
    kind, metric, has_copies, benchmark, monkeypatch
):
    create_population = benchmark.KINDS[kind]

    def create_with_fewer_fresh_examples(rng):
        population = create_population(rng)
        fresh, labels = population.fresh[:FRESH_COUNT], population.fresh_labels[:FRESH_COUNT]
        return dataclasses.replace(population, fresh=fresh, fresh_labels=labels)

    monkeypatch.setitem(benchmark.KINDS, kind, create_with_fewer_fresh_examples)
    result = benchmark.measure_population(kind, seed=0, steps=100)
    assert result["trusted"], result["message"]
    assert result["metric"] == metric
    assert result["low"] <= result["truth"] <= result["high"]
    assert bool(result["excluded"]) == has_copies
