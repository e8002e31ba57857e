"""The effect of SSDRL's λ on the error, from optimistic to pessimistic."""

from collections.abc import Sequence

import papers


def main(overrides: Sequence[str]) -> None:
    rows = {
        f"λ = {value}": f"ssdrl/{papers.EXPERIMENT.value}/ssdrl --softmin_lambda={value}"
        for value in ("-inf", -10, -1, -0.1, 0, 1)
    }
    columns: dict[str, papers.Metric] = {
        "clean error": lambda report: 1 - report.clean_accuracy,
        "error under attack": lambda report: 1 - report.robust_accuracy,
    }
    papers.write_table("ssdrl_lambda", papers.run_rows(rows, overrides), columns)


if __name__ == "__main__":
    papers.run_program(main)
