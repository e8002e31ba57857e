"""`tfrobust train`."""

import dataclasses
import logging

import keras
import numpy as np
import pandas as pd

from tfrobust import networks
from tfrobust.data import Examples, Splits, named, sample_examples
from tfrobust.data.labels import LabelEncoder
from tfrobust.evaluation import Diagnostic, Report
from tfrobust.evaluation.predictor import Predictor
from tfrobust.evaluation.report import SplitMetrics, TrainingSummary, summarize_report
from tfrobust.experiments import estimate
from tfrobust.experiments.evaluation import (
    Evaluator,
    LabeledInputs,
    ReportOptions,
    validate_report_options,
    write_report,
)
from tfrobust.experiments.flags import format_groups
from tfrobust.experiments.keywords import accept_keywords
from tfrobust.experiments.options import (
    AttackList,
    EvaluationOptions,
    ExperimentOptions,
    MethodOptions,
    ThreatOptions,
)
from tfrobust.experiments.plan import Plan, adopt_stored_defaults, resolve_plan
from tfrobust.experiments.reliability import fit_reliability
from tfrobust.experiments.run import open_run
from tfrobust.experiments.training import train_network
from tfrobust.experiments.training_config import MIN_DEFAULT_STEPS
from tfrobust.networks.storage import attach_provenance, read_provenance
from tfrobust.reporting.spreadsheet import write_csv
from tfrobust.runs.directory import RunDirectory
from tfrobust.runs.model_file import StoredModel, load_model, save_model
from tfrobust.runs.record import RunRecord
from tfrobust.utils import hardware
from tfrobust.utils.errors import RunError
from tfrobust.utils.fields import get_option_specs, get_option_values

logger = logging.getLogger(__name__)

