"""Runs that are stopped, killed, out of resources or spread over processes."""

import errno
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tfrobust.experiments import devices
from tfrobust.experiments.options import RunOptions
from tfrobust.runs import checkpoints

TRAIN = "train --network=mlp --steps=60 --nocompare --examples=20 --attacks=none"
TRAIN += " --precision=float32 --checkpoint_steps=7"

pytestmark = pytest.mark.usefixtures("skip_extra_attacks")


def start_process(line, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "tfrobust", *line.split()],
        env=os.environ | environment,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_until_exists(path, process):
    deadline = time.monotonic() + 200
    while not Path(path).exists():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_signals_and_a_full_disk_lose_nothing(
    run_cli, monkeypatch, build_test_network, load_weights
):
    build_test_network(keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)).save("a.keras")
    train = f"{TRAIN} --network=a.keras --crop=0.2"
    assert run_cli(f"{train} --run_dir=uninterrupted")[0] == 0
    savez, stage_names = np.savez, []

    def save_with_faults(path, *unnamed_arrays, **arrays):
        stage_names.append(Path(path).stem.removeprefix(".partial-"))
        event = stage_names[-1], stage_names.count(stage_names[-1])
        if number := {("teacher", 3): signal.SIGTERM, ("student", 6): signal.SIGINT}.get(event):
            os.kill(os.getpid(), number)
        if event == ("student", 3):
            Path(path).write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        savez(path, *unnamed_arrays, **arrays)

    monkeypatch.setattr(np, "savez", save_with_faults)
    for cause in ("Stopped and saved", "No space left", "Stopped and saved"):
        status, _, stderr = run_cli(f"{train} --run_dir=interrupted")
        assert (status, Path("interrupted/model.keras").exists()) == (1, False)
        assert cause in stderr
    assert "Resuming student" in run_cli(f"{train} --run_dir=interrupted")[2]
    np.testing.assert_array_equal(load_weights("interrupted"), load_weights("uninterrupted"))


def test_a_killed_run_resumes_from_its_checkpoint_to_the_same_weights(run_cli, load_weights):
    train = f"{TRAIN} --method=pgd"
    with start_process(f"{train} --run_dir=killed") as process:
        wait_until_exists("killed/checkpoints/pgd.npz", process)
        process.kill()
    assert run_cli(f"{train} --run_dir=uninterrupted")[0] == 0
    status, _, stderr = run_cli(f"{train} --run_dir=killed")
    assert status == 0, stderr
    assert re.search("Resuming pgd at step [1-9]", stderr)
    np.testing.assert_array_equal(load_weights("killed"), load_weights("uninterrupted"))


def test_divergence_ends_with_a_message_and_leaves_no_result(run_cli):
    line = f"{TRAIN} --method=supervised --optimizer=sgd --learning_rate=1e9 --run_dir=r"
    status, _, stderr = run_cli(line)
    assert status == 1
    assert "diverged" in stderr
    assert not {"model.keras", "report.json"} & {path.name for path in Path("r").iterdir()}


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "Out of memory"),
        (tf.errors.ResourceExhaustedError(None, None, "OOM in /workspace/a.py"), "Out of memory"),
        (
            tf.errors.ResourceExhaustedError(None, None, "a; No space left on device"),
            "disk is full",
        ),
    ],
)
def test_exhausted_memory_and_disk_are_told_apart(error, message, run_cli, monkeypatch):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(checkpoints, "load_checkpoint", raise_error)
    status, _, stderr = run_cli(f"{TRAIN} --run_dir=r")
    assert status == 1
    assert message in stderr


def test_a_checkpoint_of_a_later_format_is_refused(tmp_path):
    np.savez(tmp_path / "stage.npz", facts=json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        checkpoints.load_checkpoint(tmp_path / "stage.npz")


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


SGD = "--optimizer=sgd --learning_rate=0.01 --labeled_batch=5"


def test_two_workers_equal_one_replica(run_cli, load_weights):
    train = f"{TRAIN} {SGD} --steps=6 --attacks=fgsm --radii= --epsilon=0.1"
    cluster = {"worker": [f"127.0.0.1:{find_free_port()}" for _ in range(2)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in range(2)]
    workers = [start_process(f"{train} --run_dir=two", TF_CONFIG=json.dumps(c)) for c in configs]
    try:
        assert run_cli(f"{train} --attacks=none --run_dir=one")[0] == 0
        for worker in workers:
            _, stderr = worker.communicate(timeout=300)
            assert worker.returncode == 0, stderr
    finally:
        for worker in workers:
            worker.kill()
    np.testing.assert_allclose(load_weights("two"), load_weights("one"), atol=1e-5)


def test_virtual_devices_equal_one_replica(run_cli, load_weights):
    for flags in ("--run_dir=one", "--run_dir=two --virtual_devices=2"):
        assert run_cli(f"{TRAIN} {SGD} --steps=4 {flags}")[0] == 0
    np.testing.assert_allclose(load_weights("two"), load_weights("one"), atol=1e-5)


def test_a_teacher_built_outside_the_strategy_is_refused(trained_network):
    with pytest.raises(ValueError, match=r"as \.keras files"):
        tfrobust.train(teacher=trained_network, virtual_devices=2)


def test_virtual_devices_hide_the_gpus(monkeypatch):
    hidden = []
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["GPU:0"])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *args: hidden.append(args))
    monkeypatch.setattr(devices, "get_mirrored_strategy", lambda *names: names)
    assert devices.get_strategy(RunOptions(virtual_devices=2)) == ("CPU:0", "CPU:1")
    assert hidden == [([], "GPU")]
