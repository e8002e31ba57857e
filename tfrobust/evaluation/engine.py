"""Runs a classifier of any kind: its measured properties, its predictions and traced attacks."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfrobust import kernels, losses
from tfrobust.attacks import Problem, RowAttack, RowProblem, surrogates
from tfrobust.attacks.base import LogitsFn
from tfrobust.attacks.incremental import IncrementalModel, create_incremental_model
from tfrobust.evaluation.suites import Round, is_image
from tfrobust.evaluation.trace_cache import BatchFn, TraceCache
from tfrobust.models.base import Classifier, NumpyClassifier
from tfrobust.networks.outputs import OutputFormat, call_model
from tfrobust.networks.precision import use_precision
from tfrobust.threats import Ball, Linf, Threat, ascent
from tfrobust.utils import hardware
from tfrobust.utils.layer_utils import get_leaf_layers, supports_xla
from tfrobust.utils.rng import StatelessRng

Model = Callable[..., Any]

GRADIENT_DRAW_COUNT, VOTE_COUNT = 8, 15  # calls of a stochastic model
_recent_engines: collections.deque["Engine"] = collections.deque(maxlen=2)


def _are_close(a: ArrayLike, b: ArrayLike, tolerance: float) -> bool:
    """Whether max|a - b| ≤ tolerance · max|a|."""
    a, b = (np.asarray(values).astype(np.float32).ravel() for values in (a, b))
    max_error = tolerance * np.abs(np.nan_to_num(a)).max()
    return bool(np.allclose(a, b, rtol=0, atol=max_error, equal_nan=True))


def get_engine(classifier: Classifier, sample: np.ndarray, jit_compile: bool | None) -> "Engine":
    """Reuses a recent model's `Engine`, and so its traces, if they still match the model."""
    model = classifier.function
    for engine in _recent_engines:
        if (
            (engine.model, engine.jit_compile) == (model, jit_compile)
            and engine.sample.shape[1:] == sample.shape[1:]
            and engine.output_format == OutputFormat.infer(model, sample)
            and (not engine.is_traceable or engine.is_trace_valid(sample))
        ):
            engine.sample = sample
            return engine
    _recent_engines.appendleft(Engine(classifier, sample, jit_compile))
    return _recent_engines[0]


