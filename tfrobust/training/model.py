"""`RobustModel`, which holds the only `train_step`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.data import streams
from tfrobust.data.augmentation import Augmentation
from tfrobust.data.labels import LabelEncoder
from tfrobust.methods import Batch, Method
from tfrobust.methods.batch import PSEUDO_LABELS, validate_terms
from tfrobust.networks.outputs import OutputFormat
from tfrobust.networks.precision import use_precision
from tfrobust.networks.snapshot import preserve_weights
from tfrobust.training import inputs, replicas, weights_file
from tfrobust.training.muon import Muon
from tfrobust.training.option_variables import OptionVariables
from tfrobust.training.state import RunningMeans, TrainingState
from tfrobust.training.stateless_network import StatelessNetwork
from tfrobust.training.validation import ValidationAttack
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike
from tfrobust.utils.layer_utils import has_synchronized_layers, is_perceptron, supports_xla
from tfrobust.utils.rng import StatelessRng


@keras.saving.register_keras_serializable("tfrobust")
class RobustModel(keras.Model):
    """Trains any Keras classifier by a `Method`, under Keras's own `fit`.

    `network` is trained in place. For several devices, create the network and the wrapper, and
    call `compile`, in the strategy's scope.

    Args:
        network: Ends in logits, a softmax, one logit or one sigmoid.
        method: The objective, from `tfrobust.methods`.
        augmentation: Applied to both streams inside the step.
        ramp_steps: The radius grows linearly from zero over this many steps.
        averaging: The decay of an exponential moving average (EMA) of the weights, or 0 for none.
            See `apply_ema_weights`.
        precision: Of the hidden layers' arithmetic. Weights, perturbations and losses stay float32.
        seed: With the step index, determines every random draw.

    Attributes:
        uses_xla: Whether XLA compiles the step. `prepare` sets it.
        option_variables: Replace the method's options of the same names in the traced step.
    """

    def __init__(
        self,
        network: keras.Model,
        method: Method,
        *,
        augmentation: Augmentation | None = None,
        ramp_steps: int = 0,
        averaging: float = 0.0,
        precision: str = "auto",
        seed: int = 0,
    ) -> None:
        if not isinstance(method, Method):
            raise InputError(
                f"method must be an instance such as tfrobust.methods.Pass(threat); got {method!r}."
            )
        super().__init__()
        self.network, self.method, self.augmentation = network, method, augmentation
        self.ramp_steps, self.seed = ramp_steps, seed
        self.precision = method.resolve_precision(precision)
        self.state, self.option_variables = TrainingState(averaging), OptionVariables()
        self._label_encoder: LabelEncoder | None = None
        self._validation_attack = ValidationAttack(network, method.threat)
        self._first_steps: MutableMapping[tf.data.Dataset, int] = weakref.WeakKeyDictionary()
        self.reset_metrics()
        self.built = True

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self.network(self.method.threat.convert_inputs(x), training=training)

    def compile(
        self, optimizer: Any = "adam", *, jit_compile: bool | str = "auto", **kwargs: Any
    ) -> None:
        """As in Keras, without `loss` and `metrics`: the method defines those."""
        if kwargs.get("loss") or kwargs.get("metrics"):
            raise InputError("The method defines the loss and the metrics. Pass only an optimizer.")
        optimizer = keras.optimizers.get(optimizer)
        uses_float16 = "float16" in (self.precision, self.network.compute_dtype)
        if uses_float16 and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        # Keras would disable XLA under replicas, so `make_train_function` applies it instead.
        self._requested_xla = False if kwargs.get("run_eagerly") else jit_compile
        self.uses_xla: bool | None = None
        super().compile(optimizer=optimizer, jit_compile=False, **kwargs)

    def _resolve_xla(self, batch: dict[str, np.ndarray], sample: np.ndarray) -> bool:
        if self._requested_xla != "auto":
            return bool(self._requested_xla)
        if hardware.has_gpu():
            self.uses_xla = supports_xla(self.network, sample)
        else:  # XLA fuses a perceptron's many small ops, and is far slower at convolutions.
            is_faster = self.precision == "float32" and self.method.suits_cpu_xla
            self.uses_xla = is_faster and is_perceptron(self.network)
        if self.uses_xla and self.method.runs_user_code:
            return hardware.compiles_with_xla(self._compute_gradients, batch)
        return self.uses_xla

    def prepare(self, batches: tf.data.Dataset) -> None:
        """Validates the first batch and creates every variable. `fit` calls this."""
        strategy = self.distribute_strategy
        batch = inputs.read_first_batch(batches, self.method, strategy.num_replicas_in_sync)
        if not self.compiled:
            raise InputError("Call compile first, with an optimizer.")
        self._label_encoder = streams.get_label_encoder(batches) or self._label_encoder
        with replicas.enter_scope(strategy):
            sample = self.method.threat.convert_inputs(batch["x"][:8]).numpy()
            self._output = OutputFormat.infer(self.network, sample)
            self.method = self.method.adapt_to_data(sample, self._output.classes)
            inputs.validate_label_range(batch, self._output.classes)
            if not self.network.trainable_weights:
                raise InputError("The network has no trainable weights. Unfreeze some layers.")
            self._build_variables(self._output.classes)
        if self.uses_xla is None:
            self.uses_xla = self._resolve_xla(tf.nest.map_structure(tf.constant, batch), sample)

    def _build_variables(self, classes: int) -> None:
        self.state.build(self.network, classes)
        if self.compiled and not self.optimizer.built:
            self.optimizer.build(self.network.trainable_weights)

    def fit(self, x: tf.data.Dataset, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`, on the data set that `tfrobust.data.mix` returns.

        A second call on the same data set continues with its next batch.
        """
        self.prepare(x)
        inputs.validate_fit_options(x, kwargs)
        classes = self._output.classes
        if (validation_data := kwargs.get("validation_data")) is not None:
            kwargs["validation_data"] = self._read_validation_data(
                validation_data, kwargs.pop("validation_steps", None)
            )
        if x.cardinality() < 0:  # Keras would restart from the first batch.
            step = int(self.state.step.numpy())
            x = streams.skip_batches(x, step - self._first_steps.setdefault(x, step))
        x = x.map(lambda batch: inputs.validate_label_range(batch, classes))
        batches = replicas.broadcast_batches(x, self.distribute_strategy)
        allows_tf32 = self.method.supports_half_precision
        try:
            with contextlib.nullcontext() if allows_tf32 else hardware.disable_tf32():
                return super().fit(batches, *args, **{"shuffle": False, **kwargs})
        except tf.errors.InvalidArgumentError as error:
            raise inputs.translate_assertion(error) from None

    def _maybe_symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        """Overrides a private Keras method that fails in a cluster. `prepare` replaces it."""

    def make_train_function(self, force: bool = False) -> None:
        if getattr(self, "train_function", None) is not None and not force:
            return
        strategy, step = self.distribute_strategy, self.train_step
        if self.uses_xla and strategy.num_replicas_in_sync == 1:
            step = tf.function(step, jit_compile=True, autograph=False)

        def run_step(iterator: Any) -> dict[str, tf.Tensor]:
            with use_precision(self.network, self.precision):
                logs = strategy.run(step, (next(iterator),))
            return strategy.experimental_local_results(logs)[0]

        self.compiled_step = (
            run_step if self.run_eagerly else tf.function(run_step, autograph=False)
        )

        def run_steps(iterator: Any) -> dict[str, tf.Tensor]:
            for _ in range(self.steps_per_execution):
                self._means.add_logs(self.compiled_step(iterator))
            return self._means.compute_means()

        self.train_function: Callable[[Any], Any] = run_steps

    def train_step(self, data: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Takes the global batch. Each replica computes the gradients of its own shard."""
        compute_gradients = self._compute_gradients
        is_replicated = hardware.get_replica_info()[1] > 1
        if self.uses_xla and is_replicated and not has_synchronized_layers(self.network):
            compute_gradients = tf.function(
                lambda data: self._compute_gradients(data), jit_compile=True, autograph=False
            )
        gradients, updates, means = compute_gradients(data)
        gradients = replicas.aggregate_gradients(gradients, self.optimizer)
        logs = replicas.sum_over_replicas(means)

        def update_variables(gradients: Any, updates: Any, fractions: tf.Tensor | None) -> None:
            self.optimizer.apply(gradients, self.network.trainable_weights)
            self.state.finish_step(updates, fractions)

        # On a CPU, XLA slows convolutions, but halves the time of Muon's passes over the weights.
        is_fused = self._requested_xla == "auto" and isinstance(self.optimizer, Muon)
        if is_fused and not (self.uses_xla or is_replicated):
            update_variables = tf.function(update_variables, jit_compile=True, autograph=False)
        update_variables(gradients, updates, logs.pop(PSEUDO_LABELS, None))
        return logs

    def _create_shard(self, data: dict[str, tf.Tensor]) -> Batch:
        uses_unlabeled = self.method.uses_unlabeled
        parts = data["x"], data["unlabeled"] if uses_unlabeled else data["unlabeled"][:0]
        sizes = parts[0].shape[0], parts[1].shape[0]
        index, replica_count = hardware.get_replica_info()
        indices = tf.range(index, sum(sizes), replica_count) if replica_count > 1 else None
        step = tf.convert_to_tensor(self.state.step)
        rng = StatelessRng(tf.stack([self.seed, tf.cast(step, tf.int32)]), sum(sizes), indices)
        x = tf.concat([self.method.threat.convert_inputs(part) for part in parts], 0)
        x = x[index::replica_count]
        unlabeled_shard = slice((index - sizes[0]) % replica_count, None, replica_count)
        teacher_logits, teacher_features = (
            data[name][unlabeled_shard] if name in data else None
            for name in ("teacher_logits", "teacher_features")
        )
        ramp_progress = tf.cast(step + 1, tf.float32) / max(self.ramp_steps, 1)
        return Batch(
            x=x if self.augmentation is None else self.augmentation(x, rng.fold_in("augmentation")),
            y=data["y"][index::replica_count],
            teacher_logits=teacher_logits,
            teacher_features=teacher_features,
            rng=rng,
            global_sizes=sizes,
            epsilon_multiplier=tf.minimum(ramp_progress, 1.0),
            labeled_fraction=data.get("labeled_fraction"),
            classes=self._output.classes,
            uses_unlabeled=uses_unlabeled,
            # XLA needs static shapes, and BatchNorm's statistics depend on every example.
            allows_dynamic_shapes=not self.uses_xla and not self.network.non_trainable_weights,
        )

    def _compute_gradients(self, data: dict[str, tf.Tensor]) -> tuple[Any, Any, dict[str, Any]]:
        """Returns this replica's gradients, state updates and summands of the logs."""
        method = self.option_variables.substitute_options(self.method)
        batch = self._create_shard(data)
        index, replica_count = hardware.get_replica_info()
        layer_rng = batch.rng.fold_in("layers").fold_in(index)
        network = StatelessNetwork(self.network, self._output, self.state.averages, layer_rng)
        x_adv = method.find_adversarial_inputs(network, batch)
        with tf.GradientTape() as tape:
            terms = method.compute_loss_terms(network, batch, x_adv)
            validate_terms(terms)
            means = {
                name: tf.reduce_sum(term.values, 0) / max(term.example_count, 1)
                for name, term in terms.items()
            }
            weighted = [terms[name].weight * means[name] for name in terms if name != PSEUDO_LABELS]
            means["loss"] = sum(weighted) + network.penalty / replica_count
            scaled_loss = self.optimizer.scale_loss(means["loss"])
        return tape.gradient(scaled_loss, self.network.trainable_weights), network.updates, means

    def reset_metrics(self) -> None:
        self._means = RunningMeans()

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        *,
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **ignored: Any,
    ) -> dict[str, float] | list[float]:
        """Returns loss, accuracy and PGD-10 accuracy. `fit` calls this on its validation data.

        Unlabeled examples are skipped. The figure to report is that of `tfrobust.evaluate`.
        """
        if isinstance(x, tf.data.Dataset) and sample_weight is not None:
            raise InputError("With a data set, pass sample_weight as its elements' third entry.")
        data = x if isinstance(x, tf.data.Dataset) else (x, y, sample_weight)
        x, y, sample_weight = self._read_validation_data(data, steps)
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = keras.callbacks.CallbackList(callbacks, model=self)
        callbacks.on_test_begin()
        logs = self._validation_attack.run(x, y).compute_logs(sample_weight)
        callbacks.on_test_end(logs)
        return logs if return_dict else list(logs.values())

    def _read_validation_data(self, data: Any, steps: int | None) -> tuple[np.ndarray, ...]:
        x, y, weights = inputs.read_validation_arrays(data, steps)
        threat = self.method.threat
        threat.validate_inputs(x, "The validation inputs")
        classes = OutputFormat.infer(self.network, threat.convert_inputs(x[:8]).numpy()).classes
        return inputs.select_labeled(x, y, weights, self._label_encoder, classes)

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Saves the bare network, for `ModelCheckpoint` too. It loads with Keras alone."""
        self.network.save(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """`keras.saving.save_model` bypasses `save`, and stores the network through this."""
        return {"network": keras.saving.serialize_keras_object(self.network)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        """Returns the network in a container whose weights have the layout of this class's."""
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        return keras.Sequential([network])

    def get_build_config(self) -> dict[str, Any] | None:
        shape = getattr(self.network, "input_shape", None)
        return {"input_shape": shape} if shape else None

    def get_compile_config(self) -> None:
        """A saved model is for inference, so it has no optimizer."""

    def save_weights(self, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        """Saves the network's weights, and beside them the step, the EMA and the optimizer.

        Both this class's `load_weights` and the bare network's read the file.
        """
        self.network.save_weights(filepath, *args, **kwargs)
        if self.state.variables and weights_file.is_hdf5(filepath):
            groups = {"state": self.state.variables, "optimizer": self.optimizer.variables}
            weights_file.append_groups(filepath, groups)

    def load_weights(self, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        """Loads the result of `save_weights`, or any weights or model file of the network."""
        groups, is_nested = weights_file.read_groups(filepath)
        with replicas.enter_scope(self.distribute_strategy):
            if groups.get("state"):
                self._build_variables(len(groups["state"][1]))
            keras.Model.load_weights(self if is_nested else self.network, filepath, *args, **kwargs)
            for weight, average in self.state.averages:
                average.assign(weight)
            if groups.get("state"):
                weights_file.assign_group("state", self.state.variables, groups["state"])
            if self.compiled and "optimizer" in groups:
                weights_file.assign_group(
                    "optimizer", self.optimizer.variables, groups["optimizer"]
                )

    def load_own_variables(self, store: Any) -> None:
        """Keras's hook. `load_weights` restores the training state itself."""

    def apply_ema_weights(self) -> None:
        """Assigns the EMA weights, including BatchNorm's statistics, to the network."""
        for weight, average in self.state.averages:
            weight.assign(average)

    @contextlib.contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        """Temporarily assigns the EMA weights to the network."""
        with preserve_weights(self.network):
            self.apply_ema_weights()
            yield
