"""The native loop that runs a table of kernels, and the threads that help it.

A row of the table is (code, slots, jump). A row with a jump is control: it runs on the leading thread, which jumps by
that many rows if it returns non-zero. Any other row's parts are dealt out in equal shares. A thread takes parts from
its own share, which keeps its weights in its own cache, and then from the others'. A row ends when its parts are
done, not when every thread has arrived, so nobody waits for a helper that is still asleep.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache

from graphmill_engine.support.machine import host_cores
from graphmill_engine.targets.cpu import jit
from graphmill_engine.targets.cpu.frame import Header
from graphmill_engine.targets.cpu.ir import FLAG, POINTER, VOID, WORD, WORD_BYTES, Function, Integer, Type, Value
from graphmill_engine.targets.cpu.processor import Processor, host_processor

ROW_WORDS = 3
_PARTS_PER_THREAD = 4
_SHORTEST_EXTRA_PART, _LONGEST_PART = 8, 4096
"""In the kernels' own units of worth. The second bounds how long cancellation takes."""
_SPINS_BEFORE_YIELDING = 200
_IDLE_SPINS = 700
"""How long a helper stays awake for the next run: a few hundred microseconds."""

# A team's words. Those that different threads write lie on different cache lines.
_LINE_WORDS = 16
_CODE, _FRAME, _SLOTS, _PARTS, _DONE, _RUNNING, _SHARES = 0, 1, 2, 3, _LINE_WORDS, 2 * _LINE_WORDS, 3 * _LINE_WORDS


def _is_stopped(function: Function, frame: Value) -> Value:
    cancelled = function.shared_word(function.field(frame, Header.CANCELLED.value, POINTER))
    return (cancelled | function.shared_word(frame + Header.FAILED_SLOTS.value * WORD_BYTES)).compare("ne", 0)


def _share(team: Value, thread: Integer) -> Value:
    """A share is one word: its next part in the low half, and its end in the high half."""
    return team + (thread * _LINE_WORDS + _SHARES) * WORD_BYTES


def _drain(function: Function, team: Value, me: Integer, threads: Value) -> Value:
    """Do parts until none is left, and return how many."""

    def do_part(part: Value) -> None:
        # The job is read only after a part is claimed, since it cannot change until that part is done.
        code, frame, slots = (function.field(team, word, POINTER) for word in (_CODE, _FRAME, _SLOTS))
        with function.when(~_is_stopped(function, frame)):
            function.call(WORD, code, frame, slots, part, function.field(team, _PARTS))

    def from_share(offset: Value, done: Value) -> Sequence[Value]:
        owner = offset + me
        address = _share(team, function.select(owner < threads, owner, owner - threads))

        def claim(done: Value) -> tuple[Value, Sequence[Value]]:
            word = function.shared_word(address)
            part = word & 0xFFFFFFFF
            available = part < word.binary("lshr", 32)

            def take(done: Value) -> Sequence[Value]:
                pair = function.emit(Type("{i64, i1}"), f"cmpxchg {address}, {word}, {word + 1} acquire monotonic")
                won = function.emit(FLAG, f"extractvalue {pair}, 1")
                with function.when(won):
                    do_part(part)
                return [function.select(won, done + 1, done)]

            return available, function.maybe(available, take, [done])

        return function.repeat(claim, [done])

    (done,) = function.loop(0, threads, 1, from_share, [function.word(0)])
    with function.when(done > 0):
        function.emit(WORD, f"atomicrmw add {team + _DONE * WORD_BYTES}, {done} release")
    return done


def _relax(function: Function, spins: Value, processor: Processor) -> None:
    if processor.is_x86:
        function.call(VOID, "llvm.x86.sse2.pause")
    else:
        function.call(VOID, "llvm.aarch64.hint", function.constant(1, Type("i32")))
    with function.when(spins > _SPINS_BEFORE_YIELDING):  # The thread that we wait for may need this core.
        function.call(Type("i32"), "sched_yield")