class Engine:
    """Batches, traces and distributes the calls of a `Classifier`.

    Attributes:
        sample: A few float32 inputs.
        is_stochastic: Whether two calls on one input differ.
        is_traceable: Whether the model runs inside a graph, and not through `tf.py_function`.
        has_step_functions: Whether it has roundings or thresholds that BPDA can smooth.
        batch_size: The maximum number of model inputs in one pass on one replica.
    """

    def __init__(
        self, classifier: Classifier, sample: np.ndarray, jit_compile: bool | None
    ) -> None:
        self.classifier, self.capabilities = classifier, classifier.capabilities
        self.model = model = classifier.function
        self.sample, self.jit_compile = sample, jit_compile
        self.output_format = OutputFormat.infer(model, sample)
        self.strategy = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
        outputs = self._call_model(sample)
        self.is_stochastic = not all(
            _are_close(outputs, self._call_model(sample), 1e-6) for _ in range(2)
        )
        self.is_traceable = self.has_step_functions = False
        # A model that leaves TensorFlow can raise any exception while it is traced.
        with contextlib.suppress(Exception):
            function = tf.function(lambda x: call_model(model, x), autograph=False)
            self._trace = function.get_concrete_function(tf.TensorSpec([None, *sample.shape[1:]]))
            self.is_traceable = self.is_trace_valid(sample)
            self.has_step_functions = self.is_traceable and surrogates.has_step_functions(
                self._trace.graph
            )
        uses_xla = (
            (hardware.has_gpu() if jit_compile is None else jit_compile)
            and self.is_traceable
            and not self.is_stochastic
            and classifier.network is not None
            and supports_xla(model, sample)
        )
        self._traces = TraceCache(self.strategy, uses_xla, self.capabilities.has_gradients)
        value_count = 1_600_000 if hardware.has_gpu() else 200_000
        self.batch_size = 2 ** int(math.log2(np.clip(value_count // sample[0].size, 8, 2048)))
        self.batch_size //= GRADIENT_DRAW_COUNT if self.is_stochastic else 1

    @property
    def supports_bfloat16(self) -> bool:
        """Whether a search in bfloat16 is faster. Table columns may need more digits."""
        is_native = hardware.get_native_precision() == "bfloat16"
        return is_native and self._is_plain_image_model and not self.has_step_functions

    @property
    def _is_plain_image_model(self) -> bool:
        is_plain = self.classifier.network is not None and self.is_traceable
        return is_plain and not self.is_stochastic and is_image(self.sample.shape[1:])

    @functools.cached_property
    def _incremental_model(self) -> IncrementalModel | None:
        if not self._is_plain_image_model or hardware.has_gpu() or self._traces.uses_xla:
            return None
        return create_incremental_model(self.model, self.sample, self.output_format)

    def _call_model(self, x: np.ndarray | tf.Tensor) -> tf.Tensor:
        return call_model(self.model, tf.convert_to_tensor(x))

    def is_trace_valid(self, sample: np.ndarray) -> bool:
        """Whether the trace matches the model. Tracing freezes Python and NumPy values."""
        outputs = self._trace(tf.constant(sample))
        if self.is_stochastic:
            return not _are_close(outputs, self._trace(tf.constant(sample)), 1e-6)
        is_half_precision = self.classifier.network is not None and any(
            "16" in layer.compute_dtype for layer in get_leaf_layers(self.model)
        )
        return _are_close(self._call_model(sample), outputs, 0.05 if is_half_precision else 1e-3)

    def _create_logits_fn(self, uses_bpda: bool = False, uses_bfloat16: bool = False) -> LogitsFn:
        def call_eagerly(x: tf.Tensor) -> tf.Tensor:
            # The zero term defines a gradient for models that have none.
            return tf.cast(self._call_model(x), tf.float32) + 0 * tf.reduce_sum(x)

        def compute_logits(x: tf.Tensor) -> tf.Tensor:
            if uses_bfloat16:
                with use_precision(self.model, "bfloat16"):
                    return self.output_format.to_logits(self._call_model(x))
            if self.is_traceable:
                return self.output_format.to_logits(self._call_model(x))
            return self.output_format.to_logits(tf.py_function(call_eagerly, [x], tf.float32))

        logits_fn = surrogates.apply_bpda(compute_logits) if uses_bpda else compute_logits
        if self.is_stochastic:
            return surrogates.average_draws(logits_fn, GRADIENT_DRAW_COUNT)
        return logits_fn

    def _get_shard_size(self, width: int) -> int:
        return max(self.batch_size // width, hardware.MIN_BATCH_SIZE)

    def get_first_batch(self, indices: np.ndarray, width: int) -> np.ndarray:
        """Returns a full batch, or half of `indices` if the second batch would be the last."""
        max_size = self._get_shard_size(width) * self.strategy.num_replicas_in_sync
        return self.split_batches(indices[: 2 * max_size], width)[0]

    def split_batches(self, indices: np.ndarray, width: int = 1) -> list[np.ndarray]:
        """Splits `indices` evenly, for an attack with `width` model inputs per example."""
        max_size = self._get_shard_size(width) * self.strategy.num_replicas_in_sync
        return np.array_split(indices, math.ceil(len(indices) / max_size)) if len(indices) else []

    def _map_batches(
        self, function: Callable[..., np.ndarray], arrays: Sequence[np.ndarray], width: int = 1
    ) -> np.ndarray:
        """Applies `function` in batches. If memory runs out, halves `batch_size` and retries."""
        while True:
            batches = self.split_batches(np.arange(len(arrays[0])), width)
            try:
                return np.concatenate([function(*(a[batch] for a in arrays)) for batch in batches])
            except tf.errors.ResourceExhaustedError:
                if self._get_shard_size(width) == hardware.MIN_BATCH_SIZE:
                    raise
                self.batch_size //= 2

    def _run_traced(
        self,
        key: Hashable,
        batch_fn: BatchFn,
        arrays: Sequence[np.ndarray],
        constants: Sequence[np.ndarray | np.generic] = (),
        width: int = 1,
    ) -> np.ndarray:
        def run_batch(*batch: np.ndarray) -> np.ndarray:
            shard_size = self._get_shard_size(width)
            return self._traces.run_function(key, batch_fn, batch, constants, shard_size)

        try:
            return self._map_batches(run_batch, arrays, width)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            if not self._traces.uses_xla:
                raise
        self._traces = TraceCache(self.strategy, False, True)  # An op has no XLA kernel.
        return self._map_batches(run_batch, arrays, width)

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        if isinstance(self.classifier, NumpyClassifier):  # A call is costly, so no batch is split.
            return self.output_format.to_logits(self.classifier.query_model(x)).numpy()
        return self._run_traced("logits", lambda _, x: self._create_logits_fn()(x), [x])

    def compute_gradients(self, x: np.ndarray, labels: np.ndarray, uses_bpda: bool) -> np.ndarray:
        """Returns the input gradient of the log-odds loss, including non-finite values."""
        uses_bpda = uses_bpda and self.has_step_functions

        def compute_gradient(_: tf.Tensor, x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            logits_fn = self._create_logits_fn(uses_bpda)
            return ascent.compute_value_and_gradient(
                lambda x: (losses.compute_log_odds(logits_fn(x), labels), ()),
                x,
                keep_non_finite=True,
            ).gradient

        return self._run_traced(("gradients", uses_bpda), compute_gradient, [x, labels])

    def create_row_problem(self, threat: Ball, x: np.ndarray, labels: np.ndarray) -> RowProblem:
        return RowProblem(self.compute_logits, threat, x, labels, self.classifier.trees)

    def run_attack(
        self,
        round_: Round,
        threat: Threat,
        batch: Sequence[np.ndarray],
        seed: tuple[int, int],
        offsets: ArrayLike = 0,
    ) -> np.ndarray:
        """Returns the candidates of one run on `batch`: the inputs, labels and targets.

        The attack sees the logits plus `offsets`, which has one value for each class.
        """
        x_adv = self._find_candidates(round_, threat, batch, seed, offsets)
        return self.classifier.canonicalize_inputs(x_adv)

    def _find_candidates(
        self,
        round_: Round,
        threat: Threat,
        batch: Sequence[np.ndarray],
        seed: tuple[int, int],
        offsets: ArrayLike,
    ) -> np.ndarray:
        attack = round_.attack
        offsets = np.broadcast_to(offsets, self.output_format.classes).astype(np.float32)
        if isinstance(attack, RowAttack):
            rows = attack.create_problem(
                lambda x: self.compute_logits(x) + offsets,
                threat,
                *batch[:2],
                self.classifier.trees,
            )
            x_adv = attack.find_candidates(rows, round_.steps, np.random.default_rng(seed))
            return x_adv.reshape(batch[0].shape)
        arrays, region_type = threat.get_region_arrays(), type(threat).region_type
        uses_bpda = round_.uses_bpda and self.has_step_functions and attack.uses_gradients
        uses_bfloat16 = round_.allows_bfloat16 and self.supports_bfloat16
        is_local = attack.makes_local_changes and isinstance(threat, Linf) and not offsets.any()
        incremental_model = self._incremental_model if is_local else None

        def find_candidates(*tensors: tf.Tensor) -> tf.Tensor:
            indices, x, labels, targets, radius, *region_tensors, steps, logit_offsets, seed = (
                tensors
            )
            replica_count = self.strategy.num_replicas_in_sync
            rng = StatelessRng(
                seed, tf.shape(x)[0] * replica_count, indices if replica_count > 1 else None
            )
            region = region_type(x, radius, **dict(zip(arrays, region_tensors, strict=True)))
            logits_fn = self._create_logits_fn(uses_bpda, uses_bfloat16)
            problem = Problem(
                lambda x: logits_fn(x) + logit_offsets,
                region,
                labels,
                targets,
                steps,
                rng,
                self._traces.uses_xla,
                incremental_model if kernels.is_enabled() else None,
            )
            return region.apply_perturbation(attack.find_perturbation(problem))

        constants: list[np.ndarray | np.generic] = [np.float32(threat.radius), *arrays.values()]
        constants += [np.int32(round_.steps), offsets, np.array(seed, np.int32)]
        shapes = [(name, array.shape) for name, array in arrays.items()]
        key = (attack, region_type, uses_bpda, uses_bfloat16, is_local, *shapes)
        return self._run_traced(key, find_candidates, batch, constants, attack.width)

    def collect_votes(self, x: np.ndarray, call_count: int | None = None) -> np.ndarray:
        """Returns the predicted classes of the unmodified model, one column for each call.

        The calls are eager and without TF32, so no optimization of the attacks affects them.
        """

        def predict_batch(x: np.ndarray) -> np.ndarray:
            if isinstance(self.classifier, NumpyClassifier):
                return self.output_format.predict_classes(self.classifier.query_model(x))
            padded = np.resize(x, (hardware.round_up_batch_size(len(x)), *x.shape[1:]))
            return self.output_format.predict_classes(self._call_model(padded))[: len(x)]

        call_count = call_count or (VOTE_COUNT if self.is_stochastic else 1)
        with hardware.disable_tf32():
            return np.stack([self._map_batches(predict_batch, [x]) for _ in range(call_count)], 1)

    def predict_classes(self, x: np.ndarray) -> np.ndarray:
        """Returns the predicted classes; for a stochastic model, the mode of its votes."""
        votes = self.collect_votes(x)
        agreement_counts = (votes[:, :, None] == votes[:, None, :]).sum(2)
        return votes[np.arange(len(x)), agreement_counts.argmax(1)]
