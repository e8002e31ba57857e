"""`.keras` files, with extra archive members that Keras ignores, and legacy `.h5` files."""

import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from tfrobust import migrations
from tfrobust.networks import legacy_keras, model_code
from tfrobust.utils import files
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike

FORMAT_VERSION = 1
HDF5_SUFFIXES = (".h5", ".hdf5")
_METADATA_MEMBER, _INDEX_MEMBER = "tfrobust.json", "tfrobust_training_index.npz"
_OUTLIER_MEMBER = "tfrobust_outlier_detector.npz"
_PROVENANCE_ATTRIBUTE = "_tfrobust_provenance"


@dataclasses.dataclass(frozen=True, eq=False)
class Provenance:
    """What a file says about a model's training: JSON `metadata`, and two sets of arrays."""

    metadata: dict[str, Any]
    index_arrays: Mapping[str, np.ndarray]
    outlier_arrays: Mapping[str, np.ndarray]


def attach_provenance(model: keras.Model, provenance: Provenance | None) -> None:
    """Lets `evaluate` recognize the training examples of `model`. Keras does not save it."""
    setattr(model, _PROVENANCE_ATTRIBUTE, provenance)


def get_provenance(model: object) -> Provenance | None:
    return getattr(model, _PROVENANCE_ATTRIBUTE, None)


def save(
    network: keras.Model,
    path: PathLike,
    metadata: dict[str, Any],
    index_arrays: Mapping[str, np.ndarray] | None = None,
    outlier_arrays: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Writes a `.keras` file atomically.

    Args:
        network: The model.
        path: The file to write.
        metadata: JSON values, which `read_metadata` returns.
        index_arrays: The index by which training examples are recognized.
        outlier_arrays: The parameters of the outlier detector.
    """
    with files.write_atomically(Path(path)) as partial_path:
        network.save(partial_path)
        with zipfile.ZipFile(partial_path, "a") as archive:
            text = json.dumps({"format_version": FORMAT_VERSION, **metadata})
            archive.writestr(_METADATA_MEMBER, text)
            for name, arrays in ((_INDEX_MEMBER, index_arrays), (_OUTLIER_MEMBER, outlier_arrays)):
                if arrays:
                    with archive.open(name, "w", force_zip64=True) as member:
                        np.savez_compressed(member, allow_pickle=False, **arrays)


def _read_member(path: PathLike, name: str) -> bytes | None:
    """Returns a member of a `.keras` file, if it exists and its checksum is valid."""
    if not Path(path).is_file():
        raise InputError(f"There is no model file {path}. Check the path.")
    with open(path, "rb") as file:
        has_zip_signature = b"PK".startswith(file.read(2))
    if Path(path).suffix != ".keras" or not (has_zip_signature or zipfile.is_zipfile(path)):
        raise InputError(f"{path} is not a .keras file. Save it with model.save('model.keras').")
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(name) if name in archive.namelist() else None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise InputError(
            f"{path} is cut short or damaged ({error}). Copy or save the model again."
        ) from error


def _read_hdf5_config(path: Path) -> tuple[object, str]:
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise InputError(
                f"{path} holds weights without an architecture. Save the whole model with "
                "model.save('model.keras')."
            )
        version = np.asarray(file.attrs.get("keras_version", "2"), str)
        return json.loads(file.attrs["model_config"]), str(version)


def _read_config(path: Path) -> tuple[object, str]:
    """Returns the model's config, and the version of Keras that wrote it."""
    if path.suffix in HDF5_SUFFIXES and path.is_file():
        return _read_hdf5_config(path)
    _read_member(path, "model.weights.h5")  # Keras does not verify every checksum.
    config, metadata = (
        json.loads(_read_member(path, f"{x}.json") or "{}") for x in ("config", "metadata")
    )
    config.pop("compile_config", None)  # Keras ignores it under compile=False.
    return config, metadata.get("keras_version", "3")


def _find_discarded_axis(config: object, path: Path) -> str | None:
    for entry in model_code.iter_objects(config) if path.suffix in HDF5_SUFFIXES else ():
        options = entry.get("config")
        axis = options.get("axis") if isinstance(options, dict) else None
        if isinstance(axis, list) and len(axis) > 1:
            return f"axis={axis} in {entry['class_name']}, which Keras's .h5 loader discards"
    return None


def _load_by_version(path: Path, config: object, version: str, is_trusted: bool) -> keras.Model:
    is_legacy = not version.startswith("3")
    reason = _find_discarded_axis(config, path)
    if reason and not is_legacy:
        raise InputError(f"{path} has {reason}. Save it as .keras or as a SavedModel.")
    if not (reason := reason or (legacy_keras.find_changed_option(config) if is_legacy else None)):
        try:
            return keras.saving.load_model(path, compile=False, safe_mode=not is_trusted)
        except Exception as error:  # Layers can raise any exception.
            if not is_legacy:
                raise
            reason = f"layers that Keras 3 refuses ({summarize_error(error)})"
    return legacy_keras.load_legacy_model(path, reason, is_trusted)


def load(path: PathLike, trust_model_code: bool = False) -> keras.Model:
    """Loads a `.keras` or `.h5` file. No code that it holds or names runs, unless it is trusted.

    Args:
        path: The model file.
        trust_model_code: Whether to run its Lambda layers, and the `.py` file of the same stem.

    Returns:
        The model, not compiled. `evaluate` recognizes its training examples if the file has them.
    """
    model = _load_keras_file(Path(path), trust_model_code)
    if Path(path).suffix == ".keras":
        attach_provenance(model, read_provenance(path))
    return model


def _load_keras_file(path: Path, trust_model_code: bool) -> keras.Model:
    try:
        config, version = _read_config(path)
        if not trust_model_code:
            model_code.reject_code(config, path)
            return _load_by_version(path, config, version, False)
        with model_code.provide_definitions(config, path):
            return _load_by_version(path, config, version, True)
    except InputError:
        raise
    except Exception as error:  # Layers and imported modules can raise any exception.
        raise InputError(
            f"Keras cannot load {path}: {summarize_error(error)}\nIf it has custom layers, define "
            f"them in {path.with_suffix('.py')} and pass --trust_model_code."
        ) from error


def summarize_error(error: BaseException) -> str:
    """Returns the first line of the innermost cause. Outer messages repeat whole configs."""
    if cause := error.__cause__ or (not error.__suppress_context__ and error.__context__):
        return summarize_error(cause)
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]


def read_metadata(path: PathLike) -> dict[str, Any]:
    """Returns the `metadata` of `save`; empty for a model that tfrobust did not save."""
    content = _read_member(path, _METADATA_MEMBER)
    return {} if content is None else files.parse_versioned_json(content, FORMAT_VERSION, path)


def _read_arrays(path: PathLike, name: str) -> dict[str, np.ndarray]:
    content = _read_member(path, name)
    return {} if content is None else dict(np.load(io.BytesIO(content), allow_pickle=False))


def read_provenance(path: PathLike) -> Provenance:
    index_arrays = _read_arrays(path, _INDEX_MEMBER)
    if not index_arrays and (content := _read_member(path, migrations.DIGESTS_MEMBER)) is not None:
        index_arrays = migrations.upgrade_digests(content)
    return Provenance(read_metadata(path), index_arrays, _read_arrays(path, _OUTLIER_MEMBER))
