"""Compiling while other work is done."""

import ctypes
import secrets
import threading

import pytest

from graphmill_engine.targets.cpu import jit
from graphmill_engine.targets.cpu.ir import Function
from graphmill_engine.targets.cpu.processor import host_processor


@pytest.fixture
def sources(monkeypatch):
    """Functions that have never been compiled, each with the number that it returns."""
    monkeypatch.setenv("GRAPHMILL_KERNEL_CACHE", "")
    return {Function().finish(number): number for number in (secrets.randbits(60) for _ in range(3))}


def results(code):
    return {source: ctypes.CFUNCTYPE(ctypes.c_int64)(found.address)() for source, found in code.items()}


def test_kernels_compile_during_the_other_work(sources, monkeypatch):
    begun, compile_object = threading.Event(), jit.compile_object
    monkeypatch.setattr(jit, "compile_object", lambda *arguments: begun.set() or compile_object(*arguments))
    waited = []
    assert results(jit.load(sources, host_processor(), meanwhile=[lambda: waited.append(begun.wait(30))])) == sources
    assert waited == [True]


def test_they_compile_afterwards_if_no_thread_can_start(sources, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert results(jit.load(sources, host_processor(), meanwhile=[lambda: None])) == sources


def test_an_error_in_either_reaches_the_caller_and_leaves_no_thread(sources):
    with pytest.raises(ZeroDivisionError):
        jit.load(sources, host_processor(), meanwhile=[lambda: 1 / 0])
    with pytest.raises(RuntimeError, match="parsing"):
        jit.load(["no such instruction"], host_processor(), meanwhile=[lambda: None])
    assert "graphmill-compiler" not in [thread.name for thread in threading.enumerate()]
