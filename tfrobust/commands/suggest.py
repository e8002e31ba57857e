"""`tfrobust suggest`."""

import dataclasses
import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfrobust import evaluation
from tfrobust.data import (
    DataSource,
    LoadedExamples,
    SourceOptions,
    digests,
    labels,
    load_examples,
    selection,
)
from tfrobust.data.frames import SPLIT_COLUMN
from tfrobust.data.label_columns import DEFAULT_LABEL_COLUMN
from tfrobust.data.split_names import TEST, TRAIN
from tfrobust.experiments import stored_model
from tfrobust.experiments.keywords import accept_keywords
from tfrobust.reporting import labeling
from tfrobust.runs.model_file import StoredModel
from tfrobust.runs.record import RunRecord
from tfrobust.threats import Linf
from tfrobust.threats.options import Range, ThreatOptions, parse_pixel_bounds
from tfrobust.utils import outputs
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike, ValidatedOptions, define_option, get_option_specs

logger = logging.getLogger(__name__)

_MAX_LABELED_EXAMPLES = 1000  # Their features only steer the choice, so a sample is enough.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectionOptions(ValidatedOptions):
    """Selection"""

    label_budget: int = define_option(
        50, "The number of examples to choose. A fifth is a random test split.", low=1, high=5000
    )
    out: PathLike | None = define_option(
        None, "The .csv to write, with a labeling page beside it. Default: no file."
    )
    encoder: PathLike = define_option("auto", "As in tfrobust train. none compares the pixels.")
    bounds: Range | None = define_option(
        None, "The range of float pixels, as LOW:HIGH. Default: the model's, else 0:1."
    )
    seed: int = define_option(0, "Seeds the samples and the clustering.", low=0, high=2**31 - 1)


@dataclasses.dataclass(frozen=True)
class SuggestOptions(stored_model.ModelOptions, SelectionOptions, SourceOptions):
    """The options of `tfrobust suggest`."""

    data: DataSource | None = define_option(  # type: ignore[assignment]
        None, "The pool: a directory of images, a .csv or an .npz."
    )
    model: PathLike | None = define_option(
        None, "A .keras classifier. The examples that it is least sure of are then preferred."
    )


def _load_source(
    options: SourceOptions,
    model: StoredModel | None,
    pixel_bounds: tuple[float, float],
    for_labeling: bool = True,
) -> LoadedExamples:
    """Reads the unlabeled or training split if `for_labeling`, else the test split if any."""
    return load_examples(
        options,
        schema=model.schema if model else None,
        input_shape=model.input_shape if model else (),
        pixel_bounds=pixel_bounds,
        for_evaluation=False,
        for_labeling=for_labeling,
    )


def _select_labeled(examples: LoadedExamples) -> LoadedExamples:
    return examples.select(np.flatnonzero(examples.labels != labels.UNLABELED))


def _load_model_labels(
    options: SuggestOptions, model: StoredModel, pixel_bounds: tuple[float, float]
) -> list[LoadedExamples]:
    """Returns the labeled training and test examples of the run that wrote `--model`.

    The list is empty unless that run's --data is a file. Without splits, both parts are equal.
    """
    record = RunRecord.load(Path(options.model or "").expanduser().parent)
    if record is None or "labels" in record.flags or not Path(record.flags["data"]).exists():
        return []
    specs = get_option_specs(SourceOptions)
    values: dict[str, Any] = {
        name: specs[name].parse_text(name, text)
        for name, text in record.flags.items()
        if name in specs
    }
    source = dataclasses.replace(SourceOptions(**values), image_size=options.image_size)
    try:
        return [
            _select_labeled(_load_source(source, model, pixel_bounds, for_labeling))
            for for_labeling in (True, False)
        ]
    except InputError as error:
        logger.warning(f"The model's labeled examples may be suggested again: {error}")
        return []


def _identify_examples(examples: LoadedExamples) -> pd.DataFrame:
    """Returns each example's `digest`, its `name` in the pool, and its `group` or ""."""
    names, groups = examples.names, examples.groups
    if examples.paths is not None:
        names = np.array(list(map(os.path.realpath, examples.paths)), object)
    elif examples.frame is not None and "input" in examples.frame:
        names = examples.frame["input"].to_numpy()
    hashes = digests.hash_examples(examples.x)
    return pd.DataFrame({"digest": hashes, "name": names.astype(str), "group": groups})


def _find_unlabeled(pool: pd.DataFrame, labeled: pd.DataFrame) -> np.ndarray:
    """Returns the indices that remain when each labeled example removes one copy from `pool`.

    Removing all copies would make recurring rows too rare in the test split. The removed copy is
    the one with the labeled example's name, if there is one.
    """
    keys = pd.MultiIndex.from_frame(labeled[["digest", "name"]]).unique()
    is_named = pd.MultiIndex.from_frame(pool[["digest", "name"]]).isin(keys)
    ranks = pool.iloc[np.argsort(~is_named, kind="stable")].groupby("digest").cumcount()
    counts = keys.get_level_values("digest").value_counts().reindex(pool["digest"], fill_value=0)
    return np.flatnonzero(ranks.sort_index().to_numpy() >= counts.to_numpy())


