"""Pretrained weights in the Hugging Face format, from that hub or from a directory."""

import contextlib
import json
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from tfrobust.utils.errors import InputError

_WEIGHTS_NAME, _INDEX_NAME = "model.safetensors", "model.safetensors.index.json"

logger = logging.getLogger(__name__)


def read_json(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the pretrained model's {path}: {error}.") from None


def list_weight_files(directory: Path) -> list[Path]:
    """Returns the one file of weights, or else the shards that the index names."""
    if (directory / _WEIGHTS_NAME).exists() or not (directory / _INDEX_NAME).exists():
        return [directory / _WEIGHTS_NAME]
    names = set(read_json(directory / _INDEX_NAME)["weight_map"].values())
    return sorted(directory / Path(name).name for name in names)


def read_weights(directory: Path, prefix: str = "") -> dict[str, np.ndarray]:
    """Returns float32 tensors, without the `prefix` that a classifier's checkpoint adds."""
    shards = map(safetensors.numpy.load_file, list_weight_files(directory))
    return {k.removeprefix(prefix): x.astype(np.float32) for s in shards for k, x in s.items()}


def find_model(
    flag: str, name: str, revision: str | None, validate_config: Callable[[str, Path], object]
) -> Path:
    """Returns the model's own directory, or that in the hub's cache, with what it lacks downloaded.

    Args:
        flag: The option whose value `name` is.
        name: A directory, or a model of the hub.
        revision: The pinned commit of a default model, whose name is never a directory.
        validate_config: Refuses an unsupported model, before the large download.
    """
    if revision is None and Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    import huggingface_hub  # Deferred: most commands never need it.

    terms = "Apache 2.0 licence" if revision else "its model card names its licence"
    logger.info(f"Loading the {flag} {name} ({terms}).")
    try:
        directory = Path(
            huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
        ).parent
        validate_config(name, directory)
        for filename in ("preprocessor_config.json", _WEIGHTS_NAME, _INDEX_NAME):
            if not (directory / _WEIGHTS_NAME).exists():
                with contextlib.suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
                    # The directory's name is the commit hash.
                    huggingface_hub.hf_hub_download(name, filename, revision=directory.name)
        for path in list_weight_files(directory):
            huggingface_hub.hf_hub_download(name, path.name, revision=directory.name)
    except InputError:
        raise
    except Exception as error:  # The hub client's transport errors share no narrower base class.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The {flag} {name} is not a local path, is not cached, and cannot be downloaded: "
            f"{cause}\nPass --{flag}=none to work without a pretrained {flag}, or "
            f"--{flag}=DIRECTORY with a copy of the model."
        ) from error
    return directory
