"""`tfrobust evaluate`."""

from collections.abc import Sequence

from tfrobust.cli import flags, gate
from tfrobust.commands.evaluate import EvaluateOptions, evaluate_file

GROUPS = flags.group_flags(EvaluateOptions, gate.GateOptions)


def main(arguments: Sequence[str]) -> int:
    return gate.run_gated(evaluate_file, flags.parse_flags("evaluate", GROUPS, arguments))
