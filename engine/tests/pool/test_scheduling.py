import asyncio
import gc
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import onnx.parser
import pytest

import graphmill_engine as gm
from graphmill_engine.hosting import evaluate_tiny
from graphmill_engine.pool import inline as inline_runs
from graphmill_engine.pool.jobs import Job
from pool_helpers import FakeDevice, assert_same, dense, held, random, wait_until


def request(seed=0, rows=1, **more):
    return gm.Request({"x": random(seed, rows, 3)}, **more)


def expected(graph, seed=0, rows=1):
    return gm.compile(graph, "numpy").evaluate(request(seed, rows)).outputs


@pytest.mark.parametrize("name", ["cpu", "numpy"])
def test_many_threads_each_get_their_own_answer(name):
    with gm.Pool([name]) as pool, ThreadPoolExecutor(8) as threads:
        model = pool.add(dense(), name="dense")
        outcomes = list(threads.map(lambda seed: pool.evaluate(model, request(seed, 1 + seed % 3)), range(60)))
        (status,) = pool.status()
    assert (status.state, status.running, status.queued, status.models) == ("ready", 0, 0, ("dense",))
    for seed, outcome in enumerate(outcomes):
        assert outcome.device == name
        assert_same(outcome.result.outputs, expected(model.graph, seed, 1 + seed % 3))


def test_device_names():
    with pytest.raises(gm.DeviceError, match="Unknown device 'gpu'"):
        gm.Pool(["gpu"])
    with gm.Pool(["cpu", "numpy", "cpu"]) as pool:
        assert [status.name for status in pool.status()] == ["cpu", "numpy"]
        model = pool.add(dense())
        assert pool.evaluate(model, request(), device="numpy").device == "numpy"
        with pytest.raises(gm.InputError, match=r"no device 'cuda:0'.*'cpu', 'numpy'"):
            pool.evaluate(model, request(), device="cuda:0")


def test_work_prefers_the_weights_until_their_device_is_busy():
    first, second = FakeDevice("first"), FakeDevice("second")
    with gm.Pool([first, second]) as pool:
        model = pool.add(dense())
        pool.prepare(model, device="second")
        assert {pool.evaluate(model, request()).device for _ in range(3)} == {"second"}
        assert not first.loaded
        with held(pool, second):
            assert pool.evaluate(model, request()).device == "first"


def test_deterministic_work_does_not_move_to_another_kind_of_device():
    first, other = FakeDevice("first"), FakeDevice("other", description="another kind")
    with gm.Pool([first, other]) as pool, held(pool, first):
        future = pool.submit(pool.add(dense()), request(options=gm.Options(force_deterministic_algorithms=True)))
    assert future.result().device == "first"


def test_waiting_requests_run_by_priority_and_then_by_arrival():
    device, order = FakeDevice(), []
    with gm.Pool([device], max_batch=1) as pool, held(pool, device):
        model = pool.add(dense())
        for arrival, priority in enumerate([0, 2, 1, 0, 2, 2**64 - 1, 1]):
            future = pool.submit(model, request(), priority=priority)
            future.add_done_callback(lambda _, arrival=arrival: order.append(arrival))
        with pytest.raises(gm.InputError, match="priority"):
            pool.submit(model, request(), priority=-1)
    assert order == [2, 6, 1, 4, 5, 0, 3]


def test_only_requests_known_to_be_tiny_are_evaluated_on_the_spot(monkeypatch):
    monkeypatch.setattr(inline_runs, "TINY_SECONDS", 60)
    monkeypatch.setattr(inline_runs, "PATIENCE_SECONDS", 60)
    device = FakeDevice(host=True)
    with gm.Pool([device], max_batch=2) as pool:
        model = pool.add(dense())
        assert evaluate_tiny(pool, model, [request()]) == [None]
        pool.evaluate(model, request())
        outcomes = evaluate_tiny(pool, model, [request(1), request(outputs=["xW"]), request(2), request(3)])
        assert [outcome and outcome.batch_size for outcome in outcomes] == [2, None, 2, 1]
        for seed, outcome in enumerate(filter(None, outcomes), 1):
            assert_same(outcome.result.outputs, expected(model.graph, seed))
        assert device.callers[-1] is threading.current_thread()
        device.errors.append(gm.InputError("An index is out of range."))
        assert evaluate_tiny(pool, model, [request()]) == [None]
    assert evaluate_tiny(pool, model, [request()]) == [None]


