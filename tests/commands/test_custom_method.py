"""The manual's own method, by flag, as a class and as an instance."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tfrobust

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8")
SOURCE = re.search(r"```python\n(# my_methods.py.*?)```", PAGE, re.S)[1]
SHORT = {"network": "mlp", "steps": 8, "attacks": "none", "attack_steps": 1}
FLAGS = [f"--{name}={value}" for name, value in SHORT.items()]

pytestmark = pytest.mark.usefixtures("skip_extra_attacks")


@pytest.fixture(autouse=True)
def write_module(tmp_path, monkeypatch):
    (tmp_path / "my_methods.py").write_text(SOURCE, "utf-8")
    monkeypatch.setattr(sys, "path", [*sys.path])
    importlib.invalidate_caches()
    yield
    sys.modules.pop("my_methods", None)


def test_flag_class_and_instance_train_alike_and_the_source_identifies_the_run(
    run_cli, load_weights
):
    assert run_cli("train --method=my_methods:Mart --kl_weight=3 --run_dir=flag", *FLAGS)[0] == 0
    assert "--method=my_methods:Mart\n" in Path("flag/flags.cfg").read_text("utf-8")
    assert "finished" in run_cli("train --flagfile=flag/flags.cfg --run_dir=flag")[2]
    mart = sys.modules["my_methods"].Mart
    report = tfrobust.train(method=mart, kl_weight=3.0, run_dir="class", **SHORT)
    tfrobust.train(method=mart(tfrobust.Linf(0.1), kl_weight=3.0), run_dir="instance", **SHORT)
    for run_directory in ("class", "instance"):
        np.testing.assert_array_equal(load_weights(run_directory), load_weights("flag"))
    assert report.training["stages"][0]["history"][-1]["loss/stability"] > 0

    with pytest.raises(tfrobust.InputError, match="The method's threat"):
        tfrobust.train(method=mart(tfrobust.Linf(0.1)), epsilon=0.2)
    assert "at least 0" in run_cli("train --method=my_methods:Mart --kl_weight=-1")[2]
    Path("my_methods.py").write_text(SOURCE.replace("1 - losses", "2.0 - losses"), "utf-8")
    status, _, stderr = run_cli("train --flagfile=flag/flags.cfg --run_dir=flag")
    assert status == 2
    assert "the method changed" in stderr


def test_its_fields_are_searched(run_cli):
    line = "tune --method=my_methods:Mart --trials=2 --run_dir=search"
    status, stdout, _ = run_cli(line, *FLAGS, "--attacks=fgsm")
    assert status == 0
    assert "kl_weight" in stdout
    assert "--kl_weight=" in Path("search/best.cfg").read_text("utf-8")
