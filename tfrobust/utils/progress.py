"""Progress of long phases: a bar on a terminal, and whole lines in a log file."""

import os
import sys
import types

from tqdm import auto, std

WORKER_VARIABLE = "TFROBUST_WORKER"  # Set in the processes that `--workers` starts.
_LOG_SECONDS = 15


def _write_line(text: str) -> None:
    if text.strip():
        print(text.strip(), file=sys.stderr, flush=True)


def create_progress_bar(
    title: str, total: int, unit: str, is_visible: bool = True, initial: int = 0
) -> std.tqdm:
    """Returns a bar that appears only once its phase has taken a while."""
    options = {"desc": title, "total": total, "unit": unit, "initial": initial, "miniters": 1}
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    if is_interactive and WORKER_VARIABLE not in os.environ:
        return auto.tqdm(**options, disable=not is_visible, delay=0.5, leave=False)
    return std.tqdm(
        **options,
        disable=not is_visible,
        file=types.SimpleNamespace(write=_write_line),
        bar_format="{desc}: {n:,} of {total:,} {unit}s, {remaining} left{postfix}",
        delay=_LOG_SECONDS,
        mininterval=_LOG_SECONDS,
        maxinterval=_LOG_SECONDS,
        position=0,
        leave=False,
    )
