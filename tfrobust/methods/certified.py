"""Self-training on interval bounds (after Gowal et al. 2018, arXiv 1810.12715)."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfrobust import bounds, losses
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.methods.self_training import TeacherMethod
from tfrobust.threats import Ball, StructuredThreat, ascent
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import define_option

_FOCUS = 0.5
_EDIT_WEIGHT, _EDIT_CANDIDATE_COUNT = 0.1, 2


@dataclasses.dataclass(frozen=True)
class Certified(TeacherMethod):
    """L = κ · CE(f(x), targets) + (1 - κ) · w · B, with B = CE(the worst logits within the bounds).

    The constant w = exp(-B / 2) spares the examples that cannot be verified. The label of an
    unlabeled example is the teacher's most probable class. Given `edit_threat`, a further term is
    the loss under an attack by that threat. The bounds take BatchNorm's statistics from the clean
    pass, and dropout is off in both. `bounds.Verifier` must support the network.
    """

    threat: Ball
    _: dataclasses.KW_ONLY
    overshoot: float = define_option(
        1.0, "The training radius, as a multiple of --epsilon.", low=0, search="0.9:1.5"
    )
    kappa: float = define_option(
        0.2,
        "certified: the weight κ of the clean loss. Higher trades verified for clean accuracy.",
        low=0,
        high=1,
        search="0.05:0.8",
    )
    edit_threat: Ball | None = dataclasses.field(default=None, repr=False)

    threat_type = Ball
    supports_half_precision = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self._is_structured or bounds.Verifier.supports_threat(self.threat)):
            raise InputError(f"Certified takes the threat Linf or L2; got {self.threat!r}.")

    @property
    def _is_structured(self) -> bool:
        return isinstance(self.threat, StructuredThreat)

    @property
    def runs_user_code(self) -> bool:
        return super().runs_user_code or self._is_structured  # Its worst case runs in NumPy.

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> Any:
        """Returns the targets, and any edited inputs. The bounds replace any other attack."""
        targets = self.compute_targets(batch)
        if self.edit_threat is None:
            return targets, None
        labels = losses.predict_classes(targets)
        is_attacked = self.get_epsilon_multiplier(batch, labels) > 0
        region = self.edit_threat.create_region(batch.x, tf.cast(is_attacked, tf.float32))
        delta = ascent.search_edits(
            lambda x: losses.compute_log_odds(network(x), labels),
            region,
            _EDIT_CANDIDATE_COUNT,
            batch.rng.fold_in("edits"),
        )
        return targets, region.apply_perturbation(delta)

    def compute_loss_terms(self, network: Network, batch: Batch, result: Any) -> dict[str, Term]:
        targets, x_edited = result
        labels, terms = losses.predict_classes(targets), {}
        multiplier = self.overshoot * self.get_epsilon_multiplier(batch, labels)
        if isinstance(threat := self.threat, StructuredThreat):
            x, radii = threat.trim_inputs(batch.x), multiplier * threat.radius
            x_worst = network.apply_training(
                lambda model, _: threat.find_worst_inputs(model, x, radii)
            )
            logits, worst_logits = tf.split(network.call_training(tf.concat([x, x_worst], 0)), 2)
        else:
            graph, logits = network.apply_training(
                lambda model, output: bounds.run_training_pass(
                    bounds.build_graph(model, output), batch.x
                )
            )
            intervals = bounds.propagate_intervals(graph, threat.create_region(batch.x, multiplier))
            worst_logits = -bounds.compute_interval_margins(graph, intervals, labels)
            if x_edited is not None:
                _, edited_logits = bounds.run_training_pass(graph, x_edited)
                edit_loss = losses.compute_cross_entropy(edited_logits, targets)
                terms["edited"] = batch.average_all(edit_loss, _EDIT_WEIGHT)
        bound_loss = losses.compute_cross_entropy(worst_logits, labels)
        is_verified = losses.compute_margin(worst_logits, labels) < 0
        return terms | {
            "clean": batch.average_all(losses.compute_cross_entropy(logits, targets), self.kappa),
            "worst_case": batch.average_all(
                tf.stop_gradient(tf.exp(-_FOCUS * bound_loss)) * bound_loss, 1 - self.kappa
            ),
            "verified_fraction": batch.average_all(tf.cast(is_verified, tf.float32), 0.0),
            **batch.log_pseudo_labels(batch.select_unlabeled(targets)),
        }
