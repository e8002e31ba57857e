"""A user's own subclass of `Method`."""

import dataclasses
import sys

import numpy as np
import pytest
import tensorflow as tf

from tfrobust import InputError, Linf, losses, methods

BALL = Linf(0.1)


def define_method(compute_terms=None, base=methods.BallMethod, **attributes):
    def compute_default_terms(self, network, batch, x_adv):
        logits = batch.select_labeled(network.call_training(batch.x))
        loss = losses.compute_cross_entropy(logits, batch.y)
        return {"labeled": batch.average_labeled(loss, self.weight)}

    namespace = {"compute_loss_terms": compute_terms or compute_default_terms, **attributes}
    namespace |= {"__annotations__": {"weight": float}, "weight": 1.0}
    return dataclasses.dataclass(frozen=True)(type("Custom", (base,), namespace))


@pytest.mark.parametrize("base", [methods.Method, methods.SelfTraining])
def test_a_subclass_has_options_and_trains(base, digits, build_test_network, run_train_steps):
    method_class = define_method(
        base=base, find_adversarial_inputs=lambda *_: None, uses_unlabeled=False
    )
    method = methods.create_method(method_class, BALL, {"weight": 2.0})
    logs, _ = run_train_steps(build_test_network(), method, digits)
    assert logs["loss"] == pytest.approx(2 * logs["labeled"])
    with pytest.raises(InputError, match="weight must be a number"):
        method_class(BALL, weight="high")


def test_a_method_resolves_from_the_working_directory(tmp_path, monkeypatch):
    source = "from tfrobust import methods\nclass Own(methods.Pgd): pass\n"
    (tmp_path / "own_methods.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    method_class = methods.resolve_method_class("own_methods:Own")
    assert methods.get_method_name(method_class) == "own_methods:Own"
    assert methods.resolve_method_class(method_class(BALL)) is method_class
    assert methods.get_method_name(methods.resolve_method_class("pass")) == "pass"


class Undecorated(methods.Pgd):
    weight: float = 1.0


@dataclasses.dataclass(frozen=True)
class RequiredField(methods.Pgd):
    weight: float = dataclasses.field(kw_only=True)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("trade", "Did you mean 'trades'"),
        ("missing_module:Own", "No module named 'missing_module'"),
        ("math:Own", "has no attribute 'Own'"),
        ("fractions:Fraction", "subclass of tfrobust.methods.Method"),
        (methods.BallMethod, "must define compute_loss_terms"),
        (Undecorated, "@dataclasses.dataclass"),
        (RequiredField, "RequiredField.weight needs a default"),
        (define_method(stages=("teacher", "student")), "a field `teacher`"),
    ],
)
def test_an_invalid_definition_is_refused(method, message):
    with pytest.raises(InputError, match=message):
        methods.create_method(methods.resolve_method_class(method), BALL, {})


@pytest.mark.parametrize(
    ("compute_terms", "message"),
    [
        (lambda self, network, batch, _: tf.reduce_sum(batch.x), "must return a dict"),
        (lambda self, network, batch, _: {"a": batch.average_all(tf.ones([]))}, "not reduced"),
        (lambda self, network, batch, _: batch.select_unlabeled(batch.x), "uses_unlabeled = True"),
        (lambda self, network, batch, _: self.run_pgd_attack(network, batch, batch.y[1:]), "rows"),
    ],
)
def test_a_misused_hook_is_refused(
    compute_terms, message, digits, build_test_network, run_train_steps
):
    with pytest.raises(InputError, match=message):
        run_train_steps(build_test_network(), define_method(compute_terms)(BALL), digits)


def test_an_unlabeled_stream_is_never_dropped_silently(digits, build_test_network, run_train_steps):
    with pytest.raises(InputError, match="uses_unlabeled"):
        run_train_steps(build_test_network(), define_method()(BALL), digits, digits[0])
    weights = []
    for method in (define_method(uses_unlabeled=False)(BALL), methods.Supervised()):
        with pytest.warns(UserWarning, match="uses_unlabeled"):
            weights.append(run_train_steps(build_test_network(), method, digits, digits[0])[1])
    np.testing.assert_array_equal(*weights)
