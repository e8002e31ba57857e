"""Latency of the commands, from the command line and from Python, at two data sizes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timing
import workloads

import tfrobust
from tfrobust.runs import evaluate_file

FUNCTIONS = {
    "train": tfrobust.train,
    "evaluate": evaluate_file,
    "predict": tfrobust.predict,
    "tune": tfrobust.tune,
}


def _time_command(*arguments: str) -> tuple[float, float]:
    """Returns the seconds and the peak resident megabytes."""
    start_time = time.perf_counter()
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen([sys.executable, "-m", "tfrobust", *arguments], **redirections)
    # A child's own rusage would start from this process's size.
    peak, status = 0.0, Path(f"/proc/{child.pid}/status")
    while child.poll() is None:
        lines = status.read_text().splitlines()
        peak = max([peak, *(int(x.split()[1]) / 1024 for x in lines if x.startswith("VmHWM"))])
        time.sleep(0.05)
    if child.returncode:
        raise RuntimeError(f"tfrobust {' '.join(arguments)} failed.")
    return time.perf_counter() - start_time, peak


def _print_timing(title: str, command: str, **options: object) -> None:
    seconds, megabytes = _time_command(command, *(f"--{k}={v}" for k, v in options.items()))
    python_seconds, _ = timing.measure_seconds(lambda: FUNCTIONS[command](**options))
    print(f"  {title:44}{seconds:8.1f} s{python_seconds:8.1f} s{megabytes:8.0f} MB", flush=True)


def _save_dataset(name: str, unlabeled_count: int, test_count: int, classes: int = 10) -> str:
    x, y = workloads.load_images("train")
    x, y = np.uint8(255 * x), y + 10 * (np.arange(len(y)) % (classes // 10))
    test_slice = slice(len(y) - test_count, None)
    np.savez(
        name,
        x_train=x[:1000],
        y_train=y[:1000],
        x_unlabeled=x[1000 : 1000 + unlabeled_count],
        x_test=x[test_slice],
        y_test=y[test_slice],
    )
    return f"{name}.npz"


def run_benchmark() -> None:
    print(f"\n{'Latency':46}{'command':>10}{'Python':>10}{'peak':>11}")
    print(f"  {'--help':44}{_time_command('--help')[0]:8.1f} s")
    print(f"  {'train --help':44}{_time_command('train', '--help')[0]:8.1f} s")
    with tempfile.TemporaryDirectory() as directory:

        def get_path(name: str) -> str:
            return os.path.join(directory, name)

        small_path, large_path = (
            _save_dataset(get_path("small"), 5000, 100),
            _save_dataset(get_path("large"), 50_000, 1000),
        )
        common_options = {
            "epsilon": workloads.EPSILON.value,
            "overwrite": True,
            "run_dir": get_path("run"),
        }
        short_options = {**common_options, "steps": 40, "attacks": "none"}
        _print_timing("train, 40 steps, pool of 5,000", "train", data=small_path, **short_options)
        _print_timing("  pool of 50,000", "train", data=large_path, **short_options)
        _print_timing(
            "  pool of 5,000, 100 classes",
            "train",
            data=_save_dataset(get_path("wide"), 5000, 100, 100),
            **short_options,
        )
        _print_timing(
            "tune, 3 trials of 40 steps",
            "tune",
            data=small_path,
            trials=3,
            method="pass",
            **short_options | {"attacks": "pgd-7"},
        )
        tfrobust.train(
            data=small_path,
            method="pgd",
            **short_options | {"steps": 150, "run_dir": get_path("model")},
        )
        for count, data in (("100", small_path), ("1,000", large_path)):
            source = {"model": get_path("model/model.keras"), "data": data}
            _print_timing(f"predict, {count} images", "predict", **source)
            _print_timing(
                f"a report without attacks, {count} images",
                "evaluate",
                **source,
                **common_options,
                attacks="none",
            )
            _print_timing(f"quick, {count} images", "evaluate", **source, **common_options)
