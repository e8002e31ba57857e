"""Several processes that share the trials of a search, or the runs of a sweep."""

import contextlib
import functools
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import TypeVar

import filelock
import keras
import numpy as np
import tensorflow as tf

from tfrobust.runs.directory import RunDirectory
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError, RunError
from tfrobust.utils.progress import WORKER_VARIABLE

Result = TypeVar("Result")

logger = logging.getLogger("tfrobust")


def is_worker() -> bool:
    """True in a process that `run_workers` started, and in a worker of KerasTuner's cluster."""
    is_chief = "chief" in os.environ.get("KERASTUNER_TUNER_ID", "")
    return WORKER_VARIABLE in os.environ or ("KERASTUNER_ORACLE_IP" in os.environ and not is_chief)


def run_tasks(run: RunDirectory, tasks: Mapping[str, Callable[[], Result]]) -> list[Result]:
    """Returns the result of every task. A finished task must return its stored result.

    Every process calls this with the same tasks. Those whose lock another process holds come
    last. The operating system releases the lock if that process dies, and the task is resumed.
    """
    results: dict[str, Result] = {}
    for is_blocking in (False, True):
        for name in [name for name in tasks if name not in results]:
            lock = run.create_task_lock(name)
            with contextlib.suppress(filelock.Timeout), lock.acquire(blocking=is_blocking):
                results[name] = tasks[name]()
    return [results[name] for name in tasks]


def validate_transferable(options: Mapping[str, object]) -> None:
    """Raises `InputError` for a value that another process cannot receive as it is."""
    for name, value in options.items():
        is_local = getattr(value, "__module__", None) == "__main__"
        if is_local or isinstance(value, keras.Model | tf.data.Dataset):
            raise InputError(
                f"workers starts other processes, which cannot receive this {name}=. Pass a file, "
                "arrays, or a class from an importable module, or remove workers=."
            )


def _run_worker(function: Callable[[], object], log_level: int) -> None:
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(log_level)
    logger.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            function()
    except (InputError, RunError) as error:  # The parent then repeats the task, or fails likewise.
        logger.warning(f"A worker stopped: {error}")


def create_environment(index: int, core_count: int) -> dict[str, str]:
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ}
    environment |= dict.fromkeys(["TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"], str(core_count))
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    environment[WORKER_VARIABLE] = str(index)
    if gpu_count := len(tf.config.get_visible_devices("GPU")):
        names = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpu_count)))
        environment["CUDA_VISIBLE_DEVICES"] = names.split(",")[index % gpu_count]
    return environment


def _start_worker(payload_path: str, index: int, cores: list[int]) -> subprocess.Popen:
    environment = create_environment(index, len(cores))
    script = "import gc, pickle, sys; gc.set_threshold(200_000); pickle.load(sys.stdin.buffer)()"
    with open(payload_path, "rb") as payload:
        process = subprocess.Popen([sys.executable, "-c", script], stdin=payload, env=environment)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(process.pid, cores)
    return process


def run_workers(function: Callable[[], object], worker_count: int) -> None:
    """Calls `function` in each of `worker_count` processes, which divide the GPUs and the cores."""
    cores = np.resize(hardware.list_cores(), max(len(hardware.list_cores()), worker_count))
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        with open(payload_path := os.path.join(directory, "call"), "wb") as payload:
            level = logger.getEffectiveLevel()
            pickle.dump(functools.partial(_run_worker, function, level), payload)
        processes = []
        for index, group in enumerate(np.array_split(cores, worker_count)):
            process = stack.enter_context(_start_worker(payload_path, index, group.tolist()))
            stack.callback(process.terminate)
            processes.append(process)
        for index, process in enumerate(processes):
            if status := process.wait():
                logger.warning(f"Worker {index} ended with status {status}; its task is resumed.")
