"""Made-up arrays for a trial, and the comparison of its results, both on the card.

A request's own values would not do: zeros pass any check, and one caller's NaNs would decide for everyone.
"""

import math
from typing import NamedTuple

import numpy as np

from graphmill_engine.core.node import FLOAT64, Array, DType
from graphmill_engine.targets.cuda.c_scalars import C_TYPES, literal, loaded, storage_type, stored
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.indexing import EACH_ITEM
from graphmill_engine.targets.cuda.nvrtc import THREADS, Entry
from graphmill_engine.targets.cuda.streams import current_stream

_ITEMS_PER_THREAD = 16


class Recipe(NamedTuple):
    """Scattered whole numbers from `-steps` to `steps`, which for floats are divided by `2 ** shift`.

    Such values have few bits, so their sums are the same in any order. The defaults suit every float type.
    """

    seed: int
    steps: int = 64
    shift: int = 6
    starts_with_nan: bool = False


class TrialData:
    """Its kernels are compiled when they are first needed, and kept."""

    def __init__(self, card: Card) -> None:
        self._card = card

    def _launch(self, entry: Entry, size: int, *arguments: int) -> None:
        self._card.compiler.keep(entry)
        current_stream().launch(entry, (self._blocks(size),), (*arguments, size))

    def _blocks(self, size: int) -> int:
        return min(-(-size // (THREADS * _ITEMS_PER_THREAD)), 8 * self._card.processors)

    def made_up(self, shape: tuple[int, ...], dtype: DType, recipe: Recipe) -> Array:
        value = f"({C_TYPES[dtype]})whole"
        if C_TYPES[dtype] in ("float", "double"):
            value = f"starts_with_nan && item == 0 ? {literal(math.nan, dtype)} : {value} / (1LL << shift)"
        body = f"""
  {EACH_ITEM} {{
    bits64 mixed = (item + ((bits64)seed << 40) + 1) * 0x9e3779b97f4a7c15ULL;
    mixed = (mixed ^ mixed >> 31) * 0x9e3779b97f4a7c15ULL;
    const long long whole = (long long)((unsigned)(mixed >> 32) % (unsigned)(2 * steps + 1)) - steps;
    output[item] = {stored(value, dtype)};
  }}"""
        parameters = [f"{storage_type(dtype)}* output", *(f"long long {name}" for name in (*Recipe._fields, "items"))]
        array = current_stream().empty(shape, dtype)
        self._launch(self._card.compiler.entry(parameters, body), array.size, array.data.ptr, *map(int, recipe))
        return array

    def difference(self, found: Array, expected: Array) -> float:
        """The largest, as a fraction of the largest finite value expected. Infinite if only one has a NaN somewhere."""
        dtype, stream, infinity = expected.dtype, current_stream(), literal(math.inf, FLOAT64)
        body = f"""
  double worst = 0, largest = 0;
  {EACH_ITEM} {{
    const double a = {loaded("found[item]", dtype)}, b = {loaded("expected[item]", dtype)};
    if (fabs(b) < {infinity}) largest = larger(largest, fabs(b));
    if (a != b && (a == a || b == b)) worst = larger(worst, a == a && b == b ? fabs(a - b) : {infinity});
  }}
  worst = combine<Max>(worst, threadIdx.x, THREADS, 1);
  largest = combine<Max>(largest, threadIdx.x, THREADS, 1);
  if (threadIdx.x == 0) output[2 * blockIdx.x] = worst, output[2 * blockIdx.x + 1] = largest;"""
        arrays = [f"const {storage_type(dtype)}* {name}" for name in ("found", "expected")]
        entry = self._card.compiler.entry([*arrays, "double* output", "long long items"], body)
        parts = stream.empty((self._blocks(expected.size), 2), FLOAT64)
        self._launch(entry, expected.size, found.data.ptr, expected.data.ptr, parts.data.ptr)
        worst, largest = np.max(parts.get(stream.handle), axis=0, initial=0)
        return float(worst / largest if largest else worst)
