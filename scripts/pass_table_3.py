"""PASS's Table 3: its Table 2, with VAT."""

from collections.abc import Sequence

import papers


def main(overrides: Sequence[str]) -> None:
    reports = papers.run_rows(papers.list_pass_rows(with_vat=True), overrides)
    papers.write_table("pass_table_3", reports, papers.PASS_COLUMNS)


if __name__ == "__main__":
    papers.run_program(main)
