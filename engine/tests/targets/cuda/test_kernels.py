"""The generated kernels, built for the host and run on the double, and compiled for a card with the real NVRTC."""

import os
import warnings
from unittest import mock

import cupy
import numpy as np
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import graphmill_engine as gm
from core_helpers import Feeds
from cuda_cases import CASES, assert_matches_numpy, build, execute
from cupy_double import compile_for_a_card
from graphmill_engine.core.calls import Body
from graphmill_engine.core.elementwise import cast, power
from graphmill_engine.core.gradients import gradients
from graphmill_engine.core.node import INT64, OPS
from graphmill_engine.core.walk import in_order
from graphmill_engine.targets.cuda import cards, launching, opening
from graphmill_engine.targets.cuda.nvrtc import compile_source
from graphmill_engine.targets.cuda.target import CudaTarget
from graphmill_engine.targets.opening import open_target
from random_graphs import RandomGraph

SLOW = ("float64", "int8", "uint32", "long_reductions", "more_convolutions")
NAMES = [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in CASES]


def _ops_in(outputs):
    for node in in_order(outputs):
        yield node.op.name
        for value in node.attributes.values():
            if isinstance(value, Body):
                yield from _ops_in(value.outputs)


def test_the_cases_use_every_core_op():
    used = {op for name in CASES for op in _ops_in(build(name)[0])}
    defined = {name for name, op in OPS.items() if op.infer.__module__.startswith("graphmill_engine.core.")}
    assert defined - used <= {"distinct"}  # It is arithmetic on sizes, on the host.


@pytest.mark.parametrize("name", NAMES)
def test_kernels_match_numpy(machine, name):
    outputs, feeds = build(name)
    assert_matches_numpy(execute(open_target("cuda:0", None), outputs, feeds), outputs, feeds)
    assert machine.launches


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernels_compile_to_cubins_for_old_and_new_cards(machine, name):
    outputs, feeds = build(name)
    deterministic = gm.Options(force_deterministic_algorithms=True)
    found = execute(open_target("cuda:0", None), outputs, feeds, options=deterministic)
    assert_matches_numpy(found, outputs, feeds)
    assert compile_for_a_card(machine.sources, 75)
    assert compile_for_a_card(machine.sources, 90)


def test_a_kernel_compiles_for_a_card_newer_than_nvrtc_and_a_bad_one_says_why(machine):
    execute(open_target("cuda:0", None), *build("indexing"))
    assert compile_for_a_card(machine.sources)
    assert b".entry kernel_" in compile_source(cupy.cuda.nvrtc, machine.sources[0], 990)
    with pytest.raises(RuntimeError, match="undefined"):
        compile_source(cupy.cuda.nvrtc, "__global__ void wrong() { missing(); }", 90)


def test_nvrtc_fuses_a_product_with_a_sum_only_where_a_kernel_asks(machine):
    def assembly(outputs, feeds):
        machine.sources.clear()
        execute(open_target("cuda:0", None), outputs, feeds)
        return b"".join(compile_source(cupy.cuda.nvrtc, source, 990) for source in machine.sources)

    feeds = Feeds(dtype=np.float32)
    x, y, z = (feeds.given(np.ones(5, np.float32)) for _ in range(3))
    # The driver may still fuse a plain `mul.f32`, but not one that states its rounding.
    plain = assembly([x * y - z], feeds)
    assert b"mul.rn.f32" in plain and b"fma" not in plain
    assert b"fma.rn.f32" in assembly(*build("convolutions"))


def test_whole_powers_are_exact(machine):
    feeds = Feeds()
    whole = cast(power(feeds.given(np.array([3.0, 5.0, 2.0])), feeds.given(np.array([6.0, 3.0, -1.0]))), INT64)
    assert execute(open_target("cuda:0", None), [whole], feeds)[0].tolist() == [729, 125, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["views", "reductions", "long_reductions", "convolutions", "recurrences"])
def test_wide_indices_and_float64(machine, name):
    outputs, feeds = build(name, np.float64)
    with mock.patch.object(launching, "NARROW_LIMIT", 0):
        assert_matches_numpy(execute(open_target("cuda:0", None), outputs, feeds), outputs, feeds)
    assert compile_for_a_card([source for source in machine.sources if "typedef long long index_t" in source])


@pytest.mark.parametrize("name", NAMES)
def test_plain_cupy_matches_numpy(machine, name):
    outputs, feeds = build(name)
    assert_matches_numpy(execute(CudaTarget(opening.open_card(0), cards.FAMILIES), outputs, feeds), outputs, feeds)
    assert not machine.launches


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", 100))))
def test_random_graphs_and_their_gradients(machine, seed):
    graph = RandomGraph(seed, steps=4 if seed % 3 == 0 else 7)
    outputs = graph.outputs
    if seed % 3 == 0:
        outputs = gradients(outputs[0], graph.operand(*outputs[0].shape), graph.values[:1])
    found = execute(open_target("cuda:0", None), outputs, graph.feeds)
    for value, wanted in zip(found, execute(open_target("numpy", None), outputs, graph.feeds), strict=True):
        tolerance = 1e-10 if wanted.dtype == np.float64 else 3e-5
        scale = max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(value, wanted, tolerance, tolerance * scale, strict=True)


def _array(value):
    return value if isinstance(value, np.ndarray | np.generic | list | None) else numpy_helper.to_array(value)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_case_of_each_onnx_op(machine):
    """The standard's node tests: the first of each op that the reference passes."""
    covered = set()
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    for case in cases:
        graph = case.model.graph
        if len(graph.node) > 1 or graph.node[0].op_type in covered:
            continue
        try:
            loaded = gm.load(case.model.SerializeToString())
            inputs = {slot.name: _array(value) for slot, value in zip(graph.input, case.data_sets[0][0], strict=True)}
            expected = gm.compile(loaded, "numpy").run(inputs)
        except gm.GraphmillError:
            continue
        covered.add(graph.node[0].op_type)
        for key, value in gm.compile(loaded, "cuda:0").run(inputs).items():
            assert value.dtype == expected[key].dtype, case.name
            if value.dtype == object:
                assert value.tolist() == expected[key].tolist(), case.name
                continue
            found, wanted = value.astype("float64"), expected[key].astype("float64")
            np.testing.assert_allclose(found, wanted, case.rtol, max(case.atol, 1e-5), err_msg=case.name, strict=True)
    assert len(covered) > 120
    assert compile_for_a_card(machine.sources)
