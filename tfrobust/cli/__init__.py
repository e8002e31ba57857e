"""The `tfrobust` command. TensorFlow is imported only once the flags are known to be valid."""

import atexit
import contextlib
import gc
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from tfrobust import __version__
from tfrobust.cli import flags
from tfrobust.cli.flags import COMMANDS
from tfrobust.utils.errors import InputError, RunError, suggest_name

# At Python's default of 700 new objects, the collector slows TensorFlow's import by seconds.
_GC_THRESHOLD = 200_000
_USAGE = "\n".join(
    [
        "Usage: tfrobust COMMAND [--flag=value ...] [--flagfile=FILE]\n",
        *(f"  {name:10}{summary}" for name, summary in COMMANDS.items()),
        "\n`tfrobust train` alone runs a demo. `tfrobust COMMAND --help` lists a command's flags.",
    ]
)


@contextlib.contextmanager
def _silence_native_logs() -> Iterator[None]:
    """TensorFlow's libraries write to standard error as they load, whatever the log level."""
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    stderr_copy = os.dup(2)
    with open(os.devnull, "w") as null_file:
        os.dup2(null_file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr_copy, 2)
        os.close(stderr_copy)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


def _dispatch_command(arguments: Sequence[str]) -> int:
    name, *arguments = arguments or ["--help"]
    if name in ("--help", "-h", "help", "--version"):
        print(f"tfrobust {__version__}" if name == "--version" else _USAGE)
        return 0
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. {suggest_name(name, COMMANDS)}")
    values = flags.parse_flags(name, arguments)
    flags.validate_paths(values)
    with _silence_native_logs():
        handlers = importlib.import_module("tfrobust.cli.handlers")
    getattr(handlers, f"run_{name}")(**values)
    return 0


def run_command(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    return run_reporting_errors(lambda: _dispatch_command(arguments))


def run_reporting_errors(command: Callable[[], int | None]) -> int:
    """Prints the package's log and errors to standard error, and returns the exit status."""
    logger, handler = logging.getLogger("tfrobust"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        return command() or 0
    except (InputError, RunError, OSError, MemoryError) as error:
        print(f"tfrobust: {str(error) or 'Out of memory.'}", file=sys.stderr)
        return 2 if isinstance(error, InputError | PermissionError) else 1
    except KeyboardInterrupt:
        print("\ntfrobust: Stopped. The same command resumes.", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def configure_process() -> None:
    """Applies the process-wide settings of the command, which a library call must not change."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # The interpreter's exit then collects nothing.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def main(*command: str) -> NoReturn:
    configure_process()
    sys.exit(run_command([*command, *sys.argv[1:]]))