_TRAINING_SAMPLE_COUNT, _MIN_FIT_COUNT = 250, 20  # The latter can show more than chance.
_MIN_SERIOUS_STEPS = 200  # A shorter run is a smoke test, and may well end constant.
_LEAKED_TEST_SET = (
    "Every test example is a copy of a training example, or in the group of one, so the figures "
    "are those of the training data. Give --test examples that are not in --data or --unlabeled."
)
_OVERFITTED = (
    "The model fits its training examples, and that does not hold for the test examples. Add "
    "labels, of further subjects if the data has groups, or columns that predict the class."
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

    Returns:
        The report on the test examples, which is also written to `report.json`.
    """
    options = adopt_stored_defaults(options)
    if named.is_demo(options.data) and options.method in (None, "self_training"):
        options = _fill_demo_defaults(options)
    with networks.preserve_output_activations(options.network, options.teacher):
        plan = resolve_plan(options)
        validate_report_options(options, plan.threat)
        flags = plan.flags | format_groups(options, EvaluationOptions)
        record = RunRecord("train", flags, plan.input_digests)
        with open_run(options, record, plan.strategy) as run:
            if run.is_finished:
                plan.network.set_weights(load_model(run / "model.keras").network.get_weights())
                report = Report.load(run / "report.json")
            else:
                _log_configuration(plan, options, run)
                report = _train_and_evaluate(plan, options, record, run)
            if isinstance(options.network, keras.Model) and run.is_chief:
                attach_provenance(options.network, read_provenance(run / "model.keras"))
    is_degenerate = report.training is not None and report.training["learned_nothing"]
    if is_degenerate and plan.config.steps >= _MIN_SERIOUS_STEPS:
        raise DegenerateModelError(report)
    return report


def _fill_demo_defaults(options: TrainOptions) -> TrainOptions:
    """The demo has a baseline, and is short. Its default network needs the fewest steps."""
    options = dataclasses.replace(options, compare=options.compare is not False)
    if options.steps or options.network or options.optimizer or options.teacher:
        return dataclasses.replace(options, steps=options.steps or MIN_DEFAULT_STEPS)
    return dataclasses.replace(options, steps=270, teacher_steps=options.teacher_steps or 450)


def _log_configuration(plan: Plan, options: TrainOptions, run: RunDirectory) -> None:
    config, splits = plan.config, plan.splits
    precision = config.method.method_class.resolve_precision(config.precision)
    defaults = [
        f"--{name}={value}"
        for name, value in config.flags.items()
        if getattr(plan.options, name, True) is None
    ]
    request = options.examples or splits.modality.test_example_count
    test_count = len(sample_examples(splits.test.y, request, options.seed))
    seconds = estimate.estimate_seconds(plan, options.attacks, test_count)
    logger.info(
        f"Training {config.method.name} against {plan.threat.description}, in {run.path}: "
        f"{len(splits.labeled):,} labels, {len(splits.validation):,} more for validation, "
        f"{len(splits.pool):,} unlabeled examples, {len(splits.classes)} classes.\n"
        f"Device: {hardware.describe_device(plan.strategy)}, in {precision}.\n"
        f"Defaults: {' '.join(defaults)}\n"
        f"Estimated time for the whole run: about {estimate.format_duration(seconds)}."
    )


def _train_and_evaluate(
    plan: Plan, options: TrainOptions, record: RunRecord, run: RunDirectory
) -> Report:
    splits, classes = plan.splits, plan.splits.classes
    request = options.examples or splits.modality.test_example_count

    def sample(examples: Examples, request: int | str = request) -> Examples:
        return examples.select(sample_examples(examples.y, request, options.seed))

    def get_inputs(examples: Examples) -> LabeledInputs:
        return LabeledInputs(examples.x, LabelEncoder(classes).decode(examples.y), examples.groups)

    def measure_split(examples: Examples, attacks: AttackList = "") -> SplitMetrics:
        return summarize_report(evaluator.measure_examples(get_inputs(examples), attacks))

    evaluator = Evaluator(plan.network, classes, plan.threat, options, run)
    test, side_metrics = sample(splits.test), {}
    if plan.config.compare:
        unset = ("teacher", "teacher_steps", "labeled_batch", "unlabeled_batch")
        changes: dict[str, object] = dict.fromkeys([*unset, *get_option_specs(MethodOptions)])
        if _MIN_SERIOUS_STEPS <= (options.steps or 0) < MIN_DEFAULT_STEPS:
            changes["steps"] = MIN_DEFAULT_STEPS  # A short student must not shorten its baseline.
        baseline = plan.with_options(
            **changes | {"method": "pgd", "encoder": "auto", "custom_options": {}}
        )
        train_network(baseline, run, "baseline")
        side_metrics["baseline"] = measure_split(test, options.attacks)
    result, modality = train_network(plan, run), splits.modality
    plain = result.teacher.plain_model or modality.fit_plain_model(
        splits, plan.threat.ball, result.teacher.network, plan.network, options.seed
    )
    predictor = Predictor(plan.network, modality)
    calibration, detector = fit_reliability(
        predictor, splits, plain, result.threshold is not None, options.seed
    )
    if run.is_chief:
        threat = get_option_values(plan.threat.options, ThreatOptions)
        model = StoredModel(
            plan.network,
            splits.schema,
            threat,
            splits.training_index,
            threshold=result.threshold,
            calibration=calibration,
            outlier_detector=detector,
        )
        save_model(run / "model.keras", model)
        write_csv(run / "split.csv", _build_split_table(splits))

    evaluator = dataclasses.replace(evaluator, calibration=calibration)
    report = evaluator.compute_report(get_inputs(test), modality)
    report = evaluator.add_plain_baseline(report, get_inputs(test), plain)
    training_sample = sample(splits.train_sample, min(len(test), _TRAINING_SAMPLE_COUNT))
    training_report = evaluator.measure_examples(get_inputs(training_sample))
    side_metrics["train"] = summarize_report(training_report)
    fits_training = not training_report.is_degenerate and len(training_sample) >= _MIN_FIT_COUNT
    if len(splits.pooled_test):
        side_metrics["transductive"] = measure_split(sample(splits.pooled_test), options.attacks)
    summary = TrainingSummary(
        method=plan.config.method.name,
        labels=len(splits.labeled) + len(splits.validation),
        validation_labels=len(splits.validation),
        unlabeled=len(splits.pool),
        repeated_test_examples=splits.exclusion.count,
        stages=result.stages,
        learned_nothing=report.is_degenerate and not fits_training,
        outlier_rate=float(predictor.classify_inputs(test.x, detector)[1].mean()),
        **side_metrics,  # type: ignore[typeddict-item]
    )
    notes = [
        *result.teacher.diagnostics,
        *(note for stage in result.stages for note in stage["notes"]),
    ]
    if copy_count := splits.validation_copy_count:
        notes.append(f"{copy_count:,} copies of training examples were excluded from validation.")
    diagnostics = [Diagnostic(note) for note in [*notes, *splits.warnings]]
    diagnostics += plan.threat.criterion.check_report(report)
    if report.is_degenerate and fits_training:
        diagnostics.append(Diagnostic(_OVERFITTED, is_failure=True))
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
    write_report(report, test, splits.modality, record, options, run)
    return report


def _build_split_table(splits: Splits) -> pd.DataFrame:
    parts = {"labeled": splits.labeled, "validation": splits.validation, "test": splits.test}
    return pd.concat(
        pd.DataFrame({"input": examples.names[np.argsort(examples.index)], "split": name})
        for name, examples in parts.items()
    )
