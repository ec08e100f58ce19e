"""Reads a CNTK v2 model file as a graph. Blocks are inlined."""

from collections import defaultdict
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from graphmill_engine.formats.cntk.file_order import (
    OPS,
    SWAPPED_OPERANDS,
    dynamic_axes,
    from_file,
    numpy_shape,
    translate_attributes,
)
from graphmill_engine.formats.cntk.protobuf import DATA_TYPES, FileArray, FileShape, damaged, read_dictionary
from graphmill_engine.formats.lattice_lists import LatticeLists
from graphmill_engine.graph.graph import Graph, feeding, read_from
from graphmill_engine.graph.variables import Function, Kind, Provenance, Variable, stored_variable
from graphmill_engine.ops.catalogue import make_function
from graphmill_engine.ops.declarations import DECLARATIONS
from graphmill_engine.ops.elementwise import BROADCASTING
from graphmill_engine.support.errors import ModelError, UnsupportedError, listing
from graphmill_engine.support.folders import Folder
from graphmill_engine.support.limits import Limits

Record = dict[str, Any]
Wanted = TypeVar("Wanted")

_KINDS: dict[int, Kind] = {0: "input", 2: "parameter", 3: "constant", 4: "placeholder"}
_OUTPUT = "_Output_"


def read_model(data: bytes, limits: Limits, folder: Folder | None = None) -> Graph:
    model, arrays = read_dictionary(data)
    if model.get("type") != "CompositeFunction":
        if "Learners" in model:
            raise ModelError("This is a trainer's state (.ckp), not a model. Load the file beside it, without .ckp.")
        if not {"root", "inputs", "primitive_functions"} & set(model):
            raise ModelError(f"Expected a CNTK model, but the file is a dictionary of {listing(model)}.")
    return _Reader(model, arrays, limits).graph(LatticeLists(folder, limits))


def _field(record: Record, key: str, kind: type[Wanted], default: Wanted | None = None) -> Wanted:
    value = record.get(key, default)
    if not isinstance(value, kind):
        owner = f" of {record['uid'][:80]!r}" if isinstance(record.get("uid"), str) else ""
        raise damaged(f"the entry {key!r}{owner} is {'missing' if value is None else 'of the wrong type'}")
    return value


def _list(record: Record, key: str, kind: type[Wanted]) -> list[Wanted]:
    return [_field({key: item}, key, kind) for item in _field(record, key, list)]


def _leaf(record: Record) -> Variable:
    uid, code = _field(record, "uid", str), _field(record, "data_type", int)
    if (kind := _KINDS.get(_field(record, "kind", int))) is None or (code and code not in DATA_TYPES):
        raise damaged(f"the variable {uid[:80]!r} has an unknown kind or data type")
    name, shape = _field(record, "name", str, ""), numpy_shape(_field(record, "shape", FileShape))
    if kind in ("parameter", "constant"):
        if (values := _field(record, "value", FileArray).values) is None:
            raise damaged(f"the {kind} {uid[:80]!r} has no values")
        return stored_variable(kind, uid, name, values.astype(np.float32) if values.dtype.kind == "i" else values)
    stored_type = DATA_TYPES.get(code, "")
    variable = Variable(kind, uid, name, shape, np.dtype(stored_type if stored_type.startswith("float") else "float32"))
    variable.dynamic_axes = dynamic_axes(_field(record, "dynamic_axis", list))
    variable.sparse = _field(record, "is_sparse", bool, False)
    if any(size and size >= 2**31 for size in variable.shape or ()):
        raise damaged(f"the variable {uid[:80]!r} has the shape {variable.shape}")
    return variable


