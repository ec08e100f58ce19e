"""Attention is found in the forms that exporters write, and its kernel gives what the separate ops give."""

import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds, compute, run_plan
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.compositions import softmax
from graphmill_engine.core.elementwise import equal, select, tanh
from graphmill_engine.core.movement import broadcast, positions, reshape, swap_last_axes, transpose
from guard_pages import guarded_target
from onnx_models import assert_agrees, attention_block, load, normal, parse
from processors import processor_of_kind


@pytest.fixture
def feeds():
    return Feeds(dtype=np.float32)


def attend(queries, keys, values, modify=lambda scores: scores, guard=lambda weights: weights):
    scores = modify(queries @ swap_last_axes(keys))
    return guard(softmax(scores, [scores.rank - 1])) @ values


def causal(scores):
    rows, keys = (positions(scores.shape, scores.rank + axis) for axis in (-2, -1))
    return select(keys <= rows + (scores.shape[-1] - scores.shape[-2]), scores, -np.inf)


def zero_nans(weights):
    return select(~equal(weights, weights), 0, weights)


def checked_steps(outputs, feeds, at_end=True, threads=1, processor=None):
    plan = guarded_target(at_end, threads, processor).plan(list(feeds), outputs, Compilation())
    for found, expected in zip(run_plan(plan, feeds), compute(outputs, feeds), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-6, strict=True)
    return [step.op for step in plan.explain()]


@pytest.mark.parametrize(
    ("depth", "columns", "at_end"), [(64, 64, True), (5, 77, True), (21, 1, False), (1, 3, True), (256, 40, False)]
)
def test_any_count_of_queries_and_keys(feeds, depth, columns, at_end):
    queries, keys = feeds.size(1), feeds.size(1)
    operands = [feeds.uniform(2, *shape) for shape in ((queries, depth), (keys, depth), (keys, columns))]
    output = attend(*operands, lambda scores: scores * 0.3)
    plan = guarded_target(at_end, 2).plan(list(feeds), [output], Compilation())
    assert [step.op for step in plan.explain()] == ["attention"]
    for feeds[queries], feeds[keys] in (1, 1), (1, 600), (4, 9), (5, 17), (13, 513), (200, 130), (0, 3), (3, 0), (7, 0):
        feeds.update({x: feeds.array(*x.shape) for x in operands})
        np.testing.assert_allclose(run_plan(plan, feeds)[0], compute([output], feeds)[0], atol=2e-6, strict=True)


@pytest.mark.parametrize("kind", ["sse", "avx512", "neon"])
def test_other_vector_widths(feeds, kind):
    keys, values = feeds.uniform(70, 24), feeds.uniform(70, 90)
    with processor_of_kind(kind) as processor:
        outputs = [attend(feeds.uniform(rows, 24), keys, values, causal) for rows in (3, 20)]
        assert checked_steps(outputs, feeds, processor=processor).count("attention") == 2


@pytest.mark.parametrize("rows", [1, 9])
def test_grouped_heads_and_a_causal_mask_store_nothing(feeds, rows):
    batch, queries, keys = feeds.size(2), feeds.size(rows), feeds.size(30)
    caches = [feeds.uniform(batch, 2, 1, keys, 16) for _ in range(2)]
    repeated = [reshape(broadcast(cache, (batch, 2, 3, keys, 16)), (batch, 6, keys, 16)) for cache in caches]
    output = attend(feeds.uniform(batch, 6, queries, 16), repeated[0] * 0.25, repeated[1], causal)
    assert set(checked_steps([output], feeds)) <= {"attention", "add"}  # The sum is the queries' positions.


def test_heads_are_read_and_written_where_they_lie(feeds):
    length = feeds.size(11)
    heads = [transpose(feeds.uniform(2, length, 3, 8), (0, 2, 1, 3)) for _ in range(3)]
    bias = feeds.uniform(1, 3, length, length)
    output = transpose(attend(*heads, lambda scores: 5 * tanh(scores / 5) + bias), (0, 2, 1, 3))
    assert checked_steps([output * 2], feeds) == ["attention"]


def test_scores_that_are_split_into_heads_only_for_the_mask(feeds):
    batch, length = feeds.size(2), feeds.size(7)
    mask = feeds.uniform(batch, 1, length, length)

    def masked(scores):
        return reshape(reshape(scores, (batch, 3, length, length)) + mask, scores.shape)

    flat = [reshape(feeds.uniform(batch, 3, length, 8), (batch * 3, length, 8)) for _ in range(3)]
    assert checked_steps([attend(*flat, masked)], feeds) == ["attention"]


@pytest.mark.parametrize("guard", [lambda weights: weights, zero_nans])
@pytest.mark.parametrize("rows", [4, 8])
def test_rows_that_a_mask_leaves_empty_or_undefined(feeds, guard, rows):
    bias = np.zeros((rows, 1100), np.float32)
    bias[0], bias[1, :1050], bias[2, 3], bias[3, 1099] = -np.inf, -np.inf, np.inf, np.nan
    operands, added = [feeds.uniform(count, 8) for count in (rows, 1100, 1100)], feeds.given(bias)
    assert checked_steps([attend(*operands, lambda scores: scores + added, guard)], feeds) == ["attention"]


def test_scores_far_apart(feeds):
    keys = feeds.given(np.linspace(-500, 500, 1200, dtype=np.float32)[:, None] * np.ones(2, np.float32))
    queries = feeds.given(np.array([[1, 0], [-1, 0], [0, 0], [0.125, 0], [4, 0]], np.float32))
    assert checked_steps([attend(queries, keys, feeds.uniform(1200, 3))], feeds) == ["attention"]


