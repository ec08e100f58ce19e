"""Core graphs that between them use every op, with awkward sizes and values, and how to compare them with numpy."""

import numpy as np

from core_helpers import Feeds
from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core import control, sizes
from graphmill_engine.core.calls import Body, result
from graphmill_engine.core.compositions import log_sum_exp, relu, softmax, standardize
from graphmill_engine.core.elementwise import cast, checked, select, sigmoid, tanh
from graphmill_engine.core.generation import GENERATE, WRITE_ROWS
from graphmill_engine.core.gradients import gradients
from graphmill_engine.core.indexing import densify, gather, scatter
from graphmill_engine.core.movement import (
    broadcast,
    concatenate,
    fold,
    iota,
    pad,
    reshape,
    slice_axis,
    split,
    swap_last_axes,
    transpose,
    windows,
)
from graphmill_engine.core.node import INT64, OPS, constant, placeholder
from graphmill_engine.core.products import convolution
from graphmill_engine.core.reductions import argreduce, argsort, cumulative_sum, flip, reduce
from graphmill_engine.core.sequences import Recurrence, shift, state
from graphmill_engine.core.token_choice import Rules, Wishes
from graphmill_engine.support.limits import Limits
from graphmill_engine.targets.opening import open_target

_ANY = "negate absolute sign add subtract multiply floor_divide remainder power maximum minimum equal less less_equal"
_FLOAT = "floor ceil rint sqrt exp expm1 log log1p sigmoid tanh erf sin cos tan arcsin arccos arctan sinh cosh"
_FLOAT += " arcsinh arccosh arctanh divide"
_BITS = "invert bitwise_and bitwise_or bitwise_xor"
_UNARY = {*_FLOAT.split(), "negate", "absolute", "sign", "invert"} - {"divide"}


def _elementwise(dtype):
    def case(feeds):
        kind = np.dtype(dtype).kind
        if kind == "f":
            values, names = [0, 0.3, -0.7, 1, -2.5, 3.5, 7, -1, np.inf, -np.inf, np.nan], f"{_ANY} {_FLOAT}"
        elif kind == "b":
            values, names = [0, 1], f"{_BITS} maximum minimum equal less less_equal"
        else:
            limits = np.iinfo(dtype)
            values = [0, 1, 2, 7, 70, limits.max, limits.min, *([-1, -3] if kind == "i" else [])]
            names = f"{_ANY} {_BITS} left_shift right_shift"
        x, y = (feeds.given(np.array(values, dtype).reshape(shape)) for shape in ((-1, 1), (-1,)))
        outputs = [OPS[name](x) if name in _UNARY else OPS[name](x, y) for name in names.split()]
        small = feeds.given(np.array([0, 1, 100.7]).astype(dtype))
        return [*outputs, select(x < y, x, y), *(cast(small, to) for to in (bool, "int8", "float16", "float64"))]

    return case


