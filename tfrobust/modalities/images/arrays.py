"""Images as arrays: their conversion to one dtype and size."""

import numpy as np

from tfrobust.data.arrays import resize_images
from tfrobust.data.indexed_array import CHUNK_VALUE_COUNT, IndexedArray
from tfrobust.data.raw_split import ImageShape, ReadContext
from tfrobust.modalities.images import directories, image_files
from tfrobust.utils.errors import InputError


def convert_images(x: np.ndarray, context: ReadContext, name: str) -> np.ndarray:
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim != 4 or (x.shape[1] in (1, 3) and x.shape[3] > 4):
        raise InputError(
            f"{name} has examples of the shape {x.shape[1:]}. Images must be (height, width) or "
            "(height, width, channels), and rows flat. Transpose or reshape it."
        )
    # Under bounds such as 0:4095, integers are on the scale of the bounds already.
    if x.dtype.kind in "iu" and x.dtype != np.uint8 and not 255 < context.pixel_bounds[1] < np.inf:
        if x.min() < 0:
            raise InputError(
                f"{name} has the negative pixel value {x.min()}. Convert the images to floats, "
                "and pass their range as --bounds."
            )
        context.max_pixel_value = max(context.max_pixel_value, int(x.max()))
        x = image_files.quantize_pixels(x, context.pixel_max or 255)
    x = x if x.dtype == np.uint8 else x.astype(np.float32)
    size = context.shape.size or x.shape[1:3]
    ImageShape(size)  # Validates the size.
    return np.asarray(resize_images(x, size))


def read_images_at(
    size: int, images: IndexedArray, paths: np.ndarray | None, pixel_max: int | None
) -> IndexedArray:
    """Returns `images` at `size`×`size`, decoded again from `paths` if they have files."""
    if images.shape[1:3] == (size, size):
        return images
    if paths is not None:
        context = ReadContext(ImageShape((size, size), images.shape[-1]), pixel_max=pixel_max)
        return directories.decode_images(paths.tolist(), context)
    count = max(CHUNK_VALUE_COUNT // max(size, *images.shape[1:3]) ** 2, 1)
    return IndexedArray.from_batches(
        np.asarray(resize_images(images[start : start + count], (size, size)))
        for start in range(0, len(images), count)
    )
