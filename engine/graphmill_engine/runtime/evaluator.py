"""Answering a request: bind its values, find or compile its plan, and run that.

A query may rest on guesses about conditions and on the declared shapes. When a run shows either to be wrong, the
request is answered again under a question that says so.
"""

import threading
import weakref
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from graphmill_engine.compiler.plan import Plan, Run
from graphmill_engine.compiler.target import Compilation, Target
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.guesses import VERIFY, WrongGuessError
from graphmill_engine.runtime.computation import Computation, Forms, computation_for
from graphmill_engine.runtime.feeding import Bound, Form
from graphmill_engine.runtime.given import literals_of
from graphmill_engine.runtime.length_groups import Stages, stages_of
from graphmill_engine.runtime.misfits import exact_shapes, explain_misfit
from graphmill_engine.runtime.query import Query, Question
from graphmill_engine.runtime.request import Request, Result
from graphmill_engine.runtime.shortcuts import Shortcuts
from graphmill_engine.runtime.state import bind_state
from graphmill_engine.support.bulk import bulk_work
from graphmill_engine.support.caching import Recent
from graphmill_engine.support.compiling import compiling
from graphmill_engine.support.errors import InputError, ModelError, SizeError

_MOST_QUESTIONS = 64
_MOST_FORMS = 8


@dataclass(eq=False)
class Prepared:
    """A query with its plans, by the forms of the inputs."""

    query: Query
    plans: Recent[Hashable, tuple[Computation, Plan]] = field(default_factory=lambda: Recent(_MOST_FORMS))
    last_right: Question | None = None
    """If the query's guesses were wrong for the last request: the question that had them right."""
    last_forms: list[Form] | None = None
    """Those of the plan that was compiled last."""

    @cached_property
    def stages(self) -> Stages | None:
        """How to run its texts in groups, if it has texts."""
        return stages_of(self.query)


class Evaluator:
    """All that has been compiled for one program."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self._target, self.shortcuts = graph, target, Shortcuts()
        self.plans: weakref.WeakValueDictionary[Hashable, Plan] = weakref.WeakValueDictionary()
        """Those that the questions and shortcuts own, so that two which need the same plan share it."""
        self._prepared: Recent[Question, Prepared] = Recent(_MOST_QUESTIONS)
        self._need_literals: Recent[Question, bool] = Recent(_MOST_QUESTIONS)
        self._compiling = threading.RLock()

    def prepare(self, question: Question) -> Prepared:
        if prepared := self._prepared.get(question):
            return prepared
        with compiling():
            return self._prepared.remember(question, Prepared(Query(self.graph, question)))

    def prepare_like(self, earlier: "Evaluator", question: Question, run: Run) -> None:
        """Compile what another graph's evaluator last compiled for this question, if that carries over."""
        # Shapes are noted by the other graph's variables.
        if question.shapes or not (known := earlier._prepared.get(question)) or known.last_forms is None:  # noqa: SLF001
            return
        prepared = self.prepare(question)
        query = prepared.query
        slots = [slot for slot, _, _ in query.feeds] + ([query.weights] if query.weights else [])
        if len(slots) == len(known.last_forms):
            self.planned(prepared, tuple(zip(slots, known.last_forms, strict=True)), run)

    def prepare_for(self, question: Question, request: Request) -> Prepared:
        """Where an op must know a given value in order to be lowered, each value gets a query of its own."""
        if prepared := self._prepared.get(question):
            return prepared
        if not self._need_literals.get(question):
            try:
                return self.prepare(question)
            except ModelError:
                if not literals_of(self.graph, request.inputs):
                    raise
        prepared = self.prepare(question._replace(literals=literals_of(self.graph, request.inputs)))
        self._need_literals.remember(question, True)
        return prepared

    def planned(self, prepared: Prepared, forms: Forms, run: Run) -> tuple[Computation, Plan]:
        if planned := prepared.plans.get(forms):
            return planned
        with compiling(), bulk_work():
            computation = computation_for(prepared.query, forms)
            prepared.last_forms = [form for _, form in forms]
            return prepared.plans.remember(forms, (computation, self._plan(prepared.query, computation, run)))

    def evaluate(self, first: Prepared, request: Request, run: Run) -> Result:
        """Each run that finds a condition guessed wrong settles one more."""
        if question := first.last_right:
            with suppress(InputError):
                return self._run(self.prepare(question), request, run)
        prepared = first
        while True:
            question = prepared.query.question
            try:
                result = self._run(prepared, request, run)
            except WrongGuessError as wrong:
                if wrong.key in dict(question.outcomes):
                    raise InputError(str(wrong)) from None
                outcomes = question.outcomes | {(wrong.key, wrong.outcome)}
            else:
                first.last_right = question if question.outcomes else None
                return result
            prepared = self.prepare(question._replace(outcomes=outcomes))

    def _run(self, prepared: Prepared, request: Request, run: Run) -> Result:
        query, inputs = prepared.query, request.inputs
        bound: Bound = {}
        forms = tuple(
            [(slot, slot.bind(default if key is None else inputs[key], bound)) for slot, key, default in query.feeds]
        )
        if query.weights and request.gradients:
            forms += ((query.weights, query.weights.bind(request.gradients.weights, bound)),)
        if query.states or request.state:
            bind_state(query, request.state or {}, bound)
        computation, plan = self.planned(prepared, forms, run)
        arguments = [bound[node] for node in computation.parameters]
        try:
            results = self._target.execute(plan, arguments, run)
        except SizeError as error:
            self._verify_guesses(query, forms, bound, run)
            exact = query.question._replace(shapes=exact_shapes(query, bound))
            is_known_case = exact != query.question and self._prepared.get(exact)
            if not is_known_case and (message := explain_misfit(error, query, bound)):
                raise InputError(message) from None
            return self._run(self.prepare(exact), request, run)
        if not (query.states or query.assumptions or query.weights or request.state or query.question.literals):
            keys = {slot.tensor.node: key for slot, key, _ in query.feeds if key is not None}
            if all(bound.get(node) is inputs[key] for node, key in keys.items()):
                self.shortcuts.leave(request, keys, plan, arguments, computation)
        return computation.result(results)

    def _verify_guesses(self, query: Query, forms: Forms, bound: Bound, run: Run) -> None:
        """Sizes are checked first, so they may fail only because a condition on data has been guessed wrong."""
        if guessed := [node for node in query.assumptions if node.op is VERIFY]:
            computation = Computation(guessed, forms)
            plan = self._plan(query, computation, run)
            with suppress(SizeError):
                self._target.execute(plan, [bound[node] for node in computation.parameters], run)

    def _plan(self, query: Query, computation: Computation, run: Run) -> Plan:
        key = (tuple(computation.outputs), query.question.options)
        with compiling(), self._compiling:
            if (plan := self.plans.get(key)) is None:
                compilation = Compilation(query.question.options, run.limits, run.cancellation)
                plan = self.plans[key] = self._target.plan(computation.parameters, computation.outputs, compilation)
        return plan
