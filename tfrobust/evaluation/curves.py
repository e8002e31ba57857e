"""Accuracy as a function of the radius, and of the Wasserstein penalty γ."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import special

from tfrobust import attacks
from tfrobust.evaluation.analysis import AttackedExamples, Section
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.metrics import get_scored_examples
from tfrobust.evaluation.report import CurvePoint, WassersteinPoint
from tfrobust.evaluation.suites import Round, Suite, plan_gradient_rounds, plan_quick_rounds
from tfrobust.threats import Ball, Wasserstein
from tfrobust.utils.errors import InputError

_DEFAULT_RADIUS_FRACTIONS = (0.25, 0.5, 0.75)
_DEFAULT_GAMMAS, _DEFAULT_WASSERSTEIN_SAMPLE_SIZE = (10.0, 3.0, 1.0, 0.3, 0.1), 64
# On larger inputs, which large models take, these two searches would outlast the suite.
_MAX_CURVE_INPUT_SIZE = 3 * 96 * 96
_MINIMUM_NORM_ROUND = Round("minimum norm", attacks.MinimumNorm(), 40, targets=3)
_WASSERSTEIN_ROUND = Round("wasserstein", attacks.WassersteinAscent(), 15, uses_bpda=True)


def validate_curve_options(
    threat: Ball, radii: Sequence[float] | None, gammas: Sequence[float] | None
) -> None:
    """Raises `InputError` for an invalid radius or γ, before any attack has run."""
    for radius in () if radii is None else radii:
        dataclasses.replace(threat, epsilon=radius)
        if not threat.is_continuous and radius % 1:
            raise InputError(f"Under {threat.norm}, radii are numbers of edits; got {radius}.")
    for gamma in () if gammas is None else gammas:
        if not threat.is_continuous:
            raise InputError("The Wasserstein attack does not apply to edits. Remove the gammas.")
        if not Wasserstein(gamma).radius:
            raise InputError(f"The γ of a Wasserstein attack must be finite; got {gamma}.")


def compute_radius_curve(examples: AttackedExamples, radii: Sequence[float] | None) -> Section:
    """Reuses the results of `runner`: attack success is monotonic in the radius.

    After a complete suite, one minimum-norm search gives all points below the threat's radius,
    unless the threat or the model is discrete, or the inputs are large.
    """
    runner, labels, suite, uses_bpda, _ = vars(examples).values()
    if not suite.rounds:
        return Section(radius_curve=[])
    epsilon, has_edits = runner.threat.epsilon, not runner.threat.is_continuous
    if radii is None and suite.query_budget:
        radii = []
    elif radii is None:
        radii = [fraction * epsilon for fraction in _DEFAULT_RADIUS_FRACTIONS]
        radii = np.unique(np.ceil(radii)).tolist() if has_edits else radii
    rounds = plan_quick_rounds(runner.x.shape[1:]) if suite.is_complete else suite.rounds
    rounds = suite.rounds if suite.query_budget else rounds
    rounds = [*(plan_gradient_rounds(True) if uses_bpda else []), *rounds]

    def find_robust_mask(radius: float, mask: np.ndarray) -> np.ndarray:
        indices = runner.attack_subset(
            np.flatnonzero(mask), rounds, f"radius {radius:.3g}: ", radius
        )
        return np.isin(np.arange(len(mask)), indices)

    correct, total = get_scored_examples(runner.predictions, labels)
    masks = {0.0: correct}
    mask = correct & runner.stable_mask
    for radius in sorted(r for r in radii if r > epsilon):
        masks[radius] = mask = find_robust_mask(radius, mask)
    masks[epsilon] = mask = correct & get_scored_stable_mask(runner, suite)

    smaller_radii = sorted((r for r in radii if 0 < r < epsilon), reverse=True)
    rerun_mask = correct  # the examples on which `rounds` run again at each smaller radius
    is_discrete = has_edits or "integer" in runner.threat.constraints
    is_smooth = runner.context.engine.capabilities.has_gradients and not is_discrete
    is_smooth &= runner.context.engine.sample[0].size <= _MAX_CURVE_INPUT_SIZE
    if suite.is_complete and smaller_radii and is_smooth:
        round_ = dataclasses.replace(_MINIMUM_NORM_ROUND, uses_bpda=uses_bpda)
        runner.attack_examples(np.flatnonzero(correct & ~mask), round_, "radius curve: ")
        # Gradients do not suffice for an example that only a gradient-free attack broke.
        gradient_free = [
            r.success_mask for r in runner.results if not r.round.attack.uses_gradients
        ]
        rerun_mask = correct & np.any(gradient_free, 0)
    for radius in smaller_radii:
        candidates = correct & ~mask & ((runner.min_radii > radius) | (not suite.is_complete))
        mask = mask | (candidates & ~rerun_mask) | find_robust_mask(radius, candidates & rerun_mask)
        masks[radius] = mask
    points = [CurvePoint(radius=r, accuracy=float(masks[r].sum() / total)) for r in sorted(masks)]
    return Section(radius_curve=points)


def get_scored_stable_mask(runner: AttackRunner, suite: Suite) -> np.ndarray:
    """Returns the robust mask: over all successes if `suite.is_complete`, else its rounds'."""
    return runner.get_no_success_mask() if suite.is_complete else runner.stable_mask


