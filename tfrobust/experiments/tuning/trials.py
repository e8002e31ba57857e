"""One trial: train with some option values, score on validation data, and store the result."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import json
import logging
from pathlib import Path

import numpy as np

from tfrobust import evaluation, migrations
from tfrobust.data.labels import LabelEncoder
from tfrobust.experiments.callbacks import DivergedError
from tfrobust.experiments.compilation import StageCache
from tfrobust.experiments.options import AttackList
from tfrobust.experiments.plan import Plan
from tfrobust.experiments.training import train_network
from tfrobust.experiments.tuning.oracle import Request
from tfrobust.experiments.workers import run_tasks
from tfrobust.reporting.tensorboard import write_hparams
from tfrobust.runs.directory import RunDirectory
from tfrobust.runs.teacher_file import load_logits
from tfrobust.utils import files
from tfrobust.utils.fields import Scalar
from tfrobust.utils.layer_utils import use_plain_silu

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
METRIC_NAMES = ("score", "robust_accuracy", "clean_accuracy", "stability")
_UNLABELED_COUNT = 256
_MIN_SHORT_STEPS = 50
_SHORT_ATTACKS = "apgd-ce-10"


@dataclasses.dataclass(frozen=True)
class TrialResult:
    """`result.json`.

    Attributes:
        full: False if the trial was shortened.
        status: ok, constant or diverged; stopped in place of ok if the trial was shortened.
    """

    trial: str
    values: dict[str, Scalar]
    steps: int
    full: bool
    status: str = "diverged"
    score: float | None = None
    robust_accuracy: float | None = None
    clean_accuracy: float | None = None
    stability: float | None = None
    format_version: int = FORMAT_VERSION

    @classmethod
    def load(cls, path: Path) -> "TrialResult":
        content = files.parse_versioned_json(path.read_bytes(), FORMAT_VERSION, path)
        return cls(**migrations.upgrade_trial(content))

    @property
    def objective(self) -> float:
        """What the oracle maximizes. Any other model beats a constant or diverged one."""
        return (self.score or 0.0) + 1e-4 if self.status in ("ok", "stopped") else 0.0


def load_results(search: RunDirectory) -> list[TrialResult]:
    """Returns the longest trial of each setting, the best first."""
    results = map(TrialResult.load, sorted(search.find_files(["trials/*/result.json"])))
    longest = {json.dumps(r.values): r for r in sorted(results, key=lambda r: (r.steps, r.full))}
    return sorted(
        longest.values(), key=lambda r: (r.status == "ok" and r.full, r.objective), reverse=True
    )


def _score_trial(plan: Plan, attacks: AttackList, result: TrialResult) -> TrialResult:
    splits = plan.splits
    pool = splits.held_out.select(slice(_UNLABELED_COUNT))
    labels = LabelEncoder(splits.classes).decode(
        np.append(splits.validation.y, np.full(len(pool), -1))
    )
    report = evaluation.evaluate(
        plan.network,
        (splits.validation.x + pool, labels),
        plan.threat.ball,
        attacks,
        classes=splits.classes,
        radii=(),
        gammas=(),
        self_check=False,
        jit_compile=plan.options.get_jit_compile(),
        attacked_class=plan.threat.options.attacked_class,
        exclude_training=False,
        analyses=(),
    )
    assert report.verdicts is not None
    status = "ok" if result.full else "stopped"
    return dataclasses.replace(
        result,
        status="constant" if len(set(report.verdicts.predictions)) == 1 else status,
        score=plan.threat.criterion.compute_trial_score(report.verdicts, splits),
        **{name: getattr(report, name) for name in METRIC_NAMES[1:]},
    )


@dataclasses.dataclass(frozen=True)
class TrialRunner:
    """Runs trials on the data of `base`. They share a teacher and traces where they can."""

    base: Plan
    attacks: AttackList
    search: RunDirectory
    cache: StageCache = dataclasses.field(default_factory=StageCache)

    def run_trials(self, requests: list[Request]) -> list[float]:
        """Shares the trials with the other processes of the search. Returns their objectives."""
        names = [
            hashlib.sha256(json.dumps(request).encode()).hexdigest()[:8] for request in requests
        ]
        tasks = {
            name: functools.partial(self._run_trial, name, request)
            for name, request in zip(names, requests, strict=True)
        }
        results = dict(zip(tasks, run_tasks(self.search, tasks), strict=True))
        return [results[name].objective for name in names]

    def finish_winner(self) -> None:
        """Trains the best setting for the full steps, and the next one if that fails."""
        for result in load_results(self.search):
            if (result.status == "ok" and result.full) or (
                not result.full and self.run_trials([Request(result.values, 1.0)])[0]
            ):
                return

    def _run_trial(self, name: str, request: Request) -> TrialResult:
        """Returns the stored result if the trial has run before."""
        run, values = RunDirectory(self.search / "trials" / name), request.values
        if (run / "result.json").exists():
            return TrialResult.load(run / "result.json")
        plan = self.base.with_options(**values)
        full_steps = plan.config.steps
        steps = min(max(round(request.step_fraction * full_steps), _MIN_SHORT_STEPS), full_steps)
        plan = dataclasses.replace(plan, config=dataclasses.replace(plan.config, steps=steps))
        result = TrialResult(name, values, steps, full=steps == full_steps)
        with contextlib.suppress(DivergedError):
            self._train_trial(plan, values, run)
            result = _score_trial(plan, self.attacks if result.full else _SHORT_ATTACKS, result)
        metrics = {m: getattr(result, m) for m in METRIC_NAMES if getattr(result, m) is not None}
        write_hparams(run.path, values | {"status": result.status}, metrics)
        files.write_json(run / "result.json", dataclasses.asdict(result))
        run.delete_files(["checkpoints/*.npz", "teacher.keras", "teacher.npz"])
        logger.info(f"Trial {name}, {values}: score {result.objective:.3f} after {steps:,} steps.")
        gc.collect()  # A trial's graphs hold reference cycles.
        return result

    def _train_trial(self, plan: Plan, values: dict[str, Scalar], run: RunDirectory) -> None:
        # The method's own options do not affect its teacher, so those trials share one.
        shares_teacher = values.keys() <= self.base.config.method.options.keys()
        if shares_teacher and (self.search / "teacher.npz").exists():
            teacher = load_logits(self.search.path).output
            plan = dataclasses.replace(plan, teacher=teacher)
        teacher_run = self.search if shares_teacher else None
        with use_plain_silu(plan.network):
            train_network(plan, run, cache=self.cache, teacher_run=teacher_run)
