"""Attack suites: which attacks run, in what order, with what budget and on which examples."""

import dataclasses
import re
from collections.abc import Sequence

from tfrobust import attacks
from tfrobust.attacks.square import MIN_IMAGE_SIDE
from tfrobust.models.base import Capabilities
from tfrobust.threats import Ball
from tfrobust.utils import fields
from tfrobust.utils.errors import InputError, suggest_name

TARGET_CLASS_COUNT = 9
COMPLETE_SUITES = ("quick", "standard")  # These search for the worst case over all attacks.
SUITES = (*COMPLETE_SUITES, "none")

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Round:
    """One attack with its budget.

    Attributes:
        name: The name in the report.
        attack: The attack.
        steps: The iterations, or queries, of one run.
        targets: The number of target classes, with one run for each; 0 for an untargeted attack.
        restarts: The number of repetitions of all runs.
        example_fraction: Below 1, the fraction of the unbroken examples that is attacked, by
            ascending remaining margin. More follow while attacks succeed. Targets are ranked by
            the margins that earlier rounds reached.
        attacks_all_examples: Whether to attack broken examples too, which gives this attack's own
            accuracy.
        uses_bpda: Whether to use BPDA's gradient.
        adaptive: Whether to start with a quarter of `example_fraction`, and continue only to
            examples whose remaining margin is within reach of the gains so far. On a smooth model,
            a search of 1,000 steps or more is also shortened, down to a tenth.
        allows_bfloat16: Whether to search in bfloat16 where the hardware supports it. Candidates
            are always checked in float32.
    """

    name: str
    attack: attacks.Attack | attacks.RowAttack
    steps: int
    targets: int = 0
    restarts: int = 1
    example_fraction: float = 1.0
    attacks_all_examples: bool = False
    uses_bpda: bool = False
    adaptive: bool = False
    allows_bfloat16: bool = False

    def get_settings(self) -> dict[str, float | str]:
        budget = {name: getattr(self, name) for name in ("steps", "targets", "restarts")}
        return budget | {"share": self.example_fraction} | dataclasses.asdict(self.attack)


SuiteRequest = str | Sequence[str | Round]

# Follows the standard suite in bfloat16, whose rounding can hide a narrow success.
FLOAT32_ROUND = Round(
    "apgd-t (float32, nearest)", attacks.Apgd("margin"), 100, targets=3, example_fraction=0.1
)

# What a list of attacks may name, in addition to AutoAttack's rounds.
NAMED_ROUNDS = [
    Round("fgsm", attacks.Fgsm(), 1),
    Round("pgd", attacks.Pgd(), 40),
    Round("bpda", attacks.Pgd(), 40, uses_bpda=True),
    Round("nattack", attacks.NAttack(), 300),
]


@dataclasses.dataclass(frozen=True)
class Suite:
    name: str
    title: str
    rounds: list[Round]
    warnings: Sequence[str] = ()
    query_budget: int | None = None  # If set, no other attack may query the model.

    @property
    def is_complete(self) -> bool:
        return self.name in COMPLETE_SUITES


def plan_suite(request: SuiteRequest, shape: Shape = (), class_count: int = 10) -> Suite:
    """Parses a suite's name, or attack names and `Round`s, for inputs of the given `shape`."""
    if request == "quick":
        return Suite("quick", "tfrobust's quick suite", plan_quick_rounds(shape))
    if request == "none":
        return Suite("none", "no attack", [])
    if request == "standard":
        title, warnings = "AutoAttack (standard)", []
        if not is_image(shape):
            title = "APGD, targeted APGD, targeted FAB and a random feature search"
        if class_count < 4:
            title += ", with the margin for the DLR loss, which needs four classes"
            warnings.append("The DLR loss needs four classes, so the margin loss replaced it.")
        rounds = list(_plan_standard_rounds(shape, class_count).values())
        return Suite("standard", title, rounds, warnings)
    items = fields.parse_list(request) if isinstance(request, str) else list(request)
    if not items:
        raise InputError("--attacks is empty. Give quick, standard, none or a list of attacks.")
    rounds = [
        item if isinstance(item, Round) else _parse_round(item.lower(), shape, class_count)
        for item in items
    ]
    names = [round_.name for round_ in rounds]
    return Suite(",".join(names), ", ".join(names), rounds)


