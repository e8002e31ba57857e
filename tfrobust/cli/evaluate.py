"""`tfrobust evaluate`."""

from collections.abc import Sequence

from tfrobust.cli import exit_status, flags
from tfrobust.commands.evaluate import EvaluateOptions, evaluate_file

GROUPS = flags.group_flags(EvaluateOptions, exit_status.ExitStatusOptions)


def main(arguments: Sequence[str]) -> int:
    return exit_status.run_with_threshold(
        evaluate_file, flags.parse_flags("evaluate", GROUPS, arguments)
    )
