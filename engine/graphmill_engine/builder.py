"""Building a graph in Python. The variables and ops are those of graph JSON, and so is the Graph that comes of them."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from graphmill_engine.formats.json.reading import Leaves
from graphmill_engine.graph.graph import Graph, as_variable, checked_name
from graphmill_engine.graph.inference import infer_types
from graphmill_engine.graph.placeholders import bind_placeholder, make_placeholder, note_uses, resolved
from graphmill_engine.graph.variables import Function, Kind, Variable
from graphmill_engine.ops.catalogue import make_named_function
from graphmill_engine.support.errors import ModelError
from graphmill_engine.support.limits import Limits
from graphmill_engine.targets.opening import open_target

Operand = Variable | Function | ArrayLike


def input(
    shape: int | Sequence[int | None],
    *,
    name: str = "",
    dtype: DTypeLike = "float32",
    dynamic_axes: Sequence[str] = ("batch",),
    sparse: bool = False,
) -> Variable:
    """A value that each run supplies. `shape` is that of one sample, with None for a free dimension."""
    return _leaf("input", name, dtype, shape=shape, dynamicAxes=dynamic_axes, sparse=sparse)


def parameter(
    value: ArrayLike | None = None,
    *,
    shape: int | Sequence[int] | None = None,
    init: Mapping[str, Any] | None = None,
    name: str = "",
    dtype: DTypeLike = "float32",
    device: str | None = None,
) -> Variable:
    """A learned value: a copy of `value`, which fills `shape` if it is one number, or else drawn by `init`.

    A `device` must exist, but ties the parameter to nothing: a seed gives the same values for every device, and each
    program puts them on its own.
    """
    if device is not None:
        open_target(str(device), threads=1)
    return _leaf("parameter", name, dtype, value=value, shape=shape, init=init)


def constant(
    value: ArrayLike, *, shape: int | Sequence[int] | None = None, name: str = "", dtype: DTypeLike = "float32"
) -> Variable:
    """A fixed value: a copy of `value`, which fills `shape` if it is one number."""
    return _leaf("constant", name, dtype, value=value, shape=shape)


def uniform(range: float, *, seed: int = 1) -> dict[str, Any]:
    """An `init` that draws from [-range, range]."""
    return {"type": "uniform", "range": range, "seed": seed}


def normal(std_dev: float, *, seed: int = 1) -> dict[str, Any]:
    """An `init` that draws from a normal distribution with mean 0."""
    return {"type": "normal", "stdDev": std_dev, "seed": seed}


def placeholder(
    shape: int | Sequence[int | None],
    *,
    name: str = "",
    dtype: DTypeLike = "float32",
    dynamic_axes: Sequence[str] = ("batch", "sequence"),
) -> Variable:
    """Stands for a variable that does not exist yet, as in a recurrence. If it is never bound, it is an input."""
    return make_placeholder(input(shape, name=name, dtype=dtype, dynamic_axes=dynamic_axes))


def bind(placeholder: Variable, value: Variable | Function) -> None:
    """Put `value` wherever the placeholder is used. Do so before making a Graph of anything that uses it."""
    placeholder, variable = as_variable(placeholder), resolved(as_variable(value))
    if placeholder.kind != "placeholder" or resolved(placeholder) is not placeholder or placeholder is variable:
        raise ModelError(f"Expected an unbound placeholder and another variable, but got {placeholder} and {variable}.")
    if variable.shape is not None and _type_of(variable) != _type_of(placeholder):
        raise ModelError(f"Expected a value like {placeholder}, but got {variable}.")
    bind_placeholder(placeholder, variable)


def op(op: str, /, *operands: Operand, name: str = "", **attributes: Any) -> Variable:
    """The first output of any op of graph JSON; `.owner.outputs` has them all. Its shape is known at once.

    Numbers and arrays become constants, with the dtype of the first variable among the operands.
    """
    if not isinstance(op, str):
        raise ModelError(f"Expected the name of an op first, but got {op!r:.80}.")
    given = [as_variable(operand) for operand in operands if isinstance(operand, Variable | Function)]
    dtype = given[0].dtype if given else "float32"
    variables = [
        resolved(as_variable(operand)) if isinstance(operand, Variable | Function) else constant(operand, dtype=dtype)
        for operand in operands
    ]
    function = make_named_function(op, variables, attributes, checked_name(name), "" if name else _new_uid(op))
    if all(variable.shape is not None for variable in variables):
        try:
            infer_types(function, Limits())
        except ModelError:
            # The whole graph decides: it either gives the types or raises the real error.
            Graph(function)
    note_uses(function)
    return function.outputs[0]


def times(x: Operand, weights: Operand, *, output_rank: int = 1, name: str = "") -> Variable:
    """The product of each sample of `x` with `weights`, whose last `output_rank` axes are kept."""
    return op("Times", x, weights, outputRank=output_rank, name=name)


def _leaf(kind: Kind, name: str, dtype: DTypeLike, **fields: Any) -> Variable:
    try:
        type_name = np.dtype(dtype).name
    except (TypeError, ValueError):
        type_name = str(dtype)
    identity = {"name": name} if checked_name(name) else {"uid": _new_uid(kind.capitalize())}
    return Leaves(Limits()).read(kind, {**identity, "dtype": type_name, **fields})


def _new_uid(prefix: str) -> str:
    """Not a counter, which would repeat the uids of a graph that an earlier process saved and this one extends."""
    return f"{prefix}_{secrets.token_hex(6)}"


def _type_of(variable: Variable) -> tuple[Any, ...]:
    return variable.shape, variable.dtype, variable.dynamic_axes
