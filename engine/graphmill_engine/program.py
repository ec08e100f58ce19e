"""A graph made ready for one device."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from graphmill_engine.backends import open_backend
from graphmill_engine.backends.plan import Plan, Run, StepInfo
from graphmill_engine.backends.reference import Compilation
from graphmill_engine.caching import Recent
from graphmill_engine.errors import InputError, listing
from graphmill_engine.feeding import Bound, Form
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable
from graphmill_engine.limits import Cancellation, Limits
from graphmill_engine.query import Query, Question, Target
from graphmill_engine.request import Gradients, Options, Request, Result
from graphmill_engine.shortcuts import Shortcuts

_REMEMBERED = 64
"""How many different questions, and plans, a program keeps."""


class _Prepared:
    """A query with its plans, by the forms of the inputs."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.feeds = list(zip(query.slots, query.sources(), query.required, strict=True))
        self.plans: dict[tuple[Form, ...], tuple[Target, Plan]] = {}
        self.shortcuts = Shortcuts()


class Program:
    """Evaluates one graph on one device. It is safe to share between threads.

    A plan is compiled the first time that a set of outputs is asked for; a new batch size or length reuses it.
    """

    def __init__(self, graph: Graph, device: str, threads: int | None, options: Options, limits: Limits) -> None:
        self.graph, self.device, self.options, self.limits = graph, device, options, limits
        self._backend = open_backend(device, threads)
        self._uninterrupted = Run(limits)
        self._prepared: Recent[tuple[Any, ...], _Prepared] = Recent(_REMEMBERED)
        self._plans: Recent[tuple[Any, ...], Plan] = Recent(_REMEMBERED)
        self._shortcuts: Recent[Hashable, Shortcuts] = Recent(_REMEMBERED)
        """Those of `_prepared`, under keys that `run` can make quickly."""
        self._compiling = threading.RLock()
        self._state: dict[str, dict[str, Any]] = {}
        self._stateful = threading.Lock()

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, *, options: Options | None = None
    ) -> dict[str, Any]:
        """The values of `outputs`, or of the graph's own, by the strings that asked for them.

        As in CNTK, random nodes move on and Assign takes effect from one call to the next.
        """
        asked = (*inputs, outputs if outputs is None else _strings(outputs), options)
        shortcuts = self._shortcuts.get(asked)
        if shortcuts and (shortcut := shortcuts.find(inputs)) and (keys := shortcut.target.plain_keys):
            results = shortcut(inputs, self._uninterrupted)
            return dict(zip(keys, results))  # noqa: B905 (a keyword would cost a tenth of this call)
        request = Request(inputs, outputs, options=options)
        prepared = self._prepare(request)
        self._shortcuts.remember(asked, prepared.shortcuts)
        return self._continue(prepared, request).outputs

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
        return self._continue(self._prepare(request), request).gradients

    def evaluate(self, request: Request, *, threads: int | None = None) -> Result:
        """Outputs, reductions and gradients in one run. It uses and changes no state but the request's own.

        `threads` lowers the program's number of threads for this run.
        """
        return self._evaluate(self._prepare(request), request, Run(self.limits, request.cancellation, threads))

    def prepare(self, outputs: Sequence[str] | None = None) -> None:
        """Compile the plan for these outputs now, rather than on their first run."""
        self._usual_plan(outputs)

    def explain(self, outputs: Sequence[str] | None = None) -> list[StepInfo]:
        """The steps that compute these outputs, each with its `op` and `backend`."""
        return self._usual_plan(outputs).explain()

    def profile(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[StepInfo]:
        """Run once, and give the steps with the `seconds` that each took."""
        request, timings = Request(inputs, outputs), list[StepInfo]()
        self._evaluate(self._prepare(request), request, Run(self.limits, timings=timings))
        return timings

    def accepts_plain_batch(self, variable: Variable) -> bool:
        """Whether the graph's own outputs leave this input's sequence axis alone, if it has one."""
        query = Query(self.graph, Question((), None, (), None, (), False, self.options))
        axis = query.lowering.inputs[variable].sequence
        return axis is None or not query.acts_along(axis)

    @property
    def memory(self) -> int:
        """The bytes that it holds between runs: weights, their prepared forms, and buffers."""
        weights = sum(variable.value.nbytes for variable in self.graph.variables if variable.value is not None)
        return weights + self._backend.memory + sum(plan.held_bytes for plan in list(self._plans.values()))

    def _usual_plan(self, outputs: Sequence[str] | None) -> Plan:
        query = Query(self.graph, Question((), _strings(outputs), (), None, (), False, self.options))
        forms = [Form(variable.sparse, plain=False) for variable in query.required]
        return self._plan(query.target(forms), self.options, None)

    def _continue(self, prepared: _Prepared, request: Request) -> Result:
        """With the state that the last call left."""
        if not prepared.query.states:
            return self._evaluate(prepared, request, self._uninterrupted)
        with self._stateful:
            request.state = self._state
            result = self._evaluate(prepared, request, self._uninterrupted)
            for kind, values in result.state.items():
                self._state.setdefault(kind, {}).update({key: value.copy() for key, value in values.items()})
        return result

    def _prepare(self, request: Request) -> _Prepared:
        wanted = request.gradients
        # A plain tuple with the fields of a Question, since this runs for every request.
        key: Any = (
            tuple(request.inputs),
            None if request.outputs is None else _strings(request.outputs),
            tuple(request.reductions),
            *((wanted.of, _strings(wanted.wrt), wanted.weights is not None) if wanted else (None, (), False)),
            request.options,
            request.state is not None and "recurrent" in request.state,
        )
        if (prepared := self._prepared.get(key)) is None:
            question = Question._make(key)._replace(options=request.options or self.options)
            prepared = _Prepared(Query(self.graph, question))
            self._prepared.remember(key, prepared)
        return prepared

    def _evaluate(self, prepared: _Prepared, request: Request, run: Run) -> Result:
        query, inputs = prepared.query, request.inputs
        has_only_inputs = not (query.weights or query.states or request.state)
        if has_only_inputs and run.timings is None and (shortcut := prepared.shortcuts.find(inputs)):
            if run.cancellation:
                run.cancellation.check()
            return shortcut.target.result(shortcut(inputs, run))
        bound: Bound = {}
        forms = tuple(
            [slot.bind(inputs[key] if key is not None else given.value, bound) for slot, key, given in prepared.feeds]
        )
        if query.weights and request.gradients:
            forms += (query.weights.bind(request.gradients.weights, bound),)
        if query.states or request.state:
            self._bind_state(query, request.state or {}, bound)
        if (planned := prepared.plans.get(forms)) is None:
            target = query.target(forms)
            planned = prepared.plans[forms] = target, self._plan(target, query.question.options, run.cancellation)
        target, plan = planned
        arguments = [bound[node] for node in target.parameters]
        results = self._backend.execute(plan, arguments, run)
        if has_only_inputs:
            keys = {slot.tensor.node: key for slot, key, _ in prepared.feeds if key is not None}
            if all(bound.get(node) is inputs[key] for node, key in keys.items()):
                prepared.shortcuts.leave(inputs, keys, plan, arguments, target)
        return target.result(results)

    def _bind_state(self, query: Query, given: Mapping[str, Mapping[str, Any]], bound: Bound) -> None:
        # An op that is a recurrence by itself keeps its state in variables that are not the graph's.
        hidden = {state.variable.uid: state.variable for state in query.lowering.states}
        find = self.graph.find
        values = {
            (kind, hidden.get(text) or find(text)): value for kind in given for text, value in given[kind].items()
        }
        known = {(state.kind, state.variable) for state in query.lowering.states}
        for kind, variable in values:
            if (kind, variable) not in known and given is not self._state:
                holders = listing(self.graph.key(holder) for other, holder in known if other == kind)
                raise InputError(f"{variable.label!r} has no state of the kind {kind!r}. These have: {holders}.")
        for state, slot in query.states.items():
            if state.kind == "recurrent" and given["recurrent"] and (state.kind, state.variable) not in values:
                raise InputError(
                    f"The recurrent state lacks {self.graph.key(state.variable)!r}. Pass back all that the chunk "
                    "before returned, and ask for the same outputs in every chunk."
                )
            slot.bind(values.get((state.kind, state.variable), state.initial), bound)

    def _plan(self, target: Target, options: Options, cancellation: Cancellation | None) -> Plan:
        key = (tuple(target.outputs), options)
        with self._compiling:
            if (plan := self._plans.get(key)) is None:
                compilation = Compilation(options, self.limits, cancellation)
                plan = self._backend.plan(target.parameters, target.outputs, compilation)
                self._plans.remember(key, plan)
        return plan


def _strings(texts: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if texts is None else (texts,) if isinstance(texts, str) else tuple(texts)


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
