"""A run deletes or replaces only files that it wrote."""

import dataclasses

import filelock
import pytest

from tfrobust import InputError
from tfrobust.runs.directory import lock_run_directory
from tfrobust.runs.record import RunRecord

TRAIN = RunRecord("train", {"method": "pgd"}, {"data": "a"})
EVALUATE = RunRecord("evaluate", {}, {"data": "a"})


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("{}")


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory).as_posix() for path in paths}


def open_directory(path, record, overwrite=True):
    with lock_run_directory(path, record, overwrite, is_chief=True) as run:
        return run


@pytest.mark.parametrize("name", ["run.json", "report.json", "checkpoints/pgd.npz"])
def test_a_directory_with_another_tools_file_of_our_name_is_refused_untouched(name, tmp_path):
    write_files(tmp_path, name, "checkpoints/my_model.txt")
    with pytest.raises(InputError, match="another --run_dir"):
        open_directory(tmp_path, TRAIN)
    assert {path.name for path in tmp_path.rglob("*.*")} == {name.split("/")[-1], "my_model.txt"}


def test_overwrite_keeps_what_the_user_added_to_a_run(tmp_path):
    open_directory(tmp_path, TRAIN)
    write_files(tmp_path, "model.keras", "report.json", "checkpoints/pgd.npz")
    write_files(tmp_path, "tensorboard/pgd/events.out.tfevents.1")
    users_files = {"notes.txt", "checkpoints/best.npz", "adversarial.npz", "trials/a.csv"}
    write_files(tmp_path, *users_files)
    assert not open_directory(tmp_path, EVALUATE).is_finished
    assert list_files(tmp_path) == users_files | {"run.json"}
    assert not (tmp_path / "tensorboard").exists()


def test_a_file_that_the_stored_run_did_not_write_is_not_replaced(tmp_path):
    open_directory(tmp_path, EVALUATE)
    write_files(tmp_path, "report.json", "model.keras")
    with pytest.raises(InputError, match=r"model\.keras, which no run wrote"):
        open_directory(tmp_path, TRAIN)
    assert list_files(tmp_path) == {"run.json", "report.json", "model.keras"}


def test_the_default_directory_resumes_this_run_and_skips_all_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, "runs/train-1/run.json")
    other = dataclasses.replace(TRAIN, contents={"data": "b"})
    names = [open_directory(None, record, False).path.name for record in (TRAIN, other, TRAIN)]
    assert names == ["train-2", "train-3", "train-2"]


def test_two_processes_cannot_share_a_directory(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another process"):
        open_directory(tmp_path, TRAIN)


def test_a_later_format_is_refused(tmp_path):
    dataclasses.replace(TRAIN, format_version=99).save(tmp_path)
    with pytest.raises(InputError, match="Upgrade"):
        open_directory(tmp_path, TRAIN)
