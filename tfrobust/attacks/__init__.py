"""Attacks. Each returns candidate perturbations, which the evaluator validates and classifies."""

from tfrobust.attacks.apgd import Apgd
from tfrobust.attacks.base import Attack, Problem
from tfrobust.attacks.decision import RaySearch
from tfrobust.attacks.edits import ColumnSearch, EditSearch
from tfrobust.attacks.fab import Fab
from tfrobust.attacks.minimum_norm import MinimumNorm
from tfrobust.attacks.mutation import MutationSearch
from tfrobust.attacks.nattack import NAttack
from tfrobust.attacks.pgd import Fgsm, Pgd, WassersteinAscent
from tfrobust.attacks.random_search import FeatureSearch
from tfrobust.attacks.rows import RowAttack, RowProblem
from tfrobust.attacks.square import Square, WarmStartSquare

__all__ = [
    "Apgd",
    "Attack",
    "ColumnSearch",
    "EditSearch",
    "Fab",
    "FeatureSearch",
    "Fgsm",
    "MinimumNorm",
    "MutationSearch",
    "NAttack",
    "Pgd",
    "Problem",
    "RaySearch",
    "RowAttack",
    "RowProblem",
    "Square",
    "WarmStartSquare",
    "WassersteinAscent",
]
