"""Evaluation time, compared with the reference AutoAttack on the same weights in PyTorch."""

import functools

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

MODEL = flags.DEFINE_string("model", None, "A robust .keras classifier of --data's test images.")
NORM = flags.DEFINE_enum("norm", "Linf", ["Linf", "L2"], "The threat's norm.")
EXAMPLES = flags.DEFINE_integer("examples", 250, "The number of test images.")


def run_reference_attack(
    network: keras.Model, x: np.ndarray, y: np.ndarray, epsilon: float, attack_name: str = ""
) -> float:
    torch_network = TorchModel(network).requires_grad_(False)
    attack = AutoAttack(torch_network, device=DEVICE, eps=epsilon, norm=NORM.value, seed=0)
    attack.attacks_to_run = [attack_name] if attack_name else attack.attacks_to_run
    labels = torch.tensor(y, device=DEVICE).long()
    x_adv, _ = attack.run_standard_evaluation(to_tensor(x).contiguous(), labels)
    return (torch_network(x_adv.to(DEVICE)).argmax(1) == labels).double().mean().item()


def _run_tfrobust_attack(
    network: keras.Model, x: np.ndarray, y: np.ndarray, attacks: str
) -> float | None:
    """The suites include their self-checks. Curves are omitted, as in the reference."""
    threat, self_check = (
        getattr(tfrobust, NORM.value)(EPSILON.value),
        attacks in ("standard", "quick"),
    )
    report = tfrobust.evaluate(
        network, (x, y), threat, attacks, radii=(), gammas=(), self_check=self_check
    )
    return report.robust_accuracy


def _compare_attacks(attack_name: str, suite_names: list[str]) -> None:
    if MODEL.value is None:
        raise flags.ValidationError("This part needs --model.")
    x, y = (values[: EXAMPLES.value] for values in workloads.load_images("test"))
    implementations = {
        f"pyautoattack {attack_name}": functools.partial(
            run_reference_attack, epsilon=EPSILON.value, attack_name=attack_name
        )
    }
    implementations |= {
        f"tfrobust {name}": functools.partial(_run_tfrobust_attack, attacks=name)
        for name in suite_names
    }
    print(f"\nEvaluation of {len(y):,} images")
    times = []
    for name, function in implementations.items():
        network = tfrobust.networks.load(MODEL.value)  # Each timing includes tracing.
        seconds, robust = timing.measure_seconds(functools.partial(function, network, x, y))
        times.append(seconds)
        print(
            f"  {name:34}{seconds:10.0f} s {times[0] / seconds:8.2f}   {robust:.1%} robust",
            flush=True,
        )


def benchmark_suites() -> None:
    _compare_attacks("", ["standard", "quick"])


def benchmark_attacks() -> None:
    for attack_name in ("apgd-ce", "apgd-t", "fab-t", "square"):
        _compare_attacks(attack_name, [attack_name])