def test_a_full_queue_refuses_at_once_and_a_cancelled_request_frees_its_place():
    device = FakeDevice()
    with gm.Pool([device], max_queue=2) as pool, held(pool, device):
        model = pool.add(dense())
        futures = [pool.submit(model, request()) for _ in range(2)]
        with pytest.raises(gm.BusyError, match="'max_queue' is 2"):
            pool.submit(model, request())
        futures.pop().cancel()
        wait_until(lambda: pool.status()[0].queued == 1)
        futures.append(pool.submit(model, request()))
    assert [future.result().batch_size for future in futures] == [2, 2]


def test_waiting_for_a_cancelled_future_ends():
    device = FakeDevice()
    with gm.Pool([device]) as pool, held(pool, device):
        future = pool.submit(pool.add(dense()), request())
        future.cancel()
        assert wait([future], timeout=20).done == {future}


def test_a_closed_pool_loads_nothing_and_is_freed():
    device = FakeDevice()
    with gm.Pool([device]) as pool:
        pool.evaluate(pool.add(dense()), request())
    with pytest.raises(gm.DeviceError, match="closing"):
        pool.prepare(pool.add(dense()))
    assert len(device.loaded) == 1
    scheduler = weakref.ref(pool._scheduler)
    del pool
    wait_until(lambda: gc.collect() is not None and scheduler() is None)


def test_a_deadline_ends_a_request_whether_it_is_queued_or_running():
    device = FakeDevice()
    with gm.Pool([device]) as pool:
        model = pool.add(dense())
        with held(pool, device), pytest.raises(gm.CancelledError, match="deadline"):
            pool.evaluate(model, request(cancellation=gm.Cancellation(0.02)))
        wait_until(lambda: not pool.status()[0].running)
        assert device.entered == 1
        device.gate.clear()
        with pytest.raises(gm.CancelledError, match="deadline"):
            pool.evaluate(model, request(cancellation=gm.Cancellation(0.3)))
        wait_until(lambda: device.interrupted == 1)


@pytest.mark.parametrize("cancelled", [1, 2])
def test_a_shared_run_stops_only_when_nobody_needs_it(cancelled):
    device = FakeDevice()
    with gm.Pool([device]) as pool:
        model, stops = pool.add(dense()), [gm.Cancellation(), gm.Cancellation()]
        with held(pool, device) as blocker:
            futures = [pool.submit(model, request(seed, cancellation=stop)) for seed, stop in enumerate(stops)]
            blocker.cancel()
            wait_until(lambda: device.entered == 2)
            for stop, future in zip(stops[:cancelled], futures, strict=False):
                stop.cancel()
                assert isinstance(future.exception(), gm.CancelledError)
            wait_until(lambda: device.interrupted == cancelled)
        if cancelled == 1:
            assert_same(futures[1].result().result.outputs, expected(model.graph, 1))


def test_the_least_recently_used_model_is_evicted():
    with gm.Pool([FakeDevice(memory=2500)]) as pool:
        models = {name: pool.add(dense(100), name=name) for name in "abc"}  # 1,200 bytes each
        for name in "abac":
            pool.evaluate(models[name], request())
        assert (pool.status()[0].models, pool.status()[0].memory_used) == (("a", "c"), 2400)
        assert_same(pool.evaluate(models["b"], request()).result.outputs, expected(models["b"].graph))
        with pytest.raises(gm.LimitError, match="device_memory"):
            pool.prepare(pool.add(dense(1000), name="large"))


def test_a_model_goes_to_the_device_that_can_hold_it():
    with gm.Pool([FakeDevice("small", memory=100), FakeDevice("large")]) as pool:
        assert pool.evaluate(pool.add(dense(100)), request()).device == "large"


def test_out_of_memory_evicts_and_retries_once():
    device = FakeDevice()
    with gm.Pool([device]) as pool:
        idle, model = pool.add(dense(), name="idle"), pool.add(dense(), name="busy")
        pool.prepare(idle)
        device.errors = [MemoryError()]
        assert_same(pool.evaluate(model, request()).result.outputs, expected(model.graph))
        assert pool.status()[0].models == ("busy",) and device.released
        device.errors = [MemoryError(), MemoryError(), MemoryError()]
        with pytest.raises(gm.DeviceError, match="out of memory"):
            pool.evaluate(model, request())
        assert len(device.errors) == 1 and pool.ready


