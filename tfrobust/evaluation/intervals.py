"""Confidence intervals of proportions."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


def compute_lower_bound(successes: ArrayLike, trials: ArrayLike, alpha: float) -> np.ndarray:
    """Returns the one-sided Clopper-Pearson bound, at the confidence level 1 - `alpha`."""
    successes = np.asarray(successes)
    bound = special.betaincinv(np.maximum(successes, 1), np.subtract(trials, successes) + 1, alpha)
    return np.where(successes > 0, bound, 0.0)


def compute_interval(successes: ArrayLike, trials: ArrayLike) -> list[float]:
    """Returns the 95% interval of a proportion, or of the mean of independent proportions.

    One proportion gets its exact Clopper-Pearson interval. For several, the distances to their
    limits add in quadrature (the MOVER method of Zou and Donner 2008).
    """
    rates = np.atleast_1d(np.divide(successes, trials))
    low = compute_lower_bound(successes, trials, 0.025)
    high = 1 - compute_lower_bound(np.subtract(trials, successes), trials, 0.025)
    return [
        float(rates.mean() - np.linalg.norm(rates - low) / len(rates)),
        float(rates.mean() + np.linalg.norm(high - rates) / len(rates)),
    ]
