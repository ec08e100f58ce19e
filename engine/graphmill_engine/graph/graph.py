"""A graph of named nodes, and how a string finds one.

`Graph` is public. The functions after it are what the layers above need besides, and the only way to its
underscored members.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from graphmill_engine.core.node import Node, nodes_in
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.core.values import shape_of
from graphmill_engine.graph import hooks
from graphmill_engine.graph.dimensions import InputShapes, SizeChecks, settle, unsettled_inputs
from graphmill_engine.graph.guesses import Guesses
from graphmill_engine.graph.links import unlink
from graphmill_engine.graph.lowering import Lowering, Mode
from graphmill_engine.graph.ordering import components
from graphmill_engine.graph.placeholders import open_placeholders
from graphmill_engine.graph.variables import (
    Function,
    Provenance,
    Variable,
    definition_of,
    provenance_of,
    set_provenance,
    take_type,
)
from graphmill_engine.support.bulk import bulk_work
from graphmill_engine.support.errors import InputError, ModelError, UnavailableError, listing, suggestion
from graphmill_engine.support.limits import Limits


def as_variable(item: Variable | Function) -> Variable:
    if isinstance(item, Variable):
        return item
    if not isinstance(item, Function) or not item.outputs:
        hint = " To look a name up, use graph.find." if isinstance(item, str) else ""
        raise ModelError(f"Expected a variable, or a function with an output, but got {item!r:.80}.{hint}")
    return item.outputs[0]


def checked_name(name: str) -> str:
    """Graph JSON must be able to hold it."""
    if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
        raise ModelError(f"Expected text for a name, but got {name!a:.80}.")
    return name


def _distinct_variables(given: Variable | Function | Iterable[Variable | Function]) -> tuple[Variable, ...]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(dict.fromkeys(map(as_variable, listed)))


def feeding(variables: Iterable[Variable], stop_at: Container[Variable] = ()) -> list[Variable]:
    """These variables and all that they depend on, but not what lies behind those in `stop_at`."""
    found = dict.fromkeys(variables)
    pending = list(found)
    seen: set[Function] = set()
    while pending:
        variable = pending.pop()
        if variable not in stop_at and (owner := variable.owner) and owner not in seen:
            seen.add(owner)
            new = [operand for operand in owner.operands if operand and operand not in found]
            found.update(dict.fromkeys(new))
            pending += new
    return list(found)


def _likely_batch(variable: Variable, tensor: Tensor) -> list[Node]:
    """The size of an input's batch, if it has one: its dynamic axis, a dimension so named, or its first free one."""
    named = zip(variable.dimension_names, tensor.sample_shape, strict=False)
    sizes = (*(size for name, size in named if "batch" in (name or "").lower()), *tensor.node.shape)
    return list(nodes_in(sizes))[:1]


