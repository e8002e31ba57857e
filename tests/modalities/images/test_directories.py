import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tfrobust import InputError
from tfrobust.data import DataOptions, Schema, SourceOptions, load_examples, load_splits
from tfrobust.modalities.images import image_files
from tfrobust.modalities.images.arrays import read_images_at

GREY = (np.arange(48, dtype=np.uint8) * 5).reshape(6, 8)


def write_image(path, pixels=GREY, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(path, **options)


def write_classes(directory, first_value, classes="ab", count=3):
    """Writes `count` images of each class, each with its own constant value."""
    for index in range(count * len(classes)):
        pixels = np.full((4, 4), first_value + index, np.uint8)
        write_image(directory / classes[index // count] / f"{index}.png", pixels)


def read_image(path):
    return image_files.read_images([str(path)])[0][0]


def get_values(x):
    return sorted(x[:][:, 0, 0, 0])


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.PNG", {"mode": "RGB"}),
        ("é 1.png", {"mode": "RGBA"}),
        ("a.gif", {"mode": "P"}),
        ("a.Bmp", {}),
        ("a.webp", {"lossless": True}),
        ("a.png", {"pixels": np.uint16(GREY) * 257}),
        ("a.tif", {"pixels": np.uint16(GREY) * 257}),
        ("a.png", {"pixels": np.rot90(GREY), "exif": create_exif(6)}),
        ("a.png", {"pixels": np.rot90(np.uint16(GREY) * 257), "exif": create_exif(6)}),
        ("a.tif", {"pixels": np.rot90(GREY, -1), "exif": create_exif(8)}),
        ("a.tif", {"pixels": np.rot90(np.uint16(GREY) * 257, 2), "exif": create_exif(3)}),
    ],
)
def test_every_image_encoding_gives_the_same_pixels(name, options, tmp_path):
    write_image(tmp_path / name, **options)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([GREY] * 3))


def test_orientation_is_applied_despite_a_mistyped_exif_tag(tmp_path):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    write_image(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").shape == (8, 6, 3)


def test_transparent_pixels_become_white(tmp_path):
    write_image(tmp_path / "a.png", np.full((2, 2, 4), (9, 9, 9, 0), np.uint8))
    assert (read_image(tmp_path / "a.png") == 255).all()


def test_damaged_and_oversized_files_are_named(tmp_path, monkeypatch):
    write_image(tmp_path / "a/1.png")
    write_image(tmp_path / "b/cut.png")
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "b/cut.png").read_bytes()[:50])
    with pytest.raises(InputError, match=r"cut\.png"):
        load_splits(DataOptions(data=tmp_path))
    monkeypatch.setattr(image_files, "MAX_PIXEL_COUNT", 47)
    with pytest.raises(InputError, match=r"1\.png exceeds the limit of 47 pixels"):
        load_splits(DataOptions(data=tmp_path))


def test_mixed_sizes_nested_directories_and_other_files(tmp_path):
    for index, name in enumerate(["ant", "bée", "train"]):
        for width in (9, 20):
            pixels = np.full((12, width, 3), (100 * index, 0, 0), np.uint8)
            write_image(tmp_path / f"d/train/{name}/{width}.JPG", pixels)
    for index, name in enumerate(["d/test/be\u0301e/deep", "d/test/train", "d/unlabeled", "p/x"]):
        write_image(tmp_path / name / "1.png", GREY + index)
    for name in (".DS_Store", "ant/Thumbs.db", "ant/._9.JPG", "ant/notes.txt"):
        (tmp_path / "d/train" / name).write_text("not an image")
    splits = load_splits(DataOptions(data=tmp_path / "d", unlabeled=tmp_path / "p", image_size=8))
    assert (splits.schema.classes, sorted(splits.test.y)) == (["ant", "bée", "train"], [1, 2])
    assert (splits.labeled.x.shape, splits.pool.shape) == ((6, 8, 8, 3), (2, 8, 8, 3))
    np.testing.assert_allclose(splits.labeled.x[:][:, 0, 0, 0], 100 * splits.labeled.y, atol=3)
    [warning] = splits.warnings
    assert "notes.txt" in warning
    assert "Thumbs" not in warning


@pytest.mark.parametrize("classes", [["a", "train"], ["test_tube", "valid", "z"]])
def test_a_class_may_have_a_split_name(classes, tmp_path):
    write_classes(tmp_path, 0, classes)
    splits = load_splits(DataOptions(data=tmp_path))
    assert (splits.schema.classes, splits.labeled.x.shape[1:]) == (classes, (4, 4, 1))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training", "testing"),
        ("Train", "VALID"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainSet", "validation data"),
    ],
)
def test_split_directory_names(train, test, tmp_path):
    write_classes(tmp_path / train, 0)
    write_classes(tmp_path / test, 100)
    write_classes(tmp_path / "seg_pred", 200)
    splits = load_splits(DataOptions(data=tmp_path))
    examples = load_examples(SourceOptions(data=tmp_path), schema=None, for_evaluation=True)
    assert get_values(splits.labeled.x) == [*range(6)]
    assert get_values(splits.test.x) == get_values(examples.x) == [*range(100, 106)]
    assert splits.test_split_name == examples.split_name == test.split("/")[0]
    assert "seg_pred" in splits.warnings[0]


