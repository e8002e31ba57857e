"""The CIFAR-10 flagfile's training time, and its accuracy under the reference AutoAttack."""

import tempfile
from pathlib import Path

import robust_accuracy
import workloads
from absl import flags

import tfrobust
from tfrobust import cli

OVERRIDES = flags.DEFINE_spaceseplist(
    "cifar10_flags", [], "Flags of train that override the flagfile."
)
FLAGFILE = Path(__file__).parents[1] / "flags/self_training/cifar10.cfg"


def run_benchmark() -> None:
    x, y = (values[: robust_accuracy.EXAMPLES.value] for values in workloads.load_images("test"))
    with tempfile.TemporaryDirectory() as directory:
        arguments = [f"--data={workloads.DATA.value}", "--attacks=none", f"--run_dir={directory}"]
        if status := cli.run(["train", f"--flagfile={FLAGFILE}", *arguments, *OVERRIDES.value]):
            raise SystemExit(status)
        stages = tfrobust.Report.load(f"{directory}/report.json").training["stages"]
        robust = robust_accuracy.run_reference_attack(
            tfrobust.networks.load(f"{directory}/model.keras"), x, y, 8 / 255
        )
    seconds = sum(stage["seconds"] for stage in stages)
    print(f"\nTrained in {seconds:.0f} s. Robust on {len(y):,} images: {robust:.1%}.")
