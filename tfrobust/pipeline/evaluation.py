"""The evaluation that `evaluate` and `train` share, and the files that hold its result."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Protocol

import keras
import numpy as np
import pandas as pd

from tfrobust import evaluation
from tfrobust.config.options import EvaluationOptions, RunOptions
from tfrobust.config.threat import ThreatConfig
from tfrobust.data import sample_examples
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.tables import TableEncoder
from tfrobust.evaluation import Report
from tfrobust.reporting.adversarial_rows import build_changes_table
from tfrobust.reporting.examples import build_examples_table
from tfrobust.reporting.page import render_page
from tfrobust.reporting.spreadsheet import write_csv
from tfrobust.reporting.tensorboard import SummaryWriter
from tfrobust.runs.directory import RunDirectory
from tfrobust.runs.record import CACHE_PATTERN, RunRecord
from tfrobust.utils import files
from tfrobust.utils.fields import parse_numbers

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportOptions(RunOptions, EvaluationOptions):
    """What `train` and `evaluate` share."""


def _parse_curve_options(options: ReportOptions) -> list[list[float] | None]:
    values = {"--radii": options.radii, "--attack_gammas": options.attack_gammas}
    return [None if v is None else parse_numbers(v, flag) for flag, v in values.items()]


def validate_report_options(options: ReportOptions, threat: ThreatConfig) -> None:
    evaluation.validate_curve_options(threat.ball, *_parse_curve_options(options))
    sample_examples(np.zeros(0, int), options.examples, options.seed)


def compute_report(
    network: keras.Model,
    data: tuple[IndexedArray, np.ndarray],
    classes: Sequence[str],
    threat: ThreatConfig,
    options: ReportOptions,
    run: RunDirectory,
) -> Report:
    radii, gammas = _parse_curve_options(options)
    columns = threat.table.columns if threat.table else []
    report = evaluation.evaluate(
        network,
        data,
        threat.ball,
        options.attacks,
        classes=classes,
        radii=radii,
        gammas=gammas,
        seed=options.seed,
        progress=run.is_chief,
        journal=run / "journal",
        jit_compile=options.get_jit_compile(),
        attacked_class=threat.attacked_class,
        edit_threat=threat.edit_threat or True,
        column_names=[column.name for column in columns for _ in column.features],
    ).with_threat_description(threat.description)
    if options.certify_sigma is None:
        return report
    certificate = evaluation.certify(
        network,
        data,
        options.certify_sigma,
        samples=options.certify_samples,
        threat=threat.ball,
        classes=classes,
        seed=options.seed,
        progress=run.is_chief,
        journal=run / "journal",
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
    table: TableEncoder | None,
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
    if table is not None:
        write_csv(run / "adversarial.csv", build_changes_table(verdicts, examples.names, table))
    if options.save_adversarial:
        with files.write_atomically(run / "adversarial.npz") as path:
            arrays = {name: getattr(verdicts, name) for name in ("x_adv", "clean", "robust")}
            np.savez(path, index=examples.index, **arrays)
    features = table.features if table else None
    page = render_page(report, record.command, record.flags, features, options.save_adversarial)
    files.write_text(run / "report.html", page)
    with SummaryWriter(run / "tensorboard/evaluation", []) as writer:
        writer.write_report(
            report.training["stages"][-1]["steps"] if report.training else 0, report
        )
    report.save(run / "report.json")
    run.delete_files([CACHE_PATTERN])
    logger.info(f"Wrote {run.path}.")