def compute_wasserstein_curve(
    examples: AttackedExamples, gammas: Sequence[float] | None
) -> Section:
    """For each γ: accuracy, the mean transport cost ρ, and the estimate γρ + E[φ].

    For any ρ, γρ + E[φ] estimates the worst expected loss within that Wasserstein distance. It
    would be an upper bound if the inner maximization were exact.
    """
    runner, labels, suite = examples.runner, examples.labels, examples.suite
    engine, ball, indices = runner.context.engine, runner.threat, np.flatnonzero(labels >= 0)
    if gammas is None:
        is_applicable = engine.capabilities.gradients == "exact" and ball.is_continuous
        is_applicable &= engine.sample[0].size <= _MAX_CURVE_INPUT_SIZE
        gammas = _DEFAULT_GAMMAS if suite.is_complete and is_applicable else ()
        indices = runner.context.sample_indices(labels >= 0, _DEFAULT_WASSERSTEIN_SAMPLE_SIZE)
    scale = np.where(ball.limits.scale > 0, ball.limits.scale, 1)

    def compute_loss(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return -special.log_softmax(engine.compute_logits(x), 1)[np.arange(len(x)), y]

    def attack_batch(threat: Wasserstein, batch: np.ndarray) -> np.ndarray:
        x, y = runner.read_inputs(batch), labels[batch]
        x_adv = engine.run_attack(_WASSERSTEIN_ROUND, threat, (x, y, y), (0, 0))
        cost = np.square((x_adv - x) / scale).reshape(len(x), -1).sum(1)
        # δ = 0 is feasible, so φ is at least the clean loss.
        phi = np.fmax(compute_loss(x_adv, y) - threat.gamma * cost, compute_loss(x, y))
        correct = (engine.predict_classes(x_adv) == y) & (runner.predictions[batch] == y)
        return np.nan_to_num(np.stack([correct, cost, phi], 1))

    def compute_point(gamma: float) -> WassersteinPoint:
        threat = Wasserstein(gamma, bounds=ball.bounds, scale=ball.scale, **ball.constraints)
        values = np.concatenate([attack_batch(threat, b) for b in engine.split_batches(indices)])
        accuracy, cost, phi = values.mean(0, np.float64).tolist()
        return WassersteinPoint(
            gamma=gamma,
            accuracy=accuracy,
            transport_cost=cost,
            mean_phi=phi,
            loss_estimate=gamma * cost + phi,
            examples=len(indices),
        )

    gammas = sorted(gammas, reverse=True) if len(indices) else []
    return Section(wasserstein=list(map(compute_point, gammas)))
