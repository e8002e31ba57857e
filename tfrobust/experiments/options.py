"""The requested options, in groups. Each is a flag and a keyword parameter; None means default.

A group's docstring is its heading in `--help`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tfrobust import methods, networks
from tfrobust.data.options import DataOptions
from tfrobust.evaluation import Round, suites
from tfrobust.registries import MODALITIES
from tfrobust.threats.options import ThreatOptions
from tfrobust.training.optimizers import OPTIMIZERS, SCHEDULES
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import (
    NumberList,
    PathLike,
    Scalar,
    ValidatedOptions,
    define_option,
)

AttackList = str | Sequence[str | Round]


def list_teacher_names() -> list[str]:
    return sorted({name for modality in MODALITIES for name in modality.teachers})


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions(ValidatedOptions):
    """Training (a preset chosen from the data supplies the defaults)"""

    method: str | type[methods.Method] | methods.Method | None = define_option(
        None, f"The objective: {', '.join(methods.METHODS)}, or your own as MODULE:CLASS."
    )
    network: PathLike | keras.Model | None = define_option(
        None, f"A .keras file, or a built-in name such as {', '.join(networks.NAMES)}."
    )
    preprocessing: str | None = define_option(
        None, "A built-in network's input normalization.", choices=networks.PREPROCESSING
    )
    steps: int | None = define_option(None, "The number of training steps.", low=1, high=2**31 - 1)
    labeled_batch: int | None = define_option(None, "Labeled examples per global batch.", low=1)
    unlabeled_batch: int | None = define_option(None, "Unlabeled examples per global batch.", low=0)
    optimizer: str | None = define_option(
        None, "sgd has momentum 0.9. muon uses Adam outside the hidden kernels.", choices=OPTIMIZERS
    )
    learning_rate: float | None = define_option(
        None, "The peak learning rate.", low=1e-12, search="0.0003:0.1"
    )
    weight_decay: float | None = define_option(None, "An L2 penalty in sgd, else decoupled.", low=0)
    schedule: str = define_option("cosine", "The learning-rate schedule.", choices=SCHEDULES)
    decay_at: NumberList = define_option(
        "0.4,0.8",
        "Fractions of the steps at which the step schedule divides the rate by ten. The linear "
        "and trapezoid schedules decay from the last one.",
    )
    ramp: float | None = define_option(
        None, "The fraction of the steps over which the radius grows from zero.", low=0, high=1
    )
    averaging: float | None = define_option(
        None, "The decay of the weights' moving average; 0 disables it.", low=0, high=1
    )
    crop: float | None = define_option(
        None, "The largest random shift, as a fraction of a side.", low=0, high=0.5
    )
    flip: bool | None = define_option(None, "Mirror images horizontally at random.")
    keep_best: bool = define_option(
        True, "Restore earlier weights if they validate significantly better than the last."
    )
    teacher: PathLike | keras.Model | None = define_option(
        None,
        f"What labels the pool: {', '.join(list_teacher_names())}, a .keras model, or a run "
        "directory whose teacher is reused.",
    )
    encoder: PathLike = define_option(
        "auto",
        "The teacher's pretrained image encoder: auto, none, a Hugging Face name or directory, or "
        "a .keras file.",
    )
    backbone: PathLike = define_option(
        "auto",
        "The student's pretrained start: a ResNet in timm's format, by its Hugging Face name or "
        "its directory. auto is none, or ResNet-18 under --network=backbone.",
    )
    teacher_steps: int | None = define_option(None, "The consistency teacher's steps.", low=1)
    compare: bool | None = define_option(
        None, "Also train pgd on the labels alone. On for the digits demo."
    )
    precision: str = define_option(
        "auto", "The hidden layers' arithmetic.", choices=hardware.PRECISIONS
    )


def _define_method_option(name: str) -> Any:
    """Declares an option of the built-in methods. The chosen method validates its range."""
    specs = {
        method: specs[name]
        for method, method_class in methods.METHODS.items()
        if name in (specs := methods.get_method_options(method_class))
    }
    spec = next(iter(specs.values()))
    return define_option(None, f"{spec.help} For {', '.join(specs)}.", infinite=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodOptions(ValidatedOptions):
    """Options of the methods"""

    attack_steps: int | None = _define_method_option("attack_steps")
    step_size: float | None = _define_method_option("step_size")
    beta: float | None = _define_method_option("beta")
    overshoot: float | None = _define_method_option("overshoot")
    temperature: float | None = _define_method_option("temperature")
    kappa: float | None = _define_method_option("kappa")
    unlabeled_weight: float | None = _define_method_option("unlabeled_weight")
    gamma: float | None = _define_method_option("gamma")
    softmin_lambda: float | None = _define_method_option("softmin_lambda")
    stream_weights: str | None = _define_method_option("stream_weights")
    skip_below: float | None = _define_method_option("skip_below")
    top_k: int | None = _define_method_option("top_k")
    alpha: float | None = _define_method_option("alpha")
    xi: float | None = _define_method_option("xi")
    sigma: float | None = _define_method_option("sigma")
    # Receives every other keyword: the fields of a user's own method.
    custom_options: Mapping[str, Scalar] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationOptions(ValidatedOptions):
    """Evaluation"""

    attacks: AttackList = define_option(
        "quick", "quick, standard (AutoAttack), none, or a list such as fgsm,pgd-7,pgd-40x5."
    )
    examples: int | str | None = define_option(
        None,
        "N evaluates a seeded random sample of N examples, and :N the first N. Default: all, but "
        "after train 1,000 images or 10,000 rows.",
    )
    radii: NumberList | None = define_option(
        None, "Further radii for the curve. Default: 1/4, 1/2 and 3/4 of --epsilon."
    )
    attack_gammas: NumberList | None = define_option(
        None, "Penalties γ for the Wasserstein attack."
    )
    certify_sigma: float | None = define_option(
        None, "Certify by randomised smoothing, with noise of this deviation.", low=1e-9
    )
    certify_samples: int = define_option(10_000, "Noise samples per certified example.", low=1)
    save_adversarial: bool = define_option(
        False, "Write adversarial.npz, and show test examples in report.html."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        suites.plan_suite(self.attacks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(ValidatedOptions):
    """Run"""

    run_dir: PathLike | None = define_option(
        None, "The run directory. Default: a new one under runs/."
    )
    overwrite: bool = define_option(False, "Replace the run in that directory.")
    seed: int = define_option(
        0, "Seeds the split, the weights and all sampling.", low=0, high=2**31 - 1
    )
    strategy: str = define_option(
        "auto",
        "auto uses the cluster in TF_CONFIG, or else every local GPU.",
        choices=("auto", "single", "mirrored", "multi_worker"),
    )
    virtual_devices: int | None = define_option(
        None, "Mirror over this many logical CPUs, to test distribution.", low=1, high=64
    )
    jit_compile: bool | str = define_option("auto", "Compile with XLA: auto, true or false.")
    checkpoint_steps: int = define_option(1000, "The most steps between checkpoints.", low=1)
    checkpoint_seconds: float = define_option(60.0, "The most seconds between checkpoints.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if str(self.jit_compile).lower() not in ("auto", "true", "false"):
            raise InputError(f"jit_compile must be auto, true or false; got {self.jit_compile!r}.")

    def get_jit_compile(self) -> bool | None:
        """Returns None for auto."""
        return {"true": True, "false": False}.get(str(self.jit_compile).lower())


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerOptions(ValidatedOptions):
    """Run"""

    workers: int = define_option(
        1, "Trials or runs to train at once, one on each GPU or group of cores.", low=1, high=256
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExperimentOptions(RunOptions, MethodOptions, TrainingOptions, ThreatOptions, DataOptions):
    """What `train` and `tune` share."""
