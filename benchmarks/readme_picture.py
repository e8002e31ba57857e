"""Draws the README's picture: adversarial images for a baseline, and both models' predictions.

The picture shows the first images of the test set that both models classify correctly, on which
an attack on --baseline_model succeeds, and on which every attack on --model fails. From the
repository's root, these commands reproduce it:

    tfrobust train --run_dir=runs/demo
    tfrobust train --method=pgd --attacks=none --run_dir=runs/pgd
    python benchmarks/readme_picture.py --model=runs/demo/model.keras \\
        --baseline_model=runs/pgd/model.keras
"""

import tempfile

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

import tfrobust

MODEL = flags.DEFINE_string("model", None, "A model.keras of the default method.", required=True)
BASELINE_MODEL = flags.DEFINE_string(
    "baseline_model", None, "A model.keras of --method=pgd with the same labels.", required=True
)
DATA = flags.DEFINE_string("data", "digits", "Grey images, as in tfrobust evaluate.")
EXAMPLE_COUNT = flags.DEFINE_integer("examples", 40, "The number of test images to attack.")
OUT = flags.DEFINE_string("out", "docs/attack.png", "The image file to write.")
COLUMN_COUNT = 8
CORRECT_COLOR, INCORRECT_COLOR = "#1a7f37", "#cf222e"


def evaluate_model(model_path: str) -> tfrobust.Report:
    """Returns the report of `quick` on the first test images, under the model's stored threat."""
    with tempfile.TemporaryDirectory() as run_directory:
        return tfrobust.runs.evaluate_file(
            model=model_path,
            data=DATA.value,
            examples=f":{EXAMPLE_COUNT.value}",
            radii=(),
            attack_gammas=(),
            run_dir=run_directory,
        )


def draw_figure(
    images: dict[str, np.ndarray], predictions: dict[str, np.ndarray], labels: np.ndarray
) -> Figure:
    """Returns a grid with a column for each label, and a titled row for each dictionary entry."""
    height_ratios = [1.0] * len(images) + [0.4] * len(predictions)
    figure = Figure(figsize=(len(labels) + 2, sum(height_ratios)), dpi=130, layout="constrained")
    grid = figure.subplots(len(height_ratios), len(labels), height_ratios=height_ratios)
    for row, (title, values) in zip(grid, (images | predictions).items(), strict=True):
        row[0].text(-0.15, 0.5, title, size=12, ha="right", va="center", transform=row[0].transAxes)
        for axes, value, label in zip(row, values, labels, strict=True):
            axes.set_axis_off()
            if title in images:
                axes.imshow(value[..., 0], cmap="gray", vmin=0, vmax=1)
            else:
                mark, color = ("✓", CORRECT_COLOR) if value == label else ("✗", INCORRECT_COLOR)
                axes.text(
                    0.5, 0.5, f"{value} {mark}", size=16, color=color, ha="center", va="center"
                )
    return figure


def main(_: list[str]) -> None:
    report, baseline_report = map(evaluate_model, (MODEL.value, BASELINE_MODEL.value))
    if report.threat != baseline_report.threat:
        raise app.UsageError("--model and --baseline_model must store the same threat.")
    verdicts, baseline = report.verdicts, baseline_report.verdicts
    print(
        f"Robust among {report.examples} images: {verdicts.robust.sum()} for --model, "
        f"{baseline.robust.sum()} for --baseline_model."
    )
    indices = np.flatnonzero(verdicts.robust & baseline.clean & ~baseline.robust)[:COLUMN_COUNT]
    x_adv = baseline.x_adv[indices]
    images = {"test image": baseline.read_inputs(indices), "after the attack": x_adv}
    model_paths = {"labels-only model": BASELINE_MODEL.value, "tfrobust's model": MODEL.value}
    predictions = {
        title: np.argmax(tfrobust.networks.load(path)(x_adv), axis=1)
        for title, path in model_paths.items()
    }
    draw_figure(images, predictions, verdicts.labels[indices]).savefig(OUT.value)


if __name__ == "__main__":
    app.run(main)
