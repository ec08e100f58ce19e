"""What the name of a device means."""

import re
from collections.abc import Sequence

from graphmill_engine.support.errors import DeviceError, listing, suggestion

_GPU = re.compile(r"cuda(?::([0-9]{1,4}))?")


def full_name(name: str) -> str:
    """The one spelling of a GPU's name, so "cuda" is "cuda:0". Any other name stays as it is."""
    return f"cuda:{parse_device(name)[1]}" if _GPU.fullmatch(name) else name


def parse_device(name: str, also: Sequence[str] = ()) -> tuple[str, int]:
    """The kind, which is "cpu", "numpy", "cuda" or one of `also`, and the number of the card."""
    plain = [*also, "cpu", "numpy"]
    if name in plain:
        return name, 0
    if match := _GPU.fullmatch(name):
        return "cuda", int(match[1] or 0)
    hint = suggestion(name, [*plain, "cuda:0"])
    raise DeviceError(f"Unknown device {name[:80]!r}: expected {listing(plain)} or 'cuda:N'.{hint}")
