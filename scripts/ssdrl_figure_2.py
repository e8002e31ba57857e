"""SSDRL's Figure 2: the error under projected gradient ascent, against the L2 radius."""

from collections.abc import Sequence

import papers


def main(overrides: Sequence[str]) -> None:
    papers.write_error_curves(
        "ssdrl_figure_2",
        papers.run_rows(papers.list_ssdrl_rows(), overrides),
        lambda report: {point["radius"]: point["accuracy"] for point in report.radius_curve},
        "L2 radius",
        "linear",
    )


if __name__ == "__main__":
    papers.run_program(main)
