"""Whole runs keep to the memory limit, stop when cancelled, and refuse shapes that no array can have."""

import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds, make_plan, run_plan
from graphmill_engine.core.elementwise import sin
from graphmill_engine.core.indexing import scatter
from graphmill_engine.core.movement import broadcast, windows
from graphmill_engine.core.reductions import reduce
from onnx_models import DEVICES, parse

LIMIT = 16 << 20
MIB = 1 << 18
"""The float32 elements in one MiB."""

CONSTANTS = {
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "both": np.int64([1, 1]),
    "five": np.int64([5]),
    "two": np.int64(2),
    "first": np.int64(0),
    "step": np.int64(1),
    "yes": True,
}


def model(body, **weights):
    """`y` from `n`, which holds one size, or from constants alone."""
    return parse(f"(int64[1] n) => (y) {{{body}}}", opset=21, **CONSTANTS | weights).SerializeToString()


def on_ramp(body):
    """The largest element of `z`, which follows from `x`: the float32 numbers below `n`."""
    ramp = "count = Squeeze(n, zero) ramp = Range(first, count, step) x = Cast<to=1>(ramp)"
    return model(f"{ramp} {body} y = ReduceMax<keepdims=0>(z)")


def several(body, count=8):
    """`z` joins the `p#` that copies of the body make. Each has a `v#` of its own, as large as `x`."""
    copies = " ".join(
        f"c# = Constant<value_float=#.5>() v# = Mul(x, c#) {body}".replace("#", str(n)) for n in range(count)
    )
    return f"{copies} z = Concat<axis=0>({', '.join(f'p{n}' for n in range(count))})"


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


WORK = {
    "NonZero": "s = Concat<axis=0>(one, one, one, n) r = Reshape(x, s) z = NonZero(r)",
    "Compress": "b = Cast<to=9>(x) z = Compress(x, b)",
    "TopK": "s = Shape(x) v, z = TopK(x, s)",
    "Unique": "u, i, z = Unique(x)",
    "Sigmoid": "z = Sigmoid(x)",
    "random numbers": "z = RandomNormalLike(x)",
    "DFT": "s = Concat<axis=0>(one, n, one) r = Reshape(x, s) z = DFT(r)",
    "results that are all kept": "a = NonZero(x) m = Neg(x) b = NonZero(m) c = Sqrt(x) d = NonZero(c) z = Max(a, b, d)",
    "slices that keep their sources": several("w# = CumSum(v#, first) p# = Slice(w#, zero, five)"),
    "kernels between steps on the host": "a = CumSum(x, first) b = Sin(a) c = CumSum(b, first) d = Sin(c) "
    "e = CumSum(d, first) f = Sin(e) g = CumSum(f, first) h = Sin(g) i = CumSum(h, first) j = Sin(i) "
    "k = CumSum(j, first) l = Sin(k) z = CumSum(l, first)",
    "a body beside its outer values": "w = Loop(two, yes, x) <body = b(int64 i, bool go, float[m] v) => (bool on, "
    "float[m] next) {on = Identity(go) a = CumSum(v, first) b = CumSum(a, first) next = Add(a, b)}> z = Add(w, x)",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WORK)
