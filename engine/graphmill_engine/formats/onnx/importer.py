"""From an ONNX file to a Graph. Every value's name is both its uid and its name."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NoReturn

from numpy.typing import NDArray

from graphmill_engine.core.calls import host
from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.node import BOOL, Node
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.formats.onnx.copying import write_model
from graphmill_engine.formats.onnx.model import Declared, Model, Operation, read_model
from graphmill_engine.formats.onnx.ops import (  # noqa: F401  (each registers its ops)
    arithmetic,
    attention,
    block_quantized,
    casts,
    control,
    convolution,
    detection,
    features,
    fused_attention,
    fused_norms,
    fused_products,
    fused_quantized,
    indexing,
    layers,
    linear_models,
    movement,
    ngrams,
    pictures,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    resampling,
    rotary,
    signals,
    strings,
    trees,
    withdrawn,
)
from graphmill_engine.formats.onnx.registry import Value
from graphmill_engine.formats.onnx.schemas import NEWEST_OPSET, OLDEST_OPSET
from graphmill_engine.formats.onnx.scope import Scope, missing_ops
from graphmill_engine.formats.onnx.shapes import noting_dimensions
from graphmill_engine.formats.onnx.tensors import TensorReader, dtype_of
from graphmill_engine.graph.graph import Graph, read_from
from graphmill_engine.graph.lowering import Lowering
from graphmill_engine.graph.variables import Definition, Function, Provenance, Variable, stored_variable
from graphmill_engine.support.errors import ModelError, UnsupportedError, about
from graphmill_engine.support.folders import Folder
from graphmill_engine.support.limits import Limits
from graphmill_engine.support.mapping import Copier, Span

_PROVENANCE = Provenance("onnx", batch_first=True)
_NAMES_OF_NO_DIMENSION = {"?", "*", "-1", "none", "null", "unk", "unknown", "dynamic", "any"}
"""Exporters write these for any free dimension, so two of them are not expected to be equal."""
_DOMAINS_OF_ONE_MACHINE = ("com.microsoft.nchwc.", "com.ms.internal.nhwc.")


def load_onnx(source: bytes | Path, limits: Limits, folder: Folder | None = None) -> Graph:
    """`folder` is that of the model's file, if it came from one."""
    with source.open("rb") if isinstance(source, Path) else BytesIO(source) as file, closing(Copier()) as copier:
        model = read_model(Span.whole(file), TensorReader(limits, folder, copier))
    _check_support(model)
    graph = model.graph
    variables: dict[str, Variable] = {}

    def define(variable: Variable) -> Variable:
        if variables.setdefault(variable.uid, variable) is not variable:
            raise ModelError(f"The value {variable.uid!r} is defined twice.")
        return variable

    def find(name: str) -> Variable:
        if name not in variables:
            raise ModelError(f"The value {name!r} is used, but no input, initialiser or node defines it.")
        return variables[name]

    for name in graph.inputs:
        # Before IR version 4, every initialiser had to be listed among the inputs.
        if model.ir_version >= 4 or name not in graph.initializers:
            define(_input(name, graph.declared[name], graph.initializers.get(name)))
    for name, array in graph.initializers.items():
        if name not in variables:
            define(stored_variable("parameter" if is_float(array.dtype) else "constant", name, name, array))
    functions, write = [], partial(write_model, model)
    for operation in graph.operations:
        if (literal := _plain_constant(operation)) is not None:
            define(stored_variable("constant", operation.outputs[0], operation.outputs[0], literal))
            continue
        attributes = {name: attribute.value for name, attribute in operation.attributes.items()}
        definition = Definition(partial(_lower, model, operation), weights=list(operation.arrays()), write_model=write)
        function = Function(operation.op, operation.label, definition, operation.name, [], attributes)
        function.outputs = [
            define(Variable("output", name, name, owner=function)) for name in operation.outputs if name
        ]
        functions.append((function, operation))
    for function, operation in functions:
        function.operands += [find(name) if name else None for name in (*operation.inputs, *operation.captures)]
    outputs = [find(name) for name in graph.outputs]
    for output in outputs:
        if output.owner:  # Lowering finds the type, unless it has to wait for the rank of an input.
            with suppress(ModelError):
                output.dtype = dtype_of(graph.declared[output.uid].element_type)
    return read_from(_PROVENANCE, Graph(outputs, declared=list(variables.values()), name=model.name, limits=limits))


