"""Products with weights of a few bits and a scale for each block. The bits are unpacked in registers, never in memory.

A panel is a row of records, one for each block: the columns' scales, their zero points if those differ, and then the
values, a 32-bit word of each column in turn. A block is summed on its own, and scaled as it is added to the tile.

Where the model allows it, the left operand is first quantised to int8, in runs of up to 32 values. A run's record is
its bytes, its scale, and its sum times minus the weights' zero point (or times -1, if they have several).
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from graphmill_engine.compiler.block_weights import BlockWeights, block_weights
from graphmill_engine.compiler.forms import COPY, checks_of, compiled_op
from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.compiler.products import CONTRACT, contract
from graphmill_engine.compiler.views import has_contiguous_rows
from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.movement import concatenate, move_axis, pad_axis, reshape
from graphmill_engine.core.node import FLOAT32, INT8, UINT8, Array, Node, Op, Type
from graphmill_engine.core.products import matmul
from graphmill_engine.core.walk import evaluate, rewrite
from graphmill_engine.targets.cpu import ir
from graphmill_engine.targets.cpu.frame import KernelFunction, Source
from graphmill_engine.targets.cpu.instructions import add_byte_products, bitcast, paired_bytes, paired_products, settled
from graphmill_engine.targets.cpu.ir import Integer, Value
from graphmill_engine.targets.cpu.micro_kernel import MicroKernel, Variant
from graphmill_engine.targets.cpu.processor import Processor
from graphmill_engine.targets.cpu.tiling import panel_width

_WORD = 4
_LONGEST_RUN = 32
"""So that AVX2's int16 sums of a run cannot overflow: 16 products of at most 15 by 128."""


def _as_bytes(xp: Any, x: Array) -> Array:
    return xp.ascontiguousarray(x).view(UINT8)


_AS_BYTES = Op("as_bytes", lambda x: Type(UINT8, (*x.shape[:-1], x.shape[-1] * x.dtype.itemsize)), _as_bytes)
QUANTISE_RUNS = compiled_op("quantise_runs")


class BlockFormat(NamedTuple):
    """The attribute `blocks` of a contraction with such weights."""

    bits: int
    block: int
    zero_point: int | None
    """None if each block has its own."""
    run: int
    """Of the quantised left operand; 0 if that stays float32."""
    instruction: str
    """What multiplies bytes: "vnni", "sdot" or "pairs"."""


