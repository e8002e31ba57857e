import dataclasses
import gc
import types
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.gaussian_process import GaussianProcessRegressor

import tfrobust
from tfrobust.commands import tune
from tfrobust.evaluation.criteria import Criterion
from tfrobust.evaluation.report import Verdicts
from tfrobust.experiments.callbacks import DivergedError
from tfrobust.experiments.method import resolve_method
from tfrobust.experiments.plan import resolve_plan
from tfrobust.experiments.tuning import oracle, space, trials
from tfrobust.modalities.images.modality import ImageModality
from tfrobust.runs.directory import RunDirectory
from tfrobust.training import teachers

SMALL = {"network": "mlp", "steps": 15, "labels": 100, "attacks": "fgsm", "precision": "float32"}

pytestmark = pytest.mark.usefixtures("skip_checks", "skip_verification")


def list_dimensions(method, search=None, **options):
    return space.list_dimensions(resolve_method(tune.TuneOptions(method=method, **options)), search)


def test_each_method_brings_its_own_ranges():
    def list_names(*arguments, **options):
        return [dimension.name for dimension in list_dimensions(*arguments, **options)]

    assert list_names("pass") == ["unlabeled_weight"]
    assert list_names("ssdrl") == list_names("fast_ssdrl", top_k=2) == ["gamma", "softmin_lambda"]
    assert list_names("fast_ssdrl") == ["gamma"]
    assert list_names("ssdrl", "learning_rate", gamma=1) == ["softmin_lambda", "learning_rate"]
    gamma, signed = list_dimensions("ssdrl", {"gamma": (0.1, 10)})
    assert [gamma.get_value(position) for position in (0, 0.5, 1)] == [0.1, 1, 10]
    assert signed.get_value(0) == -30 < signed.get_value(0.6) < 0 < signed.get_value(1) == 3
    assert signed.get_value(signed.find_position(-1)) == -1
    assert (gamma.find_position(1), gamma.find_position(11)) == (pytest.approx(0.5), 1)
    with pytest.raises(tfrobust.InputError, match="at least"):
        list_dimensions("ssdrl", "gamma=-1:1")


@pytest.mark.usefixtures("skip_validation_attack")
def test_a_constant_model_never_wins_and_the_callers_network_is_unchanged(
    tmp_path, monkeypatch, build_test_network
):
    train_network, network = trials.train_network, build_test_network(activation="softmax")
    initial_weights = network.get_weights()

    def train_then_collapse(plan, run, **keywords):
        result = train_network(plan, run, **keywords)
        if plan.options.unlabeled_weight == 0.3:
            network.set_weights([0 * weight for weight in initial_weights])
        return result

    monkeypatch.setattr(trials, "train_network", train_then_collapse)
    result = tfrobust.tune(
        **SMALL | {"network": network}, method="pass", trials=2, run_dir=tmp_path
    )
    assert list(result.trials.status) == ["ok", "constant"]
    assert network.layers[-1].activation is keras.activations.softmax
    for weight, expected in zip(network.get_weights(), initial_weights, strict=True):
        np.testing.assert_array_equal(weight, expected)


def test_unlabeled_examples_reduce_the_scores_variance_without_bias():
    rng, labels = np.random.default_rng(0), np.repeat([0, -1], [10, 250])
    estimates, accuracies = [], []
    splits = types.SimpleNamespace(labeled=types.SimpleNamespace(y=np.arange(10) % 2))
    for _ in range(2000):
        is_correct = rng.random(260) < 0.9
        stable = rng.random(260) < np.where(is_correct, 0.7, 0.3)
        verdicts = Verdicts(np.where(is_correct, 0, 1), labels, stable, None, {})
        estimates.append(Criterion().compute_trial_score(verdicts, splits))
        accuracies.append(verdicts.robust[:10].mean())
    assert np.mean(estimates) == pytest.approx(0.9 * 0.7, abs=0.01)
    assert np.std(estimates) < 0.5 * np.std(accuracies)


