"""An HTML page of thumbnails, from which a person labels images without opening each file."""

import base64
import io
from collections.abc import Iterable

import jinja2
import numpy as np
from PIL import Image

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
