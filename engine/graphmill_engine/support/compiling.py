"""A run that has to compile says so, and whoever called it can give its place to other work meanwhile."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

observer: ContextVar[Callable[[], AbstractContextManager[None]] | None] = ContextVar("observer", default=None)
"""Gives a context, which is entered for as long as this thread compiles."""


@contextmanager
def compiling() -> Iterator[None]:
    """Around lowering and planning, and around waiting for another thread to do so."""
    if (observe := observer.get()) is None:
        yield
        return
    token = observer.set(None)  # One inside another changes nothing.
    try:
        with observe():
            yield
    finally:
        observer.reset(token)
