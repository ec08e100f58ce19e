"""The array kernels' work in blocks, on the double."""

import numpy as np
import pytest

from core_helpers import Feeds
from cupy_double import cupy
from graphmill_engine.core import blocks
from graphmill_engine.core.walk import evaluate
from host_cases import IN_BLOCKS

NAMES = [
    "erf",
    "integer power",
    "batched product",
    "float16 product",
    "int8 product",
    "int64 product",
    "integer convolution in groups",
    "sum of a broadcast",
    "argmin of long lines",
    "sort of lines",
    "sort of long lines",
    "gather from a broadcast",
    "scatter, add",
    "densify",
    "fold",
]


@pytest.mark.parametrize("name", NAMES)
def test_blocks_on_a_card_give_what_numpy_gives(machine, monkeypatch, name):
    feeds = Feeds()
    node = IN_BLOCKS[name](feeds.given)
    expected = evaluate(node, feeds)
    monkeypatch.setattr(blocks, "_USUAL_SIZE", 2)  # A card's blocks are a thousand times larger.
    # Fortran's order takes the paths for operands that are not contiguous.
    operands = [cupy.asarray(np.asfortranarray(feeds[operand])) for operand in node.inputs]
    with np.errstate(all="ignore"):
        found = node.op.kernel(cupy, *operands, **node.attributes)
    np.testing.assert_allclose(found.get(), expected, rtol=1e-5, atol=1e-5, strict=True)