@pytest.mark.usefixtures("skip_validation_attack")
def test_a_search_resumes_shows_diverged_trials_and_gives_a_flagfile(run_cli, monkeypatch, request):
    train_network, started = trials.train_network, []

    def interrupt_third_trial(plan, run, **keywords):
        started.append(run.path.name)
        if len(started) == 3:
            raise tfrobust.RunError("Stopped.")
        return train_network(plan, run, **keywords)

    monkeypatch.setattr(trials, "train_network", interrupt_third_trial)
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    line = "tune --method=wrm --optimizer=sgd --search=learning_rate=0.01:1e12 --trials=4"
    assert run_cli(f"{line} --run_dir=s", *flags)[0] == 1
    status, stdout, _ = run_cli(f"{line} --run_dir=s", *flags)
    assert (status, len(started), started[2]) == (0, 5, started[3])
    assert "diverged" in stdout
    best = pd.read_csv("s/trials.csv").iloc[0]
    assert best.status == "ok"
    assert f"--gamma={best.gamma}\n" in Path("s/best.cfg").read_text()
    assert Path("s/search.png").stat().st_size > 5000
    request.getfixturevalue("skip_training")
    assert run_cli("train --flagfile=s/best.cfg --attacks=none --run_dir=best")[0] == 0


def test_only_the_winner_of_the_short_trials_is_finished(tmp_path, set_trial_scores):
    settings = []

    def compute_score(plan):
        settings.append((plan.config.steps, plan.config.learning_rate))
        return plan.config.learning_rate + 0.5 * (plan.config.steps < 1200)

    set_trial_scores(compute_score)
    options = {"method": "supervised", "search": "learning_rate", "trials": 12}
    result = tfrobust.tune(run_dir=tmp_path, **options, **SMALL | {"steps": 1200})
    *short, full = settings
    assert (short[0], len(set(short)), len(short)) == ((100, 0.002), 12, 12)
    assert full == (1200, max(short)[1]) == (1200, result.best["learning_rate"])
    assert list(result.trials.status) == ["ok", *["stopped"] * 11]


def test_the_next_setting_is_finished_if_the_winner_diverges(tmp_path, set_trial_scores):
    def compute_score(plan):
        if plan.config.steps == 1200 and plan.config.learning_rate == 0.002:
            raise DivergedError(1)
        return 0.9 if plan.config.learning_rate == 0.002 else 0.5

    set_trial_scores(compute_score)
    options = {"method": "supervised", "search": "learning_rate", "trials": 3}
    result = tfrobust.tune(run_dir=tmp_path, **options, **SMALL | {"steps": 1200})
    assert list(result.trials.status) == ["ok", "stopped", "diverged"]


def test_hyperband_promotes_trials_and_only_a_full_one_wins(tmp_path, set_trial_scores):
    rates = {100: [], 300: []}

    def compute_score(plan):  # A shortened trial has a higher score than every full one.
        rates[plan.config.steps].append(plan.config.learning_rate)
        return plan.config.learning_rate + 0.5 * (plan.config.steps < 300)

    set_trial_scores(compute_score)
    options = {"method": "supervised", "search": "learning_rate", "tuner": "hyperband", "trials": 4}
    result = tfrobust.tune(run_dir=tmp_path, **options, **SMALL | {"steps": 300})
    assert max(rates[100]) in rates[300]
    assert result.trials.steps[0] == 300
    assert result.best == {"learning_rate": max(rates[300])}


@pytest.mark.parametrize("tuner", ["bayesian", "random"])
def test_a_search_of_few_choices_trains_each_once(tuner, tmp_path, set_trial_scores):
    optimizers = []
    set_trial_scores(lambda plan: optimizers.append(plan.config.optimizer) or 0.5)
    options = {"method": "supervised", "search": "optimizer", "trials": 5}
    tfrobust.tune(run_dir=tmp_path, tuner=tuner, **options, **SMALL)
    assert sorted(optimizers) == ["adam", "muon", "sgd"]


