"""Confidence intervals of proportions."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

_QUANTILE_COUNT = 400


def compute_lower_bound(successes: ArrayLike, trials: ArrayLike, alpha: ArrayLike) -> np.ndarray:
    """Returns the one-sided Clopper-Pearson bound, at the confidence level 1 - `alpha`."""
    successes = np.asarray(successes)
    bound = special.betaincinv(
        np.maximum(successes, 1e-9), np.subtract(trials, successes) + 1, alpha
    )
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


def compute_product_interval(successes: np.ndarray, trials: np.ndarray) -> list[float]:
    """Returns the 95% interval of the product of two independent proportions.

    Each limit is a quantile of the product of their Clopper-Pearson confidence distributions (a
    melded interval, Fay et al. 2015).
    """
    levels = (np.arange(_QUANTILE_COUNT)[:, None] + 0.5) / _QUANTILE_COUNT
    low = compute_lower_bound(successes, trials, levels)
    high = 1 - compute_lower_bound(trials - successes, trials, levels)
    return [float(np.quantile(np.outer(*v.T), q)) for v, q in ((low, 0.025), (high, 0.975))]


def compute_design_effect(groups: np.ndarray, weights: ArrayLike = 1.0) -> float:
    """Returns the factor by which grouping can raise the variance of a weighted mean.

    This is the worst case, in which all examples of a group have one outcome. For equal weights and
    groups of equal size, it is that size.
    """
    weights = np.broadcast_to(weights, groups.shape).astype(float)
    if not weights.any():
        return 1.0
    return float(np.square(np.bincount(groups, weights)).sum() / np.square(weights).sum())


def widen_interval(rate: float, interval: list[float], design_effect: float) -> list[float]:
    """Scales the variance by `design_effect`, on the arcsine scale, where it is constant."""
    center, *limits = np.arcsin(np.sqrt(np.clip([rate, *interval], 0, 1)))
    angles = center + (np.array(limits) - center) * np.sqrt(design_effect)
    return np.square(np.sin(angles.clip(0, np.pi / 2))).tolist()
