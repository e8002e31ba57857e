"""Times implementations alternately, and prints their ratios with the spread over rounds."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from absl import flags

ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed rounds of each step benchmark.", lower_bound=1)
StepRunner = tuple[int, Callable[[], object]]  # the step count, and a function that runs them


def measure_seconds(function: Callable[[], object]) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def compare_step_times(title: str, implementations: Mapping[str, StepRunner]) -> None:
    """Prints each implementation's step time, and its ratio to the first's in the same round."""
    rounds = range(1 + ROUNDS.value)
    # The first round traces and compiles.
    times = np.array(
        [[measure_seconds(run)[0] / n for n, run in implementations.values()] for _ in rounds]
    )[1:]
    print(f"\n{title}")
    for name, seconds in zip(implementations, times.T, strict=True):
        ratios = seconds / times[:, 0]
        print(
            f"  {name:34}{1000 * np.median(seconds):10.1f} ms"
            f"{np.median(ratios):8.2f} ({ratios.min():.2f} to {ratios.max():.2f})",
            flush=True,
        )
