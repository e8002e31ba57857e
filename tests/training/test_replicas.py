import keras
import numpy as np
import pytest
import tensorflow as tf

import tfrobust
from tfrobust import Linf, methods
from tfrobust.data import Augmentation
from tfrobust.experiments.devices import get_mirrored_strategy

BALL = Linf(0.1)


def enter_replica_scope(replica_count):
    if replica_count == 1:
        return tf.distribute.get_strategy().scope()
    cpus = [f"CPU:{i}" for i in range(replica_count)]
    if replica_count == 2:
        return get_mirrored_strategy(*cpus).scope()
    # One process can have only one strategy that reduces by collectives.
    return tf.distribute.MirroredStrategy(cpus, tf.distribute.ReductionToOneDevice()).scope()


def create_named_method(name, build_test_network):
    if name == "teacher":
        return methods.Consistency(BALL, Augmentation(warp=1, tone=1, filters=0.3, cutout=0.3), 0.1)
    if name in ("self_training", "certified"):
        return methods.METHODS[name](BALL, teacher=build_test_network())
    return methods.create_method(methods.METHODS[name], BALL, {})


@pytest.mark.parametrize(
    ("name", "replica_counts"),
    [(name, (2, 4) if name == "pseudo_label" else (3,)) for name in [*methods.METHODS, "teacher"]],
)
def test_updates_agree_on_one_and_several_replicas(
    name, replica_counts, digits, build_test_network, run_train_steps
):
    """Neither stream divides evenly, and with unlabeled data one replica gets no label."""
    results = []
    for replica_count in (1, *replica_counts):
        with enter_replica_scope(replica_count):
            method = create_named_method(name, build_test_network)
            sizes = (2, 11) if method.uses_unlabeled else (7, 0)
            options = {"augmentation": Augmentation(shift=0.2, flip=True), "averaging": 0.9}
            network, sgd = build_test_network(), keras.optimizers.SGD(0.1)
            results.append(
                run_train_steps(network, method, digits, digits[0], sizes, 2, sgd, **options)
            )
    for logs, weights in results[1:]:
        np.testing.assert_allclose(weights, results[0][1], atol=1e-5)
        assert logs == pytest.approx(results[0][0], abs=1e-5)


@pytest.mark.parametrize(
    "variant", ["synchronised", "synchronised VAT", "clipped", "clipped and scaled", "xla"]
)
def test_updates_agree_with_synchronisation_clipping_loss_scaling_and_xla(
    variant, digits, build_test_network, run_train_steps
):
    def compute_update(replica_count):
        with enter_replica_scope(replica_count):
            extra_layers = [keras.layers.BatchNormalization(synchronized=True)] * (
                variant.startswith("synchronised")
            )
            sgd = keras.optimizers.SGD(0.1, global_clipnorm=0.1 if "clipped" in variant else None)
            if "scaled" in variant:
                sgd = keras.optimizers.LossScaleOptimizer(sgd)
            method = methods.Vat(BALL) if "VAT" in variant else methods.Pass(BALL, attack_steps=2)
            return run_train_steps(
                build_test_network(*extra_layers),
                method,
                digits,
                digits[0],
                (25, 225),
                2,
                sgd,
                jit_compile=variant == "xla",
            )[1]

    np.testing.assert_allclose(compute_update(2), compute_update(1), atol=1e-5)


def test_an_overflow_on_one_replica_skips_the_step_on_all(
    digits, build_test_network, run_train_steps
):
    x, y = digits[0][:4].copy(), digits[1][:4]
    for overflow_index in range(2):  # The shuffle sends one of these to each replica.
        order = np.random.default_rng([0, 0, 0]).permutation(4)
        inputs = x.copy()
        inputs[order[overflow_index]] = 1e6
        with enter_replica_scope(2):
            network = build_test_network()
            before = network.get_weights()
            run_train_steps(
                network,
                methods.Supervised(Linf(0.0, bounds=None)),
                (inputs, y),
                sizes=(4, 0),
                precision="float16",
            )
        for weight, initial_weight in zip(network.weights, before, strict=True):
            for copy in network.distribute_strategy.experimental_local_results(weight.value):
                np.testing.assert_array_equal(copy.numpy(), initial_weight)


def test_a_replica_without_labeled_examples_trains_batchnorm(digits, run_train_steps):
    with enter_replica_scope(2):
        layers = [keras.layers.Conv2D(2, 3), keras.layers.BatchNormalization(momentum=0.5)]
        layers += [keras.layers.Flatten(), keras.layers.Dense(10)]
        network = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    x, y = digits[0][:1], digits[1][:1]
    batch_mean = np.mean(layers[0](x), (0, 1, 2))
    with enter_replica_scope(2):
        _, weights = run_train_steps(network, methods.Vat(BALL), (x, y), digits[0], (1, 7))
    assert np.isfinite(weights).all()
    # The mean of one replica's update and the other's unchanged statistics.
    np.testing.assert_allclose(layers[1].moving_mean.numpy(), batch_mean / 4, atol=1e-6)


def test_stored_teacher_logits_are_sharded_with_their_examples(digits, build_test_network):
    def train_weights(replica_count):
        with enter_replica_scope(replica_count):
            method = methods.SelfTraining(Linf(0.0), attack_steps=1)
            model = tfrobust.RobustModel(build_test_network(), method, precision="float32")
            model.compile("sgd", jit_compile=False)
        logits = np.eye(10, dtype=np.float32)[digits[1]]
        batches = tfrobust.data.mix(digits, digits[0], (3, 6), teacher_logits=logits)
        model.fit(batches, steps_per_epoch=1, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_allclose(train_weights(2), train_weights(1), atol=1e-7)


def test_replicas_draw_different_dropout_masks(digits):
    with enter_replica_scope(2):
        layers = [
            keras.layers.Flatten(),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(2, kernel_initializer="zeros"),
        ]
        network = keras.Sequential([keras.Input((8, 8, 1)), *layers])
        model = tfrobust.RobustModel(network, methods.Supervised())
        model.compile("sgd")
    model.fit(
        tfrobust.data.mix((np.ones((2, 8, 8, 1)), [0, 0]), None, (2, 0)),
        steps_per_epoch=1,
        verbose=0,
    )
    assert len(np.unique(network.get_weights()[0][:, 0])) == 3  # kept by none, by one, by both


@pytest.mark.usefixtures("skip_verification")
def test_evaluation_gives_the_same_verdicts_on_replicas(digits, trained_network):
    with enter_replica_scope(2):
        mirrored = keras.models.clone_model(trained_network)
        mirrored.set_weights(trained_network.get_weights())
    data, options = (digits[0][:33], digits[1][:33]), {"radii": (), "self_check": False}
    one, two = (
        tfrobust.evaluate(m, data, BALL, "pgd-5,square-20", **options)
        for m in (trained_network, mirrored)
    )
    assert 0 < one.robust_accuracy < one.clean_accuracy
    np.testing.assert_allclose(two.verdicts.x_adv, one.verdicts.x_adv, atol=1e-6)
