"""Copies, replay, errors and the self-test, on the double."""

import ctypes
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cupy as real
import numpy as np
import pytest

import cupy_double
import graphmill_engine as gm
from core_helpers import Feeds, make_plan
from cuda_cases import lstm
from cupy_double import cupy
from graphmill_engine.targets.cuda import nvrtc, opening, replay, streams
from pool_helpers import assert_same, dense, load, node, random, recurrence, sequence, weights


def programs(graph):
    return gm.compile(graph, "cuda:0"), gm.compile(graph, "numpy")


def lookup():
    return load([{"name": "x", "shape": []}], [node("z", "Gather", "W", "x")], [weights("W", 5, 2)])


def test_values_stay_on_the_card_from_input_to_output(machine):
    program, reference = programs(dense())
    program.run({"x": random(0, 5, 3)})  # It holds the trials.
    machine.uploads = machine.downloads = machine.launches = 0
    assert_same(program.run({"x": random(0, 4, 3)}), reference.run({"x": random(0, 4, 3)}))
    assert (machine.uploads, machine.downloads, machine.launches) == (1, 1, 1)
    assert [(step.op, step.backend) for step in program.explain()] == [("matmul", "cuda"), ("reduce", "cuda")]


def test_a_recurrent_step_is_one_kernel(machine):
    feeds = Feeds(dtype=np.float32)
    steps = make_plan([lstm(feeds, [3, 2])[0]], feeds, "cuda:0").explain()
    (cell,) = [step for step in steps if "tanh" in step.fused or "matmul" in step.fused]
    assert cell.fused.count("sigmoid") == 3 and cell.op == "matmul"


def test_float32_is_true_unless_tf32_is_asked_for(machine):
    program, inputs = gm.compile(dense(), "cuda:0"), {"x": random(0, 4, 3)}
    program.run(inputs)
    assert machine.compute_types == {68}
    program.run(inputs, options=gm.Options(allow_tf32=True))
    assert machine.compute_types == {68, 77}


def test_a_bad_index_is_an_error_that_names_the_node_replayed_or_not(machine):
    program, reference = programs(lookup())
    for _ in range(3):
        with pytest.raises(gm.InputError, match=r"Node 'z'.*from 0 to 4, but got 7"):
            program.run({"x": np.array([1, 7], np.float32)})
        assert_same(program.run({"x": np.array([4.0, 0.0])}), reference.run({"x": np.array([4.0, 0.0])}))
    assert machine.replays == 2


def test_cupy_arrays_go_in_and_out_without_visiting_the_host(machine):
    program, reference = programs(dense())
    x = random(0, 3, 4).T
    program.run({"x": x})  # It holds the trials.
    machine.uploads = machine.downloads = 0
    with cupy.cuda.Stream(non_blocking=True):
        given = cupy.asarray(x.T).T
        result = program.run({"x": given}, ["z", "x", "W"])
    assert (machine.uploads, machine.downloads) == (0, 0)
    assert_same({key: value.get() for key, value in result.items()}, reference.run({"x": x}, ["z", "x", "W"]))
    result["W"][...] = 0
    assert_same(program.run({"x": x}), reference.run({"x": x}))
    with cupy.cuda.Device(1):
        elsewhere = cupy.asarray(x)
    with pytest.raises(gm.InputError, match="an input is on cuda:1"):
        program.run({"x": elsewhere})


def test_sequences_of_cupy_arrays(machine):
    program, reference = programs(load([sequence("x", 3)], *recurrence()))
    steps = [random(0, 2, 3), random(1, 3, 3)]
    found = program.run({"x": list(map(cupy.asarray, steps))})
    assert_same({"h": [part.get() for part in found["h"]]}, reference.run({"x": steps}))


def test_arrays_too_large_to_pin(machine, monkeypatch):
    for module in streams, replay:
        monkeypatch.setattr(module, "MOST_PINNED_BYTES", 8)
    program, reference = programs(dense())
    for seed in range(3):
        assert_same(program.run({"x": random(seed, 4, 3)}), reference.run({"x": random(seed, 4, 3)}))
    assert not machine.replays


def test_threads_share_a_program(machine):
    program, reference = programs(dense())
    with ThreadPoolExecutor(4) as threads:
        for seed, result in enumerate(threads.map(lambda seed: program.run({"x": random(seed, 2, 3)}), range(40))):
            assert_same(result, reference.run({"x": random(seed, 2, 3)}))


def test_the_pool_outlives_a_card_that_is_full_and_then_faults(machine):
    request = gm.Request({"x": random(0, 400, 3)})
    with gm.Pool(["auto", "numpy"]) as pool:
        model = pool.add(dense())
        assert pool.evaluate(model, gm.Request({"x": random(0, 1, 3)})).device == "cuda:0"
        machine.free_bytes = 1000
        with pytest.raises(gm.DeviceError, match="out of memory"):
            pool.evaluate(model, request)
        machine.free_bytes = 1 << 30
        assert pool.evaluate(model, request).device == "cuda:0"
        machine.broken = True
        assert pool.evaluate(model, request).device == "numpy"
        assert pool.status()[0].state == "failed" and "cudaErrorIllegalAddress" in pool.status()[0].error


