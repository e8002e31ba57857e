"""The report's metrics for a rare class, and its text, page and table."""

import dataclasses
import html
import json

import numpy as np
import pandas as pd
import pytest

import tfrobust
from tfrobust import Linf
from tfrobust.evaluation import Diagnostic, Report
from tfrobust.evaluation.intervals import compute_interval
from tfrobust.reporting.examples import build_examples_table
from tfrobust.reporting.page import render_page
from tfrobust.reporting.spreadsheet import render_csv, write_csv
from tfrobust.reporting.text import format_headline, render_text

# 90 robust negatives; of 10 positives, 2 are robust, 7 are broken and 1 is misclassified.
X = np.float32([0.1] * 90 + [0.9] * 2 + [0.5321] * 7 + [0.2])[:, None]
LABELS = np.array(["normal"] * 90 + ["=fraud"] * 10)


def compute_logit(x):
    return x - 0.5


def evaluate_rows(attacks, rows=slice(None)):
    data, classes = (X[rows], LABELS[rows]), ["normal", "=fraud"]
    return tfrobust.evaluate(
        compute_logit, data, Linf(0.1), attacks, classes=classes, radii=(), gammas=()
    )


@pytest.fixture(scope="module")
def report():
    return evaluate_rows("quick")


def render_both(report):
    return render_text(report), html.unescape(render_page(report, "evaluate", {}, None, False))


def test_a_rare_class_makes_the_headline_balanced(report):
    assert (report.robust_accuracy, report.majority_class_rate) == (0.92, 0.9)
    assert report.headline == ("balanced_robust_accuracy", pytest.approx(0.6))
    for output in render_both(report):
        assert (
            "Balanced robust accuracy, the mean over the classes since one is rare, is 60.0%"
            in output
        )
        assert "majority class scores 90.0%, or 50.0% balanced" in output
    assert evaluate_rows("quick", slice(80, None)).headline == ("robust_accuracy", 0.6)


def test_the_balanced_interval_has_its_coverage():
    rates, counts = np.array([0.95, 0.3]), np.array([500, 15])
    samples = np.random.default_rng(0).binomial(counts, rates, (400, 2))
    low, high = np.transpose([compute_interval(successes, counts) for successes in samples])
    assert np.mean((low <= rates.mean()) & (rates.mean() <= high)) >= 0.95
    assert np.mean(high - low) < 0.27


def test_the_headline_sentence_names_a_failure_and_a_list_of_attacks(report):
    assert "TRUSTED" not in format_headline(report.with_diagnostics(Diagnostic("A remark.")))
    untrusted = report.with_diagnostics(Diagnostic("A remark."), Diagnostic("A leak.", True))
    assert untrusted.warnings == ["A leak.", "A remark."]
    assert all("NOT TRUSTED: Balanced" in output for output in render_both(untrusted))
    assert "under fgsm alone" in format_headline(evaluate_rows("fgsm"))


def test_the_split_and_the_excluded_examples_are_stated(report):
    for output in render_both(dataclasses.replace(report, split="val", excluded_examples=455)):
        assert "Scored split: val. Excluded as training examples or copies: 455." in output


def test_the_page_has_no_absolute_path(report):
    flags = {"data": "/home/Jane Doe/rows.csv", "epsilon": "8/255", "model": r"C:\Jane\m.keras"}
    message = "Skipped '/home/Jane Doe/pool/a.png' and /srv/Jane/b.png, at 8/255 and 1 / 2."
    page = render_page(report.with_diagnostics(Diagnostic(message)), "evaluate", flags, None, False)
    assert "Jane" not in page
    for expected in ("--data=rows.csv", "--epsilon=8/255", "and b.png, at 8/255 and 1 / 2."):
        assert expected in page


@pytest.mark.parametrize("show_examples", [False, True])
def test_the_page_holds_inputs_only_on_request(report, show_examples):
    page = render_page(report, "evaluate", {}, ["<amount>"], show_examples)
    assert ("0.5321" in page, "&lt;amount&gt;" in page) == (show_examples, show_examples)


def test_the_examples_table(report):
    lines = render_csv(build_examples_table(report, np.arange(1, 101))).splitlines()
    assert [lines[k] for k in (0, 1, 91, 93, 100)] == [
        "input,label,prediction,robust,verified",
        "1,normal,normal,1,0",
        "91,'=fraud,'=fraud,1,0",
        "93,'=fraud,'=fraud,0,0",
        "100,'=fraud,normal,0,0",
    ]
    assert build_examples_table(evaluate_rows("none"), np.arange(100)).robust.isna().all()


@pytest.mark.parametrize(
    ("name", "expected"), [("a", b"c\na\n"), ("é", b"\xef\xbb\xbfc\n\xc3\xa9\n")]
)
def test_only_a_non_ascii_csv_has_a_byte_order_mark(name, expected, tmp_path):
    write_csv(tmp_path / "table.csv", pd.DataFrame({"c": [name]}))
    assert (tmp_path / "table.csv").read_bytes() == expected


REPORT_0_1_0 = {
    "format_version": 1,
    "clean_accuracy": 0.99,
    "robust_accuracy": 0.92,
    "stability": 0.93,
    "defence_success_rate": 0.929,
    "examples": 100,
    "trusted": False,
    "warnings": ["A failure.", "A remark."],
    "intervals": {"robust_accuracy": [0.848, 0.965]},
    "decomposition": {
        "robust_error": 0.08,
        "instability": 0.07,
        "clean_error": 0.01,
        "bound": 0.08,
    },
    "suite": "quick",
    "suite_title": "tfrobust's quick suite",
    "attacks": [],
    "classes": [
        {"name": "a", "examples": 90, "predicted": 91, "clean_accuracy": 1, "robust_accuracy": 1},
        {
            "name": "b",
            "examples": 10,
            "predicted": 9,
            "clean_accuracy": 0.9,
            "robust_accuracy": 0.2,
        },
    ],
    "radius_curve": [{"radius": 0.0, "accuracy": 0.99}],
    "wasserstein": [],
    "threat": {"norm": "linf", "epsilon": 0.1, "bounds": [0.0, 1.0], "scale": 1.0},
    "seed": 0,
    "seconds": 1.0,
    "versions": {"tfrobust": "0.1.0"},
    "certified": None,
    "training": None,
}


def test_a_report_of_the_first_release_loads_with_all_its_keys(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(REPORT_0_1_0))
    report = Report.load(tmp_path / "report.json")
    content = report.to_dict()
    assert content["intervals"].pop("balanced_robust_accuracy")[0] < report.headline[1] == 0.6
    assert content["intervals"].pop("balanced_clean_accuracy")[0] < report.balanced_clean_accuracy
    assert {key: content[key] for key in REPORT_0_1_0} == REPORT_0_1_0
    assert all("NOT TRUSTED" in output for output in render_both(report))
