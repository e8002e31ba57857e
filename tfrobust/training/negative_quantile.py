"""Estimates the score that new negatives exceed at a requested false-positive rate.

Every estimate errs on the high side: it aims for a true rate above `_RATE_TOLERANCE` times the
requested one in at most the fraction `_RISK` of all samples.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import special, stats

_RATE_TOLERANCE, _RISK, _DRAW_COUNT = 1.5, 0.02, 400
_EXTRAPOLATION_RISK = 0.01  # Lower, because the scores are only approximately normal.
_MIN_NORMAL_SAMPLE_SIZE = 10  # The exact limit of a smaller sample is above nearly every score.
_METROPOLIS_STEPS, _PRIOR_DEVIATION = 200, 4.0
# Prior probabilities that the pool has no positives, and that it has the labels' fraction of them.
_NO_POSITIVES_PRIOR, _SAME_FRACTION_PRIOR = 0.2, 0.3


def select_quantile(
    scores: np.ndarray,
    rate: float,
    rng: np.random.Generator,
    weight_draws: Iterable[np.ndarray] | None = None,
) -> float | None:
    """Returns the lowest of `scores` that keeps `rate`, or None if they are too few for any to.

    Each of `weight_draws` holds every example's probability of being negative, and gets one
    replicate of the Bayesian bootstrap. The median replicate must keep `rate` itself. By default
    every example is negative.
    """
    if not len(scores):
        return None
    order, counts = np.argsort(-scores), []
    for weights in weight_draws or itertools.repeat(np.ones(len(scores)), _DRAW_COUNT):
        sums = np.cumsum(weights[order] * rng.exponential(size=len(scores)))
        counts.append(np.searchsorted(sums, sums[-1] * rate * np.array([1, _RATE_TOLERANCE])))
    count = int(min(map(np.quantile, np.transpose(counts), (0.5, _RISK))))
    return float(scores[order[count - 1]]) if count else None


def compute_normal_limit(scores: np.ndarray, rate: float) -> float:
    """Returns the one-sided normal tolerance limit of negative `scores`.

    The deviation is that of the upper half, so that very low scores do not raise the limit.
    """
    center, count = np.median(scores), max(len(scores), _MIN_NORMAL_SAMPLE_SIZE)
    variance = 2 * np.sum(np.maximum(scores - center, 0) ** 2) / max(len(scores) - 1, 1)
    noncentrality = -special.ndtri(_RATE_TOLERANCE * rate) * np.sqrt(count)
    return float(
        center
        + stats.nct.isf(_EXTRAPOLATION_RISK, count - 1, noncentrality) * np.sqrt(variance / count)
    )


def estimate_safe_recall(
    negative_scores: np.ndarray, positive_scores: np.ndarray, rate: float
) -> float:
    """Returns a lower bound on the recall at `rate`, from the binormal ROC curve of the same AUC.

    It uses only ranks, so it also holds for scores that saturate, where the normal limit exceeds
    nearly every positive.
    """
    sizes = np.array([len(negative_scores), len(positive_scores)])
    win_count = stats.mannwhitneyu(positive_scores, negative_scores).statistic
    separation = np.sqrt(2) * special.ndtri(
        np.clip(win_count, 0.5, sizes.prod() - 0.5) / sizes.prod()
    )
    deviation = np.sqrt(np.sum(1 / sizes) + separation**2 / (4 * sizes.min()))
    lower_bound = separation + special.ndtri(_EXTRAPOLATION_RISK) * deviation
    return float(special.ndtr(lower_bound + special.ndtri(_RATE_TOLERANCE * rate)))


def sample_negative_probabilities(
    labeled_scores: np.ndarray,
    is_positive: np.ndarray,
    pool_scores: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[np.ndarray]:
    """Yields posterior draws of each pool example's probability of being negative.

    The scores are those of a model that was not fitted on these examples. The density ratio of
    positives to negatives is exp(intercept + slope · score), and the pool mixes the two in an
    unknown proportion. The likelihood is that of an example's sample (negatives, positives or pool)
    given its score, so the class frequencies of the labels do not bias it.
    """
    if not is_positive.any():
        return itertools.repeat(np.ones(len(pool_scores)), _DRAW_COUNT)
    scores = np.append(labeled_scores, pool_scores) - labeled_scores.mean()
    values, bins = np.unique(np.round(scores / (labeled_scores.std() or 1), 1), return_inverse=True)
    counts = np.zeros((3, len(values)))
    np.add.at(counts, (np.append(is_positive, np.full(len(pool_scores), 2)), bins), 1)
    sizes, fraction = counts.sum(1), is_positive.mean()
    uniform_prior = 1 - _NO_POSITIVES_PRIOR - _SAME_FRACTION_PRIOR
    prior_cdf = np.cumsum([_NO_POSITIVES_PRIOR, uniform_prior * fraction, _SAME_FRACTION_PRIOR])

    def evaluate_model(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each chain's log-posterior, and its probability of a negative in each bin."""
        intercept, slope, prior_quantile = parameters.T[..., None]
        proportion = np.interp(prior_quantile, [*prior_cdf, 1], [0, fraction, fraction, 1])
        ratio = np.exp(np.clip(intercept + slope * values, -50, 50))
        mixture = 1 - proportion + proportion * ratio
        log_posterior = (
            np.log(ratio) @ counts[1]
            + np.log(mixture) @ counts[2]
            - np.log(sizes[0] + sizes[1] * ratio + sizes[2] * mixture) @ counts.sum(0)
            - np.sum((parameters[:, :2] / _PRIOR_DEVIATION) ** 2, 1) / 2
        )
        is_valid = np.ravel((slope > 0) & (prior_quantile > 0) & (prior_quantile < 1))
        return np.where(is_valid, log_posterior, -np.inf), (1 - proportion) / mixture

    chains = rng.uniform([-2, 0, 0], [2, 4, 1], (_DRAW_COUNT, 3))
    log_posteriors = evaluate_model(chains)[0]
    for _ in range(_METROPOLIS_STEPS):  # Differences of chains have the posterior's own scale.
        steps = rng.random((_DRAW_COUNT, 1)) * (rng.permutation(chains) - rng.permutation(chains))
        proposed = evaluate_model(chains + steps)[0]
        is_accepted = proposed - log_posteriors > -rng.exponential(size=_DRAW_COUNT)
        chains[is_accepted] += steps[is_accepted]
        log_posteriors[is_accepted] = proposed[is_accepted]
    return (draw[bins[len(labeled_scores) :]] for draw in evaluate_model(chains)[1])
