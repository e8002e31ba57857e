import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust import InputError, evaluate
from tfrobust.threats import L0, L2, Linf, Wasserstein, ascent
from tfrobust.utils.rng import StatelessRng

ROW_COUNT = 64
INTEGER = np.array([True, True, True, False])
CONSTRAINTS = {
    "bounds": (0, 6),
    "scale": np.array([1, 2, 0.7, 1]),
    "integer": INTEGER,
    "increase_only": np.arange(4) == 1,
    "decrease_only": np.arange(4) == 3,
}
# An integer, an increasing number and its mark, three categories, and a frozen number.
EDIT_OPTIONS = {
    "bounds": ([0, -1, 0, 0, 0, 0, -np.inf], [4.5, 2, 1, 1, 1, 1, np.inf]),
    "scale": [1, 1, 0, 1, 1, 1, 0],
    "integer": np.arange(7) == 0,
    "increase_only": np.arange(7) == 1,
    "missing_marks": np.arange(7) == 2,
    "categories": [-1, -1, -1, 3, 3, 3, -1],
}


def create_rng(seed=0):
    return StatelessRng(tf.constant([seed, 0]), ROW_COUNT)


def create_counts():
    return np.random.default_rng(0).integers(0, 7, (ROW_COUNT, 4)).astype(np.float32)


def create_mixed_rows():
    """Some rows lie outside the bounds, and some lack the number or the category."""
    rng = np.random.default_rng(0)
    is_missing = rng.random(ROW_COUNT) < 0.3
    numbers = np.where(is_missing, 0.5, rng.uniform(-2, 3, ROW_COUNT))
    one_hot = np.eye(4)[rng.integers(4, size=ROW_COUNT), :3]
    columns = [rng.integers(0, 7, ROW_COUNT), numbers, is_missing, one_hot, rng.random(ROW_COUNT)]
    return np.column_stack(columns).astype(np.float32)


def maximize_linear_loss(threat, x, steps):
    """Returns the perturbed rows, and each row's own weights."""
    weights = np.random.default_rng(1).normal(size=x.shape).astype(np.float32)

    @tf.function(autograph=False)
    def run_ascent():
        region = threat.create_region(tf.constant(x))
        start = region.sample_start(create_rng())
        delta = ascent.maximize_in_region(
            lambda x: tf.reduce_sum(weights * x, 1), region, start, steps, 0.25
        )
        return region.apply_perturbation(delta)

    return run_ascent().numpy(), weights


def test_small_steps_reach_the_exact_worst_case_of_integer_and_one_sided_features():
    threat, x = Linf(1.6, **CONSTRAINTS), create_counts()
    x_adv, weights = maximize_linear_loss(threat, x, 10)
    expected = np.clip(x + np.where(weights > 0, [1, 3, 1, 0], [-1, 0, -1, -1.6]), 0, 6)
    np.testing.assert_allclose(x_adv, expected, atol=1e-6)
    assert threat.contains(x, x_adv, 1.6).all()


def test_the_evaluation_of_a_linear_model_equals_the_exact_worst_case():
    x, weights = create_counts(), np.array([1, -0.5, 0.7, 1.1])
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    network.set_weights([weights[:, None], np.array([-7.03])])
    labels = (x @ weights > 7.03).astype(int)
    is_raised = (weights > 0) != labels[:, None]
    worst = np.clip(x + np.where(is_raised, [1, 3, 1, 0], [-1, 0, -1, -1.6]), 0, 6)
    report = evaluate(
        network, (x, labels), Linf(1.6, **CONSTRAINTS), "pgd-10", self_check=False, radii=()
    )
    assert report.robust_accuracy == np.mean((worst @ weights > 7.03) == labels)


def test_l2_with_integers_is_valid_and_near_the_exact_worst_case():
    threat, x = L2(2.0, **CONSTRAINTS), create_counts()
    weights = np.random.default_rng(1).normal(size=x.shape).astype(np.float32)
    region = threat.create_region(tf.constant(x))

    @tf.function(autograph=False)
    def take_step(delta):
        return region.take_step(0, delta, weights * region.scale, 0.25), region.apply_perturbation(
            delta
        )

    delta, found_gains = region.sample_start(create_rng()), np.zeros(ROW_COUNT)
    for _ in range(40):
        delta, x_adv = take_step(delta)
        assert threat.contains(x, x_adv.numpy(), 2.0).all()
        found_gains = np.maximum(found_gains, (weights * (x_adv.numpy() - x)).sum(1))
    best_gains = np.zeros(ROW_COUNT)
    for change in itertools.product(range(-2, 3), range(5), range(-1, 2)):
        remainder = 4 - np.sum((change / CONSTRAINTS["scale"][:3]) ** 2)
        if remainder >= 0:
            changes = np.clip(x + np.append(change, -(remainder**0.5)), 0, 6) - x
            gains = (weights * changes)[:, :3].sum(1) + np.maximum(weights * changes, 0)[:, 3]
            best_gains = np.maximum(best_gains, gains)
    assert found_gains.sum() > 0.97 * best_gains.sum()


def test_the_wasserstein_cost_is_that_of_the_rounded_change():
    region = Wasserstein(1.0, **CONSTRAINTS).create_region(tf.constant([[3.0, 3, 3, 3]]))
    delta = tf.constant([[1.4, 0.2, 0, -0.5]])
    np.testing.assert_array_equal(region.apply_perturbation(delta), [[4, 3, 3, 2.5]])
    np.testing.assert_allclose(region.compute_cost(delta), [1.25])


