"""Files as ONNX Runtime's own optimiser and quantisers write them."""

import onnx
import pytest

import graphmill_engine as gm
from onnx_models import assert_agrees, load, normal, onnxruntime, parse

EXTENDED = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
ALL = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
ROWS = {"x": normal(2, 5, 32)}, {"x": normal(1, 3, 32)}
IMAGES = {"x": normal(2, 16, 6, 6)}, {"x": normal(1, 16, 6, 6)}


def feed_forward():
    """Its normalisations and its activation are spelt out, as they were before opset 17."""
    return parse(
        """(float[n, length, 32] x) => (float[n, length, 32] y)
        <float half = {0.5}, float one = {1}, float two = {2}, float root = {1.4142135}, float tiny = {1e-5}> {
            mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(squares)  safe = Add(variance, tiny)  deviation = Sqrt(safe)
            standard = Div(centred, deviation)  scaled = Mul(standard, gamma)  normal = Add(scaled, beta)
            product = MatMul(normal, weights)  sum = Add(product, beta)
            part = Div(sum, root)  erf = Erf(part)  raised = Add(erf, one)  gated = Mul(sum, raised)
            gelu = Mul(gated, half)
            power = Pow(gelu, two)  energy = ReduceMean<axes = [-1]>(power)  padded = Add(energy, tiny)
            size = Sqrt(padded)  unit = Div(gelu, size)  again = Mul(unit, gamma)
            second = MatMul(again, weights)  halved = Mul(second, half)  gate = Sigmoid(halved)  y = Mul(halved, gate)
        }""",
        opset=14,
        gamma=normal(32),
        beta=normal(32, seed=1),
        weights=normal(32, 32) / 6,
    )


def classifier():
    return parse(
        """(float[n, 16, 6, 6] x) => (float[n, 4] y) {
            features = Conv<pads = [1, 1, 1, 1]>(x, kernels)  active = LeakyRelu(features)
            pooled = MaxPool<kernel_shape = [2, 2]>(active)  gate = Sigmoid(pooled)  gated = Mul(pooled, gate)
            sum = Add(gated, pooled)  average = GlobalAveragePool(sum)  flat = Flatten(average)
            scores = Gemm(flat, weights, bias)  y = Tanh(scores)
        }""",
        kernels=normal(16, 16, 3, 3) / 12,
        weights=normal(16, 4) / 8,
        bias=normal(4),
    )


def optimised(model, level, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def ops_of(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(
    ("model", "feeds", "fused"),
    [
        (feed_forward, ROWS, {"LayerNormalization", "SimplifiedLayerNormalization", "BiasGelu", "FusedMatMul"}),
        (classifier, IMAGES, {"FusedConv", "FusedGemm", "QuickGelu"}),
    ],
)
def test_an_optimised_file(tmp_path, model, feeds, fused):
    model = optimised(model(), EXTENDED, tmp_path)
    assert ops_of(model) >= fused
    assert_agrees(model, *feeds, device="cpu")


def test_a_file_for_one_machine_is_refused_with_the_way_out(tmp_path):
    model = optimised(classifier(), ALL, tmp_path)
    if not any(node.domain == "com.microsoft.nchwc" for node in model.graph.node):
        pytest.skip("ONNX Runtime has no blocked layout for this processor.")
    with pytest.raises(gm.UnsupportedError, match=r"for one machine.*ORT_ENABLE_EXTENDED"):
        load(model)


def test_a_dynamically_quantised_recurrence(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    text = """(float[steps, 1, 32] x) => (float[steps, 2, 1, 8] y) {
        y = LSTM<hidden_size = 8, direction = "bidirectional">(x, w, r) }"""
    quantize_dynamic(
        parse(text, w=normal(2, 32, 32) / 6, r=normal(2, 32, 8) / 3), tmp_path / "q.onnx", reduce_range=True
    )
    model = onnx.load(tmp_path / "q.onnx")
    assert ops_of(model) == {"DynamicQuantizeLSTM"}
    assert_agrees(model, {"x": normal(7, 1, 32)}, device="cpu")


@pytest.mark.parametrize("level", [EXTENDED, ALL])
def test_a_statically_quantised_file_after_the_optimiser(tmp_path, level):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        remaining = iter(IMAGES)

        def get_next(self):
            return next(self.remaining, None)

    settings = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(classifier(), tmp_path / "q.onnx", Samples(), **settings)
    model = optimised(onnx.load(tmp_path / "q.onnx"), level, tmp_path)
    assert ops_of(model) >= {"QLinearConv", "QLinearAdd", "QGemm"}
    assert_agrees(model, *IMAGES)
