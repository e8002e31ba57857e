"""Wall time to the accuracy that PASS in PyTorch reaches, on 1,000 labels."""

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
OUR_STEPS = flags.DEFINE_integer("our_steps", 260, "--steps of the default method.")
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
    x: np.ndarray, y: np.ndarray, test: tuple[np.ndarray, np.ndarray]
) -> keras.Model:
    with tempfile.TemporaryDirectory() as directory:
        tfrobust.train(
            data=(x[:LABEL_COUNT], y[:LABEL_COUNT]),
            unlabeled=x[LABEL_COUNT:],
            test=test,
            epsilon=EPSILON.value,
            steps=OUR_STEPS.value,
            attacks="none",
            run_dir=directory,
        )
        return tfrobust.networks.load(f"{directory}/model.keras")


def run_benchmark() -> None:
    x, y = workloads.load_images("train")
    test = tuple(part[:TEST_COUNT] for part in workloads.load_images("test"))
    torch.manual_seed(0)
    keras.utils.set_random_seed(0)
    untrained = tfrobust.networks.build("convnet", x[:5000], 10)
    implementations = {
        "tfrobust": lambda: _train_tfrobust(x, y, test),
        "PASS in PyTorch": lambda: _train_pytorch(untrained, x, y),
    }
    print(f"\nTraining on {LABEL_COUNT:,} labels; quick on {TEST_COUNT:,} test images")
    times = []
    for name, function in implementations.items():
        seconds, network = timing.measure_seconds(function)
        times.append(seconds)
        report = tfrobust.evaluate(network, test, tfrobust.Linf(EPSILON.value), radii=(), gammas=())
        print(
            f"  {name:34}{seconds:10.0f} s {seconds / times[0]:8.2f}"
            f"   {report.clean_accuracy:.1%} clean, {report.robust_accuracy:.1%} robust",
            flush=True,
        )
