"""Timing contenders against each other, and the processor's own peak."""

import ctypes
import statistics
import time
from collections.abc import Callable

import numpy as np

from graphmill_engine.targets.cpu import jit
from graphmill_engine.targets.cpu.ir import POINTER, WORD, Function, Type
from graphmill_engine.targets.cpu.processor import host_processor

Timer = Callable[[int], list[float]]
"""Makes one call to warm up and then so many more, and returns the seconds that each of those took."""


def timer(call: Callable[[], object]) -> Timer:
    def time_calls(calls: int) -> list[float]:
        call()
        seconds = []
        for _ in range(calls):
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
        return seconds

    return time_calls


def alternate(
    first: Timer, second: Timer, rounds: int = 9, block_seconds: float = 0.06, pause_seconds: float = 0.06
) -> tuple[float, float]:
    """The seconds that a call takes on each side, from blocks of calls in turn.

    A shared machine's speed drifts, so the two figures stand in the median ratio of neighbouring blocks.
    """
    calls = [max(1, min(2000, int(block_seconds / min(contender(2))))) for contender in (first, second)]

    def block(contender: Timer, count: int) -> float:
        time.sleep(pause_seconds)  # The other's idle threads spin for a while.
        return statistics.median(contender(count))

    pairs = [(block(first, calls[0]), block(second, calls[1])) for _ in range(rounds)]
    seconds = statistics.median(other for _, other in pairs)
    return seconds * statistics.median(one / other for one, other in pairs), seconds


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, over the largest value."""
    if found.shape != expected.shape:
        raise SystemExit(f"Expected shape {expected.shape}, but got {found.shape}.")
    return float(np.abs(found.astype(float) - expected).max() / max(np.abs(expected).max(), 1e-30))


def peak_operations() -> float:
    """Float32 operations a second on one core, from a loop of independent multiply-adds in registers."""
    target, chains, steps = host_processor(), 12, 10_000_000
    vector = Type("float", target.vector_bytes // 4)
    function = Function(POINTER, WORD)
    memory, count = function.parameters
    factor, *totals = (function.load(vector, memory + n * target.vector_bytes) for n in range(chains + 1))
    totals = function.loop(0, count, 1, lambda _, *values: [function.fma(factor, factor, x) for x in values], totals)
    for number, total in enumerate(totals):
        function.store(memory + number * target.vector_bytes, total)
    (code,) = jit.load([function.finish()], target).values()
    spin = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(code.address)
    zeros = np.zeros((chains + 1) * vector.lanes, np.float32)
    return 2 * vector.lanes * chains * steps / min(timer(lambda: spin(zeros.ctypes.data, steps))(7))
