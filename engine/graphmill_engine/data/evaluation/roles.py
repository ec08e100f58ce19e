"""What the variables of a graph mean for a data set: which inputs are labels, and which node predicts them."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping

from graphmill_engine.core.node import STRING, DType
from graphmill_engine.graph.graph import Graph, feeding
from graphmill_engine.graph.variables import Variable, provenance_of

_ALIASES = ("Block", "Combine", "NoOp", "Pass", "Identity")
_MOST_INPUTS = 64
_FOR_MISSING_VALUES = ("Imputer", "IsNaN", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")


def has_sequences(variable: Variable) -> bool:
    return len(variable.dynamic_axes) > 1


def batch_first(variable: Variable) -> bool:
    """Whether axis 0 of its shape is the batch."""
    return provenance_of(variable).batch_first


def origin(variable: Variable, also: tuple[str, ...] = ()) -> Variable:
    """The variable behind any ops that only pass a value on, and behind those in `also`."""
    while (owner := variable.owner) and owner.op in _ALIASES + also and owner.operands:
        if (operand := owner.operands[min(owner.outputs.index(variable), len(owner.operands) - 1)]) is None:
            break
        variable = operand
    return variable


class Roles:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.inputs = [variable for variable in graph.inputs if variable.value is None]
        self.optional = [variable for variable in graph.inputs if variable.value is not None]
        """The inputs with a default. Only a stream that has their name, or is bound to them, takes its place."""
        self._users: dict[Variable, list[Variable]] = defaultdict(list)
        for function in graph.functions:
            for index, operand in enumerate(function.operands):
                if operand:
                    is_alias = function.op in _ALIASES and len(function.outputs) == len(function.operands)
                    self._users[operand] += function.outputs[index : index + 1] if is_alias else function.outputs
        found = {variable: self._prediction_of(variable) for variable in self.inputs[:_MOST_INPUTS]}
        self.predictions = {label: prediction for label, prediction in found.items() if prediction}
        """For a model that includes its loss: each input of labels, and the node that is compared with it."""
        if len(self.predictions) == len(self.inputs) or self.columns({}):
            self.predictions = {}

    @property
    def takes_missing_values(self) -> bool:
        return any(function.op in _FOR_MISSING_VALUES for function in self.graph.functions)

    @property
    def pictures(self) -> list[Variable]:
        """The pixels of the files that the model decodes itself."""
        return [function.outputs[0] for function in self.graph.functions if function.op == "DecodePicture"]

    def optional_columns(self, bind: Mapping[str, str]) -> list[str]:
        bound = {self.graph.find(text): column for text, column in bind.items()}
        texts = [variable for variable in self.optional if variable.dtype == STRING and self.is_batched(variable)]
        return [bound.get(variable) or self.graph.key(variable) for variable in texts]

    def columns(self, bind: Mapping[str, str]) -> dict[str, DType]:
        """If this is a pipeline whose inputs are each one cell of a row: their dtypes, by their columns' names."""
        is_pipeline = self.takes_missing_values or any(variable.dtype == STRING for variable in self.inputs)
        if not is_pipeline or any(self.size(variable) != 1 for variable in self.inputs):
            return {}
        bound = {self.graph.find(text): column for text, column in bind.items()}
        return {bound.get(variable) or self.graph.key(variable): variable.dtype for variable in self.inputs}

    def is_batched(self, variable: Variable) -> bool:
        return bool(variable.shape != () if batch_first(variable) else variable.dynamic_axes)

    def shape(self, variable: Variable) -> tuple[int | None, ...]:
        """The shape of one sample."""
        return (variable.shape or ())[batch_first(variable) :]

    def size(self, variable: Variable) -> int | None:
        """The values in one sample, unless a dimension is free."""
        shape = self.shape(variable)
        return None if variable.shape is None or None in shape else math.prod(size or 0 for size in shape)

    def downstream(self, variables: Iterable[Variable], stop_at: Container[Variable] = ()) -> set[Variable]:
        found = set(variables)
        pending = list(found)
        while pending:
            new = [user for user in self._users[pending.pop()] if user not in found and user not in stop_at]
            found.update(new)
            pending += new
        return found

    def _prediction_of(self, label: Variable) -> Variable | None:
        """Labels lead only to single numbers, and meet exactly one computed value of their own size on the way."""
        after = self.downstream([label])
        if any(self.size(output) != 1 for output in self.graph.outputs if output in after):
            return None
        computed = self.downstream(other for other in self.inputs if other is not label) - after
        met = [
            variable
            for variable in self.graph.variables
            if variable in computed
            and origin(variable).owner
            and self.is_batched(variable)
            and self.size(variable) == self.size(label)
            and not after.isdisjoint(self._users[variable])
        ][:_MOST_INPUTS]
        first = [variable for variable in met if set(feeding([variable])).intersection(met) == {variable}]
        if len(first) != 1:
            return None
        return next((output for output in self.graph.outputs if origin(output) is origin(first[0])), first[0])

    def own_outputs(self, fed: Collection[Variable]) -> list[Variable]:
        """The graph's outputs that need only these inputs. Its predictions stand in where those are all losses."""
        blocked = self.downstream(set(self.inputs).difference(fed), stop_at=fed)
        outputs = [output for output in self.graph.outputs if output not in blocked]
        losses = self.downstream(self.predictions)
        if all(output in losses for output in outputs):
            outputs[:0] = dict.fromkeys(p for p in self.predictions.values() if p not in blocked)
        return outputs

    def prediction(self) -> Variable | None:
        """The node to compare with labels, if there is just one."""
        found = set(self.predictions.values()) or {output for output in self.graph.outputs if self.is_batched(output)}
        return found.pop() if len(found) == 1 else None
