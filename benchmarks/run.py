"""Runs tfrobust and its peers alternately, and prints the ratios. See README.md."""

import tfrobust  # noqa: F401, I001  (It sets TensorFlow's defaults, so it comes first.)
import cifar10
import commands
import latency
import robust_accuracy
import steps
import time_to_accuracy
from absl import app, flags, logging

BENCHMARKS = {
    "steps": steps.benchmark_peers,
    "fit": steps.benchmark_fit,
    "ssdrl": steps.benchmark_ssdrl,
    "waits": latency.run_benchmark,
    "commands": commands.run_benchmark,
    "race": time_to_accuracy.run_benchmark,
    "quick": robust_accuracy.benchmark_quick,
    "standard": robust_accuracy.benchmark_standard,
    "attacks": robust_accuracy.benchmark_attacks,
    "cifar10": cifar10.run_benchmark,
}
ONLY = flags.DEFINE_list("only", list(BENCHMARKS)[:-2], "The parts to run.")
flags.register_validator(
    ONLY, lambda names: set(names) <= set(BENCHMARKS), f"Choose from {list(BENCHMARKS)}."
)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    for name in ONLY.value:
        BENCHMARKS[name]()


if __name__ == "__main__":
    app.run(main)