@pytest.mark.slow
def test_the_self_test_switches_off_a_family_that_is_wrong(monkeypatch, caplog):
    monkeypatch.setattr(nvrtc, "PRELUDE", nvrtc.PRELUDE.replace("return larger(a, b)", "return smaller(a, b) * 99"))
    with cupy_double.installed(self_test=True), gm.Pool(["cuda:0"]) as pool:
        assert pool.status()[0].disabled_kernels == ("reduction",)
        assert [record.message[:38] for record in caplog.records] == ["The reduction kernels are switched off"]
        model, request = pool.add(dense()), gm.Request({"x": random(0, 4, 3)})
        assert_same(pool.evaluate(model, request).result.outputs, gm.compile(model.graph, "numpy").run(request.inputs))


def _without_cupy():
    raise ModuleNotFoundError(name="cupy")


def _without_a_home():
    raise PermissionError(13, "Permission denied", "/.cupy")


def _with_driver(status, version):
    def count():
        raise real.cuda.runtime.CUDARuntimeError(status)

    error = real.cuda.runtime.CUDARuntimeError
    runtime = SimpleNamespace(CUDARuntimeError=error, getDeviceCount=count, driverGetVersion=lambda: version)
    return lambda: SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))


@pytest.mark.parametrize(
    ("importer", "message"),
    [
        (_without_cupy, "CuPy is not installed"),
        (_without_a_home, "cannot be imported: .*Permission denied"),
        (_with_driver(35, 0), "driver is not installed"),
        (_with_driver(35, 12040), "driver supports CUDA 12.4"),
        (_with_driver(100, 13000), "no such card: none is visible"),
    ],
)
def test_a_missing_gpu_is_one_line_that_says_what_is_missing(machine, monkeypatch, importer, message):
    monkeypatch.setattr(opening, "import_cupy", importer)
    with pytest.raises(gm.DeviceError, match=rf"\ACannot use cuda:1\..*{message}.*\Z"):
        gm.Pool(["cuda:1"])
    with gm.Pool(["auto"]) as pool:
        assert [status.name for status in pool.status()] == ["cpu"]


def test_the_double_refuses_what_a_card_would(machine):
    array = cupy.zeros(3)
    for mixed in lambda: array + np.ones(3), lambda: cupy.add(array, np.ones(3)), lambda: np.asarray(array):
        with pytest.raises(TypeError):
            mixed()
    with pytest.raises(TypeError, match="initial"):
        cupy.sum(array, initial=1)
    unpinned = np.zeros(3)
    with pytest.raises(AssertionError):
        cupy.cuda.runtime.memcpyAsync(unpinned.ctypes.data, array.data.ptr, 24, streams.FROM_CARD, 0)


def _parameters(function):
    """The names of a function's parameters; for a compiled one, from the first line of its documentation."""
    try:
        return [name for name in inspect.signature(function).parameters if name != "self"]
    except ValueError:
        listed = re.match(r"[\w.]+\((.*?)\)", function.__doc__)[1].split(",")
        return [name for part in listed if part.strip() and (name := part.split("=")[0].split()[-1]) != "self"]


@pytest.mark.parametrize(
    "path",
    """empty asarray asnumpy ndarray.get ndarray.set cuda.Stream cuda.Stream.begin_capture cuda.Stream.end_capture
    cuda.Stream.synchronize cuda.Graph.launch cuda.Module.load cuda.Module.get_function cuda.get_current_stream
    cuda.alloc_pinned_memory cuda.runtime.memcpyAsync cuda.runtime.setDevice cuda.runtime.getDevice cuda.UnownedMemory
    cuda.MemoryPointer cuda.Stream.record cuda.get_elapsed_time cuda.driver.ctxGetCurrent
    cuda.MemoryPointer.memset_async cuda.runtime.getDeviceCount
    cuda.runtime.getDeviceProperties cuda.nvrtc.createProgram cuda.nvrtc.compileProgram cuda.nvrtc.getCUBIN
    get_default_memory_pool get_default_pinned_memory_pool""".split(),  # noqa: SIM905
)
def test_the_double_has_cupys_signatures(path):
    ours, theirs = cupy, real
    for name in path.split("."):
        ours, theirs = getattr(ours, name, None) or getattr(cupy_double, name), getattr(theirs, name)
    assert _parameters(ours) == _parameters(theirs)


@pytest.mark.parametrize("number", [5, -1, 0x7F12_3456_7890])
def test_cupy_passes_a_python_integer_as_64_bits(number):
    argument = real._core._scalar.CScalar(number)
    assert (argument.descr, ctypes.c_longlong.from_address(argument.ptr).value) == (np.int64, number)
