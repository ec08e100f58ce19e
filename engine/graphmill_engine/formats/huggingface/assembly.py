"""Building the graph of a folder: the same nodes that graph JSON has, around calls of the folder's ONNX models."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphmill_engine.core.node import Array
from graphmill_engine.formats.huggingface.files import ModelFiles
from graphmill_engine.formats.json.calls import Calls
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable, stored_variable
from graphmill_engine.ops.catalogue import make_named_function
from graphmill_engine.support.errors import about
from graphmill_engine.support.folders import Folder
from graphmill_engine.support.limits import Limits

LoadOnnx = Callable[[Path, Folder], Graph]
"""Opens an ONNX file, which lies in that folder."""


class Assembly:
    """Every variable that is made here belongs to the graph, whether or not the outputs need it."""

    def __init__(self, files: ModelFiles, limits: Limits, load_onnx: LoadOnnx) -> None:
        self.files, self.limits = files, limits
        self._load_onnx = load_onnx
        self._models: dict[str, Graph] = {}
        self._calls = Calls(lambda part, _: self.model(part), limits)
        self._variables: list[Variable] = []

    def model(self, part: str = "model") -> Graph:
        """One of the folder's ONNX models, in the chosen variant."""
        if part not in self._models:
            name, folder = self.files.onnx_file(part), self.files.folder
            with about(f"The file {name!r}"):
                self._models[part] = self._load_onnx(folder.file(name), folder.inside(posixpath.dirname(name)))
        return self._models[part]

    def input(self, name: str, dtype: Any) -> Variable:
        """One value for each entry of the batch."""
        return self.add(Variable("input", name, name, (), np.dtype(dtype), ("batch",)))

    def optional_input(self, name: str, default: Array) -> Variable:
        """It has no batch axis. The axes of the default, if it has any, are free."""
        default.flags.writeable = False
        return self.add(Variable("input", name, name, (None,) * default.ndim, default.dtype, value=default))

    def constant(self, name: str, values: Any) -> Variable:
        return self.add(stored_variable("constant", name, name, np.array(values, np.float32)))

    def node(self, name: str, op: str, *operands: Variable, **attributes: Any) -> Variable:
        """The first output of a new node."""
        return self.node_outputs(name, op, *operands, **attributes)[0]

    def node_outputs(self, name: str, op: str, *operands: Variable, **attributes: Any) -> list[Variable]:
        return [self.add(output) for output in make_named_function(op, operands, attributes, name).outputs]

    def named(self, name: str, variable: Variable) -> Variable:
        """The same value under a name of its own."""
        return self.node(name, "NoOp", variable)

    def call(
        self,
        operands: Mapping[str, Variable],
        part: str = "model",
        *,
        outputs: Sequence[str] | None = None,
        unnamed: Sequence[str] = (),
    ) -> dict[str, Variable]:
        """A model's outputs by their names, which they keep unless those are taken or `unnamed`.

        Its inner nodes are `PART/NAME`.
        """
        wanted = list(outputs or self.model(part).output_keys)
        attributes = {"model": part, "inputs": list(operands), "outputs": wanted}
        with about(f"The file {self.files.onnx_file(part)!r}"):
            expansion = self._calls.expand(make_named_function("Call", [None] * len(operands), attributes, part), "")
        expansion.connect(list(operands.values()))
        self._variables += [*expansion.inner, *expansion.results]
        taken = {*unnamed, *(variable.uid for variable in self._variables)}
        results = zip(wanted, expansion.results, strict=True)
        return {name: result if name in taken else self.named(name, result) for name, result in results}

    def add(self, variable: Variable) -> Variable:
        self._variables.append(variable)
        return variable

    def graph(self, outputs: Sequence[Variable]) -> Graph:
        return Graph(outputs, declared=self._variables, limits=self.limits)
