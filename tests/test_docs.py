"""The manual's examples run, and its reference agrees with the code."""

import math
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tfrobust
from tfrobust import cli, evaluation
from tfrobust.cli import flag_table
from tfrobust.commands import sweep, train, tune
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.engine import Engine
from tfrobust.experiments.keywords import create_options
from tfrobust.experiments.plan import resolve_plan

ROOT = Path(__file__).parents[1]
PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: path.read_text("utf-8") for path in PATHS}
GROUPS = {name: flag_table.load_groups(name) for name in cli.COMMANDS}
PAGES_WITH_OWN_TESTS = ("auditing.md", "masks_and_signals.md", "serving.md")
# Other tests run the blocks that name these.
TESTED_ELSEWHERE = ("transformers", "spam.onnx")


def list_code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)
    blocks = [block for block in blocks if not any(name in block for name in TESTED_ELSEWHERE)]
    return [] if page in PAGES_WITH_OWN_TESTS else blocks


def list_commands(page):
    text = "".join(list_code_blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall("^tfrobust (.*)", text, re.M)]


@pytest.fixture
def write_user_files(tmp_path, digits, trained_network, monkeypatch):
    """Writes the files that the examples assume."""
    x, y = np.uint8(255 * digits[0]), digits[1]
    for index in range(120):
        directory = tmp_path / (f"photos/{y[index] % 2}" if index < 40 else "pool")
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[index, ..., 0]).save(directory / f"{index}.png")
    np.savez(tmp_path / "mnist.npz", x_train=x[99:], y_train=y[99:], x_test=x[:99], y_test=y[:99])
    trained_network.save(tmp_path / "any.keras")
    index = np.arange(300)
    rows = pd.DataFrame({"age": 20 + index % 25, "amount": np.cos(index), "items": index % 7})
    rows.to_csv(tmp_path / "new_rows.csv", index=False)
    rows.assign(kind=np.where(rows.amount > 0, "fraud", "ok")).to_csv(
        tmp_path / "rows.csv", index=False
    )
    flagfile = list_code_blocks("tutorial.md", "text")[0]
    (tmp_path / "phishing.cfg").write_text(flagfile, "utf-8")
    pages = rows.assign(
        **dict.fromkeys(re.findall("--frozen=(.*)", flagfile)[0].split(","), index % 3)
    )
    pages["status"] = np.where(rows.amount > 0, "phishing", "legitimate")
    pages[:260].to_csv(tmp_path / "phishing_train.csv", index=False)
    pages[260:].to_csv(tmp_path / "phishing_test.csv", index=False)
    (tmp_path / "my_methods.py").write_text(list_code_blocks("extending.md", "python")[0], "utf-8")
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("my_methods", None)


@pytest.fixture
def limit_work(skip_extra_attacks, set_trial_scores, monkeypatch):
    """Removes work after the flags are parsed and validated, so the commands run unmodified."""
    run_search, certify = tune.run_search, evaluation.certify

    def run_two_trials(objective, dimensions, defaults, tuner, trial_count, seed):
        run_search(objective, dimensions, defaults, tuner, 2, seed)

    def resolve_setting(options):
        resolve_plan(create_options(train.TrainOptions, **options))

    def certify_one_example(model, data, sigma, **options):
        x, labels = data
        return certify(model, (x[:1], labels[:1]), sigma, **options | {"samples": 2})

    set_trial_scores(lambda plan: 0.5)
    monkeypatch.setattr(tune, "run_search", run_two_trials)
    monkeypatch.setattr(sweep, "_train_setting", resolve_setting)
    monkeypatch.setattr(train, "_MIN_SERIOUS_STEPS", math.inf)  # An untrained model only guesses.
    monkeypatch.setattr(Engine, "run_attack", lambda self, round_, threat, batch, *_: batch[0])
    monkeypatch.setattr(AttackRunner, "_attack_batch", lambda self, round_, indices, *_: [])
    monkeypatch.setattr(evaluation, "certify", certify_one_example)


@pytest.mark.usefixtures("write_user_files", "limit_work")
@pytest.mark.parametrize("page", [page for page in PAGES if list_commands(page)])
def test_the_commands_run(page, run_cli):
    for name, *arguments in list_commands(page):
        status, _, stderr = run_cli(name, *arguments)
        assert status == 0, stderr
        if name == "suggest" and "--out=labels.csv" in arguments:
            rows = pd.read_csv("labels.csv")
            rows.assign(label=rows.index % 2).to_csv("labels.csv", index=False)


@pytest.mark.usefixtures("skip_extra_attacks")
@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page, "python")])
def test_the_python_examples_give_a_report(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in list_code_blocks(page, "python"):
        if not code.startswith("# my_methods.py"):
            namespace = {"__name__": "__main__"}
            exec(code, namespace)
            assert namespace["report"].clean_accuracy > 0.3


def test_the_reference_lists_every_flag_and_every_public_name():
    names = {flag for groups in GROUPS.values() for group in groups.values() for flag in group}
    assert names | {"flagfile", "help"} == set(re.findall(r"--(\w+)", PAGES["reference.md"]))
    assert all(f"`{name}" in PAGES["reference.md"] for name in tfrobust.__all__)


def test_every_link_leads_to_a_file():
    for path in PATHS:
        prose = re.sub("```.*?```", "", PAGES[path.name], flags=re.S)
        for target in re.findall(r"\]\((?!https:)([^)#]+)", prose):
            assert (path.parent / target).exists(), target
