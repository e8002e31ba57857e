"""`tfrobust evaluate`."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from tfrobust.config.flags import format_groups
from tfrobust.config.keywords import accept_keywords
from tfrobust.config.options import EvaluationOptions
from tfrobust.config.threat import (
    ThreatConfig,
    fill_default_radius,
    parse_pixel_bounds,
    resolve_threat,
)
from tfrobust.data import LoadedExamples, compute_digest, sample_examples
from tfrobust.data.options import SourceOptions
from tfrobust.data.tables import TableEncoder
from tfrobust.evaluation import Diagnostic, Report
from tfrobust.evaluation.comparison import compare_examples
from tfrobust.evaluation.inputs import prepare_inputs
from tfrobust.pipeline import baseline, devices, stored_model
from tfrobust.pipeline.evaluation import (
    ReportOptions,
    compute_report,
    validate_report_options,
    write_report,
)
from tfrobust.pipeline.run import open_run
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
    options: EvaluateOptions, model: StoredModel, reference: TableEncoder | None = None
) -> _Task:
    """The threat takes its units from the columns of `reference`, if that is given."""
    examples = stored_model.load_model_inputs(options, model, for_evaluation=True)
    stored_model.require_epsilon_unit(options, model, examples)
    table = examples.table
    if table and reference:
        table = baseline.copy_statistics(table, reference)
    threat = resolve_threat(options, table)
    validate_report_options(options, threat)
    # All labels name the classes, and bad input is refused before the directory is created.
    classes = (model.schema.classes if model.schema else None) or None
    inputs = prepare_inputs(model.network, (examples.x, examples.labels), threat.ball, classes)
    return _Task(model, examples, threat, inputs.classes)


def _prepare_pair(options: EvaluateOptions, task: _Task, model: StoredModel) -> list[_Task]:
    """Returns the tasks of `--model` and of the baseline `model`, on their common examples."""
    table, bounds = task.examples.table, model.schema and model.schema.pixel_bounds
    if table is None and bounds and bounds != parse_pixel_bounds(options):
        raise InputError(
            f"--baseline_model takes pixels in {bounds}, and --model in "
            f"{parse_pixel_bounds(options)}, so no one radius applies to both."
        )
    if table and options.label_column is None:
        options = dataclasses.replace(options, label_column=table.label_column)
    other = _prepare_task(options, model, table)
    first, second = baseline.select_common_examples(task.examples, other.examples)
    return [dataclasses.replace(task, examples=first), dataclasses.replace(other, examples=second)]


def _create_record(options: EvaluateOptions, tasks: list[_Task]) -> RunRecord:
    flags = format_groups(options, stored_model.ModelOptions, ComparisonOptions, SourceOptions)
    del flags["trust_model_code"]  # A stored flagfile must not grant it.
    flags |= tasks[0].threat.flags | format_groups(options, EvaluationOptions)
    names = zip(("model", "baseline_model"), tasks, strict=False)
    contents = {name: task.model.compute_fingerprint() for name, task in names}
    contents["data"] = compute_digest(tasks[0].examples.x, tasks[0].examples.labels)
    return RunRecord("evaluate", flags | {"seed": str(options.seed)}, contents)


def _evaluate_task(task: _Task, options: EvaluateOptions, run: RunDirectory) -> Report:
    examples = task.examples
    data = examples.x, examples.labels
    report = compute_report(task.model.network, data, task.classes, task.threat, options, run)
    diagnostics = [Diagnostic(warning) for warning in examples.warnings]
    if examples.is_training_split and task.model.training_digests is None:
        diagnostics.append(Diagnostic(_TRAINING_SPLIT, is_failure=True))
    return dataclasses.replace(
        report.with_diagnostics(*diagnostics),
        split=examples.split_name,
        excluded_examples=examples.excluded_count,
    )


def _add_comparison(
    report: Report, task: _Task, options: EvaluateOptions, run: RunDirectory
) -> tuple[Report, pd.DataFrame]:
    """Runs the same attacks on the baseline. Also returns its columns of `examples.csv`."""
    other = _evaluate_task(task, dataclasses.replace(options, certify_sigma=None), run)
    comparison, columns = compare_examples(
        build_examples_table(report, task.examples.names),
        build_examples_table(other, task.examples.names),
        report.headline[0],
        Path(str(options.baseline_model)).name,
        other.trusted,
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
    """Measures the robustness of a model file on held-out examples, and writes a run directory."""
    strategy = devices.get_strategy(options)
    with replicas.enter_scope(strategy):
        model, *others = stored_model.load_classifiers(
            options, *filter(None, [options.baseline_model])
        )
    options = fill_default_radius(stored_model.apply_stored_threat(options, model), options.data)
    task = _prepare_task(options, model)
    tasks = _prepare_pair(options, task, *others) if others else [task]
    indices = sample_examples(tasks[0].examples.labels, options.examples, options.seed)
    tasks = [task.select_examples(indices) for task in tasks]

    record, examples = _create_record(options, tasks), tasks[0].examples
    with open_run(options, record, strategy) as run:
        if run.is_finished:
            return Report.load(run / "report.json")
        report, extra_columns = _evaluate_task(tasks[0], options, run), None
        if others:
            report, extra_columns = _add_comparison(report, tasks[1], options, run)
        write_report(report, examples, examples.table, record, options, run, extra_columns)
        return report
