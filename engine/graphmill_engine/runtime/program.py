"""A graph made ready for one device: the methods that users call, and the state that their calls carry on."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from graphmill_engine.compiler.plan import Plan, Run, StepInfo
from graphmill_engine.graph.graph import Graph, weight_bytes
from graphmill_engine.graph.variables import Variable
from graphmill_engine.runtime.evaluator import Evaluator
from graphmill_engine.runtime.feeding import Form
from graphmill_engine.runtime.length_groups import GPU_COSTS, HOST_COSTS
from graphmill_engine.runtime.query import Query, Question, question_of
from graphmill_engine.runtime.request import Gradients, Request, Result, as_strings, asked_of
from graphmill_engine.runtime.state import KeptState
from graphmill_engine.support.errors import RankError
from graphmill_engine.support.limits import Limits
from graphmill_engine.support.options import Options
from graphmill_engine.targets.opening import open_target


class Program:
    """Evaluates one graph on one device. It is safe to share between threads.

    A plan is compiled the first time that a set of outputs is asked for; a new batch size or length reuses it.
    """

    def __init__(self, graph: Graph, device: str, threads: int | None, options: Options, limits: Limits) -> None:
        self.graph, self.device, self.options, self.limits = graph, device, options, limits
        self._target = open_target(device, threads)
        self._evaluator = Evaluator(graph, self._target)
        self._shortcuts = self._evaluator.shortcuts
        self._uninterrupted = Run(limits)
        self._weight_bytes = weight_bytes(graph)
        self._state, self._stateful = KeptState(), threading.Lock()

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, *, options: Options | None = None
    ) -> dict[str, Any]:
        """The values of `outputs`, or of the graph's own, by the strings that asked for them.

        `inputs` may also name nodes, parameters and constants, whose place the values take for this call. An output's
        name may have the wildcards `*` and `?`.

        As in CNTK, random nodes move on and Assign takes effect from one call to the next.
        """
        asked = (outputs if outputs is None else as_strings(outputs), options)
        if (shortcut := self._shortcuts.find(asked, inputs)) and (keys := shortcut.computation.plain_keys):
            results = shortcut(inputs, self._uninterrupted)
            return dict(zip(keys, results))  # noqa: B905 (a keyword would cost a tenth of this call)
        return self._answer(Request(inputs, outputs, options=options), self._uninterrupted, continues=True).outputs

    def gradients(
        self,
        inputs: Mapping[str, Any],
        of: str,
        wrt: Sequence[str],
        weights: Any = None,
        *,
        options: Options | None = None,
    ) -> dict[str, Any]:
        """The gradient of `sum(of * weights)` for each variable in `wrt`. The weights default to ones."""
        request = Request(inputs, (), gradients=Gradients(of, wrt, weights=weights), options=options)
        return self._answer(request, self._uninterrupted, continues=True).gradients

    def evaluate(self, request: Request, *, threads: int | None = None) -> Result:
        """Outputs, reductions and gradients in one run. It uses and changes no state but the request's own.

        `threads` lowers the program's number of threads for this run.
        """
        if not request.profile:
            return self._answer(request, Run(self.limits, request.cancellation, threads))
        timings: list[StepInfo] = []
        result = self._answer(request, Run(self.limits, request.cancellation, threads, timings))
        result.profile = timings
        return result

    def prepare(self, outputs: Sequence[str] | None = None, *, options: Options | None = None) -> None:
        """Compile the plan for these outputs now, rather than on their first run."""
        with suppress(RankError):
            question = Question(options or self.options, outputs=as_strings(outputs))
            stages = self._evaluator.prepare(question).stages
            for part in (stages.first, stages.model, stages.last) if stages else (question,):
                self._usual_plan(part)

    def explain(self, outputs: Sequence[str] | None = None) -> list[StepInfo]:
        """The steps that compute these outputs, each with its `op` and `backend`."""
        return self._usual_plan(Question(self.options, outputs=as_strings(outputs))).explain()

    def profile(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[StepInfo]:
        """Run once, and give the steps with the `seconds` that each took."""
        timings: list[StepInfo] = []
        self._answer(Request(inputs, outputs), Run(self.limits, timings=timings))
        return timings

    def accepts_plain_batch(self, variable: Variable) -> bool:
        """Whether the graph's own outputs leave this input's sequence axis alone, if it has one."""
        query = Query(self.graph, Question(self.options))
        axis = query.lowering.inputs[variable].sequence
        return axis is None or not query.acts_along(axis)

    @property
    def memory(self) -> int:
        """The bytes that it holds between runs: weights, their prepared forms, and buffers."""
        plans = [plan for reference in self._evaluator.plans.valuerefs() if (plan := reference())]
        return self._weight_bytes + self._target.memory + sum(plan.held_bytes for plan in plans)

    def _usual_plan(self, question: Question) -> Plan:
        prepared = self._evaluator.prepare(question)
        inputs = zip(prepared.query.slots, prepared.query.required, strict=True)
        forms = tuple((slot, Form(variable.sparse, plain=False)) for slot, variable in inputs)
        return self._evaluator.planned(prepared, forms, self._uninterrupted)[1]

    def _answer(self, request: Request, run: Run, continues: bool = False) -> Result:
        """With `continues`, it starts from the state that the last such call left."""
        if run.timings is None and (shortcut := self._shortcuts.find(asked_of(request), request.inputs)):
            if run.cancellation:
                run.cancellation.check()
            return shortcut.computation.result(shortcut(request.inputs, run))
        prepared = self._evaluator.prepare_for(question_of(request, self.graph, self.options), request)
        if stages := prepared.stages:
            costs = GPU_COSTS if self.device.startswith("cuda") else HOST_COSTS
            return stages.answer(request, costs, lambda stage: self._answer(stage, run))
        if not (continues and prepared.query.states):
            return self._evaluator.evaluate(prepared, request, run)
        with self._stateful:
            request.state = self._state
            result = self._evaluator.evaluate(prepared, request, run)
            for kind, values in result.state.items():
                if kind == "assigned" and prepared.query.given:
                    continue  # No later call may see a given value.
                self._state.setdefault(kind, {}).update({key: value.copy() for key, value in values.items()})
        return result


def prepare_like(program: Program, earlier: Program, question: Question) -> None:
    """Compile ahead for a question that the program of an earlier version has answered."""
    program._evaluator.prepare_like(earlier._evaluator, question, Run(program.limits))  # noqa: SLF001


def compile(
    graph: Graph,
    device: str = "cpu",
    threads: int | None = None,
    *,
    options: Options | None = None,
    limits: Limits | None = None,
) -> Program:
    """A program for "cpu" (compiled kernels), "numpy" (the plain reference) or "cuda:N".

    `threads` defaults to the cores that this process may use.
    """
    return Program(graph, device, threads, options or Options(), limits or Limits())
