"""How compiled plans behave: threads, cancellation, bad indices, memory, and the kernel cache."""

import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from core_helpers import Feeds, compute, make_plan, run_plan
from graphmill_engine import Cancellation, CancelledError, InputError, LimitError, Limits, Options
from graphmill_engine.compiler.plan import Run
from graphmill_engine.core.calls import host
from graphmill_engine.core.compositions import softmax
from graphmill_engine.core.elementwise import cast, sin, tanh
from graphmill_engine.core.indexing import gather, scatter
from graphmill_engine.core.movement import broadcast, iota
from graphmill_engine.core.node import constant, made_for
from graphmill_engine.core.reductions import reduce
from graphmill_engine.targets.cpu import jit, object_cache, segment


def network(rows=200, layers=2):
    feeds = Feeds(dtype=np.float32)
    node = x = feeds.uniform(feeds.size(rows), 150)
    for _ in range(layers):
        node = tanh(node @ constant(feeds.array(150, 150) / 8))
    return softmax(node, [1]), x, feeds


def test_the_bits_depend_on_neither_threads_nor_neighbours():
    output, x, feeds = network()
    alone, *others = (compute([output], feeds, "cpu", threads)[0] for threads in (1, 2, 3))
    for other in others:
        np.testing.assert_array_equal(other, alone)
    plan = make_plan([output], feeds, "cpu")
    for rows in 1, 2, 5, 13:
        (found,) = plan.run([rows, feeds[x][7 : 7 + rows]], Run(Limits()))
        np.testing.assert_array_equal(found, alone[7 : 7 + rows])


def test_a_new_size_compiles_nothing(monkeypatch):
    output, _, feeds = network()
    plan, reference = make_plan([output], feeds, "cpu"), make_plan([output], feeds)
    monkeypatch.delattr(jit, "load")
    for rows in 0, 1, 77, 1000:
        arguments = [rows, feeds.array(rows, 150)]
        np.testing.assert_allclose(*(each.run(arguments, Run(Limits()))[0] for each in (plan, reference)), rtol=1e-4)


def test_runs_side_by_side_keep_their_own_results():
    output, _, feeds = network()
    plan = make_plan([output], feeds, "cpu", threads=2)
    batches = [[rows, feeds.array(rows, 150)] for rows in (300, 3, 400, 250)]
    expected = [plan.run(batch, Run(Limits()))[0].copy() for batch in batches]
    with ThreadPoolExecutor(4) as executor:
        found = list(executor.map(lambda batch: plan.run(batch, Run(Limits()))[0], batches * 25))
    for value, alone in zip(found, expected * 25, strict=True):
        np.testing.assert_array_equal(value, alone)


def test_a_view_of_a_large_result_keeps_it_from_being_reused():
    feeds = Feeds()
    plan = make_plan([(x := feeds.uniform(100_000)) + 1], feeds, "cpu")
    view = run_plan(plan, feeds)[0][5:10]
    expected, feeds[x] = feeds[x][5:10] + 1, np.zeros(100_000)
    run_plan(plan, feeds)
    np.testing.assert_array_equal(view, expected)


def test_outputs_share_memory_with_nothing():
    feeds = Feeds()
    x = feeds.uniform(4)
    found = [feeds[x], *compute([x, x, tanh(x), tanh(x)], feeds, "cpu")]
    assert not any(np.shares_memory(one, other) for n, one in enumerate(found) for other in found[:n])


def test_numpy_takes_over_where_there_is_no_kernel():
    feeds = Feeds()
    plan = make_plan([tanh(host(np.cumsum, np.float64, [9], tanh(x := feeds.uniform(9))))], feeds, "cpu")
    assert [(step.op, step.backend) for step in plan.explain()] == [
        ("tanh", "cpu"),
        ("host", "numpy"),
        ("tanh", "cpu"),
    ]
    np.testing.assert_allclose(run_plan(plan, feeds)[0], np.tanh(np.tanh(feeds[x]).cumsum()))


