"""The column of a table that lists images, and the local file of each cell. No URL is requested."""

import collections
import functools
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tfrobust.data import split_names
from tfrobust.data.csv_files import find_column, normalize_name, unescape_formula
from tfrobust.data.raw_split import ReadContext
from tfrobust.modalities.images.directories import is_ignored, is_image_file
from tfrobust.utils.errors import InputError, format_names

_MAX_DEPTH = 4  # Of the directories under the list's own that are searched for listed files.
_MAX_ID_DEPTH = 2  # Likewise for the ids of a table that may be no image list.
_SAMPLE_SIZE = 100
_TABLE_ADVICE = "If the rows themselves are the inputs, pass --input_column=none."


def format_cell(cell: object) -> str:
    """Returns the text of a file name or an id, which a column with gaps holds as a float."""
    text = "" if pd.isna(cell) else unescape_formula(str(cell).strip())
    return text.removesuffix(".0") if isinstance(cell, float) else text


def _to_path(cell: str) -> str:
    """Returns the path in a URL, or in Label Studio's `/data/local-files/?d=PATH`."""
    if re.match(r"\w+://|/data/", cell):
        cell = re.sub(r"^.*/local-files/?\?d=", "", cell).partition("?")[0]
        cell = urllib.parse.unquote(cell)
    return unicodedata.normalize("NFC", cell.replace("\\", "/"))


def _normalize_id(name: str) -> str:
    """Removes leading zeros, which an id loses in a numeric column."""
    return re.sub(r"^0+(?=\d+$)", "", name)


def _get_directory_role(path: str) -> str | None:
    return split_names.get_role(os.path.dirname(path))


def _iter_image_paths(directory: Path, depth: int) -> Iterator[str]:
    """Yields the relative POSIX path of each image, down to `depth` directories."""
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        parts = Path(parent).relative_to(directory).parts
        subdirectories[:] = [s for s in subdirectories if len(parts) < depth and not is_ignored(s)]
        yield from ("/".join([*parts, name]) for name in names if is_image_file(name))


class ImageFinder:
    """Finds the files of a list's cells, at or under the list's directory."""

    def __init__(self, list_path: Path | None, depth: int = _MAX_DEPTH) -> None:
        self.directory = list_path.parent if list_path else Path()
        self._list_name = list_path.name.partition(".")[0] if list_path else ""
        self._depth = depth

    @functools.cached_property
    def _paths_by_suffix(self) -> dict[tuple[str, ...], list[str]]:
        """Indexes each image by the last components of its path, ending in its name or stem."""
        paths = collections.defaultdict(list)
        for path in _iter_image_paths(self.directory, self._depth):
            *parents, name = unicodedata.normalize("NFC", path).split("/")
            for start in range(len(parents) + 1):
                for alias in (name, _normalize_id(os.path.splitext(name)[0])):
                    paths[*parents[start:], alias].append(path)
        return dict(paths)

    @functools.cached_property
    def _parent_names(self) -> set[str]:
        return {suffix[0] for suffix in self._paths_by_suffix if len(suffix) == 2}

    def list_matches(self, cell: str) -> list[str]:
        """Returns the path in `cell`, else the files whose paths end most like it, all relative."""
        path = cell.replace("\\", "/")
        if is_image_file(path) and os.path.isfile(os.path.join(self.directory, path)):
            return [path]
        *parents, name = _to_path(cell).split("/")
        name = _normalize_id(name)
        for start in range(len(parents)):
            if paths := self._paths_by_suffix.get((*parents[start:], name)):
                return paths
        paths = self._paths_by_suffix.get((name,), [])
        if not parents:
            return paths
        if parents[-1] in self._parent_names:
            return []  # `dog/1.png` does not replace a missing `cat/1.png`.
        # Label Studio prefixes an uploaded file's name with eight hexadecimal digits.
        paths = paths or self._paths_by_suffix.get((re.sub("^[0-9a-f]{8}-", "", name),), [])
        role = split_names.get_role(parents[-1])
        return [p for p in paths if not role or _get_directory_role(p) in (role, None)]

    def is_in_own_directory(self, path: str, row_role: str | None = None) -> bool:
        """Whether a directory of `path` has the list's name, or its or the row's split name."""
        default_role = split_names.TRAIN if "label" in self._list_name.lower() else None
        role = split_names.get_role(self._list_name) or row_role or default_role
        is_same_role = role is not None and _get_directory_role(path) == role
        return is_same_role or self._list_name in Path(path).parent.parts

    def find_paths(self, cells: Sequence[str], roles: np.ndarray | None) -> np.ndarray:
        """Returns the one file of each cell. `roles` are those of the list's split column."""
        matches = list(map(self.list_matches, cells))
        if any(len(paths) > 1 for paths in matches):  # Such as train/1.png and test/1.png.
            for index, paths in enumerate(matches):
                role = None if roles is None else roles[index]
                matches[index] = [path for path in paths if self.is_in_own_directory(path, role)]
                if len(matches[index]) != 1 < len(paths):
                    raise InputError(
                        f"{cells[index]!r} matches several images in {self.directory}: "
                        f"{format_names(sorted(paths), 3)}. List its path, or give the list the "
                        "name of its images' directory."
                    )
        missing_cells = [repr(c) for c, paths in zip(cells, matches, strict=True) if not paths]
        if missing_cells:
            raise InputError(
                f"Listed images do not exist: {format_names(missing_cells, 3)}. They must lie in "
                f"or under the list's directory, {self.directory}; URLs are not requested. "
                f"{_TABLE_ADVICE}"
            )
        cells_by_path: dict[str, str] = {}
        for cell, [path] in zip(cells, matches, strict=True):
            if (other_cell := cells_by_path.setdefault(path, cell)) != cell:
                raise InputError(
                    f"The listed images {other_cell!r} and {cell!r} both match {path} in "
                    f"{self.directory}. Write each path relative to that directory."
                )
        return np.array([os.path.join(self.directory, path) for [path] in matches], object)


