"""Robustness metrics for any classifier, and the checks that decide whether to trust them."""

from tfrobust.evaluation.curves import validate_curve_options
from tfrobust.evaluation.evaluator import evaluate
from tfrobust.evaluation.inputs import predict_logits
from tfrobust.evaluation.report import Diagnostic, Report
from tfrobust.evaluation.smoothing import Certificate, certify
from tfrobust.evaluation.suites import Round

__all__ = [
    "Certificate",
    "Diagnostic",
    "Report",
    "Round",
    "certify",
    "evaluate",
    "predict_logits",
    "validate_curve_options",
]
