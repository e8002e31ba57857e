"""The files with which a person labels images: thumbnails for the page, and PNGs of arrays."""

import base64
import dataclasses
import hashlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from tfrobust.data import LoadedExamples
from tfrobust.modalities.images import image_files
from tfrobust.reporting import labeling
from tfrobust.utils import files
from tfrobust.utils.errors import InputError

_THUMBNAIL_SIZE = 320


def _encode_thumbnail(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _save_array_images(
    examples: LoadedExamples, directory: Path, pixel_bounds: tuple[float, float]
) -> np.ndarray:
    """Saves the images as PNG files named by row number and content, and returns their paths."""
    if examples.x.shape[3] not in (1, 3):
        raise InputError(f"--out needs images of 1 or 3 channels; got {examples.x.shape[3]}.")
    paths, (low, high) = [], pixel_bounds
    for name, pixels in zip(examples.names, examples.x[:], strict=True):
        if pixels.dtype != np.uint8:
            pixels = np.rint(255 * (pixels - low) / (high - low)).clip(0, 255).astype(np.uint8)
        path = directory / f"{name}-{hashlib.sha256(pixels.data).hexdigest()[:8]}.png"
        with files.write_atomically(path) as temporary_path:
            Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).save(temporary_path)
        paths.append(str(path))
    return np.array(paths, object)


def write_label_files(
    path: Path,
    examples: LoadedExamples,
    columns: Mapping[str, object],
    classes: Sequence[str],
    pixel_bounds: tuple[float, float],
    pixel_max: int | None,
) -> pd.DataFrame:
    """Writes the label table and its page, and images that have no files as PNG."""
    if (paths := examples.paths) is None:
        paths = _save_array_images(examples, path.with_name(f"{path.stem}_images"), pixel_bounds)
        pixel_max = None
    pixel_max = pixel_max or np.iinfo(np.uint16).max
    images = [_encode_thumbnail(image_files.read_images([x], None, pixel_max)[0][0]) for x in paths]
    examples = dataclasses.replace(examples, paths=paths)
    return labeling.write_label_files(path, examples, columns, classes, images)
