"""`tfrobust train`."""

import dataclasses
import logging

import keras
import numpy as np
import pandas as pd

from tfrobust import networks
from tfrobust.config.flags import format_groups
from tfrobust.config.keywords import accept_keywords
from tfrobust.config.options import (
    AttackList,
    EvaluationOptions,
    ExperimentOptions,
    MethodOptions,
    ThreatOptions,
)
from tfrobust.data import Examples, Splits, named, sample_examples
from tfrobust.data.labels import LabelEncoder
from tfrobust.evaluation import Diagnostic, Report
from tfrobust.evaluation.detector import check_false_positive_rate
from tfrobust.evaluation.report import SplitMetrics, TrainingSummary, summarize_report
from tfrobust.networks.storage import attach_provenance, read_provenance
from tfrobust.pipeline.evaluation import (
    Evaluator,
    LabeledInputs,
    ReportOptions,
    validate_report_options,
    write_report,
)
from tfrobust.pipeline.experiment import Experiment, prepare_experiment
from tfrobust.pipeline.run import open_run
from tfrobust.pipeline.training import train_network
from tfrobust.reporting.spreadsheet import write_csv
from tfrobust.runs.directory import RunDirectory
from tfrobust.runs.model_file import StoredModel, load_model, save_model
from tfrobust.runs.record import RunRecord
from tfrobust.utils import hardware
from tfrobust.utils.errors import RunError
from tfrobust.utils.fields import get_option_specs, get_option_values

logger = logging.getLogger(__name__)

_TEST_IMAGE_COUNT, _TEST_ROW_COUNT, _TRAINING_SAMPLE_COUNT = 1000, 10_000, 500
_MIN_SERIOUS_STEPS = 200  # A shorter run is a smoke test, and may well end constant.
_LEAKED_TEST_SET = (
    "Every test example is a copy of a training example, or in the group of one, so the figures "
    "are those of the training data. Give --test examples that are not in --data or --unlabeled."
)


class DegenerateModelError(RunError):
    def __init__(self, report: Report) -> None:
        super().__init__(
            "Training ended in a constant or guessing model, whose robust accuracy means nothing. "
            "The radius is probably too large to learn: lower --epsilon, or raise --ramp and "
            "--steps."
        )
        self.report = report


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(ReportOptions, ExperimentOptions):
    """The options of `tfrobust train`."""


@accept_keywords(TrainOptions)
def train(options: TrainOptions) -> Report:
    """Trains a robust classifier, evaluates it, and writes the run directory.

    `data`, `unlabeled` and `test` also take (x, y) pairs, arrays, DataFrames and `tf.data` data
    sets. `network` and `teacher` also take Keras models; such a network is trained in place.
    `method` also takes a class or an instance, whose fields are then keywords too.
    """
    if named.is_demo(options.data) and options.method in (None, "self_training"):
        compare = options.compare is not False
        options = dataclasses.replace(options, steps=options.steps or 500, compare=compare)
    with networks.preserve_output_activations(options.network, options.teacher):
        experiment = prepare_experiment(options)
        validate_report_options(options, experiment.threat)
        flags = experiment.flags | format_groups(options, EvaluationOptions)
        record = RunRecord("train", flags, experiment.contents)
        with open_run(options, record, experiment.strategy) as run:
            if run.is_finished:
                experiment.network.set_weights(
                    load_model(run / "model.keras").network.get_weights()
                )
                report = Report.load(run / "report.json")
            else:
                _log_configuration(experiment, run)
                report = _train_and_evaluate(experiment, options, record, run)
            if isinstance(options.network, keras.Model) and run.is_chief:
                attach_provenance(options.network, read_provenance(run / "model.keras"))
    is_degenerate = report.training is not None and report.training["learned_nothing"]
    if is_degenerate and experiment.config.steps >= _MIN_SERIOUS_STEPS:
        raise DegenerateModelError(report)
    return report


