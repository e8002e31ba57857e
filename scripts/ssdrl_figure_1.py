"""SSDRL's Figure 1: the error under the Wasserstein attack, against its strength 1/γ."""

from collections.abc import Sequence

import papers


def main(overrides: Sequence[str]) -> None:
    papers.write_error_curves(
        "ssdrl_figure_1",
        papers.run_rows(papers.list_ssdrl_rows(), overrides),
        lambda report: {1 / point["gamma"]: point["accuracy"] for point in report.wasserstein},
        "1/γ of the attack",
        "log",
    )


if __name__ == "__main__":
    papers.run_program(main)
