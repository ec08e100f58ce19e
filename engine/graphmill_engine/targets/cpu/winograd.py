"""Winograd's convolution for 3x3 kernels with stride 1: F(4x4) does a quarter of the multiplications, F(2x2) 4/9.

The image is cut into overlapping tiles, which are transformed; each of a tile's points is then a matrix product over
the channels; and the products are transformed back. The rounding error is a few times that of the direct sum,
relative to the largest value nearby, and a NaN or infinity spreads over its whole tile.

F(2x2) only adds and subtracts, once its kernels are scaled by 4, so on integers it is exact. It is used for quantised
layers where the processor has no products of bytes, and multiplies int16 values anyway.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphmill_engine.compiler.forms import checks_of, compiled_op
from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.compiler.operands import bounds, narrowed
from graphmill_engine.compiler.products import contract_matrices
from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import cast, checked
from graphmill_engine.core.movement import PAD, reshape
from graphmill_engine.core.node import FLOAT32, INT16, INT32, Node, Size, constant
from graphmill_engine.core.products import convolution
from graphmill_engine.core.walk import rewrite
from graphmill_engine.targets.cpu.frame import KernelFunction, Source, coordinates
from graphmill_engine.targets.cpu.instructions import rounds_to_bfloat16
from graphmill_engine.targets.cpu.ir import Integer, Type, Value
from graphmill_engine.targets.cpu.operations import element_of
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.terms import Point, cycles_of

TO_TILES = compiled_op("winograd_input")
"""(batch, height, width, channels) to (points, tiles, channels). Outside the image it reads zeros."""
FROM_TILES = compiled_op("winograd_output")

_NEAR, _FAR = 0.625, 1.5
"""F(4x4) evaluates polynomials at 0, at plus and minus these, and at infinity. The usual 1 and 2 round worse."""
_POINTS = (0, _NEAR, -_NEAR, _FAR, -_FAR)
_KERNEL_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([*(np.array([1, p, p * p]) / math.prod(p - q for q in _POINTS if q != p) for p in _POINTS), [0, 0, 1]]),
}
_LEAST_CHANNELS = 32
_MOST_INTEGER_KERNELS = 256 * 256


def _suits_integers(node: Node, processor: Processor) -> bool:
    """Whether the tiles fit int16, and four times the sums int32."""
    if node.dtype != INT32 or processor.has_byte_products or not processor.has_int16_pairs:
        return False
    largest = [max(map(abs, bounds(x))) for x in node.inputs]
    return max(largest) < 256 and bool(4 * math.prod([*largest, *node.inputs[1].shape[:-1]]) < 2**31)


def _tile_size(node: Node, processor: Processor) -> int | None:
    """The tile that pays for this convolution, if any."""
    weights = node.inputs[1]
    plain = node["groups"] == 1 and node["strides"] == node["dilations"] == (1, 1) and weights.shape[:2] == (3, 3)
    if not plain or not weights.fixed or node.fixed or node.loops:
        return None
    lanes = processor.vector_bytes // (4 if node.dtype == FLOAT32 else 2)
    if any(count < _LEAST_CHANNELS or count % lanes for count in weights.shape[2:]):
        return None
    side = min(size if isinstance(size, int) else 32 for size in node.shape[1:3])
    if node.dtype != FLOAT32:
        # Larger weights would no longer be narrow, for the few places that the deepest layers have.
        is_small = sizes.product(weights.shape[2:]) <= _MOST_INTEGER_KERNELS
        return 2 if side >= 12 and is_small and _suits_integers(node, processor) else None
    if side >= 12:
        return 4
    # The small tile saves no more than bfloat16 does, and has larger weights to read.
    return 2 if side >= 4 and not rounds_to_bfloat16(node.attributes.get("precision"), processor) else None


def _transformed_kernels(weights: Node, size: int) -> Node:
    """(points, channels, features). Integers are scaled by 4, and are small enough for float32 to be exact."""
    *_, channels, features = weights.shape
    scale, dtype = (1, FLOAT32) if weights.dtype == FLOAT32 else (4, INT16)
    transform = constant(scale * np.kron(_KERNEL_TRANSFORMS[size], _KERNEL_TRANSFORMS[size]), FLOAT32)
    points = transform @ reshape(cast(weights, FLOAT32), (9, channels * features))
    return reshape(cast(points, dtype), ((size + 2) ** 2, channels, features))


def use_winograd(outputs: Sequence[Node], processor: Processor) -> list[Node]:
    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not convolution or not (size := _tile_size(node, processor)):
            return None
        kernels = _transformed_kernels(node.inputs[1], size)
        image, (points, channels, features) = narrowed(node.inputs[0], kernels.dtype), kernels.shape
        before: Sequence[Size] = (0, 0)
        if (
            image.op is PAD
            and image["fill"] == 0
            and not any(image[s][n] != 0 for s in ("before", "after") for n in (0, 3))
        ):
            image, before = checked(image.inputs[0], checks=checks_of(image)), image["before"][1:3]
        grid = (node.shape[0], *(sizes.ceiling_divide(side, size) for side in node.shape[1:3]))
        shape = (points, sizes.product(grid), channels)
        image = checked(image, checks=checks_of(node))
        tiling = {"size": size, "grid": grid, "label": "convolution"}
        tiles = TO_TILES(image, dtype=image.dtype, shape=shape, before=before, source=image.shape, **tiling)
        group = node.dtype.itemsize // tiles.dtype.itemsize
        products = contract_matrices(tiles, kernels, node.dtype, (*shape[:2], features), "convolution", group)
        return FROM_TILES(products, dtype=node.dtype, shape=node.shape, **tiling)

    return rewrite(outputs, rule)


def _forward(d: Sequence[Value]) -> Sequence[Value]:
    if len(d) == 4:
        return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]
    fma = d[0].function.fma
    near, far = _NEAR**2, _FAR**2
    first, last = (fma(d[n], near * far, fma(d[n + 2], -near - far, d[n + 4])) for n in (0, 1))
    pairs = []
    for point, other in (_NEAR, far), (_FAR, near):
        even, odd = fma(d[2], -other, d[4]), fma(d[1], -other, d[3])
        pairs += [fma(odd, point, even), fma(odd, -point, even)]
    return first, *pairs, last


def _backward(m: Sequence[Value]) -> Sequence[Value]:
    near_sum, near_difference = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return m[0] + near_sum, near_difference - m[3]
    fma = m[0].function.fma
    far_sum, far_difference = m[3] + m[4], m[3] - m[4]
    return (
        m[0] + near_sum + far_sum,
        fma(far_difference, _FAR, near_difference * _NEAR),
        fma(far_sum, _FAR**2, near_sum * _NEAR**2),
        fma(far_difference, _FAR**3, fma(near_difference, _NEAR**3, m[5])),
    )


def _over_tiles(function: KernelFunction, anchor: Node, cycles: int, body: Callable[..., None]) -> None:
    """`body(tile, image, top, left)`. `cycles` is one tile's cost."""
    grid = [function.size(size) for size in anchor["grid"]]

    def tile(number: Integer) -> None:
        image, row, column = coordinates(number, grid)
        body(number, image, row * anchor["size"], column * anchor["size"])

    function.loop(*function.share(math.prod(grid), math.prod(grid) * cycles), 1, tile)


