"""An HTML page of thumbnails, from which a person labels images without opening each file."""

import base64
import dataclasses
import hashlib
import io
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from tfrobust.data import LoadedExamples
from tfrobust.modalities.images import image_files
from tfrobust.reporting import labeling
from tfrobust.utils import files
from tfrobust.utils.errors import InputError

logger = logging.getLogger(__name__)

_THUMBNAIL_SIZE = 224

_TEMPLATE = """<!DOCTYPE html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Images to label: {{ csv_name }}</title>
<style>
  body { font: 15px system-ui, sans-serif; margin: 1.5em; color: #222; background: #fff; }
  main { display: flex; flex-wrap: wrap; gap: 1em; }
  figure { margin: 0; width: {{ size }}px; break-inside: avoid; }
  img { display: block; width: 100%; height: {{ size }}px; object-fit: contain; background: #eee; }
  small { display: block; color: #666; overflow-wrap: anywhere; }
</style>
<h1>{{ items | length }} images to label</h1>
<p>Write each image's class in the column <b>{{ label_column }}</b> of <b>{{ csv_name }}</b>, in the
row shown under it. The header is row 1. A row left empty stays unlabeled.</p>
<main>
{% for name, jpeg in items %}
<figure>
<img alt="{{ name }}" src="data:image/jpeg;base64,{{ jpeg }}">
<figcaption><b>Row {{ loop.index + 1 }}</b><small>{{ name }}</small></figcaption>
</figure>
{% endfor %}
</main>
"""


def _encode_thumbnail(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return base64.b64encode(buffer.getvalue()).decode()


def render_contact_sheet(
    images: Iterable[np.ndarray], names: Iterable[str], csv_name: str, label_column: str
) -> str:
    """Returns a self-contained page of uint8 RGB `images`, in the CSV's row order."""
    return jinja2.Template(_TEMPLATE, autoescape=True, trim_blocks=True).render(
        items=list(zip(names, map(_encode_thumbnail, images), strict=True)),
        csv_name=csv_name,
        label_column=label_column,
        size=_THUMBNAIL_SIZE,
    )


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


def get_sheet_path(path: Path) -> Path:
    return path.with_suffix(".html")


def write_label_files(
    path: Path,
    examples: LoadedExamples,
    columns: Mapping[str, object],
    pixel_bounds: tuple[float, float],
    pixel_max: int | None,
) -> pd.DataFrame:
    """Writes the label table and its contact sheet, and images that have no files as PNG."""
    if (paths := examples.paths) is None:
        paths = _save_array_images(examples, path.with_name(f"{path.stem}_images"), pixel_bounds)
        pixel_max = None
    table = labeling.write_label_table(path, dataclasses.replace(examples, paths=paths), columns)
    pixel_max = pixel_max or np.iinfo(np.uint16).max
    images = (image_files.read_images([x], None, pixel_max)[0][0] for x in paths)
    page = render_contact_sheet(images, table["input"], path.name, list(columns)[-1])
    files.write_text(get_sheet_path(path), page)
    logger.info(f"{get_sheet_path(path)} shows the images.")
    return table
