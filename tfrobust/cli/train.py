"""`tfrobust train`."""

from collections.abc import Sequence

from tfrobust.cli import exit_status, flags
from tfrobust.commands.train import TrainOptions, train

GROUPS = flags.group_flags(TrainOptions, exit_status.ExitStatusOptions)


def main(arguments: Sequence[str]) -> int:
    return exit_status.run_with_threshold(train, flags.parse_flags("train", GROUPS, arguments))
