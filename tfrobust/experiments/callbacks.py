"""The Keras callbacks of a stage, one job each. `StepCounter` must come first."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from tfrobust.experiments.options import RunOptions
from tfrobust.experiments.validator import Validator
from tfrobust.reporting.tensorboard import SummaryWriter
from tfrobust.runs.checkpoints import Progress
from tfrobust.training.stage import Stage
from tfrobust.utils.errors import RunError
from tfrobust.utils.progress import create_progress_bar


class DivergedError(RunError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged at step {step:,}: the loss or a weight is not finite. The last "
            "checkpoint is unchanged. Try a lower --learning_rate, or --precision=float32."
        )


class StepCounter(keras.callbacks.Callback):
    """Advances `progress` and its progress bar, and stops at a non-finite loss."""

    def __init__(self, progress: Progress, stage: Stage, is_visible: bool) -> None:
        super().__init__()
        self._progress, self._start_time = progress, time.monotonic() - progress.seconds
        self.bar = create_progress_bar(stage.name, stage.steps, "step", is_visible, progress.step)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._progress.step += 1
        self._progress.seconds = time.monotonic() - self._start_time
        self.bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
        self.bar.update()
        if not math.isfinite(logs["loss"]):
            raise DivergedError(self._progress.step)


class PeriodicValidation(keras.callbacks.Callback):
    """Validates the averaged weights up to 20 times, records the scalars, and keeps the best."""

    def __init__(
        self, progress: Progress, stage: Stage, validator: Validator, writer: SummaryWriter
    ) -> None:
        super().__init__()
        self._progress, self._stage = progress, stage
        self._validator, self._writer = validator, writer
        self._period = max(math.ceil(stage.steps / 20), min(stage.steps // 4, 200), 1)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        step = self._progress.step
        if batch == 0:  # The first step is mostly tracing, so the throughput excludes it.
            self._timer_start = step, time.monotonic()
        if step % self._period and step != self._stage.steps:
            return
        scalars = {
            f"{'train' if name.endswith(('_cost', '_share')) else 'loss'}/{name}": float(value)
            for name, value in logs.items()
        }
        scalars["loss/total"] = scalars.pop("loss/loss")
        if step_count := step - self._timer_start[0]:
            seconds = (time.monotonic() - self._timer_start[1]) or math.inf
            scalars["train/examples_per_second"] = (
                sum(self._stage.batch_sizes) * step_count / seconds
            )
        self._validate(step, scalars)
        self.model.reset_metrics()
        self._timer_start = step, time.monotonic()

    def _validate(self, step: int, scalars: dict[str, float]) -> None:
        progress, network = self._progress, self._stage.network
        with self.model.use_ema_weights():
            result = self._validator.validate()
            if not result.is_constant and result.passed_mask.sum() >= sum(progress.best_verdicts):
                progress.best_step, progress.best_verdicts = step, result.passed_mask.tolist()
                progress.best_weights = network.get_weights()
        scalars |= result.scalars
        progress.history.append({"step": step, **scalars})
        self._writer.write_scalars(step, scalars, self.model.state.class_fractions.numpy())
        self._writer.write_images(
            step, result.clean_samples, result.adversarial_samples, self._validator.ball
        )


class PeriodicCheckpoint(keras.callbacks.Callback):
    """Saves at the intervals in `options`, and saves and stops after SIGTERM or SIGINT."""

    def __init__(self, progress: Progress, options: RunOptions, save: Callable[[], None]) -> None:
        super().__init__()
        self._progress, self._options, self._save = progress, options, save
        self._last_save_time, self._stop_requested = time.monotonic(), False

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGTERM, signal.SIGINT) if is_main_thread else ():
                previous = signal.signal(number, lambda *_: setattr(self, "_stop_requested", True))
                stack.callback(signal.signal, number, previous)
            yield

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        step, options = self._progress.step, self._options
        is_due = time.monotonic() - self._last_save_time >= options.checkpoint_seconds
        if self._stop_requested or is_due or step % options.checkpoint_steps == 0:
            if not all(np.isfinite(weight).all() for weight in self.model.network.get_weights()):
                raise DivergedError(step)
            self._save()
            self._last_save_time = time.monotonic()
        if self._stop_requested:
            raise RunError(f"Stopped and saved at step {step:,}. The same command resumes.")
