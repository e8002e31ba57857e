"""Label spreading (Zhou et al. 2004) on a graph of neighbors, and the folds that validate it."""

import numpy as np
from scipy import sparse

_DECAY = 0.95
_FOLD_COUNT = 5


def normalize_graph(adjacency: sparse.sparray) -> sparse.csr_array:
    """Returns D^-½ W D^-½, where W is `adjacency` plus its transpose, and D holds W's degrees."""
    adjacency = sparse.csr_array(adjacency + adjacency.T)
    scale = sparse.diags_array(np.maximum(adjacency.sum(1), 1e-12) ** -0.5)
    return sparse.csr_array(scale @ adjacency @ scale)


def spread_scores(graph: sparse.csr_array, seeds: np.ndarray, step_count: int) -> np.ndarray:
    """Spreads `seeds`, of the shape (nodes, classes), over a normalized graph."""
    scores = seeds
    for _ in range(step_count):
        scores = _DECAY * (graph @ scores) + seeds
    return scores


def create_folds(labels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the kept and the held-out indices of stratified folds of shuffled `labels`.

    A class's only label is never held out, so there may be no fold.
    """
    order = np.argsort(labels, kind="stable")
    order = order[np.bincount(labels)[labels[order]] > 1]
    parts = [order[index::_FOLD_COUNT] for index in range(min(_FOLD_COUNT, len(order)))]
    return [(np.delete(np.arange(len(labels)), part), part) for part in parts]
