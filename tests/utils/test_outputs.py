"""No command replaces a file that a user has changed or written, or one of its inputs."""

import os
from pathlib import Path

import pytest

from tfrobust.utils import files, outputs
from tfrobust.utils.errors import InputError

PATH = Path("out.csv")


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_output(text, path=PATH, command="predict", **options):
    with outputs.guard_output(path, command, options):
        files.write_text(path, text)


def test_an_empty_file_and_an_unchanged_output_of_the_same_command_are_replaced():
    PATH.touch()
    write_output("first")
    write_output("second", PATH.absolute())
    with pytest.raises(InputError, match="did not write"):
        write_output("third", command="suggest")
    assert PATH.read_text() == "second"


def test_a_file_that_changes_during_the_command_is_kept_unless_the_content_is_identical():
    with outputs.guard_output(PATH, "predict", {}):
        PATH.write_text("typed")
        with pytest.raises(InputError, match=r"out\.csv exists"):
            files.write_text(PATH, "other")
        assert PATH.read_text() == "typed"
        files.write_text(PATH, "typed")


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_an_input_is_recognized_through_a_link(create_link):
    write_output("first")
    create_link(PATH, "link.csv")
    with pytest.raises(InputError, match="reads as --reference_data"):
        write_output("second", reference_data="link.csv")


def test_a_users_symlink_is_not_replaced():
    PATH.symlink_to("absent.csv")
    with pytest.raises(InputError, match="exists"):
        write_output("first")


def test_a_file_in_an_input_directory_is_not_replaced():
    image_path = Path("out_images/1.png")
    with outputs.guard_output(PATH, "suggest", {"data": "./out_images/"}):
        files.write_text(image_path, "first")
        with pytest.raises(InputError, match="reads as --data"):
            files.write_text(image_path, "second")
    assert image_path.read_text() == "first"


def test_an_interruption_before_the_rename_and_a_torn_manifest_line_are_harmless(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    write_output("first")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            write_output("second")
    with open(".out.csv.tfrobust-predict", "a") as manifest:
        manifest.write("0123")
    write_output("third")
    write_output("fourth")
    assert PATH.read_text() == "fourth"


def test_a_directory_is_refused_as_an_output_file_before_the_work():
    PATH.mkdir()
    with pytest.raises(InputError, match="is not a file"), outputs.guard_output(PATH, "a", {}):
        pytest.fail("The command started.")
