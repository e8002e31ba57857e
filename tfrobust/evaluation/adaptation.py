"""Replaces a suite's rounds where they do not apply: under L0, and without gradients."""

import dataclasses
from collections.abc import Iterable, Iterator

from tfrobust import attacks
from tfrobust.evaluation.engine import Engine
from tfrobust.evaluation.suites import Round, Suite
from tfrobust.threats import L2, Ball, StructuredThreat
from tfrobust.utils.errors import InputError

_MIN_QUERY_COUNT, _MAX_QUERY_COUNT = 400, 1000  # of one run of `MutationSearch`
_QUICK_VALUE_COUNT, _FULL_VALUE_COUNT = 8, 32  # of `ColumnSearch`
_FULL_SCAN_FEATURE_COUNT = 25  # On more features, a quick `ColumnSearch` starts with fewer rows.


def _plan_query_rounds(round_: Round, threat: Ball, engine: Engine) -> Iterator[Round]:
    """Yields the replacements of a gradient-free round."""
    is_short = round_.steps < _MIN_QUERY_COUNT
    if not threat.is_continuous and round_.example_fraction == 1:
        example_fraction = min(max(_FULL_SCAN_FEATURE_COUNT / engine.sample[0].size, 0.05), 1.0)
        yield Round(
            "column-search",
            attacks.ColumnSearch(),
            _QUICK_VALUE_COUNT if is_short else _FULL_VALUE_COUNT,
            example_fraction=round(example_fraction, 2)
            if is_short and engine.capabilities.has_gradients
            else 1.0,
        )
    if not engine.capabilities.has_gradients:
        steps, example_fraction = (
            max(round_.steps, _MIN_QUERY_COUNT),
            max(round_.example_fraction, 0.2),
        )
        round_ = dataclasses.replace(round_, steps=steps, example_fraction=example_fraction)
    yield Round(
        "mutation-search" + " (nearest)" * (round_.example_fraction < 1),
        attacks.MutationSearch(),
        min(round_.steps, _MAX_QUERY_COUNT),
        restarts=-(-round_.steps // _MAX_QUERY_COUNT),
        example_fraction=round_.example_fraction,
    )


def _plan_structured_rounds(round_: Round, threat: StructuredThreat) -> Iterator[Round]:
    if round_.attack == threat.search:
        yield round_
    elif round_.attacks_all_examples:
        raise InputError(f"--norm={threat.norm} takes --attacks=quick, standard or none.")
    elif not round_.attack.uses_gradients and round_.example_fraction == 1:
        yield Round(threat.search_name, threat.search, max(round_.steps, _MAX_QUERY_COUNT))


def adapt_rounds(rounds: Iterable[Round], threat: Ball, engine: Engine) -> Iterator[Round]:
    """Attacks that the caller named, which have `attacks_all_examples`, are kept."""
    has_edits = not threat.is_continuous
    for round_ in rounds:
        attack = round_.attack
        if isinstance(threat, StructuredThreat):
            yield from _plan_structured_rounds(round_, threat)
            continue
        if round_.attacks_all_examples and has_edits and not attack.supports_edits:
            raise InputError(f"--attacks: {round_.name} does not apply to --norm=l0. Use quick.")
        if round_.attacks_all_examples or isinstance(attack, attacks.RowAttack):
            yield round_
        elif engine.capabilities.has_gradients and not has_edits:
            yield round_
            # Rounding a continuous solution does not give the best integer point of an L2 ball.
            has_integers = isinstance(threat, L2) and "integer" in threat.constraints
            if has_integers and isinstance(attack, attacks.FeatureSearch):
                yield from _plan_query_rounds(round_, threat, engine)
        elif engine.capabilities.has_gradients and (edit_attack := attack.get_edit_attack()):
            name = "edit-search" + ("-t" if round_.targets else "-ce")
            is_refinement = round_.example_fraction < 1
            yield dataclasses.replace(
                round_,
                name=f"{name} (nearest)" if is_refinement else name,
                attack=edit_attack,
                adaptive=round_.adaptive and is_refinement,
            )
        elif isinstance(attack, attacks.Square) and engine.classifier.trees is None:
            yield round_
        elif not attack.uses_gradients:
            yield from _plan_query_rounds(round_, threat, engine)


def adapt_suite(suite: Suite, threat: Ball, engine: Engine) -> Suite:
    rounds = list(adapt_rounds(suite.rounds, threat, engine))
    if suite.name != "standard" or (engine.capabilities.has_gradients and threat.is_continuous):
        return suite
    title = ", ".join(round_.name for round_ in rounds) + ", with the standard suite's budgets"
    return dataclasses.replace(suite, title=title, warnings=())
