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
from tfrobust.config.options import AttackList
from tfrobust.pipeline.callbacks import SCORE_TAG, DivergedError
from tfrobust.pipeline.compilation import StageCache
from tfrobust.pipeline.experiment import Experiment
from tfrobust.pipeline.stages import TrialContext
from tfrobust.pipeline.training import train_network
from tfrobust.reporting.tensorboard import write_hparams
from tfrobust.runs.directory import RunDirectory
from tfrobust.runs.teacher_file import load_logits
from tfrobust.training.teachers import TeacherOutput
from tfrobust.tuning.pruning import History, SuccessiveHalving, TrialPrunedError, get_rung_entries
from tfrobust.tuning.scores import compute_score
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
        """What the oracle maximises. Any other model beats a constant or diverged one."""
        return (self.score or 0.0) + 1e-4 if self.status in ("ok", "stopped") else 0.0


def load_results(search: RunDirectory) -> list[TrialResult]:
    return [TrialResult.load(path) for path in sorted(search.find_files(["trials/*/result.json"]))]


def _score_trial(experiment: Experiment, attacks: AttackList, result: TrialResult) -> TrialResult:
    splits = experiment.splits
    pool = splits.held_out.select(slice(_UNLABELED_COUNT))
    report = evaluation.evaluate(
        experiment.network,
        (splits.validation.x + pool, np.concatenate([splits.validation.y, np.full(len(pool), -1)])),
        experiment.threat.ball,
        attacks,
        classes=[str(index) for index in range(len(splits.schema.classes))],
        radii=(),
        gammas=(),
        self_check=False,
        jit_compile=experiment.options.get_jit_compile(),
        attacked_class=experiment.threat.find_attacked_index(splits.schema.classes),
        edit_threat=False,
        exclude_training=False,
    )
    assert report.verdicts is not None
    return dataclasses.replace(
        result,
        status="constant" if len(set(report.verdicts.predictions)) == 1 else "ok",
        score=compute_score(experiment, report.verdicts),
        **{name: getattr(report, name) for name in METRIC_NAMES[1:]},
    )


@dataclasses.dataclass(frozen=True)
class TrialRunner:
    """Runs trials on the data of `base`. They share a teacher and traces where they can."""

    base: Experiment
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
        experiment = self.base.with_options(**values)
        if step_fraction < 1:
            steps = max(round(step_fraction * experiment.config.steps), 1)
            experiment = experiment.with_options(steps=steps)
        result = TrialResult(name, values, experiment.config.steps, full=step_fraction == 1)
        result = self._train_and_score(experiment, result, run, search)
        metrics = {m: getattr(result, m) for m in METRIC_NAMES if getattr(result, m) is not None}
        write_hparams(run.path, values | {"status": result.status}, metrics)
        files.write_json(run / "result.json", dataclasses.asdict(result))
        run.delete_files(["checkpoints/*.npz", "teacher.keras", "teacher.npz"])
        logger.info(f"Trial {name}, {values}: {result.status}, score {result.objective:.3f}.")
        gc.collect()  # A trial's graphs hold reference cycles.
        return result

    def _train_and_score(
        self, experiment: Experiment, result: TrialResult, run: RunDirectory, search: RunDirectory
    ) -> TrialResult:
        # The method's own options do not affect its teacher, so those trials share one.
        shares_teacher = (
            result.full and result.values.keys() <= self.base.config.method.options.keys()
        )
        if shares_teacher and (search / "teacher.npz").exists():
            teacher = TeacherOutput(logits=load_logits(search.path).logits)
            experiment = dataclasses.replace(experiment, teacher=teacher)
        others = [r for r in load_results(search) if r.status != "constant" and self.stops_early]
        pruner = SuccessiveHalving(experiment, [other.rung_scores for other in others])
        trial = TrialContext(search if shares_teacher else run, self.cache, pruner)
        history: History
        try:
            with use_plain_silu(experiment.network):
                history = train_network(experiment, run, trial=trial).stages[-1]["history"]
            result = _score_trial(experiment, self.attacks, result)
        except DivergedError:
            return result
        except TrialPrunedError as pruned:
            history = pruned.history
            finished = [(r.rung_scores, r.score or 0.0) for r in others if r.status == "ok"]
            step, score = int(history[-1]["step"]), pruner.estimate_final_score(history, finished)
            result = dataclasses.replace(
                result, steps=step, full=False, status="stopped", score=score
            )
        entries = get_rung_entries(history, experiment.config.steps)
        return dataclasses.replace(result, rung_scores=[entry[SCORE_TAG] for entry in entries])