def _write_input(kernel: Kernel, processor: Processor) -> Source:
    function, anchor, width = KernelFunction(), kernel.anchor, processor.vector_bytes
    assert anchor is not None and len(kernel.terms) == 1
    span, channel_count, dtype = anchor["size"] + 2, anchor["source"][3], anchor.dtype
    vector, pixel = Type(element_of(dtype), width // dtype.itemsize), channel_count * dtype.itemsize
    height, row_length = (function.size(size) for size in anchor["source"][1:3])
    above, beside = (function.size(size) for size in anchor["before"])
    plane = function.size(anchor.shape[1]) * pixel
    source, result = function.buffer(kernel.operands[0].buffer), function.buffer(kernel.store.buffer)
    zeros = function.buffer(constant(np.zeros(channel_count, dtype)))
    addresses, half = function.stack(span * span * 8), function.stack(span * span * width)

    def tile(number: Integer, image: Integer, top: Integer, left: Integer) -> None:
        def locate_row(row: Value) -> None:
            y = row + (top - above)
            start = source + (image * height + y) * row_length * pixel
            for column in range(span):
                x = function.word(left - beside + column)
                inside = y.compare("ult", height) & x.compare("ult", row_length)
                function.set_field(addresses, row * span + column, function.select(inside, start + x * pixel, zeros))

        def channels(offset: Integer) -> None:
            def across(row: Value) -> None:
                starts = [function.field(addresses, row * span + column, source.type) for column in range(span)]
                for column, value in enumerate(_forward([function.load(vector, start + offset) for start in starts])):
                    function.store(half + (row + column * span) * width, value)

            def down(column: Value) -> None:
                values = [function.load(vector, half + (column * span + row) * width) for row in range(span)]
                first = result + (number * pixel + offset + column * plane)
                for row, value in enumerate(_forward(values)):
                    function.store(first + row * span * plane, value)

            function.loop(0, span, 1, across)
            function.loop(0, span, 1, down)

        function.loop(0, span, 1, locate_row)
        function.loop(0, pixel, width, channels)

    _over_tiles(function, anchor, 6 * span * span * pixel // width, tile)
    return function.source()


def _write_output(kernel: Kernel, processor: Processor) -> Source:
    function, anchor, width = KernelFunction(), kernel.anchor, processor.vector_bytes
    assert anchor is not None
    size, lanes = anchor["size"], width // 4
    span, vector = size + 2, Type(element_of(anchor.dtype), lanes)
    _, height, row_length, features = (function.size(extent) for extent in anchor.shape)
    assert isinstance(features, int)
    plane = function.size(sizes.product(anchor["grid"])) * (features * 4)
    source, start = function.buffer(kernel.operands[0].buffer), Point.outside(function, kernel, processor, lanes, 3)
    half, done = function.stack(span * size * width), function.stack(size * width)

    def tile(number: Integer, image: Integer, top: Integer, left: Integer) -> None:
        rows, columns = function.least(height - top, size), function.least(row_length - left, size)

        def channels(feature: Integer) -> None:
            outer = start.at({0: image, 3: feature})
            outer.hoist(len(kernel.terms) - 1)

            def down(column: Value) -> None:
                first = source + ((number * features + feature) * 4 + column * plane)
                values = _backward([function.load(vector, first + row * span * plane) for row in range(span)])
                for row, value in enumerate(values):
                    function.store(half + (column + row * span) * width, value)

            def across(row: Integer) -> None:
                values = _backward([function.load(vector, half + (row * span + n) * width) for n in range(span)])
                for column, value in enumerate(values):
                    function.store(done + column * width, value if vector.is_float else value.binary("ashr", 2))

                def pixel(column: Integer) -> None:
                    here = outer.at({1: top + row, 2: left + column})
                    here.values[kernel.anchor_term()] = function.load(vector, done + column * width)
                    here.store()

                function.loop(0, columns, 1, pixel)

            function.loop(0, span, 1, down)
            function.loop(0, rows, 1, across)

        function.loop(0, features, lanes, channels)

    cycles = 4 * span * span + size * size * sum(map(cycles_of, kernel.terms))
    _over_tiles(function, anchor, cycles * features // lanes, tile)
    return function.source()


WINOGRAD_WRITERS = {TO_TILES: _write_input, FROM_TILES: _write_output}
