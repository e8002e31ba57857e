"""Wall time to the accuracy that PASS in PyTorch reaches, on 1,000 labels."""

import functools
import math
import tempfile

import keras
import numpy as np
import timing
import torch
import torch_pass
import workloads
from absl import flags
from torch_model import TorchModel
from workloads import EPSILON

import tfrobust
from tfrobust.utils import hardware

PEER_STEPS = flags.DEFINE_integer("peer_steps", 4000, "Training steps of PASS in PyTorch.")
OUR_STEPS = flags.DEFINE_list(
    "our_steps", "240,280,330,400,550,750", "The --steps to try, in order."
)
PEER_COMPILES = flags.DEFINE_bool("peer_compiles", False, "Use torch.compile.")
LABEL_COUNT, TEST_COUNT = 1000, 2000


def _train_pytorch(network: keras.Model, x: np.ndarray, y: np.ndarray) -> keras.Model:
    """Trains PASS in PyTorch, with tfrobust's radius ramp, schedule and weight averaging."""
    torch_network, steps, uses_bfloat16 = (
        TorchModel(network),
        PEER_STEPS.value,
        hardware.get_native_precision() != "float32",
    )
    labeled = x[:LABEL_COUNT], y[:LABEL_COUNT]
    train_step = torch_pass.create_train_step(
        torch_network,
        labeled,
        x[LABEL_COUNT:],
        (32, 96),
        EPSILON.value,
        uses_bfloat16,
        PEER_COMPILES.value,
    )
    weights = list(torch_network.parameters())
    averages = [weight.detach().clone() for weight in weights]
    for t in range(1, steps + 1):
        rate = 0.001 * min(t / steps / 0.03, 1) * (1 + math.cos(math.pi * t / steps))
        train_step(min(10 * t / steps, 1), rate)
        with torch.no_grad():
            for average, weight in zip(averages, weights, strict=True):
                average.lerp_(weight, 1 - min(0.995, t / (9 + t)))
    axes = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
    network.set_weights([a.permute(axes[a.ndim]).cpu().numpy() for a in averages])
    return network


def _train_tfrobust(
    x: np.ndarray, y: np.ndarray, test: tuple[np.ndarray, np.ndarray], steps: int
) -> keras.Model:
    with tempfile.TemporaryDirectory() as directory:
        tfrobust.train(
            data=(x[:LABEL_COUNT], y[:LABEL_COUNT]),
            unlabeled=x[LABEL_COUNT:],
            test=test,
            epsilon=EPSILON.value,
            steps=steps,
            attacks="none",
            run_dir=directory,
        )
        return tfrobust.networks.load(f"{directory}/model.keras")


def _measure_accuracies(network: keras.Model, data: tuple[np.ndarray, ...]) -> np.ndarray:
    threat = tfrobust.Linf(EPSILON.value)
    report = tfrobust.evaluate(network, data, threat, radii=(), gammas=(), progress=False)
    return np.array([report.clean_accuracy, report.robust_accuracy])


def run_benchmark() -> None:
    """Our length is the first that reaches the peer's accuracies on held-out training images."""
    x, y = workloads.load_images("train")
    development = x[-TEST_COUNT:], y[-TEST_COUNT:]
    x, y = x[:-TEST_COUNT], y[:-TEST_COUNT]
    test = tuple(part[:TEST_COUNT] for part in workloads.load_images("test"))
    torch.manual_seed(0)
    keras.utils.set_random_seed(0)
    untrained = tfrobust.networks.build("convnet", x[:5000], 10)

    def print_row(name: str, seconds: float, accuracies: np.ndarray) -> None:
        figures = "{:.1%} clean, {:.1%} robust".format(*accuracies)
        print(f"  {name:40}{seconds:8.0f} s {peer_seconds / seconds:8.2f}   {figures}", flush=True)

    print(f"\nTraining on {LABEL_COUNT:,} labels; quick on {TEST_COUNT:,} images")
    peer_seconds, peer = timing.measure_seconds(lambda: _train_pytorch(untrained, x, y))
    target = _measure_accuracies(peer, development)
    print_row("PASS in PyTorch, development", peer_seconds, target)
    for steps in map(int, OUR_STEPS.value):
        train = functools.partial(_train_tfrobust, x, y, development, steps)
        seconds, network = timing.measure_seconds(train)
        accuracies = _measure_accuracies(network, development)
        print_row(f"tfrobust, {steps} steps, development", seconds, accuracies)
        if np.all(accuracies >= target):
            break
    print_row("PASS in PyTorch, test", peer_seconds, _measure_accuracies(peer, test))
    print_row(f"tfrobust, {steps} steps, test", seconds, _measure_accuracies(network, test))
