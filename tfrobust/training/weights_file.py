"""Weights files in the bare network's layout, with extra HDF5 groups that Keras ignores."""

import io
import warnings
from collections.abc import Mapping, Sequence

import h5py
import keras
import numpy as np
import tensorflow as tf

from tfrobust.utils.fields import PathLike

_ROOT_GROUP = "tfrobust"
Variables = Sequence[keras.Variable | tf.Variable]


def is_hdf5(path: PathLike) -> bool:
    return str(path).endswith(".weights.h5") and tf.io.gfile.exists(path)


def _read_bytes(path: PathLike) -> io.BytesIO:
    with tf.io.gfile.GFile(path, "rb") as file:  # Like Keras, it accepts remote paths.
        return io.BytesIO(file.read())


def append_groups(path: PathLike, groups: Mapping[str, Variables]) -> None:
    content = _read_bytes(path)
    with h5py.File(content, "a") as file:
        if _ROOT_GROUP in file:  # The user declined to overwrite the file.
            return
        for name, variables in groups.items():
            for index, variable in enumerate(variables):
                file[f"{_ROOT_GROUP}/{name}/{index}"] = variable.numpy()
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(content.getvalue())


def read_groups(path: PathLike) -> tuple[dict[str, list[np.ndarray]], bool]:
    """Returns the extra groups, and whether the network is nested, as version 0.1.0 wrote it."""

    def read_arrays(group: h5py.Group) -> list[np.ndarray]:
        return [np.array(group[str(index)]) for index in range(len(group))]

    if not is_hdf5(path):
        return {}, False
    with h5py.File(_read_bytes(path)) as file:
        if "vars" in file and file["vars"].attrs.get("name", "").startswith("robust_model"):
            return {"state": read_arrays(file["vars"])}, True
        return {
            name: read_arrays(group) for name, group in file.get(_ROOT_GROUP, {}).items()
        }, False


def assign_group(name: str, variables: Variables, values: Sequence[np.ndarray]) -> None:
    """Like Keras for an optimizer, it warns and skips if the shapes differ."""
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in values]:
        warnings.warn(f"Skipping the stored {name}: the model's variables differ.", stacklevel=3)
        return
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
