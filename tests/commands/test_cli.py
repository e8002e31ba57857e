"""Flags, help, exit statuses and the process's environment."""

import inspect
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

import tfrobust
from tfrobust import cli, methods
from tfrobust.cli import flag_table, flags
from tfrobust.experiments.options import MethodOptions
from tfrobust.utils.fields import get_option_specs

FUNCTIONS = {
    "train": tfrobust.train,
    "evaluate": tfrobust.runs.evaluate_file,
    "predict": tfrobust.predict,
    "suggest": tfrobust.suggest_examples,
    "tune": tfrobust.tune,
    "sweep": tfrobust.run_sweep,
    "export": tfrobust.export_model,
}


def test_help_and_bad_flags_are_answered_without_tensorflow():
    script = """
import contextlib, sys
from tfrobust import cli
for line in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        cli.run_command(line.split())
assert not {"tensorflow", "keras", "pandas"} & sys.modules.keys()
"""
    lines = ["--help", "tune --help", "train --epsilom=1", "train --steps=0", "train --data=a.csv"]
    result = subprocess.run(
        [sys.executable, "-c", script, *lines, "predict --model=a.keras"],
        check=True,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONUTF8": "1"},
    )
    assert "evaluate" in result.stdout
    assert "--workers=1" in result.stdout
    for message in ("'epsilon'", "at least 1", "directory a.csv", "model file a.keras"):
        assert message in result.stderr


def test_the_flag_table_is_current():
    expected = flag_table.render_table(cli.COMMANDS)
    assert flag_table.PATH.read_text("utf-8") == expected, "Run scripts/write_flag_table.py."


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_each_command_lists_its_flags(name, run_cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli(f"{name} --help")
    listed_flags = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.M))
    assert set(inspect.signature(FUNCTIONS[name]).parameters) - {"custom_options"} <= listed_flags


@pytest.mark.parametrize("command", ["train", "tune", "predict", "evaluate"])
def test_each_keyword_is_typed_and_documented(command):
    function = FUNCTIONS[command]
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("custom_options", None)
    assert {"data", "epsilon", "attacks"} <= parameters.keys()
    groups = flag_table.load_groups(command)
    flag_names = {name for group in groups.values() for name in group}
    assert set(parameters) == flag_names - {"out", "min_robust_accuracy"}
    for name, parameter in parameters.items():
        assert typing.Any not in (parameter.annotation, *typing.get_args(parameter.annotation))
        assert re.search(rf"\n    {name}: \S+ \S+", function.__doc__), name


def test_method_keywords_match_the_built_in_methods():
    kinds = {
        name: spec.kind
        for method in methods.METHODS.values()
        for name, spec in methods.get_method_options(method).items()
    }
    assert {name: spec.kind for name, spec in get_option_specs(MethodOptions).items()} == kinds


def test_an_unknown_keyword_is_refused_with_a_suggestion():
    for function in (tfrobust.train, tfrobust.predict):
        with pytest.raises(tfrobust.InputError, match="Did you mean 'epsilon'"):
            function(epsilom=0.1)


def test_flagfiles_are_utf8_nest_by_relative_path_and_lose_to_typed_flags(tmp_path):
    (tmp_path / "base.cfg").write_text("--steps=5\n--seed=1\n--label_column=größe", "utf-8-sig")
    (tmp_path / "run.cfg").write_text("# λ\n--flagfile=base.cfg\r\n--seed=2\n", "utf-8")
    arguments = ["--steps=7", "--flagfile", str(tmp_path / "run.cfg")]
    parsed = flags.parse_flags("train", arguments)
    assert parsed == {"steps": 7, "seed": 2, "label_column": "größe"}
    (tmp_path / "base.cfg").write_text("--flagfile=run.cfg")
    with pytest.raises(tfrobust.InputError, match="includes itself"):
        flags.parse_flags("train", arguments)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train --epsilom=1", "Did you mean 'epsilon'"),
        ("train --epsilon=8", "8/255"),
        ("train --epsilon=nan", "8/255"),
        ("train --bounds=0:255", "customary radius"),
        ("train --data=pixels.npz --bounds=0:255 --epsilon=8/255", "epsilon=8"),
        ("train --method=pgd --gamma=1", "not an option of --method=pgd"),
        ("train --method=pass --teacher_steps=5", "a method with a teacher"),
        ("train --method=fast_ssdrl --top_k=11", "10 classes"),
        ("train --method=vat --precision=bfloat16", "float32"),
        ("train --method=missing_module:Mart", "missing_module"),
        ("train --teacher=consistence", "Did you mean 'consistency'"),
        ("train --steps=1.5", "an integer"),
        ("train --labels=5", "10 classes"),
        ("train --examples=some", "--examples"),
        ("train --jit_compile=maybe", "auto, true or false"),
        ("train --network=wrn-27-2", "6n + 4"),
        ("train --network=three.keras", "has 3 classes"),
        ("train --network=wide.keras", "(8, 8, 3)"),
        ("train --data=nowhere.npz --epsilon=0.1", "nowhere.npz"),
        ("train --data=three.keras", "--epsilon"),
        ("train --attacks=pdg-7", "unknown"),
        ("train --radii=8", "8/255"),
        ("train --frozen=age", "tables only"),
        ("train --flagfile=none.cfg", "none.cfg"),
        ("train --run_dir=three.keras/run", "Cannot write"),
        ("evaluate", "--model"),
        ("evaluate --model=three.keras", "lacks the class"),
        ("predict --model=three.keras --data=digits --out=wide.keras", "choose another --out"),
        ("tune --method=pgd", "nothing left to search"),
    ],
)
def test_bad_input_exits_with_2_before_anything_is_written(
    line, message, run_cli, build_test_network, digits
):
    if ".keras" in line:
        build_test_network(classes=3).save("three.keras")
        build_test_network(shape=(8, 8, 3)).save("wide.keras")
    np.savez("pixels.npz", x_train=np.uint8(255 * digits[0][:99]), y_train=digits[1][:99])
    status, _, stderr = run_cli(line)
    assert (status, Path("runs").exists()) == (2, False)
    assert message in stderr
    assert len(stderr.splitlines()) <= 4


def test_predictions_are_replaced_until_a_cell_is_corrected(run_cli, build_test_network, digits):
    build_test_network().save("model.keras")
    line = "predict --model=model.keras --data=x.npy --out=predictions.csv"
    for count in (2, 3):
        np.save("x.npy", digits[0][:count])
        assert run_cli(line)[0] == 0
    path = Path("predictions.csv")
    path.write_text(corrected := path.read_text().replace("\n3,", "\n4,"))
    status, _, stderr = run_cli(line)
    assert (status, path.read_text()) == (2, corrected)
    assert "predictions.csv exists" in stderr


def test_the_command_sets_its_backend_encoding_and_sigterm_handler(tmp_path, trained_network):
    trained_network.save(tmp_path / "model.keras")
    script = """
import os, signal, sys
from tfrobust import cli
cli.configure_process()
assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
line = "evaluate --model=model.keras --examples=4 --attacks=none".split()
assert cli.run_command(line) == 0
from tfrobust import evaluation
evaluation.evaluate = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)
sys.exit(cli.run_command(line))
"""
    environment = os.environ | {"KERAS_BACKEND": "torch", "PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert "L∞".encode() in result.stdout, result.stderr
    assert result.returncode == 1
    assert b"The same command resumes" in result.stderr
