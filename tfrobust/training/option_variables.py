"""A method's options as variables, so that one traced step serves many values."""

import copy
from collections.abc import Iterable
from typing import TypeVar

import tensorflow as tf

from tfrobust import methods
from tfrobust.utils.fields import get_option_specs

Owner = TypeVar("Owner")


def list_variable_options(method_class: type[methods.Method]) -> list[str]:
    """The options with a search range. A user's method may branch on any, so it has none."""
    specs = methods.get_method_options(method_class) if method_class.is_builtin() else {}
    return [name for name, spec in specs.items() if spec.search]


class OptionVariables:
    def __init__(self, names: Iterable[str] = ()) -> None:
        self._variables = {name: tf.Variable(0.0, trainable=False, name=name) for name in names}

    def assign_options(self, method: methods.Method) -> None:
        for name, variable in self._variables.items():
            variable.assign(getattr(method if hasattr(method, name) else method.threat, name))

    def substitute_options(self, method: methods.Method) -> methods.Method:
        """Returns a copy of `method` in which it and its threat have tensors for those options."""
        if not self._variables:
            return method
        return self._copy_with_tensors(method, threat=self._copy_with_tensors(method.threat))

    def _copy_with_tensors(self, owner: Owner, **changes: object) -> Owner:
        names = self._variables.keys() & get_option_specs(type(owner)).keys()
        changes |= {name: tf.convert_to_tensor(self._variables[name]) for name in sorted(names)}
        owner = copy.copy(owner)  # `dataclasses.replace` would validate the tensors as numbers.
        vars(owner).update(changes)
        return owner
