"""`tfrobust evaluate`."""

import dataclasses
import hashlib
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from tfrobust.data import LoadedExamples, compute_digest, sample_examples
from tfrobust.data.labels import UNLABELED
from tfrobust.data.options import SourceOptions
from tfrobust.evaluation import Diagnostic, Report
from tfrobust.evaluation.comparison import DetectorScores, compare_examples
from tfrobust.evaluation.criteria import Evasion
from tfrobust.evaluation.inputs import prepare_inputs
from tfrobust.evaluation.matched_rate import MatchedResult, evaluate_at_rate
from tfrobust.experiments import baseline, devices, stored_model
from tfrobust.experiments.evaluation import (
    Evaluator,
    LabeledInputs,
    ReportOptions,
    validate_report_options,
    write_report,
)
from tfrobust.experiments.flags import format_groups
from tfrobust.experiments.keywords import accept_keywords
from tfrobust.experiments.options import EvaluationOptions
from tfrobust.experiments.run import open_run
from tfrobust.experiments.threat import ThreatConfig, fill_default_radius, resolve_threat
from tfrobust.modalities.base import Modality
from tfrobust.reporting.examples import build_examples_table
from tfrobust.runs.directory import RunDirectory
from tfrobust.runs.model_file import StoredModel
from tfrobust.runs.record import RunRecord
from tfrobust.training import replicas
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike, ValidatedOptions, define_option

