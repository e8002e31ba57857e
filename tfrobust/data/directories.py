"""Image files: class directories, flat pools, split directories and lists of paths."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import joblib
import numpy as np

from tfrobust.data import labels, split_names
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.raw_split import RawSplit, ReadContext, Source, SplitReader
from tfrobust.utils import image_files
from tfrobust.utils.errors import InputError, format_names

IGNORED_FILENAMES = ("thumbs.db", "desktop.ini", "__macosx")
_MIN_MULTIPROCESS_BYTES = 50_000_000  # Each file's fixed cost counts as 10 kB.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in IGNORED_FILENAMES


def is_image_file(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in image_files.SUFFIXES


def _list_subdirectories(directory: Path) -> list[str]:
    return [e.name for e in os.scandir(directory) if e.is_dir() and not _is_ignored(e.name)]


def _list_image_paths(directory: Path, context: ReadContext) -> list[str]:
    paths: list[str] = []
    skipped_paths: list[str] = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = sorted(name for name in subdirectories if not _is_ignored(name))
        for name in sorted(name for name in names if not _is_ignored(name)):
            (paths if is_image_file(name) else skipped_paths).append(os.path.join(parent, name))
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
        for batch, max_value in pool(
            read(paths[start : start + batch_size], size, context.pixel_max or 255)
            for start in range(0, len(paths), batch_size)
        ):
            context.max_pixel_value = max(context.max_pixel_value, max_value)
            is_grey = channels == 1
            yield np.rint(batch @ _LUMA_WEIGHTS).astype(np.uint8)[..., None] if is_grey else batch

    images = IndexedArray.from_batches(iter_batches())
    if channels is None and all((x == x[..., :1]).all() for x in images.iter_chunks()):
        return IndexedArray.from_batches(x[..., :1] for x in images.iter_chunks())
    return images


def read_image_list(
    file_names: Sequence[str], directory: Path, class_names: np.ndarray, context: ReadContext
) -> RawSplit:
    """Reads the files that a table lists, relative to `directory`."""
    paths = [os.path.join(directory, name.replace("\\", "/")) for name in file_names]
    if missing_paths := [path for path in paths if not os.path.isfile(path)]:
        raise InputError(
            f"Listed images do not exist: {format_names(missing_paths, 3)}. Paths must be "
            f"relative to the list's directory, {directory}."
        )
    images = decode_images(paths, context)
    return RawSplit(
        images, class_names, "The image list", np.array(paths, object), np.array(file_names, object)
    )


def _read_split(directory: Path, context: ReadContext) -> RawSplit:
    paths = _list_image_paths(directory, context)
    prefix_length = len(os.path.join(directory, ""))
    file_names = np.array([path[prefix_length:] for path in paths], object)
    parents = [name.partition(os.sep)[0] if os.sep in name else "" for name in file_names]
    pools = {name for name in set(parents) if split_names.get_role(name) == split_names.UNLABELED}
    names = labels.to_class_names(np.array([None if p in pools else p for p in parents], object))
    images, path_array = decode_images(paths, context), np.array(paths, object)
    return RawSplit(
        images, names, str(directory), path_array, file_names, has_class_directories=True
    )


def _has_splits(directory: Path, children: list[str]) -> bool:
    """Tells split directories from classes with names such as `train` or `test_tube`."""
    roles = {name: split_names.get_role(name) for name in children}
    splits = [name for name, role in roles.items() if role not in (None, split_names.UNLABELED)]
    has_several_roles = len({roles[name] for name in splits}) > 1
    has_only_splits = None not in roles.values()
    return (has_several_roles and has_only_splits) or any(
        _list_subdirectories(directory / name)
        for name in splits
        if has_several_roles or has_only_splits or split_names.get_exact_role(name)
    )


def open_directory(directory: Path, context: ReadContext) -> Source:
    children = _list_subdirectories(directory)
    if not _has_splits(directory, children):
        read = functools.partial(_read_split, directory, context)
        return {split_names.TRAIN: SplitReader(split_names.UNSPLIT, read)}
    names_by_role, source = split_names.assign_roles(children), {}
    context.warn_unread(set(children) - set(names_by_role.values()), directory.name)
    for role, name in names_by_role.items():
        path = directory / name
        if _list_subdirectories(path) == [name]:  # Unpacking an archive can repeat its name.
            path = path / name if _list_subdirectories(path / name) else path
        source[role] = SplitReader(name, functools.partial(_read_split, path, context))
    return source