def test_no_trials_graph_outlives_it(tmp_path, monkeypatch):
    operation_counts, run_trial = [], trials.TrialRunner._run_trial

    def run_and_count_operations(*arguments):
        result = run_trial(*arguments)
        graphs = [instance for instance in gc.get_objects() if isinstance(instance, tf.Graph)]
        operation_counts.append(sum(len(graph.get_operations()) for graph in graphs))
        return result

    monkeypatch.setattr(trials.TrialRunner, "_run_trial", run_and_count_operations)
    options = {"method": "pass", "search": "learning_rate", "tuner": "random", "trials": 3}
    tfrobust.tune(run_dir=tmp_path, **options, **SMALL)
    assert operation_counts[-1] < operation_counts[1] + 100  # A step has about 500.


@pytest.mark.parametrize("method", ["ssdrl", "self_training"])
@pytest.mark.usefixtures("skip_validation_attack")
def test_trials_share_one_trace_and_equal_separate_runs(method, tmp_path, monkeypatch):
    compute_gradients, traces, weights = tfrobust.RobustModel._compute_gradients, [], []

    def count_traces(model, data):
        traces.append(type(model.method))
        return compute_gradients(model, data)

    def record_weights(plan, attacks, result):
        weights.append(plan.network.get_weights())
        return dataclasses.replace(result, status="ok", score=0.5)

    monkeypatch.setattr(tfrobust.RobustModel, "_compute_gradients", count_traces)
    monkeypatch.setattr(trials, "_score_trial", record_weights)
    base = resolve_plan(tune.TuneOptions(method=method, optimizer="sgd", **SMALL), 0.2)
    dimensions, search = list_dimensions(method), RunDirectory(tmp_path)
    runner = trials.TrialRunner(base, "fgsm", search)
    for position in (0.3, 0.9):
        values = {dimension.name: dimension.get_value(position) for dimension in dimensions}
        runner.run_trials([oracle.Request(values, 1.0)])
    assert len(traces) == len(set(traces)) == len(base.config.method.method_class.stages)
    trials.train_network(base.with_options(**values), search)
    for actual, expected in zip(weights[1], base.network.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert not np.allclose(weights[0][-1], weights[1][-1], atol=1e-4)


def test_a_teacher_of_fixed_logits_is_fitted_once(tmp_path, monkeypatch, set_trial_scores):
    set_trial_scores(lambda plan: 0.5)
    contexts = []

    def fit_uniform_teacher(context):
        contexts.append(context)
        return teachers.TeacherOutput(logits=np.zeros((len(context.splits.inputs), 10), "f"))

    monkeypatch.setitem(ImageModality.teachers, "consistency", fit_uniform_teacher)
    result = tfrobust.tune(run_dir=tmp_path, trials=3, **SMALL)
    assert (len(contexts), len(result.trials)) == (1, 3)


def test_the_bayesian_oracle_learns_the_defaults_score(monkeypatch):
    fit, observations, values = GaussianProcessRegressor.fit, [], []

    def record_observations(regressor, x, y):
        observations.append((x, y))
        return fit(regressor, x, y)

    def compute_objectives(requests):
        values.extend(request.values["gamma"] for request in requests)
        return [0.9 if request.values["gamma"] == 1 else 0.1 for request in requests]

    monkeypatch.setattr(GaussianProcessRegressor, "fit", record_observations)
    dimension = space.Dimension("gamma", 0.1, 10)
    oracle.run_search(compute_objectives, [dimension], {"gamma": 1}, "bayesian", 3, 0)
    ((x, y),) = observations
    assert (values[0], len(values)) == (1, 3)
    assert (x[0, 0], y[0]) == (pytest.approx(0.5), -0.9)
