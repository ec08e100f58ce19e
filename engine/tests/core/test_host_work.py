"""Every array kernel and host function keeps to the memory limit and can be cancelled, and blocks change no value."""

import ast
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds
from graphmill_engine.core import blocks
from graphmill_engine.core.calls import HOST
from graphmill_engine.core.node import OPS
from graphmill_engine.core.walk import apply
from graphmill_engine.formats.onnx.ops.distinct import find_distinct
from graphmill_engine.support.budget import Budget
from host_cases import FUNCTIONS_WITHOUT_CASES, IN_BLOCKS, ONE_PASS, OPS_WITHOUT_CASES, integers, tied

CASES = IN_BLOCKS | ONE_PASS
BLOCK = 1024
SLACK = 200_000
"""The bytes that the temporaries of such a block may take, with numpy's own buffers."""


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_USUAL_SIZE", BLOCK)


def prepared(make):
    """The node, and a function that runs its kernel under a budget."""
    feeds = Feeds()
    node = make(feeds.given)

    def run(memory=1 << 40, check=None):
        with Budget(gm.Limits(memory=memory), check), np.errstate(all="ignore"):
            value, _ = apply(node, feeds.__getitem__)
        return value if node.op is HOST else [value]

    return node, run


def names_in(table):
    return {name for names in table.values() for name in names.split()}


def test_every_core_op_and_host_function_has_a_case():
    nodes = [prepared(make)[0] for make in CASES.values()]
    families = ("graphmill_engine.core.", "graphmill_engine.passes.")
    ops = {name for name, op in OPS.items() if op.infer.__module__.startswith(families)}
    assert ops == {node.op.name for node in nodes} | names_in(OPS_WITHOUT_CASES)
    functions = {
        ast.unparse(call.args[0]).rpartition(".")[2]
        for path in Path(gm.__file__).parent.rglob("*.py")
        if "core.calls import" in (source := path.read_text())
        for call in ast.walk(ast.parse(source))
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) in ("host", "host_call")
    }
    called = {node["function"].__name__ for node in nodes if node.op is HOST}
    assert functions == called | names_in(FUNCTIONS_WITHOUT_CASES)


@pytest.mark.parametrize("name", CASES)
def test_what_is_reserved_is_close_to_what_is_used(name):
    _, run = prepared(CASES[name])
    run()  # The first call may import modules and fill caches.
    tracemalloc.start()
    try:
        run()
        peak = tracemalloc.get_traced_memory()[1]
        if (too_little := int((peak - SLACK) / 1.15)) > 0:
            tracemalloc.reset_peak()
            with pytest.raises(gm.LimitError):
                run(too_little)
            assert tracemalloc.get_traced_memory()[1] < 1.15 * too_little + SLACK, "It is refused too late."
    finally:
        tracemalloc.stop()
    run(int(1.5 * peak) + SLACK)


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_long_work_can_be_cancelled_from_within(name):
    checks = []

    def check():
        checks.append(None)
        if len(checks) == 16:
            raise gm.CancelledError

    with pytest.raises(gm.CancelledError):
        prepared(IN_BLOCKS[name])[1](check=check)


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_blocks_give_what_the_whole_gives(name, monkeypatch):
    _, run = prepared(IN_BLOCKS[name])
    in_blocks = run()
    monkeypatch.setattr(blocks, "_USUAL_SIZE", 1 << 24)
    for found, expected in zip(map(np.asarray, in_blocks), map(np.asarray, run()), strict=True):
        assert found.dtype == expected.dtype
        if found.dtype.kind == "f" and not name.startswith(("CNTK", "ONNX")):  # Sums may be in another order.
            rounding = {2: 0, 4: 1e-4, 8: 1e-10}[found.itemsize] * np.abs(expected[np.isfinite(expected)]).max()
            np.testing.assert_allclose(found, expected, rtol=0, atol=rounding, strict=True)
        else:
            assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("bits", [1, 8, 9, 22, 24, 62])
def test_integer_products_are_exact_and_wrap(dtype, bits):
    """The sums lie on both sides of what float32 and float64 hold exactly."""
    left, right = (2**bits - integers(2, *shape) * (1 + 2**bits // 8) for shape in [(100, 131), (131, 95)])
    left, right = (-left).astype(dtype), right.astype(dtype)
    (found,) = prepared(lambda given: given(left) @ given(right))[1]()
    np.testing.assert_array_equal(found, left @ right, strict=True)


@pytest.mark.parametrize("shape", [(5000,), (3000, 2), (40, 2, 3), (7, 0), (0, 7), (0,)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u2", "i8", "?"])
def test_distinct_slices_are_those_of_numpy(shape, dtype):
    x = (tied(*shape) if dtype[0] == "f" else integers(6, *shape) * 50 - 100).astype(dtype)
    _, *expected = np.unique(x, True, True, True, axis=None if x.ndim == 1 else 0)
    for found, wanted in zip(find_distinct(x, 0, by_value=True), expected, strict=True):
        np.testing.assert_array_equal(found, wanted.ravel())
