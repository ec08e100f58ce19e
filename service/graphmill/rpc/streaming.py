"""ModelStreamInfer: many requests on one call. They are evaluated side by side, and answered in their order.

A request that fails gets an `error_message` and the stream goes on, unless the client has sent the header
`triton_grpc_error: true`, which asks for the stream to end with that error's status.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from grpc import StatusCode

from graphmill.rpc import encoding, inference
from graphmill.rpc.calls import Call, Context
from graphmill.wire.inference import Inference

_MOST_UNANSWERED = 64
"""Beyond this the stream is not read, so gRPC holds the client back."""
_INFER_RESPONSE = 2


@dataclass(eq=False)
class _Pending:
    call: Call
    id: str = ""
    reply: "asyncio.Task[bytes | None] | None" = None
    """None, or a task that gives None, if the request has failed."""


class InferenceStream:
    def __init__(self, context: Context, new_call: Callable[[], Call], stopping: "asyncio.Future[None]") -> None:
        self._context = context
        self._new_call = new_call
        self._stopping = stopping
        self._pending: deque[_Pending] = deque()
        self._room = asyncio.Semaphore(_MOST_UNANSWERED)
        self._prepared: asyncio.Queue[bool] = asyncio.Queue()
        """True for each of the pending requests that is under way or has failed, and False after the last."""

    async def run(self) -> tuple[StatusCode, str]:
        """Answer until the client has finished or the server stops, and return the call's status."""
        reader = asyncio.create_task(self._read())
        try:
            while await self._prepared.get():
                if failure := await self._write_next():
                    return failure
            if not await reader:
                return StatusCode.UNAVAILABLE, "The server is stopping. Send the unanswered requests again."
            return StatusCode.OK, ""
        finally:
            reader.cancel()
            for pending in self._pending:
                if pending.reply:
                    pending.reply.cancel()
                pending.call.fail(asyncio.CancelledError())
                pending.call.close()

    async def _read(self) -> bool:
        """Whether it was the client that ended the stream."""
        try:
            while await self._room.acquire() and not self._stopping.done():
                reading = asyncio.create_task(self._context.read())
                try:
                    await asyncio.wait((reading, self._stopping), return_when=asyncio.FIRST_COMPLETED)
                finally:
                    reading.cancel()
                if not reading.done():
                    break
                if not isinstance(reading.result(), bytes):
                    return True
                await self._start(reading.result())
            return False
        finally:
            self._prepared.put_nowait(False)

    async def _start(self, data: bytes) -> None:
        """Requests are decoded one by one, so that the chunks of a sequence reach the data plane in their order."""
        call = self._new_call()
        self._pending.append(pending := _Pending(call))
        try:
            call.check_key()
            received = await inference.receive(call.admit(data), call.plane.settings)
            pending.id = received.message.id
            pending.reply = asyncio.create_task(_answer(call, await inference.prepare(call, received)))
        except Exception as error:
            call.fail(error)
        self._prepared.put_nowait(True)

    async def _write_next(self) -> tuple[StatusCode, str] | None:
        """Returns the status with which the stream must end, if any."""
        pending = self._pending[0]
        call, reply = pending.call, await pending.reply if pending.reply else None
        fatal = reply is None and call.headers.get(b"triton_grpc_error") == b"true"
        if reply is None:
            reply = encoding.serialize(
                "StreamResponse", {"error_message": call.detail, "infer_response": {"id": pending.id}}
            )
        if not fatal:
            await self._context.write(reply)
        self._pending.popleft()
        call.close()
        self._room.release()
        return (call.code, call.detail) if fatal else None


async def _answer(call: Call, asked: Inference) -> bytes | None:
    try:
        pieces = await inference.answer(call, asked, triton_final_response=True)
        return await inference.joined(encoding.as_field(_INFER_RESPONSE, pieces))
    except Exception as error:
        call.fail(error)
        return None
