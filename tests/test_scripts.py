"""The programs for the papers' tables and figures, at the smallest scale."""

import subprocess
import sys
from pathlib import Path

import pandas as pd

SCRIPTS = Path(__file__).parents[1] / "scripts"
SMALL = SCRIPTS.parent / "flags/small"
TINY = "--data=digits --labels=50 --network=mlp --steps=2 --examples=8 --seeds=1 --radii=0.05"
# One interpreter serves all programs, as each would take seconds to start.
DRIVER = """
import runpy, sys
from tfrobust.evaluation import checks, verification
checks.run_checks = lambda *_: []  # As the fixtures skip_checks and skip_verification do.
verification.verify_predictions = lambda *_: verification.Verification()
scripts, *lines = sys.argv[1:]
sys.path.insert(0, scripts)
for line in lines:
    sys.argv = line.split()
    try:
        runpy.run_path(f"{scripts}/{sys.argv[0]}.py", run_name="__main__")
    except SystemExit as end:
        assert not end.code, line
"""


def test_each_program_writes_its_table_and_they_share_runs(tmp_path):
    programs = {
        "pass_table_1": "--rows=PASS --attacks=fgsm,pgd-2",
        "pass_table_2": f"--flagfile={SMALL}/pass_fashion_mnist.cfg --rows=5k.*0.3 --attacks=fgsm",
        "pass_table_3": f"--flagfile={SMALL}/pass_fashion_mnist.cfg --rows=5k.*0.3 --attacks=fgsm",
        "ssdrl_table_2": "--rows=PL --attacks=fgsm --attack_gammas=2,0.5",
        "ssdrl_figure_1": "--rows=PL --attacks=fgsm --attack_gammas=2,0.5",
        "ssdrl_figure_2": "--rows=PL --attacks=fgsm --attack_gammas=2,0.5",
        "ssdrl_lambda": f"--flagfile={SMALL}/ssdrl_digits.cfg --rows=inf --attacks=fgsm",
    }
    lines = [f"{name} {own} {TINY} --out=out --batch_share=0.2" for name, own in programs.items()]
    subprocess.run([sys.executable, "-c", DRIVER, SCRIPTS, *lines], cwd=tmp_path, check=True)

    tables = {name: pd.read_csv(tmp_path / f"out/{name}.csv", index_col=0) for name in programs}
    assert list(tables["pass_table_1"].index) == ["PASS, held out", "PASS, in the pool"]
    assert list(tables["pass_table_1"].columns) == ["clean", "fgsm", "pgd-2"]
    assert tables["pass_table_2"].equals(tables["pass_table_3"])
    assert list(tables["ssdrl_figure_1"].columns) == ["0.5", "2"]
    assert tables["ssdrl_figure_2"]["0"]["PL"] == tables["ssdrl_table_2"]["error"]["PL"]
    assert (tmp_path / "out/ssdrl_figure_2.png").stat().st_size > 5000
    assert len(list(tmp_path.glob("out/**/report.json"))) == 4
    shrunk = (tmp_path / "out/pass/pass_5k_0.3/seed-0/flags.cfg").read_text()
    assert "--labeled_batch=5\n--unlabeled_batch=45\n" in shrunk