def _views(feeds):
    n, one = feeds.size(5), feeds.size(1)
    x, y = feeds.uniform(n, 3, 4), feeds.uniform(one, 4)
    geometry = {"axes": (0, 2), "window": (2, 2), "strides": (2, 1), "dilations": (1, 2)}
    return [
        tanh(reshape(transpose(x, (2, 0, 1)), (2, n * 6))),
        reshape(x, (n * 3, 4)),
        flip(slice_axis(x, 0, 1, n // 2, 2), 2),
        pad(x, (n - 3, 0, -1), (0, 2, 1), fill=-np.inf),
        concatenate([x, tanh(x), slice_axis(x, 0, 0, 0), x * 2], 0),
        concatenate([y + number for number in range(40)], 1),
        broadcast(y, (n, 4)) + cast(reshape(iota(size=n), (n, 1)) * n, x.dtype),
        fold(tanh(windows(x, **geometry)), shape=x.shape, **geometry),
        reduce(windows(pad(x, (1, 0, 1), (1, 0, 1), -np.inf), **geometry), "max", (3, 4)),
        x,
        constant(np.arange(100.0)),
        n * 2,
    ]


def _reductions(feeds):
    outputs = []
    for shape in (3, 5, 7), (2, 70, 33), (4, 0, 2):
        x = feeds.uniform(*map(feeds.size, shape), low=0.9, high=1.1)
        outputs += [
            reduce(x, kind, axes) for kind, axes in (("sum", [1]), ("prod", [2]), ("max", [0, 2]), ("min", [1]))
        ]
        outputs += [softmax(x, [1]), standardize(x, [2], 1.0), log_sum_exp(x, [0, 1, 2]), cumulative_sum(x, axis=1)]
    ties = feeds.given(np.array([[1, 3, 3, 0], [2, np.nan, 5, np.nan], [-np.inf] * 4], feeds.dtype))
    whole = feeds.given(np.arange(-60, 60, dtype=np.int8).reshape(2, 60))
    outputs += [argreduce(x, kind=kind, axis=1) for x in (ties, whole) for kind in ("max", "min")]
    return [
        *outputs,
        reduce(ties, "max", [1]),
        reduce(whole, "sum", [1]),
        reduce(whole > 0, "max", [1]),
        argsort(whole, axis=0),
    ]


def _long_reductions(feeds):
    """Too few rows to fill the card, so that they are cut into chunks."""
    x, y = feeds.uniform(2, feeds.size(40_001)), feeds.uniform(feeds.size(30_001), 3)
    return [softmax(x, [1]), softmax(y, [0]), argreduce(x, kind="max", axis=1), argreduce(y, kind="min", axis=0)]


def _indexing(feeds):
    x, chosen = feeds.uniform(3, feeds.size(6), 2), feeds.given(np.array([[5, 0], [2, 5]]))
    updates, packing = feeds.uniform(3, 2, 2, 2), feeds.packing([2, 0, 3])
    steps = feeds.uniform(packing.rows, 2)
    ways = "add", "multiply", "maximum", "minimum", "replace"
    rows, columns = feeds.given(np.array([0, 2, 2])), feeds.given(np.array([1, 3, 3]))
    return [
        tanh(gather(x, chosen, 1)),
        *(scatter(x, chosen, updates, 1, way) for way in ways),
        scatter(feeds.uniform(3, 2), packing.owners, steps),
        shift(steps, constant(1, steps.dtype), packing, 1, False),
        densify(rows, columns, feeds.uniform(3), shape=(3, 4)),
        checked(x, checks=sizes.require(x < 2, "Too large.")),
    ]


def _products(feeds):
    n = feeds.size(5)
    x, stack, wide = feeds.uniform(n, 7), feeds.uniform(2, 3, 7, 4), feeds.uniform(2, 1, n, 7)
    whole = feeds.given(np.arange(12, dtype=np.int32).reshape(3, 4) * 20_000)
    return [
        relu(x @ feeds.uniform(7, 9) + feeds.uniform(9)),
        x @ swap_last_axes(x),
        swap_last_axes(x) @ x,
        x @ stack,
        wide @ stack,
        wide @ feeds.uniform(7, 1),
        swap_last_axes(stack) @ feeds.uniform(7, 3),
        feeds.uniform(3, 0) @ feeds.uniform(0, 2),
        feeds.uniform(feeds.size(0), 7) @ stack,
        whole @ swap_last_axes(whole),
        cast(x, "float16") @ cast(stack, "float16"),
    ]


def _convolve(feeds, shape, window, features, strides, dilations, groups=1, padding=0):
    x = feeds.uniform(*map(feeds.size, shape[:-1]), shape[-1])
    before, after = ((0, *[amount] * len(window), 0) for amount in (padding, padding * 2))
    weights = feeds.uniform(*window, shape[-1] // groups, features)
    return convolution(pad(x, before, after), weights, strides=strides, dilations=dilations, groups=groups)


def _convolutions(feeds):
    return [
        _convolve(feeds, (2, 7, 6, 34), (3, 2), 18, (2, 1), (1, 2), groups=2, padding=1),
        _convolve(feeds, (1, 5, 5, 4), (3, 3), 8, (1, 1), (1, 1), groups=4, padding=1),
        _convolve(feeds, (2, 4, 3, 6), (1, 1), 9, (1, 1), (1, 1)),
    ]


def _more_convolutions(feeds):
    """Every tile, a split sum, and one and three spatial axes."""
    return [
        _convolve(feeds, (1, 4, 4, 70), (3, 3), 70, (1, 1), (1, 1), padding=1),
        _convolve(feeds, (3, 190, 3), (5,), 130, (1,), (2,), padding=2),
        _convolve(feeds, (2, 8, 9, 8, 2), (2, 3, 2), 9, (1, 1, 1), (1, 1, 1), padding=1),
        _convolve(feeds, (0, 4, 4, 2), (1, 1), 8, (2, 2), (1, 1)),
    ]


def lstm(feeds, lengths, units=5, reverse=False):
    packing, loop = feeds.packing(lengths), object()
    x, weights = feeds.uniform(packing.rows, 4 * units), feeds.uniform(units, 4 * units)
    hidden, cell = (state(loop, index, x.dtype, (packing.rows, units)) for index in (0, 1))
    enter, candidate, forget, leave = split(x + hidden @ weights, 1, [units] * 4)
    new_cell = sigmoid(forget) * cell + sigmoid(enter) * tanh(candidate)
    updates = sigmoid(leave) * tanh(new_cell), new_cell
    zeros = (constant(0, x.dtype),) * 2
    return Recurrence(packing, (hidden, cell), zeros, updates, (1, 1), reverse).value(updates[0]), [x, weights]


def _recurrences(feeds):
    """The first steps have too many sequences for the fused cell, and the later ones few enough."""
    output, operands = lstm(feeds, [1, 4, 1, 1, 2, 1, 0, 3, 1, 1, 1], reverse=True)
    return [output, *gradients(output, feeds.uniform(*output.shape), operands)]


def _control(feeds):
    x = feeds.uniform(feeds.size(3), 2)
    total = reshape(reduce(x, "sum", [0, 1]), ())

    def advance(number, carried):
        grown = concatenate([tanh(carried[0]), x], 0)
        return control.Iteration(number < 2, [grown], [total * cast(number, x.dtype)])

    repeated = control.repeat(9, constant(True), [x], advance, [x, total])
    return [*control.branch(total > 0, [x * 2], [swap_last_axes(x)], [x]), *repeated]


def _generation(feeds):
    """A decoder that caches a row of a table for each token. Its logits are a function of the sum of those rows."""
    table = constant(feeds.array(7, 7))
    count, used, room = sizes.symbol(), sizes.symbol(), sizes.symbol()

    def logits(rows):
        return OPS["sin"](5 * reshape(reduce(rows, "sum", (0,)), (7,)))

    prompt = placeholder(INT64, (1, count))
    rows = gather(table, reshape(prompt, (count,)))
    first = Body((prompt, count), (logits(rows), rows))

    token, cache = placeholder(INT64, (1, 1)), placeholder(table.dtype, (room, 7))
    written = WRITE_ROWS(cache, gather(table, reshape(token, (1,))), axis=0, start=used)
    step = Body((token, used, room, cache), (logits(slice_axis(written, 0, 0, used + 1)),))

    prompts = np.array([[1, 4, 2], [6, 0, 0]])
    operands = prompts, prompts > 0, *Wishes(max_new_tokens=6, temperature=0.0, top_p=1.0, seed=0)
    call = GENERATE(*map(feeds.given, operands), rules=Rules(), attends=False, axes=(0,), first=first, step=step)
    return [result(call, 0, INT64, (12,))]


def _narrow_floats(feeds):
    """A card has no bfloat16 kernels, so those nodes run on the host."""
    return [tanh(cast(cast(tanh(feeds.uniform(4, 3)), "bfloat16") * 3, feeds.dtype))]


CASES = {
    **{dtype: _elementwise(dtype) for dtype in ("float32", "float64", "float16", "int64", "int8", "uint32", "bool")},
    **{
        case.__name__.strip("_"): case
        for case in (
            _views,
            _reductions,
            _long_reductions,
            _indexing,
            _products,
            _convolutions,
            _more_convolutions,
            _recurrences,
            _control,
            _generation,
            _narrow_floats,
        )
    },
}


def build(name, dtype=np.float32):
    feeds = Feeds(dtype=dtype)
    return CASES[name](feeds), feeds


def execute(backend, outputs, feeds, **compilation):
    plan = backend.plan(list(feeds), outputs, Compilation(**compilation))
    return backend.execute(plan, list(feeds.values()), Run(Limits()))


def assert_matches_numpy(found, outputs, feeds):
    for node, value, wanted in zip(outputs, found, execute(open_target("numpy", None), outputs, feeds), strict=True):
        assert type(value) is np.ndarray
        if node.dtype.kind == "f":
            tolerance = {2: 2e-3, 4: 2e-5, 8: 1e-12}[node.dtype.itemsize]
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(
                value, wanted, tolerance, tolerance * min(scale, 1), err_msg=repr(node), strict=True
            )
        else:
            np.testing.assert_array_equal(value, wanted, repr(node), strict=True)
