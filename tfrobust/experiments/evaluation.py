"""The evaluation that `evaluate` and `train` share, and the files that hold its result."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import pandas as pd

from tfrobust import evaluation
from tfrobust.data import sample_examples
from tfrobust.data.copies import Exclusion
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.labels import LabelEncoder
from tfrobust.evaluation import Diagnostic, Report, pool, population
from tfrobust.evaluation.inputs import prepare_inputs
from tfrobust.evaluation.plain_baseline import measure_plain_model
from tfrobust.experiments.options import AttackList, EvaluationOptions, RunOptions
from tfrobust.experiments.threat import ThreatConfig
from tfrobust.modalities.base import Modality
from tfrobust.networks.calibration import Calibration
from tfrobust.reporting.examples import build_examples_table
from tfrobust.reporting.page import render_page
from tfrobust.reporting.spreadsheet import write_csv
from tfrobust.reporting.tensorboard import SummaryWriter
from tfrobust.runs.directory import RunDirectory
from tfrobust.runs.record import CACHE_PATTERN, RunRecord
from tfrobust.training.teachers.plain import PlainModel
from tfrobust.utils import files
from tfrobust.utils.fields import parse_numbers

logger = logging.getLogger(__name__)

_COPY_SAMPLE_SIZE = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportOptions(RunOptions, EvaluationOptions):
    """What `train` and `evaluate` share."""


def _parse_curve_options(options: ReportOptions) -> list[list[float] | None]:
    values = {"--radii": options.radii, "--attack_gammas": options.attack_gammas}
    return [None if v is None else parse_numbers(v, flag) for flag, v in values.items()]


def validate_report_options(options: ReportOptions, threat: ThreatConfig) -> None:
    evaluation.validate_curve_options(threat.ball, *_parse_curve_options(options))
    sample_examples(np.zeros(0, int), options.examples, options.seed)


class LabeledInputs(NamedTuple):
    x: IndexedArray
    labels: np.ndarray  # class names
    groups: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Evaluates one network under one threat, for a run. Its examples are held out already."""

    network: keras.Model
    classes: Sequence[str]
    threat: ThreatConfig
    options: ReportOptions
    run: RunDirectory
    calibration: Calibration | None = None
    query_budget: int | None = None

    def _evaluate(self, examples: LabeledInputs, **keywords: Any) -> Report:
        return evaluation.evaluate(
            self.network,
            (examples.x, examples.labels),
            self.threat.ball,
            classes=self.classes,
            seed=self.options.seed,
            progress=self.run.is_chief,
            journal=self.run / "journal",
            jit_compile=self.options.get_jit_compile(),
            attacked_class=self.threat.options.attacked_class,
            groups=examples.groups,
            exclude_training=False,
            calibration=self.calibration,
            query_budget=self.query_budget,
            **keywords,
        )

    def measure_examples(self, examples: LabeledInputs, attacks: AttackList = "") -> Report:
        """Runs the attacks without curves or checks; by default `quick` in place of `standard`."""
        attacks = attacks or (
            "quick" if self.options.attacks == "standard" else self.options.attacks
        )
        return self._evaluate(
            examples, attacks=attacks, radii=(), gammas=(), self_check=False, analyses=()
        )

    def add_exclusion(self, report: Report, exclusion: Exclusion) -> Report:
        """States how the exclusion of copies changed the figure, and what was kept."""
        assert report.verdicts is not None
        fraction = exclusion.count / (exclusion.count + exclusion.kept_count)
        diagnostics = []
        if population.MIN_EXCLUDED_FRACTION <= fraction < 1:
            indices = sample_examples(exclusion.labels, _COPY_SAMPLE_SIZE, self.options.seed)
            sample = LabeledInputs(exclusion.x.select(indices), exclusion.labels[indices])
            outcomes = population.get_outcomes(report, report.verdicts.labels)
            labels = LabelEncoder(list(self.classes)).encode(sample.labels)
            copy_outcomes = population.get_outcomes(self.measure_examples(sample), labels)
            diagnostics += population.check_exclusion(outcomes, copy_outcomes, fraction)
        if exclusion.coincidence_count > population.MIN_EXCLUDED_FRACTION * exclusion.kept_count:
            message = (
                f"{exclusion.coincidence_count:,} of {exclusion.kept_count:,} examples equal a "
                "training example. They were kept, since such values recur in the population."
            )
            diagnostics.append(Diagnostic(message))
        return report.with_diagnostics(*diagnostics)

    def add_pool_estimate(self, report: Report, unlabeled: LabeledInputs) -> Report:
        """Attacks the held-out `unlabeled` examples, if they can narrow the interval."""
        if not pool.is_pool_applicable(report, len(unlabeled.labels)):
            return report
        reports = report, self.measure_examples(unlabeled, self.options.attacks)
        samples = [pool.Sample(r.verdicts, np.arange(r.examples)) for r in reports if r.verdicts]
        return pool.add_pool_estimate(report, *samples)

    def add_plain_baseline(
        self, report: Report, examples: LabeledInputs, plain: PlainModel
    ) -> Report:
        ball, criterion, seed = self.threat.ball, self.threat.criterion, self.options.seed
        indices = sample_examples(examples.labels, plain.max_example_count, seed)
        data = examples.x.select(indices), examples.labels[indices]
        inputs = prepare_inputs(plain.model, data, ball, self.classes, jit_compile=False)
        count = plain.max_attacked_count if report.attacks else 0
        baseline = measure_plain_model(plain.name, inputs, criterion, seed, count)
        return dataclasses.replace(report, plain_baseline=baseline)

    def compute_report(self, examples: LabeledInputs, modality: Modality) -> Report:
        options, threat = self.options, self.threat
        radii, gammas = _parse_curve_options(options)
        report = self._evaluate(
            examples,
            attacks=options.attacks,
            radii=radii,
            gammas=gammas,
            analyses=modality.list_analyses(threat.options),
        ).with_threat_description(threat.description)
        if options.certify_sigma is None:
            return report
        certificate = evaluation.certify(
            self.network,
            (examples.x, examples.labels),
            options.certify_sigma,
            samples=options.certify_samples,
            threat=threat.ball,
            classes=self.classes,
            seed=options.seed,
            progress=self.run.is_chief,
            journal=self.run / "journal",
        )
        return dataclasses.replace(report, certified=certificate.to_dict())


