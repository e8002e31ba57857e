"""Training objectives, one paper to a file."""

import dataclasses
import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrobust.methods.base import BallMethod, Method
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.methods.certified import Certified
from tfrobust.methods.consistency import Consistency
from tfrobust.methods.pass_ import Pass
from tfrobust.methods.pgd import Pgd
from tfrobust.methods.pseudo_label import PseudoLabel
from tfrobust.methods.self_training import SelfTraining
from tfrobust.methods.ssdrl import FastSsdrl, Ssdrl
from tfrobust.methods.supervised import Gaussian, Supervised
from tfrobust.methods.trades import Trades
from tfrobust.methods.vat import Vat
from tfrobust.methods.wrm import Wrm
from tfrobust.threats import Ball, Wasserstein
from tfrobust.utils import fields
from tfrobust.utils.errors import InputError, suggest_name
from tfrobust.utils.fields import define_option

__all__ = [
    "METHODS",
    "BallMethod",
    "Batch",
    "Certified",
    "Consistency",
    "FastSsdrl",
    "Gaussian",
    "Method",
    "Network",
    "Pass",
    "Pgd",
    "PseudoLabel",
    "SelfTraining",
    "Ssdrl",
    "Supervised",
    "Term",
    "Trades",
    "Vat",
    "Wrm",
    "define_option",
]

METHODS: dict[str, type[Method]] = {
    "self_training": SelfTraining,
    "certified": Certified,
    "pass": Pass,
    "ssdrl": Ssdrl,
    "fast_ssdrl": FastSsdrl,
    "pgd": Pgd,
    "trades": Trades,
    "wrm": Wrm,
    "vat": Vat,
    "pseudo_label": PseudoLabel,
    "supervised": Supervised,
    "gaussian": Gaussian,
}


def _import_method(name: str) -> object:
    """Imports "MODULE:CLASS". The working directory is searched after the installed packages."""
    if ":" not in name:
        raise InputError(
            f"--method={name} is neither built in nor MODULE:CLASS. {suggest_name(name, METHODS)}"
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # The user's module can raise any exception.
        raise InputError(
            f"Cannot import --method={name}: {type(error).__name__}: {error}. For the class Mart "
            "in my_methods.py in the working directory, pass --method=my_methods:Mart."
        ) from error


def resolve_method_class(method: str | type[Method] | Method) -> type[Method]:
    """Returns the class for a key of `METHODS`, "MODULE:CLASS", a class or an instance."""
    resolved = METHODS.get(method) or _import_method(method) if isinstance(method, str) else method
    method_class = resolved if isinstance(resolved, type) else type(resolved)
    if not issubclass(method_class, Method):
        raise InputError(f"method must be a subclass of tfrobust.methods.Method; got {method!r}.")
    method_class.validate_definition()
    return method_class


def get_method_name(method_class: type[Method]) -> str:
    """The inverse of `resolve_method_class`."""
    names = {builtin_class: name for name, builtin_class in METHODS.items()}
    return names.get(method_class, f"{method_class.__module__}:{method_class.__qualname__}")


def get_method_options(method_class: type[Method]) -> dict[str, fields.OptionSpec]:
    """Returns the options of a method, including its threat's."""
    return fields.get_option_specs(method_class.threat_type) | fields.get_option_specs(method_class)


def create_method(
    method_class: type[Method],
    ball: Ball,
    options: Mapping[str, Any],
    unwhiten: np.ndarray | None = None,
) -> Method:
    """Instantiates a method. A Wasserstein method takes all but the radius from `ball`."""
    threat: Ball | Wasserstein = ball
    if method_class.threat_type is Wasserstein:
        if not ball.is_continuous:
            raise InputError(
                f"--method={get_method_name(method_class)} penalises a Euclidean distance, so it "
                "cannot train against --norm=l0. Use self_training, pass, pgd or trades."
            )
        if unwhiten is not None:  # Whitened perturbations cannot spare single cells.
            ball = dataclasses.replace(ball, bounds=None, missing_marks=False)
        keywords: dict[str, Any] = fields.select_options(Wasserstein, options) | ball.constraints
        threat = Wasserstein(bounds=ball.bounds, scale=ball.scale, unwhiten=unwhiten, **keywords)
    for field in dataclasses.fields(method_class)[1:]:
        if field.init and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"The field {method_class.__name__}.{field.name} needs a default.")
    return method_class(threat, **fields.select_options(method_class, options))
