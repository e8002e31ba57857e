"""The evaluation of a model without gradients, within a number of queries for each example."""

import dataclasses

import numpy as np

from tfrobust import attacks
from tfrobust.evaluation import suites
from tfrobust.evaluation.adaptation import adapt_suite
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.engine import Engine
from tfrobust.evaluation.report import Diagnostic
from tfrobust.threats import Ball, StructuredThreat
from tfrobust.utils.errors import InputError

MIN_BUDGET = 50
_DEFAULT_BUDGETS = {"quick": 1000, "standard": 5000}
_RESERVED_COUNT = 25  # for the clean prediction, the checks, and the verdict on each candidate
_MAX_LATE_SUCCESS_RATE = 0.03
_MIN_TRUSTED_BUDGET, _MIN_TRUSTED_QUERIES_PER_FEATURE = 1000, 20  # The smaller product applies.


def _resolve_budget(
    requested: int | None, suite: suites.Suite, engine: Engine, threat: Ball
) -> int | None:
    """Returns None where the usual suite applies: with exact gradients, and by default on rows."""
    if requested is not None and not (requested >= MIN_BUDGET and suite.is_complete):
        raise InputError(
            f"--query_budget must be at least {MIN_BUDGET}, and needs --attacks=quick or standard; "
            f"got {requested} and {suite.name}."
        )
    capabilities = engine.capabilities
    if capabilities.gradients == "exact" or not suite.is_complete:
        return None
    is_opaque = not capabilities.has_gradients and engine.classifier.trees is None
    needs_search = capabilities.scores == "none" or suites.is_image(engine.sample.shape[1:])
    has_default = is_opaque and needs_search and threat.is_continuous
    return requested or (_DEFAULT_BUDGETS[suite.name] if has_default else None)


def _plan_searches(suite: suites.Suite, budget: int, engine: Engine, threat: Ball) -> suites.Suite:
    """Returns a search with a fifth of the queries, and a new one with the rest.

    What the second adds shows whether the figure has converged.
    """
    search: attacks.Attack | attacks.RowAttack
    name, search = "mutation-search", attacks.MutationSearch()
    if isinstance(threat, StructuredThreat):
        name, search = threat.search_name, threat.search
    elif engine.capabilities.scores == "none" and threat.is_continuous:
        name, search = "ray-search", attacks.RaySearch()
    elif suites.is_image(engine.sample.shape[1:]) and engine.classifier.trees is None:
        name, search = "square", attacks.Square(rescales_schedule=True)
    count = budget - _RESERVED_COUNT
    first = count // 5
    rounds = [suites.Round(f"{name}-{n}", search, n) for n in (first, count - first)]
    title = f"{name}, within {budget:,} queries for each example"
    return dataclasses.replace(suite, title=title, rounds=rounds, warnings=(), query_budget=budget)


def plan_model_suite(
    request: suites.SuiteRequest, engine: Engine, threat: Ball, query_budget: int | None
) -> suites.Suite:
    """Returns the suite for the model. Under a budget, `engine` loses estimated gradients."""
    suite = suites.plan_suite(request, engine.sample.shape[1:], engine.output_format.classes)
    if budget := _resolve_budget(query_budget, suite, engine, threat):
        engine.capabilities = dataclasses.replace(engine.capabilities, gradients="none")
        return _plan_searches(suite, budget, engine, threat)
    suite = adapt_suite(suite, threat, engine)
    warnings = ["The model has exact gradients, so --query_budget does not apply."]
    return (
        dataclasses.replace(suite, warnings=[*suite.warnings, *warnings]) if query_budget else suite
    )


def check_convergence(runner: AttackRunner, budget: int) -> list[Diagnostic]:
    """Fails if the figure was still falling, or the budget is too small to show that."""
    _, attacked_count, success_mask, stable_mask = runner.results[-1]
    success_count, message = int(success_mask.sum()), ""
    feature_count = int(np.prod(runner.x.shape[1:]))
    min_budget = min(_MIN_TRUSTED_BUDGET, _MIN_TRUSTED_QUERIES_PER_FEATURE * feature_count)
    if success_count > max(_MAX_LATE_SUCCESS_RATE * attacked_count, 1):
        message = (
            f"The figure was still falling: the longer search broke {success_count} of the "
            f"{attacked_count} examples that withstood the shorter one. Raise --query_budget."
        )
    elif budget < min_budget:
        message = f"{budget} queries are too few to converge. Raise --query_budget to {min_budget}."
    # An accuracy near zero cannot be overstated by much.
    failures = [Diagnostic(message, True)] if message and stable_mask.mean() > 0.01 else []
    note = "An adversary with more queries, or with the model's weights, can lower this figure."
    return [*failures, Diagnostic(note)]
