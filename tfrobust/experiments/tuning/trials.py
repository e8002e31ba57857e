"""One trial: train with some option values, score on validation data, and store the result."""

import dataclasses
import gc
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfrobust import evaluation
from tfrobust.data.labels import LabelEncoder
from tfrobust.experiments.callbacks import SCORE_TAG, DivergedError
from tfrobust.experiments.compilation import StageCache
from tfrobust.experiments.options import AttackList
from tfrobust.experiments.plan import Plan
from tfrobust.experiments.stages import TrialContext
from tfrobust.experiments.training import train_network
from tfrobust.experiments.tuning.pruning import (
    History,
    SuccessiveHalving,
    TrialPrunedError,
    get_rung_entries,
)
from tfrobust.reporting.tensorboard import write_hparams
from tfrobust.runs.directory import RunDirectory
from tfrobust.runs.teacher_file import load_logits
from tfrobust.training.teachers import TeacherOutput
from tfrobust.utils import files
from tfrobust.utils.fields import Scalar
from tfrobust.utils.layer_utils import use_plain_silu

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
METRIC_NAMES = ("score", "robust_accuracy", "clean_accuracy", "stability")
_UNLABELED_COUNT = 256


@dataclasses.dataclass(frozen=True)
class TrialResult:
    """`result.json`.

    Attributes:
        steps: The steps that were trained, or planned if the trial diverged.
        full: False if the trial was shortened or stopped.
        status: ok, stopped, constant or diverged. A stopped trial has only an estimated `score`.
        rung_scores: The scores by which later trials are stopped.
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
    rung_scores: Sequence[float] = ()
    format_version: int = FORMAT_VERSION

    @classmethod
    def load(cls, path: Path) -> "TrialResult":
        return cls(**files.parse_versioned_json(path.read_bytes(), FORMAT_VERSION, path))

    @property
    def objective(self) -> float:
        """What the oracle maximizes. Any other model beats a constant or diverged one."""
        return (self.score or 0.0) + 1e-4 if self.status in ("ok", "stopped") else 0.0


def load_results(search: RunDirectory) -> list[TrialResult]:
    return [TrialResult.load(path) for path in sorted(search.find_files(["trials/*/result.json"]))]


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
    return dataclasses.replace(
        result,
        status="constant" if len(set(report.verdicts.predictions)) == 1 else "ok",
        score=plan.threat.criterion.compute_trial_score(report.verdicts, splits),
        **{name: getattr(report, name) for name in METRIC_NAMES[1:]},
    )


@dataclasses.dataclass(frozen=True)
class TrialRunner:
    """Runs trials on the data of `base`. They share a teacher and traces where they can."""

    base: Plan
    attacks: AttackList
    stops_early: bool
    cache: StageCache = dataclasses.field(default_factory=StageCache)

    def run_trial(
        self, values: dict[str, Scalar], step_fraction: float, search: RunDirectory
    ) -> TrialResult:
        """Returns the stored result if the trial has run before."""
        name = hashlib.sha256(json.dumps([values, step_fraction]).encode()).hexdigest()[:8]
        run = RunDirectory(search / "trials" / name)
        if (run / "result.json").exists():
            return TrialResult.load(run / "result.json")
        plan = self.base.with_options(**values)
        if step_fraction < 1:
            steps = max(round(step_fraction * plan.config.steps), 1)
            plan = plan.with_options(steps=steps)
        result = TrialResult(name, values, plan.config.steps, full=step_fraction == 1)
        result = self._train_and_score(plan, result, run, search)
        metrics = {m: getattr(result, m) for m in METRIC_NAMES if getattr(result, m) is not None}
        write_hparams(run.path, values | {"status": result.status}, metrics)
        files.write_json(run / "result.json", dataclasses.asdict(result))
        run.delete_files(["checkpoints/*.npz", "teacher.keras", "teacher.npz"])
        logger.info(f"Trial {name}, {values}: {result.status}, score {result.objective:.3f}.")
        gc.collect()  # A trial's graphs hold reference cycles.
        return result

    def _train_and_score(
        self, plan: Plan, result: TrialResult, run: RunDirectory, search: RunDirectory
    ) -> TrialResult:
        # The method's own options do not affect its teacher, so those trials share one.
        shares_teacher = (
            result.full and result.values.keys() <= self.base.config.method.options.keys()
        )
        if shares_teacher and (search / "teacher.npz").exists():
            teacher = TeacherOutput(logits=load_logits(search.path).logits)
            plan = dataclasses.replace(plan, teacher=teacher)
        others = [r for r in load_results(search) if r.status != "constant" and self.stops_early]
        pruner = SuccessiveHalving(plan, [other.rung_scores for other in others])
        trial = TrialContext(search if shares_teacher else run, self.cache, pruner)
        history: History
        try:
            with use_plain_silu(plan.network):
                history = train_network(plan, run, trial=trial).stages[-1]["history"]
            result = _score_trial(plan, self.attacks, result)
        except DivergedError:
            return result
        except TrialPrunedError as pruned:
            history = pruned.history
            finished = [(r.rung_scores, r.score or 0.0) for r in others if r.status == "ok"]
            step, score = int(history[-1]["step"]), pruner.estimate_final_score(history, finished)
            result = dataclasses.replace(
                result, steps=step, full=False, status="stopped", score=score
            )
        entries = get_rung_entries(history, plan.config.steps)
        return dataclasses.replace(result, rung_scores=[entry[SCORE_TAG] for entry in entries])
