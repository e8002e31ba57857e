"""The gradient-ascent loop of every method and attack, independent of models and labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfrobust import kernels
from tfrobust.threats.edits import L0Region
from tfrobust.threats.regions import Region
from tfrobust.utils import hardware, rowwise
from tfrobust.utils.rng import StatelessRng


class ValueAndGradient(NamedTuple):
    """The per-example result of one evaluation of the objective at `delta`."""

    delta: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    aux: Any


# δ -> (per-example value, aux)
Objective = Callable[[tf.Tensor], tuple[tf.Tensor, Any]]
# (step index, evaluation, optimizer state) -> (δ, optimizer state)
StepRule = Callable[[tf.Tensor, ValueAndGradient, Any], tuple[tf.Tensor, Any]]


def compute_value_and_gradient(
    objective: Objective, delta: tf.Tensor, keep_non_finite: bool = False
) -> ValueAndGradient:
    """Evaluates `objective` and its gradient, whose non-finite entries are zeroed by default."""
    if hardware.is_cpu_graph():  # A tape ignores the gradient overrides of `use_cpu_kernels`.
        source = tf.identity(delta)  # `delta` may be a captured constant.
        value, aux = objective(source)
        (gradient,) = tf.gradients(value, source, unconnected_gradients="zero")
    else:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(delta)
            value, aux = objective(delta)
        gradient = tape.gradient(value, delta, unconnected_gradients="zero")
    gradient = tf.ensure_shape(gradient, delta.shape)
    if not keep_non_finite:
        gradient = tf.where(tf.math.is_finite(gradient), gradient, tf.zeros_like(gradient))
    return ValueAndGradient(delta, value, gradient, aux)


def run_loop(
    body: Callable[[tf.Tensor, Any], Any],
    state: Any,
    steps: int | tf.Tensor,
    should_stop: Callable[[Any], tf.Tensor] | None = None,
) -> Any:
    """Applies `body(t, state)` up to `steps` times inside the graph, with static shapes."""

    def should_continue(t: tf.Tensor, state: Any) -> tf.Tensor:
        return t < steps if should_stop is None else (t < steps) & ~should_stop(state)

    def run_iteration(t: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        ensure_shape = lambda new, old: tf.ensure_shape(new, old.shape)  # noqa: E731
        return t + 1, tf.nest.map_structure(ensure_shape, body(t, state), state)

    _, state = tf.while_loop(
        should_continue, run_iteration, (tf.constant(0), state), parallel_iterations=1
    )
    return tf.nest.map_structure(tf.stop_gradient, state)


def run_ascent(
    objective: Objective,
    start: tf.Tensor,
    steps: int | tf.Tensor,
    step_rule: StepRule,
    optimizer_state: Any = (),
    should_stop: Callable[[Any], tf.Tensor] | None = None,
) -> tuple[tf.Tensor, Any]:
    """Maximizes `objective` by `step_rule`, and returns the last δ and `optimizer_state`."""
    evaluate_objective = kernels.disable_inlining(
        lambda delta: compute_value_and_gradient(objective, delta)
    )
    return run_loop(
        lambda t, state: step_rule(t, evaluate_objective(state[0]), state[1]),
        (start, optimizer_state),
        steps,
        should_stop and (lambda state: should_stop(state[1])),
    )


def get_pgd_step_size(steps: int | tf.Tensor) -> tf.Tensor:
    """Returns max(1/4, 1.75 / steps), as a fraction of the radius."""
    return tf.maximum(0.25, 1.75 / tf.cast(steps, tf.float32))


def search_edits(
    loss: Callable[[tf.Tensor], tf.Tensor],
    region: L0Region,
    candidate_count: int | tf.Tensor,
    rng: StatelessRng,
) -> tf.Tensor:
    """Maximizes a per-example loss of the input greedily, one edit at a time. Returns δ.

    An edit is too large for the gradient to predict its effect, so each is the best of
    `candidate_count` evaluated ones. Every third is random; the gradient ranks the others.
    """

    def add_edit(edit_index: tf.Tensor, delta: tf.Tensor) -> tf.Tensor:
        current = compute_value_and_gradient(lambda d: (loss(region.x + d), ()), delta)
        best_values, gains = region.estimate_gains(current.gradient)
        edit_rng = rng.fold_in(edit_index)
        random_values = region.sample_values(edit_rng.fold_in("values"))
        random_scores = edit_rng.fold_in("features").uniform(delta.shape[1:])
        available_mask = region.editable_mask & ~region.expand_to_columns(delta != 0)
        available_mask &= tf.cast(edit_index, tf.float32) < region.radius

        def try_candidate(index: tf.Tensor, state: Any) -> Any:
            (best_loss, best_delta), untried_mask = state
            scores, values = (
                tf.where(index % 3 == 2, random, ranked)
                for random, ranked in ((random_scores, gains), (random_values, best_values))
            )
            selected_mask = region.select_best_feature(scores, untried_mask)
            candidate = delta + region.create_edits(selected_mask, values)
            candidate_loss = loss(region.x + candidate)
            best = rowwise.select_rows(
                candidate_loss > best_loss, (candidate_loss, candidate), (best_loss, best_delta)
            )
            return best, untried_mask & ~selected_mask

        start = (current.value, delta), available_mask
        (_, best_delta), _ = run_loop(try_candidate, start, candidate_count)
        return best_delta

    edit_count = tf.cast(tf.reduce_max(region.radius), tf.int32)
    return run_loop(add_edit, tf.zeros_like(region.x), edit_count)


def maximize_in_region(
    loss: Callable[[tf.Tensor], tf.Tensor],
    region: Region,
    start: tf.Tensor,
    steps: int | tf.Tensor,
    step_size: float | tf.Tensor = 1.0,
    rng: StatelessRng | None = None,
) -> tf.Tensor:
    """Maximizes a per-example loss of the input by the region's own step.

    On a ball this is PGD; under a Wasserstein penalty it is the dual's inner problem. Under L0 it
    is `search_edits` with 2 · `steps` + 2 candidates, which takes `rng` and ignores `start`.
    """
    if isinstance(region, L0Region):
        rng = rng or StatelessRng(tf.constant([0, 0]), tf.shape(region.x)[0])
        return search_edits(loss, region, 2 * steps + 2, rng)
    delta, _ = run_ascent(
        lambda delta: (loss(region.add_perturbation(delta)), ()),
        start,
        steps,
        lambda t, evaluation, _: (
            region.take_step(t, evaluation.delta, evaluation.gradient, step_size),
            (),
        ),
    )
    return delta
