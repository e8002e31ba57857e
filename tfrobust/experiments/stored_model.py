"""A model file with the examples and the threat that `evaluate` and `predict` apply to it."""

import dataclasses
import logging
from typing import TypeVar

from tfrobust.data import LoadedExamples, load_examples
from tfrobust.data.options import DataSource, SourceOptions
from tfrobust.data.schema import Schema
from tfrobust.evaluation.budget import MIN_BUDGET
from tfrobust.experiments.options import ThreatOptions
from tfrobust.experiments.threat import fill_default_radius
from tfrobust.modalities.base import Modality
from tfrobust.models.standardized import add_standardization
from tfrobust.registries import MODALITIES
from tfrobust.runs.model_file import StoredModel, load_model
from tfrobust.threats.options import has_threat_options, parse_pixel_bounds
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import (
    NameList,
    NumberList,
    PathLike,
    ValidatedOptions,
    define_option,
    parse_list,
    parse_numbers,
)

logger = logging.getLogger(__name__)

MODEL_HELP = (
    "A .keras, .h5 or .onnx file, a SavedModel directory, a PyTorch .pt2 or TorchScript file, a "
    "LightGBM or XGBoost model, or a pickled scikit-learn classifier."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions(ValidatedOptions):
    """Model"""

    model: PathLike | None = define_option(None, MODEL_HELP)
    classes: NameList | None = define_option(
        None, "Its class names in the order of its outputs, if tfrobust did not train it."
    )
    input_mean: NumberList | None = define_option(
        None,
        "The model expects (input - mean) / std: one mean, or one for each channel. The radius "
        "stays on the scale of the inputs.",
    )
    input_std: NumberList | None = define_option(None, "The std that goes with --input_mean.")
    trust_model_code: bool = define_option(
        False,
        "Load a model that can run any code: a SavedModel, custom layers, PyTorch, a pickle.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReferenceOptions(ValidatedOptions):
    """Data"""

    reference_data: DataSource | None = define_option(
        None,
        "Rows that give the threat its deviations, ranges and categories, for a model that "
        "tfrobust did not train: usually its training data. Default: --data.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryOptions(ValidatedOptions):
    """Model"""

    query_budget: int | None = define_option(
        None,
        "The most model calls for each example, where a model has no gradients. Default: on "
        "images, 1,000 for quick and 5,000 for standard.",
        low=MIN_BUDGET,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class InferenceOptions(ThreatOptions, QueryOptions, ReferenceOptions, SourceOptions, ModelOptions):
    """What `evaluate` and `predict` share."""


Options = TypeVar("Options", bound=InferenceOptions)


def _apply_model_options(model: StoredModel, options: ModelOptions) -> StoredModel:
    if options.input_mean is not None or options.input_std is not None:
        if model.is_own:
            raise InputError(
                "tfrobust trained this model, so its standardization is inside it. Remove "
                "--input_mean and --input_std."
            )
        mean = parse_numbers(options.input_mean, "--input_mean") or [0.0]
        std = parse_numbers(options.input_std, "--input_std") or [1.0]
        model = dataclasses.replace(model, network=add_standardization(model.network, mean, std))
    if classes := parse_list(options.classes):
        schema = dataclasses.replace(model.schema or Schema(), classes=classes)
        model = dataclasses.replace(model, schema=schema)
    return model


def load_classifiers(options: ModelOptions, *other_paths: PathLike) -> list[StoredModel]:
    """Loads `--model`, then the others.

    `--classes`, `--input_mean` and `--input_std` describe the models that tfrobust did not train,
    or all if there is none.
    """
    if options.model is None:
        raise InputError("Name the classifier with --model=FILE.keras.")
    if not isinstance(options.trust_model_code, bool):  # The text "false" would grant trust.
        raise InputError(f"trust_model_code must be a bool; got {options.trust_model_code!r}.")
    models = [load_model(path, options.trust_model_code) for path in (options.model, *other_paths)]
    reference_data = getattr(options, "reference_data", None)
    if reference_data is not None and models[0].schema is not None:
        raise InputError(
            "tfrobust trained this model, so it stores the units of its threat. Remove "
            "--reference_data."
        )
    has_external_model = any(model.schema is None for model in models)
    for index, model in enumerate(models):
        if model.schema is None or not has_external_model:
            for modality in MODALITIES if isinstance(options, SourceOptions) else ():
                model = modality.adapt_model(model, options)  # type: ignore[arg-type]
            models[index] = _apply_model_options(model, options)
    return models


def load_classifier(options: ModelOptions) -> StoredModel:
    return load_classifiers(options)[0]


def apply_stored_threat(options: Options, model: StoredModel) -> Options:
    """Any threat option replaces the stored threat as a whole, but for the pixel range."""
    if not has_threat_options(options):
        options = dataclasses.replace(options, **model.threat)  # type: ignore[arg-type]
    return dataclasses.replace(options, bounds=options.bounds or model.bounds)


def load_model_inputs(
    options: InferenceOptions,
    model: StoredModel,
    for_evaluation: bool,
    reference: Modality | None = None,
) -> LoadedExamples:
    """`reference` is the modality of `--model`, if `model` is the baseline."""
    examples = load_examples(
        options,
        schema=model.schema,
        input_shape=model.input_shape,
        pixel_bounds=parse_pixel_bounds(options),
        training_index=model.training_index if for_evaluation else None,
        for_evaluation=for_evaluation,
    )
    if options.epsilon is not None:
        options = fill_default_radius(options, None)
        examples = examples.modality.adopt_units(examples, model, options, reference)
    for warning in examples.warnings:
        logger.warning(warning)
    return examples
