"""Keras models, and `.keras` and `.h5` files."""

import keras
import numpy as np

from tfrobust import networks
from tfrobust.models.base import Classifier
from tfrobust.models.formats import ModelFormat
from tfrobust.networks.storage import HDF5_SUFFIXES


class KerasClassifier(Classifier):
    def __init__(self, model: keras.Model, sample: np.ndarray) -> None:
        self.function = self.network = model

    @staticmethod
    def accepts_model(model: object, sample: np.ndarray) -> bool:
        return isinstance(model, keras.Model)

    def compute_fingerprint(self) -> str:
        return networks.compute_fingerprint(self.network)


FORMAT = ModelFormat(
    description="a .keras or .h5 file",
    matches_path=lambda path: path.suffix in (".keras", *HDF5_SUFFIXES) and path.is_file(),
    load_model=networks.load,
    runs_code=False,
)