@pytest.mark.parametrize("change", [[0.5, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 0.1]])
def test_contains_refuses_a_fraction_or_the_wrong_direction(change):
    x = np.full((1, 4), 3, np.float32)
    assert not Linf(2, **CONSTRAINTS).contains(x, x + np.float32(change), 2)[0]


def test_a_ball_leaves_a_missing_value_unchanged():
    threat = Linf(1, bounds=None, scale=[1, 0], missing_marks=[False, True])
    x = np.array([[5, 0], [5, 1]], np.float32)
    region = threat.create_region(tf.constant(x))
    x_adv = region.apply_perturbation(region.project(tf.ones_like(x)))
    np.testing.assert_array_equal(x_adv, [[6, 0], [5, 1]])
    assert threat.contains(x, x + np.float32([1, 0]), 1).tolist() == [True, False]


def list_column_values(row):
    """Returns the extreme values of each mutable column of `EDIT_OPTIONS`, and its own."""
    lowest = -1 if row[2] else max(row[1], -1)
    numbers = [(lowest, 0), (2, 0)] if lowest <= 2 else []
    return [(row[0],), (0,), (4,)], [tuple(row[1:3]), *numbers], [row[3:6], *np.eye(4, 3)]


@pytest.mark.parametrize("edit_count", [1, 2])
def test_l0_finds_the_exact_worst_case_of_a_linear_loss(edit_count):
    threat, x = L0(edit_count, **EDIT_OPTIONS), create_mixed_rows()
    searched, weights = maximize_linear_loss(threat, x, 1)
    expected = []
    for row, row_weights in zip(x, weights, strict=True):
        candidates = itertools.product(*map(enumerate, list_column_values(row)))
        expected.append(
            max(
                np.concatenate([*(values for _, values in parts), row[6:]]) @ row_weights
                for parts in candidates
                if sum(index > 0 for index, _ in parts) <= edit_count
            )
        )
    region = threat.create_region(tf.constant(x))
    for x_adv in (searched, region.apply_perturbation(region.maximize_linear(weights)).numpy()):
        np.testing.assert_allclose((weights * x_adv).sum(1), expected, atol=1e-5)
        assert threat.contains(x, x_adv, edit_count).all()


def test_l0_starts_and_projections_are_valid_rows():
    threat, x = L0(2, **EDIT_OPTIONS), create_mixed_rows()
    region = threat.create_region(tf.constant(x))
    for seed in range(3):
        rng = create_rng(seed)
        for delta in (region.sample_start(rng), region.project(5 * rng.normal([7]))):
            x_adv = region.apply_perturbation(delta).numpy()
            assert threat.contains(x, x_adv, 2).all()
            assert threat.count_edits(x, x_adv).max() == 2


@pytest.mark.parametrize(("candidate_count", "expected_rate"), [(2, 0), (3, 0.45)])
def test_the_edit_search_finds_an_edit_that_the_gradient_hides(candidate_count, expected_rate):
    """The third candidate is random. It wins above 0.6, as 45% of `sample_values` are."""
    region = L0(1).create_region(tf.zeros((2000, 3)))
    delta = ascent.search_edits(
        lambda x: 0.1 * x[:, 0] + tf.nn.relu(x[:, 2] - 0.5),
        region,
        candidate_count,
        StatelessRng(tf.constant([0, 0]), 2000),
    )
    is_found = delta.numpy()[:, 2] > 0.6
    assert is_found.mean() == pytest.approx(expected_rate, abs=0.03)
    assert (delta.numpy()[~is_found] == [1, 0, 0]).all()


@pytest.mark.parametrize(
    "x_adv",
    [
        [1.5, 0.5, 1, 1, 0, 0, 7],  # a fraction
        [5, 0.5, 1, 1, 0, 0, 7],  # outside the bounds
        [1, 1.5, 1, 1, 0, 0, 7],  # a value that is still marked as missing
        [1, 0.5, 1, 1, 1, 0, 7],  # two categories
        [1, 0.5, 1, 1, 0, 0, 8],  # a frozen column
        [2, 0.5, 1, 0, 1, 0, 7],  # two edits
    ],
)
def test_l0_contains_only_valid_rows(x_adv):
    x = np.array([[1, 0.5, 1, 1, 0, 0, 7]], np.float32)
    assert not L0(1, **EDIT_OPTIONS).contains(x, np.array([x_adv], np.float32), 1)[0]


@pytest.mark.parametrize("threat", [Linf(1.6, **CONSTRAINTS), L0(1, **CONSTRAINTS)])
def test_a_repeated_region_is_the_region_of_the_repeated_rows(threat):
    x = tf.constant(create_counts()[:3])
    regions = threat.create_region(x).repeat(2), threat.create_region(tf.repeat(x, 2, 0))
    delta = np.random.default_rng(0).normal(0, 3, (6, 4)).astype(np.float32)
    np.testing.assert_array_equal(*(r.apply_perturbation(r.project(delta)) for r in regions))


@pytest.mark.parametrize(
    ("create_threat", "message"),
    [
        (lambda: L0(1, bounds=None), "finite bounds"),
        (lambda: L0(0.5), "an integer"),
        (lambda: L0(5), "at most 4"),
        (lambda: Linf(0.9, bounds=None, integer=True), "less than one integer step"),
        (lambda: Linf(1, integer=[0, 2]), "must be a boolean"),
    ],
)
def test_a_meaningless_threat_is_refused(create_threat, message):
    with pytest.raises(InputError, match=message):
        create_threat().validate_inputs(create_counts())
