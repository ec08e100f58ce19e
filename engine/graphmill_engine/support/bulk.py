"""Building a great many small objects at once, as loading a model or making a plan does.

A model's layers are alike, so the same sizes and types are worked out again and again. Those answers are remembered
only while the work lasts: they hold nodes, and through them a model's weights.
"""

import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""Python's own 700 has the collector search the growing graph over and over, and it holds no garbage."""
_SWITCH_SECONDS = 0.0005
"""How long other threads wait for the GIL. A request takes it many times, so Python's own 5 ms would add up."""
_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("answers", default=None)

remembered_answers = _answers.get
"""The answers of the bulk work that is in progress, by their questions. None if there is no such work."""


class _Interpreter:
    """Makes garbage collections rare and thread switches prompt, for as long as any thread asks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._askers = 0
        self._usual = self._rare = gc.get_threshold()
        self._usual_switch = self._prompt_switch = sys.getswitchinterval()

    def adjust(self) -> None:
        with self._lock:
            self._askers += 1
            if self._askers == 1:
                self._usual = young, middle, old = gc.get_threshold()
                self._rare = young and max(young, _OBJECTS_BETWEEN_COLLECTIONS), middle, old  # 0 means never.
                gc.set_threshold(*self._rare)
                self._usual_switch = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual_switch, _SWITCH_SECONDS))
                self._prompt_switch = sys.getswitchinterval()

    def restore(self) -> None:
        with self._lock:
            self._askers -= 1
            if not self._askers and gc.get_threshold() == self._rare:  # Or else the application has set its own.
                gc.set_threshold(*self._usual)
            if not self._askers and sys.getswitchinterval() == self._prompt_switch:
                sys.setswitchinterval(self._usual_switch + 5e-7)  # It is cut down to whole microseconds.


_interpreter = _Interpreter()


@contextmanager
def bulk_work() -> Iterator[None]:
    """Remember answers, collect garbage rarely, and let other threads in. Inside another such block it does nothing."""
    if _answers.get() is not None:
        yield
        return
    answers: dict[Hashable, Any] = {}
    token = _answers.set(answers)
    _interpreter.adjust()
    try:
        yield
    finally:
        _answers.reset(token)
        answers.clear()  # A traceback may hold this frame.
        _interpreter.restore()


def remembered(function: F) -> F:
    """For a pure function of hashable arguments. During bulk work it runs once for each set of them."""

    @wraps(function)
    def recall(*arguments: Hashable) -> Any:
        if (answers := _answers.get()) is None:
            return function(*arguments)
        question = function, arguments
        if (answer := answers.get(question)) is None:
            answer = answers[question] = function(*arguments)
        return answer

    return cast(F, recall)