def write_leader(processor: Processor) -> str:
    """`(frame)`; returns non-zero if the run was stopped."""
    function = Function(POINTER)
    (frame,) = function.parameters
    table, team = (function.field(frame, word.value, POINTER) for word in (Header.TABLE, Header.TEAM))
    rows, threads = (function.field(frame, word.value) for word in (Header.ROWS, Header.THREADS))

    def together(code: Value, slots: Value, parts: Value) -> None:
        for word, value in (_CODE, code), (_FRAME, frame), (_SLOTS, slots), (_PARTS, parts), (_DONE, 0):
            function.set_field(team, word, value)

        def deal(countdown: Value) -> None:
            thread = threads - countdown - 1
            share = (parts * thread // threads) | (parts * (thread + 1) // threads).binary("shl", 32)
            function.emit(VOID, f"store atomic {share}, {_share(team, thread)} release, align 8")

        def wait(spins: Value) -> tuple[Value, Sequence[Value]]:
            unfinished = function.shared_word(team + _DONE * WORD_BYTES, "acquire") < parts
            with function.when(unfinished):
                _relax(function, spins, processor)
            return unfinished, [spins + 1]

        function.loop(0, threads, 1, deal)
        _drain(function, team, 0, threads)
        function.repeat(wait, [function.word(0)])

    def compute(code: Value, slots: Value, worth: Value) -> None:
        at_least = function.word(function.least(worth // _LONGEST_PART + 1, 1 << 20))
        shared = (threads > 1) & (worth > 1)
        with function.when(shared):
            # Claiming a part costs a cache miss, so a short row gets one for each thread.
            finer = function.greatest(
                function.least(worth // _SHORTEST_EXTRA_PART, threads * _PARTS_PER_THREAD), threads
            )
            wanted = function.word(function.greatest(function.least(worth, finer), at_least))
            together(code, slots, function.select(wanted < threads, wanted, wanted - wanted % threads))

        def alone(part: Value) -> None:
            function.return_if(_is_stopped(function, frame), 1)
            function.call(WORD, code, frame, slots, part, at_least)

        with function.when(~shared):
            function.loop(0, at_least, 1, alone)

    def step(position: Value) -> tuple[Value, Sequence[Value]]:
        row = table + position * (ROW_WORDS * WORD_BYTES)
        code, slots, jump = function.field(row, 0, POINTER), function.field(row, 1, POINTER), function.field(row, 2)
        answer = function.call(WORD, code, frame, slots, function.word(0), function.word(0))
        control = jump.compare("ne", 0)
        with function.when(~control):
            compute(code, slots, answer)
        function.return_if(_is_stopped(function, frame), 1)
        position = position + function.select(control & answer.compare("ne", 0), jump, 1)
        return position.compare("ult", rows), [position]

    function.set_field(frame, Header.NEXT_ROW.value, *function.repeat(step, [function.word(0)]))
    return function.finish()


def write_helper(processor: Processor) -> str:
    """`(team, my number, threads)`; returns once no run has come for a while."""
    function = Function(POINTER, WORD, WORD)
    team, me, threads = function.parameters

    def poll(spins: Value) -> tuple[Value, Sequence[Value]]:
        spins = function.select(_drain(function, team, me, threads) > 0, 0, spins + 1)
        _relax(function, spins, processor)
        running = function.shared_word(team + _RUNNING * WORD_BYTES).compare("ne", 0)
        return running | (spins < _IDLE_SPINS), [spins]

    function.repeat(poll, [function.word(0)])
    return function.finish()


class Runner:
    """The leader's and the helpers' code, as Python calls it."""

    def __init__(self) -> None:
        sources = write_leader(host_processor()), write_helper(host_processor())
        leader, helper = jit.load(sources, host_processor()).values()
        # Helpers may still be in this code while the interpreter shuts down, so it is never unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((leader, helper)))
        word = ctypes.c_int64
        self.run: Callable[[int], int] = ctypes.CFUNCTYPE(word, ctypes.c_void_p)(leader.address)
        self.run_holding_gil: Callable[[int], int] = ctypes.PYFUNCTYPE(word, ctypes.c_void_p)(leader.address)
        """For work so short that getting the GIL back would take longer."""
        self.help = ctypes.CFUNCTYPE(word, ctypes.c_void_p, word, word)(helper.address)


runner = cache(Runner)


class Team:
    """Helper threads for one run at a time. They sleep in Python, and spin in native code while a run lasts."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._words = (ctypes.c_int64 * (_SHARES + threads * _LINE_WORDS))()
        self.address = ctypes.addressof(self._words)
        self._alarms = [threading.Lock() for _ in range(1, threads)]
        for number, alarm in enumerate(self._alarms, 1):
            threading.Thread(target=self._serve, args=(number, alarm), name="graphmill-helper", daemon=True).start()

    def _serve(self, number: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            runner().help(self.address, number, self.threads)

    def begin(self) -> None:
        self._words[_RUNNING] = 1
        for alarm in self._alarms:
            if alarm.locked():
                alarm.release()

    def end(self) -> None:
        self._words[_RUNNING] = 0


class Teams:
    """Lends teams to runs. Runs side by side get no more helpers than there are cores for."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[int, list[Team]] = {}
        self._busy_threads = 0
        self._cores = host_cores()

    def borrow(self, threads: int) -> Team | None:
        with self._lock:
            if self._busy_threads and self._busy_threads + threads > self._cores:
                return None
            idle = self._idle.setdefault(threads, [])
            team = idle.pop() if idle else Team(threads)
            self._busy_threads += threads
        team.begin()
        return team

    def give_back(self, team: Team) -> None:
        team.end()
        with self._lock:
            self._busy_threads -= team.threads
            self._idle[team.threads].append(team)


teams = Teams()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=teams.reset)