class NamedExamples(Protocol):
    @property
    def index(self) -> np.ndarray: ...

    @property
    def names(self) -> np.ndarray: ...


def write_report(
    report: Report,
    examples: NamedExamples,
    modality: Modality,
    record: RunRecord,
    options: ReportOptions,
    run: RunDirectory,
    extra_columns: pd.DataFrame | None = None,
) -> None:
    """Writes the report's files. `report.json` comes last, and marks the run as finished."""
    if not run.is_chief or (verdicts := report.verdicts) is None:
        return
    write_csv(
        run / "examples.csv",
        pd.concat([build_examples_table(report, examples.names), extra_columns], axis=1),
    )
    for name, table in modality.build_report_tables(verdicts, examples.names).items():
        write_csv(run / name, table)
    if options.save_adversarial:
        with files.write_atomically(run / "adversarial.npz") as path:
            arrays = {name: getattr(verdicts, name) for name in ("x_adv", "clean", "robust")}
            np.savez(path, index=examples.index, **arrays)
    features = modality.list_feature_names()
    page = render_page(report, record.command, record.flags, features, options.save_adversarial)
    files.write_text(run / "report.html", page)
    with SummaryWriter(run / "tensorboard/evaluation", []) as writer:
        writer.write_report(
            report.training["stages"][-1]["steps"] if report.training else 0, report
        )
    report.save(run / "report.json")
    run.delete_files([CACHE_PATTERN])
    logger.info(f"Wrote {run.path}.")
