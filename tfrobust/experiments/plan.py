"""The plan of a training run: all that it needs, resolved and validated without any tracing."""

import dataclasses
import functools
import hashlib
import logging
from pathlib import Path
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfrobust import __version__, bounds, methods, networks
from tfrobust.data import DataOptions, Splits, load_splits
from tfrobust.data.copies import TrainingIndex
from tfrobust.evaluation.inputs import validate_inputs
from tfrobust.experiments import devices
from tfrobust.experiments.flags import IN_MEMORY, Flags, format_groups
from tfrobust.experiments.keywords import replace_options
from tfrobust.experiments.method import adopt_instance_threat, resolve_method
from tfrobust.experiments.options import ExperimentOptions, TrainingOptions, list_teacher_names
from tfrobust.experiments.threat import ThreatConfig, fill_default_radius, resolve_threat
from tfrobust.experiments.training_config import TrainingConfig, resolve_training
from tfrobust.networks.outputs import call_model
from tfrobust.runs.model_file import StoredModel, describe_network, load_model
from tfrobust.runs.record import RunRecord
from tfrobust.runs.teacher_file import StoredLogits, load_teacher
from tfrobust.threats import Ball
from tfrobust.threats.options import parse_pixel_bounds
from tfrobust.training import replicas
from tfrobust.training.teachers import TeacherOutput
from tfrobust.training.validation import predict_classes
from tfrobust.utils.errors import InputError, format_names, suggest_name
from tfrobust.utils.fields import get_option_specs
from tfrobust.utils.paths import is_model_path

Options = TypeVar("Options", bound=ExperimentOptions)

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The requested `options`, and what they resolve to.

    Attributes:
        teacher: The teacher that the user supplied, if any.
        input_digests: Digests of the data and of the user's models and method.
    """

    options: ExperimentOptions
    config: TrainingConfig
    threat: ThreatConfig
    splits: Splits
    strategy: tf.distribute.Strategy
    network: keras.Model
    initial_weights: list[np.ndarray]
    teacher: TeacherOutput | None
    input_digests: dict[str, str]

    @property
    def flags(self) -> Flags:
        flags = format_groups(self.options, DataOptions) | self.threat.flags | self.config.flags
        return flags | {"seed": str(self.options.seed)}

    def create_method(self) -> methods.Method:
        is_whitened = self.config.preprocessing == "zca"
        unwhiten = networks.get_unwhitening_matrix(self.network) if is_whitened else None
        method = self.config.method.create_method(self.threat.ball, unwhiten)
        method = self.splits.modality.adapt_method(method, self.threat.options)
        return self.threat.criterion.adapt_method(method, self.splits.classes)

    def with_options(self, **changes: object) -> "Plan":
        """Resolves other training or method options, on the same data and network."""
        options = replace_options(self.options, **changes)
        is_built_in = "network" not in self.input_digests
        config = resolve_training(
            options, resolve_method(options), self.config.preset, self.splits, is_built_in
        )
        return dataclasses.replace(self, options=options, config=config)

    def get_teacher_plan(self) -> "Plan":
        """Returns the plan whose network and schedule the consistency teacher has."""
        if (preset := self.config.preset.teacher_preset) is None:
            return self
        options = ExperimentOptions(flip=self.config.flip, precision=self.config.precision)
        config = resolve_training(
            options, resolve_method(options), preset, self.splits, is_built_in=True
        )
        config = dataclasses.replace(config, teacher_steps=self.config.teacher_steps)
        sample = self.threat.ball.convert_inputs(self.splits.inputs.sample(5000)).numpy()
        keras.utils.set_random_seed(self.options.seed)
        with replicas.enter_scope(self.strategy):
            network = networks.build(preset.network, sample, len(self.splits.classes))
        return dataclasses.replace(self, config=config, network=network)


def adopt_stored_defaults(options: Options) -> Options:
    """A run that another release started keeps the defaults that this release may have changed."""
    if options.run_dir is None or options.overwrite:
        return options
    stored = RunRecord.load(Path(options.run_dir).expanduser())
    if stored is None or stored.release == __version__:
        return options
    method = stored.flags.get("method", "")
    if method not in methods.METHODS or options.method not in (None, method):
        return options
    specs = get_option_specs(TrainingOptions) | methods.get_method_options(methods.METHODS[method])
    stored_values = {
        name: specs[name].parse_text(name, text)
        for name, text in stored.flags.items()
        if name in specs and getattr(options, name) is None
        if text != IN_MEMORY and (specs[name].kind is not object or not Path(text).is_absolute())
    }
    return replace_options(options, **stored_values)


def _load_network(value: object) -> StoredModel | None:
    if isinstance(value, keras.Model):
        return describe_network(value)
    return load_model(str(value)) if is_model_path(value) else None


def _load_teacher(value: object) -> StoredModel | StoredLogits | None:
    if value is None or isinstance(value, keras.Model) or value in list_teacher_names():
        return _load_network(value)
    if not is_model_path(value) and not Path(str(value)).is_dir():
        raise InputError(
            f"--teacher={value} is no file or run directory. "
            f"{suggest_name(str(value), list_teacher_names())}"
        )
    return load_teacher(Path(str(value)).expanduser())


def _adapt_model(model: keras.Model, flag: str, sample: np.ndarray, splits: Splits) -> keras.Model:
    """Returns a user's model as a network with one logit for each class."""
    try:
        model = networks.convert_to_logits(model, sample[:8])
    except InputError as error:
        raise InputError(f"{flag}: {error}") from error
    output_count, class_count = call_model(model, sample[:2]).shape[-1], len(splits.classes)
    if output_count != class_count:
        raise InputError(
            f"{flag} has {output_count} classes, and the data has {class_count}. Give it a last "
            "layer of that size."
        )
    return model


