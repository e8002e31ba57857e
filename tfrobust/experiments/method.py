"""The requested method, built in or a user's own, with its options."""

import dataclasses
import hashlib
import inspect
import marshal
import re
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from tfrobust import methods
from tfrobust.experiments.options import ExperimentOptions, MethodOptions
from tfrobust.threats import Ball, Linf
from tfrobust.utils.errors import InputError, format_names, suggest_name
from tfrobust.utils.fields import Scalar, get_option_specs, get_option_values, parse_number

Options = TypeVar("Options", bound=ExperimentOptions)

DEFAULT_METHOD = "self_training"
_DEFAULT_METHODS: dict[str | None, str] = {"edit": "certified"}  # by --norm


@dataclasses.dataclass(frozen=True)
class MethodConfig:
    """A method's class and option values. `instance` is the object that the user passed, if any."""

    method_class: type[methods.Method]
    options: Mapping[str, Scalar | None]
    instance: methods.Method | None = None

    @property
    def name(self) -> str:
        return methods.get_method_name(self.method_class)

    @property
    def has_teacher(self) -> bool:
        return "teacher" in self.method_class.stages

    def with_defaults(self, defaults: Mapping[str, Scalar]) -> "MethodConfig":
        """Fills in every option: from `defaults` where it has one, else from the class."""
        specs = methods.get_method_options(self.method_class)
        filled = {name: defaults.get(name, spec.default) for name, spec in specs.items()}
        return dataclasses.replace(self, options=filled | dict(self.options))  # type: ignore[arg-type]

    def create_method(self, ball: Ball, unwhiten: np.ndarray | None = None) -> methods.Method:
        method = methods.create_method(self.method_class, ball, self.options, unwhiten)
        return dataclasses.replace(method, **self._get_other_fields())

    def _get_other_fields(self) -> dict[str, Any]:
        """Returns the instance's fields that no flag can hold."""
        fields = dataclasses.fields(self.instance) if self.instance else ()
        names = {field.name for field in fields if field.init} - {"threat", *self.options}
        return {name: getattr(self.instance, name) for name in sorted(names)}

    def compute_source_digest(self) -> str | None:
        """Identifies a user's own method by its source and fields. None for a built-in one."""
        sources = [
            _read_source(base)
            for base in self.method_class.__mro__
            if issubclass(base, methods.Method) and not base.is_builtin()
        ]
        if not sources and self.instance is None:
            return None
        fields = re.sub(r" at 0x\w+", "", repr(self._get_other_fields()))
        return hashlib.sha256(b"".join(sources) + fields.encode()).hexdigest()


def _read_source(method_class: type) -> bytes:
    """Returns the class's whole module, or in an interactive session its functions' bytecode."""
    try:
        return inspect.getsource(sys.modules[method_class.__module__]).encode()
    except (KeyError, OSError, TypeError):
        functions = filter(inspect.isfunction, vars(method_class).values())
        return b"".join(marshal.dumps(function.__code__, 2) for function in functions)


def adopt_instance_threat(options: Options) -> Options:
    """Takes the norm and the radius from a method instance, and refuses different ones."""
    threat = getattr(options.method, "threat", None)
    if not isinstance(options.method, methods.Method) or not isinstance(threat, Ball):
        return options
    if np.ndim(threat.scale) or threat.scale != 1:
        raise InputError("A method's threat cannot have a scale here. Use epsilon= and frozen=.")
    if threat.epsilon == 0:  # The default of the methods that have no adversary.
        return options
    epsilon = threat.epsilon if options.epsilon is None else options.epsilon
    if (options.norm or threat.norm, parse_number(str(epsilon), "epsilon")) != (
        threat.norm,
        threat.epsilon,
    ):
        raise InputError(f"The method's threat is {threat}. Remove norm= and epsilon=.")
    bounds: Any = None if threat.bounds == Linf(0.0).bounds else threat.bounds
    return dataclasses.replace(
        options, norm=threat.norm, epsilon=epsilon, bounds=options.bounds or bounds
    )


def resolve_method(options: ExperimentOptions) -> MethodConfig:
    """Returns the method with the options that the user gave, validated."""
    default = _DEFAULT_METHODS.get(options.norm, DEFAULT_METHOD)
    method_class = methods.resolve_method_class(options.method or default)
    specs, flags = methods.get_method_options(method_class), get_option_specs(type(options))
    if taken := (specs.keys() & flags.keys()) - get_option_specs(MethodOptions).keys():
        raise InputError(f"The method's field {format_names(taken)} is a flag already. Rename it.")
    instance = options.method if isinstance(options.method, methods.Method) else None
    values = get_option_values(options, MethodOptions)
    values = {name: value for name, value in values.items() if value is not None}
    if instance is not None:
        values = get_option_values(instance.threat) | get_option_values(instance) | values
    config = MethodConfig(method_class, values | dict(options.custom_options), instance)
    for name, value in config.options.items():
        if name in specs:
            specs[name].validate_value(name, value)
        elif name in flags:
            raise InputError(
                f"--{name} is not an option of --method={config.name}, whose options are "
                f"{format_names(specs) or 'none'}. Remove it, or change the method."
            )
        else:
            raise InputError(f"There is no option {name!r}. {suggest_name(name, flags | specs)}")
    if not config.has_teacher and (
        options.teacher or options.teacher_steps or options.encoder not in ("auto", "none")
    ):
        raise InputError(
            "--teacher, --teacher_steps and --encoder need a method with a teacher; "
            f"{config.name} has none."
        )
    method_class.resolve_precision(options.precision)
    return config
