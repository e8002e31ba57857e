"""Data sets known by name: scikit-learn's digits, and TensorFlow Datasets."""

import functools

import numpy as np

from tfrobust.data import arrays, labels, split_names
from tfrobust.data.raw_split import RawSplit, ReadContext, Source, SplitReader
from tfrobust.utils.errors import InputError
from tfrobust.utils.paths import DIGITS, TFDS_PREFIX

DIGITS_LABEL_COUNT = 50
_ALIASES = {"tfds:svhn": "tfds:svhn_cropped"}
_COLOR_RADII = {"linf": "8/255", "l2": "0.5"}
_CUSTOMARY_RADII = {
    DIGITS: {"linf": "0.1", "l2": "0.5"},
    "tfds:mnist": {"linf": "0.3", "l2": "1.5"},
    "tfds:fashion_mnist": {"linf": "0.1", "l2": "1"},
    "tfds:svhn_cropped": _COLOR_RADII,
    "tfds:cifar10": _COLOR_RADII,
    "tfds:cifar100": _COLOR_RADII,
}


def is_demo(source: object) -> bool:
    return isinstance(source, str) and source == DIGITS


def get_customary_radii(source: object) -> dict[str, str] | None:
    """Returns the radius of published results for each norm, if `source` names such a data set."""
    return _CUSTOMARY_RADII.get(_ALIASES.get(source, source)) if isinstance(source, str) else None


def open_digits(context: ReadContext) -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = digits.images / 16, digits.target
    # The test set is the same for every seed, so that any model can be evaluated on it.
    test, train = labels.split_stratified(
        y, np.arange(len(y)), len(y) // 5, np.random.default_rng(0)
    )

    def read_split(indices: np.ndarray) -> RawSplit:
        return arrays.read_batches([x[indices]], context, DIGITS).with_labels(y[indices])

    return {
        role: SplitReader(role, functools.partial(read_split, indices))
        for role, indices in ((split_names.TRAIN, train), (split_names.TEST, test))
    }


def open_tfds(source: str, context: ReadContext) -> Source:
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(_ALIASES.get(source, source).removeprefix(TFDS_PREFIX))
        keys = builder.info.supervised_keys or ("image", "label")
        declared = dict(builder.info.features.items())
        features = [declared.get(key) if isinstance(key, str) else None for key in keys[:2]]
        if not all(map(isinstance, features, (tfds.features.Image, tfds.features.ClassLabel))):
            raise ValueError("it is not a set of images with one class each")
        builder.download_and_prepare()
    except Exception as error:  # TFDS raises whatever its downloader or a builder does.
        raise InputError(
            f"Cannot load {source}: {str(error).strip().splitlines()[0][:300]}\n"
            "Check the name and the network, or point TFDS_DATA_DIR at a prepared copy."
        ) from error

    def read_split(name: str) -> RawSplit:
        pairs = builder.as_dataset(split=name).map(lambda e: (e[keys[0]], e[keys[1]]))
        return arrays.read_dataset(pairs, context, source)

    names = list(map(str, builder.info.splits))
    names_by_role = split_names.assign_roles(names)
    if not names_by_role:
        raise InputError(f"{source} has no split named train, validation or test; got {names}.")
    context.warn_unread(set(names) - set(names_by_role.values()), source)
    return {
        role: SplitReader(name, functools.partial(read_split, name))
        for role, name in names_by_role.items()
    }
