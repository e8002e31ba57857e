"""PASS's Theorem 4: one label and many unlabeled points give a robust linear classifier.

The model is x ~ N(y·θ, σ²I) with y = ±1 and ‖θ‖ = √d (Zhai et al. 2019, arXiv 1906.00555).
"""

import dataclasses

import numpy as np
from scipy import special
from scipy.sparse import linalg


@dataclasses.dataclass(frozen=True)
class GaussianMixture:
    theta: np.ndarray
    sigma: float

    @classmethod
    def of_dimension(
        cls, d: int, rng: np.random.Generator, noise: float = 0.5
    ) -> "GaussianMixture":
        """Returns the theorem's setting, with σ = noise · d^¼ and θ a random corner of the cube."""
        return cls(rng.choice([-1.0, 1.0], d), noise * d**0.25)

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        y = rng.choice([-1.0, 1.0], count)
        return y[:, None] * self.theta + rng.normal(0, self.sigma, (count, len(self.theta))), y

    def _compute_margin(self, w: np.ndarray, epsilon: float) -> float:
        return float(
            (w @ self.theta - epsilon * np.abs(w).sum()) / (self.sigma * np.linalg.norm(w))
        )

    def robust_risk(self, w: np.ndarray, epsilon: float) -> float:
        """The exact error of sign(w·x) under the worst perturbation of L∞ norm `epsilon`."""
        return float(special.ndtr(-self._compute_margin(w, epsilon)))

    def risk_bound(self, w: np.ndarray, epsilon: float) -> float:
        """Lemma 3's bound on that error; 1 where the lemma does not apply."""
        return float(np.exp(-(max(self._compute_margin(w, epsilon), 0.0) ** 2) / 2))


def supervised_estimator(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The mean of y·x."""
    return y @ x / len(y)


def semi_supervised_estimator(x: np.ndarray, y: np.ndarray, unlabeled: np.ndarray) -> np.ndarray:
    """The top eigenvector of the unlabeled points' second moment, with its sign from the labels."""
    direction = linalg.svds(unlabeled, k=1, rng=0)[2][0]
    return np.sign(direction @ supervised_estimator(x, y)) * direction
