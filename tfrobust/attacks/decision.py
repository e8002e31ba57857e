"""A search that needs only the predicted labels, in the manner of RayS (arXiv 2006.12792)."""

import dataclasses

import numpy as np

from tfrobust.attacks.rows import RowAttack, RowProblem
from tfrobust.threats import Linf

_MIN_SHRINKAGE, _MAX_SHRINKAGE = 0.002, 0.3
_MAX_MULTIPLE = 100.0  # of the radius, where the inputs have no bounds
_MIN_MASK_VALUE_COUNT = 1.5


def _sample_masks(
    shape: tuple[int, ...], fractions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns flat masks over about `fractions` of an example: on an image, a square."""
    count = len(fractions)
    if len(shape) != 3:
        return rng.random((count, np.prod(shape)), np.float32) < fractions[:, None]
    sides, axes = np.rint(np.sqrt(fractions * shape[0] * shape[1]))[:, None], []
    for size in shape[:2]:
        offsets = np.arange(size) - np.floor(
            rng.random((count, 1)) * (size + sides - 1) - sides + 1
        )
        axes.append((offsets >= 0) & (offsets < sides))
    channels = (rng.random((count, shape[2])) < 0.7) | (shape[2] == 1)
    return (
        axes[0][:, :, None, None] & axes[1][:, None, :, None] & channels[:, None, None]
    ).reshape(count, -1)


@dataclasses.dataclass(frozen=True)
class RaySearch(RowAttack):
    """Keeps a direction, and the multiple of the radius at which it changes the prediction.

    Each query changes a part of the direction and tries a smaller multiple. The change is kept if
    the prediction is still wrong, and the search succeeds when the multiple reaches 1.
    """

    def find_candidates(
        self, problem: RowProblem, steps: int, rng: np.random.Generator
    ) -> np.ndarray:
        x, is_linf = problem.x, isinstance(problem.threat, Linf)
        low, high = problem.compute_ranges()
        units = np.float32(problem.threat.epsilon) * problem.scale * problem.editable_mask
        widths = np.divide(high - low, units, np.zeros_like(x), where=units > 0)
        limits = np.clip(np.linalg.norm(widths, problem.threat.order, 1), 1, _MAX_MULTIPLE)
        directions, multiples = np.zeros_like(x), np.full(len(x), np.inf)
        shrinkages, x_adv = np.full(len(x), _MAX_SHRINKAGE), x.copy()
        min_fraction = min(_MIN_MASK_VALUE_COUNT / x.shape[1], 0.5)
        for step in range(steps):
            if not len(rows := np.flatnonzero(multiples > 1)):
                break
            fractions = min_fraction ** (
                rng.uniform(0.2, 0.9, len(rows)) * (0.5 + step / steps / 2)
            )
            masks = _sample_masks(problem.shape, fractions, rng) & (
                rng.random((len(rows), 1)) < 0.9
            )
            proposals = self._mutate_directions(directions[rows], masks, is_linf, rng)
            trials = np.maximum(multiples[rows] * (1 - shrinkages[rows]), 1)
            # Until a ray has crossed the boundary, each query starts towards another example.
            is_new = np.isinf(trials)
            differences = x[rng.integers(len(x), size=is_new.sum())] - x[rows[is_new]]
            noise = rng.standard_normal(differences.shape, np.float32) * 4 ** rng.uniform(-4, 1)
            proposals[is_new] = (
                differences / np.where(problem.scale, problem.scale, 1)
                + noise * problem.threat.epsilon
            )
            trials[is_new] = limits[rows[is_new]] ** rng.uniform(0.3, 1, is_new.sum())
            proposals *= units[rows] > 0
            if is_linf:
                proposals = np.sign(proposals)
            else:
                proposals /= np.linalg.norm(proposals, axis=1, keepdims=True) + 1e-30

            changes = np.float32(trials[:, None]) * units[rows] * proposals
            changes = np.where(problem.integer, np.trunc(changes * np.float32(1 + 1e-6)), changes)
            candidates = np.clip(x[rows] + changes, low[rows], high[rows])
            is_flipped = problem.compute_margins(candidates, rows) > 0
            factors = np.where(is_flipped, 2.0, 0.7)
            shrinkages[rows] = np.clip(shrinkages[rows] * factors, _MIN_SHRINKAGE, _MAX_SHRINKAGE)
            kept = rows[is_flipped]
            directions[kept], multiples[kept] = proposals[is_flipped], trials[is_flipped]
            x_adv[kept] = candidates[is_flipped]
        return np.where(multiples[:, None] <= 1, x_adv, x)

    @staticmethod
    def _mutate_directions(
        directions: np.ndarray, masks: np.ndarray, is_linf: bool, rng: np.random.Generator
    ) -> np.ndarray:
        """Sets or inverts the signs of the masked part; under L2, shifts or scales it."""
        first, second = rng.standard_normal((2, len(directions), 1), np.float32)
        if is_linf:
            return np.where(masks, np.where(first > 0, second, -directions), directions)
        deviation = np.float32(directions.shape[1] ** -0.5)
        changes = np.where(first > 0, second * deviation, second * directions / 2)
        return directions + masks * changes
