"""Searches and sweeps on several real processes."""

import os
import subprocess
import sys
import time

import pandas as pd
import pytest

import tfrobust
from tfrobust.experiments import workers

# The method's step never ends in a process that has BLOCKING_MARKER, so its trial is unfinished.
METHOD_SOURCE = """
import os, pathlib, time
from tfrobust import methods

class Blocking(methods.Supervised):
    def find_adversarial_inputs(self, network, batch):
        if "BLOCKING_MARKER" in os.environ:
            pathlib.Path(os.environ["BLOCKING_MARKER"]).touch()
            time.sleep(600)
        return batch.x
"""
SMALL = {"network": "mlp", "steps": 10, "labels": 100, "precision": "float32"}


def test_a_distributed_bayesian_search_ends_although_a_worker_is_killed(tmp_path):
    (tmp_path / "blocking.py").write_text(METHOD_SOURCE)
    command = [sys.executable, "-m", "tfrobust", "tune", "--method=blocking:Blocking"]
    command += ["--search=learning_rate", "--trials=4", "--attacks=fgsm", "--run_dir=search"]
    command += [f"--{name}={value}" for name, value in SMALL.items()]
    cluster = os.environ | {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": "0"}
    roles = [{"KERASTUNER_TUNER_ID": "chief"}, {"KERASTUNER_TUNER_ID": "1", "BLOCKING_MARKER": "m"}]
    chief, worker = (subprocess.Popen(command, cwd=tmp_path, env=cluster | role) for role in roles)
    try:
        while not (tmp_path / "m").exists():
            assert (chief.poll(), worker.poll()) == (None, None)
            time.sleep(0.1)
        worker.kill()
        assert chief.wait(300) == 0
    finally:
        for process in (chief, worker):
            process.kill()
            process.wait()
    trials = pd.read_csv(tmp_path / "search/trials.csv")
    assert (trials.learning_rate.nunique(), set(trials.status)) == (4, {"ok"})
    assert f"={trials.learning_rate[0]}\n" in (tmp_path / "search/best.cfg").read_text()


def test_workers_train_a_sweep_and_this_process_only_loads_it(tmp_path, caplog):
    options = {"method": "supervised", "attacks": "none", "seed_count": 1, **SMALL}
    caplog.set_level("INFO", "tfrobust")
    result = tfrobust.run_sweep(
        grid="learning_rate=1e-9,0.01", workers=2, overwrite=True, run_dir=tmp_path, **options
    )
    assert caplog.text.count("finished") == 2
    (untrained,), (trained,) = result.reports
    assert untrained.clean_accuracy < 0.3 < trained.clean_accuracy


def test_a_model_in_memory_is_refused_with_workers(build_test_network):
    with pytest.raises(tfrobust.InputError, match="cannot receive this network="):
        tfrobust.tune(network=build_test_network(), workers=2)


def test_each_worker_gets_its_own_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setattr(workers.tf.config, "get_visible_devices", lambda kind: ["first", "second"])
    environments = [workers.create_environment(index, core_count=3) for index in range(3)]
    assert [entry["CUDA_VISIBLE_DEVICES"] for entry in environments] == ["4", "7", "4"]
    assert environments[0]["TF_NUM_INTRAOP_THREADS"] == "3"
