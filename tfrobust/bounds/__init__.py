"""Lower bounds on a classifier's margins over a threat's region: proofs of robustness."""

from tfrobust.bounds.graph import UnsupportedLayerError, build_graph, run_training_pass
from tfrobust.bounds.intervals import compute_interval_margins, propagate_intervals
from tfrobust.bounds.verifier import Verifier

__all__ = [
    "UnsupportedLayerError",
    "Verifier",
    "build_graph",
    "compute_interval_margins",
    "propagate_intervals",
    "run_training_pass",
]
