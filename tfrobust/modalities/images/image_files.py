"""Image files as arrays. Worker processes import this module, so it avoids TensorFlow."""

import warnings
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageFile

from tfrobust.utils.errors import InputError

MAX_PIXEL_COUNT = 120_000_000
# A subset of Pillow's formats: it would pass PostScript to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}
# ImageOps.exif_transpose also rewrites all other tags, and fails if one has the wrong type.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def quantize_pixels(pixels: np.ndarray, pixel_max: float) -> np.ndarray:
    """Maps integers in [0, `pixel_max`] to uint8. The caller checks the upper limit."""
    if pixels.min() < 0:
        raise ValueError(f"it has the negative pixel value {pixels.min()}")
    scaled = np.multiply(pixels, 255 / pixel_max, dtype=np.float32)
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def _read_16_bit_color(image: ImageFile.ImageFile) -> np.ndarray | None:
    """Returns the samples of a 16-bit RGB PNG, of which Pillow decodes one byte at a time."""
    if image.format != "PNG" or image.tile[0].args != "RGB;16B":
        return None
    with Image.open(image.filename, formats=["PNG"]) as low_bytes:
        low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
        return np.asarray(image, np.uint16) << 8 | np.asarray(low_bytes)


def _decode_image(
    file: ImageFile.ImageFile, size: tuple[int, int] | None, pixel_max: float
) -> tuple[np.ndarray, int]:
    image: Image.Image = file
    if image.width * image.height > MAX_PIXEL_COUNT:
        raise Image.DecompressionBombError
    if image.mode == "F":
        raise ValueError("its pixels are floats of unknown range")
    if size is not None:
        image.draft(None, (4 * max(size),) * 2)
    pixels = np.asarray(image) if image.mode.startswith("I") else _read_16_bit_color(file)
    image.load()  # This applies and removes a TIFF's orientation tag.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if pixels is not None and (image.mode, pixel_max) != ("RGB", 65535):
        image = Image.fromarray(quantize_pixels(pixels, pixel_max))
    if orientation in _TRANSPOSE_BY_ORIENTATION:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if size is not None and image.size != size[::-1]:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR, reducing_gap=3.0)
    return np.asarray(image), 0 if pixels is None else int(pixels.max())


def read_images(
    paths: Sequence[str], size: tuple[int, int] | None = None, pixel_max: float = 65535
) -> tuple[np.ndarray, int]:
    """Decodes files to upright uint8 RGB images on white, stretched to `size` (height, width).

    Also returns the largest value in files of more than 8 bits, where `pixel_max` is white.
    """
    results = []
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        for path in paths:
            try:
                with Image.open(path, formats=_FORMATS) as image:
                    results.append(_decode_image(image, size, pixel_max))
            except Image.DecompressionBombError:
                raise InputError(
                    f"{path} exceeds the limit of {MAX_PIXEL_COUNT:,} pixels. Resize or remove it."
                ) from None
            except (OSError, ValueError, SyntaxError, EOFError, MemoryError) as error:
                cause = str(error) or type(error).__name__
                raise InputError(
                    f"Cannot read the image {path}: {cause}. Replace or remove it."
                ) from None
    images, max_values = zip(*results, strict=True)
    return np.stack(images), max(max_values)
