"""Each flagfile resolves as written: only its data and label count are replaced."""

import functools
from pathlib import Path

import numpy as np
import pytest

from tfrobust import methods, networks
from tfrobust.cli import flags
from tfrobust.commands.train import TrainOptions
from tfrobust.experiments.evaluation import validate_report_options
from tfrobust.experiments.plan import resolve_plan

FLAGS = Path(__file__).parents[2] / "flags"
PATHS = [path for path in sorted(FLAGS.rglob("*.cfg")) if path.stem != "base"]
NAMES = [path.relative_to(FLAGS).as_posix() for path in PATHS if path.parent.name != "small"]
BUILD = networks.build
RNG = np.random.default_rng(0)
DATA = RNG.integers(256, size=(60, 12, 12, 1), dtype=np.uint8), np.arange(60) % 10


def parse_flagfile(name):
    return flags.parse_flags("train", [f"--flagfile={FLAGS / name}"])


@functools.cache
def build_network(name, preprocessing):
    return BUILD(name, np.float32(DATA[0] / 255), 10, preprocessing)


@pytest.mark.parametrize("name", NAMES)
def test_each_flagfile_resolves_to_its_own_values(name, monkeypatch):
    monkeypatch.setattr(networks, "build", lambda name, _, __, kind, ___: build_network(name, kind))
    values = parse_flagfile(name)
    options = TrainOptions(**values | {"data": DATA, "labels": 20})
    plan = resolve_plan(options)
    validate_report_options(options, plan.threat)
    assert isinstance(plan.create_method(), methods.Method)
    for flag in values.keys() & plan.config.flags.keys() - {"decay_at"}:
        assert plan.config.flags[flag] == str(values[flag]).lower()


def test_overrides_and_base_files_give_the_papers_settings():
    expected = {"unlabeled_weight": 0.2, "labels": 10_000, "labeled_batch": 50, "steps": 30_000}
    assert expected.items() <= parse_flagfile("pass/pass_10k_0.2.cfg").items()
    expected = {"gamma": 0.2, "norm": "l2", "preprocessing": "signed", "steps": 50_000}
    assert expected.items() <= parse_flagfile("ssdrl/mnist/fast_ssdrl_1.cfg").items()
