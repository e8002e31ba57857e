"""Models and inputs on which robust accuracy could be overstated or misreported."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tfrobust
from tfrobust import InputError, Linf, attacks
from tfrobust.evaluation import Diagnostic, Report, Round, checks, engine
from tfrobust.models.keras_model import KerasClassifier

BALL = Linf(0.08)
NO_CURVES = {"radii": (), "gammas": ()}
ATTACKS_ONLY = {"self_check": False, **NO_CURVES}


@pytest.fixture
def skip_spot_check(monkeypatch):
    monkeypatch.setattr(checks, "_run_spot_check", lambda _: Diagnostic("No spot check."))


@pytest.fixture(scope="module")
def data(digits):
    return digits[0][:60], digits[1][:60]


@pytest.fixture(scope="module")
def reference(trained_network, data):
    return tfrobust.evaluate(trained_network, data, BALL, radii=(0.04, 0.16))


@pytest.fixture(scope="module")
def threshold_model():
    """One logit on one feature, with the decision boundary at 0.5."""
    return lambda x: x - 0.5


def test_a_smooth_model_is_trusted_and_its_metrics_are_consistent(reference, tmp_path):
    assert reference.trusted
    assert 0.2 < reference.robust_accuracy < 0.9
    assert reference.robust_accuracy == reference.attacks[-1]["robust_accuracy"]
    assert sum(c["examples"] * c["robust_accuracy"] for c in reference.classes) == pytest.approx(
        60 * reference.robust_accuracy
    )
    exact = stats.binomtest(round(60 * reference.robust_accuracy), 60).proportion_ci()
    assert reference.intervals["robust_accuracy"] == pytest.approx([exact.low, exact.high])
    curve = [point["accuracy"] for point in reference.radius_curve]
    assert (curve[0], curve[2]) == (reference.clean_accuracy, reference.robust_accuracy)
    assert curve[0] > curve[1] > curve[2] > curve[3]
    weak, *_, strong = reference.wasserstein
    assert weak["transport_cost"] < strong["transport_cost"]
    assert weak["accuracy"] > strong["accuracy"]
    reference.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == reference


def test_adversarial_examples_are_in_the_ball_and_misclassified(reference, trained_network, data):
    x_adv = reference.verdicts.x_adv
    assert np.abs(x_adv - data[0]).max() <= 0.08 + 1e-6
    assert 0 <= x_adv.min() <= x_adv.max() <= 1
    np.testing.assert_array_equal(
        np.argmax(trained_network(x_adv), 1) == data[1], reference.verdicts.robust
    )


def append_softmax(network):
    return keras.Sequential(
        [keras.Input((8, 8, 1)), network, keras.layers.Rescaling(100.0), keras.layers.Softmax()]
    )


@pytest.mark.parametrize(
    "wrap_model",
    [
        append_softmax,
        lambda f: lambda x: (tf.nn.softmax(f(x)) + tf.nn.softmax(f(x))) / 2,
        lambda f: lambda x: 1000 * f(x),
        lambda f: lambda x: 1e-12 * f(x),
    ],
    ids=["saturated softmax", "averaged probabilities", "huge logits", "tiny logits"],
)
def test_the_output_format_does_not_change_the_verdicts(
    wrap_model, trained_network, data, reference
):
    report = tfrobust.evaluate(wrap_model(trained_network), data, BALL, **NO_CURVES)
    np.testing.assert_array_equal(report.verdicts.robust, reference.verdicts.robust)
    assert report.trusted


def test_one_logit_one_sigmoid_and_two_logits_agree(trained_network, data):
    logit = lambda x: trained_network(x)[:, :1] - trained_network(x)[:, 6:7]  # noqa: E731
    labels = np.ravel(logit(data[0]) > 0)
    forms = [
        logit,
        lambda x: tf.sigmoid(logit(x))[:, 0],
        lambda x: tf.concat([-logit(x), logit(x)], 1),
    ]
    reports = [
        tfrobust.evaluate(f, (data[0], labels), BALL, "apgd-t", **ATTACKS_ONLY) for f in forms
    ]
    assert len({report.robust_accuracy for report in reports}) == 1
    assert reports[0].robust_accuracy < reports[0].clean_accuracy == 1


def encode_thermometer(x):
    return tf.reduce_mean(tf.cast(x[..., None] > (tf.range(16.0) + 0.5) / 16, tf.float32), -1)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: tf.round(x * 31) / 31,
        encode_thermometer,
        lambda x: tf.cast(tf.cast(x * 255, tf.int32), tf.float32) / 255,
    ],
)
@pytest.mark.usefixtures("skip_spot_check")
def test_step_functions_are_detected_and_attacked_with_bpda(step, trained_network, data):
    report = tfrobust.evaluate(
        lambda x: trained_network(step(x)), data, Linf(0.25), "pgd-10", **NO_CURVES
    )
    assert report.attacks[-1]["robust_accuracy"] > 0.5  # what PGD alone would have reported
    assert report.robust_accuracy == 0
    assert any("BPDA" in text for text in report.warnings)


def test_a_model_outside_tensorflow_is_attacked_without_gradients_and_not_trusted(
    trained_network, data, reference
):
    first, bias, second, last = trained_network.get_weights()

    def compute_logits(x):
        hidden = np.maximum(np.asarray(x).reshape(len(x), -1) @ first + bias, 0)
        return tf.constant(hidden @ second + last)

    report = tfrobust.evaluate(compute_logits, (data[0][:20], data[1][:20]), BALL, **NO_CURVES)
    assert report.robust_accuracy <= reference.verdicts.robust[:20].mean() + 0.1
    assert not report.trusted
    assert "gradient is zero" in report.warnings[0]


def test_a_reversed_gradient_is_detected(trained_network, data):
    @tf.custom_gradient
    def reverse_gradient(x):
        return tf.identity(x), lambda upstream: -upstream

    report = tfrobust.evaluate(
        lambda x: trained_network(reverse_gradient(x)), data, BALL, **NO_CURVES
    )
    assert not report.trusted
    assert "without gradients broke" in report.warnings[0]


def test_a_random_model_is_detected_and_no_more_robust(trained_network, data, reference):
    noisy = lambda x: trained_network(x + tf.random.normal(tf.shape(x), stddev=0.05))  # noqa: E731
    report = tfrobust.evaluate(noisy, data, BALL, "apgd-ce-20", **ATTACKS_ONLY)
    assert "random at inference" in " ".join(report.warnings)
    assert report.robust_accuracy <= reference.robust_accuracy + 0.02


def test_constant_and_guessing_models_are_not_trusted(trained_network, data):
    constant = tfrobust.evaluate(
        lambda x: trained_network(x * 1e-6), data, BALL, "fgsm", **NO_CURVES
    )
    assert not constant.trusted
    assert "constant" in constant.warnings[0]
    guessing = tfrobust.evaluate(
        trained_network, (data[0], (data[1] + 1) % 10), BALL, "fgsm", **NO_CURVES
    )
    assert not guessing.trusted
    assert "chance" in guessing.warnings[0]


def test_attacks_leave_batchnorm_and_dropout_unchanged(build_test_network, data):
    network = build_test_network(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))
    before = [variable.numpy() for variable in network.variables]
    report = tfrobust.evaluate(network, data[0], BALL, "pgd-3", **ATTACKS_ONLY)
    assert not any("random" in text for text in report.warnings)
    for variable, old in zip(network.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), old)


def test_a_half_precision_model_is_attacked_in_float32(trained_network, data, reference):
    def convert_to_float16(layer):
        return type(layer).from_config(layer.get_config() | {"dtype": "mixed_float16"})

    half = keras.models.clone_model(trained_network, clone_function=convert_to_float16)
    half.set_weights(trained_network.get_weights())
    report = tfrobust.evaluate(half, data, BALL, "apgd-t-10", **ATTACKS_ONLY)
    assert report.verdicts.x_adv.dtype == np.float32
    assert report.robust_accuracy == pytest.approx(reference.robust_accuracy, abs=0.04)


def test_radius_zero_gives_clean_accuracy_exactly(trained_network, data):
    report = tfrobust.evaluate(trained_network, data, Linf(0), "standard", gammas=())
    assert report.robust_accuracy == report.clean_accuracy
    assert report.trusted


@pytest.mark.parametrize(
    "convert_labels",
    [
        lambda y: y[:, None],
        lambda y: np.eye(10)[y],
        lambda y: y + 1,
        lambda y: y.astype(float),
        lambda y: np.array(list("abcdefghij"))[y],
        list,
    ],
)
def test_every_label_format_gives_the_same_result(convert_labels, trained_network, data):
    a, b = (
        tfrobust.evaluate(trained_network, (data[0], y), BALL, "fgsm", **ATTACKS_ONLY)
        for y in (data[1], convert_labels(data[1]))
    )
    assert (b.clean_accuracy, b.robust_accuracy) == (a.clean_accuracy, a.robust_accuracy)


def test_a_class_that_the_model_lacks_is_refused_by_name(trained_network, data):
    with pytest.raises(InputError, match="lacks the class '12'"):
        tfrobust.evaluate(trained_network, (data[0], np.where(data[1] == 3, 12, data[1])), BALL)


@pytest.mark.parametrize("count", [1, 2, 1025])
def test_each_example_counts_once(count, trained_network, digits):
    report = tfrobust.evaluate(
        trained_network, (digits[0][:count], digits[1][:count]), BALL, "fgsm", **ATTACKS_ONLY
    )
    assert report.examples == report.attacks[0]["attacked"] == count


def test_without_labels_the_result_is_stability(trained_network, data, reference):
    report = tfrobust.evaluate(trained_network, data[0], BALL, **NO_CURVES)
    assert (report.stability, report.robust_accuracy) == (reference.stability, None)


def test_a_model_that_expects_0_to_255_works_with_stated_bounds(trained_network, data, reference):
    report = tfrobust.evaluate(
        lambda x: trained_network(x / 255),
        (data[0] * 255, data[1]),
        Linf(20.4, bounds=(0, 255)),
        **ATTACKS_ONLY,
    )
    assert report.robust_accuracy == reference.robust_accuracy


def test_a_new_radius_seed_or_size_does_not_retrace(build_test_network, data):
    network = build_test_network()
    for seed in range(4):
        tfrobust.evaluate(
            network,
            data[0][: 9 + seed],
            Linf(0.1 + seed / 10),
            f"pgd-{seed + 1}",
            seed=seed,
            **ATTACKS_ONLY,
        )
    functions = engine.get_engine(
        KerasClassifier(network, None), data[0][:4], None
    )._traces._functions.values()
    assert [function.experimental_get_tracing_count() for function in functions] == [1, 1]


def test_a_callable_that_changes_between_calls_is_traced_again(trained_network, data):
    factor = [1.0]
    model = lambda x: factor[0] * trained_network(x)  # noqa: E731
    tfrobust.evaluate(model, data[0], BALL, "fgsm", **ATTACKS_ONLY)
    factor[0] = -1.0
    stale, fresh = (
        tfrobust.evaluate(f, data[0], BALL, "fgsm", **ATTACKS_ONLY)
        for f in (model, lambda x: -trained_network(x))
    )
    assert stale.stability == fresh.stability < 1


def test_candidates_outside_the_ball_do_not_count(trained_network, data):
    class OutOfBallAttack(attacks.Attack):
        def find_perturbation(self, problem):
            return 1 - 2 * problem.region.x

    report = tfrobust.evaluate(
        trained_network, data, BALL, [Round("out-of-ball", OutOfBallAttack(), 1)], **ATTACKS_ONLY
    )
    assert report.robust_accuracy == report.clean_accuracy


def test_an_interrupted_evaluation_resumes(trained_network, data, reference, tmp_path, monkeypatch):
    run_attack, calls = engine.Engine.run_attack, []

    def count_and_interrupt(*arguments):
        calls.append(arguments[1:])
        if len(calls) == 6:
            raise KeyboardInterrupt
        return run_attack(*arguments)

    monkeypatch.setattr(engine.Engine, "run_attack", count_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tfrobust.evaluate(trained_network, data, BALL, journal=tmp_path, **ATTACKS_ONLY)
    report = tfrobust.evaluate(trained_network, data, BALL, journal=tmp_path, **ATTACKS_ONLY)
    assert calls[6][-1] == calls[5][-1]  # The first seed is that of the interrupted batch.
    np.testing.assert_array_equal(report.verdicts.x_adv, reference.verdicts.x_adv)


def test_the_cache_distinguishes_two_functions(tmp_path):
    data = np.float32([[0.1, 0.1], [0.9, 0.9]]), [0, 1]
    robust_accuracy, other_accuracy = (
        tfrobust.evaluate(
            model, data, BALL, "pgd-5", journal=tmp_path, **ATTACKS_ONLY
        ).robust_accuracy
        for model in (lambda x: x[:, :1] - 0.5, lambda x: 9 * x[:, :1] - 8 * x[:, 1:] - 0.5)
    )
    assert (robust_accuracy, other_accuracy) == (1, 0)


def test_smoothing_certifies_nearly_the_true_distance_to_a_hyperplane_and_no_more():
    distances = np.float32([0.0, 0.1, 0.25, 0.4])
    x = np.stack([0.5 + distances, np.full(4, 0.5, "f")], 1)
    certificate = tfrobust.certify(
        lambda x: x[:, :1] - 0.5, (x, [1] * 4), sigma=0.25, samples=20_000
    )
    assert certificate.predictions.tolist() == [-1, 1, 1, 1]
    assert np.all((distances - 0.03 <= certificate.radii) & (certificate.radii <= distances))
    assert certificate.accuracy(0.2) == 0.5


@pytest.mark.usefixtures("skip_spot_check")
def test_the_unlimited_radius_check_tolerates_a_distant_plateau():
    x = np.float32(np.linspace(0.48, 0.52, 30))[:, None] * np.ones(20, "f")

    def compute_logit_with_plateau(x):
        variance = tf.math.reduce_variance(x, 1, keepdims=True)
        return tf.where(variance > 0.01, 1.0, tf.reduce_mean(x, 1, keepdims=True) - 0.5)

    def compute_constant_sign_logit(x):
        return 1e-3 * tf.sin(x[:, :1]) - 5

    def fails_check(model):
        labels = np.ravel(model(x) > 0)
        report = tfrobust.evaluate(model, (x, labels), Linf(0.005), "apgd-ce-5", **NO_CURVES)
        return "at any radius" in " ".join(report.warnings)

    assert fails_check(compute_constant_sign_logit)
    assert not fails_check(compute_logit_with_plateau)


def test_confidence_does_not_stall_the_wasserstein_attack(digits, trained_network):
    x, y = (part[:32] for part in digits)
    report = tfrobust.evaluate(
        lambda x: 1000 * trained_network(x), (x, y), Linf(0.1), "none", gammas=[1.0]
    )
    assert report.clean_accuracy > 0.9
    assert report.wasserstein[0]["accuracy"] < 0.1


def test_saturated_units_do_not_stall_the_wasserstein_attack():
    def classify(x):
        score = 10 * tf.reduce_mean(tf.sigmoid(40 * (x - 0.5)), 1) - 5
        return tf.stack([score, -score], 1)

    x = np.full((8, 16), 0.8, np.float32)
    report = tfrobust.evaluate(classify, (x, [0] * 8), Linf(0.1), "none", gammas=[100.0, 1.0])
    assert [point["accuracy"] for point in report.wasserstein] == [1, 0]


def test_the_decomposition_counts_unstable_misclassified_examples(threshold_model):
    # Correct and stable; correct and unstable; wrong and stable; wrong and unstable, twice.
    x = np.float32([[0.9], [0.52], [0.1], [0.48], [0.49]])
    report = tfrobust.evaluate(threshold_model, (x, [1] * 5), BALL, "pgd-5", **ATTACKS_ONLY)
    expected = {"robust_error": 0.8, "instability": 0.6, "clean_error": 0.6, "bound": 1.2}
    assert report.decomposition == pytest.approx(expected)


def test_examples_that_the_spot_check_breaks_are_not_marked_robust(
    trained_network, data, reference
):
    report = tfrobust.evaluate(trained_network, data, BALL, "square-1", **NO_CURVES)
    assert not report.trusted
    assert "spot check" in report.warnings[0]
    assert report.robust_accuracy == report.attacks[0]["robust_accuracy"]
    assert report.robust_accuracy > reference.robust_accuracy + 0.1
    np.testing.assert_array_equal(report.verdicts.robust, reference.verdicts.robust)
    predictions = np.argmax(trained_network(report.verdicts.x_adv), 1)
    np.testing.assert_array_equal(predictions == data[1], report.verdicts.robust)


def test_a_candidate_of_another_radius_counts_if_it_is_in_the_ball(threshold_model):
    class FixedStep(attacks.Attack):
        def find_perturbation(self, problem):
            return tf.where(problem.region.radius > 0.1, -0.05, 0.0) + 0 * problem.region.x

    rounds = [Round("fixed", FixedStep(), 1)]
    data = np.float32([[0.52], [0.9]]), [1, 1]
    report = tfrobust.evaluate(threshold_model, data, BALL, rounds, radii=[0.2], self_check=False)
    assert report.verdicts.robust.tolist() == [False, True]


def test_without_attacks_only_verified_examples_are_marked_robust(trained_network, data):
    report = tfrobust.evaluate(trained_network, data, BALL, "none")
    assert report.verdicts.robust.mean() == report.verified_accuracy < report.clean_accuracy


def test_checks_and_the_wasserstein_curve_sample_at_random(threshold_model):
    x = np.float32([0.9] * 200 + [0.52] * 100 + [0.1] * 100)[:, None]
    report = tfrobust.evaluate(threshold_model, (x, [1] * 400), BALL, radii=(), self_check=False)
    assert report.wasserstein[0]["examples"] == 64
    assert report.wasserstein[0]["accuracy"] == pytest.approx(0.5, abs=0.12)

    class NoAttack(attacks.Attack):
        def find_perturbation(self, problem):
            return 0 * problem.region.x

    rounds = [Round("no-op", NoAttack(), 1)]
    assert not tfrobust.evaluate(threshold_model, (x, [1] * 400), BALL, rounds, **NO_CURVES).trusted


def test_classes_in_keras_directory_order_are_detected():
    labels = np.arange(120) % 12
    text_order = sorted(map(str, range(12)))
    x = np.eye(12, dtype="f")[[text_order.index(str(label)) for label in labels]]
    reports = [
        tfrobust.evaluate(lambda x: 9 * x, (x, labels), BALL, "none", classes=classes)
        for classes in (None, text_order)
    ]
    assert "--classes=0,1,10,11,2,3,4,5,6,7,8,9" in reports[0].warnings[0]
    assert (reports[1].clean_accuracy, len(reports[1].warnings)) == (1, 1)


@pytest.mark.parametrize(
    ("step", "expected_count", "expected_steps"), [(0.0, 50, 100), (0.075, 200, 1000)]
)
def test_an_adaptive_round_follows_the_gains(threshold_model, step, expected_count, expected_steps):
    class FixedStep(attacks.Attack):
        uses_gradients = False

        def find_perturbation(self, problem):
            return 0 * problem.region.x - step

    rounds = [Round(name, FixedStep(), n, adaptive=True) for name, n in (("a", 100), ("b", 1000))]
    x = np.linspace(0.58, 0.6, 200, dtype="f")[:, None]
    first, second = tfrobust.evaluate(threshold_model, x, BALL, rounds, **ATTACKS_ONLY).attacks
    assert (first["attacked"], second["settings"]["steps"]) == (expected_count, expected_steps)
