"""Threads that are set aside for one kind of work, and that the event loop can wait for."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_Value = TypeVar("_Value")


class Threads:
    def __init__(self, count: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(count, name)

    async def run(self, call: Callable[[*_Arguments], _Value], *arguments: *_Arguments) -> _Value:
        return await asyncio.wrap_future(self._executor.submit(call, *arguments))

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
