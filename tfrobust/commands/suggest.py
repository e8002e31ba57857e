"""`tfrobust suggest`."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import pandas as pd

from tfrobust import evaluation
from tfrobust.config.keywords import accept_keywords
from tfrobust.config.threat import parse_pixel_bounds
from tfrobust.config.threat_options import Range, ThreatOptions
from tfrobust.data import (
    DataSource,
    LoadedExamples,
    SourceOptions,
    digests,
    labels,
    load_examples,
    selection,
)
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.networks import encoders
from tfrobust.pipeline import stored_model
from tfrobust.reporting import labeling
from tfrobust.runs.model_file import StoredModel
from tfrobust.runs.record import RunRecord
from tfrobust.threats import Linf
from tfrobust.training.teachers.pretrained import extract_features
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike, ValidatedOptions, define_option

logger = logging.getLogger(__name__)

_MAX_LABELED_EXAMPLES = 1000  # Their features only steer the choice, so a sample is enough.
_MAX_STANDARD_SCORE = 3.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectionOptions(ValidatedOptions):
    """Selection"""

    label_budget: int = define_option(50, "The number of examples to choose.", low=1, high=5000)
    out: PathLike | None = define_option(
        None, "The .csv to write, and for images a contact sheet beside it. Default: no file."
    )
    encoder: PathLike = define_option("auto", "As in tfrobust train. none compares the pixels.")
    bounds: Range | None = define_option(
        None, "The range of float pixels, as LOW:HIGH. Default: the model's, else 0:1."
    )
    seed: int = define_option(0, "Seeds the sample and the clustering.", low=0, high=2**31 - 1)


@dataclasses.dataclass(frozen=True)
class SuggestOptions(stored_model.ModelOptions, SelectionOptions, SourceOptions):
    """The options of `tfrobust suggest`."""

    data: DataSource | None = define_option(  # type: ignore[assignment]
        None, "The pool: a directory of images, a .csv or an .npz."
    )
    model: PathLike | None = define_option(
        None, "A .keras classifier. The examples that it is least sure of are then preferred."
    )


def _load_pool(
    options: SourceOptions, model: StoredModel | None, pixel_bounds: tuple[float, float]
) -> LoadedExamples:
    return load_examples(
        options,
        schema=model.schema if model else None,
        input_shape=model.input_shape if model else (),
        pixel_bounds=pixel_bounds,
        for_evaluation=False,
        for_labeling=True,
    )


def _select_labeled(examples: LoadedExamples) -> LoadedExamples:
    return examples.select(np.flatnonzero(examples.labels != labels.UNLABELED))


def _load_model_labels(
    options: SuggestOptions, model: StoredModel, pixel_bounds: tuple[float, float]
) -> list[LoadedExamples]:
    """Returns the labeled examples of the run that wrote `--model`, if its --data is a file."""
    record = RunRecord.load(Path(options.model or "").expanduser().parent)
    if record is None or "labels" in record.flags or not Path(record.flags["data"]).exists():
        return []
    names = ("data", "label_column", "missing_label", "decimal_mark")
    source = SourceOptions(
        image_size=options.image_size,
        **{name: record.flags.get(name) for name in names},  # type: ignore[arg-type]
    )
    try:
        return [_select_labeled(_load_pool(source, model, pixel_bounds))]
    except InputError as error:
        logger.warning(f"The model's labeled examples may be suggested again: {error}")
        return []


def _hash_examples(x: IndexedArray) -> np.ndarray:
    return digests.hash_rows(row for chunk in x.iter_chunks() for row in chunk)


def _remove_labeled(pool: LoadedExamples, labeled: list[LoadedExamples]) -> LoadedExamples:
    """Removes the copies of `labeled` from `pool`, and all but the first of its own duplicates."""
    hashes = _hash_examples(pool.x)
    indices = np.sort(np.unique(hashes, return_index=True)[1])
    for examples in labeled:
        indices = indices[~np.isin(hashes[indices], _hash_examples(examples.x))]
    if not len(indices):
        raise InputError("Every example of --data has a label already. Give an unlabeled pool.")
    return pool.select(indices)


def _compute_features(
    parts: list[LoadedExamples], encoder: encoders.Encoder, pixel_bounds: tuple[float, float]
) -> np.ndarray:
    """Returns the concatenated rows of `parts`, in a space where distance measures similarity."""
    if (table := parts[0].table) is None:
        images = (part.read_inputs_at(encoder.image_size) for part in parts if len(part))
        return np.concatenate([extract_features(encoder, x, pixel_bounds) for x in images])
    rows = np.concatenate([part.x[:] for part in parts])
    for index, column in table.iter_numeric_columns():
        scores = (rows[:, index] - column.median) / (column.deviation or 1.0)
        rows[:, index] = scores.clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
    return rows


@accept_keywords(SuggestOptions)
def suggest_examples(options: SuggestOptions) -> pd.DataFrame:
    """Returns the examples most worth labeling, with an empty label column.

    Without `model` they are typical and diverse; with it, uncertain and diverse.
    """
    if options.data is None:
        raise InputError("Name the pool with --data: a directory of images, a .csv or an .npz.")
    path = None if options.out is None else Path(options.out).expanduser()
    if path is not None:
        labeling.require_replaceable(path)
    model = stored_model.load_classifier(options) if options.model is not None else None
    stored_bounds = model.schema.pixel_bounds if model and model.schema else None
    pixel_bounds = parse_pixel_bounds(ThreatOptions(bounds=options.bounds or stored_bounds))
    pool = _load_pool(options, model, pixel_bounds)
    for warning in pool.warnings:
        logger.warning(warning)
    source = encoders.resolve_encoder_source(options.encoder, pool.x.shape[1:], pixel_bounds)
    encoder = encoders.PIXEL_ENCODER if source is None else encoders.load_encoder(source)

    labeled = _load_model_labels(options, model, pixel_bounds) if model else []
    if labels.UNLABELED in pool.labels:
        labeled.append(_select_labeled(pool))
    elif not labeled:
        logger.warning("Every example of --data has a label, so the labels are ignored.")
    pool, budget, seed = _remove_labeled(pool, labeled), options.label_budget, options.seed
    if model is None:
        candidates = pool.select(selection.sample_candidates(len(pool), budget, seed))
    else:
        ball = Linf(0.0, bounds=None if pool.table else pixel_bounds)
        logits, _ = evaluation.predict_logits(model.network, pool.x, ball, None)
        candidates = pool.select(selection.select_uncertain_candidates(logits, budget))
    rng = np.random.default_rng(seed)
    labeled = [x.select(rng.permutation(len(x))[:_MAX_LABELED_EXAMPLES]) for x in labeled]
    features, labeled_features = np.split(
        _compute_features([candidates, *labeled], encoder, pixel_bounds),
        [len(candidates)],
    )
    indices = selection.select_representatives(features, budget, labeled_features, seed)
    if len(indices) < budget:
        logger.warning(f"--data has only {len(indices):,} distinct examples without a label.")

    label_column = options.label_column or (pool.table and pool.table.label_column) or "label"
    if path is None:
        return labeling.build_label_table(candidates.select(indices), label_column, Path())
    return labeling.write_label_files(path, candidates.select(indices), label_column, pixel_bounds)
