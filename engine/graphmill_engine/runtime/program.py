"""A graph made ready for one device."""

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from graphmill_engine.compiler.plan import Plan, Run, StepInfo
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.guesses import VERIFY, WrongGuessError
from graphmill_engine.graph.variables import Variable
from graphmill_engine.runtime.feeding import Bound, Form, Slot
from graphmill_engine.runtime.misfits import exact_shapes, explain_misfit
from graphmill_engine.runtime.query import Query, Question, Target, as_strings, question_of
from graphmill_engine.runtime.request import Gradients, Request, Result
from graphmill_engine.runtime.shortcuts import Shortcuts
from graphmill_engine.support.caching import Recent
from graphmill_engine.support.errors import InputError, RankError, SizeError, listing
from graphmill_engine.support.limits import Cancellation, Limits
from graphmill_engine.support.options import Options
from graphmill_engine.targets.opening import open_backend

_MOST_QUESTIONS = 64
_MOST_FORMS = 8


class _Prepared:
    """A query with its plans, by the forms of the inputs."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.plans: Recent[Hashable, tuple[Target, Plan]] = Recent(_MOST_FORMS)
        self.last_right: Question | None = None
        """If the query's guesses were wrong for the last request: the question that had them right."""

    @cached_property
    def feeds(self) -> list[tuple[Slot, str | None, Variable]]:
        return list(zip(self.query.slots, self.query.sources(), self.query.required, strict=True))


