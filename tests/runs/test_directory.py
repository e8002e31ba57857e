"""A run deletes or replaces only files that it wrote, and that have not changed since."""

import dataclasses
import shutil

import filelock
import pytest

from tfrobust import InputError
from tfrobust.runs.directory import MANIFEST_NAME, join_run_directory, lock_run_directory
from tfrobust.runs.record import RunRecord
from tfrobust.utils import files

TRAIN = RunRecord("train", {"method": "pgd"}, {"data": "a"})
EVALUATE = RunRecord("evaluate", {}, {"data": "a"})


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("{}")


def write_outputs(directory, record, *names):
    with lock_run_directory(directory, record, False, True, "--flags") as run:
        for name in names:
            files.write_text(run / name, "{}")


def list_files(directory):
    names = {path.relative_to(directory).as_posix() for path in directory.rglob("*.*")}
    return names - {".lock", MANIFEST_NAME}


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
    write_outputs(tmp_path, TRAIN, "model.keras", "report.json", "checkpoints/pgd.npz")
    write_files(tmp_path, "tensorboard/pgd/events.out.tfevents.1")
    users_files = {"notes.txt", "checkpoints/best.npz", "adversarial.npz", "trials/a.csv"}
    write_files(tmp_path, *users_files)
    assert not open_directory(tmp_path, EVALUATE).is_finished
    assert list_files(tmp_path) == users_files | {"run.json"}
    assert not (tmp_path / "tensorboard").exists()


def test_a_file_that_the_stored_run_did_not_write_is_not_replaced(tmp_path):
    write_outputs(tmp_path, EVALUATE, "report.json")
    write_files(tmp_path, "model.keras")
    with pytest.raises(InputError, match=r"model\.keras exists"):
        open_directory(tmp_path, TRAIN)
    assert list_files(tmp_path) == {"run.json", "flags.cfg", "report.json", "model.keras"}


@pytest.mark.parametrize("name", ["examples.csv", "checkpoints/pgd.npz", "flags.cfg", "run.json"])
def test_overwrite_refuses_a_changed_file_before_it_deletes_any(name, tmp_path):
    write_outputs(tmp_path, TRAIN, "examples.csv", "checkpoints/pgd.npz", "report.json")
    (tmp_path / name).write_text((tmp_path / name).read_text() + "\n")
    names = list_files(tmp_path)
    assert open_directory(tmp_path, TRAIN, overwrite=False).is_finished
    with pytest.raises(InputError, match=f"{name} exists.* Move or delete it"):
        open_directory(tmp_path, TRAIN)
    assert list_files(tmp_path) == names


def test_overwrite_keeps_a_changed_file_that_the_new_run_does_not_write(tmp_path):
    write_outputs(tmp_path, TRAIN, "split.csv", "report.json")
    (tmp_path / "split.csv").write_text("annotated")
    open_directory(tmp_path, EVALUATE)
    assert list_files(tmp_path) == {"run.json", "split.csv"}


def test_overwrite_accepts_a_flagfile_that_was_edited_to_the_new_flags(tmp_path):
    write_outputs(tmp_path, TRAIN, "report.json")
    (tmp_path / "flags.cfg").write_text("--new")
    with lock_run_directory(tmp_path, TRAIN, True, True, "--new") as run:
        assert not run.is_finished


def test_resuming_keeps_an_annotated_flagfile_and_refuses_an_added_output(tmp_path):
    write_outputs(tmp_path, TRAIN, "checkpoints/pgd.npz")
    (tmp_path / "flags.cfg").write_text("# note")
    write_outputs(tmp_path, TRAIN, "checkpoints/pgd.npz")
    assert (tmp_path / "flags.cfg").read_text() == "# note"
    write_files(tmp_path, "examples.csv")
    with pytest.raises(InputError, match=r"examples\.csv exists"):
        open_directory(tmp_path, TRAIN, overwrite=False)


def test_a_copy_of_the_visible_files_can_be_overwritten(tmp_path):
    write_outputs(tmp_path / "a", TRAIN, "checkpoints/pgd.npz", "report.json")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    open_directory(tmp_path / "b", TRAIN)
    assert list_files(tmp_path / "b") == {"run.json"}


def test_a_workers_files_belong_to_the_run(tmp_path):
    record, name = RunRecord("tune", {}, {}), "trials/0123abcd/result.json"
    open_directory(tmp_path, record)
    with join_run_directory(tmp_path, record) as run:
        files.write_text(run / name, "{}")
    open_directory(tmp_path, record)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("flag", ["data", "reference_data", "teacher"])
def test_overwrite_never_deletes_an_input(flag, tmp_path):
    write_outputs(tmp_path, TRAIN, "split.csv", "report.json")
    path = tmp_path if flag == "teacher" else tmp_path / "split.csv"
    with pytest.raises(InputError, match=f"reads as --{flag}"):
        open_directory(tmp_path, RunRecord("evaluate", {flag: str(path)}, {}))
    assert (tmp_path / "split.csv").exists()


def test_a_run_of_format_2_gets_a_manifest_when_it_resumes(tmp_path):
    dataclasses.replace(TRAIN, format_version=2).save(tmp_path)
    write_files(tmp_path, "checkpoints/pgd.npz", "split.csv")
    write_outputs(tmp_path, TRAIN, "checkpoints/pgd.npz")
    assert RunRecord.load(tmp_path).format_version == 3
    (tmp_path / "split.csv").write_text("annotated")
    with pytest.raises(InputError, match=r"split\.csv exists"):
        open_directory(tmp_path, TRAIN)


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


def test_a_run_accepts_its_own_lock_on_a_file_system_without_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    write_outputs(tmp_path, TRAIN, "report.json")
    assert open_directory(tmp_path, TRAIN, overwrite=False).is_finished
