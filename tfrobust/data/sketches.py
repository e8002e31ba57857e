"""Sketches of examples, by which a copy is found after rounding, resizing or compression.

A sketch holds random projections of an example, modulo a period (Boufounos and Rane 2011). It
preserves small distances, and says little about the example's own values.
"""

import numpy as np
from sklearn.neighbors import NearestNeighbors

SKETCH_SIZE = 16
_PERIOD = 2.0  # of a projection, whose deviation over the examples is about 1
_NEIGHBOR_COUNT, _SAMPLE_SIZE = 8, 1000
# Candidate limits of the distance ratio: nearest neighbor over the `_NEIGHBOR_COUNT`th nearest.
_RATIO_LIMITS = np.array([1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
_GAP_FACTOR, _EXCESS_FACTOR = 10, 5
_MAX_CHANCE_COUNT = 2  # So few near neighbors occur by chance.
_MAX_COPY_FRACTION = 0.9


def compute_sketches(features: np.ndarray) -> np.ndarray:
    """Maps (N, F) features with a norm of about 1 to (N, `SKETCH_SIZE`) uint16 phases."""
    # Unlike that of a Generator, the stream of a RandomState is the same in every NumPy release.
    weights = np.random.RandomState(0).standard_normal((features.shape[1], SKETCH_SIZE))
    return np.floor(features @ weights / _PERIOD % 1 * 2**16).astype(np.int64).astype(np.uint16)


def normalize_rows(x: np.ndarray) -> np.ndarray:
    """Returns `x` with rows of unit L2 norm; an all-zero row is unchanged."""
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)


def _embed_phases(sketches: np.ndarray) -> np.ndarray:
    angles = sketches * (2 * np.pi / 2**16)
    return np.concatenate([np.cos(angles), np.sin(angles)], 1)


def _select_ratio_limit(ratios: np.ndarray, own_ratios: np.ndarray, max_gap_limit: float) -> float:
    """Returns the limit that best separates copies from new examples, or 0 if there is no copy.

    Ratios under a limit are evidence of copies in two cases: they are far more frequent than among
    the indexed examples themselves (`own_ratios`), or a gap separates them from the others.
    """

    def count_below(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
        return np.count_nonzero(values[:, None] < limits, axis=0)

    limits, gap_limits = _RATIO_LIMITS, np.minimum(3 * _RATIO_LIMITS, 0.35)
    counts, own_counts = count_below(ratios, limits), count_below(own_ratios, limits)
    gap_counts = count_below(ratios, gap_limits) - counts
    own_gap_counts = count_below(own_ratios, gap_limits) - own_counts
    min_counts = _GAP_FACTOR * (gap_counts + own_gap_counts) + _MAX_CHANCE_COUNT * (limits > 1e-3)
    has_gap = (counts + own_counts > min_counts) & (limits <= max_gap_limit)
    expected_counts = (own_counts + 1) * len(ratios) / len(own_ratios)
    scores = np.maximum(
        counts - _EXCESS_FACTOR * expected_counts - _MAX_CHANCE_COUNT,
        (counts - _EXCESS_FACTOR * gap_counts) * has_gap,
    )
    return float(_RATIO_LIMITS[scores.argmax()]) if scores.max() > 0 else 0.0


def find_near_copies(queries: np.ndarray, sketches: np.ndarray, max_gap_limit: float) -> np.ndarray:
    """Returns, for each of `queries`, the index of its original in `sketches`, or -1.

    A sample of the queries decides whether there are copies, so the usual cost is linear. A gap in
    the distance ratios is evidence of copies only at or below `max_gap_limit`.
    """
    no_matches = np.full(len(queries), -1)
    if not queries.size or len(sketches) <= _NEIGHBOR_COUNT:
        return no_matches
    neighbors = NearestNeighbors(algorithm="brute").fit(_embed_phases(sketches))

    def find_nearest(rows: np.ndarray, skipped_count: int = 0) -> tuple[np.ndarray, np.ndarray]:
        distances, indices = neighbors.kneighbors(
            _embed_phases(rows), _NEIGHBOR_COUNT + skipped_count
        )
        ratios = (distances[:, skipped_count] + 1e-6) / (distances[:, -1] + 1e-6)
        return ratios, indices[:, skipped_count]

    def sample_rows(rows: np.ndarray) -> np.ndarray:
        return rows[np.random.default_rng(0).permutation(len(rows))[:_SAMPLE_SIZE]]

    own_ratios = find_nearest(sample_rows(sketches), 1)[0]
    sample_ratios = find_nearest(sample_rows(queries))[0]
    if not (limit := _select_ratio_limit(sample_ratios, own_ratios, max_gap_limit)):
        return no_matches
    ratios, indices = find_nearest(queries)
    is_copy = ratios < limit
    # If few are left, or most of those are unusually near too, they are copies that changed more.
    near_fraction = np.sum(~is_copy & (ratios < np.quantile(own_ratios, 0.1))) / len(ratios)
    if is_copy.mean() > _MAX_COPY_FRACTION or near_fraction > (1 - is_copy.mean()) / 2:
        return indices
    return np.where(is_copy, indices, -1)