def test_a_faulting_device_is_taken_out_and_its_work_moves():
    bad, good = FakeDevice("bad"), FakeDevice("good")
    with gm.Pool([bad, good], max_batch=1) as pool:
        model = pool.add(dense())
        bad.gate.clear()
        good.gate.clear()
        futures = [pool.submit(model, request(seed)) for seed in range(6)]
        pinned = pool.submit(model, request(), device="bad")
        bad.errors = [gm.DeviceError("It fell off the bus.")]
        bad.gate.set()
        good.gate.set()
        for seed, future in enumerate(futures):
            assert future.result().device == "good"
            assert_same(future.result().result.outputs, expected(model.graph, seed))
        assert "fell off the bus" in str(pinned.exception())
        status = pool.status()[0]
        assert (status.state, status.error, status.models) == ("failed", "It fell off the bus.", ())
        assert pool.ready and bad.entered == 1


def test_one_request_cannot_bring_down_every_device():
    devices = [FakeDevice(name) for name in "abc"]
    for device in devices[:2]:
        device.errors = [gm.DeviceError("Fault.")]
    with gm.Pool(devices) as pool:
        with pytest.raises(gm.DeviceError, match="2 devices failed"):
            pool.evaluate(pool.add(dense()), request())
        assert [status.state for status in pool.status()] == ["failed", "failed", "ready"]


def test_the_pool_is_not_ready_once_its_last_device_fails():
    device = FakeDevice()
    device.errors = [gm.DeviceError("Fault.")]
    with gm.Pool([device]) as pool:
        with pytest.raises(gm.DeviceError, match="Fault"):
            pool.prepare(pool.add(dense()))
        assert not pool.ready


def test_a_bug_in_a_run_costs_one_request():
    device = FakeDevice()
    device.errors = [ZeroDivisionError()]
    with gm.Pool([device]) as pool:
        model = pool.add(dense())
        with pytest.raises(ZeroDivisionError):
            pool.evaluate(model, request())
        assert_same(pool.evaluate(model, request()).result.outputs, expected(model.graph))


def test_a_lone_run_has_every_core_and_others_share():
    device = FakeDevice(host=True, workers=3)
    with gm.Pool([device], threads=6, max_batch=1) as pool:
        model = pool.add(dense())
        pool.evaluate(model, request())
        assert device.threads == [6]
        with pool._lock:  # All three are queued before any worker wakes.
            for _ in range(3):
                job = Job(model, request(), None, Future())
                pool._scheduler._enqueue(job)
                pool._scheduler._jobs.add(job)
            device.gate.clear()
        wait_until(lambda: device.entered == 4)
        device.gate.set()
    assert device.threads == [6, 2, 2, 2]


def test_a_removed_model_finishes_its_work_and_is_then_freed():
    with gm.Pool(["numpy"]) as pool:
        model = pool.add(dense(), name="dense")
        futures = [pool.submit(model, request(seed)) for seed in range(20)]
        pool.remove(model)
        futures.append(pool.submit(model, request(20)))
        for seed, future in enumerate(futures):
            assert_same(future.result().result.outputs, expected(model.graph, seed))
        assert (pool.status()[0].models, pool.status()[0].memory_used) == ((), 0)
        graph = weakref.ref(model.graph)
        del model
        wait_until(lambda: gc.collect() is not None and graph() is None)


def test_closing_drains_and_then_cancels():
    device = FakeDevice()
    pool = gm.Pool([device])
    model = pool.add(dense())
    with held(pool, device):
        future = pool.submit(model, request())
        closing = threading.Thread(target=pool.close)
        closing.start()
        wait_until(lambda: not pool.ready)
        with pytest.raises(gm.DeviceError, match="closing"):
            pool.submit(model, request())
    closing.join()
    assert_same(future.result(0).result.outputs, expected(model.graph))

    pool = gm.Pool([device])
    with held(pool, device) as running:
        queued = pool.submit(model, request())
        pool.close(timeout=0.01)
    assert all(isinstance(future.exception(0), gm.DeviceError) for future in (running, queued))
    assert device.interrupted == 1


def test_a_transient_graph_is_compiled_only_when_it_comes_again():
    device = FakeDevice("cpu")
    with gm.Pool([device]) as pool:
        model = pool.add(dense(), transient=True)
        for loads in 0, 1, 1:
            assert_same(pool.evaluate(model, request()).result.outputs, expected(model.graph))
            assert len(device.loaded) == loads
        assert pool.status()[0].models == ()


def test_cancelling_a_task_stops_its_run():
    async def main():
        task = asyncio.create_task(pool.evaluate_async(pool.add(dense()), request()))
        await asyncio.to_thread(wait_until, lambda: device.entered)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: device.interrupted)

    device = FakeDevice()
    device.gate.clear()
    with gm.Pool([device]) as pool:
        asyncio.run(main())
    assert device.interrupted == 1


