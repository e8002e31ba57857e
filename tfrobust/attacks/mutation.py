"""An evolutionary search on rows, for any norm, which follows the model's trees if it has any."""

import dataclasses

import numpy as np

from tfrobust.attacks.rows import RowAttack, RowProblem
from tfrobust.models.trees import Trees
from tfrobust.threats import L0, L2, Linf

_POPULATION = 16
_TREE_FRACTION = 0.8  # of the mutations, under known trees
_DESCENT_RATES = (1.0, 0.4, 0.2)  # the probabilities of a first, a second and a third tree


def _set_random_values(
    problem: RowProblem,
    children: np.ndarray,
    rows: np.ndarray,
    indices: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Gives a few random features of each of `children[indices]` a random value."""
    mutable_features = np.flatnonzero(problem.editable_mask.any(0))
    max_count = 3 if isinstance(problem.threat, L0) else 3 + len(mutable_features) // 16
    counts = (max_count + 1) ** rng.random(len(indices))
    for count in range(1, max_count + 1):
        selected = indices[counts >= count]
        features = rng.choice(mutable_features, len(selected))
        is_editable = problem.editable_mask[rows[selected], features]
        selected, features = selected[is_editable], features[is_editable]
        cells, size = (rows[selected], features), len(selected)
        # Values beyond the range are clipped, so that its ends are frequent.
        fractions = rng.uniform(-0.5, 1.5, size)
        values = problem.low[cells] + fractions * (problem.high[cells] - problem.low[cells])
        if isinstance(problem.threat, L2):
            values += rng.random(size) * (children[selected, features] - values)
        values = problem.make_valid(*cells, values, rng.random(size) < 0.5)
        problem.write_values(children, selected, features, values)


def _cross_splits(
    problem: RowProblem,
    trees: Trees,
    split_values: np.ndarray,
    children: np.ndarray,
    rows: np.ndarray,
    indices: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Descends a random tree with each of `children[indices]`, and crosses some of its splits."""
    nodes, rates = rng.choice(trees.roots, len(indices)), rng.uniform(0.1, 0.7, len(children))
    while (is_split := trees.features[nodes] >= 0).any():
        nodes, indices = nodes[is_split], indices[is_split]
        features, thresholds, size = trees.features[nodes], trees.thresholds[nodes], len(nodes)
        is_below = children[indices, features] <= thresholds
        values = split_values[is_below.astype(int), nodes]
        if not isinstance(problem.threat, L2):  # The end of the range costs no more.
            values = np.where(rng.random(size) < 0.3, np.where(is_below, 3e38, -3e38), values)
        values = problem.make_valid(rows[indices], features, values, is_below)
        crosses = ((values <= thresholds) != is_below) & (rng.random(size) < rates[indices])
        crosses &= problem.editable_mask[rows[indices], features]
        problem.write_values(children, indices[crosses], features[crosses], values[crosses])
        nodes = trees.children[nodes, (is_below == crosses).astype(int)]


def _enforce_radius(
    problem: RowProblem,
    children: np.ndarray,
    parents: np.ndarray,
    rows: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Restores random columns, inherited changes first, until each child is within the radius."""
    threat, x = problem.threat, problem.x[rows]
    if isinstance(threat, L0):
        costs, max_cost = problem.reduce_to_columns(children != x), threat.epsilon
    else:
        costs = np.square((children - x) / np.where(problem.scale > 0, problem.scale, 1))
        max_cost = threat.epsilon**2 * (1 + 1e-6)
    is_inherited = ~problem.reduce_to_columns(children != parents)
    order = (is_inherited + rng.random(x.shape, np.float32)).argsort(1)
    kept_mask = np.empty(x.shape, bool)
    np.put_along_axis(
        kept_mask, order, np.take_along_axis(costs, order, 1).cumsum(1) <= max_cost, 1
    )
    return np.where(kept_mask[:, problem.columns], children, x)


@dataclasses.dataclass(frozen=True)
class MutationSearch(RowAttack):
    """Replaces each row by the best of its mutated copies, for `steps` queries in all.

    A tie is accepted, so the search crosses the plateaus of a piecewise constant model. One copy
    of each generation combines all mutations that were improvements in the previous one.
    """

    def find_candidates(
        self, problem: RowProblem, steps: int, rng: np.random.Generator
    ) -> np.ndarray:
        x_adv, combined, trees = problem.x.copy(), problem.x.copy(), problem.trees
        best_margins = problem.compute_margins(x_adv, np.arange(len(x_adv)))
        split_values = np.stack(trees.get_split_values()) if trees else np.empty(0)
        for _ in range(max(steps // _POPULATION, 1)):
            active = np.flatnonzero((best_margins <= 0) & problem.editable_mask.any(1))
            if not len(active):
                break
            rows = np.repeat(active, _POPULATION)
            parents, children = x_adv[rows], x_adv[rows]
            uses_trees = rng.random(len(rows)) < (_TREE_FRACTION if trees else 0)
            _set_random_values(problem, children, rows, np.flatnonzero(~uses_trees), rng)
            if trees is not None:
                for rate in _DESCENT_RATES:
                    indices = np.flatnonzero(uses_trees & (rng.random(len(rows)) < rate))
                    _cross_splits(problem, trees, split_values, children, rows, indices, rng)
            if not isinstance(problem.threat, L0):  # Two edits of one category do not combine.
                children[::_POPULATION] = combined[active]
            if not isinstance(problem.threat, Linf):
                children = _enforce_radius(problem, children, parents, rows, rng)

            changed_mask, margins = children != parents, np.full(len(rows), -np.inf, np.float32)
            is_new = changed_mask.any(1)
            margins[is_new] = problem.compute_margins(children[is_new], rows[is_new])
            gains = margins - best_margins[rows]
            order = margins.reshape(-1, _POPULATION).argsort(1, kind="stable")
            combined[active] = x_adv[active]
            for ranked in order.T + _POPULATION * np.arange(len(active)):  # The best comes last.
                indices = ranked[gains[ranked] > 0]
                combined[rows[indices]] = np.where(
                    changed_mask[indices], children[indices], combined[rows[indices]]
                )
            best = ranked[gains[ranked] >= 0]
            x_adv[rows[best]], best_margins[rows[best]] = children[best], margins[best]
        return x_adv
