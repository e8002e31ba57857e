import numpy as np
import pandas as pd
import pytest

from tfrobust import InputError
from tfrobust.data import DataOptions, load_splits
from tfrobust.experiments.options import ThreatOptions
from tfrobust.experiments.threat import fill_default_radius, resolve_threat

INDEX = np.arange(40)
ROWS = pd.DataFrame(
    {"size": INDEX / 7, "mass": INDEX**2 / 3, "town": np.array(["a", "b"])[INDEX % 2], "flat": 1}
)
MODALITY = load_splits(DataOptions(data=(ROWS, INDEX % 2))).modality
SIZE, MASS = (column.deviation for column in MODALITY.table.columns[:2])


def resolve_ball(**options):
    return resolve_threat(fill_default_radius(ThreatOptions(**options), None), MODALITY).ball


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"epsilon": 0.1}, [SIZE / 10, MASS / 10, 0, 0, 0]),
        ({"epsilon": "0.1", "frozen": "Mass"}, [SIZE / 10, 0, 0, 0, 0]),
        ({"epsilon": "0.1,mass=5"}, [SIZE / 10, 5, 0, 0, 0]),
        ({"epsilon": {"mass": 5, "flat": 1}, "frozen": ["size"]}, [0, 5, 0, 0, 1]),
        ({"epsilon": 0.1, "epsilon_unit": "raw"}, [0.1, 0.1, 0, 0, 0.1]),
        ({"epsilon": "0.1,mass=5", "epsilon_unit": "raw"}, [0.1, 5, 0, 0, 0.1]),
    ],
)
def test_the_radius_of_each_feature(options, expected):
    ball = resolve_ball(**options)
    np.testing.assert_allclose(ball.epsilon * ball.scale, expected)


def test_bounds_by_column():
    low, high, _ = resolve_ball(epsilon=1, bounds="0:,size=0:20").limits
    assert (low[:2].tolist(), high[:2].tolist()) == ([0, 0], [20, np.inf])


def test_a_mutable_column_without_a_radius_is_refused():
    with pytest.raises(InputError, match="no radius for size"):
        resolve_ball(epsilon="mass=5")
