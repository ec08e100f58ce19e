"""The log: one JSON object on each line of standard error.

Lines are written by a thread of their own, so a slow reader of the log costs lines and never stops the server.
"""

import logging
import os
import random
import re
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import orjson

from graphmill.errors import valid_unicode

_REQUEST_ID = re.compile(rb"[\w.:+/=-]{1,128}")
_lines: deque[dict[str, Any]] = deque(maxlen=50_000)
_writing = threading.Lock()


def start(level: str) -> None:
    """Send this process's logging, uvicorn's included, to the log. Each process calls this once."""
    threading.Thread(target=_write_for_ever, name="graphmill-log", daemon=True).start()
    logging.basicConfig(handlers=[_Handler()], level=logging.WARNING, force=True)
    logging.getLogger("graphmill").setLevel(level.upper())
    logging.captureWarnings(True)


def write(line: dict[str, Any]) -> None:
    """Queue a line that has "time" (as from `time.time`) and "level". This is much cheaper than `logging`."""
    _lines.append(line)


def request_id(given: bytes | None) -> bytes:
    """The client's own, if it is fit for a header and the log."""
    return given if given and _REQUEST_ID.fullmatch(given) else b"%016x" % random.getrandbits(64)


def finish() -> None:
    """Write the lines that are left, unless nobody takes them."""
    last = threading.Thread(target=_flush, daemon=True)
    last.start()
    last.join(1)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = valid_unicode(record.getMessage())
        line = {"time": record.created, "level": record.levelname.lower(), "message": message}
        line |= getattr(record, "fields", {})
        if request := getattr(record, "request_id", None):
            line["requestId"] = request
        if record.exc_info:
            line["exception"] = valid_unicode(logging.Formatter().formatException(record.exc_info))
        write(line)


def _write_for_ever() -> None:
    while True:
        time.sleep(0.1)
        _flush()


def _flush() -> None:
    with _writing:
        lines = [_lines.popleft() for _ in range(len(_lines))]
        for line in lines:
            line["time"] = datetime.fromtimestamp(line["time"], UTC)
        text = b"".join([orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z) for line in lines])
        start = 0
        with suppress(OSError):
            while start < len(text):
                # A pipe keeps a write whole only up to 4 KiB, and other workers write to the same one.
                end = text.rfind(b"\n", start, start + 4096) + 1 or text.index(b"\n", start) + 1
                start += os.write(2, text[start:end])
