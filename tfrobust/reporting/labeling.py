"""The CSV file that a person fills in with labels, and that `train` then reads."""

import dataclasses
import hashlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from tfrobust.data import LoadedExamples
from tfrobust.data.csv_files import normalize_name
from tfrobust.reporting import contact_sheet
from tfrobust.reporting.spreadsheet import write_csv
from tfrobust.utils import files, image_files
from tfrobust.utils.errors import InputError, format_names

logger = logging.getLogger(__name__)


def _format_relative_path(path: str, directory: Path) -> str:
    try:
        return Path(os.path.relpath(path, directory.resolve())).as_posix()
    except ValueError:  # Windows has no relative path between drives.
        return Path(path).absolute().as_posix()


def build_label_table(
    examples: LoadedExamples, columns: Mapping[str, object], directory: Path
) -> pd.DataFrame:
    """Returns `input`, a table's columns, and then `columns`, which replace those of their names.

    `input` is an image's path relative to `directory`, or else the row number from 1.
    """
    table = pd.DataFrame({"input": examples.names})
    if examples.paths is not None:
        table["input"] = [_format_relative_path(path, directory) for path in examples.paths]
    if examples.frame is not None:
        frame = examples.frame.reset_index(drop=True)
        table = table.drop(columns=frame.columns, errors="ignore").join(frame)
    if replaced_names := [n for n in table if normalize_name(n) in map(normalize_name, columns)]:
        logger.warning(f"The output replaces the pool's column {format_names(replaced_names)}.")
    return table.drop(columns=replaced_names).assign(**columns)


def format_floats(table: pd.DataFrame) -> pd.DataFrame:
    """Writes floats with every digit, so that the rows stay exact copies of the pool's."""
    columns = {
        name: ["" if np.isnan(x) else np.format_float_positional(x, trim="-") for x in cells.array]
        for name, cells in table.select_dtypes("float").items()
    }
    return table.assign(**columns)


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
) -> pd.DataFrame:
    """Writes the label table to `path`, and for images a contact sheet. Returns the table.

    Args:
        columns: As in `build_label_table`. The last is the label column.
    """
    if examples.frame is None and examples.paths is None:
        paths = _save_array_images(examples, path.with_name(f"{path.stem}_images"), pixel_bounds)
        examples = dataclasses.replace(examples, paths=paths, pixel_max=None)
    table, label_column = build_label_table(examples, columns, path.parent), list(columns)[-1]
    write_csv(path, format_floats(table))
    logger.info(f"Wrote {len(table):,} examples to {path}. Fill in its column {label_column!r}.")
    if examples.paths is not None:
        pixel_max = examples.pixel_max or np.iinfo(np.uint16).max
        images = (image_files.read_images([x], None, pixel_max)[0][0] for x in examples.paths)
        page = contact_sheet.render_contact_sheet(images, table["input"], path.name, label_column)
        files.write_text(get_sheet_path(path), page)
        logger.info(f"{get_sheet_path(path)} shows the images.")
    return table