def test_two_that_share_their_weights_keep_them(feeds):
    queries, keys = feeds.uniform(9, 8), feeds.uniform(12, 8)
    assert "attention" not in checked_steps([attend(queries, keys, feeds.uniform(12, 8)) for _ in range(2)], feeds)


def test_an_inner_node_and_a_gradient_can_still_be_asked_for():
    graph = load(attention_block())
    inputs = {"ids": np.arange(10).reshape(2, 5), "mask": normal(2, 5)}
    compiled, reference = gm.compile(graph), gm.compile(graph, "numpy")
    assert "attention" in [step.op for step in compiled.explain()]
    for outputs in ["y"], ["y", "shares"], ["scores", "y"]:
        for name, expected in reference.run(inputs, outputs).items():
            np.testing.assert_allclose(compiled.run(inputs, outputs)[name], expected, atol=1e-5)
    found, expected = (program.gradients(inputs, "y", ["mask"])["mask"] for program in (compiled, reference))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("attributes", ["", "<is_causal = 1>", "<softcap = 2.0>"])
@pytest.mark.parametrize("mask", ["float", "bool"])
def test_the_standard_op(attributes, mask):
    model = parse(
        f"""(float[b, 4, s, 8] q, float[b, 2, s, 8] k, float[b, 2, s, 6] v, {mask}[s, s] m) => (float[b, 4, s, 6] y)
        {{ y = Attention {attributes} (q, k, v, m) }}""",
        opset=23,
    )
    inputs = {"q": normal(2, 4, 7, 8), "k": normal(2, 2, 7, 8), "v": normal(2, 2, 7, 6), "m": normal(7, 7)}
    if mask == "bool":
        inputs["m"] = (inputs["m"] > 0) | np.eye(7, dtype=bool)
    assert_agrees(model, inputs, device="cpu")
    assert "attention" in [step.op for step in gm.compile(load(model)).explain()]


def test_sizes_that_only_a_run_can_match_are_checked_and_stretched():
    model = parse("""(float[a, s, 8] q, float[b, 8, t] k, float[c, u, 4] v, float[d, e, f] m) => (float[] y) {
        scores = MatMul(q, k)  masked = Add(scores, m)  weights = Softmax(masked)  y = MatMul(weights, v) }""")
    shapes = [(2, 5, 8), (1, 8, 6), (2, 6, 4), (2, 1, 6)], [(1, 1, 8), (1, 8, 1), (3, 9, 4), (1, 7, 9)]
    all_inputs = [dict(zip("qkvm", (normal(*shape) for shape in group), strict=True)) for group in shapes]
    assert_agrees(model, *all_inputs, device="cpu")
    program = gm.compile(load(model))
    assert "attention" in [step.op for step in program.explain()]
    for name, shape in ("v", (2, 5, 4)), ("m", (2, 1, 4)), ("k", (3, 8, 6)):
        with pytest.raises(gm.InputError):
            program.run(all_inputs[0] | {name: normal(*shape)})


def test_memory_grows_with_the_length_and_not_its_square():
    model = parse("""(float[s, 8] x) => (float[] y) {
        k = Transpose(x)  scores = MatMul(x, k)  weights = Softmax(scores)  y = MatMul(weights, x) }""")
    program = gm.compile(load(model), limits=gm.Limits(memory=4 << 20))
    assert program.run({"x": normal(4096, 8)})["y"].shape == (4096, 8)


def random_attention(feeds):
    """Operands that broadcast or lie in other orders, and a random chain of modifiers."""
    random = feeds.random

    def size(most):
        count = int(random.integers(1, most + 1))
        return feeds.size(count) if random.random() < 0.5 else count

    batch, queries, keys = [size(3) for _ in range(random.integers(3))], size(14), size(40)
    depth, columns = (int(count) for count in random.choice([1, 2, 7, 8, 19, 32, 37], 2))

    def operand(*matrix, whole=False):
        shape = [*(extent if whole or random.random() < 0.7 else 1 for extent in batch), *matrix]
        order = random.permutation(len(shape)) if random.random() < 0.5 else np.arange(len(shape))
        x = transpose(feeds.uniform(*(shape[axis] for axis in order)), np.argsort(order).tolist())
        return x * 0.5 if random.random() < 0.3 else x

    def side():
        return operand(*(extent if random.random() < 0.6 else 1 for extent in (queries, keys)))

    modifiers = [
        causal,
        tanh,
        lambda x: x * x + x,
        lambda x: side() - x,
        lambda x: select(side() > 0.6, -np.inf, x),
        lambda x: x + operand(queries, 2) @ operand(2, keys),
    ]
    guards = [lambda x: x, zero_nans, lambda x: select(operand(queries, 1) > 0, 0, x)]

    def modify(scores):
        for number in random.integers(len(modifiers), size=random.integers(4)):
            scores = modifiers[number](scores)
        return scores

    operands = operand(queries, depth, whole=True), operand(keys, depth), operand(keys, columns)
    output = attend(*operands, modify, guards[random.integers(3)])
    return transpose(output, random.permutation(output.rank).tolist()) + 1


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 150))])
def test_random_forms(seed):
    feeds = Feeds(seed, np.float32)
    output = random_attention(feeds)
    (found,) = run_plan(guarded_target(seed % 2, 2).plan(list(feeds), [output], Compilation()), feeds)
    np.testing.assert_allclose(found, compute([output], feeds)[0], atol=1e-4, strict=True)
