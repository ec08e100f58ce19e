"""Opening a card that is old, lacks a library or cannot capture, and one that is not the first."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupy_double
import graphmill_engine as gm
from core_helpers import Feeds
from cuda_cases import execute
from cupy_double import cupy
from graphmill_engine.pool.devices import find_devices
from graphmill_engine.targets.cuda import cards, opening, selftest, steps
from graphmill_engine.targets.cuda.target import CudaTarget
from pool_helpers import assert_same, dense, random


@pytest.fixture
def unopened(monkeypatch):
    """A card that has yet to be opened. Its self-test has only the families that are quick on the double."""
    monkeypatch.setattr(selftest, "FAMILIES", ("elementwise", "replay"))
    with cupy_double.installed(self_test=True) as machine:
        yield machine


def answers_rightly(pool):
    model, request = pool.add(dense()), gm.Request({"x": random(0, 20, 3)})
    assert_same(pool.evaluate(model, request).result.outputs, gm.compile(model.graph, "numpy").run(request.inputs))


def test_a_card_works_without_any_library(unopened, caplog):
    unopened.faults = dict.fromkeys(("cuBLAS", "cuBLASLt", "cuDNN"), "missing")
    with gm.Pool(["cuda:0"]) as pool:
        answers_rightly(pool)
        (status,) = pool.status()
    assert not status.disabled_kernels and not unopened.calls
    assert [line.partition(":")[0] for line in status.dropped_candidates] == [
        f"{x} is unavailable" for x in unopened.faults
    ]
    assert "cuBLAS is unavailable: LibraryError: cublasCreate_v2 gave status 1." in caplog.text


def test_a_variable_keeps_a_library_out(unopened, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_CUDA_WITHOUT", "cudnn, cuBLASLt")
    assert [library.name for library in opening.open_card(0).libraries] == ["cuBLAS"]


def test_a_card_on_which_no_product_works_is_refused(unopened, monkeypatch):
    monkeypatch.setattr(selftest, "FAMILIES", ("product",))

    def fail(*_):
        raise RuntimeError("It is broken.")

    monkeypatch.setattr(steps.DeviceStep, "__call__", fail)
    monkeypatch.setattr(steps.CupyStep, "__call__", fail)
    with pytest.raises(gm.DeviceError, match=r"Cannot use cuda:0. The product kernels fail .* and so does plain CuPy"):
        gm.Pool(["cuda:0"])


def test_the_self_test_sees_a_failed_capture(unopened):
    unopened.captures = False
    with gm.Pool(["cuda:0"]) as pool:
        answers_rightly(pool)
        assert pool.status()[0].disabled_kernels == ("replay",)
    assert unopened.calls  # The candidates are timed without a graph.


def test_auto_serves_from_the_cpu_if_the_card_is_too_old(unopened, caplog):
    unopened.capability = 61
    with gm.Pool(["auto"]) as pool:
        assert [status.name for status in pool.status()] == ["cpu"]
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "6.1" in record.message and "graphmill[cuda12]" in record.message
    with pytest.raises(gm.DeviceError, match=r"graphmill\[cuda12\]"):
        gm.Pool(["cuda:0"])


def test_the_second_card_takes_no_context_on_the_first(unopened):
    unopened.cards = 2
    with gm.Pool(["cuda:1"]) as pool:
        for _ in range(3):
            answers_rightly(pool)
    assert unopened.contexts == {1}


def test_a_caller_gets_back_the_device_that_it_was_using(machine):
    def run():
        cupy.cuda.runtime.setDevice(1)
        gm.compile(dense(), "cuda:0").run({"x": random(0, 1, 3)})
        return cupy.cuda.runtime.getDevice()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run).result() == 1


def test_processes_divide_a_cards_memory(machine):
    (alone,), (shared,) = (find_devices(["cuda:0"], 1, processes) for processes in (1, 4))
    assert shared.memory == alone.memory // 4 == (1 << 34) // 5


def test_generated_kernels_keep_subnormal_numbers_and_plain_cupy_does_not(machine):
    feeds = Feeds(dtype=np.float32)
    half = feeds.given(np.full(3, 2.0**-126, np.float32)) * 0.5
    assert execute(CudaTarget(opening.open_card(0)), [half], feeds)[0].tolist() == [2.0**-127] * 3
    assert not execute(CudaTarget(opening.open_card(0), cards.FAMILIES), [half], feeds)[0].any()