def _adapt_teacher(
    stored: StoredModel | StoredLogits, sample: np.ndarray, splits: Splits, ball: Ball
) -> TeacherOutput:
    if isinstance(stored, StoredLogits):
        if stored.fingerprint != splits.compute_fingerprint():
            raise InputError(
                "--teacher labeled other training inputs. Give this run the same data, --labels, "
                "--image_size and --seed, or remove --teacher."
            )
        return stored.output
    network, classes = (
        _adapt_model(stored.network, "--teacher", sample, splits),
        splits.classes,
    )
    labeled = splits.labeled.select(slice(256))
    accuracy = np.mean(predict_classes(network, ball, labeled.x[:]) == labeled.y)
    if (stored.schema or splits.schema).classes != classes or accuracy < 1.2 / len(classes):
        raise InputError(
            f"--teacher is correct on {accuracy:.0%} of the labels. It must take the same inputs, "
            f"and output the classes in this order: {format_names(classes)}."
        )
    return TeacherOutput(network=network)


def resolve_plan(options: ExperimentOptions, validation_fraction: float | None = None) -> Plan:
    """Reads the data, builds the untrained network, and fills in every default.

    Args:
        options: As the user gave them.
        validation_fraction: Replaces the default fraction of labels and pool for validation.

    Raises:
        InputError: An option or the data is invalid. Nothing has been written.
    """
    options = adopt_stored_defaults(options)
    method = resolve_method(options)
    options = fill_default_radius(adopt_instance_threat(options), options.data)
    strategy = devices.get_strategy(options)
    keras.utils.set_random_seed(options.seed)
    with replicas.enter_scope(strategy):
        custom, stored_teacher = _load_network(options.network), _load_teacher(options.teacher)
    if custom and options.preprocessing:
        raise InputError("--preprocessing is for built-in networks. Add a layer to your own.")
    if options.backbone not in ("auto", "none") and options.network not in (None, "backbone"):
        raise InputError("--backbone and --network both name the student. Remove one of them.")
    user_models = [model for model in (custom, stored_teacher) if isinstance(model, StoredModel)]
    replica_counts = {
        model.network.distribute_strategy.num_replicas_in_sync for model in user_models
    }
    if replica_counts - {strategy.num_replicas_in_sync}:
        raise InputError(
            "For several devices, pass network and teacher as .keras files, or strategy='single'."
        )

    indexes = filter(None, (model.training_index for model in user_models))
    splits = load_splits(
        options,
        seed=options.seed,
        input_shape=user_models[0].input_shape if user_models else (),
        pixel_bounds=parse_pixel_bounds(options),
        validation_fraction=validation_fraction,
        reused_index=sum(indexes, TrainingIndex()),
    )
    for warning in splits.warnings:
        logger.warning(warning)
    threat, modality, class_count = (
        resolve_threat(options, splits.modality),
        splits.modality,
        len(splits.classes),
    )
    splits = threat.criterion.prepare_splits(splits, options.seed)
    training_inputs = splits.inputs + splits.validation.x + splits.held_out
    validate_inputs(threat.ball, training_inputs, "The training inputs")
    validate_inputs(threat.ball, splits.test.x, "The test inputs")
    if (options.top_k or 1) > class_count:
        raise InputError(f"--top_k cannot be more than the {class_count} classes.")

    sample = splits.inputs.sample(50_000 if options.preprocessing == "zca" else 5000)
    sample = threat.ball.convert_inputs(sample).numpy()
    select_preset = functools.partial(modality.select_preset, splits, options, method.method_class)
    preset = select_preset(None) if options.network is None else None
    with replicas.enter_scope(strategy):
        if custom:
            network = _adapt_model(custom.network, "--network", sample, splits)
        else:
            name = preset.network if preset else str(options.network)
            inputs = splits.inputs if method.method_class.uses_unlabeled else splits.labeled.x
            network = modality.build_network(
                name, sample, inputs, splits.classes, threat.ball, options
            )
        threat.criterion.validate_network(network, sample, splits)
        teacher = (
            _adapt_teacher(stored_teacher, sample, splits, threat.ball) if stored_teacher else None
        )
    preset = preset or select_preset(network)

    input_digests = {
        "data": splits.compute_fingerprint(),
        "method": method.compute_source_digest(),
        "network": custom and networks.compute_fingerprint(network),
        "teacher": teacher and _compute_teacher_digest(teacher),
    }
    if issubclass(method.method_class, methods.Certified) and threat.ball.is_continuous:
        bounds.Verifier(network)  # An unsupported layer is refused before the teacher is trained.
    return Plan(
        options=options,
        config=resolve_training(options, method, preset, splits, is_built_in=custom is None),
        threat=threat,
        splits=splits,
        strategy=strategy,
        network=network,
        initial_weights=network.get_weights(),
        teacher=teacher,
        input_digests={name: digest for name, digest in input_digests.items() if digest},
    )


def _compute_teacher_digest(teacher: TeacherOutput) -> str:
    if teacher.network is None:
        return hashlib.sha256(np.asarray(teacher.logits).tobytes()).hexdigest()
    return networks.compute_fingerprint(teacher.network)
