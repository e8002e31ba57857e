"""PASS's Table 1: each attack on test images that were in the pool, and on ones that were not."""

import types
from collections.abc import Sequence
from typing import Any

import papers

ROWS = {"PGD training": "pass/pgd_all", "PASS, held out": "pass/transductive"}


def _get_accuracy_by_attack(report: Any) -> dict[str, float]:
    return {a["name"]: a["robust_accuracy"] for a in report.attacks if a["alone"]}


def main(overrides: Sequence[str]) -> None:
    reports: dict[str, Any] = papers.run_rows(ROWS, overrides)
    if "PASS, held out" in reports:
        pooled = [report.training["transductive"] for report in reports["PASS, held out"]]
        reports["PASS, in the pool"] = [types.SimpleNamespace(**metrics) for metrics in pooled]
    columns: dict[str, Any] = {"clean": lambda report: report.clean_accuracy}
    for name in _get_accuracy_by_attack(next(iter(reports.values()))[0]):
        columns[name] = lambda report, name=name: _get_accuracy_by_attack(report)[name]
    papers.write_table("pass_table_1", reports, columns)


if __name__ == "__main__":
    papers.run_program(main)