_TRAINING_SPLIT = (
    "The source has only a training split, on which the model may have been trained. Evaluate it "
    "on a test or validation split."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparisonOptions(ValidatedOptions):
    """Model"""

    baseline_model: PathLike | None = define_option(
        None,
        "A second model, evaluated on the same examples, with a paired test of the difference.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateOptions(ReportOptions, ComparisonOptions, stored_model.InferenceOptions):
    """The options of `tfrobust evaluate`."""


@dataclasses.dataclass(frozen=True)
class _Task:
    """A model, with the examples and the threat in terms of its own features."""

    model: StoredModel
    examples: LoadedExamples
    threat: ThreatConfig
    classes: list[str]

    def select_examples(self, indices: np.ndarray) -> "_Task":
        return dataclasses.replace(self, examples=self.examples.select(indices))


def _prepare_task(
    options: EvaluateOptions, model: StoredModel, reference: Modality | None = None
) -> _Task:
    """The threat takes its units from `reference`, if that is given."""
    examples = stored_model.load_model_inputs(options, model, True, reference)
    threat = resolve_threat(options, examples.modality)
    validate_report_options(options, threat)
    # All labels name the classes, and bad input is refused before the directory is created.
    classes = (model.schema.classes if model.schema else None) or None
    inputs = prepare_inputs(model.network, (examples.x, examples.labels), threat.ball, classes)
    return _Task(model, examples, threat, inputs.classes)


def _prepare_pair(options: EvaluateOptions, task: _Task, model: StoredModel) -> list[_Task]:
    """Returns the tasks of `--model` and of the baseline `model`, on their common examples."""
    modality = task.examples.modality
    label_column = options.label_column or modality.get_label_column()
    other = _prepare_task(dataclasses.replace(options, label_column=label_column), model, modality)
    first, second = baseline.select_common_examples(task.examples, other.examples)
    return [dataclasses.replace(task, examples=first), dataclasses.replace(other, examples=second)]


def _create_record(options: EvaluateOptions, tasks: list[_Task]) -> RunRecord:
    flags = format_groups(options, stored_model.ModelOptions, ComparisonOptions, SourceOptions)
    flags |= format_groups(options, stored_model.ReferenceOptions, stored_model.QueryOptions)
    del flags["trust_model_code"]  # A stored flagfile must not grant it.
    flags |= tasks[0].threat.flags | format_groups(options, EvaluationOptions)
    if options.false_positive_rate is None:  # Repeating these flags must not request the default.
        flags.pop("false_positive_rate", None)
    names = zip(("model", "baseline_model"), tasks, strict=False)
    input_digests = {name: task.model.compute_fingerprint() for name, task in names}
    input_digests["data"] = compute_digest(tasks[0].examples.x, tasks[0].examples.labels)
    if options.reference_data is not None:
        key = repr([np.asarray(part).tolist() for part in tasks[0].threat.ball.get_cache_key()])
        input_digests["data"] += "+" + hashlib.sha256(key.encode()).hexdigest()
    return RunRecord("evaluate", flags | {"seed": str(options.seed)}, input_digests)


def _evaluate_task(task: _Task, options: EvaluateOptions, run: RunDirectory) -> Report:
    examples = task.examples
    evaluator = Evaluator(
        task.model.network,
        task.classes,
        task.threat,
        options,
        run,
        task.model.calibration,
        options.query_budget,
    )
    report = evaluator.compute_report(
        LabeledInputs(examples.x, examples.labels, examples.groups), examples.modality
    )
    report = evaluator.add_exclusion(report, examples.exclusion)
    diagnostics = [Diagnostic(warning) for warning in examples.warnings]
    if examples.is_training_split and task.model.training_index is None:
        diagnostics.append(Diagnostic(_TRAINING_SPLIT, is_failure=True))
    return dataclasses.replace(
        report.with_diagnostics(*diagnostics),
        split=examples.split_name,
        excluded_examples=examples.excluded_count,
    )


def _get_stored_rate(options: EvaluateOptions, model: StoredModel) -> float | None:
    """Returns the false-positive rate for which `train` set the threshold of the attacked class."""
    if model.threat.get("attacked_class") != str(options.attacked_class):
        return None
    return cast(float | None, model.threat.get("false_positive_rate"))


def _validate_threshold_labels(task: _Task, criterion: Evasion, flag: str) -> None:
    names = set(task.examples.labels) - {UNLABELED}
    criterion.find_class_index(task.classes)
    if criterion.attacked_class not in names or len(names) < 2:
        raise InputError(
            f"{flag} measures recall at a false-positive rate, so --data needs labeled examples "
            f"of --attacked_class={criterion.attacked_class} and of another class. Add them, or "
            f"remove {flag}."
        )


def _evaluate_at_rate(report: Report, task: _Task, options: EvaluateOptions) -> MatchedResult:
    data, ball = (task.examples.x, task.examples.labels), task.threat.ball
    inputs = prepare_inputs(task.model.network, data, ball, task.classes, options.get_jit_compile())
    criterion = cast(Evasion, task.threat.criterion)
    return evaluate_at_rate(report, inputs, options.attacks, criterion)


def _add_recall_at_rate(report: Report, task: _Task, options: EvaluateOptions) -> Report:
    matched = _evaluate_at_rate(report, task, options)
    verdicts = matched.report.verdicts
    assert verdicts is not None
    figures = f"recall is {verdicts.clean[verdicts.attacked].mean():.1%}"
    if report.attacks:
        figures += f" and robust recall is {verdicts.robust[verdicts.attacked].mean():.1%}"
    message = (
        "The report's figures are at the model's own threshold. With the threshold that gives "
        f"--false_positive_rate={options.false_positive_rate:g} on these examples, {figures}."
    )
    return report.with_diagnostics(Diagnostic(message), *matched.failures)


def _add_comparison(
    report: Report, tasks: list[_Task], options: EvaluateOptions, run: RunDirectory
) -> tuple[Report, pd.DataFrame]:
    """Runs the same attacks on the baseline. Also returns its columns of `examples.csv`."""
    other = _evaluate_task(tasks[1], dataclasses.replace(options, certify_sigma=None), run)
    compared, scores = [report, other], None
    if isinstance(criterion := tasks[0].threat.criterion, Evasion):
        first, second = map(_evaluate_at_rate, compared, tasks, [options] * 2)
        compared, rate = [first.report, second.report], criterion.false_positive_rate
        scores = DetectorScores(criterion.attacked_class, rate, first.scores, second.scores)
        report = report.with_diagnostics(*first.failures)
        other = other.with_diagnostics(*second.failures)
    comparison, columns = compare_examples(
        build_examples_table(compared[0], tasks[1].examples.names),
        build_examples_table(compared[1], tasks[1].examples.names),
        report.headline[0],
        Path(str(options.baseline_model)).name,
        other.trusted,
        scores,
    )
    diagnostics = [
        Diagnostic(f"--baseline_model: {diagnostic.message}")
        for diagnostic in other.diagnostics
        if diagnostic not in report.diagnostics
    ]
    return dataclasses.replace(
        report.with_diagnostics(*diagnostics), comparison=comparison
    ), columns


@accept_keywords(EvaluateOptions)
def evaluate_file(options: EvaluateOptions) -> Report:
    """Measures the robustness of a model file on held-out examples, and writes a run directory.

    Returns:
        The report, which is also written to `report.json`.
    """
    strategy = devices.get_strategy(options)
    with replicas.enter_scope(strategy):
        model, *others = stored_model.load_classifiers(
            options, *filter(None, [options.baseline_model])
        )
    options = fill_default_radius(stored_model.apply_stored_threat(options, model), options.data)
    stored_rate = _get_stored_rate(options, model)
    rate = options.false_positive_rate or stored_rate
    options = dataclasses.replace(options, false_positive_rate=rate)
    task = _prepare_task(options, model)
    tasks = _prepare_pair(options, task, *others) if others else [task]
    indices = sample_examples(tasks[0].examples.labels, options.examples, options.seed)
    tasks = [task.select_examples(indices) for task in tasks]
    if isinstance(criterion := task.threat.criterion, Evasion) and (others or rate != stored_rate):
        _validate_threshold_labels(
            tasks[0], criterion, "--baseline_model" if others else "--false_positive_rate"
        )

    record, examples = _create_record(options, tasks), tasks[0].examples
    with open_run(options, record, strategy) as run:
        if run.is_finished:
            return Report.load(run / "report.json")
        report, extra_columns = _evaluate_task(tasks[0], options, run), None
        if others:
            report, extra_columns = _add_comparison(report, tasks, options, run)
        elif rate != stored_rate:
            report = _add_recall_at_rate(report, tasks[0], options)
        if rate is not None:
            report = report.with_diagnostics(*criterion.check_report(report))
        write_report(report, examples, examples.modality, record, options, run, extra_columns)
        return report
