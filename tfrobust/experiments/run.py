"""The start of a run: its directory is locked, and failures become `RunError`s."""

import contextlib
import logging
from collections.abc import Iterator

import tensorflow as tf

from tfrobust.experiments import devices
from tfrobust.experiments.flags import render_flagfile
from tfrobust.experiments.options import RunOptions
from tfrobust.runs.directory import RunDirectory, lock_run_directory
from tfrobust.runs.record import RunRecord
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError, RunError

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    resume = "The same command resumes from the last checkpoint."
    try:
        yield
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        if "No space left on device" in str(error):  # TensorFlow's file system reports it so.
            raise RunError(f"The disk is full. Free some space. {resume}") from error
        raise RunError(
            "Out of memory. Lower --labeled_batch, --unlabeled_batch or --image_size, or choose a "
            "smaller --network."
        ) from error
    except OSError as error:
        raise RunError(f"Cannot write the run's files: {error}. {resume}") from error
    except (
        tf.errors.UnavailableError,
        tf.errors.AbortedError,
        tf.errors.CancelledError,
        tf.errors.DeadlineExceededError,
    ) as error:
        raise RunError(f"Another worker has stopped or is unreachable. {resume}") from error


@contextlib.contextmanager
def open_run(
    options: RunOptions, record: RunRecord, strategy: tf.distribute.Strategy
) -> Iterator[RunDirectory]:
    """Yields the locked directory of a new, resumed or finished run."""
    if options.run_dir is None and strategy.cluster_resolver is not None:
        raise InputError("A cluster needs --run_dir, on a file system that all workers share.")
    is_chief = hardware.is_chief(strategy)
    flagfile = render_flagfile(record.command, record.flags)
    with (
        lock_run_directory(options.run_dir, record, options.overwrite, is_chief, flagfile) as run,
        _translate_errors(),
    ):
        devices.synchronize_workers(strategy)
        if run.is_finished:
            logger.info(f"{run.path} holds this run, finished. --overwrite runs it again.")
        yield run