def _sample_cells(cells: pd.Series) -> list[str]:
    """Returns evenly spaced cells, or none of a numeric column that cannot hold ids."""
    values = cells.to_numpy()
    values = values[pd.notna(values)]
    values = values[:: max(len(values) // _SAMPLE_SIZE, 1)]
    if values.dtype.kind in "iuf" and ((values != values.round()).any() or _has_repeats(values)):
        return []
    return list(map(format_cell, values))


def _has_repeats(values: Collection[object]) -> bool:
    return len(set(values)) <= 0.9 * len(values)


def _find_id_columns(frame: pd.DataFrame, path: Path, samples: dict[str, list[str]]) -> list[str]:
    """Returns the columns of distinct values, most of which are the stems of image files."""
    finder, columns = ImageFinder(path, _MAX_ID_DEPTH), []
    for name, cells in samples.items():
        matches = [] if _has_repeats(cells) else list(filter(None, map(finder.list_matches, cells)))
        if 2 * len(matches) <= len(cells):
            continue
        # Row numbers beside features may match numbered images by coincidence.
        has_features = len(samples) > 1 and frame.shape[1] > 2
        is_uncertain = has_features and frame[name].dtype.kind in "iuf"
        if not is_uncertain or any(map(finder.is_in_own_directory, matches[0])):
            columns.append(name)
        elif matches[0][0].count("/") <= 1:
            raise InputError(
                f"{path}: the column {name!r} matches images such as {matches[0][0]}. To read "
                f"those, pass --input_column={name}. {_TABLE_ADVICE}"
            )
    return columns


def find_image_column(frame: pd.DataFrame, path: Path | None, context: ReadContext) -> str | None:
    """Returns the column of image files or of their ids, or None if the rows are the inputs."""
    if context.input_column == "none":
        return None
    if (name := context.input_column) is not None:
        # `suggest` names the column `input`, whatever its name in the pool's list.
        is_renamed = "input" in frame and normalize_name(name) not in map(normalize_name, frame)
        return find_column("input" if is_renamed else name, frame.columns, "--input_column")
    if context.expects_table:
        return None
    samples = {
        name: _sample_cells(cells)
        for name, cells in frame.items()
        if normalize_name(name) not in context.declared_columns
    }
    columns = [
        name
        for name, cells in samples.items()
        if 2 * sum(is_image_file(_to_path(cell)) for cell in cells) > len(cells)
    ]
    if not columns and path is not None:
        samples = {n: c for n, c in samples.items() if normalize_name(n) != context.group_column}
        columns = _find_id_columns(frame, path, samples)
    if len(columns) > 1:
        raise InputError(
            f"Several columns list images: {format_names(columns)}. Name the model's input with "
            f"--input_column. {_TABLE_ADVICE}"
        )
    return columns[0] if columns else None
