"""How a product is cut up: into tiles that fit the registers, and into units that threads share and caches hold.

A panel is a few vectors of the right operand's columns. A tile is a few rows by one panel. A unit is a block of tiles
that passes over one panel, or over all of them if the right operand is small. A band is a thread's share of the blocks.
"""

import math
from typing import NamedTuple

from graphmill_engine.compiler.kernels import Kernel
from graphmill_engine.compiler.products import Multiplication
from graphmill_engine.core.node import DType, Size
from graphmill_engine.core.sizes import known_count
from graphmill_engine.targets.cpu.frame import Header, KernelFunction, ceiling_divide
from graphmill_engine.targets.cpu.ir import Integer, Value
from graphmill_engine.targets.cpu.micro_kernel import LONGEST_RUN, Variant
from graphmill_engine.targets.cpu.processor import Processor

_BLOCK_BYTES = 192 << 10
"""How much of the left operand is kept in the second-level cache while the panels pass over it."""
_SMALL_WEIGHTS_BYTES = 160 << 10
"""A right operand of up to this size stays in that cache. The panels then pass over each tile in turn, so that the
result is written in order."""
_FEWEST_TILES, _MOST_TILES = 10, 24
"""In a block."""
_FEWEST_UNITS = 8
"""So that threads can share evenly."""
_NARROWEST_BAND, _SHARED_WEIGHTS_BYTES = 4, 16 << 20
"""With fewer tiles, or more weights, it does not pay for every thread to read all the weights."""
_COST_OF_NARROW = {4: 1.0, 3: 1.02, 2: 1.08, 1: 1.3}


def panel_width(columns: Size, dtype: DType, processor: Processor, gates: int = 1) -> int:
    """The width that wastes least on padding, and on narrow tiles that load more for each multiplication."""
    lanes = processor.vector_bytes // dtype.itemsize
    if gates > 1:
        return lanes * gates * (4 // gates)
    if not isinstance(columns, int):
        return 4 * lanes if lanes < 16 else 2 * lanes
    choices = (4, 3, 2, 1) if processor.vector_registers > 16 else (4, 2, 1)
    return lanes * min(choices, key=lambda n: math.ceil(columns / (n * lanes)) * n * _COST_OF_NARROW[n])


class Units(NamedTuple):
    """The counts of bands, of blocks in each, and of the panels that are taken outside a unit and inside one."""

    bands: Integer
    blocks: Integer
    outer_panels: Integer
    inner_panels: Integer


class Tiling:
    def __init__(self, kernel: Kernel, processor: Processor) -> None:
        assert kernel.anchor is not None
        anchor, (left, right), axes = kernel.anchor, kernel.operands, kernel.product_axes()
        self._kernel, self._how = kernel, Multiplication(left.buffer.dtype, right.buffer.dtype, anchor["group"])
        self.width: int = anchor["panel"] or panel_width(kernel.outer[-1], anchor.dtype, processor)
        lanes = processor.vector_bytes // anchor.dtype.itemsize
        vectors = self.width // lanes
        weights, depth = known_count(kernel.shape[axes.column :]), known_count(kernel.inner)
        self.is_small = weights is not None and weights * self._how.right.itemsize <= _SMALL_WEIGHTS_BYTES
        has_contiguous_columns = right.position.step(axes.column) == 1 or kernel.outer[-1] == 1
        has_contiguous_rows = bool(axes.depth) and left.position.step(axes.depth[-1]) == 1
        takes_neighbours = anchor["group"] > 1 or anchor["blocks"]
        assert has_contiguous_rows or not takes_neighbours, "The instructions would read the wrong values."
        length = kernel.inner[-1] if kernel.inner else 1
        if anchor["panel"] or has_contiguous_columns:
            columns = "packed" if anchor["panel"] else "masked"
        else:
            along_sum = has_contiguous_rows and len(axes.depth) == 1 and right.position.step(axes.depth[0]) == 1
            is_plain = self._how.right == anchor.dtype and anchor.dtype.kind == "f"
            columns = "dotted" if along_sum and is_plain and (depth or 0) <= LONGEST_RUN else "strided"
        few_registers = processor.vector_registers == 16
        if anchor["blocks"] or columns == "dotted":  # These need more registers for each row.
            self.height = 4 if anchor["blocks"] else 3 if few_registers else 5
        else:
            self.height = 6 if vectors == 4 or few_registers else 8
        self.variant = Variant(
            anchor.dtype,
            self._how,
            lanes,
            processor.vector_registers,
            vectors,
            columns,
            unroll=math.gcd(length // self._how.group, 2 if lanes >= 16 else 4) if isinstance(length, int) else 1,
            left_step=self._how.left.itemsize * self._how.group if has_contiguous_rows else None,
            accumulates=len(axes.depth) > 2,
            prefetches=bool(anchor["panel"]) and not anchor["blocks"] and not (self.is_small and not axes.batch),
            interruptible=depth is None or depth > LONGEST_RUN,
            blocks=anchor["blocks"],
        )

    def units(
        self, function: KernelFunction, batches: Integer, tiles: Integer, panels: Integer, depth: Integer, in_cell: bool
    ) -> Units:
        tile_bytes = function.greatest(depth, 1) * (self.height * self._how.left.itemsize)
        tiles_in_block = function.least(function.greatest(_BLOCK_BYTES // tile_bytes, _FEWEST_TILES), _MOST_TILES)
        outer_panels, inner_panels = (1, panels) if self.is_small else (panels, 1)
        if isinstance(depth, Value):  # A weight's gradient: with a small batch, writing it is all the work.
            is_small = depth * panels * (self.width * self._how.right.itemsize) < _SMALL_WEIGHTS_BYTES
            outer_panels, inner_panels = function.select(is_small, 1, panels), function.select(is_small, panels, 1)
        blocks_to_share = function.least(_FEWEST_UNITS // function.greatest(batches * outer_panels, 1), tiles // 2)
        blocks = function.greatest(ceiling_divide(tiles, tiles_in_block), blocks_to_share)
        # A thread takes a band of rows, as in the kernels before and after, rather than a share of the weights.
        bands: Integer = 1
        right = self._kernel.operands[1].buffer
        weights = known_count(right.shape) if right.fixed else None
        if weights is not None and weights * right.dtype.itemsize <= _SHARED_WEIGHTS_BYTES and not in_cell:
            threads = function.field(function.frame, Header.THREADS.value)
            bands = function.greatest(function.least(threads, tiles // _NARROWEST_BAND), 1)
        return Units(bands, ceiling_divide(blocks, bands), outer_panels, inner_panels)
