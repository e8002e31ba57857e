"""`tfrobust predict`."""

import dataclasses
import logging

import keras
import numpy as np
import pandas as pd

from tfrobust import evaluation
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.options import DataSource
from tfrobust.evaluation.inputs import validate_inputs
from tfrobust.experiments import stored_model
from tfrobust.experiments.keywords import accept_keywords
from tfrobust.experiments.options import AttackList
from tfrobust.experiments.threat import ThreatConfig, fill_default_radius, resolve_threat
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike, ValidatedOptions, define_option

logger = logging.getLogger(__name__)

_MAX_SCORE_COLUMNS = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttackOptions(ValidatedOptions):
    """Attack (with --attacks or --epsilon, the column robust marks the stable predictions)"""

    attacks: AttackList | None = define_option(None, "As in tfrobust evaluate. Default: quick.")
    seed: int = define_option(0, "Seeds every random start.", low=0, high=2**31 - 1)


@dataclasses.dataclass(frozen=True)
class PredictOptions(AttackOptions, stored_model.InferenceOptions):
    """The options of `tfrobust predict`."""

    model: PathLike | None = define_option(None, stored_model.MODEL_HELP)
    data: DataSource | None = define_option(  # type: ignore[assignment]
        None, "The inputs: a .csv, an .npz, an image or a directory of images."
    )


def _attack_predictions(
    network: keras.Model,
    x: IndexedArray,
    threat: ThreatConfig,
    classes: list[str],
    options: PredictOptions,
) -> dict[str, object]:
    """Returns the columns `robust` and `trusted`. An untrusted attack proves only False."""
    attacks, seed = options.attacks or "quick", options.seed
    report = evaluation.evaluate(
        network,
        x,
        threat.ball,
        attacks,
        classes=classes,
        radii=(),
        seed=seed,
        attacked_class=threat.options.attacked_class,
        analyses=(),
        exclude_training=False,
        query_budget=options.query_budget,
    )
    assert report.verdicts is not None
    stable = report.verdicts.stable
    # New inputs may all belong to one class, which says nothing about the attack.
    diagnostics = [entry for entry in report.diagnostics if entry not in report.defects]
    for diagnostic in diagnostics:
        logger.warning(diagnostic.message)
    is_trusted = not any(diagnostic.is_failure for diagnostic in diagnostics)
    if not is_trusted:
        logger.warning("The attack is not trusted, so `robust` is empty where it found nothing.")
    null_mask = stable & (not is_trusted)
    if report.verdicts.attacked is not None:
        null_mask |= ~report.verdicts.attacked
    robust = pd.arrays.BooleanArray(stable, mask=null_mask) if null_mask.any() else stable
    return {"robust": robust, "trusted": is_trusted}


@accept_keywords(PredictOptions)
def predict(options: PredictOptions) -> pd.DataFrame:
    """Classifies new inputs with a model file.

    Returns:
        A row for each input, with `input`, `prediction`, `confidence` and `score_CLASS`. A model
        that `train` calibrated adds `probability_CLASS` and `outlier`. With `epsilon` or
        `attacks`, it also has `robust` and `trusted`.
    """
    if options.data is None:
        raise InputError("Name the inputs with --data: a .csv, an .npz, an image or a directory.")
    if options.attacks == "none":
        raise InputError("--attacks=none cannot mark robust predictions. Remove the flag.")
    is_attacked = options.epsilon is not None or options.attacks is not None
    model = stored_model.load_classifier(options)
    if options.false_positive_rate not in (None, model.threat.get("false_positive_rate")):
        raise InputError(
            "predict uses the model's stored threshold, so --false_positive_rate has no effect. "
            "Remove it, or train with that rate."
        )
    options = stored_model.apply_stored_threat(options, model)
    examples = stored_model.load_model_inputs(options, model, for_evaluation=False)
    if is_attacked:
        threat = resolve_threat(fill_default_radius(options, None), examples.modality)
        validate_inputs(threat.ball, examples.x, "The inputs")
    scores, predictions, classes, probabilities, outlier_mask = model.classify_examples(examples)
    confidences = scores if probabilities is None else probabilities
    columns: dict[str, object] = {
        "input": examples.names,
        "prediction": np.array(classes, object)[predictions],
        "confidence": confidences[np.arange(len(scores)), predictions],
    }
    if is_attacked:
        columns |= _attack_predictions(model.network, examples.x, threat, classes, options)
    if len(classes) <= _MAX_SCORE_COLUMNS:
        columns |= {f"score_{name}": scores[:, index] for index, name in enumerate(classes)}
        for index, name in enumerate(classes if probabilities is not None else []):
            columns[f"probability_{name}"] = confidences[:, index]
    if outlier_mask is not None:
        columns["outlier"] = outlier_mask.astype(np.int8)
    return pd.DataFrame(columns)
