"""Faster CPU equivalents of stock TensorFlow and Keras operations.

The environment variable TFROBUST_CPU_KERNELS=0 disables them.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfrobust.kernels.backprop import CONV2D_GRADIENT
from tfrobust.kernels.layers import METHOD_OVERRIDES
from tfrobust.utils import hardware
from tfrobust.utils.layer_utils import get_leaf_layers


def is_enabled() -> bool:
    return hardware.is_cpu_graph() and os.environ.get("TFROBUST_CPU_KERNELS") != "0"


@contextlib.contextmanager
def use_cpu_kernels(model: Callable[..., Any]) -> Iterator[None]:
    """Traces `model`'s stock layers with the faster kernels, and restores the layers on exit.

    It has no effect in eager mode, on a GPU, or on subclasses of the stock layers.
    """
    with contextlib.ExitStack() as stack:
        if is_enabled():
            graph = tf.compat.v1.get_default_graph()
            stack.enter_context(graph.gradient_override_map({"Conv2D": CONV2D_GRADIENT}))
            for layer in get_leaf_layers(model):
                name, method = METHOD_OVERRIDES.get(type(layer), (None, None))
                if method and name not in vars(layer):
                    vars(layer)[name] = functools.partial(method, layer)
                    stack.callback(vars(layer).pop, name)
        yield


def disable_inlining(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `function` out of a loop's graph, where pooling's gradient is eight times slower."""
    if not is_enabled():
        return function
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})