class Program:
    """Evaluates one graph on one device. It is safe to share between threads.

    A plan is compiled the first time that a set of outputs is asked for; a new batch size or length reuses it.
    """

    def __init__(self, graph: Graph, device: str, threads: int | None, options: Options, limits: Limits) -> None:
        self.graph, self.device, self.options, self.limits = graph, device, options, limits
        self._backend = open_backend(device, threads)
        self._uninterrupted = Run(limits)
        self._prepared: Recent[Question, _Prepared] = Recent(_MOST_QUESTIONS)
        self._shortcuts = Shortcuts()
        self._plans: weakref.WeakValueDictionary[Hashable, Plan] = weakref.WeakValueDictionary()
        """Those that the questions and shortcuts own, so that two which need the same plan share it."""
        self._compiling = threading.RLock()
        self._state: dict[str, dict[str, Any]] = {}
        self._stateful = threading.Lock()

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, *, options: Options | None = None
    ) -> dict[str, Any]:
        """The values of `outputs`, or of the graph's own, by the strings that asked for them.

        As in CNTK, random nodes move on and Assign takes effect from one call to the next.
        """
        asked = (outputs if outputs is None else as_strings(outputs), options)
        if (shortcut := self._shortcuts.find(asked, inputs)) and (keys := shortcut.target.plain_keys):
            results = shortcut(inputs, self._uninterrupted)
            return dict(zip(keys, results))  # noqa: B905 (a keyword would cost a tenth of this call)
        return self._continue(Request(inputs, outputs, options=options)).outputs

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
        return self._continue(request).gradients

    def evaluate(self, request: Request, *, threads: int | None = None) -> Result:
        """Outputs, reductions and gradients in one run. It uses and changes no state but the request's own.

        `threads` lowers the program's number of threads for this run.
        """
        return self._answer(request, Run(self.limits, request.cancellation, threads))

    def prepare(self, outputs: Sequence[str] | None = None) -> None:
        """Compile the plan for these outputs now, rather than on their first run."""
        with suppress(RankError):
            self._usual_plan(outputs)

    def explain(self, outputs: Sequence[str] | None = None) -> list[StepInfo]:
        """The steps that compute these outputs, each with its `op` and `backend`."""
        return self._usual_plan(outputs).explain()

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
        weights = sum(variable.value.nbytes for variable in self.graph.variables if variable.value is not None)
        plans = [plan for reference in self._plans.valuerefs() if (plan := reference())]
        return weights + self._backend.memory + sum(plan.held_bytes for plan in plans)

    def _usual_plan(self, outputs: Sequence[str] | None) -> Plan:
        prepared = self._prepare(Question(self.options, outputs=as_strings(outputs)))
        forms = tuple(Form(variable.sparse, plain=False) for variable in prepared.query.required)
        return self._planned(prepared, forms, None)[1]

    def _continue(self, request: Request) -> Result:
        """With the state that the last call left."""
        if self._shortcuts.find(_asked(request), request.inputs) or not self._prepare_for(request).query.states:
            return self._answer(request, self._uninterrupted)
        with self._stateful:
            request.state = self._state
            result = self._answer(request, self._uninterrupted)
            for kind, values in result.state.items():
                self._state.setdefault(kind, {}).update({key: value.copy() for key, value in values.items()})
        return result

    def _answer(self, request: Request, run: Run) -> Result:
        if run.timings is None and (shortcut := self._shortcuts.find(_asked(request), request.inputs)):
            if run.cancellation:
                run.cancellation.check()
            return shortcut.target.result(shortcut(request.inputs, run))
        prepared = self._prepare_for(request)
        if prepared.query.assumptions:
            return self._evaluate_until_right(prepared, request, run)
        return self._evaluate(prepared, request, run)

    def _prepare_for(self, request: Request) -> _Prepared:
        return self._prepare(question_of(request, self.graph, self.options))

    def _prepare(self, question: Question) -> _Prepared:
        return self._prepared.get(question) or self._prepared.remember(question, _Prepared(Query(self.graph, question)))

    def _evaluate_until_right(self, first: _Prepared, request: Request, run: Run) -> Result:
        """For a query that may have guessed a condition wrong. Each run that finds so settles one more."""
        if question := first.last_right:
            with suppress(InputError):
                return self._evaluate(self._prepare(question), request, run)
        question = first.query.question
        while True:
            try:
                result = self._evaluate(self._prepare(question), request, run)
            except WrongGuessError as wrong:
                if wrong.key in dict(question.outcomes):
                    raise InputError(str(wrong)) from None
                question = question._replace(outcomes=question.outcomes | {(wrong.key, wrong.outcome)})
            else:
                first.last_right = question if question.outcomes else None
                return result

    def _evaluate(self, prepared: _Prepared, request: Request, run: Run) -> Result:
        query, inputs = prepared.query, request.inputs
        bound: Bound = {}
        forms = tuple(
            [slot.bind(inputs[key] if key is not None else given.value, bound) for slot, key, given in prepared.feeds]
        )
        if query.weights and request.gradients:
            forms += (query.weights.bind(request.gradients.weights, bound),)
        if query.states or request.state:
            self._bind_state(query, request.state or {}, bound)
        target, plan = self._planned(prepared, forms, run.cancellation)
        arguments = [bound[node] for node in target.parameters]
        try:
            results = self._backend.execute(plan, arguments, run)
        except SizeError as error:
            self._verify_guesses(query, forms, bound, run)
            exact = query.question._replace(shapes=exact_shapes(query, bound))
            is_known_case = exact != query.question and self._prepared.get(exact)
            if not is_known_case and (message := explain_misfit(error, query, bound)):
                raise InputError(message) from None
            return self._evaluate(self._prepare(exact), request, run)
        if not (query.states or query.assumptions):
            keys = {slot.tensor.node: key for slot, key, _ in prepared.feeds if key is not None}
            if all(bound.get(node) is inputs[key] for node, key in keys.items()):
                self._shortcuts.leave(_asked(request), inputs, keys, plan, arguments, target)
        return target.result(results)

    def _verify_guesses(self, query: Query, forms: Sequence[Form], bound: Bound, run: Run) -> None:
        """Sizes are checked first, so they may fail only because a condition on data has been guessed wrong."""
        if guessed := [node for node in query.assumptions if node.op is VERIFY]:
            target = query.target_of(guessed, [], forms)
            plan = self._plan(target, query.question.options, run.cancellation)
            with suppress(SizeError):
                self._backend.execute(plan, [bound[node] for node in target.parameters], run)

    def _planned(
        self, prepared: _Prepared, forms: tuple[Form, ...], cancellation: Cancellation | None
    ) -> tuple[Target, Plan]:
        if planned := prepared.plans.get(forms):
            return planned
        target = prepared.query.target(forms)
        plan = self._plan(target, prepared.query.question.options, cancellation)
        return prepared.plans.remember(forms, (target, plan))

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
                plan = self._plans[key] = self._backend.plan(target.parameters, target.outputs, compilation)
        return plan


def _asked(request: Request) -> Hashable:
    """What a request must share with another, besides its inputs' shapes, to take its shortcut. None if it cannot."""
    wanted, usual = request.gradients, (as_strings(request.outputs), request.options)
    if request.state or (wanted and wanted.weights is not None):
        return None
    if not (wanted or request.reductions):
        return usual
    return *usual, tuple(request.reductions), wanted and (wanted.of, as_strings(wanted.wrt))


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
