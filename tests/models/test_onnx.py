import sys

import keras
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from onnx import parser

import tfrobust
from tfrobust import InputError, Linf
from tfrobust.models import formats, onnx_ops
from tfrobust.models.base import create_classifier

RNG = np.random.default_rng(0)
X = RNG.random((12, 7, 6, 3), np.float32)
WEIGHTS = {"k": (4, 3, 3, 3), "d": (6, 1, 2, 2), "c": (3,), "e": (6,), "m": (6, 5), "g": (5, 126)}
INTEGERS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "last": [-1],
    "axes": [2, 3],
    "pads": [0, 0, 1, 2] * 2,
}
# Each computes `h` from `x`, which has the shape (N, 3, 7, 6).
BODIES = [
    "h = Conv<strides=[2,1], pads=[1,0,2,1], dilations=[1,2]>(x, k)",
    'a = Conv<group=3, auto_pad="SAME_LOWER">(x, d, e) h = HardSwish(a)',
    "a = Conv<group=3, strides=[1,2]>(x, d) h = Gelu(a)",
    "h = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
    "h = AveragePool<kernel_shape=[2,3], pads=[1,1,0,0]>(x)",
    "v = Abs(c) a = BatchNormalization(x, c, c, c, v) h = InstanceNormalization(a, c, c)",
    "a = LayerNormalization(x, e) b = MatMul(a, m) h = Softmax<axis=1>(b)",
    "a = Flatten(x) b = Gemm<transB=1, alpha=0.5>(a, g) h = LeakyRelu(b)",
    "s = Shape(x) n = Gather(s, zero) t = Concat<axis=0>(n, two, last) a = Reshape(x, t) "
    "b = Transpose<perm=[0,2,1]>(a) h = Slice(b, one, last, one, two)",
    "a = Pad(x, pads) b, u = Split<axis=3, num_outputs=2>(a) w = Pow(b, two) h = Div(w, u2) ",
    "a = ReduceMean<keepdims=0>(x, axes) b = Unsqueeze(a, axes) s = Shape(x) u = Expand(b, s) "
    "w = Less(x, u) h = Where(w, x, u)",
]


def build_model(body, shape="N, 3, 7, 6"):
    graph = f"model (float[{shape}] x) => (float[?, ?] y) {{ {body} y = Flatten(h) }}"
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
    arrays = {
        name: np.random.default_rng(1).normal(size=size).astype("f")
        for name, size in WEIGHTS.items()
    }
    arrays |= {name: np.int64(values) for name, values in INTEGERS.items()} | {"u2": np.float32(2)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in arrays.items()
    )
    return model


def create_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize(
    ("body", "shape"),
    [(body, "N, 3, 7, 6") for body in BODIES]
    + [(BODIES[0], "1, 3, 7, 6"), (BODIES[8], "5, 3, 7, 6"), ("h = Tanh(x)", "N, 7, 6, 3")],
)
def test_the_translation_has_the_gradient_of_onnx_runtime(body, shape):
    classifier = create_classifier(create_session(build_model(body, shape)), X)
    assert classifier.capabilities.gradients == "exact", classifier.diagnostics
    direction = 2e-3 * np.random.default_rng(2).normal(size=X.shape).astype("f")
    differences = classifier.compute_logits(X + direction) - classifier.compute_logits(
        X - direction
    )
    weights = np.random.default_rng(3).normal(size=differences.shape).astype("f")

    @tf.function(input_signature=[tf.TensorSpec([None, *X.shape[1:]])], autograph=False)
    def compute_gradient(x):
        return tf.gradients(classifier.function(x) * weights, x)[0]

    actual, expected = (
        (compute_gradient(X) * direction).numpy().sum((1, 2, 3)),
        (differences * weights).sum(1) / 2,
    )
    assert np.median(np.abs(actual - expected)) < 0.02 * np.abs(expected).mean()


def test_an_unknown_operator_or_a_wrong_translation_gives_a_search(monkeypatch):
    session = create_session(build_model("a = Flatten(x) b = Gemm<transB=1>(a, g) h = Sinh(b)"))
    report = tfrobust.evaluate(session, X, Linf(0.3), query_budget=100)
    assert report.stability < 0.5
    assert any("operator Sinh" in warning for warning in report.warnings)
    monkeypatch.setitem(onnx_ops.OPERATORS, "Sinh", tf.tanh)
    assert "differs from ONNX Runtime" in create_classifier(session, X).diagnostics[0]


def test_a_wrong_shape_names_the_flag():
    with pytest.raises(InputError, match=r"(?s)shape \(7, 6, 3\).*--image_size"):
        create_classifier(create_session(build_model(BODIES[0])), X[:, :5])


@pytest.mark.parametrize("kind", ["inside", "parent", "absolute", "link"])
def test_external_data_is_read_only_from_the_directory_of_the_model(kind, tmp_path):
    (directory := tmp_path / "model").mkdir()
    path, outside = directory / "model.onnx", tmp_path / "weights"
    onnx.save(build_model(BODIES[7]), path, save_as_external_data=True, location="weights")
    if kind == "inside":
        assert formats.load_any_model(path).input_shape == (None, 7, 6, 3)
        return
    (directory / "weights").rename(outside)
    (directory / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            entry.value = {"parent": "../weights", "absolute": str(outside), "link": "link"}[kind]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="Cannot load"):
        formats.load_any_model(path)


def test_a_model_with_an_input_for_each_column_reads_a_table(tmp_path):
    inputs = "float[N, 1] age, string[N, 1] city"
    body = 'a = RegexFullMatch<pattern="Oslo">(city) b = Cast<to=1>(a) '
    body += "c = Concat<axis=1>(age, b) probabilities = Softmax(c)"
    graph = f"model ({inputs}) => (float[N, 2] probabilities) {{ {body} }}"
    onnx.save(
        parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}'), tmp_path / "m.onnx"
    )
    frame = pd.DataFrame({"city": ["Oslo", "Oslo", "Rome"], "age": [0.5, 2.0, 0.5]})
    assert tfrobust.predict(tmp_path / "m.onnx", frame).prediction.tolist() == ["1", "0", "0"]


@pytest.mark.parametrize("options", [{"groups": 3}, {"dtype": "mixed_bfloat16"}])
def test_grouped_and_half_precision_layers_are_exported(options, tmp_path, build_test_network):
    layers = [keras.layers.Conv2D(6, 3, **options), keras.layers.Flatten(), keras.layers.Dense(2)]
    keras.Sequential([keras.Input(X.shape[1:]), *layers]).save(tmp_path / "model.keras")
    tfrobust.export_model(tmp_path / "model.keras", tmp_path / "model.onnx")
    source, exported = (tfrobust.predict(tmp_path / f"model.{x}", X) for x in ("keras", "onnx"))
    np.testing.assert_allclose(
        exported.score_0, source.score_0, atol=0.02 if "dtype" in options else 1e-5
    )


@pytest.mark.parametrize(
    ("name", "package", "advice"),
    [
        ("m.onnx", "onnxruntime", "[export]"),
        ("m.pt2", "torch", "[torch]"),
        ("m.json", "xgboost", "xgboost"),
    ],
)
def test_a_missing_package_is_named(name, package, advice, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match="pip install") as error:
        formats.load_any_model(tmp_path / name, True)
    assert advice in str(error.value)
