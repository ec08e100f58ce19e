"""What can be asked of a program, and what comes back."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from numpy.typing import ArrayLike

from graphmill_engine.compiler.plan import StepInfo
from graphmill_engine.support.limits import Cancellation
from graphmill_engine.support.options import Options


@dataclass(frozen=True, eq=False)
class Sequences:
    """A batch of sequences that is already concatenated on axis 0: an array or a Sparse, and each one's length."""

    data: Any
    lengths: ArrayLike


@dataclass(frozen=True)
class Reduction:
    """Reduce the variable `of` over one axis or several: with one of CNTK's ten reductions, "L2", or "TopK" and `k`.

    Elements are left out where the variable `mask` is zero. In place of `of`, `gradient` names a variable, and the
    request's gradient with respect to that is reduced.
    """

    name: str
    of: str = ""
    op: str = ""
    axis: int | str | Sequence[int | str] = "all"
    _: KW_ONLY
    keep_dimensions: bool = False
    k: int | None = None
    mask: str | None = None
    gradient: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.axis, Sequence) and not isinstance(self.axis, str):
            object.__setattr__(self, "axis", tuple(self.axis))  # Plans are looked up by their reductions.


@dataclass(frozen=True, eq=False)
class Gradients:
    """The gradient of `sum(of * weights)` for each variable in `wrt`. The weights default to ones."""

    of: str
    wrt: Sequence[str]
    _: KW_ONLY
    weights: Any = None


@dataclass(eq=False, slots=True)
class Request:
    """One evaluation. Without `outputs` the graph's own are computed; an empty list asks for none.

    `inputs` may also name nodes, parameters and constants, whose place the values take for this request.
    `state` maps a kind of state, such as "rngOffset", to the values that nodes start from, by node.
    """

    inputs: Mapping[str, Any]
    outputs: Sequence[str] | None = None
    _: KW_ONLY
    reductions: Sequence[Reduction] = ()
    gradients: Gradients | None = None
    options: Options | None = None
    state: Mapping[str, Mapping[str, Any]] | None = None
    cancellation: Cancellation | None = None
    profile: bool = False
    """Time each step, for the result's `profile`."""


@dataclass(eq=False, slots=True)
class Result:
    """Values by the names asked for: an array, or for sequences a list of arrays.

    `state` has the form of `Request.state`; pass it back to continue where this evaluation ended.
    `truncated` has, for each input of text that was tokenised, a flag for each text: whether it was too long and cut.
    """

    outputs: dict[str, Any] = field(default_factory=dict)
    reductions: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    truncated: dict[str, Any] = field(default_factory=dict)
    profile: Sequence[StepInfo] = ()


def as_strings(texts: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if texts is None else (texts,) if isinstance(texts, str) else tuple(texts)


def asked_of(request: Request) -> Hashable:
    """All of a request but its inputs and the values in it. With outputs and options alone, it is those two."""
    usual, wanted, state = (as_strings(request.outputs), request.options), request.gradients, request.state
    if not (wanted or state or request.reductions):
        return usual
    gradients = wanted and (wanted.of, as_strings(wanted.wrt), wanted.weights is None)
    return usual, tuple(request.reductions), gradients, tuple((kind, *state[kind]) for kind in state) if state else None
