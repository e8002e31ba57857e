"""`tfrobust tune`."""

import dataclasses
import functools
import inspect
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from tfrobust import networks
from tfrobust.evaluation import suites
from tfrobust.experiments import workers
from tfrobust.experiments.flags import format_groups, render_flagfile
from tfrobust.experiments.keywords import accept_keywords
from tfrobust.experiments.method import resolve_method
from tfrobust.experiments.options import AttackList, ExperimentOptions, WorkerOptions
from tfrobust.experiments.plan import Plan, resolve_plan
from tfrobust.experiments.run import open_run
from tfrobust.experiments.tuning.oracle import TUNERS, run_search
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
    attacks: AttackList = define_option(
        "quick", "The attacks that score a trial of full length, as in evaluate."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneOptions(SearchOptions, WorkerOptions, ExperimentOptions):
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
    if options.workers > 1:
        workers.validate_transferable(vars(options))
    dimensions = list_dimensions(resolve_method(options), options.search)
    with networks.preserve_output_activations(options.network, options.teacher):
        base = resolve_plan(options, _VALIDATION_FRACTION)
        _validate_plan(base)
        flags = base.flags | format_groups(options, SearchOptions)
        record = RunRecord("tune", flags, base.input_digests)
        with (
            networks.preserve_weights(base.network),
            join_run_directory(options.run_dir, record, options.overwrite)
            if workers.is_worker()
            else open_run(options, record, base.strategy) as run,
        ):
            if not run.is_finished:
                _search(TrialRunner(base, options.attacks, run), options, dimensions)
            return None if workers.is_worker() else _load_result(run)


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


def _search(runner: TrialRunner, options: TuneOptions, dimensions: list[Dimension]) -> None:
    """Runs the short trials that no other process has taken. The chief then finishes the search."""
    config, run = runner.base.config, runner.search
    if options.workers > 1 and not workers.is_worker():
        joining = dataclasses.replace(options, run_dir=run.path, overwrite=False)
        workers.run_workers(functools.partial(_tune_in_worker, joining), options.workers)
    resolved: dict[str, Any] = vars(config) | dict(config.method.options)
    defaults = {dimension.name: resolved[dimension.name] for dimension in dimensions}
    run_search(runner.run_trials, dimensions, defaults, options.tuner, options.trials, options.seed)
    if not workers.is_worker():
        runner.finish_winner()
        _write_result(runner.base, dimensions, run)


def _tune_in_worker(options: TuneOptions) -> None:
    inspect.unwrap(tune)(options)


def _load_result(run: RunDirectory) -> SearchResult:
    results = load_results(run)
    if results[0].status != "ok":
        raise RunError(
            "Every trial diverged or gave a constant model. Lower --epsilon or the learning rate, "
            "or raise --steps."
        )
    columns = ("steps", "status", *METRIC_NAMES)
    rows = [{"trial": r.trial, **r.values, **{c: getattr(r, c) for c in columns}} for r in results]
    return SearchResult(results[0].values, pd.DataFrame(rows), run / "best.cfg")


def _write_result(base: Plan, dimensions: list[Dimension], run: RunDirectory) -> None:
    result = _load_result(run)
    write_csv(run / "trials.csv", result.trials)
    with files.write_atomically(run / "search.png") as path:
        plot_search(result.trials, [d.name for d in dimensions]).savefig(path, dpi=130)
    best_flags = base.with_options(**result.best).flags
    files.write_text(result.flagfile, render_flagfile("train", best_flags))
    logger.info(f"Wrote {run.path}. Train the best: tfrobust train --flagfile={result.flagfile}")
