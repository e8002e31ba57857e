"""Evaluation time, compared with the reference AutoAttack on the same weights in PyTorch."""

import os

import commands
import keras
import numpy as np
import timing
import torch
import workloads
from absl import flags
from pyautoattack import AutoAttack
from torch_model import DEVICE, TorchModel, to_tensor
from workloads import EPSILON

import tfrobust
from tfrobust.utils import hardware

MODEL = flags.DEFINE_string("model", None, "A robust .keras classifier of --data's test images.")
NORM = flags.DEFINE_enum("norm", "Linf", ["Linf", "L2"], "The threat's norm.")
EXAMPLES = flags.DEFINE_integer("examples", 1000, "The number of test images.")
SLOW_EXAMPLES = flags.DEFINE_integer(
    "slow_examples", None, "A smaller number for the reference and standard, whose time is linear."
)


def run_reference_attack(
    network: keras.Model, x: np.ndarray, y: np.ndarray, epsilon: float, attack_name: str = ""
) -> float:
    torch_network = TorchModel(network).requires_grad_(False)
    attack = AutoAttack(torch_network, device=DEVICE, eps=epsilon, norm=NORM.value, seed=0)
    attack.attacks_to_run = [attack_name] if attack_name else attack.attacks_to_run
    target_count = min(network.output_shape[-1] - 1, 9)
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = target_count
    labels = torch.tensor(y, device=DEVICE).long()
    x_adv, _ = attack.run_standard_evaluation(to_tensor(x).contiguous(), labels)
    return (torch_network(x_adv.to(DEVICE)).argmax(1) == labels).double().mean().item()


def _load_test_images(count: int) -> tuple[np.ndarray, ...]:
    if MODEL.value is None:
        raise flags.ValidationError("This part needs --model.")
    return tuple(values[:count] for values in workloads.load_images("test"))


def _create_command(count: int) -> list[str]:
    model, data = map(os.path.abspath, (MODEL.value, workloads.DATA.value))
    threat = [f"--norm={NORM.value.lower()}", f"--epsilon={EPSILON.value}"]
    return ["evaluate", f"--model={model}", f"--data={data}", f"--examples=:{count}", *threat]


def benchmark_quick() -> None:
    """tfrobust's time is that of the whole command, and the reference's that of its attack."""
    count, slow_count = EXAMPLES.value, SLOW_EXAMPLES.value or EXAMPLES.value
    x, y = _load_test_images(slow_count)
    network = tfrobust.networks.load(MODEL.value)
    seconds, robust = timing.measure_seconds(
        lambda: run_reference_attack(network, x, y, EPSILON.value)
    )
    print(f"\nThe reference on {slow_count:,} images: {seconds:.0f} s, {robust:.1%} robust")
    for n in sorted({count, slow_count}):
        our_seconds, figures = commands.time_command(
            commands.ROOT, _create_command(n), hardware.list_cores()
        )
        ratio = seconds * n / slow_count / our_seconds
        print(f"  {f'quick on {n:,}':24}{our_seconds:8.1f} s {ratio:8.2f}  {figures}", flush=True)


def benchmark_standard() -> None:
    count = len(_load_test_images(SLOW_EXAMPLES.value or EXAMPLES.value)[1])
    command = [*_create_command(count), "--attacks=standard"]
    commands.compare_with_release(f"standard on {count:,}", command)


def benchmark_attacks() -> None:
    x, y = _load_test_images(SLOW_EXAMPLES.value or EXAMPLES.value)
    network = tfrobust.networks.load(MODEL.value)
    threat = getattr(tfrobust, NORM.value)(EPSILON.value)
    print(f"\nRobust accuracy on {len(y):,} images, under ours and under the reference's")
    for name in ("apgd-ce", "apgd-t", "fab-t", "square"):
        report = tfrobust.evaluate(network, (x, y), threat, name, radii=(), self_check=False)
        expected = run_reference_attack(network, x, y, EPSILON.value, name)
        print(f"  {name:24}{report.robust_accuracy:8.1%}{expected:8.1%}", flush=True)