@pytest.mark.parametrize("bad", [-1, 5, 2**62])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("scatters", [False, True])
def test_a_bad_index_is_an_error_that_names_the_node(bad, axis, scatters):
    feeds = Feeds()
    table, indices = feeds.uniform(5, 5), feeds.given([0, 4, bad, 1, 1])
    with made_for("lookup"):
        output = scatter(table, indices, table, axis) if scatters else gather(table, indices, axis)
    plan = make_plan([output], feeds, "cpu")
    with pytest.raises(InputError, match=f"Node 'lookup': Expected an index from 0 to 4, but got {bad}"):
        run_plan(plan, feeds)
    feeds[indices][2] = 3
    np.testing.assert_allclose(run_plan(plan, feeds)[0], compute([output], feeds)[0])


def endless(rows):
    """Hours of work in no memory."""
    feeds = Feeds()
    positions = cast(iota(size=feeds.size(2**40 // rows)), np.float64)
    terms = sin(positions if rows == 1 else broadcast(feeds.uniform(rows, 1), (rows, *positions.shape)))
    return make_plan([reduce(terms, "sum", [terms.rank - 1])], feeds, "cpu", 2), feeds


@pytest.mark.parametrize("rows", [1, 1000])
def test_cancellation_stops_native_code(rows):
    plan, feeds = endless(rows)
    with pytest.raises(CancelledError, match="deadline"):
        run_plan(plan, feeds, cancellation=Cancellation(0.05))
    cancellation = Cancellation()
    threading.Timer(0.05, cancellation.cancel).start()  # It can run only because the GIL is released.
    with pytest.raises(CancelledError, match="cancelled"):
        run_plan(plan, feeds, cancellation=cancellation)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_memory_is_checked_before_it_is_allocated(device):
    feeds = Feeds()
    size = feeds.size(10**6)
    with pytest.raises(LimitError, match="memory"):
        compute([tanh(broadcast(feeds.uniform(1), (size, size)))], feeds, device)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_sharing_buffers_lowers_the_peak(device):
    output, x, feeds = network(rows=2000, layers=12)
    peaks = {}
    for share in True, False:
        plan = make_plan([output], feeds, device, options=Options(share_node_value_matrices=share))
        tracemalloc.start()
        run_plan(plan, feeds)
        peaks[share] = tracemalloc.get_traced_memory()[1] / feeds[x].nbytes
        tracemalloc.stop()
    assert peaks[True] < 4
    assert peaks[False] > 11


def test_threads_get_more_scratch_memory_only_while_that_is_little(monkeypatch):
    feeds = Feeds(dtype=np.float32)
    node = feeds.uniform(feeds.size(100), 64)
    for width in range(65, 73):
        node = tanh(node @ constant(feeds.array(width - 1, width) / 8))

    def held(threads):
        plan = make_plan([node], feeds, "cpu", threads)
        np.testing.assert_allclose(run_plan(plan, feeds)[0], compute([node], feeds)[0], atol=1e-6)
        return plan.held_bytes

    assert held(2) > 3 * held(1)
    monkeypatch.setattr(segment, "_ROOMY_BYTES", 100_000)
    assert held(2) == held(1)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_KERNEL_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_the_cache_is_private_and_ignores_damage(cache):
    object_cache.write("first", b"code")
    object_cache.write("second", b"other code")
    assert cache.stat().st_mode & 0o777 == 0o700
    assert object_cache.read("first") == b"code"
    entry = (cache / "first.kernel").read_bytes()
    for damaged in entry[:-1], entry[:-1] + b"!", b"", (cache / "second.kernel").read_bytes():
        (cache / "first.kernel").write_bytes(damaged)
        assert object_cache.read("first") is None
    cache.chmod(0o777)
    assert object_cache.read("second") is None


def test_the_cache_drops_what_was_used_longest_ago(cache, monkeypatch):
    for age, name in enumerate("cba"):
        object_cache.write(name, bytes(4000))
        os.utime(cache / f"{name}.kernel", (1000 - age, 1000 - age))
    object_cache.read("a")
    monkeypatch.setattr(object_cache, "MOST_BYTES", 9000)
    object_cache.trim(cache)
    assert sorted(path.stem for path in cache.iterdir()) == ["a", "c"]
