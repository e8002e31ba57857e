"""`run.json`: which run a directory holds, and which files that run owns."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from tfrobust import __version__, migrations
from tfrobust.utils import files
from tfrobust.utils.errors import InputError
from tfrobust.utils.outputs import INPUT_FLAGS

FORMAT_VERSION = 3  # From version 3 on, a manifest lists the digests of the run's files.
RECORD_NAME, FLAGFILE_NAME = "run.json", "flags.cfg"
EVENTS_PATTERN = "events.out.tfevents.*"
_DIGEST = "[0-9a-f]" * 32
CACHE_PATTERN = f"journal/{_DIGEST}.npz"


def get_stage_name(method_name: str) -> str:
    """Returns a file name for a method's only stage. `MODULE:CLASS` gives the class."""
    return re.findall(r"\w+", method_name)[-1]


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """A command with its resolved flags.

    Attributes:
        contents: Digests of the run's data, models and method.
        release: The version of tfrobust that started the run and chose its defaults.
    """

    command: str
    flags: Mapping[str, str]
    contents: Mapping[str, str]
    release: str = __version__
    format_version: int = FORMAT_VERSION

    @classmethod
    def load(cls, directory: Path) -> "RunRecord | None":
        path = directory / RECORD_NAME
        if not path.exists():
            return None
        try:
            content = files.parse_versioned_json(path.read_bytes(), FORMAT_VERSION, path)
            return cls(**migrations.upgrade_record(content))
        except (KeyError, TypeError):
            raise InputError(f"{path} is damaged, or tfrobust did not write it.") from None

    @property
    def has_manifest(self) -> bool:
        return self.format_version >= 3

    def save(self, directory: Path) -> None:
        files.write_json(directory / RECORD_NAME, dataclasses.asdict(self))

    def list_differences(self, other: "RunRecord") -> list[str]:
        """Describes how `other` differs from this stored run."""
        if self.command != other.command:
            return [f"it was made by `tfrobust {self.command}`"]
        differences = [
            f"the {name} changed"
            for name, digest in other.contents.items()
            if not migrations.is_same_digest(self.contents.get(name), digest)
        ]
        # Inputs are compared by their digests, so that their files may move.
        names = {*self.flags, *other.flags} - set(INPUT_FLAGS)
        names -= migrations.list_ineffective_flags(self.command, self.format_version)
        for name in sorted(names):
            before, after = (record.flags.get(name, "not set") for record in (self, other))
            if before != after:
                differences.append(f"--{name} was {before} and is {after}")
        return differences

    def list_output_patterns(self) -> list[str]:
        """Returns glob patterns for every file that this run writes.

        The first is written last and deleted first, so it marks a finished run.
        """
        is_current = self.format_version > 1
        stages = ["teacher", "plain_teacher", "student", "baseline"]
        stages.append(get_stage_name(self.flags.get("method", "none")))
        training = [f"checkpoints/{stage}.npz" for stage in stages]
        training += [f"tensorboard/{stage}/{EVENTS_PATTERN}" for stage in [*stages, "evaluation"]]
        training += ["teacher.keras", "teacher.npz", f"features/{_DIGEST}.npy"] * is_current
        evaluation = ["report.json", "report.html", CACHE_PATTERN]
        evaluation += ["examples.csv", "adversarial.csv"] * is_current
        evaluation += ["adversarial.npz"] * (self.flags.get("save_adversarial") == "true")
        trial = [*training, "result.json", f"hparams/{EVENTS_PATTERN}"]
        search = [f"trials/{'[0-9a-f]' * 8}/{pattern}" for pattern in trial]
        patterns = {
            "evaluate": [*evaluation, f"tensorboard/evaluation/{EVENTS_PATTERN}"],
            "train": [*evaluation, *training, "model.keras", *["split.csv"] * is_current],
            "sweep": ["results.csv", "results.md", "results.tex", "results.png"],
            "tune": ["best.cfg", "trials.csv", "search.png", *search, *training],
        }
        return [*patterns.get(self.command, []), FLAGFILE_NAME, RECORD_NAME]