def _records(weights: BlockWeights, width: int) -> Node:
    """(panels, blocks, 1, the bytes of a record)."""
    columns, blocks, _ = weights.packed.shape
    panels = sizes.ceiling_divide(columns, width)

    def in_panels(x: Node, unit: int) -> Node:
        """From (columns, blocks, bytes), so that each `unit` of bytes lies beside those of the next columns."""
        split = reshape(pad_axis(x, 0, 0, panels * width - columns), (panels, width, blocks, x.shape[-1] // unit, unit))
        return reshape(move_axis(split, 1, 3), (panels, blocks, 1, x.shape[-1] * width))

    zero_points = [in_panels(weights.zero_points, 1)] if weights.zero_points.shape else []
    return concatenate([in_panels(_AS_BYTES(weights.scales), _WORD), *zero_points, in_panels(weights.packed, _WORD)], 3)


def _byte_instruction(processor: Processor) -> str:
    if processor.has_byte_products:
        return "vnni" if processor.is_x86 else "sdot"
    return "pairs" if processor.has_int16_pairs and processor.has("avx2") else ""


def use_block_products(outputs: Sequence[Node], processor: Processor) -> list[Node]:
    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not matmul or node.fixed or node.dtype != FLOAT32 or node.loops or 0 in node.shape:
            return None
        if not (weights := block_weights(node.inputs[1])) or weights.block * weights.bits % (8 * _WORD):
            return None
        left, blocks, block = checked(node.inputs[0], checks=checks_of(node)), weights.packed.shape[1], weights.block
        left = reshape(left, (*left.shape[:-1], node.inputs[1].shape[0]))
        left = pad_axis(left, left.rank - 1, 0, blocks * block - left.shape[-1])
        zero_point = None if weights.zero_points.shape else int(evaluate(weights.zero_points))
        instruction, precision = _byte_instruction(processor), node.attributes.get("precision")
        may_quantise = precision is not None and precision == INT8 and weights.bits <= 4 and block % 16 == 0
        run = int(np.gcd(block, _LONGEST_RUN)) if may_quantise and instruction else 0
        if run:
            shape = (*left.shape[:-1], blocks * (block // run) * (run + 2 * _WORD))
            factor = -1 if zero_point is None else -zero_point
            left = QUANTISE_RUNS(
                left, dtype=UINT8, shape=shape, run=run, bits=weights.bits, factor=factor, label="cast"
            )
        elif not has_contiguous_rows(left):
            left = COPY(left, key=0)
        left = reshape(left, (*left.shape[:-1], 1, blocks, left.shape[-1] // blocks))
        width = panel_width(node.shape[-1], FLOAT32, processor)
        plain = contract(left, _records(weights, width), depth=2, dtype=FLOAT32, shape=node.shape, label="matmul")
        form = BlockFormat(weights.bits, block, zero_point, run, instruction if run else "")
        return CONTRACT(*plain.inputs, **{**plain.attributes, "panel": width, "blocks": form})

    return rewrite(outputs, rule)


def write_quantising(kernel: Kernel, processor: Processor) -> Source:
    """Within each word of weights, the bytes are ordered as the kernel unpacks it: the lowest bits of each first."""
    function, anchor = KernelFunction(), kernel.anchor
    assert anchor is not None
    run, planes = anchor["run"], 8 // anchor["bits"]
    record, in_word = run + 2 * _WORD, planes * _WORD
    order = [
        first + byte * planes + plane
        for first in range(0, run, in_word)
        for plane in range(planes)
        for byte in range(_WORD)
    ]
    count = function.size(sizes.product(anchor.shape[:-1])) * (anchor.shape[-1] // record)
    source, result = function.buffer(kernel.operands[0].buffer), function.buffer(kernel.store.buffer)

    def quantise(number: Integer) -> None:
        values = function.load(ir.Type("float", run), source + number * (run * _WORD))
        # Compared as integers, a NaN is the greatest, and so it reaches the result through the scale.
        sizes = function.intrinsic("fabs", values).convert("bitcast", "i32")
        largest = function.call(ir.Type("i32"), f"llvm.vector.reduce.umax.v{run}i32", sizes).convert("bitcast", "float")
        inverse = function.select(largest > 1e-36, function.constant(127, largest.type) / largest, 0.0)
        rounded = function.intrinsic("rint", values * function.splat(inverse, run)).convert("fptosi", "i32")
        levels = function.emit(rounded.type, f"freeze {rounded}")
        total = function.call(ir.Type("i32"), f"llvm.vector.reduce.add.v{run}i32", levels)
        place = result + number * record
        function.store(place, function.shuffle(levels.convert("trunc", "i8"), order))
        function.store(place + run, largest * (1 / 127))
        function.store(place + run + _WORD, total * anchor["factor"])

    function.loop(*function.share(count, count * run), 1, quantise)
    return function.source()


class _BlockKernel(MicroKernel):
    def __init__(self, variant: Variant, rows: int) -> None:
        super().__init__(variant, rows)
        self.form: BlockFormat = variant.blocks
        self.lanes, self.width = variant.lanes, variant.vectors * variant.lanes
        self.floats, self.integers = ir.Type("float", self.lanes), ir.Type("i32", self.lanes)
        self.word_bytes = self.width * _WORD
        """Those of one word of every column."""

    def write(self) -> str:
        function, variant, walk = self.function, self.variant, self.walk
        together = variant.vectors if len(self.starts) == 1 or variant.registers > 16 else min(variant.vectors, 2)
        size = len(self.starts) * self.width * _WORD
        function.loop(
            0, size, self.lanes * _WORD, lambda at: function.store(self.tile + at, function.constant(0, self.floats))
        )

        def block(number: Value) -> None:
            record, left = self.right + number * walk.right_segment, number * walk.left_segment
            for line in range(0, self.form.block * self.form.bits * self.width // 8, ir.CACHE_LINE)[:16]:
                function.prefetch(record + (line + 4096))
            for first in range(0, variant.vectors, together):
                columns = [n * self.lanes for n in range(first, min(first + together, variant.vectors))]
                (self._sum_bytes if self.form.run else self._sum_floats)(record, left, columns)

        function.loop(0, walk.segments, 1, block)
        return function.finish()

    def _zero_points(self, record: Value, column: int) -> Value:
        if self.form.zero_point is not None:
            return self.function.constant(self.form.zero_point, self.integers)
        return self.function.load(ir.Type("i8", self.lanes), record + (self.word_bytes + column)).convert("zext", "i32")

    def _words(self, record: Value, number: Integer, columns: Sequence[int]) -> list[Value]:
        first = (
            record + (self.word_bytes + (self.width if self.form.zero_point is None else 0)) + number * self.word_bytes
        )
        return [self.function.load(self.integers, first + column * _WORD) for column in columns]

    def _repeated(self, element: str, address: Value) -> Value:
        return self.function.splat(self.function.load(ir.Type(element), address), self.lanes)

    def _add_to_tile(self, row: int, column: int, sums: Value, scale: Value) -> None:
        place = self.tile + (row * self.width + column) * _WORD
        self.function.store(place, self.function.fma(sums, scale, self.function.load(self.floats, place)))

    def _sum_floats(self, record: Value, left: Value, columns: Sequence[int]) -> None:
        function, bits = self.function, self.form.bits
        zero_points, in_word = [self._zero_points(record, column) for column in columns], 8 * _WORD // bits

        def word(number: Integer, *carried: Value) -> list[Value]:
            sums, words, offset = list(carried), self._words(record, number, columns), left + number * (in_word * _WORD)
            for place in range(in_word):
                values = (word.binary("lshr", place * bits) & (2**bits - 1) for word in words)
                weights = [(x - zero).convert("sitofp", "float") for x, zero in zip(values, zero_points, strict=True)]
                for row, start in enumerate(self.starts):
                    value = self._repeated("float", start + offset + place * _WORD)
                    for index, weight in enumerate(weights, row * len(columns)):
                        sums[index] = function.fma(value, weight, sums[index])
            return sums

        zeros = [function.constant(0, self.floats)] * (len(self.starts) * len(columns))
        for index, total in enumerate(function.loop(0, self.form.block // in_word, 1, word, zeros)):
            row, column = index // len(columns), columns[index % len(columns)]
            self._add_to_tile(row, column, total, function.load(self.floats, record + column * _WORD))

    def _sum_bytes(self, record: Value, left: Value, columns: Sequence[int]) -> None:
        function, (bits, block, zero_point, run, instruction) = self.function, self.form
        planes, in_pairs = 8 // bits, instruction == "pairs"
        words_in_run, mask = run // (planes * _WORD), (2**bits - 1) * 0x01010101

        def one_run(number: Integer) -> None:
            runs = [start + left + number * (run + 2 * _WORD) for start in self.starts]
            zero = function.constant(0, ir.Type("i16", 2 * self.lanes) if in_pairs else self.integers)
            sums = [[zero] * len(columns) for _ in runs]
            for word in range(words_in_run):
                words = self._words(record, number * words_in_run + word, columns)
                for plane in range(planes):
                    weights = [bitcast(x.binary("lshr", plane * bits) & mask, "i8", _WORD * self.lanes) for x in words]
                    for start, totals in zip(runs, sums, strict=True):
                        levels = self._repeated("i32", start + (word * planes + plane) * _WORD)
                        levels = bitcast(levels, "i8", _WORD * self.lanes)
                        totals[:] = [
                            settled(total + paired_bytes(weight, levels))
                            if in_pairs
                            else add_byte_products(total, weight, levels, instruction == "vnni")
                            for total, weight in zip(totals, weights, strict=True)
                        ]
            for row, (start, totals) in enumerate(zip(runs, sums, strict=True)):
                scale, correction = self._repeated("float", start + run), self._repeated("i32", start + run + _WORD)
                for column, total in zip(columns, totals, strict=True):
                    total = paired_products(total, function.constant(1, total.type)) if in_pairs else total
                    total += correction if zero_point is not None else correction * self._zero_points(record, column)
                    both_scales = scale * function.load(self.floats, record + column * _WORD)
                    self._add_to_tile(row, column, total.convert("sitofp", "float"), both_scales)

        function.loop(0, block // run, 1, one_run)


@cache
def block_kernel(variant: Variant, rows: int) -> str:
    """A micro-kernel whose segments are the blocks."""
    return _BlockKernel(variant, rows).write()
