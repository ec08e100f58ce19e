"""Keeping long decoding and encoding off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


async def compute(large: bool, function: Callable[..., Value], *arguments: Any) -> Value:
    """Call a function, in a thread if it would hold up the other requests."""
    return await asyncio.to_thread(function, *arguments) if large else function(*arguments)
