"""KerasTuner's oracles, which choose the values of each trial.

An oracle proposes trials in batches, and learns their scores only between batches. Its proposals
are therefore the same in every process of a search, and after a restart.
"""

import itertools
import math
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import NamedTuple

import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial, TrialStatus

from tfrobust.experiments.tuning.space import Dimension
from tfrobust.utils.fields import Scalar

TUNERS = ("bayesian", "random", "hyperband")

_SHORT_FRACTION = 1 / 12  # of the full steps, outside Hyperband
_MIN_DISTANCE = 0.03  # between two settings, as a fraction of the ranges
_CANDIDATE_COUNT = 1000


class Request(NamedTuple):
    values: dict[str, Scalar]
    step_fraction: float


Objective = Callable[[list[Request]], list[float]]


class _Proposer:
    """Asks an oracle for settings that it has not proposed before."""

    def __init__(self, oracle: keras_tuner.Oracle, dimensions: list[Dimension], seed: int) -> None:
        self._oracle, self._dimensions = oracle, dimensions
        self._candidates = np.random.default_rng(seed).random((_CANDIDATE_COUNT, len(dimensions)))
        self._points: list[np.ndarray] = []
        self._settings: dict[str, dict[str, Scalar]] = {}  # by trial id

    def _get_values(self, point: np.ndarray) -> dict[str, Scalar]:
        return {d.name: d.get_value(float(p)) for d, p in zip(self._dimensions, point, strict=True)}

    def _find_new_point(self, point: np.ndarray) -> np.ndarray | None:
        """Returns `point` if it is new, else the candidate that is farthest from all others."""
        points = np.vstack([point, self._candidates])
        distances = np.abs(points[:, None] - self._points).max(2).min(1)
        distances[0] = np.inf if distances[0] >= _MIN_DISTANCE else 0
        ranked = points[np.argsort(-distances)]
        return next((p for p in ranked if self._get_values(p) not in self._settings.values()), None)

    def propose(self, values: dict[str, Scalar] | None = None) -> tuple[Trial, Request] | None:
        """Starts a trial of `values`, or of the oracle's choice. None if it has none for now."""
        trial = self._oracle.create_trial(str(len(self._oracle.trials)))
        if trial.status != TrialStatus.RUNNING:
            return None
        positions = trial.hyperparameters.values
        point = np.array([positions[dimension.name] for dimension in self._dimensions])
        fraction = _SHORT_FRACTION
        if "tuner/epochs" in positions:
            fraction = positions["tuner/epochs"] / self._oracle.max_epochs
        if "tuner/trial_id" in positions:  # Hyperband promotes an earlier setting.
            return self._start_trial(trial, self._settings[positions["tuner/trial_id"]], fraction)
        if values is not None:
            point = np.array([d.find_position(values[d.name]) for d in self._dimensions])
        elif self._points and (new_point := self._find_new_point(point)) is not None:
            point = new_point
        positions.update(zip([d.name for d in self._dimensions], point.tolist(), strict=True))
        self._points.append(point)
        return self._start_trial(trial, values or self._get_values(point), fraction)

    def _start_trial(
        self, trial: Trial, values: dict[str, Scalar], fraction: float
    ) -> tuple[Trial, Request]:
        self._settings[trial.trial_id] = values
        return trial, Request(values, fraction)

    def run_batch(self, proposals: list[tuple[Trial, Request]], objective: Objective) -> None:
        scores = objective([request for _, request in proposals])
        for (trial, _), score in zip(proposals, scores, strict=True):
            self._oracle.update_trial(trial.trial_id, {"score": score})
            trial.status = TrialStatus.COMPLETED
            self._oracle.end_trial(trial)


def run_search(
    objective: Objective,
    dimensions: list[Dimension],
    defaults: dict[str, Scalar],
    tuner: str,
    trial_count: int,
    seed: int,
) -> None:
    """Calls `objective` for each batch of trials. The first trial has the `defaults`."""
    space = keras_tuner.HyperParameters()
    for dimension in dimensions:
        space.Float(dimension.name, 0.0, 1.0)
    guided_count = trial_count // 2 if tuner == "bayesian" else 0
    options = {"objective": keras_tuner.Objective("score", "max"), "hyperparameters": space}
    options["seed"] = seed + 1  # KerasTuner treats seed 0 as no seed.
    if tuner == "hyperband":
        max_epochs = 3 ** max(round(math.log(trial_count / 2.5, 3)), 1)
        oracle = keras_tuner.oracles.HyperbandOracle(**options, max_epochs=max_epochs)
        sizes: Iterable[int] = itertools.repeat(sys.maxsize)  # all that need no further score
    else:  # Without guided trials, this oracle is a random search.
        oracle = keras_tuner.oracles.BayesianOptimizationOracle(
            **options, max_trials=trial_count, num_initial_points=trial_count - guided_count
        )
        sizes = [trial_count - guided_count, (guided_count + 1) // 2, guided_count // 2]
    # The oracle's own files are not written atomically, so it starts afresh and replays the
    # stored results of finished trials.
    with tempfile.TemporaryDirectory() as directory:
        oracle._set_project_dir(directory, "search")
        oracle.verbose = 0
        proposer = _Proposer(oracle, dimensions, seed)
        proposals = [*filter(None, [proposer.propose(defaults)])]
        for size in sizes:
            proposals += itertools.islice(iter(proposer.propose, None), size - len(proposals))
            if not proposals:
                return
            proposer.run_batch(proposals, objective)
            proposals = []
