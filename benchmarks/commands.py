"""Whole commands, beside the same commands of an earlier release."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import timing
from absl import flags

RELEASE = flags.DEFINE_string("release", None, "A checkout of the release to compare with.")
DATA_DIRECTORY = flags.DEFINE_string(
    "data_directory", ".", "Holds the data sets, under the file names in COMMANDS."
)
SEEDS = flags.DEFINE_list("seeds", ["0"], "Each command runs once for each of these seeds.")

ROOT = Path(__file__).parents[1]
_FROZEN = (
    "whois_registered_domain,domain_registration_length,domain_age,web_traffic,dns_record,"
    "google_index,page_rank"
)
COMMANDS = {
    "phishing": "train --data=phishing_train.csv --test=phishing_test.csv --label_column=status "
    f"--labels=200 --epsilon=0.25 --frozen={_FROZEN}",
    "landsat": "train --data=landsat_train.csv --test=landsat_test.csv --label_column=cover "
    "--labels=120 --epsilon=0.1",
    "demo": "train",
    "mnist": "train --data=mnist.npz --labels=100 --epsilon=0.3 --examples=:1000",
    "fashion": "train --data=fashion_mnist.npz --labels=1000 --epsilon=0.1 --examples=:1000",
    "tune": "tune --method=ssdrl --labels=50 --norm=l2 --epsilon=0.5 --trials=12",
}
NAMES = flags.DEFINE_list("commands", list(COMMANDS), f"Any of {', '.join(COMMANDS)}.")


def time_command(checkout: Path, arguments: list[str]) -> tuple[float, str]:
    """Runs the package in `checkout`. Returns the seconds, and the accuracies as text."""
    with tempfile.TemporaryDirectory() as directory:
        seconds, process = timing.measure_seconds(
            lambda: subprocess.run(
                [sys.executable, "-m", "tfrobust", *arguments, f"--run_dir={directory}"],
                cwd=DATA_DIRECTORY.value,
                env=os.environ | {"PYTHONPATH": str(checkout.absolute())},
                capture_output=True,
                text=True,
            )
        )
        if process.returncode:
            raise RuntimeError(f"tfrobust {' '.join(arguments)} failed:\n{process.stderr}")
        if arguments[0] == "tune":
            figures = pd.read_csv(Path(directory, "trials.csv")).iloc[0]
        else:
            figures = json.loads(Path(directory, "report.json").read_bytes())
    names = ("clean_accuracy", "robust_accuracy", "single_edit_accuracy", "score")
    return seconds, ", ".join(f"{name} {figures[name]:.1%}" for name in names if figures.get(name))


def compare_with_release(title: str, arguments: list[str]) -> None:
    """Without --release, this times only the present version."""
    seconds, figures = time_command(ROOT, arguments)
    print(f"  {title:24}{seconds:8.1f} s           {figures}", flush=True)
    if RELEASE.value:
        other_seconds, figures = time_command(Path(RELEASE.value), arguments)
        ratio = other_seconds / seconds
        print(f"  {'  the release':24}{other_seconds:8.1f} s {ratio:8.2f}  {figures}", flush=True)


def run_benchmark() -> None:
    print("\nWhole commands")
    for name in NAMES.value:
        for seed in SEEDS.value:
            compare_with_release(
                f"{name}, seed {seed}", [*COMMANDS[name].split(), f"--seed={seed}"]
            )
