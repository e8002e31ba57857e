"""KerasTuner's oracles, which choose the values of each trial."""

import math
import os
import tempfile
from collections.abc import Callable

import keras_tuner

from tfrobust.experiments.tuning.space import Dimension
from tfrobust.utils.fields import Scalar

TUNERS = ("bayesian", "random", "hyperband")

# (option values, fraction of the full steps) -> score
Objective = Callable[[dict[str, Scalar], float], float]


class _Tuner(keras_tuner.Tuner):
    def run_trial(
        self, trial: keras_tuner.engine.trial.Trial, score: Callable[[dict[str, float]], float]
    ) -> float:
        try:
            return score(trial.hyperparameters.values)
        except Exception as error:  # KerasTuner would log it and continue, even after SIGINT.
            raise keras_tuner.errors.FatalError from error


def is_worker() -> bool:
    """True in a process that takes its trials from another process's oracle."""
    is_distributed = bool(os.environ.get("KERASTUNER_ORACLE_IP"))
    return is_distributed and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", "")


def _add_completed_trial(
    oracle: keras_tuner.Oracle, positions: dict[str, float | None], score: float
) -> None:
    oracle.max_trials += 1
    trial = oracle.create_trial("defaults")
    trial.hyperparameters.values = positions
    oracle.update_trial(trial.trial_id, {"score": score})
    trial.status = keras_tuner.engine.trial.TrialStatus.COMPLETED
    oracle.end_trial(trial)


def run_search(
    objective: Objective,
    dimensions: list[Dimension],
    defaults: dict[str, Scalar],
    tuner: str,
    trial_count: int,
    seed: int,
) -> None:
    """Calls `objective` for the `defaults`, and then for each trial that the oracle proposes."""
    space = keras_tuner.HyperParameters()
    for dimension in dimensions:
        space.Float(dimension.name, 0.0, 1.0)
    max_epochs = 3 ** max(round(math.log(trial_count / 2.5, 3)), 1)
    oracle_class, budget = {
        "bayesian": (keras_tuner.oracles.BayesianOptimizationOracle, trial_count - 1),
        "random": (keras_tuner.oracles.RandomSearchOracle, trial_count - 1),
        "hyperband": (keras_tuner.oracles.HyperbandOracle, max_epochs),
    }[tuner]
    oracle = oracle_class(  # KerasTuner treats seed 0 as no seed.
        keras_tuner.Objective("score", "max"), budget, hyperparameters=space, seed=seed + 1
    )

    def score(positions: dict[str, float]) -> float:
        values = {d.name: d.get_value(positions[d.name]) for d in dimensions}
        return objective(values, min(positions.get("tuner/epochs", max_epochs) / max_epochs, 1.0))

    # The oracle's own files are not written atomically, so it starts afresh and replays the
    # stored results of finished trials.
    with tempfile.TemporaryDirectory() as directory:
        search = _Tuner(oracle, directory=directory)
        search.oracle.verbose = 0
        if not is_worker():
            default_score = objective(defaults, 1.0)
            positions = {d.name: d.find_position(defaults[d.name]) for d in dimensions}
            if tuner == "bayesian" and None not in positions.values():
                _add_completed_trial(oracle, positions, default_score)
        try:
            search.search(score)
        except keras_tuner.errors.FatalError as error:
            raise error.__cause__ or error from None
