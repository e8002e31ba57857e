"""L2 certificates by randomised smoothing (Cohen et al. 2019, arXiv 1902.02918)."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import special

from tfrobust.evaluation import inputs
from tfrobust.evaluation.engine import Model
from tfrobust.evaluation.intervals import compute_lower_bound
from tfrobust.evaluation.metrics import get_scored_examples
from tfrobust.evaluation.report import CertificateRecord
from tfrobust.evaluation.result_cache import ResultCache
from tfrobust.threats import L2, StructuredThreat, Threat
from tfrobust.utils.errors import InputError
from tfrobust.utils.progress import create_progress_bar

_SELECTION_DRAW_COUNT = 100


@dataclasses.dataclass(frozen=True)
class Certificate:
    """A guarantee for the smoothed classifier, the mode of the predictions under noise.

    It does not apply to the base model. Each radius is wrong with probability at most `alpha`.
    """

    predictions: np.ndarray  # -1 where the smoothed classifier abstains
    radii: np.ndarray
    labels: np.ndarray
    sigma: float
    samples: int
    alpha: float

    def accuracy(self, radius: float) -> float:
        """The fraction that is correct and certified at `radius`; without labels, certified."""
        correct, total = get_scored_examples(self.predictions, self.labels)
        return float(np.sum(correct & (self.predictions >= 0) & (self.radii >= radius)) / total)

    def to_dict(self) -> CertificateRecord:
        radii = [self.sigma * multiple / 2 for multiple in range(7)]
        return {
            "sigma": self.sigma,
            "samples": self.samples,
            "alpha": self.alpha,
            "abstained": float(np.mean(self.predictions < 0)),
            "curve": [{"radius": radius, "accuracy": self.accuracy(radius)} for radius in radii],
        }


def certify(
    model: Model,
    data: inputs.EvaluationData,
    sigma: float,
    *,
    samples: int = 10_000,
    alpha: float = 0.001,
    threat: Threat | None = None,
    classes: Sequence[str] | None = None,
    seed: int = 0,
    progress: bool = True,
    journal: str | Path | None = None,
) -> Certificate:
    """Certifies an L2 radius for each example. Intended for models of `methods.Gaussian`.

    Args:
        model: As for `evaluate`, like `data`, `classes`, `seed`, `progress` and `journal`.
        sigma: The standard deviation of the noise, which should equal that of training.
        samples: The number of noisy copies of each example.
        alpha: The probability that one certificate is wrong.
        threat: Gives the inputs' bounds, and the units of `sigma` and of the radii.

    Returns:
        The smoothed classifier's `predictions` and their certified `radii`, both of shape (N,).
    """
    if not (0 < sigma < np.inf and samples >= 1 and 0 < alpha < 0.5):
        raise InputError(
            "Certification needs sigma above 0, at least 1 sample and alpha between 0 and 0.5; "
            f"got {sigma}, {samples} and {alpha}."
        )
    if isinstance(threat := threat or L2(0.0), StructuredThreat):
        raise InputError(
            f"Smoothing does not apply to --norm={threat.norm}. Remove --certify_sigma."
        )
    engine, x, labels, names, _ = inputs.prepare_inputs(model, data, threat, classes)
    cache = ResultCache(journal, engine)
    noise_scale = np.float32(sigma) * threat.limits.scale

    def count_votes(example: np.ndarray, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        counts = np.zeros(len(names) + 1, np.int64)  # The first entry counts NaN outputs.
        for batch in engine.split_batches(np.arange(draw_count)):
            noise = rng.standard_normal((len(batch), *example.shape[1:]), np.float32)
            votes = engine.collect_votes(example + noise_scale * noise, call_count=1)[:, 0]
            counts += np.bincount(votes + 1, minlength=len(counts))
        return counts[1:]

    def get_top_class_and_count(index: int) -> np.ndarray:
        example = threat.convert_inputs(x[index : index + 1]).numpy()

        def run_votes() -> list[np.ndarray]:
            rng = np.random.default_rng([seed, index])
            # The class is selected on other draws than those that bound its probability.
            top_class = count_votes(example, _SELECTION_DRAW_COUNT, rng).argmax()
            return [np.array([top_class, count_votes(example, samples, rng)[top_class]])]

        return cache.get_or_compute([example, noise_scale, samples, seed, index], run_votes)[0]

    results = []
    with create_progress_bar("certifying", len(x), "example", progress) as progress_bar:
        for index in range(len(x)):
            results.append(get_top_class_and_count(index))
            progress_bar.update()
    top_classes, counts = np.stack(results, 1)
    probabilities = compute_lower_bound(counts, samples, alpha)
    radii = sigma * special.ndtri(np.maximum(probabilities, 0.5))
    predictions = np.where(probabilities > 0.5, top_classes, -1)
    return Certificate(predictions, radii, labels, sigma, samples, alpha)
