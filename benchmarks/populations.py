"""Populations with a known truth, each with a trait under which a test figure can mislead."""

import dataclasses
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

FRESH_COUNT = 4000


@dataclasses.dataclass(frozen=True)
class Population:
    """A user's data, and new examples from the population that the report speaks of.

    Attributes:
        options: The keywords of `tfrobust.train`.
        fresh: New inputs, and `fresh_labels` their classes.
        is_clean: Whether the data has no leak, so that its report must be trusted.
        edits: For an L0 threat on one column, that column's name and all its possible cells.
    """

    options: dict[str, Any]
    fresh: pd.DataFrame | np.ndarray
    fresh_labels: np.ndarray
    is_clean: bool = True
    edits: tuple[str, list[str]] | None = None


def _sample_rows(
    rng: np.random.Generator, row_count: int, positive_rate: float = 0.5, column_count: int = 5
) -> pd.DataFrame:
    """Two overlapping Gaussian classes."""
    y = rng.random(row_count) < positive_rate
    x = rng.normal(size=(row_count, column_count)) + y[:, None] * 2.2 / column_count**0.5
    return pd.DataFrame(x.round(4)).add_prefix("x").assign(label=np.where(y, "yes", "no"))


def _create_population(fresh: pd.DataFrame, is_clean: bool = True, **options: Any) -> Population:
    labels = fresh["label"].to_numpy(object)
    return Population({"epsilon": 0.15} | options, fresh.drop(columns="label"), labels, is_clean)


def create_independent(rng: np.random.Generator) -> Population:
    return _create_population(_sample_rows(rng, FRESH_COUNT), data=_sample_rows(rng, 800))


def create_few_labels(rng: np.random.Generator) -> Population:
    """The headline is the estimate from the pool."""
    data, pool = _sample_rows(rng, rng.integers(50, 250)), _sample_rows(rng, 6000)
    return _create_population(_sample_rows(rng, FRESH_COUNT), data=data, unlabeled=pool)


def create_shifted_pool(rng: np.random.Generator) -> Population:
    """The pool has other class frequencies than the labels, whose population is the truth."""
    data, pool = _sample_rows(rng, rng.integers(50, 250)), _sample_rows(rng, 6000, 0.1)
    return _create_population(_sample_rows(rng, FRESH_COUNT), data=data, unlabeled=pool)


def create_shifted_detector(rng: np.random.Generator) -> Population:
    """Balanced labels, and a pool with 2% of the attacked class."""
    return _create_population(
        _sample_rows(rng, 2 * FRESH_COUNT),
        data=_sample_rows(rng, 600),
        unlabeled=_sample_rows(rng, 6000, 0.02),
        attacked_class="yes",
        false_positive_rate=0.05,
    )


def create_rare_class(rng: np.random.Generator) -> Population:
    return _create_population(_sample_rows(rng, FRESH_COUNT), data=_sample_rows(rng, 1500, 0.08))


def create_groups(rng: np.random.Generator) -> Population:
    """Each subject has 2 to 14 nearly equal rows."""

    def sample_visits(subject_count: int, first_id: int) -> pd.DataFrame:
        subjects = _sample_rows(rng, subject_count, column_count=12)
        subjects["patient_id"] = first_id + subjects.index
        rows = subjects.loc[subjects.index.repeat(rng.integers(2, 15, subject_count))].copy()
        rows.iloc[:, :12] += rng.normal(0, 0.1, (len(rows), 12))
        return rows

    fresh = _sample_rows(rng, FRESH_COUNT, column_count=12)
    fresh.iloc[:, :12] += rng.normal(0, 0.1, (FRESH_COUNT, 12))
    return _create_population(fresh, data=sample_visits(200, 0), group_column="patient_id")


def create_recurring_rows(rng: np.random.Generator) -> Population:
    """Half of the rows are one of a few templates, whose labels no column predicts."""
    templates = rng.integers(-1, 3, (rng.integers(1, 20), 5)).astype(float)

    def sample_accounts(row_count: int) -> pd.DataFrame:
        rows, is_template = _sample_rows(rng, row_count), rng.random(row_count) < 0.5
        rows.iloc[is_template, :5] = rng.choice(templates, is_template.sum())
        return rows

    return _create_population(sample_accounts(FRESH_COUNT), data=sample_accounts(1500))


def create_rare_categories(rng: np.random.Generator) -> Population:
    """An edit can give a shop that training rarely or never saw, or none."""

    def sample_orders(row_count: int) -> pd.DataFrame:
        rows = _sample_rows(rng, row_count)
        shops = np.where(rows["label"] == "yes", rng.zipf(2.5, row_count), rng.zipf(1.3, row_count))
        return rows.assign(shop=[f"shop {shop % 30}" for shop in shops])

    options = {"data": sample_orders(1000), "norm": "l0", "epsilon": 1, "mutable_columns": "shop"}
    population = _create_population(sample_orders(FRESH_COUNT // 2), **options)
    cells = ["", "a new shop", *(f"shop {index}" for index in range(30))]
    return dataclasses.replace(population, edits=("shop", cells))


def create_gaps(rng: np.random.Generator) -> Population:
    """Cells are missing at a rate that depends on the class."""

    def sample_gaps(row_count: int) -> pd.DataFrame:
        rows = _sample_rows(rng, row_count)
        rates = np.where(rows["label"] == "yes", 0.5, 0.25)[:, None]
        rows.iloc[:, :5] = rows.iloc[:, :5].mask(rng.random((row_count, 5)) < rates)
        return rows

    return _create_population(sample_gaps(FRESH_COUNT), data=sample_gaps(1000))


def create_rounded_copies(rng: np.random.Generator) -> Population:
    """A third to two thirds of the test file are training rows, rounded."""
    data = _sample_rows(rng, 300, column_count=30)
    copies = data[: rng.integers(100, 300)].round(rng.integers(1, 4))
    test = pd.concat([copies, _sample_rows(rng, 150, column_count=30)]).sample(
        frac=1, random_state=rng
    )
    fresh = _sample_rows(rng, FRESH_COUNT, column_count=30)
    return _create_population(fresh, is_clean=False, data=data, test=test, epsilon=0.03)


def create_jpeg_copies(rng: np.random.Generator) -> Population:
    """The data has a second, compressed copy of half of its images."""

    def sample_images(image_count: int) -> tuple[np.ndarray, np.ndarray]:
        y = rng.integers(2, size=image_count)
        blocks = rng.normal(120, 35, (image_count, 6, 6)) + 12 * y[:, None, None]
        return np.kron(blocks.clip(0, 255), np.ones((1, 2, 2))).astype(np.uint8), y

    def compress_image(pixels: np.ndarray) -> np.ndarray:
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=85)
        return np.asarray(Image.open(buffer))

    (x, y), (fresh, fresh_labels) = sample_images(500), sample_images(FRESH_COUNT)
    data = (
        np.concatenate([x, [compress_image(pixels) for pixels in x[:250]]]),
        np.append(y, y[:250]),
    )
    options = {"data": data, "epsilon": "1/255", "method": "pgd", "network": "mlp", "crop": 0.0}
    return Population(options | {"flip": False}, fresh, fresh_labels.astype(str), is_clean=False)


KINDS: dict[str, Callable[[np.random.Generator], Population]] = {
    name.removeprefix("create_"): function
    for name, function in list(globals().items())
    if name.startswith("create_")
}
