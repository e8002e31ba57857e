"""Whole commands, beside the same commands of an earlier release."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent import futures
from pathlib import Path

import pandas as pd
import timing
from absl import flags

from tfrobust.utils import hardware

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


def time_command(checkout: Path, arguments: list[str], cores: list[int]) -> tuple[float, str]:
    """Runs the package in `checkout`. Returns the seconds, and the accuracies as text."""
    command = ["taskset", "--cpu-list", ",".join(map(str, cores)), sys.executable, "-m", "tfrobust"]
    with tempfile.TemporaryDirectory() as directory:
        seconds, process = timing.measure_seconds(
            lambda: subprocess.run(
                [*command, *arguments, f"--run_dir={directory}"],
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
    """Runs both versions at once, each on half of the cores, so that noise affects both alike.

    A search takes all cores, so its versions run in turn. Without --release, only this one runs.
    """
    cores, is_search = hardware.list_cores(), arguments[0] == "tune"
    runs_in_turn = is_search or len(cores) == 1 or not RELEASE.value
    groups = (
        [cores] * 2 if runs_in_turn else [cores[: len(cores) // 2], cores[-(len(cores) // 2) :]]
    )
    own_arguments = [*arguments, f"--workers={len(cores)}"] if is_search else arguments
    checkouts = [ROOT, Path(RELEASE.value)] if RELEASE.value else [ROOT]
    with futures.ThreadPoolExecutor(1 if runs_in_turn else 2) as executor:
        results = list(executor.map(time_command, checkouts, [own_arguments, arguments], groups))
    for name, (seconds, figures) in zip([title, "  the release"], results, strict=False):
        print(f"  {name:24}{seconds:8.1f} s {seconds / results[0][0]:8.2f}  {figures}", flush=True)


def run_benchmark() -> None:
    print("\nWhole commands")
    for name in NAMES.value:
        for seed in SEEDS.value:
            compare_with_release(
                f"{name}, seed {seed}", [*COMMANDS[name].split(), f"--seed={seed}"]
            )
