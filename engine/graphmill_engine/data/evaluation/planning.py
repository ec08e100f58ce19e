"""Turns what a caller asks of a data set into a recipe."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from graphmill_engine.core.node import STRING
from graphmill_engine.core.sparse import Sparse
from graphmill_engine.data.evaluation.binding import Binding, Seen
from graphmill_engine.data.evaluation.losses import LOSSES
from graphmill_engine.data.evaluation.recipe import Feed, Recipe, Tally
from graphmill_engine.data.evaluation.roles import Roles, batch_first, has_sequences, origin
from graphmill_engine.data.evaluation.totals import Total
from graphmill_engine.graph.graph import feeding
from graphmill_engine.graph.reductions import NAMED_AXES
from graphmill_engine.graph.variables import Variable
from graphmill_engine.graph.wildcards import find_outputs
from graphmill_engine.runtime.reducing import check_reduction, keys_of
from graphmill_engine.runtime.request import Reduction
from graphmill_engine.support.errors import InputError, listing
from graphmill_engine.support.options import Options

BATCH_SAMPLES, BATCH_VALUES = 4096, 1 << 22
_SUMMED_SCORES = ("CrossEntropyWithSoftmax", "ClassificationError", "SquaredError", "Logistic")


@dataclass(frozen=True)
class Task:
    """What to compute. The fields are described at `evaluate`."""

    outputs: Sequence[str] | None = None
    reductions: Sequence[Reduction] = ()
    bind: Mapping[str, str] = field(default_factory=dict)
    labels: str | bool = True
    prediction: str | None = None
    loss: str | None = None
    batch_size: int | None = None
    options: Options = field(default_factory=Options)
    writes: bool = False
    """Whether anyone takes the outputs."""

    def __post_init__(self) -> None:
        if isinstance(self.outputs, str):
            raise InputError(f"Expected a list of outputs, but got the string {self.outputs[:80]!r}.")
        if not isinstance(self.reductions, Sequence) or not all(isinstance(r, Reduction) for r in self.reductions):
            raise InputError(f"Expected a list of gm.Reduction, but got {repr(self.reductions)[:80]}.")
        if self.batch_size is not None and not (isinstance(self.batch_size, Integral) and self.batch_size >= 1):
            raise InputError(f"Expected a batch size of at least 1, but got {self.batch_size!r}.")


class Arrangement:
    """Checks a task against a model and its streams. It gives the `recipe`, and what to read for that."""

    def __init__(self, roles: Roles, binding: Binding, task: Task) -> None:
        self.roles, self.binding, self.task, self.graph = roles, binding, task, roles.graph
        self.notes: list[str] = []
        self.dims: dict[str, int] = {}
        self.classes: dict[str, int] = {}
        """Streams of single numbers that stand for labels of this dimension."""
        self.labels: str | None = None
        self.loss: str | None = None
        self._outputs: dict[str, str] = {}
        self._reductions: list[Reduction] = []
        self._tallies: list[Tally] = []
        self._lattices: set[Variable] = set()
        """With any, each sequence is a batch, so that the criterion's sum over the batch is that sequence's own."""
        binding.bind(task.bind, task.labels)
        for reduction in task.reductions:
            self._add_reduction(reduction)
        self._add_outputs()
        self.reduction_count = len(self._tallies)
        """The tallies after this many are the loss and the error."""
        self._add_scores()
        if task.loss and not self.loss:
            streams = listing(binding.streams)
            raise InputError(f"A loss needs a prediction and its labels. Name them; the streams are {streams}.")
        self.recipe, self.batch_size = self._finish()

    def _main(self, what: str) -> Variable:
        found = self.graph.find(self.task.prediction) if self.task.prediction else self.roles.prediction()
        if found is None:
            raise InputError(f"{what}, since the model has several outputs: {listing(self.graph.output_keys)}.")
        return found

    def _need_writer(self, subject: str) -> None:
        if not self.task.writes:
            raise InputError(f"{subject} has a value for each sequence, so it must be saved or streamed.")

    def _add_reduction(self, reduction: Reduction) -> None:
        check_reduction(reduction)
        subject = f"Reduction {reduction.name!r}"
        if reduction.gradient:
            raise InputError(f"{subject}: no gradients are taken over a data set, so there is none to reduce.")
        variable = self.graph.find(reduction.of) if reduction.of else self._main(f"{subject} must name its node")
        if not self.roles.is_batched(variable):
            raise InputError(f"{subject}: {variable.label!r} has no batch axis; reduce a value of each sample instead.")
        if variable.dtype == STRING:
            raise InputError(f"{subject}: {variable.label!r} holds strings, which cannot be reduced.")
        given = reduction.axis
        axes = [given] if isinstance(given, str) or not isinstance(given, Sequence) else list(given)
        # Where the batch is axis 0 of the shape, integers count it too.
        first_static = int(batch_first(variable))
        rank = first_static + len(self.roles.shape(variable))
        for axis in axes:
            if axis not in NAMED_AXES and not (isinstance(axis, int) and -rank <= axis < rank):
                raise InputError(f"{subject}: expected one of {rank} axes or {listing(NAMED_AXES)}: {axis!r}.")
            if axis == "sequence" and not has_sequences(variable):
                raise InputError(f"{subject}: {variable.label!r} has no sequence axis.")
        reduced = {axis % rank for axis in axes if isinstance(axis, int)}
        reduced |= {*range(rank)} if "all" in axes or "static" in axes else set()
        static = sorted(axis - first_static for axis in reduced if axis >= first_static)
        if not ("all" in axes or "batch" in axes or len(static) < len(reduced)):
            self._need_writer(subject)
            self._reductions.append(dataclasses.replace(reduction, of=variable.uid, axis=tuple(axes)))
            return
        by_step = has_sequences(variable) and not ("all" in axes or "sequence" in axes)
        keep = reduction.keep_dimensions
        leading = keep * (1 + (has_sequences(variable) and not by_step))
        mask = None if reduction.mask is None else self.graph.find(reduction.mask)
        if mask and not self.roles.is_batched(mask):
            raise InputError(f"{subject}: over a whole data set the mask needs a batch axis; {mask.label!r} has none.")
        if reduction.k is None:
            totals = [Total(reduction.name, reduction.op, tuple(static), by_step, leading, keep)]
        elif static or (has_sequences(variable) and not by_step):
            raise InputError(f"{subject}: TopK works along one axis. Give one, such as -1 or 'batch'.")
        else:
            parts = zip(keys_of(reduction), ("TopK", "TopK indices"), strict=True)
            totals = [Total(key, op, by_step=by_step, k=int(reduction.k)) for key, op in parts]
        self._tallies += [Tally(total, variable.uid, mask=mask.uid if mask else None) for total in totals]

    def _add_outputs(self) -> None:
        task, keys = self.task, dict(zip(self.graph.outputs, self.graph.output_keys, strict=True))
        if task.outputs is not None:
            wanted = find_outputs(self.graph, task.outputs)
        else:
            own = self.roles.own_outputs(self.binding.fed)
            if not own and not task.reductions:
                self.binding.require([v for v in self.roles.inputs if v not in self.roles.predictions])
            wanted = {keys.get(variable) or self.graph.key(variable): variable for variable in own}
        for name, variable in wanted.items():
            if self.roles.is_batched(variable):
                if task.outputs is not None:
                    self._need_writer(f"The output {name!r}")
                if task.writes and (task.outputs is not None or not self._reductions):
                    self._outputs[name] = variable.uid
            elif tally := self._own_total(name, variable):
                self._tallies.append(tally)
            elif task.outputs is None:
                self.notes.append(f"The output {name!r} is left out: it has one value for a whole batch.")
            else:
                raise InputError(f"The output {name!r} has one value for a whole batch, so it depends on the batches.")

    def _own_total(self, name: str, variable: Variable) -> Tally | None:
        """Where the graph reduces over a batch, the same over the whole set."""
        owner = origin(variable).owner
        operands = [operand for operand in owner.operands if operand] if owner else []
        if not owner or not operands or not all(map(self.roles.is_batched, operands)) or batch_first(variable):
            return None
        if owner.op == "LatticeSequenceWithSoftmax":
            self._lattices.add(origin(operands[3]))
            return Tally(Total(name, "Sum"), variable.uid)
        if owner.op in _SUMMED_SCORES and len(operands) == 2:
            return Tally(Total(name, "Sum"), operands[0].uid, owner.op, node=operands[1].uid)
        axes = owner.attributes.get("axisVec") or [owner.attributes.get("axis") or "all"]
        if owner.op in ("SumAll", "ReduceElements") and list(axes) in (["all"], ["batch"]):
            static = tuple(range(len(self.roles.shape(operands[0])))) if "all" in axes else ()
            by_step = "all" not in axes and has_sequences(operands[0])
            return Tally(Total(name, owner.attributes.get("reductionOpName", "Sum"), static, by_step), operands[0].uid)
        return None

    def _add_scores(self) -> None:
        task, roles, binding = self.task, self.roles, self.binding
        if not task.labels or not (isinstance(task.labels, str) or task.prediction or roles.prediction()):
            return
        prediction = self._main("Name the prediction to compare with the labels")
        paired = [binding.fed[v] for v, p in roles.predictions.items() if p is prediction and v in binding.fed]
        if isinstance(task.labels, str):
            paired = [binding.stream(task.labels)]
        if not (labels := paired[0] if paired else binding.labels_for(prediction)):
            return
        if STRING in (prediction.dtype, labels.column.rows.dtype):
            if not (isinstance(task.labels, str) or task.prediction):
                return
            raise InputError(f"A loss needs numbers, but {prediction.label!r} or {labels.name!r} holds strings.")
        if not roles.is_batched(prediction):
            raise InputError(f"The prediction {prediction.label!r} has no batch axis.")
        self.labels, self.loss = labels.name, task.loss or self._usual_loss(prediction, labels)
        if self.loss not in LOSSES:
            raise InputError(f"Expected one of the losses {listing(LOSSES)}, but got {self.loss[:80]!r}.")
        self._measure(labels, prediction, is_label=True)
        for name in filter(None, (self.loss, LOSSES[self.loss])):
            self._tallies.append(Tally(Total(name, "Mean"), prediction.uid, name, stream=labels.name))

    def _usual_loss(self, prediction: Variable, labels: Seen) -> str:
        """Goes by the model's last op, and by whether the labels at the start of the data are classes."""
        last = origin(prediction, also=("Reshape", "Flatten", "Squeeze")).owner
        blocks = [block.attributes.get("blockOpName") for block in last.blocks[-1:]] if last else []
        ops, rows = {last.op if last else "", *blocks}, labels.column.rows
        values = rows.values if isinstance(rows, Sparse) else rows.reshape(len(rows), labels.dim)
        if self.roles.size(prediction) == 1:
            are_classes = False
        elif isinstance(rows, Sparse) or labels.may_be_classes:
            are_classes = not isinstance(rows, Sparse) or bool(np.allclose(np.bincount(rows.rows(), values), 1, 1e-3))
        else:
            are_classes = bool((values >= 0).all() and np.allclose(values.sum(1), 1, 1e-3))
        if are_classes:
            return "CrossEntropy" if "Softmax" in ops else "CrossEntropyWithSoftmax"
        is_binary = ops & {"Sigmoid", "StableSigmoid"} and np.isin(values, (-1, 0, 1)).all()
        return "Logistic" if is_binary else "SquaredError"

    def _measure(self, stream: Seen, variable: Variable, is_label: bool) -> None:
        """Fix a stream's dimension, by the variable that it stands for."""
        size = self.roles.size(variable)
        if size and is_label and stream.may_be_classes and (size > 1 or self.loss == "Logistic"):
            self.classes[stream.name], size = size, 1
        if size is not None and stream.dim != size and not (stream.guessed and stream.dim < size):
            raise InputError(f"The stream {stream} does not fit {self.graph.key(variable)!r}, of dimension {size}.")
        self.dims[stream.name] = size or stream.dim

    def _finish(self) -> tuple[Recipe, int]:
        graph, roles = self.graph, self.roles
        names = [
            *self._outputs,
            *(key for reduction in self._reductions for key in keys_of(reduction)),
            *(t.total.name for t in self._tallies[: self.reduction_count]),
        ]
        if len(set(names)) < len(names):
            raise InputError(f"Outputs and reductions need names of their own, but they are {listing(names)}.")
        keys = [*self._outputs.values(), *(key for r in self._reductions for key in (r.of, r.mask) if key)]
        asked = [graph.find(key) for key in (*keys, *(key for tally in self._tallies for key in tally.nodes))]
        if not asked:
            self.binding.require([variable for variable in roles.inputs if variable not in roles.predictions])
            raise InputError("There is nothing to compute: there are no labels, so ask for outputs or a reduction.")
        upstream = set(feeding(asked, stop_at=self.binding.fed))
        self.binding.require([variable for variable in roles.inputs if variable in upstream])
        feeds, fixed = [], 1 if self._lattices else 0
        for variable in dict.fromkeys((*graph.inputs, *self.binding.fed)):
            if variable in upstream and (stream := self.binding.fed.get(variable)):
                if not roles.is_batched(variable):
                    raise InputError(f"The input {variable.label!r} has no batch axis, so no stream can feed it.")
                self._measure(stream, variable, variable in roles.predictions)
                shape, axis = roles.shape(variable), variable.dynamic_axes[-1] if has_sequences(variable) else None
                whole = not axis and shape.count(None) == 1
                from_text = stream.textual and variable.dtype.kind in "iu"
                feeds.append(
                    Feed(
                        graph.key(variable), stream.name, shape, axis, whole, from_text, variable not in self._lattices
                    )
                )
                stated = variable.shape[0] if batch_first(variable) and variable.shape else None
                fixed = 1 if whole else fixed or stated or 0
        if not feeds:
            raise InputError("What is asked for depends on no input, so the data makes no difference.")
        # A sample's values must not depend on its neighbours in a batch.
        options = dataclasses.replace(self.task.options, force_deterministic_algorithms=True)
        recipe = Recipe(feeds, self._outputs, self._reductions, self._tallies, options, fixed)
        dense = [s.dim for s in self.binding.fed.values() if not isinstance(s.column.rows, Sparse)]
        pixels = [roles.size(variable) or BATCH_VALUES for variable in roles.pictures]
        widest = max([1, *dense, *pixels, *(roles.size(variable) or 1 for variable in asked)])
        usual = min(max(BATCH_VALUES // widest, 1), BATCH_SAMPLES)
        return recipe, 1 if fixed and not recipe.frames else self.task.batch_size or usual