def _check_support(model: Model) -> None:
    if not model.graph.outputs:
        raise ModelError("The ONNX model has no outputs.")
    if not model.opsets:
        raise ModelError("The ONNX model names no opset. It may have been cut short.")
    if (opset := model.opsets.get("", NEWEST_OPSET)) > NEWEST_OPSET:
        raise UnsupportedError(f"Expected an opset from {OLDEST_OPSET} to {NEWEST_OPSET}, but the model has {opset}.")
    if missing := missing_ops(model):
        if tied := [name for name in missing if name.startswith(_DOMAINS_OF_ONE_MACHINE)]:
            raise UnsupportedError(
                f"ONNX Runtime optimised this model for one machine, with ops like {tied[0]}. Load the original, or "
                "save it again with graph_optimization_level set to ORT_ENABLE_EXTENDED and the CPU provider."
            )
        more = f" and {len(missing) - 300} more" if len(missing) > 300 else ""
        hint = f" Convert it to opset {OLDEST_OPSET} or later." if opset < OLDEST_OPSET else ""
        raise UnsupportedError(f"The model uses ops that are not supported: {', '.join(missing[:300])}{more}.{hint}")
    for name, declared in model.graph.declared.items():
        if declared.kind != "tensor":
            raise UnsupportedError(f"A model's inputs and outputs must be tensors, not {declared.kind}s like {name!r}.")


def _input(name: str, declared: Declared, default: NDArray[Any] | None) -> Variable:
    shape = default.shape if declared.shape is None and default is not None else declared.shape
    with about(f"Input {name!r}"):
        variable = Variable("input", name, name, dtype=dtype_of(declared.element_type), value=default)
    if default is not None:
        default.flags.writeable = False
    if shape is not None:
        variable.shape = tuple(size if isinstance(size, int) else None for size in shape)
        variable.dimension_names = tuple(
            size if isinstance(size, str) and size.lower() not in _NAMES_OF_NO_DIMENSION else None for size in shape
        )
    return variable


def _plain_constant(operation: Operation) -> NDArray[Any] | None:
    if (operation.domain, operation.op, len(operation.outputs), *operation.attributes) != ("", "Constant", 1, "value"):
        return None
    value = operation.attributes["value"].value
    return value if hasattr(value, "dtype") else None


@dataclass(frozen=True)
class _NoTensor(Tensor):
    """A sequence or an empty optional, on its way between nodes. Its node fails, should a request ask for it."""

    value: Value = ()


def _refuse(*, name: str) -> NoReturn:
    raise UnsupportedError(f"The value {name!r} is a sequence or an empty optional, and only tensors can be returned.")


def _lower(
    model: Model, operation: Operation, lowering: Lowering, function: Function, operands: Sequence[Tensor | None]
) -> list[Tensor]:
    values = [x.value if isinstance(x, _NoTensor) else None if x is None else x.node for x in operands]
    count = len(operation.inputs)
    captured: dict[str, Any] = dict(zip(operation.captures, values[count:], strict=True))
    scope = Scope(model, lowering, function, model.opsets, model.graph.declared, captured)
    with noting_dimensions(lowering.notes.setdefault(model, set())):
        results = scope.apply(operation, values[:count])
    if scope.assumptions:
        lowering.assumptions[function] = scope.assumptions
    return [
        Tensor(value) if isinstance(value, Node) else _NoTensor(host(_refuse, BOOL, (), name=name), value=value)
        for name, value in zip(operation.outputs, results, strict=True)
        if name and value is not None
    ]
