"""The manual's examples run, and its reference agrees with the code."""

import importlib
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tfrobust
from tfrobust import cli
from tfrobust.cli import flags

ROOT = Path(__file__).parents[1]
PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: path.read_text("utf-8") for path in PATHS}
GROUPS = {name: importlib.import_module(f"tfrobust.cli.{name}").GROUPS for name in cli.COMMANDS}
PAGES_WITH_OWN_TESTS = ("auditing.md", "labeling.md", "masks_and_signals.md", "serving.md")
# Only the amount of work is overridden, so that a wrong flag in an example fails.
SHORT_FLAGS = {
    "train": "--steps=2 --attacks=none --examples=2 --certify_samples=20",
    "tune": "--steps=2 --attacks=fgsm --trials=2",
    "sweep": "--steps=2 --attacks=none --examples=2 --seed_count=1",
    "evaluate": "--examples=2 --attacks=fgsm --radii=",
}


def list_code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)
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


@pytest.mark.parametrize("page", [page for page in PAGES if list_commands(page)])
def test_the_commands_run(page, run_cli, write_user_files):
    for name, *arguments in list_commands(page):
        flags.parse_flags(name, GROUPS[name], arguments)
        status, _, stderr = run_cli(name, *arguments, *SHORT_FLAGS.get(name, "").split())
        assert status == 0, stderr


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
