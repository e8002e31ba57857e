"""Trains a plan's network through the stages that its method declares."""

import contextlib
import dataclasses

from tfrobust import methods
from tfrobust.data import Augmentation
from tfrobust.data.labels import has_rare_class, oversample_rare_classes
from tfrobust.evaluation.report import StageRecord
from tfrobust.experiments.compilation import StageCache
from tfrobust.experiments.plan import Plan
from tfrobust.experiments.stages import fit_stage
from tfrobust.methods.self_training import FEATURE_LAYER_NAME
from tfrobust.networks.snapshot import Snapshot
from tfrobust.runs.directory import RunDirectory
from tfrobust.runs.record import get_stage_name
from tfrobust.runs.teacher_file import load_logits, save_teacher
from tfrobust.training import replicas
from tfrobust.training.stage import Stage
from tfrobust.training.teachers import TeacherContext, TeacherOutput
from tfrobust.training.validation import compute_logits

_MIN_TEACHER_CROP = 0.04


@dataclasses.dataclass
class TrainingResult:
    """The `network` of `teacher` keeps its weights, even if the student has taken its layers."""

    stages: list[StageRecord] = dataclasses.field(default_factory=list)
    teacher: TeacherOutput = dataclasses.field(default_factory=TeacherOutput)
    threshold: float | None = None


def _create_stage(plan: Plan, name: str, method: methods.Method) -> Stage:
    config, modality = plan.config, plan.splits.modality
    return Stage(
        name=name,
        network=plan.network,
        method=method,
        steps=config.steps,
        learning_rate=config.learning_rate,
        schedule=config.schedule,
        pool=plan.splits.pool,
        batch_sizes=(config.labeled_batch, config.unlabeled_batch * method.uses_unlabeled),
        augmentation=modality.create_augmentation(config.preset, config.crop, config.flip),
        averaging=config.averaging,
    )


def _create_teacher_stage(plan: Plan) -> Stage:
    distortion = plan.splits.modality.scale_distortion(plan.config.preset.distortion)
    method = methods.Consistency(plan.threat.ball, distortion, plan.config.preset.teacher_threshold)
    config, stage = plan.config, _create_stage(plan, "teacher", method)
    batch_size = sum(stage.batch_sizes)
    labeled_size = max(int(batch_size * config.preset.teacher_labeled_fraction), 1)
    return dataclasses.replace(
        stage,
        steps=config.teacher_steps,
        learning_rate=config.teacher_learning_rate,
        schedule=config.preset.teacher_schedule or config.schedule,
        pool=plan.splits.inputs,
        batch_sizes=(labeled_size, batch_size - labeled_size),
        augmentation=stage.augmentation
        and Augmentation(shift=max(config.crop, _MIN_TEACHER_CROP), flip=config.flip),
        averaging=0.999 if config.averaging >= 0.999 else 0.99,
        is_robust=False,
    )


def _fit_teacher(plan: Plan, run: RunDirectory, result: TrainingResult) -> TeacherOutput:
    """Fits the configured teacher, stores it in `run`, and adds its stages to `result`."""
    teaching = plan.get_teacher_plan()
    context = TeacherContext(
        splits=plan.splits,
        ball=plan.threat.ball,
        seed=plan.options.seed,
        encoder=plan.config.encoder,
        stage=_create_teacher_stage(teaching),
        fit_stage=lambda stage: result.stages.append(fit_stage(teaching, stage, run)),
    )
    teacher = plan.splits.modality.teachers[plan.config.teacher](context)
    if (run / "checkpoints/student.npz").exists() and (run / "teacher.npz").exists():
        # A resumed student keeps its targets, which other library versions may not reproduce.
        stored = load_logits(run.path).output
        return dataclasses.replace(
            stored, diagnostics=teacher.diagnostics, plain_model=teacher.plain_model
        )
    if run.is_chief:
        save_teacher(run.path, teacher, plan.splits)
    return teacher


def _labels_pool_once(plan: Plan) -> bool:
    """Whether that is cheaper than labeling each batch, and no large shift changes the labels."""
    config = plan.config
    is_cheaper = len(plan.splits.inputs) < config.steps * config.unlabeled_batch
    return is_cheaper and config.crop <= _MIN_TEACHER_CROP


def _attach_teacher(plan: Plan, student: Stage, teacher: TeacherOutput) -> Stage:
    """Returns the student's stage, and leaves its starting weights in its network."""
    model = teacher.network
    if model is not None and teacher is not plan.teacher:
        with replicas.enter_scope(plan.strategy):
            model = Snapshot(model)
    if teacher.network is not student.network or not plan.config.starts_from_teacher:
        student.network.set_weights(plan.initial_weights)
    has_feature_outputs = any(layer.name == FEATURE_LAYER_NAME for layer in student.network.layers)
    pool, logits = plan.splits.inputs, teacher.logits
    features = teacher.features if has_feature_outputs else None
    if logits is not None and (count := len(logits) - len(pool)):
        pool += plan.splits.modality.synthesize_inputs(plan.splits, count)
    # Fixed labels leave a rare class rare in the pool.
    if (
        logits is not None
        and plan.config.preset.repeats_rare_classes
        and has_rare_class(plan.splits.labeled.y)
    ):
        indices = oversample_rare_classes(logits.argmax(1))
        pool, logits = pool.select(indices), logits[indices]
        features = None if features is None else features[indices]
    if model is not None and _labels_pool_once(plan):
        logits = compute_logits(model, plan.threat.ball, pool)
    method = dataclasses.replace(student.method, teacher=model)  # type: ignore[call-arg]
    if (augmentation := student.augmentation) and plan.config.crop:
        augmentation = dataclasses.replace(augmentation, **teacher.invariances)  # type: ignore[arg-type]
    return dataclasses.replace(
        student,
        method=method,
        pool=pool,
        teacher_logits=logits,
        teacher_features=features,
        augmentation=augmentation,
    )


def train_network(
    plan: Plan,
    run: RunDirectory,
    name: str = "",
    cache: StageCache | None = None,
    teacher_run: RunDirectory | None = None,
) -> TrainingResult:
    """Trains `plan.network` from its initial weights.

    Args:
        name: Overrides the stage's name.
        cache: Keeps the traces for a later call.
        teacher_run: Holds a teacher that several calls, or processes, share.
    """
    method, result = plan.config.method, TrainingResult()
    plan.network.set_weights(plan.initial_weights)
    name = name or ("student" if method.has_teacher else get_stage_name(method.name))
    stage = _create_stage(plan, name, plan.create_method())
    if method.has_teacher:
        with teacher_run.create_task_lock("teacher") if teacher_run else contextlib.nullcontext():
            teacher = plan.teacher or _fit_teacher(plan, teacher_run or run, result)
        stage = _attach_teacher(plan, stage, teacher)
        result.teacher = dataclasses.replace(teacher, network=vars(stage.method)["teacher"])
    result.stages.append(fit_stage(plan, stage, run, cache))
    threat, splits, seed = plan.threat, plan.splits, plan.options.seed
    if calibration := threat.criterion.calibrate_network(stage.network, splits, threat.ball, seed):
        result.threshold = calibration.value
        result.stages[-1]["notes"] = [*result.stages[-1]["notes"], calibration.note]
    return result