@pytest.mark.parametrize("name", ["Unlabeled", "unlabelled", "unlabeled_images"])
def test_a_pool_among_class_directories_is_no_class(name, tmp_path):
    write_classes(tmp_path, 0, ["a", "b", name])
    splits = load_splits(DataOptions(data=tmp_path))
    assert (splits.schema.classes, get_values(splits.pool)) == (["a", "b"], [6, 7, 8])


@pytest.mark.parametrize(
    ("pixel_max", "dtype", "suffix", "channels"),
    [
        (255, np.int32, "tif", 1),
        (1023, np.uint16, "png", 1),
        (4095, np.int32, "tif", 1),
        (4095, np.uint16, "png", 3),
        (65535, np.uint16, "png", 3),
    ],
)
def test_bit_depth_is_inferred_once_and_stored(pixel_max, dtype, suffix, channels, tmp_path):
    for index, level in enumerate([10, 20, 240, 250]):
        path = tmp_path / "ab"[index % 2] / f"{index}.{suffix}"
        pixels = np.full((4, 4, channels), round(level * pixel_max / 255), dtype)
        write_image(path, pixels[..., 0])
        if channels == 3:
            path.write_bytes(tf.io.encode_png(pixels).numpy())
    splits = load_splits(DataOptions(data=tmp_path))
    assert get_values(splits.inputs + splits.test.x) == [10, 20, 240, 250]
    assert get_values(
        read_images_at(6, splits.inputs, splits.input_paths, pixel_max)
    ) == get_values(splits.inputs)
    schema = Schema.from_dict(splits.schema.to_dict())
    dark_image = SourceOptions(data=tmp_path / f"a/0.{suffix}")
    assert get_values(load_examples(dark_image, schema=schema, for_evaluation=False).x) == [10]


def test_numeric_directories_need_the_class_order_of_a_foreign_model(tmp_path):
    write_classes(tmp_path, 0, ["1", "2", "10"], count=1)
    options = SourceOptions(data=tmp_path)
    with pytest.raises(InputError, match=r"Keras.*--classes=1,10,2\..*--classes=1,2,10\."):
        load_examples(options, schema=None, for_evaluation=True)
    assert len(load_examples(options, schema=Schema(["1", "10", "2"]), for_evaluation=True)) == 3


def test_an_image_list_is_not_counted_again_in_the_pool(tmp_path):
    write_classes(tmp_path / "pool", 0, count=6)
    lines = [f"../pool/{'ab'[n // 6]}/{n}.png,{'xy'[n // 6]}\n" for n in (0, 1, 2, 6, 7)]
    path = tmp_path / "lists/labels.csv"
    path.parent.mkdir()
    path.write_text("input,kind\n" + "".join(lines) + "..\\pool\\b\\8.png,\n")
    splits = load_splits(DataOptions(data=path, label_column="kind", unlabeled=tmp_path / "pool"))
    assert (splits.classes, splits.modality.name) == (["x", "y"], "images")
    assert get_values(splits.pool) == [3, 4, 5, 8, 9, 10, 11]
    assert get_values(splits.inputs + splits.test.x) == [*range(12)]
    assert (splits.exclusion.count, splits.test.names[0][:8]) == (0, "../pool/")
    test_path = tmp_path / "test.csv"
    test_path.write_text("file,label\npool/a/5.png,x\n")
    splits = load_splits(DataOptions(data=path, test=test_path, unlabeled=tmp_path / "pool"))
    assert (get_values(splits.pool), splits.exclusion.count) == ([3, 4, 8, 9, 10, 11], 0)
    (tmp_path / "pool/a/1.png").unlink()
    with pytest.raises(InputError, match=r"do not exist: .*1\.png"):
        load_splits(DataOptions(data=path))


def test_inputs_are_decoded_again_at_another_size(tmp_path):
    checkerboard = np.uint8(np.indices((8, 8)).sum(0) % 2 * 200)
    for index in range(4):
        write_image(tmp_path / f"train/{index % 2}/{index}.png", checkerboard + index)
    write_classes(tmp_path / "test", 0, "01")
    options = SourceOptions(data=tmp_path, image_size=2)
    examples = load_examples(options, schema=None, for_evaluation=False, for_labeling=True)
    example = examples.select(np.array([3]))
    images = read_images_at(8, example.x, example.paths, None)
    np.testing.assert_array_equal(images[:][0, ..., 0], checkerboard + 3)
