"""Image files: class directories, flat pools and split directories."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import joblib
import numpy as np

from tfrobust.data import label_columns, labels, split_names, table_files
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.raw_split import RawSplit, ReadContext, Source, SplitReader
from tfrobust.modalities.images import image_files
from tfrobust.utils.errors import InputError, format_names
from tfrobust.utils.progress import create_progress_bar

IGNORED_FILENAMES = ("thumbs.db", "desktop.ini", "__macosx")
_CLASS_LIST_NAME = "_classes.csv"  # As Roboflow exports a directory.
_CONTAINER_PATTERN = r"(?:test_?)?(?:images?|imgs?)"
_MIN_MULTIPROCESS_BYTES = 50_000_000  # Each file's fixed cost counts as 10 kB.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in IGNORED_FILENAMES


def is_image_file(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in image_files.SUFFIXES


def _list_subdirectories(directory: Path) -> list[str]:
    return [e.name for e in os.scandir(directory) if e.is_dir() and not is_ignored(e.name)]


def _list_image_paths(directory: Path, context: ReadContext) -> list[str]:
    paths: list[str] = []
    skipped_paths: list[str] = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = sorted(name for name in subdirectories if not is_ignored(name))
        for name in sorted(name for name in names if not is_ignored(name)):
            if is_image_file(name):
                paths.append(os.path.join(parent, name))
            elif name != _CLASS_LIST_NAME:
                skipped_paths.append(os.path.join(parent, name))
    if skipped_paths:
        names = [os.path.relpath(path, directory) for path in skipped_paths]
        context.warnings.append(
            f"Not read from {directory.name}, as not images of a known format: "
            f"{format_names(names, 3)}."
        )
    if not paths:
        raise InputError(f"{directory} has no images. Use JPEG, PNG, BMP, GIF, TIFF, WebP or AVIF.")
    return paths


def decode_images(paths: Sequence[str], context: ReadContext) -> IndexedArray:
    """Decodes every file, so that a damaged one is reported before any training."""
    probes, channels = paths[:: max(len(paths) // 32, 1)], context.shape.channels
    size = context.shape.choose_size(image_files.read_images([p])[0].shape[1:3] for p in probes)
    batch_size = max(min(2**21 // (size[0] * size[1]), 500), 1)
    cost = len(paths) * (10_000 + np.mean([os.path.getsize(path) for path in probes]))
    process_count = -1 if cost > _MIN_MULTIPROCESS_BYTES else 1

    def iter_batches() -> Iterator[np.ndarray]:
        pool = joblib.Parallel(process_count, return_as="generator", idle_worker_timeout=5)
        read = joblib.delayed(image_files.read_images)
        starts, pixel_max = range(0, len(paths), batch_size), context.pixel_max or 255
        with create_progress_bar("reading", len(paths), "image") as progress_bar:
            for batch, max_value in pool(
                read(paths[start : start + batch_size], size, pixel_max) for start in starts
            ):
                progress_bar.update(len(batch))
                context.max_pixel_value = max(context.max_pixel_value, max_value)
                if channels == 1:
                    batch = np.rint(batch @ _LUMA_WEIGHTS).astype(np.uint8)[..., None]
                yield batch

    images = IndexedArray.from_batches(iter_batches())
    if channels is None and all((x == x[..., :1]).all() for x in images.iter_chunks()):
        return IndexedArray.from_batches(x[..., :1] for x in images.iter_chunks())
    return images


def read_files(paths: Sequence[str], file_names: Sequence[str], context: ReadContext) -> RawSplit:
    """Returns the unlabeled images at `paths`, named by `file_names`."""
    from tfrobust.modalities.images.modality import ImageModality  # It imports this module.

    split = RawSplit.from_inputs(decode_images(paths, context), paths[0], ImageModality)
    paths_array, names_array = np.array([paths, file_names], object)
    return dataclasses.replace(split, paths=paths_array, file_names=names_array)


def _read_class_list(path: Path, file_names: np.ndarray, context: ReadContext) -> np.ndarray:
    """Returns the class that the list at `path` gives each of `file_names`, if it has one."""
    frame = table_files.read_table(path, dataclasses.replace(context, has_header=True))
    listed_names = frame.iloc[:, 0].astype(str).str.strip()
    _, classes = label_columns.separate_labels(
        frame.iloc[:, 1:], context, has_input_column=True, needs_labels=True
    )
    if missing_names := sorted(set(listed_names) - set(file_names)):
        raise InputError(
            f"{path} lists images that do not exist: {format_names(missing_names, 3)}."
        )
    classes_by_name = dict(zip(listed_names, classes, strict=True))
    return labels.to_class_names(np.array(list(map(classes_by_name.get, file_names)), object))


def _is_container(name: str, classes: Sequence[str]) -> bool:
    """Whether a split's only subdirectory is no class, given the training split's `classes`."""
    if len(classes) > 1:
        return normalize_name(name) not in ("", *map(normalize_name, classes))
    return bool(re.fullmatch(_CONTAINER_PATTERN, name.lower()))


def _read_split(directory: Path, context: ReadContext, classes: Sequence[str] = ()) -> RawSplit:
    paths = _list_image_paths(directory, context)
    prefix_length = len(os.path.join(directory, ""))
    file_names = np.array([path[prefix_length:] for path in paths], object)
    parents = [name.partition(os.sep)[0] if os.sep in name else "" for name in file_names]
    pools = {name for name in set(parents) if split_names.get_role(name) == split_names.UNLABELED}
    names = labels.to_class_names(np.array([None if p in pools else p for p in parents], object))
    if has_class_list := (directory / _CLASS_LIST_NAME).is_file():
        names = _read_class_list(directory / _CLASS_LIST_NAME, file_names, context)
    elif len(set(names)) == 1 and _is_container(names[0], classes):
        context.warnings.append(
            f"{directory} has no class directories, only {names[0]!r}, so its images have no "
            "labels and are not scored."
        )
        names[:] = labels.UNLABELED
    return dataclasses.replace(
        read_files(paths, file_names.tolist(), context),
        labels=names,
        name=str(directory),
        has_class_directories=not has_class_list,
    )


def _has_splits(directory: Path, children: list[str]) -> bool:
    """Tells split directories from classes with names such as `train` or `test_tube`."""
    roles = {name: split_names.get_role(name) for name in children}
    splits = [name for name, role in roles.items() if role not in (None, split_names.UNLABELED)]
    has_several_roles = len({roles[name] for name in splits}) > 1
    has_only_splits = None not in roles.values()
    return (has_several_roles and has_only_splits) or any(
        _list_subdirectories(directory / name) or (directory / name / _CLASS_LIST_NAME).is_file()
        for name in splits
        if has_several_roles or has_only_splits or split_names.get_exact_role(name)
    )


def open_directory(directory: Path, context: ReadContext) -> Source:
    children = _list_subdirectories(directory)
    if not _has_splits(directory, children):
        read = functools.partial(_read_split, directory, context)
        return {split_names.TRAIN: SplitReader(split_names.UNSPLIT, read)}
    names_by_role = split_names.assign_roles(children)
    context.warn_unread(set(children) - set(names_by_role.values()), directory.name)
    paths = {role: directory / name for role, name in names_by_role.items()}
    for role, path in paths.items():
        # Unpacking an archive can repeat its name.
        if _list_subdirectories(path) == [path.name] and _list_subdirectories(path / path.name):
            paths[role] = path / path.name
    classes = _list_subdirectories(paths[split_names.TRAIN]) if split_names.TRAIN in paths else []
    return {
        role: SplitReader(name, functools.partial(_read_split, paths[role], context, classes))
        for role, name in names_by_role.items()
    }