class _Reader:
    def __init__(self, model: Record, arrays: memoryview | None, limits: Limits) -> None:
        self.model, self.limits = model, limits
        listed = _list(model, "primitive_functions", dict)
        limits.check("nodes", len(listed), "The number of nodes")
        self.records = {_field(record, "uid", str): record for record in listed}
        stored = _list(model, "inputs", dict)
        if arrays is not None:
            _fill_arrays(stored, arrays)
        self.leaves = {variable.uid: variable for variable in map(_leaf, stored)}
        self.aliases: dict[str, str] = {}
        """For a block's placeholder or a Combine's output, the uid of what it stands for."""
        self.outputs: dict[str, Variable] = {}
        self.functions: dict[str, Function] = {}
        self.operands: dict[Function, list[str]] = {}
        self.block_results = 0

    def graph(self, lists: LatticeLists) -> Graph:
        for uid, record in self.records.items():
            self._declare(uid, record)
        for function, uids in self.operands.items():
            function.operands[:] = map(self._resolve, uids)
            lists.fill(function)
        self._assign_blocks()
        outputs = [self._resolve(uid) for uid in self._results(_field(self.model, "root", str))]
        used = set(feeding(outputs))
        declared = [variable for variable in self.leaves.values() if variable in used]
        for variable in declared:
            if variable.shape is None:
                variable.shape = self._implied_shape(variable)
            if 0 in variable.shape:
                raise damaged(f"the {variable.kind} {variable.uid[:80]!r} has an empty axis")
        name = _field(self.model, "name", str, "")
        return read_from(Provenance("cntk"), Graph(outputs, declared=declared, name=name, limits=self.limits))

    def _record(self, uid: str) -> Record:
        if uid not in self.records:
            raise damaged(f"it refers to a function {uid[:80]!r} that it does not hold")
        return self.records[uid]

    def _op(self, record: Record) -> str:
        if record.get("type") == "UserDefinedFunction":
            return "CustomProxyOp"
        if not 0 <= (number := _field(record, "op", int)) < len(OPS):
            raise UnsupportedError(f"The node {record['uid'][:80]!r} has the op number {number}, which CNTK 2.7 lacks.")
        return OPS[number]

    def _body(self, block: Record) -> str:
        return _field(_field(block, "block_function_composite", dict), "root", str)

    def _results(self, uid: str) -> list[str]:
        """The uids of a function's outputs."""
        record, depth = self._record(uid), 0
        if self._op(record) == "Combine":
            return _list(record, "inputs", str)
        while self._op(record) == "Block":
            record, depth = self._record(self._body(record)), depth + 1
            self.limits.check("nesting", depth, "The depth of blocks")
        return [f"{uid}{_OUTPUT}{index}" for index in range(self._output_count(record))]

    def _output_count(self, record: Record) -> int:
        op = self._op(record)
        if op == "Combine":
            return len(_field(record, "inputs", list))
        if op == "CustomProxyOp":
            return self._custom_counts.get(record["uid"], 1)
        count, attributes = len(DECLARATIONS[op].outputs), _field(record, "attributes", dict, {})
        return 1 if attributes.get("sequenceUnpackSuppressMaskOutput") else count

    @cached_property
    def _custom_counts(self) -> dict[str, int]:
        """A file does not say how many outputs a user-defined function has, so this counts those that are used."""
        counts: dict[str, int] = {}
        for record in self.records.values():
            for uid in _list(record, "inputs", str):
                owner, _, index = uid.rpartition(_OUTPUT)
                if index.isascii() and index.isdigit() and len(index) < 3:
                    counts[owner] = max(counts.get(owner, 1), int(index) + 1)
        return counts

    def _declare(self, uid: str, record: Record) -> None:
        op, operands = self._op(record), _list(record, "inputs", str)
        stored = _field(record, "attributes", dict, {})
        if op == "Combine":
            self.aliases.update({f"{uid}{_OUTPUT}{index}": operand for index, operand in enumerate(operands)})
            return
        if op == "Block":
            keys, values = (
                _list(record, f"block_function_composite_arguments_map_{side}", str) for side in ("keys", "values")
            )
            if len(keys) != len(values):
                raise damaged(f"the block {uid[:80]!r} has {len(keys)} arguments but {len(values)} values for them")
            self.aliases.update(zip(keys, values, strict=True))
            operands = self._results(self._body(record))
            self.block_results += len(operands)
            self.limits.check("nodes", self.block_results, "The number of the blocks' results")
            described = from_file(stored)
            attributes = {
                "customAttributes": described.pop("customAttributes", None),
                "blockOpName": _field(record, "block_function_op_name", str, ""),
                "blockAttributes": described or None,
            }
        elif record.get("type") == "UserDefinedFunction":
            attributes = {**_user_defined(record), "outputCount": self._output_count(record)}
        else:
            weights = self.leaves.get(operands[0]) if operands else None
            rank = len(weights.shape) if weights and weights.shape else None
            attributes = translate_attributes(op, {**self._random_state(uid), **stored}, rank)
            if op == "CustomProxyOp":
                attributes["outputCount"] = self._output_count(record)
            if op in SWAPPED_OPERANDS:
                operands.reverse()
        function = make_function(op, [None] * len(operands), attributes, uid, _field(record, "name", str, ""))
        self.functions[uid], self.operands[function] = function, operands
        for output in function.outputs:
            self.outputs[output.uid] = output
            if output.uid in self.leaves:  # CNTK cut a cycle here, and its placeholder has the shape.
                output.shape = self.leaves[output.uid].shape

    def _random_state(self, uid: str) -> Record:
        """Early files keep a node's random state apart from its attributes."""
        state = _field(_field(self.model, "state", dict, {}), uid, dict, {})
        return {
            name: state[key] for key, name in (("rng_seed", "rngSeed"), ("rng_offset", "rngOffset")) if key in state
        }

    def _resolve(self, uid: str) -> Variable:
        passed: dict[str, None] = {}
        while uid in self.aliases and uid not in self.outputs:
            if uid in passed:
                raise damaged(f"the placeholder {uid[:80]!r} is bound to itself")
            passed[uid] = None
            uid = self.aliases[uid]
        self.aliases.update(dict.fromkeys(passed, uid))
        if (variable := self.outputs.get(uid) or self.leaves.get(uid)) is None:
            raise damaged(f"it refers to a variable {uid[:80]!r} that it does not hold")
        return variable

    def _assign_blocks(self) -> None:
        """A block's body is what its root reaches before the block's placeholders."""
        pending: list[tuple[str, tuple[Function, ...]]] = [(_field(self.model, "root", str), ())]
        seen: set[str] = set()
        while pending:
            uid, blocks = pending.pop()
            if uid in seen or uid not in self.records:
                continue
            seen.add(uid)
            self.limits.check("nesting", len(blocks), "The depth of blocks")
            record = self.records[uid]
            pending += [(operand.rpartition(_OUTPUT)[0], blocks) for operand in record["inputs"]]
            if function := self.functions.get(uid):
                function.blocks = blocks
                if any(block.name == function.name for block in blocks):  # The name should find the block.
                    function.name = ""
                    for output in function.outputs:
                        output.name = ""
                if function.op == "Block":
                    pending.append((self._body(record), (*blocks, function)))

    def _implied_shape(self, variable: Variable) -> tuple[int | None, ...]:
        """For an input of unknown rank: what the weights that it meets ask for, or else a vector."""
        for function in self._users.get(variable, ()):
            other = next((operand for operand in function.operands if operand and operand is not variable), None)
            if other is None or other.shape is None:
                continue
            if function.op == "Times" and function.operands[0] is variable:
                return other.shape[: max(len(other.shape) - function.attributes["outputRank"], 0)]
            if function.op == "Convolution":
                return (None,) * (len(other.shape) - 1)
            if function.op in BROADCASTING and other.shape:
                return tuple(None if size == 1 else size for size in other.shape)
        return (None,)

    @cached_property
    def _users(self) -> dict[Variable | None, list[Function]]:
        users = defaultdict(list)
        for function in self.functions.values():
            for operand in function.operands:
                users[operand].append(function)
        return users


def _user_defined(record: Record) -> Record:
    """The op's name is only ever looked up among the installed kernels; nothing is imported for it."""
    state = _field(record, "user_defined_state", dict, {})
    names = [state[key] for key in ("module", "class") if isinstance(state.get(key), str)]
    name = ".".join(names) or _field(state, "op", str, "") or _field(state, "op_name", str, "UserDefinedFunction")
    return {"customOp": name, "customAttributes": from_file(_field(state, "state", dict, {}))}


def _fill_arrays(variables: list[Record], data: memoryview) -> None:
    position = 0
    for record in variables:
        if isinstance(array := record.get("value"), FileArray) and array.values is None:
            array.fill(data[position : position + array.stored_bytes])
            position += array.stored_bytes
