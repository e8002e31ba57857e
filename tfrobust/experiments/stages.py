"""Runs one stage of training, or resumes it from its checkpoint."""

import functools
import logging

import numpy as np
import tensorflow as tf

from tfrobust import data
from tfrobust.data.labels import oversample_rare_classes
from tfrobust.evaluation.report import StageRecord
from tfrobust.experiments import callbacks, devices
from tfrobust.experiments.compilation import StageCache, compile_stage
from tfrobust.experiments.plan import Plan
from tfrobust.experiments.validator import is_significantly_better
from tfrobust.reporting.tensorboard import SummaryWriter
from tfrobust.runs import checkpoints
from tfrobust.runs.directory import RunDirectory
from tfrobust.training.stage import Stage
from tfrobust.utils.errors import InputError
from tfrobust.utils.layer_utils import get_batch_norm_layers, override_attribute

logger = logging.getLogger(__name__)

# Attacks, pseudo-labels and the average read BatchNorm's moving statistics, which at Keras's
# default momentum of 0.99 lag the weights by hundreds of steps.
_MAX_BATCH_NORM_MOMENTUM = 0.9


def _create_batches(plan: Plan, stage: Stage, start: int) -> tf.data.Dataset:
    """Where a class is rare, its examples are repeated, so that the model does not ignore it."""
    labeled = plan.splits.labeled
    labeled = labeled.select(oversample_rare_classes(labeled.y))
    return data.mix(
        (labeled.x, labeled.y),
        stage.pool,
        stage.batch_sizes,
        seed=plan.options.seed,
        start=start,
        teacher_logits=stage.teacher_logits,
        teacher_features=stage.teacher_features,
    )


def _train_remaining_steps(
    plan: Plan,
    stage: Stage,
    run: RunDirectory,
    progress: checkpoints.Progress,
    values: list[np.ndarray],
    cache: StageCache | None,
) -> None:
    batches = _create_batches(plan, stage, progress.step)
    compiled = (cache.get_or_compile if cache else compile_stage)(plan, stage, batches)
    (model, validator), network, variables = compiled, stage.network, compiled.variables
    if progress.step:
        checkpoints.restore_variables(variables, values)
        logger.info(f"Resuming {stage.name} at step {progress.step:,}.")

    counter = callbacks.StepCounter(progress, stage, run.is_chief)
    save = functools.partial(run.save_checkpoint, stage.name, progress, variables)
    checkpoint = callbacks.PeriodicCheckpoint(progress, plan.options, save)
    summary_directory = run / "tensorboard" / stage.name if run.is_chief else None
    cap_momentum = functools.partial(min, _MAX_BATCH_NORM_MOMENTUM)
    with (
        counter.bar,
        SummaryWriter(summary_directory, plan.splits.classes) as writer,
        checkpoint.handle_signals(),
        override_attribute(get_batch_norm_layers(network), "momentum", cap_momentum),
    ):
        validation = callbacks.PeriodicValidation(progress, stage, validator, writer)
        if step_count := stage.steps - progress.step:
            listeners = [counter, validation, checkpoint]
            model.fit(batches, steps_per_epoch=step_count, callbacks=listeners, verbose=0)
    model.apply_ema_weights()

    has_earlier_best = progress.best_weights and progress.best_step != stage.steps
    if (
        plan.config.keep_best
        and has_earlier_best
        and is_significantly_better(progress.best_verdicts, validator.validate())
    ):
        network.set_weights(progress.best_weights)
        progress.notes.append(
            f"The {stage.name} stage validated significantly worse after step "
            f"{progress.best_step:,}, so that step's weights were kept."
        )


def fit_stage(
    plan: Plan, stage: Stage, run: RunDirectory, cache: StageCache | None = None
) -> StageRecord:
    """Leaves the stage's final weights in its network."""
    progress, values = run.load_checkpoint(stage.name)
    if not devices.synchronize_workers(plan.strategy, progress.step + progress.done):
        raise InputError("The workers see different checkpoints. Give all one shared --run_dir.")
    if progress.done:
        checkpoints.restore_variables(stage.network.weights, values)
    else:
        _train_remaining_steps(plan, stage, run, progress, values, cache)
        progress.done, progress.best_weights = True, []
        run.save_checkpoint(stage.name, progress, stage.network.weights)
    return StageRecord(
        name=stage.name,
        steps=stage.steps,
        seconds=progress.seconds,
        notes=progress.notes,
        history=progress.history,
    )
