import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tfrobust
from tfrobust import InputError, Linf
from tfrobust.models.base import create_classifier

torch = pytest.importorskip("torch")
nn = torch.nn

X = np.random.default_rng(0).random((24, 6, 8, 3), np.float32)
OPTIONS = {"radii": [], "attack_gammas": [], "trust_model_code": True, "epsilon": 0.01}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def build_linear_module():
    torch.manual_seed(0)
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2))
    module[0].running_mean.fill_(0.5)
    return module


def to_tensor(x):
    return torch.tensor(x).permute(0, 3, 1, 2)


def compute_exact_figure(module, epsilon):
    x = to_tensor(X).requires_grad_()
    margins = module.eval()(x) @ torch.tensor([-1.0, 1.0])
    (gradient,) = torch.autograd.grad(margins.abs().sum(), x)
    worst = (x - epsilon * gradient.sign()).clamp(0, 1)
    labels = (margins > 0).long()
    return labels.numpy(), (module(worst).argmax(1) == labels).float().mean().item()


def test_a_module_gets_its_exact_figure_and_is_left_unchanged():
    labels, expected = compute_exact_figure(build_linear_module(), 0.01)
    module = build_linear_module()
    module[1].eval()
    state = {name: value.clone() for name, value in module.state_dict().items()}
    report = tfrobust.evaluate(module, (X, labels), Linf(0.01), radii=(), gammas=())
    assert 0 < report.robust_accuracy == pytest.approx(expected)
    assert expected < 1
    assert report.trusted, report.warnings
    assert [layer.training for layer in module] == [True, False, True, True]
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
    assert all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize("kind", ["fixed.pt2", "dynamic.pt2", "script.pt"])
def test_a_file_gets_the_figure_of_its_module(kind, tmp_path, skip_checks):
    module, path = build_linear_module().eval(), tmp_path / kind
    labels, expected = compute_exact_figure(module, 0.01)
    module[0].running_mean.zero_()
    if kind == "script.pt":
        torch.jit.trace(module, to_tensor(X)).save(path)
    else:
        shapes = [{0: torch.export.Dim.DYNAMIC}] if kind == "dynamic.pt2" else None
        torch.export.save(
            torch.export.export(module, (to_tensor(X[:5]),), dynamic_shapes=shapes), path
        )
    options = {"model": path, "data": (X, labels), "input_mean": 0.5, "attacks": "pgd-10"}
    with pytest.raises(InputError, match="--trust_model_code"):
        tfrobust.predict(path, X)
    report = tfrobust.runs.evaluate_file(**OPTIONS, **options, run_dir=tmp_path / "run")
    assert (report.clean_accuracy, report.robust_accuracy) == (1, pytest.approx(expected))


def test_unusable_modules_are_refused_by_cause(tmp_path):
    with pytest.raises(InputError, match=r"(?s)channels first.*--image_size"):
        create_classifier(build_linear_module(), X[:, :5])
    torch.save(build_linear_module().state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match=r"torch\.export\.save"):
        tfrobust.predict(tmp_path / "weights.pt", X, trust_model_code=True)
    exported = torch.export.export(build_linear_module().train(), (to_tensor(X),)).module()
    with pytest.raises(InputError, match=r"eval\(\)"):
        create_classifier(exported, X)


def test_the_manual_audits_a_hugging_face_model(monkeypatch, skip_checks):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.ViTConfig(**sizes, num_attention_heads=2, image_size=8, patch_size=4)
    model = transformers.ViTForImageClassification(config)
    monkeypatch.setattr(
        transformers.AutoModelForImageClassification, "from_pretrained", lambda _: model
    )
    page = (Path(__file__).parents[2] / "docs/other_frameworks.md").read_text("utf-8")
    variables = {"images": np.resize(X, (6, 8, 8, 3)), "labels": np.arange(6) % 2}
    exec(
        next(x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "transformers" in x),
        variables,
    )
    assert variables["report"].attacks[0]["name"] == "apgd-ce"
    assert variables["report"].queries is None


def test_other_models_do_not_import_pytorch():
    script = "import sys, tfrobust.registries as r; [*r.CLASSIFIER_TYPES, *r.MODEL_FORMATS]; "
    script += "sys.exit(bool({'torch', 'onnx', 'onnxruntime', 'xgboost'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
