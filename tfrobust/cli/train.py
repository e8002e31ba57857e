"""`tfrobust train`."""

from collections.abc import Sequence

from tfrobust.cli import flags, gate
from tfrobust.commands.train import TrainOptions, train

GROUPS = flags.group_flags(TrainOptions, gate.GateOptions)


def main(arguments: Sequence[str]) -> int:
    return gate.run_gated(train, flags.parse_flags("train", GROUPS, arguments))