def is_image(shape: Shape) -> bool:
    return len(shape) == 3 and min(shape[:2]) >= MIN_IMAGE_SIDE


def plan_gradient_free_round(
    shape: Shape, steps: int = 5000, example_fraction: float = 1.0
) -> Round:
    suffix = " (nearest)" if example_fraction < 1 else ""
    if is_image(shape):
        return Round(
            f"square{suffix}",
            attacks.Square(rescales_schedule=steps != 5000),
            steps,
            example_fraction=example_fraction,
        )
    return Round(
        f"feature-search{suffix}", attacks.FeatureSearch(), steps, example_fraction=example_fraction
    )


def plan_gradient_rounds(uses_bpda: bool = False) -> list[Round]:
    """Returns a short run on all examples, and targeted runs on those with the least margin."""
    rounds = [
        Round("apgd-ce", attacks.Apgd("ce"), 10),
        Round("apgd-t", attacks.Apgd("margin"), 6, targets=TARGET_CLASS_COUNT, adaptive=True),
        Round(
            "apgd-t (nearest)",
            attacks.Apgd("margin"),
            60,
            targets=3,
            example_fraction=0.2,
            adaptive=True,
        ),
    ]
    if uses_bpda:
        return [dataclasses.replace(r, name=f"bpda {r.name}", uses_bpda=True) for r in rounds]
    return rounds


def plan_short_rounds(shape: Shape, capabilities: Capabilities, threat: Ball) -> list[Round]:
    """Returns one cheap attack, which is enough for a model without a defence."""
    if capabilities.has_gradients and threat.is_continuous:
        return plan_gradient_rounds()[:1]
    return [plan_gradient_free_round(shape, 100)]


def plan_quick_rounds(shape: Shape) -> list[Round]:
    warm_start = Round(
        "warm-start-square (nearest)",
        attacks.WarmStartSquare(),
        1000,
        targets=1,
        example_fraction=0.15,
    )
    searches = [
        plan_gradient_free_round(shape, 100),
        *([warm_start] if is_image(shape) else []),
        plan_gradient_free_round(shape, 2500, example_fraction=0.06),
    ]
    return [*plan_gradient_rounds(), *(dataclasses.replace(r, adaptive=True) for r in searches)]


def _plan_standard_rounds(shape: Shape, class_count: int) -> dict[str, Round]:
    """Returns AutoAttack's four attacks, with their published budgets."""
    loss = "dlr" if class_count >= 4 else "margin"
    return {
        "apgd-ce": Round("apgd-ce", attacks.Apgd("ce"), 100, allows_bfloat16=True),
        "apgd-t": Round(
            "apgd-t", attacks.Apgd(loss), 100, targets=TARGET_CLASS_COUNT, allows_bfloat16=True
        ),
        "fab-t": Round(
            "fab-t", attacks.Fab(), 100, targets=TARGET_CLASS_COUNT, allows_bfloat16=True
        ),
        "square": plan_gradient_free_round(shape),
    }


def plan_remainder_rounds(shape: Shape, class_count: int) -> list[Round]:
    """Returns the standard rounds, in float32, for the few examples that `quick` left undecided."""
    return [
        dataclasses.replace(round_, name=f"{name} (undecided)", allows_bfloat16=False)
        for name, round_ in _plan_standard_rounds(shape, class_count).items()
    ]


def _parse_round(name: str, shape: Shape, class_count: int) -> Round:
    """Parses NAME[-STEPS][xRESTARTS]."""
    rounds = _plan_standard_rounds(shape, class_count) | {r.name: r for r in NAMED_ROUNDS}
    match = re.fullmatch(r"(.*?)(?:-([1-9]\d{0,5}))?(?:x([1-9]\d{0,3}))?", name)
    if match is None or match[1] not in rounds or (match[1] == "fgsm" and name != "fgsm"):
        raise InputError(
            f"--attacks: {name!r} is unknown. {suggest_name(name, [*SUITES, *rounds])} "
            "Give one suite, or a list in which pgd-40x5 means 40 steps and 5 restarts."
        )
    base = rounds[match[1]]
    return dataclasses.replace(
        base,
        name=base.name + name.removeprefix(match[1]),
        steps=int(match[2] or base.steps),
        restarts=int(match[3] or 1),
        attacks_all_examples=True,
        allows_bfloat16=False,
    )
