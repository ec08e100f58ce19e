"""Where the windows of a convolution or a pooling lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphmill_engine.core import sizes
from graphmill_engine.core.node import Size, as_size
from graphmill_engine.ops.attributes import BOOLEANS, COUNTS, POSITIVES, Attribute
from graphmill_engine.ops.declarations import Call
from graphmill_engine.support.errors import ModelError


def window_attributes(padded: bool) -> tuple[Attribute, ...]:
    return (
        Attribute("strides", POSITIVES, (1,), "The step between windows, for each axis of the window or for all."),
        Attribute(
            "autoPadding",
            BOOLEANS,
            (padded,),
            "Whether an axis is padded so that it has ceil(size / stride) windows, whose centres are centred in it.",
        ),
        Attribute("lowerPad", COUNTS, (0,), "The padding before an axis that has no autoPadding."),
        Attribute("upperPad", COUNTS, (0,), "The padding after an axis that has no autoPadding."),
    )


def per_axis(call: Call, name: str, count: int, default: Any = None) -> tuple[Any, ...]:
    """A list attribute, for `count` axes. CNTK's own lists start with an entry for the channels, which is dropped."""
    given: tuple[Any, ...] = (default,) if call[name] is None else call[name]
    if len(given) == 1:
        return given * count
    if len(given) not in (count, count + 1):
        raise ModelError(f"Expected one entry in {name!r} or one for each of {count} axes, but got {len(given)}.")
    return given[len(given) - count :]


@dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis."""

    window: int
    stride: int
    dilation: int
    automatic: bool
    lower: int
    upper: int
    round_up: bool

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    def count(self, size: Any) -> Any:
        """The number of windows, for a size or for a node that holds several."""
        if self.automatic:
            return (size + (self.stride - 1)) // self.stride
        return (size + (self.lower + self.upper - self.span + (self.stride - 1) * self.round_up)) // self.stride + 1

    def before(self, size: Size) -> Size:
        """The padding before the axis. It is negative if the first window starts inside."""
        if not self.automatic:
            return self.lower
        return as_size((self.span - 1) // 2 - self._beyond_centres(size) // 2)

    def after(self, size: Size) -> Size:
        if self.automatic:
            return sizes.larger(self.span - 1 - self._beyond_centres(size) - self.before(size), 0)
        if not self.round_up:
            return self.upper
        sizes.require(
            sizes.at_least(size + self.lower + self.upper, self.span), "A window of {} does not fit.", self.span
        )
        return sizes.larger((self.count(size) - 1) * self.stride + self.span - size - self.lower, 0)

    def source_size(self, count: Size) -> Size:
        """The smallest size that has this many windows."""
        return as_size((count - 1) * self.stride + (1 if self.automatic else self.span - self.lower - self.upper))

    def _beyond_centres(self, size: Size) -> Size:
        return as_size(size - 1 - (size - 1) // self.stride * self.stride)


def sweeps(call: Call, window: Sequence[int]) -> list[Sweep]:
    lists = [
        per_axis(call, name, len(window), 1) for name in ("strides", "dilation", "autoPadding", "lowerPad", "upperPad")
    ]
    if min(window, default=1) < 1:
        raise ModelError(f"Expected a window with no empty axis, but got {list(window)}.")
    return [Sweep(*axis, round_up=bool(call["ceilOutDim"])) for axis in zip(window, *lists, strict=True)]  # type: ignore[misc]


@dataclass(frozen=True)
class Placement:
    """Along one axis, position p of a node's result lies over `scale * p + shift` of its operand. For Crop."""

    scale: float = 1
    shift: float = 0

    def then(self, inner: "Placement") -> "Placement":
        return Placement(inner.scale * self.scale, inner.scale * self.shift + inner.shift)


def record_placement(call: Call, axes: Sequence[Sweep], shape: Sequence[Size], inverse: bool = False) -> None:
    """`shape` is what the windows move over. A placement that depends on a free dimension is None."""
    placements: list[Placement | None] = [Placement(), Placement()]
    for axis, size in zip(axes, shape, strict=True):
        if isinstance(before := axis.before(size), int):
            shift = (axis.span - 1) // 2 - before
            placements.append(
                Placement(1 / axis.stride, -shift / axis.stride) if inverse else Placement(axis.stride, shift)
            )
        else:
            placements.append(None)
    call.lowering.notes["placement", call.function.uid] = placements[-2:]