def _select_training_examples(
    options: SuggestOptions,
    pool: LoadedExamples,
    labeled: list[LoadedExamples],
    count: int,
    model: StoredModel | None,
) -> np.ndarray:
    """Returns up to `count` indices into `pool`, the most informative first."""
    if not len(pool):
        return np.zeros(0, int)
    if model is None:
        candidates = selection.sample_candidates(len(pool), count, options.seed)
    else:
        ball = Linf(0.0, bounds=pool.modality.get_bounds())
        logits, _ = evaluation.predict_logits(model.network, pool.x, ball, None)
        candidates = selection.select_uncertain_candidates(logits, count)
    rng = np.random.default_rng(options.seed)
    labeled = [x.select(rng.permutation(len(x))[:_MAX_LABELED_EXAMPLES]) for x in labeled]
    features, labeled_features = np.split(
        pool.modality.compute_features([pool.select(candidates), *labeled], options.encoder),
        [len(candidates)],
    )
    indices = selection.select_representatives(features, count, labeled_features, options.seed)
    return candidates[indices]


def _select_examples(
    options: SuggestOptions,
    pool: LoadedExamples,
    model: StoredModel | None,
    pixel_bounds: tuple[float, float],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns indices into `pool` in the output's order, and a mask of the test examples."""
    model_parts = _load_model_labels(options, model, pixel_bounds) if model else []
    training_parts = model_parts[:1]
    if labels.UNLABELED in pool.labels:
        training_parts.append(_select_labeled(pool))
    elif not training_parts:
        logger.warning("Every example of --data has a label, so the labels are ignored.")
    keys = _identify_examples(pool)
    trained, tested = (
        pd.concat([keys[:0], *map(_identify_examples, parts)])
        for parts in (training_parts, model_parts[1:])
    )
    if not len(unlabeled := _find_unlabeled(keys, pd.concat([trained, tested]))):
        raise InputError("Every example of --data has a label already. Give an unlabeled pool.")

    budget, groups = options.label_budget, keys["group"].to_numpy(object)
    test = unlabeled[selection.sample_test_examples(groups[unlabeled], budget, options.seed)]
    tested = pd.concat([tested[~tested["digest"].isin(trained["digest"])], keys.iloc[test]])
    is_excluded = keys["digest"].isin(pd.concat([trained, tested])["digest"])
    is_excluded |= keys["group"].isin(set(tested["group"]) - {""})
    eligible = keys[~is_excluded].drop_duplicates("digest").index.to_numpy()
    train = _select_training_examples(
        options, pool.select(eligible), training_parts, budget - len(test), model
    )
    if (count := len(test) + len(train)) < budget:
        logger.warning(f"--data has only {count:,} distinct examples that are worth a label.")
    return selection.interleave_splits(test, eligible[train])


@accept_keywords(SuggestOptions)
def suggest_examples(options: SuggestOptions) -> pd.DataFrame:
    """Chooses the examples that are most worth labeling.

    A fifth, marked `test`, is a random sample of the pool. Those marked `train` are typical and
    diverse without `model`, and uncertain and diverse with it.

    Returns:
        A row for each chosen example, with its `split` and an empty label column.
    """
    if options.data is None:
        raise InputError("Name the pool with --data: a directory of images, a .csv or an .npz.")
    path = None if options.out is None else Path(options.out).expanduser()
    if path and path.suffix.lower() != ".csv":
        raise InputError(f"--out must end in .csv; got {path}.")
    with outputs.guard_output(path, "suggest", vars(options)) if path else nullcontext() as guard:
        model = stored_model.load_classifier(options) if options.model is not None else None
        if model and model.schema and options.group_column is None:
            options = dataclasses.replace(options, group_column=model.schema.group_column)
        stored_bounds = model.bounds if model else None
        pixel_bounds = parse_pixel_bounds(ThreatOptions(bounds=options.bounds or stored_bounds))
        pool = _load_source(options, model, pixel_bounds)
        for warning in pool.warnings:
            logger.warning(warning)
        if path and guard:
            guard.require_replaceable(labeling.get_page_path(path))
        label_column = options.label_column or pool.modality.get_label_column()
        if label_column == SPLIT_COLUMN:
            raise InputError(f"The output has a column {SPLIT_COLUMN!r}. Rename --label_column.")

        indices, is_test = _select_examples(options, pool, model, pixel_bounds)
        splits = np.where(is_test, TEST, TRAIN)
        columns = {SPLIT_COLUMN: splits, label_column or DEFAULT_LABEL_COLUMN: ""}
        if pool.frame is None and pool.groups.astype(bool).any():
            columns = {str(options.group_column): pool.groups[indices], **columns}
        if path is None:
            return labeling.build_label_table(pool.select(indices), columns, Path())
        classes = (
            model.schema.classes if model and model.schema else labels.list_classes(pool.labels)
        )
        return pool.modality.write_label_files(path, pool.select(indices), columns, classes)