def test_a_run_keeps_to_the_limit_or_is_refused(name, device):
    program = gm.compile(gm.load(on_ramp(WORK[name])), device, limits=gm.Limits(memory=LIMIT))
    program.run({"n": [MIB // 2]})  # This much must fit.

    def attempt(count):
        with suppress(gm.LimitError):
            program.run({"n": [count]})

    for mebibytes in 2, 3.5, 5, 12:
        assert peak_of(lambda: attempt(int(mebibytes * MIB))) < 1.25 * LIMIT  # noqa: B023


@pytest.mark.parametrize("device", DEVICES)
def test_folding_keeps_to_the_limit(device):
    # Each doubling is small beside what it is made from.
    doublings = " ".join(f"v{n + 1} = Concat<axis=0>(v{n}, v{n})" for n in range(14))
    graph = gm.load(model(f"{doublings} y = ReduceMax(v14)", v0=np.ones(1000, "f4")))

    def refused():
        with pytest.raises(gm.LimitError, match="constants"):
            gm.compile(graph, device, limits=gm.Limits(memory=LIMIT)).prepare()

    assert peak_of(refused) < 1.25 * LIMIT


def test_weights_larger_than_the_limit_are_still_prepared():
    weights = np.ones((1000, 1000), "f4")
    graph = gm.load(parse("(float[1, 1000] x) => (y) {y = MatMul(x, w)}", w=weights).SerializeToString())
    program = gm.compile(graph, limits=gm.Limits(memory=1 << 20))
    assert (program.run({"x": weights[:1]})["y"] == 1000).all()


@pytest.mark.parametrize("init", [{"type": "normal", "stdDev": 1}, {"type": "uniform", "range": 1}])
def test_an_initialiser_needs_little_more_than_its_values(init):
    document = {"version": 1, "parameters": [{"name": "W", "shape": [4 * MIB], "init": init}], "outputs": ["W"]}
    assert peak_of(lambda: gm.load(document)) < (4 + 3) << 20


class CancelledLater(gm.Cancellation):
    """Cancels itself after more looks than any of these plans has steps."""

    looks = 0

    def check(self):
        self.looks += 1
        if self.looks > 300:
            self.cancel()
        super().check()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", ["given", "fixed"])
def test_a_product_is_cancelled_from_within_as_it_runs_or_is_folded(device, sizes):
    body = f"given = Concat<axis=0>(n, n) m = Expand(w, {sizes}) p = MatMul(m, m) y = ReduceSum(p)"
    graph = gm.load(model(body, w=np.full((1500, 1500), 2**40), fixed=np.int64([1500, 1500])))
    with pytest.raises(gm.CancelledError):
        gm.compile(graph, device).evaluate(gm.Request({"n": [1500]}, cancellation=CancelledLater()))


def deep_product(feeds):
    depth = feeds.size(2**37)
    return broadcast(feeds.uniform(2, 1), (2, depth)) @ broadcast(feeds.uniform(1, 4), (depth, 4))


def deep_product_of_fixed_size(feeds):
    return broadcast(feeds.uniform(2, 1), (2, 2**37)) @ broadcast(feeds.uniform(1, 4), (2**37, 4))


def wide_windows(feeds):
    view = windows(feeds.uniform(8, 800, 800), axes=(1, 2), window=(400, 400), strides=(1, 1), dilations=(1, 1))
    return reduce(sin(sin(sin(view))), "sum", [3, 4])


def repeated_updates(feeds):
    shape = (8, feeds.size(2**34))
    indices = broadcast(feeds.given(np.zeros((8, 1), np.int64)), shape)
    return scatter(feeds.uniform(3, 16), indices, broadcast(feeds.uniform(16), (*shape, 16)))


def nothing_many_times(feeds):
    shape = (feeds.size(2**50), 3, feeds.size(0))
    return reduce(broadcast(feeds.uniform(3, 1), shape), "sum", [0, 1, 2])


@pytest.mark.timeout(30, method="thread")
@pytest.mark.parametrize(
    "make", [deep_product, deep_product_of_fixed_size, wide_windows, repeated_updates, nothing_many_times]
)
def test_one_part_of_a_compiled_kernel_can_be_stopped(make):
    """Each has a single part that would take minutes."""
    feeds = Feeds(dtype=np.float32)
    plan = make_plan([make(feeds)], feeds, "cpu", 1)
    with pytest.raises(gm.CancelledError):
        run_plan(plan, feeds, cancellation=gm.Cancellation(0.05))


@pytest.mark.parametrize("depth", [2**16, 2**16 + 1, 3 * 2**16 + 5])
def test_a_sum_goes_on_after_each_look_at_the_cancellation(depth):
    feeds, random = Feeds(), np.random.default_rng(0)
    size = feeds.size(depth)
    left, right = (random.integers(9, size=shape).astype("f8") for shape in [(7, depth), (depth, 5)])
    plan = make_plan([feeds.given(left, (7, size)) @ feeds.given(right, (size, 5))], feeds, "cpu")
    np.testing.assert_array_equal(run_plan(plan, feeds)[0], left @ right)


VAST = 2**40
IMPOSSIBLE = {
    "ConstantOfShape": ("y = ConstantOfShape<value=KIND[1]{1}>(s)", [VAST, VAST, 0]),
    "Expand": ("y = Expand(single, s)", [0, VAST, VAST]),
    "Reshape": ("y = Reshape<allowzero=1>(empty, s)", [VAST, 0, VAST]),
    "Tile": ("y = Tile(empty, s)", [VAST, VAST, 1]),
    "Pad": ("y = Pad(empty, s)", [VAST, VAST, 0, 0, 0, 0]),
    "Add": ("a = Expand(empty, s) b = Transpose<perm=[1,0,2]>(a) y = Add(a, b)", [VAST, 1, 0]),
    "Concat": ("a = Expand(empty, s) y = Concat<axis=0>(a, a, a, a)", [2**59, 1, 0]),
    "Gather": ("a = Expand(empty, s) i = Cast<to=7>(a) y = Gather<axis=1>(a, i)", [VAST, 1, 0]),
    "MatMul": ("a = Expand(empty, s) b = Transpose<perm=[1,0,2,3]>(a) y = MatMul(a, b)", [VAST, 1, 0, 0]),
    "Cast": ("a = ConstantOfShape<value=int8[1]{1}>(s) y = Cast<to=7>(a)", [2**62, 0]),
    "a view": ("y = Expand(single, s)", [VAST, VAST]),
    "Range": ("last = Squeeze(s, zero) y = Range(first, last, step)", [2**62]),
}


def run_with_sizes(body, sizes, kind, device, fixed):
    dtype = {"float": "f4", "int64": "i8"}[kind]
    weights = {"single": np.ones(1, dtype), "empty": np.ones((1, 1, 0), dtype), "sizes": np.int64(sizes)}
    text = f"(int64[{len(sizes)}] n) => (y) {{s = Identity({'sizes' if fixed else 'n'}) {body.replace('KIND', kind)}}}"
    graph = gm.load(parse(text, opset=21, **CONSTANTS | weights).SerializeToString())
    return gm.compile(graph, device).run({"n": sizes})["y"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "fixed"), [("float", False), ("float", True), ("int64", True)])
@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_a_shape_that_no_array_can_have_is_refused(name, kind, fixed, device):
    with pytest.raises(gm.GraphmillError, match=r"No array can have the shape|limit 'memory'|operations|64 bits"):
        run_with_sizes(*IMPOSSIBLE[name], kind, device, fixed)


@pytest.mark.timeout(30, method="thread")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "y = Erf(a)",
        "y = CumSum(a, step)",
        "y = Gather<axis=1>(a, both)",
        "v, y = TopK<axis=1>(a, one)",
        "y = ArgMax<axis=1>(a)",
        "y = ReduceSum(a, one)",
        "y = Concat<axis=1>(a, a)",
        "w = Reshape<allowzero=1>(empty, both_zero) y = MatMul(a, w)",
    ],
)
def test_an_empty_value_with_a_vast_axis_takes_no_time(body, fixed, device):
    start = "both_zero = Concat<axis=0>(zero, zero) a = ConstantOfShape(s) "
    result = run_with_sizes(start + body, [VAST, 2, 0], "float", device, fixed)
    assert result.shape[::2] == (VAST, 0)
