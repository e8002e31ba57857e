import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tfrobust import InputError
from tfrobust.data import DataOptions, Schema, SourceOptions, load_examples, load_splits, sources

IDS = range(1, 7)
VALUES = [10 * index for index in IDS]
CLASSES = ["amber", "moss", "slate"]


def write_images(directory, template="{}.png", offset=0):
    """Writes an image for each of `IDS`, whose pixels are `offset` plus its entry of `VALUES`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, value in zip(IDS, VALUES, strict=True):
        Image.new("L", (2, 2), offset + value).save(directory / template.format(index))


def write_list(path, template="{}.png", **columns):
    frame = pd.DataFrame({"image": map(template.format, IDS), "label": CLASSES * 2} | columns)
    frame.to_csv(path, index=False)
    return path


def read_list(data, **options):
    context = sources.create_context(SourceOptions(**options), Schema(), (), (0, 1))
    [reader] = sources.open_source(data, context, needs_labels=True, merge_splits=True).values()
    return sources.read_split(reader, context)


def get_values(split):
    return split.x[:][:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("cell", "file_name"),
    [
        ("images/{}.png", "{}.png"),
        ("{}.png", "{}.png"),
        ("project/images/{}.png", "{}.png"),
        ("/data/upload/7/0a1b2c3d-{}.png", "0a1b2c3d-{}.png"),
        ("/data/upload/7/0a1b2c3d-{}.png", "{}.png"),
        ("/data/local-files/?d=photos/my%20{}.png", "my {}.png"),
        ("https://example.invalid/a/{}.png?signature=1", "{}.png"),
        ("s3://bucket/{}.png", "{}.png"),
        ("C:\\Users\\me\\images\\{}.png", "{}.png"),
        ("{}", "{}.png"),
        ("{:04}", "{:04}.PNG"),
        ("scan.v2_{}", "scan.v2_{}.bmp"),
    ],
)
def test_each_form_of_cell_finds_its_file(cell, file_name, tmp_path):
    write_images(tmp_path / "images", file_name)
    split = read_list(write_list(tmp_path / "export.csv", cell))
    assert (get_values(split), split.labels.tolist()) == (VALUES, CLASSES * 2)


def test_other_columns_are_metadata_and_no_features(tmp_path):
    write_images(tmp_path / "images")
    path = write_list(tmp_path / "export.csv", id=IDS, annotator=[1, 2, 3] * 2)
    split = read_list(path)
    assert get_values(split) == VALUES
    assert split.metadata.to_dict("list") == {"id": [*IDS], "annotator": [1, 2, 3] * 2}
    assert read_list(path, label_column="annotator").labels.tolist() == [*"123123"]


def test_a_dataframe_lists_images_by_absolute_path(tmp_path):
    write_images(tmp_path)
    frame = pd.DataFrame({"file": [tmp_path / f"{index}.png" for index in IDS], "age": 3})
    assert get_values(read_list((frame, CLASSES * 2))) == VALUES


def test_a_table_with_missing_images_is_a_table_only_on_request(tmp_path):
    path = write_list(tmp_path / "rows.csv", size=np.arange(6) / 4)
    with pytest.raises(InputError, match=r"do not exist: '1.png'.*--input_column=none"):
        load_splits(DataOptions(data=path))
    for options in ({"input_column": "none"}, {"ignore": "image"}):
        schema = load_splits(DataOptions(data=path, **options)).schema
        examples = load_examples(SourceOptions(data=path), schema=schema, for_evaluation=False)
        assert examples.x[:][:, -1].tolist() == [index / 4 for index in range(6)]


def test_several_columns_of_images_need_the_input_column(tmp_path):
    write_images(tmp_path)
    write_images(tmp_path / "masks", offset=1)
    path = write_list(tmp_path / "list.csv", mask=[f"masks/{index}.png" for index in IDS])
    with pytest.raises(InputError, match=r"image, mask.*--input_column"):
        read_list(path)
    assert get_values(read_list(path, input_column="Mask")) == [value + 1 for value in VALUES]


def test_ids_match_the_directory_of_their_list_or_split(tmp_path):
    write_images(tmp_path / "train_images")
    write_images(tmp_path / "test_images", offset=1)
    for name, offset in {"train.csv": 0, "labels.csv": 0, "test.csv": 1}.items():
        split = read_list(write_list(tmp_path / name, "{}", age=3))
        assert get_values(split) == [value + offset for value in VALUES]
    path = write_list(tmp_path / "all.csv", "{}", split=["train", "test"] * 3)
    assert get_values(read_list(path)) == [10, 21, 30, 41, 50, 61]
    with pytest.raises(InputError, match="'1' matches several images"):
        read_list(write_list(tmp_path / "all.csv", "{}"))
    (tmp_path / "test_images/3.png").unlink()
    with pytest.raises(InputError, match="do not exist: '3'"):
        read_list(tmp_path / "test.csv")


def test_row_numbers_beside_features_and_numbered_images_are_ambiguous(tmp_path):
    write_images(tmp_path / "plots")
    path = write_list(tmp_path / "rows.csv", "{}", size=np.arange(6) / 4)
    with pytest.raises(InputError, match=r"--input_column=image.*--input_column=none"):
        read_list(path)
    assert get_values(read_list(path, input_column="image")) == VALUES


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["cat/1.png", "dog/1.png"], "do not exist: 'cat/1.png'"),
        (["test/1.png", "cat/2.png"], "do not exist: 'test/1.png'"),
        (["fox/1.png", "dog/1.png"], "both match"),
    ],
)
def test_another_directory_does_not_replace_a_missing_file(cells, message, tmp_path):
    write_images(tmp_path / "train/dog")
    write_images(tmp_path / "train/cat")
    (tmp_path / "train/cat/1.png").unlink()
    with pytest.raises(InputError, match=message):
        read_list(write_list(tmp_path / "list.csv", image=cells * 3))


def test_one_hot_lists_alone_and_in_split_directories(tmp_path):
    rows = "".join(
        f"{i}.png, {int(i % 3 == 1)}, {int(i % 3 == 2)}, {int(i % 3 == 0)}\n" for i in IDS
    )
    for offset, name in enumerate(["train", "valid", "test"]):
        write_images(tmp_path / name, offset=offset)
        (tmp_path / name / "_classes.csv").write_text("filename, amber, moss, slate\n" + rows)
    splits = load_splits(DataOptions(data=tmp_path))
    assert (splits.schema.classes, len(splits.labeled), len(splits.validation)) == (CLASSES, 6, 6)
    assert (get_values(splits.test), splits.test.y.tolist()) == (
        [v + 2 for v in VALUES],
        [0, 1, 2] * 2,
    )
    path = tmp_path / "train/_classes.csv"
    assert read_list(path).labels.tolist() == read_list(path.parent).labels.tolist() == CLASSES * 2
    path.write_text(path.read_text().replace("1, 0, 0", "0, 0, 0", 1))
    assert read_list(path).labels[0] == ""
    path.write_text(path.read_text().replace("0, 0, 0", "1, 1, 0"))
    with pytest.raises(InputError, match="one class in each row"):
        read_list(path)


@pytest.mark.parametrize("name", ["images", "unknown"])
def test_a_test_directory_without_classes_is_not_scored(name, tmp_path):
    for offset, directory in enumerate(["train/a/images", "train/b/images", f"test/{name}"]):
        write_images(tmp_path / directory, offset=offset)
    splits = load_splits(DataOptions(data=tmp_path))
    assert (splits.schema.classes, splits.test_split_name) == (["a", "b"], "held-out fifth")
    assert f"only {name!r}, so its images have no labels and are not scored" in splits.warnings[0]
