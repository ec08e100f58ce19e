"""From bytes to a parsed document that is safe to walk and to quote."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from graphmill_engine.support.errors import LimitError, ModelError
from graphmill_engine.support.limits import Limits

_HINTS = {
    "//": " JSON has no comments.",
    "/*": " JSON has no comments.",
    "```": " Remove the Markdown fence around it.",
}


def looks_like_json(content: bytes) -> bool:
    """Text that starts with a comment or a Markdown fence counts, so that its error can say what is wrong."""
    start = content[:65536]
    return start.decode(json.detect_encoding(start), "replace").lstrip().startswith(("{", "[", *_HINTS))


def parse(content: bytes, limits: Limits) -> Any:
    """UTF-8, UTF-16 and UTF-32 are read, with or without a byte order mark."""
    try:
        return json.loads(content, object_pairs_hook=_object, parse_float=_finite)
    except json.JSONDecodeError as error:
        place, hint = f"line {error.lineno}, column {error.colno}", _hint(error)
        raise ModelError(f"The graph is not valid JSON at {place}: {error.msg.removesuffix(' at')}.{hint}") from None
    except UnicodeDecodeError as error:
        raise ModelError(f"The graph is not valid {error.encoding} at byte {error.start}; save it as UTF-8.") from None
    except ValueError:
        raise ModelError("The graph holds an integer of thousands of digits.") from None
    except RecursionError:
        raise LimitError(f"The JSON is nested deeper than the limit 'nesting', {limits.nesting}.", "nesting") from None


def check_tree(document: Any, limits: Limits) -> None:
    """Refuse deep nesting, and strings that no reply could encode."""
    level, depth = [document], 0
    while level:
        for text in (item for item in level if isinstance(item, str) and not item.isascii()):
            if text.encode(errors="replace").decode() != text:
                raise ModelError(f"The string {text[:80]!a} holds half of a surrogate pair, which is not text.")
        # By identity, since Python's containers can hold themselves.
        containers = {id(item): item for item in level if type(item) is not float and _is_container(item)}
        depth += bool(containers)
        limits.check("nesting", depth, "The depth of the JSON")
        level = []
        for container in containers.values():
            level += container
            if isinstance(container, Mapping):
                level += container.values()


def _hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not after or error.msg.startswith("Unterminated"):
        return " The text stops early: the file may be cut short."
    if before.endswith(",") and after.startswith(("]", "}")):
        return " JSON allows no trailing comma."
    return next((hint for start, hint in _HINTS.items() if after.startswith(start)), "")


def _is_container(item: Any) -> bool:
    return isinstance(item, list | tuple | Mapping)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        owner = f" named {found['name'][:80]!r}" if isinstance(found.get("name"), str) else ""
        raise ModelError(f"The key {key[:80]!r} appears twice in an object{owner}.")
    return found


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ModelError(f'The number {text[:40]} overflows float64. Write "Infinity" if that is meant.')
    return number
