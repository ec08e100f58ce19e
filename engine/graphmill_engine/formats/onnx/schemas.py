"""What the standard says of each op: its signature, and the function that defines it, if there is one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import NoneType
from typing import Any, get_args, get_origin

import onnx
from onnx import defs, helper, numpy_helper

from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.node import BOOL, STRING, Node
from graphmill_engine.formats.onnx.model import Attribute, Operation, Reader, Routine, Subgraph
from graphmill_engine.formats.onnx.registry import RULES
from graphmill_engine.formats.onnx.tensors import TensorReader, code_of
from graphmill_engine.support.errors import ModelError, UnsupportedError, listing
from graphmill_engine.support.limits import Limits

OLDEST_OPSET = 7
NEWEST_OPSET = min(29, defs.onnx_opset_version())
"""A later opset may give an op a meaning that its lowering does not know."""

_ATTRIBUTE_TYPES = {
    int: "INT",
    float: "FLOAT",
    str: "STRING",
    Sequence[int]: "INTS",
    Sequence[float]: "FLOATS",
    Sequence[str]: "STRINGS",
}
_FLAGS = ("ceil_mode", "interleaved", "is_causal", "keepdims", "noop_with_empty_axes", "periodic", "sorted")
"""Runtimes disagree on what any value but 0 and 1 means for these."""
_NOT_FOR_STRINGS = ("Unique", "NonZero")
_OPTION = defs.OpSchema.FormalParameterOption


def _reader() -> Reader:
    return Reader(TensorReader(Limits()))


def _family_of_name(name: str) -> str:
    if name.startswith("map(") or name == "tensor(string)":  # A map travels as JSON in a string.
        return "string"
    if not name.startswith("tensor"):
        return "sequence" if "seq(" in name else "optional"
    return "boolean" if "bool" in name else "integer" if "int" in name else "float"


def _family(value: Any) -> str:
    if not isinstance(value, Node):
        return "sequence" if isinstance(value, tuple) else "optional"
    if value.dtype == STRING:
        return "string"
    return "boolean" if value.dtype == BOOL else "float" if is_float(value.dtype) else "integer"


@dataclass(frozen=True, eq=False)
class Schema:
    """An op as one opset has it."""

    native: defs.OpSchema
    opset: int

    @property
    def has_body(self) -> bool:
        return bool(self.native.has_function or self.native.has_context_dependent_function)  # type: ignore[attr-defined]

    @cached_property
    def defaults(self) -> dict[str, Attribute]:
        values = (attribute.default_value for attribute in self._attributes.values())
        return _reader().attributes(value for value in values if value.type)

    @cached_property
    def _attributes(self) -> Mapping[str, Any]:
        return self.native.attributes

    @cached_property
    def _inputs(self) -> list[tuple[str, bool, frozenset[str]]]:
        """Each input's name, whether it may be omitted, and the families of types that it takes."""
        allowed = {item.type_param_str: item.allowed_type_strs for item in self.native.type_constraints}
        inputs = []
        for formal in self.native.inputs:
            types = allowed.get(formal.type_str, [formal.type_str])  # `formal.types` fails in onnx 1.20.
            inputs.append((formal.name, formal.option == _OPTION.Optional, frozenset(map(_family_of_name, types))))
        return inputs

    def check(self, operands: Sequence[Any], attributes: Mapping[str, Attribute], outputs: int) -> None:
        """Refuse a node that does not fit the signature. Any width of float or integer passes for another."""
        native = self.native
        if not native.min_input <= len(operands) <= native.max_input:
            bound = (
                f"at least {native.min_input}" if len(operands) < native.min_input else f"at most {native.max_input}"
            )
            raise ModelError(f"Expected {bound} inputs, but got {len(operands)}.")
        if outputs > native.max_output:
            raise ModelError(f"Expected at most {native.max_output} outputs, but got {outputs}.")
        for index, operand in enumerate(operands):
            name, optional, families = self._inputs[min(index, len(self._inputs) - 1)]
            if operand is None and not optional:
                raise ModelError(f"The input {name!r} is missing.")
            if operand is not None and _family(operand) not in families:
                expected = " or ".join(sorted(families))
                raise ModelError(f"Expected {expected} values for the input {name!r}, but got {_family(operand)} ones.")
            if native.name in _NOT_FOR_STRINGS and _family(operand) == "string":
                raise UnsupportedError("It is supported for numbers, but not for strings.")
        for name, attribute in attributes.items():
            if name not in self._attributes:
                raise ModelError(
                    f"In opset {self.opset} it has no attribute {name!r}, only {listing(self._attributes)}."
                )
            if attribute.type != int(expected_type := self._attributes[name].type):
                found = onnx.AttributeProto.AttributeType.Name(attribute.type)
                raise ModelError(f"Expected the attribute {name!r} to be {expected_type.name}, but it is {found}.")
            if name in _FLAGS and attribute.value not in (0, 1):
                raise ModelError(f"Expected the attribute {name!r} to be 0 or 1, but it is {attribute.value}.")
        for name, formal in self._attributes.items():
            if formal.required and name not in attributes:
                raise ModelError(f"The attribute {name!r} is missing.")

    def routine(self, operation: Operation, operands: Sequence[Any], attributes: Mapping[str, Attribute]) -> Routine:
        """The function that defines the op, for these operands and attributes."""
        native: Any = self.native
        if native.has_function:
            return self._fixed_routine
        node = helper.make_node(
            operation.op, operation.inputs[: len(operands)], operation.outputs, domain=operation.domain
        )
        node.attribute.extend(_message(name, attribute) for name, attribute in attributes.items())
        types = [_type_message(operand).SerializeToString() for operand in operands]
        version = self._latest(native.context_dependent_function_opset_versions)
        try:
            body = native.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        except Exception as error:  # Whatever the C++ builder throws.
            raise ModelError(f"Its inputs and attributes do not fit together: {str(error)[:300]}") from None
        if not body:
            raise UnsupportedError("The standard defines no function for these inputs and attributes.")
        return self._routine(body)

    @cached_property
    def _fixed_routine(self) -> Routine:
        native: Any = self.native
        return self._routine(native.get_function_with_opset_version(self._latest(native.function_opset_versions)))

    def _routine(self, body: bytes) -> Routine:
        routine = _reader().routine(onnx.FunctionProto.FromString(body))
        # A preview op's function uses the standard ops as the model has them, whatever it says itself.
        opsets = {} if self.native.domain else {"": self.opset, **routine.opsets}
        return Routine(routine.body, opsets, self.defaults)

    def _latest(self, versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= self.opset), default=min(versions))


