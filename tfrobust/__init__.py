"""Adversarially robust classifiers from few labels, in TensorFlow and Keras."""

import os
import platform

import lazy_loader

__version__ = "0.3.0"

# TensorFlow disables oneDNN on older x86 processors, where it is still faster for these graphs.
if platform.machine().lower() in ("x86_64", "amd64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# A model in tf.numpy_function holds one inter-op thread, and needs another if it calls TensorFlow.
if (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) == 1:
    os.environ.setdefault("TF_NUM_INTEROP_THREADS", "2")

# The names in __init__.pyi load on first use, so that `tfrobust --help` does not load TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
