"""PASS's Table 2: PGD training, and PASS at three values of λ, on 5,000 and 10,000 labels."""

from collections.abc import Sequence

import papers


def main(overrides: Sequence[str]) -> None:
    reports = papers.run_rows(papers.list_pass_rows(with_vat=False), overrides)
    papers.write_table("pass_table_2", reports, papers.PASS_COLUMNS)


if __name__ == "__main__":
    papers.run_program(main)