@pytest.fixture
def inline(monkeypatch):
    """A pool that counts a warm model's requests as tiny, however busy the machine is."""
    monkeypatch.setattr(inline_runs, "TINY_SECONDS", 100.0)
    monkeypatch.setattr(inline_runs, "PATIENCE_SECONDS", 100.0)
    device, runs = FakeDevice(host=True), []
    with gm.Pool([device], on_batch=lambda *run: runs.append(run[:3])) as pool:
        model = pool.add(dense(), name="dense")
        pool.evaluate(model, request())
        yield pool, model, device, runs


def test_tiny_requests_of_one_turn_share_a_run_on_the_event_loop(inline):
    pool, model, device, runs = inline

    async def main():
        tasks = [asyncio.create_task(pool.evaluate_async(model, request(seed))) for seed in range(5)]
        await asyncio.sleep(0)
        tasks[0].cancel()  # It was to run the others.
        return await asyncio.gather(*tasks[1:])

    for seed, outcome in enumerate(asyncio.run(main()), 1):
        assert_same(outcome.result.outputs, expected(model.graph, seed))
    assert runs[1:] == [("dense", "fake", 4)] and device.callers[1:] == [threading.main_thread()]


def test_an_inline_run_that_overstays_moves_to_a_worker(inline, monkeypatch):
    pool, model, device, _ = inline
    monkeypatch.setattr(inline_runs, "PATIENCE_SECONDS", 0.01)

    async def main():
        device.gate.clear()
        task = asyncio.create_task(pool.evaluate_async(model, request()))
        await asyncio.to_thread(wait_until, lambda: device.entered == 3)
        device.gate.set()
        return await task

    np.testing.assert_array_equal(asyncio.run(main()).result.outputs["z"], expected(model.graph)["z"])
    assert [caller is threading.main_thread() for caller in device.callers] == [False, True, False]


def test_an_inline_error_stays_with_its_request(inline):
    pool, model, device, _ = inline

    async def main():
        waits = [pool.evaluate_async(model, request(seed)) for seed in range(3)]
        return await asyncio.gather(*waits, return_exceptions=True)

    device.errors = [gm.InputError("In the shared run."), gm.InputError("The first one's own.")]
    failed, *others = asyncio.run(main())
    assert str(failed) == "The first one's own."
    for seed, outcome in enumerate(others, 1):
        assert_same(outcome.result.outputs, expected(model.graph, seed))


def test_a_model_goes_where_it_evicts_nothing():
    with gm.Pool([FakeDevice("first", memory=2500), FakeDevice("second", memory=2500)]) as pool:
        models = [pool.add(dense(100), name=name) for name in "abcd"]  # 1,200 bytes each
        assert pool.memory_of(models[0]) is None
        for model in models:
            pool.prepare(model)
        assert [pool.memory_of(model) for model in models] == [1200] * 4


def test_weights_count_wherever_a_model_keeps_them():
    text = """<ir_version: 10, opset_import: ["": 21]> g(bool c, float[1] x) => (float[N] y) <float[1] x = {1}> {
        y = If(c) <then_branch = t() => (a) <float[2] w = {1, 2}> {a = Add(x, w)},
                   else_branch = e() => (b) {v = Constant<value = float[4] {1, 2, 3, 4}>() b = Add(x, v)}>}"""
    with gm.Pool(["numpy"]) as pool:
        assert pool.add(gm.load(onnx.parser.parse_model(text).SerializeToString())).weight_bytes == 4 * (1 + 2 + 4)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("way", ["evaluate", "submit", "evaluate_async"])
@pytest.mark.parametrize("error", [None, gm.InputError, MemoryError, gm.DeviceError])
def test_nothing_is_left_of_a_request_or_an_evicted_model(no_collector, way, error):
    async def awaited(model, asked):
        with suppress(gm.GraphmillError):
            await pool.evaluate_async(model, asked)

    device = FakeDevice(memory=2000)
    with gm.Pool([device]) as pool:
        model, asked = pool.add(dense(100)), request()
        references = weakref.ref(model), weakref.ref(asked.inputs["x"])
        device.errors = [error(), error()] if error else []
        with suppress(gm.GraphmillError):
            if way == "evaluate_async":
                asyncio.run(awaited(model, asked))
            elif way == "submit":
                pool.submit(model, asked).exception()
            else:
                pool.evaluate(model, asked)
        device.errors.clear()
        if pool.ready:
            pool.prepare(pool.add(dense(100)))
        del model, asked
        wait_until(lambda: not any(reference() is not None for reference in references))
