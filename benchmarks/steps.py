"""The compiled training step, compared with the peers, an exhaustive SSDRL and `fit`."""

import functools

import keras
import numpy as np
import timing
import torch
import torch_pass
import workloads
from absl import flags
from art.defences.trainer import AdversarialTrainerMadryPGD
from art.estimators.classification import TensorFlowV2Classifier
from timing import StepRunner
from torch_model import DEVICE, TorchModel
from workloads import EPSILON, WORKLOADS, Workload, create_fit_function

import tfrobust
from tfrobust import methods
from tfrobust.utils import hardware

NETWORKS = flags.DEFINE_list("networks", list(WORKLOADS)[:-1], f"Any of {', '.join(WORKLOADS)}.")


def _create_tfrobust_runners(
    workload: Workload, precision: str, steps: int
) -> tuple[StepRunner, StepRunner]:
    """Returns the compiled step in a plain loop, and the same steps by `fit`."""
    x, y = workload.generate_examples(1024)
    batches = tfrobust.data.mix((x, y), x, workload.batch_sizes)
    method = methods.Pass(tfrobust.Linf(EPSILON.value))
    model, fit = create_fit_function(
        workload.build_network(), method, batches, steps, precision=precision
    )
    model.fit(batches, steps_per_epoch=1, verbose=0)
    iterator = iter(batches)

    def run_compiled_steps() -> float:
        return float([model.compiled_step(iterator) for _ in range(steps)][-1]["loss"])

    return (steps, run_compiled_steps), (steps, fit)


def _create_torch_runner(workload: Workload, uses_bfloat16: bool, compiled: bool) -> StepRunner:
    x, y = workload.generate_examples(1024)
    torch_network = TorchModel(workload.build_network(), exact=False)
    step = torch_pass.create_train_step(
        torch_network, (x, y), x, workload.batch_sizes, EPSILON.value, uses_bfloat16, compiled
    )
    synchronize = getattr(torch, DEVICE).synchronize
    return workload.steps, lambda: ([step() for _ in range(workload.steps)], synchronize())


def _create_art_runner(workload: Workload) -> StepRunner:
    """ART has no PASS. Its PGD-7 on as many examples is a little less work."""
    batch, epsilon, steps = sum(workload.batch_sizes), EPSILON.value, 1 + (workload.steps >= 10)
    x, y = workload.generate_examples(batch * steps)
    classifier = TensorFlowV2Classifier(
        workload.build_network(),
        nb_classes=10,
        input_shape=workload.shape,
        loss_object=keras.losses.CategoricalCrossentropy(from_logits=True),
        optimizer=keras.optimizers.Adam(),
        clip_values=(0, 1),
    )
    art_trainer = AdversarialTrainerMadryPGD(classifier, 1, batch, epsilon, epsilon / 4, max_iter=7)
    return steps, lambda: art_trainer.fit(x, np.eye(10, dtype=np.float32)[y])


def benchmark_peers() -> None:
    uses_bfloat16 = hardware.get_native_precision() != "float32"
    for workload in map(WORKLOADS.__getitem__, NETWORKS.value):
        torch.compiler.reset()
        implementations = {
            "tfrobust": _create_tfrobust_runners(workload, "auto", workload.steps)[0]
        }
        if uses_bfloat16:
            implementations["tfrobust, float32"] = _create_tfrobust_runners(
                workload, "float32", workload.steps
            )[0]
            implementations["PyTorch, bfloat16"] = _create_torch_runner(workload, True, False)
        implementations["PyTorch, float32"] = _create_torch_runner(workload, False, False)
        implementations[f"torch.compile, {hardware.get_native_precision()}"] = _create_torch_runner(
            workload, uses_bfloat16, True
        )
        implementations["ART"] = _create_art_runner(workload)
        timing.compare_step_times(
            f"A PASS step of {workload.name}, batch {sum(workload.batch_sizes)}", implementations
        )


def benchmark_fit() -> None:
    for name, steps in (("mlp", 1000), ("convnet", 50)):
        run_compiled_steps, fit = _create_tfrobust_runners(WORKLOADS[name], "auto", steps)
        timing.compare_step_times(
            f"fit on {name}, {steps} steps a call",
            {"compiled step": run_compiled_steps, "fit": fit},
        )


def benchmark_ssdrl() -> None:
    x, y = workloads.load_images("train")
    batches = tfrobust.data.mix((x[:1000], y[:1000]), x[1000:])
    network, threat = WORKLOADS["convnet"].build_network(), tfrobust.Wasserstein(1.0)
    create_fit_function(network, methods.FastSsdrl(threat), batches, 500)[1]()
    trained_weights, implementations, updates = network.get_weights(), {}, []
    for name, options in {"default": {}, "every label": {"skip_below": 0}}.items():
        model = tfrobust.RobustModel(network, methods.Ssdrl(threat, **options))
        model.compile(keras.optimizers.SGD(1.0))
        model.fit(batches, steps_per_epoch=1, verbose=0)
        pairs = zip(network.get_weights(), trained_weights, strict=True)
        updates.append(np.concatenate([(after - before).ravel() for after, before in pairs]))
        network.set_weights(trained_weights)
        model.optimizer.learning_rate = 0.0
        implementations[name] = (
            8,
            functools.partial(model.fit, batches, steps_per_epoch=8, verbose=0),
        )
    timing.compare_step_times(
        "An SSDRL step of a trained convnet, 64 + 64 examples", implementations
    )
    error = np.linalg.norm(updates[0] - updates[1]) / np.linalg.norm(updates[1])
    print(f"  The gradients differ by {error:.3%} of their norm.")
