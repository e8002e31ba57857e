"""L0 against an enumeration of raw cells, each passed through the table's encoder."""

import itertools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tfrobust import attacks
from tfrobust.attacks.edits import scan_edits
from tfrobust.experiments.threat import resolve_threat
from tfrobust.modalities.tables.encoder import TableEncoder
from tfrobust.modalities.tables.modality import TableModality
from tfrobust.threats import ascent
from tfrobust.threats.options import ThreatOptions
from tfrobust.utils.rng import StatelessRng

ROW_COUNT = 24
CELLS = {
    "gapped": [0, 1, 2, 3, np.nan],
    "rising": [0, 1, 2, 3, np.nan],
    "complete": [0, 1, 2],
    "town": ["a", "b", "c", "", "new"],
    "locked": ["a", "b", ""],
    "age": [0, 1, np.nan],
}


def is_allowed_edit(name, original, cell):
    """The manual's rules for the options of `create_case`."""
    if name == "rising":
        return cell >= original or (np.isnan(original) and not np.isnan(cell))
    return name not in ("locked", "age") and (name, cell) != ("gapped", 0)


def create_case(seed, edit_count):
    """Returns the threat, the rows, every possible row, and which of those each row can become."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            name: [cells[index] for index in rng.permutation(ROW_COUNT) % len(cells)]
            for name, cells in CELLS.items()
        }
    )
    table = TableEncoder.fit([frame.replace("new", "")], [])
    options = ThreatOptions(
        norm="l0",
        epsilon=edit_count,
        frozen="locked,age",
        integer_columns="auto",
        increase_only="rising",
        bounds="gapped=1:",
    )
    universe = pd.DataFrame(itertools.product(*CELLS.values()), columns=list(CELLS))
    costs = np.zeros((ROW_COUNT, len(universe)))
    for name, cells in CELLS.items():
        column = TableEncoder([c for c in table.columns if c.name == name])
        is_equal = (column.encode(frame)[:, None] == column.encode(universe)).all(2)
        is_allowed = [[is_allowed_edit(name, old, new) for new in cells] for old in frame[name]]
        cell_indices = pd.Index(cells).get_indexer(universe[name])
        costs += np.where(is_equal, 0, np.where(is_allowed, 1, np.inf)[:, cell_indices])
    threat = resolve_threat(options, TableModality(table)).ball
    return threat, table.encode(frame), table.encode(universe), costs <= edit_count


@pytest.mark.parametrize("edit_count", [1, 2])
@pytest.mark.parametrize("seed", range(2))
def test_contains_accepts_exactly_the_reachable_rows(seed, edit_count):
    threat, x, universe, reachable_mask = create_case(seed, edit_count)
    for row, expected in zip(x, reachable_mask, strict=True):
        rows = np.tile(row, (len(universe), 1))
        np.testing.assert_array_equal(threat.contains(rows, universe, edit_count), expected)


@pytest.mark.parametrize("edit_count", [1, 2])
@pytest.mark.parametrize("seed", range(2))
def test_every_search_finds_the_worst_reachable_row_of_a_linear_loss(seed, edit_count):
    threat, x, universe, reachable_mask = create_case(seed, edit_count)
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=x.shape).astype(np.float32)
    expected = np.where(reachable_mask, weights @ universe.T, -np.inf).max(1)

    region = threat.create_region(tf.constant(x))
    stream = StatelessRng(tf.constant([seed, 0]), ROW_COUNT)
    deltas = [
        region.maximize_linear(weights),
        region.project(region.maximize_linear(weights)),
        ascent.search_edits(lambda x: tf.reduce_sum(weights * x, 1), region, 1, stream),
    ]
    results = [region.apply_perturbation(delta).numpy() for delta in deltas]
    problem = attacks.RowProblem(None, threat, x, np.zeros(ROW_COUNT, int))
    problem.compute_margins = lambda candidates, rows: (weights[rows] * candidates).sum(1) - 100
    results.append(attacks.ColumnSearch().find_candidates(problem, 8, rng))
    results.append(attacks.MutationSearch().find_candidates(problem, 3000, rng))
    for x_adv in results:
        assert threat.contains(x, x_adv, edit_count).all()
        np.testing.assert_allclose((weights * x_adv).sum(1), expected, atol=1e-4)


def test_the_scan_tries_every_reachable_row_and_no_other():
    threat, x, universe, reachable_mask = create_case(0, 1)
    problem, tried_rows = attacks.RowProblem(None, threat, x, np.zeros(ROW_COUNT, int)), set()

    def record_queries(candidates, rows):
        tried_rows.update(zip(rows, map(tuple, candidates), strict=True))
        return np.zeros(len(rows))

    problem.compute_margins = record_queries
    record_queries(x, range(ROW_COUNT))
    scan_edits(problem, x, problem.editable_mask, 8)
    assert tried_rows == {(row, tuple(universe[i])) for row, i in np.argwhere(reachable_mask)}
