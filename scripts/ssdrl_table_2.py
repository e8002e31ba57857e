"""SSDRL's Table 2: the error on clean test images."""

from collections.abc import Sequence

import papers


def main(overrides: Sequence[str]) -> None:
    reports = papers.run_rows(papers.list_ssdrl_rows(), overrides)
    papers.write_table(
        "ssdrl_table_2", reports, {"error": lambda report: 1 - report.clean_accuracy}
    )


if __name__ == "__main__":
    papers.run_program(main)
