"""The Square attack (Andriushchenko et al. 2020, arXiv 1912.00049)."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfrobust.attacks.apgd import Apgd
from tfrobust.attacks.base import Attack, Problem
from tfrobust.attacks.random_search import run_random_search
from tfrobust.threats.regions import BallRegion, LinfRegion
from tfrobust.utils import rowwise
from tfrobust.utils.rng import StatelessRng

MIN_IMAGE_SIDE = 5
_HALVING_QUERIES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


def _create_peak(height: int, width: int) -> np.ndarray:
    """Returns the sum of concentric rectangles of heights 1/k², with unit L2 norm."""
    rows, columns = np.ogrid[:height, :width]
    ring = np.maximum(abs(rows - height // 2), abs(columns - width // 2))
    heights = 1 / np.arange(1, max(height, width) // 2 + 2) ** 2
    peak = np.cumsum(heights[::-1])[::-1][ring]
    return peak / np.linalg.norm(peak)


def _create_dipole(side: int) -> np.ndarray:
    """Returns the paper's η: a positive peak above a negative one, with unit L2 norm."""
    if side == 1:
        return np.ones((1, 1))
    return np.concatenate(
        [_create_peak(side // 2, side), -_create_peak(side - side // 2, side)]
    ) / np.sqrt(2)


def _sample_window(
    x: tf.Tensor, side: tf.Tensor, rng: StatelessRng
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Samples a square for each image. Returns its mask, and pixel coordinates relative to it."""
    _, height, width, _ = x.shape
    position_counts = tf.cast(tf.stack([height, width]) - side + 1, tf.float32)
    corner = tf.cast(rng.uniform([2]) * position_counts, tf.int32)
    rows, columns = tf.range(height) - corner[:, :1], tf.range(width) - corner[:, 1:]
    row_weights, column_weights = (
        tf.cast((axis >= 0) & (axis < side), tf.float32) for axis in (rows, columns)
    )
    return (row_weights[:, :, None] @ column_weights[:, None, :])[..., None], rows, columns


def _compute_channel_norms(delta: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_sum(delta * delta, [1, 2], keepdims=True))


def _run_square_search(
    problem: Problem,
    start: tf.Tensor,
    sides: np.ndarray,
    get_phase: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Random search whose squares have the side `sides[get_phase(t)]` at query t."""
    region = problem.region
    sides = np.maximum(np.rint(sides).astype(np.int32), 1)
    if isinstance(region, LinfRegion):
        propose_delta = _propose_linf
    else:
        propose_delta, sides = _propose_l2, np.maximum(sides, 3) | 1
    sides = np.minimum(sides, min(region.x.shape[1:3]))
    return run_random_search(
        problem, start, lambda t, delta, rng: propose_delta(region, sides, get_phase(t), delta, rng)
    )


@dataclasses.dataclass(frozen=True)
class Square(Attack):
    """Random search over squares that start at a fraction `area` of the image and then shrink.

    With `rescales_schedule`, the paper's schedule for 10,000 queries is rescaled to `steps`.
    """

    area: float = 0.8
    rescales_schedule: bool = False

    uses_gradients = False
    makes_local_changes = True

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        region = problem.region
        _, height, width, _ = region.x.shape
        areas = self.area * height * width / 2.0 ** np.arange(len(_HALVING_QUERIES) + 1)

        def get_phase(t: tf.Tensor) -> tf.Tensor:
            query_index = t * 10_000 // problem.steps if self.rescales_schedule else t
            return tf.reduce_sum(tf.cast(query_index > _HALVING_QUERIES, tf.int32))

        sample_start = _sample_stripes if isinstance(region, LinfRegion) else _sample_tiles
        return _run_square_search(
            problem, sample_start(region, problem.rng.fold_in("start")), np.sqrt(areas), get_phase
        )


@dataclasses.dataclass(frozen=True)
class WarmStartSquare(Attack):
    """Targeted APGD, then Square with small squares from its result, to escape local maxima."""

    gradient_steps: int = 40

    makes_local_changes = True

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        gradient_problem = dataclasses.replace(
            problem, steps=tf.constant(self.gradient_steps), rng=problem.rng.fold_in("ascent")
        )
        sides = min(problem.region.x.shape[1:3]) / 28 * np.array([4, 3, 2, 1])
        return _run_square_search(
            problem,
            Apgd("margin").find_perturbation(gradient_problem),
            sides,
            lambda t: t * len(sides) // problem.steps,
        )


def _sample_stripes(region: BallRegion, rng: StatelessRng) -> tf.Tensor:
    return region.clip_to_bounds(region.radius * rng.signs([1, *region.x.shape[2:]]))


def _propose_linf(
    region: BallRegion, sides: np.ndarray, phase: tf.Tensor, delta: tf.Tensor, rng: StatelessRng
) -> tf.Tensor:
    """The L∞ update. As in AutoAttack, the square's position is the same for the whole batch."""
    shared_rng = dataclasses.replace(rng, size=1, indices=None)
    mask, _, _ = _sample_window(delta, tf.gather(sides, phase), shared_rng)
    value = region.radius * rng.fold_in("sign").signs([1, 1, delta.shape[-1]])
    return region.clip_to_bounds(delta * (1 - mask) + mask * value)


def _sample_tiles(region: BallRegion, rng: StatelessRng) -> tf.Tensor:
    _, height, width, channels = region.x.shape
    side = max(min(height, width) // 5, 1)
    row_count, column_count = height // side, width // side
    signs = rng.signs([row_count, 1, column_count, 1, channels])
    dipoles = signs * _create_dipole(side).astype(np.float32)[:, None, :, None]
    tiles = tf.reshape(dipoles, [-1, row_count * side, column_count * side, channels])
    top, left = height % side // 2, width % side // 2
    tiles = tf.pad(tiles, [(0, 0), (top, height % side - top), (left, width % side - left), (0, 0)])
    return region.clip_to_bounds(region.radius * rowwise.normalize_l2(tiles))


def _propose_l2(
    region: BallRegion, sides: np.ndarray, phase: tf.Tensor, delta: tf.Tensor, rng: StatelessRng
) -> tf.Tensor:
    """The L2 update: moves one square's squared norm, and the unused budget, to another square."""
    side, max_side = tf.gather(sides, phase), int(sides.max())
    shapes = [np.pad(_create_dipole(s), (0, max_side - s)).astype(np.float32) for s in sides]
    shape = tf.gather(np.stack(shapes), phase)
    destination_mask, rows, columns = _sample_window(delta, side, rng.fold_in("destination"))
    source_mask, _, _ = _sample_window(delta, side, rng.fold_in("source"))
    row_weights, column_weights = tf.one_hot(rows, max_side), tf.one_hot(columns, max_side)
    upright, transposed = (
        tf.einsum("bhi,ij,bwj->bhw", row_weights, s, column_weights)
        for s in (shape, tf.transpose(shape))
    )
    dipole = rowwise.select_rows(rng.fold_in("transpose").uniform() < 0.5, upright, transposed)[
        ..., None
    ]

    old = delta * destination_mask
    new = dipole * rng.fold_in("sign").signs([1, 1, delta.shape[-1]])
    new += tf.math.divide_no_nan(old, _compute_channel_norms(old))
    union_mask = tf.maximum(destination_mask, source_mask)
    unused = tf.maximum(
        region.radius**2 - rowwise.expand_like(rowwise.sum_features(delta**2), delta), 0.0
    )
    mass = tf.sqrt(unused / delta.shape[-1] + _compute_channel_norms(delta * union_mask) ** 2)
    proposal = delta * (1 - union_mask) + new * tf.math.divide_no_nan(
        mass, _compute_channel_norms(new)
    )
    return region.clip_to_bounds(region.radius * rowwise.normalize_l2(proposal))
