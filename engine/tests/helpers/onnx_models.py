"""Small ONNX models for tests, and ONNX Runtime as their oracle."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

import graphmill_engine as gm

DEVICES = ("numpy", "cpu")


def parse(text, opset=18, ir_version=9, **weights):
    """A model from its graph in ONNX's text syntax, which functions in the domain `local` may follow."""
    opsets = f'["": {opset}, "local": 1, "com.microsoft": 1]'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: {opsets}> graph {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def single(op, inputs, stored=(), *, opset=18, outputs=1, domain="", free=True, **attributes):
    """One node and its feeds. `inputs` come first, with free dimensions; `stored` are initialisers, or None."""
    feeds = {f"x{index}": array for index, array in enumerate(inputs)}
    weights = {f"w{index}": np.asarray(array) for index, array in enumerate(stored) if array is not None}
    names = [*feeds, *("" if array is None else f"w{index}" for index, array in enumerate(stored))]
    node = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], domain=domain, **attributes)
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if free else x.shape
        )
        for name, x in feeds.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in node.output]
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], op, declared, results, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), feeds


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def load(model, **limits):
    return gm.load(model.SerializeToString(), limits=gm.Limits(**limits))


def run(model, feeds, device="numpy"):
    return list(gm.compile(load(model), device).run(feeds).values())


def run_peer(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_agrees(model, *all_feeds, device="numpy", atol=1e-5):
    program = gm.compile(load(model), device)
    for feeds in all_feeds:
        for found, expected in zip(program.run(feeds).values(), run_peer(model, feeds), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(found.astype("f8"), expected.astype("f8"), rtol=1e-5, atol=atol)


def assert_gradients_match_differences(model, feeds, wrt, device="numpy"):
    """For a model in float64, along one random direction for each of the inputs `wrt`."""
    program, random = gm.compile(load(model), device), np.random.default_rng(0)
    for of, value in program.run(feeds).items():
        weights = random.standard_normal(value.shape)
        for name, gradient in program.gradients(feeds, of, wrt, weights).items():
            step = 1e-6 * random.standard_normal(gradient.shape)
            above, below = (program.run(feeds | {name: feeds[name] + sign * step})[of] for sign in (1, -1))
            np.testing.assert_allclose((gradient * step).sum(), ((above - below) * weights).sum() / 2, 1e-5, 1e-13)


def attention_block():
    """A transformer layer, with its shapes computed as exporters do."""
    return parse(
        """(int64[batch, length] ids, float[batch, length] mask) => (float[batch, length, 8] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[2] heads = {2, -1}, int64[1] free = {-1},
         int64[2] middle = {1, 2}, int64 index = {1}, int64[2] ones = {1, 1}> {
            shape = Shape(ids)
            count = Gather(shape, index)
            length = Unsqueeze(count, zero)
            batch = Slice(shape, zero, one)
            cut = Slice(places, zero, length, one)
            wanted = Concat<axis = 0>(batch, free)
            unset = Equal(wanted, free)
            target = Where(unset, ones, wanted)
            spread = Expand(cut, target)
            words = Gather(table, ids)
            offsets = Gather(table, spread)
            x = Add(words, offsets)
            narrow = Cast<to = 6>(shape)
            wide = Cast<to = 7>(narrow)
            split = Concat<axis = 0>(wide, heads)
            projected = MatMul(x, weights)
            parts = Reshape(projected, split)
            queries = Transpose<perm = [0, 2, 1, 3]>(parts)
            keys = Transpose<perm = [0, 2, 3, 1]>(parts)
            scores = MatMul(queries, keys)
            bias = Unsqueeze(mask, middle)
            masked = Add(scores, bias)
            shares = Softmax(masked)
            mixed = MatMul(shares, queries)
            back = Transpose<perm = [0, 2, 1, 3]>(mixed)
            joined = Concat<axis = 0>(batch, length, free)
            merged = Reshape(back, joined)
            summed = Add(merged, x)
            y = LayerNormalization(summed, scale)
        }""",
        table=normal(16, 8),
        weights=normal(8, 8) / 3,
        scale=normal(8),
        places=np.arange(16)[None],
    )


def image_block():
    return parse(
        """(float[batch, 2, height, width] x) => (float[batch, 3] y) <float[4] twice = {1, 1, 2, 2}> {
            features = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, kernels, bias)
            normalized = BatchNormalization(features, bias, bias, bias, variance)
            active = Relu(normalized)
            pooled = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(active)
            larger = Resize<mode = "linear">(pooled, , twice)
            spread = ConvTranspose<group = 2>(larger, kernels)
            average = GlobalAveragePool(spread)
            flat = Flatten(average)
            y = Gemm<transB = 1>(flat, weights)
        }""",
        kernels=normal(4, 2, 3, 3),
        bias=normal(4),
        variance=normal(4) ** 2,
        weights=normal(3, 4),
    )


def loop_with_branch():
    return parse(
        """(double[n] x, double[n] w, int64 most) => (double[n] last, double[steps, n] all) <bool yes = {1}> {
            last, all = Loop(most, yes, x)
                <body = step (int64 i, bool on, double[n] h) => (bool go, double[n] next, double[n] seen) {
                two = Constant<value_int = 2>()
                zero = Constant<value_int = 0>()
                left = Mod(i, two)
                even = Equal(left, zero)
                next = If(even) <
                    then_branch = first () => (double[n] a) { product = Mul(h, w)  a = Tanh(product) },
                    else_branch = second () => (double[n] b) { b = Add(h, x) }>
                seen = Mul(next, next)
                go = Identity(on)
            }>
        }"""
    )


def local_functions():
    return parse(
        """(float[n, 3] x) => (float[n, 3] y) {
            once = local.Twice<slope = 0.5>(x, x)
            y = local.Leak(once)
        }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope> (a, b) => (c) { sum = Add(a, b)  c = local.Leak<alpha: float = @slope>(sum) }
        <domain: "local", opset_import: ["": 18]>
        Leak <alpha: float = 0.25> (a) => (c) { c = LeakyRelu<alpha: float = @alpha>(a) }"""
    )
