"""Compiles the model of a stage, and reuses it and its traces in the trials of a search."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrobust.experiments.plan import Plan
from tfrobust.experiments.validator import Validator
from tfrobust.runs import checkpoints
from tfrobust.training import RobustModel, replicas
from tfrobust.training.optimizers import create_optimizer
from tfrobust.training.option_variables import OptionVariables, list_variable_options
from tfrobust.training.stage import Stage
from tfrobust.utils import hardware
from tfrobust.utils.layer_utils import is_perceptron

# Fewer steps do not repay the compilation. On a CPU, it gains little in a perceptron's step.
_MIN_XLA_STEPS, _MIN_PERCEPTRON_XLA_STEPS = 400, 1500


class CompiledStage(NamedTuple):
    model: RobustModel
    validator: Validator

    @property
    def variables(self) -> list[Any]:
        """The variables of a checkpoint."""
        model = self.model
        return [*model.network.weights, *model.optimizer.variables, *model.state.variables]


def compile_stage(plan: Plan, stage: Stage, batches: tf.data.Dataset) -> CompiledStage:
    config, jit_compile = plan.config, plan.options.get_jit_compile()
    with replicas.enter_scope(plan.strategy):
        model = RobustModel(
            stage.network,
            stage.method,
            augmentation=stage.augmentation,
            ramp_steps=round(config.ramp * stage.steps),
            averaging=stage.averaging,
            precision=config.precision,
            seed=plan.options.seed,
        )
        optimizer = create_optimizer(
            config.optimizer,
            stage.learning_rate,
            config.weight_decay,
            stage.schedule,
            stage.steps,
            config.decay_at,
        )
        is_cpu_perceptron = is_perceptron(stage.network) and not hardware.has_gpu()
        min_steps = _MIN_PERCEPTRON_XLA_STEPS if is_cpu_perceptron else _MIN_XLA_STEPS
        automatic = "auto" if stage.steps >= min_steps else False
        model.compile(optimizer, jit_compile=automatic if jit_compile is None else jit_compile)
    model.prepare(batches)
    return CompiledStage(model, Validator(plan.splits, plan.threat.ball, stage))


class StageCache:
    """Holds the last compiled stage, for plans that differ only in variable options."""

    _key: object = None
    _compiled: CompiledStage
    _initial_values: list[np.ndarray]

    def get_or_compile(self, plan: Plan, stage: Stage, batches: tf.data.Dataset) -> CompiledStage:
        """Returns the stage at step 0."""
        names = list_variable_options(type(stage.method))
        key = {name: value for name, value in plan.flags.items() if name not in names}
        if key == self._key:
            checkpoints.restore_variables(self._compiled.variables, self._initial_values)
        else:
            self._key, self._compiled = key, compile_stage(plan, stage, batches)
            self._initial_values = [variable.numpy() for variable in self._compiled.variables]
            with replicas.enter_scope(plan.strategy):
                self._compiled.model.option_variables = OptionVariables(names)
        self._compiled.model.option_variables.assign_options(stage.method)
        self._compiled.model.reset_metrics()
        return self._compiled