@lru_cache(1024)
def find_schema(domain: str, op: str, opset: int) -> Schema | None:
    """None for an unknown op, and for a form that had been replaced by the oldest supported opset."""
    if (domain, op) in RULES and not defs.has(op, domain):
        return Schema(_from_signature(domain, op, RULES[domain, op].lower), opset)
    if (domain, op) == ("", "LayerNormalization") and opset >= OLDEST_OPSET:
        opset = max(opset, 17)  # ONNX Runtime's optimiser writes it into models that are older than the op.
    if not (0 < opset <= NEWEST_OPSET and defs.has(op, opset, domain)):
        return None
    native = defs.get_schema(op, opset, domain)
    if not domain and opset < OLDEST_OPSET and defs.get_schema(op, OLDEST_OPSET).since_version != native.since_version:
        return None
    return Schema(native, opset)


def _from_signature(domain: str, op: str, lower: Callable[..., Any]) -> defs.OpSchema:
    """A schema for an op that has none, from the annotations of its lowering."""
    signature, inputs, attributes = inspect.signature(lower), [], []
    for name, parameter in signature.parameters.items():
        if name == "scope":
            continue
        annotation, optional = _without_none(parameter.annotation)
        if parameter.kind is parameter.KEYWORD_ONLY:
            kind = getattr(defs.OpSchema.AttrType, _ATTRIBUTE_TYPES[annotation])
            attributes.append(defs.OpSchema.Attribute(name, kind, required=parameter.default is parameter.empty))
            continue
        option = _OPTION.Optional if optional else _OPTION.Single
        option = _OPTION.Variadic if parameter.kind is parameter.VAR_POSITIONAL else option
        holds = "T" if annotation is Node else f"tensor({annotation.__metadata__[0]})"
        inputs.append(defs.OpSchema.FormalParameter(name, holds, param_option=option))
    several = get_origin(signature.return_annotation) is list
    outputs = [defs.OpSchema.FormalParameter("Y", "T", param_option=_OPTION.Variadic if several else _OPTION.Single)]
    types = [("T", ["tensor(float)", "tensor(int8)"], "")]
    return defs.OpSchema(op, domain, 1, inputs=inputs, outputs=outputs, type_constraints=types, attributes=attributes)


def _without_none(annotation: Any) -> tuple[Any, bool]:
    """The `X` of `X | None`, and whether there was a None."""
    choices = get_args(annotation)
    return (choices[0], True) if NoneType in choices else (annotation, False)


def _message(name: str, attribute: Attribute) -> onnx.AttributeProto:
    value = attribute.value
    if isinstance(value, Subgraph):
        value = value.message
    elif attribute.type == onnx.AttributeProto.TENSOR:
        value = numpy_helper.from_array(value)
    return helper.make_attribute(name, value, attr_type=attribute.type)


def _type_message(value: Any) -> onnx.TypeProto:
    if isinstance(value, tuple) and value:
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code_of(value[0].dtype), None))
    if not isinstance(value, Node):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(code_of(value.dtype), [s if isinstance(s, int) else None for s in value.shape])