class Graph:
    """Some outputs, and all that feeds them. Making one checks it and infers every shape.

    `declared` lists further variables that belong to it, and fixes the order of the inputs and parameters.
    """

    functions: tuple[Function, ...] = ()

    @bulk_work()
    def __init__(
        self,
        outputs: Variable | Function | Sequence[Variable | Function],
        *,
        declared: Sequence[Variable | Function] = (),
        name: str = "",
        limits: Limits | None = None,
    ) -> None:
        self.outputs, others = _distinct_variables(outputs), _distinct_variables(declared)
        if not self.outputs:
            raise ModelError("A graph needs at least one output, but this one has none.")
        self.name = checked_name(name)
        self._limits = limits or Limits()
        self._components = components(variable.owner for variable in (*self.outputs, *others) if variable.owner)
        self.functions = tuple(function for component in self._components for function in component)
        self._limits.check("nodes", len(self.functions), "The number of nodes")
        used = (variable for f in self.functions for variable in (*f.operands, *f.outputs) if variable)
        self.variables = tuple(dict.fromkeys((*others, *used, *self.outputs)))
        self.inputs = tuple(variable for variable in self.variables if variable.kind in ("input", "placeholder"))
        self.parameters = tuple(variable for variable in self.variables if variable.kind == "parameter")
        self.constants = tuple(variable for variable in self.variables if variable.kind == "constant")
        formats = {provenance_of(variable).format for variable in self.variables}
        self.format = formats.pop() if len(formats) == 1 else "json"
        self._index()
        self._unsettled = unsettled_inputs(self.inputs)
        self._inference = self._lower(Mode())
        self._record_types()

    def __del__(self) -> None:
        # Binding a placeholder would change the links.
        if not any(map(open_placeholders, self.functions)):
            unlink(self.functions)

    def __repr__(self) -> str:
        inputs, outputs = (listing(variable.label for variable in side) for side in (self.inputs, self.outputs))
        return f"<graph of {len(self.functions)} nodes from {inputs} to {outputs}>"

    def find(self, text: str) -> Variable:
        """The variable with this uid, else this name among the inputs and outputs, else among the rest."""
        if not isinstance(text, str):
            raise InputError(f"Expected a variable's name or uid, but got {text!r:.80}.")
        found = self._matches(text)
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"The name {text!r} is ambiguous; use one of the uids {listing(v.uid for v in found)}.")
        known = [self.key(variable) for variable in (*self.inputs, *self.outputs)]
        named = [*known, *self._inner_names]
        hint = suggestion(text, named[:5000]) or suggestion(text, list(self._by_uid)[:5000])
        raise InputError(f"The graph has no variable {text[:200]!r}.{hint} It has {listing(dict.fromkeys(named))}.")

    def key(self, variable: Variable | Function) -> str:
        """A string that finds the variable: its name if that does, else its uid."""
        variable = as_variable(variable)
        return variable.name if self._matches(variable.name) == [variable] else variable.uid

    @property
    def output_keys(self) -> tuple[str, ...]:
        """The keys of the graph's own outputs in a result: each one's name if unique among them, else its uid."""
        counts = Counter(output.name for output in self.outputs)
        return tuple(output.name if output.name and counts[output.name] == 1 else output.uid for output in self.outputs)

    def required_shape(self, variable: Variable) -> tuple[int | None, ...] | None:
        """An input's `shape`, but with a number for each free dimension that the graph's own outputs fix.

        A convolution fixes the number of channels, say, although exporters declare it free.
        """
        if (tensor := self._inference.inputs.get(variable)) is None:
            return variable.shape
        return tuple(size if isinstance(size, int) else self._fixed_sizes.get(size) for size in tensor.sample_shape)

    def example_shapes(self, batch: int = 1, size: int = 1) -> dict[Variable, tuple[int, ...]]:
        """For each input, a shape without free dimensions that passes the checks on sizes, where one is easy to find.

        The batch is `batch`, and other free dimensions are as near to `size` as they can be.
        """
        tensors = self._inference.inputs
        batches = [node for pair in tensors.items() for node in _likely_batch(*pair)]
        chosen = dict.fromkeys(batches, batch) | self._fixed_sizes
        free = [node for tensor in tensors.values() for node in nodes_in(tensor.sample_shape) if node not in chosen]
        # Together first, since a picture's height and width may be checked only by their product.
        for group in free, *([node] for node in free):
            allowed = self._size_checks.allowed(group, chosen, near=size)
            if not chosen.keys() & group and (allowed is None or allowed.size):
                nearest = size if allowed is None else int(allowed[abs(allowed - size).argmin()])
                chosen |= dict.fromkeys(group, nearest)
        return {
            variable: tuple(n if isinstance(n, int) else chosen.get(n, size) for n in tensor.sample_shape)
            for variable, tensor in tensors.items()
        }

    def save(self, path: str | os.PathLike[str], *, outputs: Sequence[str] | None = None) -> None:
        """Write it as graph JSON that evaluates the same. The file appears whole or not at all.

        One that is built on an ONNX model, or calls others, becomes a folder with them, unless `path` ends in `.json`.

        If `path` ends in `.onnx`, it writes ONNX for `outputs`, or by default for its own without the losses. That is
        first compared with this graph, and the result printed.
        """
        hooks.save_graph(self, path, outputs)

    @bulk_work()
    def _lower(self, mode: Mode) -> Lowering:
        guesses = Guesses(dict(mode.outcomes))

        def attempt() -> Lowering:
            lowering = Lowering(mode, self._limits, self.functions, guesses)
            lowering.lower(self._components)
            return lowering

        lowering = guesses.search(attempt)
        for variable in self.variables:
            if not variable.owner:
                with suppress(UnavailableError):
                    lowering.tensor(variable)
        return lowering

    @cached_property
    def _size_checks(self) -> SizeChecks:
        outputs = []
        for output in self.outputs:
            with suppress(UnavailableError):
                outputs.append(self._inference.tensor(output).node)
        return SizeChecks(outputs)

    @cached_property
    def _fixed_sizes(self) -> dict[Node, int]:
        free = {size for tensor in self._inference.inputs.values() for size in nodes_in(tensor.sample_shape)}
        allowed = {size: self._size_checks.allowed([size]) for size in free}
        return {size: int(sizes[0]) for size, sizes in allowed.items() if sizes is not None and len(sizes) == 1}

    def _index(self) -> None:
        self._by_uid: dict[str, Variable] = {}
        self._outer_names: dict[str, list[Variable]] = defaultdict(list)
        self._inner_names: dict[str, list[Variable]] = defaultdict(list)
        outer = {*self.inputs, *self.outputs}
        for variable in self.variables:
            if self._by_uid.setdefault(variable.uid, variable) is not variable:
                raise ModelError(f"Two variables have the uid {variable.uid!r}.")
            if variable.name:
                (self._outer_names if variable in outer else self._inner_names)[variable.name].append(variable)
        for function in self.functions:
            if function.outputs:
                self._by_uid.setdefault(function.uid, function.outputs[0])

    def _matches(self, text: str) -> list[Variable]:
        if text in self._by_uid:
            return [self._by_uid[text]]
        return self._outer_names.get(text) or self._inner_names.get(text) or []

    def _record_types(self) -> None:
        for variable in self.variables:
            if variable.owner:
                with suppress(UnavailableError):
                    take_type(variable, self._inference.tensor(variable))


