from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tfrobust import InputError, Report
from tfrobust.commands.train import TrainOptions
from tfrobust.experiments.grid import list_settings
from tfrobust.utils.fields import get_option_specs

SPECS = get_option_specs(TrainOptions)


def test_an_option_applies_to_the_methods_that_have_it():
    settings = list_settings("method=pass,pgd;unlabeled_weight=0.1,1/2", {"steps": 5}, SPECS)
    assert [setting.options for setting in settings] == [
        {"steps": 5, "method": "pass", "unlabeled_weight": 0.1},
        {"steps": 5, "method": "pass", "unlabeled_weight": 0.5},
        {"steps": 5, "method": "pgd"},
    ]
    assert settings[1].directory_name == "method=pass,unlabeled_weight=1_2"


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("", "must list values"),
        ("labels", "must list values"),
        ("lables=1,2", "Did you mean 'labels'"),
        ("seed=1,2", "--seed_count"),
        ("method=pgd;gamma=1,2", "No method of this sweep"),
    ],
)
def test_a_bad_grid_is_refused(grid, message):
    with pytest.raises(InputError, match=message):
        list_settings(grid, {}, SPECS)


@pytest.mark.usefixtures("skip_extra_attacks")
def test_a_sweep_pairs_runs_by_seed_resumes_and_can_be_extended(run_cli):
    line = "sweep --grid=method=supervised,pseudo_label --network=mlp --steps=5 --attacks=none"
    assert run_cli(f"{line} --seed_count=1 --run_dir=s")[0] == 0
    status, stdout, stderr = run_cli(f"{line} --seed_count=2 --run_dir=s")
    assert (status, stderr.count("finished")) == (0, 2)

    directories = [Path(f"s/method={name}") for name in ("supervised", "pseudo_label")]
    first, second = (
        np.array([Report.load(path / f"seed-{seed}/report.json").clean_accuracy for seed in (0, 1)])
        for path in directories
    )
    assert len({(path / "seed-1/split.csv").read_text() for path in directories}) == 1
    results = pd.read_csv("s/results.csv")
    assert list(results)[:3] == ["method", "clean_accuracy_mean", "clean_accuracy_std"]
    expected = [second.mean(), second.std(ddof=1), (second - first).std(ddof=1)]
    names = ["clean_accuracy_mean", "clean_accuracy_std", "clean_accuracy_difference_std"]
    assert list(results.loc[1, names]) == pytest.approx(expected, abs=1e-5)
    assert stdout == Path("s/results.md").read_text("utf-8")
    assert rf"pseudo\_label & {100 * second.mean():.1f} $\pm$" in Path("s/results.tex").read_text()
    assert Path("s/results.png").stat().st_size > 5000

    for name, flags in (
        ("s/results.tex", ""),
        (directories[1] / "seed-1/split.csv", "--overwrite"),
    ):
        Path(name).write_text("annotated")
        status, _, stderr = run_cli(f"{line} --seed_count=2 --run_dir=s {flags}")
        assert (status, Path(name).read_text()) == (2, "annotated")
        assert stderr.startswith(f"tfrobust: {name} exists")
        assert Path("s/results.csv").exists()
