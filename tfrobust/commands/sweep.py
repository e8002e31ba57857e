"""`tfrobust sweep`."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import tempfile
from pathlib import Path
from typing import Any

import keras
import pandas as pd

from tfrobust.commands.train import DegenerateModelError, TrainOptions, train
from tfrobust.evaluation import Report
from tfrobust.experiments import devices, workers
from tfrobust.experiments.callbacks import DivergedError
from tfrobust.experiments.flags import format_flags
from tfrobust.experiments.grid import Grid, list_settings
from tfrobust.experiments.keywords import accept_keywords, create_options
from tfrobust.experiments.method import resolve_method
from tfrobust.experiments.options import RunOptions, WorkerOptions
from tfrobust.networks import preserve_weights
from tfrobust.reporting import sweep
from tfrobust.reporting.spreadsheet import write_csv
from tfrobust.runs.directory import RunDirectory, lock_run_directory, validate_run_directory
from tfrobust.runs.record import RunRecord
from tfrobust.utils import files, hardware
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import ValidatedOptions, define_option, get_option_specs

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridOptions(ValidatedOptions):
    """Sweep"""

    grid: Grid = define_option(
        "", "The flags to vary, with their values: 'method=pass,trades;labels=100,1000'."
    )
    seed_count: int = define_option(3, "Runs of each setting, with seeds from --seed up.", low=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepOptions(WorkerOptions, TrainOptions, GridOptions):
    """The options of `tfrobust sweep`."""


@dataclasses.dataclass(frozen=True)
class SweepResult:
    results: pd.DataFrame  # The content of results.csv.
    reports: list[list[Report | None]]  # By row, then by seed. None is a diverged run.
    run_directory: Path


def _train_setting(options: dict[str, Any]) -> Report | None:
    network = options.get("network")
    is_model = isinstance(network, keras.Model)
    try:
        with preserve_weights(network) if is_model else contextlib.nullcontext():
            return train(**options)
    except DegenerateModelError as error:
        logger.warning(error)
        return error.report
    except DivergedError as error:
        logger.warning(error)
        return None


def _train_unclaimed(runs: list[dict[str, Any]], claims: Path) -> None:
    for index, options in enumerate(runs):
        with contextlib.suppress(FileExistsError):
            (claims / str(index)).mkdir()
            _train_setting(options)


def _train_runs(runs: list[dict[str, Any]], worker_count: int) -> list[Report | None]:
    """This process loads the runs that workers finished, and resumes those that they did not."""
    with tempfile.TemporaryDirectory() as directory:
        claims = Path(directory)
        if worker_count > 1:
            workers.run_workers(functools.partial(_train_unclaimed, runs, claims), worker_count)
        claimed = {int(path.name) for path in claims.iterdir()}
    changes = [{"overwrite": False} if index in claimed else {} for index in range(len(runs))]
    return [_train_setting(options | change) for options, change in zip(runs, changes, strict=True)]


@accept_keywords(SweepOptions)
def run_sweep(options: SweepOptions) -> SweepResult:
    """Trains every setting of a grid with each seed. Equal seeds give equal splits.

    In Python, `grid` may also map flags to lists of values, or row names to keywords of `train`.
    An option that only some of the methods have applies to those.

    Returns:
        A table with a row for each setting, and the report of each run.
    """
    specs = get_option_specs(TrainOptions)
    shared = {k: v for k, s in specs.items() if (v := getattr(options, k)) is not s.default}
    shared |= options.custom_options
    settings = list_settings(options.grid, shared, specs)
    for setting in settings:  # A bad value is refused before the first run.
        resolve_method(create_options(TrainOptions, **setting.options))
        if options.workers > 1:
            workers.validate_transferable(setting.options)

    # The grid and the seeds are not part of the record, so that a sweep can be extended.
    recorded = {k: v for k, v in shared.items() if k not in get_option_specs(RunOptions)}
    record = RunRecord("sweep", format_flags(recorded), {})
    strategy = devices.get_strategy(options)
    seeds = range(options.seed, options.seed + options.seed_count)
    is_chief = hardware.is_chief(strategy)
    if options.workers > 1 and strategy.cluster_resolver is not None:
        raise InputError("--workers starts processes on this machine. Remove it, or TF_CONFIG.")
    runs = {
        f"{setting.directory_name}/seed-{seed}": setting.options | {"seed": seed}
        for seed, setting in itertools.product(seeds, settings)
    }
    if is_chief and options.overwrite and options.run_dir is not None:
        # A changed file in any run is refused before the first run is deleted.
        for name, run_options in runs.items():
            run = RunDirectory(Path(options.run_dir).expanduser() / name)
            validate_run_directory(run, RunRecord("train", format_flags(run_options), {}), True)
    with lock_run_directory(options.run_dir, record, options.overwrite, is_chief) as run:
        runs = {name: values | {"run_dir": run / name} for name, values in runs.items()}
        flat_reports = _train_runs(list(runs.values()), options.workers)
        reports = [flat_reports[index :: len(settings)] for index in range(len(settings))]
        results = sweep.summarize_runs([setting.labels for setting in settings], reports)
        if is_chief:
            files.write_text(run / "results.md", sweep.render_markdown(results))
            files.write_text(run / "results.tex", sweep.render_latex(results))
            with files.write_atomically(run / "results.png") as path:
                sweep.plot_sweep(results).savefig(path, dpi=130)
            write_csv(run / "results.csv", results)
            logger.info(f"Wrote {run.path}.")
        return SweepResult(results, reports, run.path)
