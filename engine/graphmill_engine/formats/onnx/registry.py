"""The table of lowerings.

A lowering takes the node's inputs, with None for an omitted one, then its attributes by keyword, with the
schema's defaults filled in. It returns a value, or a list of them. Where an opset turned an attribute into an
input, one parameter receives both. A parameter called `scope` receives the node's `Scope`. For an op that the onnx
package has no schema for, the lowering's signature stands in: an attribute without a default is required, and
`FloatTensor` and the like say what an input holds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, TypeAlias, TypeVar

from graphmill_engine.core.elementwise import CAST, cast, is_float, with_gradient
from graphmill_engine.core.node import FLOAT32, DType, Node
from graphmill_engine.support.errors import ModelError, UnsupportedError, listing


class Empty:
    """An optional value that holds nothing. One that holds something is just that thing."""


Value: TypeAlias = Node | tuple[Node, ...] | Empty
"""A tensor, a sequence of tensors, or an empty optional."""
BooleanTensor: TypeAlias = Annotated[Node, "bool"]
FloatTensor: TypeAlias = Annotated[Node, "float"]
IntegerTensor: TypeAlias = Annotated[Node, "int8"]
"""Any width passes for the one that is named."""
StringTensor: TypeAlias = Annotated[Node, "string"]
F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Value | list[Any]]
    takes_scope: bool


MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own ops."""
ML = "ai.onnx.ml"
RULES: dict[tuple[str, str], Rule] = {}
"""By domain and name."""


def op(*names: str, domain: str = "", widen: bool = False) -> Callable[[F], F]:
    """Register a lowering. With `widen`, it sees narrow floats as float32, and its results are rounded back."""

    def register(function: F) -> F:
        code = function.__code__
        takes_scope = "scope" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name in names:
            RULES[domain, name] = Rule(_widened(function) if widen else function, takes_scope)
        return function

    return register


def widened(x: Node) -> Node:
    return cast(x, FLOAT32) if x.dtype.itemsize < 4 and is_float(x.dtype) else x


def rounded(x: Node, dtype: DType) -> Node:
    """A conversion that the model asks for. The mark, which does nothing else, keeps `unrounded` from undoing it."""
    narrow = cast(x, dtype)
    return with_gradient(narrow, narrow) if widened(narrow) is not narrow else narrow


def unrounded(x: Node) -> Node:
    """Between arithmetic ops a half-precision value stays float32, which is both faster and more exact."""
    if x.op is CAST and x.dtype.itemsize == 2 and is_float(x.dtype) and x.inputs[0].dtype == FLOAT32:
        return x.inputs[0]
    return widened(x)


def precision_of(x: Node) -> dict[str, DType]:
    """The attribute that tells a product of `unrounded` values which type the model gives them."""
    return {} if widened(x) is x else {"precision": x.dtype}


def _widened(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def lower(*operands: Node | None, **attributes: Any) -> Any:
        first = operands[0]
        assert first is not None
        found = function(*(None if operand is None else unrounded(operand) for operand in operands), **attributes)
        results = found if isinstance(found, list) else [found]
        if first.dtype.itemsize < 4:
            results = [cast(x, first.dtype) if x.dtype == FLOAT32 else x for x in results]
        return results if isinstance(found, list) else results[0]

    return lower


def choose(options: Mapping[Any, T], given: Any, attribute: str) -> T:
    """The option that an attribute names."""
    one_of(list(options), given, attribute)
    return options[given]


def one_of(options: Sequence[Any], given: Any, attribute: str) -> None:
    if given not in options:
        raise ModelError(f"Expected {attribute} to be one of {listing(map(str, options))}, but got {given!r:.80}.")


def refuse(**features: Any) -> None:
    """Name the first of these inputs and attributes that the node uses, if it uses any."""
    for name, given in features.items():
        if isinstance(given, Node) or given:
            raise UnsupportedError(
                f"Its {'input' if isinstance(given, Node) else 'attribute'} {name!r} is not supported."
            )