def _log_configuration(experiment: Experiment, run: RunDirectory) -> None:
    config, splits = experiment.config, experiment.splits
    precision = config.method.method_class.resolve_precision(config.precision)
    defaults = [
        f"--{name}={value}"
        for name, value in config.flags.items()
        if getattr(experiment.options, name, True) is None
    ]
    logger.info(
        f"Training {config.method.name} against {experiment.threat.description}, in {run.path}: "
        f"{len(splits.labeled):,} labels, {len(splits.validation):,} more for validation, "
        f"{len(splits.pool):,} unlabeled examples, {len(splits.schema.classes)} classes.\n"
        f"Device: {hardware.describe_device(experiment.strategy)}, in {precision}.\n"
        f"Defaults: {' '.join(defaults)}"
    )


def _train_and_evaluate(
    experiment: Experiment, options: TrainOptions, record: RunRecord, run: RunDirectory
) -> Report:
    splits, classes = experiment.splits, experiment.splits.schema.classes
    request = options.examples or (_TEST_ROW_COUNT if splits.schema.table else _TEST_IMAGE_COUNT)

    def sample(examples: Examples, request: int | str = request) -> Examples:
        return examples.select(sample_examples(examples.y, request, options.seed))

    def get_inputs(examples: Examples) -> LabeledInputs:
        return LabeledInputs(examples.x, LabelEncoder(classes).decode(examples.y), examples.groups)

    def measure_split(examples: Examples, attacks: AttackList = "") -> SplitMetrics:
        return summarize_report(evaluator.measure_examples(get_inputs(examples), attacks))

    evaluator = Evaluator(experiment.network, classes, experiment.threat, options, run)
    test, side_metrics = sample(splits.test), {}
    if experiment.config.compare:
        unset = ("teacher", "teacher_steps", "labeled_batch", "unlabeled_batch")
        changes = dict.fromkeys([*unset, *get_option_specs(MethodOptions)])
        baseline = experiment.with_options(
            **changes | {"method": "pgd", "encoder": "auto", "custom_options": {}}
        )
        train_network(baseline, run, "baseline")
        side_metrics["baseline"] = measure_split(test, options.attacks)
    result = train_network(experiment, run)
    if run.is_chief:
        threat = get_option_values(experiment.threat.options, ThreatOptions)
        model = StoredModel(
            experiment.network,
            splits.schema,
            threat,
            splits.training_index,
            threshold=result.threshold,
        )
        save_model(run / "model.keras", model)
        write_csv(run / "split.csv", _build_split_table(splits))

    report = evaluator.compute_report(get_inputs(test))
    training_sample = sample(splits.train_sample, min(len(test), _TRAINING_SAMPLE_COUNT))
    side_metrics["train"] = measure_split(training_sample)
    if len(splits.pooled_test):
        side_metrics["transductive"] = measure_split(sample(splits.pooled_test), options.attacks)
    summary = TrainingSummary(
        method=experiment.config.method.name,
        labels=len(splits.labeled) + len(splits.validation),
        validation_labels=len(splits.validation),
        unlabeled=len(splits.pool),
        repeated_test_examples=splits.exclusion.count,
        stages=result.stages,
        learned_nothing=report.is_degenerate,
        **side_metrics,  # type: ignore[typeddict-item]
    )
    notes = [*result.teacher_notes, *(note for stage in result.stages for note in stage["notes"])]
    if copy_count := splits.validation_copy_count:
        notes.append(f"{copy_count:,} copies of training examples were excluded from validation.")
    diagnostics = [Diagnostic(note) for note in [*notes, *splits.warnings]]
    diagnostics += check_false_positive_rate(report, experiment.threat.false_positive_rate)
    if splits.is_test_leaked:
        diagnostics.append(Diagnostic(_LEAKED_TEST_SET, is_failure=True))
    report = dataclasses.replace(
        report.with_diagnostics(*diagnostics),
        training=summary,
        split=splits.test_split_name,
        excluded_examples=0 if splits.is_test_leaked else splits.exclusion.count,
    )
    report = evaluator.add_exclusion(report, splits.exclusion)
    report = evaluator.add_pool_estimate(report, get_inputs(splits.unlabeled_test))
    write_report(report, test, splits.schema.table, record, options, run)
    return report


def _build_split_table(splits: Splits) -> pd.DataFrame:
    parts = {"labeled": splits.labeled, "validation": splits.validation, "test": splits.test}
    return pd.concat(
        pd.DataFrame({"input": examples.names[np.argsort(examples.index)], "split": name})
        for name, examples in parts.items()
    )
