"""`tfrobust tune`."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from tfrobust import networks
from tfrobust.evaluation import suites
from tfrobust.experiments.flags import format_groups, render_flagfile
from tfrobust.experiments.keywords import accept_keywords
from tfrobust.experiments.method import resolve_method
from tfrobust.experiments.options import AttackList, ExperimentOptions
from tfrobust.experiments.plan import Plan, resolve_plan
from tfrobust.experiments.run import open_run
from tfrobust.experiments.tuning.oracle import TUNERS, is_worker, run_search
from tfrobust.experiments.tuning.space import Dimension, SearchRanges, list_dimensions
from tfrobust.experiments.tuning.trials import METRIC_NAMES, TrialRunner, load_results
from tfrobust.reporting.search import plot_search
from tfrobust.reporting.spreadsheet import write_csv
from tfrobust.runs.directory import RunDirectory, join_run_directory
from tfrobust.runs.record import RunRecord
from tfrobust.utils import files
from tfrobust.utils.errors import InputError, RunError
from tfrobust.utils.fields import Scalar, ValidatedOptions, define_option

logger = logging.getLogger(__name__)

_VALIDATION_FRACTION = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchOptions(ValidatedOptions):
    """Search"""

    tuner: str = define_option("bayesian", "KerasTuner's oracle.", choices=TUNERS)
    trials: int = define_option(
        20, "The trial count; the first has the defaults. Approximate for hyperband.", low=2
    )
    search: SearchRanges | None = define_option(
        None, "Ranges that add to or replace the method's own: gamma=0.1:10,learning_rate."
    )
    attacks: AttackList = define_option("quick", "The attacks that score a trial, as in evaluate.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneOptions(SearchOptions, ExperimentOptions):
    """The options of `tfrobust tune`."""


@dataclasses.dataclass(frozen=True)
class SearchResult:
    best: dict[str, Scalar]  # Keywords for `tfrobust.train`.
    trials: pd.DataFrame  # Best first.
    flagfile: Path


@accept_keywords(TuneOptions)
def tune(options: TuneOptions) -> SearchResult | None:
    """Searches a method's options on validation data. Models passed in are left unchanged.

    Returns:
        The best values and the table of trials. A KerasTuner worker returns None.
    """
    if not suites.plan_suite(options.attacks).rounds or options.transductive or options.compare:
        raise InputError(
            "A search needs an attack, and takes neither --transductive nor --compare."
        )
    dimensions = list_dimensions(resolve_method(options), options.search)
    with networks.preserve_output_activations(options.network, options.teacher):
        base = resolve_plan(options, _VALIDATION_FRACTION)
        _validate_plan(base)
        record = RunRecord(
            "tune", base.flags | format_groups(options, SearchOptions), base.contents
        )
        with networks.preserve_weights(base.network):
            if is_worker():
                _search(
                    base, options, dimensions, lambda: join_run_directory(options.run_dir, record)
                )
                return None
            with open_run(options, record, base.strategy) as run:
                if run.is_finished:
                    return _load_result(run)
                _search(base, options, dimensions, lambda: nullcontext(run))
                return _write_result(base, dimensions, run)


def _validate_plan(base: Plan) -> None:
    if base.strategy.cluster_resolver is not None:
        raise InputError("Distribute a search with KerasTuner's chief and workers, not TF_CONFIG.")
    if not len(base.splits.validation):
        raise InputError("A search needs validation labels. Raise --validation or --labels.")
    if base.config.method.method_class.uses_unlabeled and not len(base.splits.pool):
        logger.warning(
            "There is no unlabeled data, so options that act on it alone, such as λ, have no "
            "effect. Add --unlabeled, or hide labels with --labels."
        )


def _search(
    base: Plan,
    options: TuneOptions,
    dimensions: list[Dimension],
    enter_run: Callable[[], AbstractContextManager[RunDirectory]],
) -> None:
    runner = TrialRunner(base, options.attacks, stops_early=options.tuner != "hyperband")

    def score(values: dict[str, Scalar], step_fraction: float) -> float:
        with enter_run() as run:
            return runner.run_trial(values, step_fraction, run).objective

    resolved: dict[str, Any] = vars(base.config) | dict(base.config.method.options)
    defaults = {dimension.name: resolved[dimension.name] for dimension in dimensions}
    run_search(score, dimensions, defaults, options.tuner, options.trials, options.seed)


def _load_result(run: RunDirectory) -> SearchResult:
    results = load_results(run)
    results.sort(key=lambda r: (r.status == "ok", r.full, r.objective), reverse=True)
    if results[0].status != "ok":
        raise RunError(
            "Every trial diverged or gave a constant model. Lower --epsilon or the learning rate, "
            "or raise --steps."
        )
    columns = ("steps", "status", *METRIC_NAMES)
    rows = [{"trial": r.trial, **r.values, **{c: getattr(r, c) for c in columns}} for r in results]
    return SearchResult(results[0].values, pd.DataFrame(rows), run / "best.cfg")


def _write_result(base: Plan, dimensions: list[Dimension], run: RunDirectory) -> SearchResult:
    result = _load_result(run)
    write_csv(run / "trials.csv", result.trials)
    with files.write_atomically(run / "search.png") as path:
        plot_search(result.trials, [d.name for d in dimensions]).savefig(path, dpi=130)
    best_flags = base.with_options(**result.best).flags
    files.write_text(result.flagfile, render_flagfile("train", best_flags))
    logger.info(f"Wrote {run.path}. Train the best: tfrobust train --flagfile={result.flagfile}")
    return result