def read_from(provenance: Provenance, graph: Graph) -> Graph:
    """State where a new graph came from. Its variables remember it too, so a graph of a part of it has the same."""
    set_provenance(graph.variables, provenance)
    graph.format = provenance.format
    return graph


def lowered(graph: Graph, mode: Mode) -> Lowering:
    return graph._inference if mode == graph._inference.mode else graph._lower(mode)


def components_of(graph: Graph) -> list[list[Function]]:
    """Its functions in an order that can be lowered, with those of each cycle together."""
    return graph._components


def input_shapes(graph: Graph, inputs: Mapping[str, Any]) -> InputShapes:
    """What must be declared differently for a request with these inputs. Usually nothing."""
    if not graph._unsettled:
        return frozenset()
    values = {variable: variable.value for variable in graph._unsettled if variable.value is not None}
    values |= {graph.find(key): value for key, value in inputs.items()}
    shapes = {variable: shape_of(value)[len(variable.dynamic_axes) :] for variable, value in values.items()}
    return settle(graph._unsettled, shapes)


def weight_bytes(graph: Graph) -> int:
    """Of parameters, constants, inputs' defaults and the arrays that ops hold. A shared array counts once."""
    arrays = [variable.value for variable in graph.variables if variable.value is not None]
    arrays += [array for function in graph.functions for array in definition_of(function).weights]
    return sum({id(array): array.nbytes for array in arrays}.values())
