"""Steps for conditionals and loops that cost little beyond their bodies.

The array kernels in `core/control.py` take a step for each result and each of its sizes, and their bodies copy what
they only pass on. Here one step gives them all, and a value is copied only if it leaves the plan.
"""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphmill_engine.compiler.body_calls import BodyCall, MakePlan
from graphmill_engine.compiler.loop_bodies import LoopBody, Rewrite
from graphmill_engine.compiler.plan import Launch, Plan, Run, SizeOf, Step, StepInfo, blamed, trim_all
from graphmill_engine.core.calls import RESULT, RESULT_SIZE, require_declared_shape
from graphmill_engine.core.control import BRANCH, REPEAT
from graphmill_engine.core.node import INT64, Array, Node, map_nodes, nodes_in
from graphmill_engine.support.budget import Budget, reserve
from graphmill_engine.support.errors import InputError


def picks_of(order: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each conditional and loop, the nodes that pick its results and their sizes."""
    picks = defaultdict(list)
    for node in order:
        if node.op in (RESULT, RESULT_SIZE) and node.inputs[0].op in (BRANCH, REPEAT):
            picks[node.inputs[0]].append(node)
    return dict(picks)


def reads_of(call: Node, picks: Sequence[Node]) -> tuple[Node, ...]:
    """What its step reads: the call's needs, then the sizes that its results are known to have beforehand."""
    return (*call.needs, *(size for pick in picks for size in nodes_in(pick.shape) if size not in picks))


class _ControlStep(Step):
    """It writes the `picks`. Those among `leaving` are arrays that a caller may keep."""

    fresh = keeps_buffers = True
    backend = "numpy"

    def __init__(
        self, call: Node, picks: Sequence[Node], leaving: Sequence[Node], plans: Sequence[Plan | Step]
    ) -> None:
        self.call, self.plans, self.picks, self.reads = call, plans, picks, reads_of(call, picks)
        # In this order, the step can stand in for a whole plan.
        first = [node for node in leaving if node in picks]
        self.writes = tuple(dict.fromkeys((*first, *picks)))
        self.leaving = {pick["index"] for pick in first if pick.op is RESULT}
        self._places = [(pick["index"], pick.attributes.get("axis")) for pick in self.writes]

    @abstractmethod
    def results(self, run: Run, values: Sequence[Array]) -> dict[int, Array]:
        """By their indices, from the values of `reads`."""

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        return self._launch(run, values)

    def for_sizes(self, size_of: SizeOf) -> tuple[Launch, Sequence[Node]]:
        return self._launch_without_plan, self.reads

    def _launch_without_plan(self, run: Run, values: Sequence[Array]) -> list[Array]:
        """The sizes do not tell how much a body does, so it needs the budget that a plan would have set."""
        with Budget(run.limits, run.cancellation.check if run.cancellation else None):
            return self._launch(run, values)

    def _launch(self, run: Run, values: Sequence[Array]) -> list[Array]:
        if run.timings is not None:
            started, picked = time.perf_counter(), self._launch(run._replace(timings=None), values)
            run.timings.append(replace(self.explain()[0], seconds=time.perf_counter() - started))
            return picked
        try:
            found = self.results(run, values)
        except InputError as error:
            raise blamed(error, self.call.origin) from None
        return [found[at] if axis is None else np.array(found[at].shape[axis], INT64) for at, axis in self._places]

    def explain(self) -> list[StepInfo]:
        name, origin = self.call.op.name, self.call.origin
        own = StepInfo(name, self.backend, (origin,) if origin else (), (name,))
        return [own, *(info for plan in self.plans for info in plan.explain())]

    def trim(self, most: int) -> int:
        return trim_all(self.plans, most)

    @property
    def held_bytes(self) -> int:
        return sum(plan.held_bytes for plan in self.plans)


def _own_copy(array: Array) -> Array:
    reserve(array.nbytes, "a copy of a result")
    return np.array(array, order="C")


class BranchStep(_ControlStep):
    """Its branches compute only the results that are picked."""

    def __init__(
        self, call: Node, picks: Sequence[Node], leaving: Sequence[Node], optimise: Rewrite, make_plan: MakePlan
    ) -> None:
        self._indices = sorted({pick["index"] for pick in picks})
        bodies = call["chosen"], call["otherwise"]
        outputs = [optimise([body.outputs[at] for at in self._indices]) for body in bodies]
        calls = [BodyCall(body.parameters, nodes, make_plan) for body, nodes in zip(bodies, outputs, strict=True)]
        super().__init__(call, picks, leaving, [side.plan for side in calls])
        arguments = slice(1, 1 + call["split"]), slice(1 + call["split"], len(call.inputs))
        self._chosen, self._otherwise = zip(calls, arguments, map(self._to_copy, calls), strict=True)

    def _to_copy(self, side: BodyCall) -> list[int]:
        return [at for at, is_new in zip(self._indices, side.is_new, strict=True) if at in self.leaving and not is_new]

    def results(self, run: Run, values: Sequence[Array]) -> dict[int, Array]:
        side, arguments, to_copy = self._chosen if values[0] else self._otherwise
        found = dict(zip(self._indices, side(values[arguments], run), strict=True))
        for at in to_copy:
            found[at] = _own_copy(found[at])
        return found


class LoopStep(_ControlStep):
    """`before` is run once, and only if there is an iteration: what it computes may fail."""

    def __init__(
        self,
        call: Node,
        picks: Sequence[Node],
        leaving: Sequence[Node],
        body: LoopBody,
        before: BodyCall,
        each: Plan | Step,
    ) -> None:
        super().__init__(call, picks, leaving, [before.plan, each])
        self._before, self._carried = before, body.own[1 + len(call["varying"]) :]
        self._scalars = [at for at, x in enumerate(call["body"].outputs[1:]) if not x.shape]

    @abstractmethod
    def iterate(self, run: Run, most: int, carried: Sequence[Array], unchanging: Sequence[Array]) -> list[Array]:
        """Given the outputs of `before`. It gives the last carried values, then new arrays of the collected ones."""

    def results(self, run: Run, values: Sequence[Array]) -> dict[int, Array]:
        call, known = self.call, dict(zip(self.reads, values, strict=True))
        most, proceed, *operands = values[: len(call.inputs)]
        carried, captured = list(map(np.asarray, operands[: call["carried"]])), operands[call["carried"] :]
        if most > 0 and proceed:
            found = self._run_once_or_more(run, int(most), carried, captured)
        else:
            empty = map_nodes(call["empty"], lambda size: int(known[size]))
            found = [*carried, *(np.empty(shape, dtype) for dtype, shape in empty)]
        for pick in self.picks:  # Each size comes before the results that have it.
            if pick.op is RESULT_SIZE:
                known[pick] = found[pick["index"]].shape[pick["axis"]]
            else:
                require_declared_shape(found[pick["index"]], map_nodes(pick.shape, lambda size: int(known[size])))
        return {at: _own_copy(x) if at < len(carried) and at in self.leaving else x for at, x in enumerate(found)}

    def _run_once_or_more(self, run: Run, most: int, carried: list[Array], captured: Sequence[Array]) -> list[Array]:
        unchanging, given = self._before(captured, run), set(map(id, captured))
        held = sum(x.nbytes for x in unchanging if id(x) not in given)
        reserve(held, "what all of a loop's iterations use")
        # The body has some scalars as vectors.
        carried = [x.reshape(1) if x.ndim < like.rank else x for x, like in zip(carried, self._carried, strict=True)]
        found = self.iterate(run, most, carried, unchanging)
        for at in self._scalars:
            found[at] = found[at].reshape(() if at < len(carried) else -1)
        return found


class HostLoopStep(LoopStep):
    """It runs a plan for each iteration."""

    def __init__(
        self, call: Node, picks: Sequence[Node], leaving: Sequence[Node], body: LoopBody, make_plan: MakePlan
    ) -> None:
        before = BodyCall(body.captured, [*body.captured, *body.hoisted.values()], make_plan)
        self._each = BodyCall([*body.own, *body.captured, *body.hoisted], body.outputs, make_plan)
        self._number_shape = body.own[0].shape
        super().__init__(call, picks, leaving, body, before, self._each.plan)

    def iterate(self, run: Run, most: int, carried: Sequence[Array], unchanging: Sequence[Array]) -> list[Array]:
        def body(number: Array, *arguments: Array) -> Sequence[Array]:
            if run.cancellation:
                run.cancellation.check()
            return self._each([number.reshape(self._number_shape), *arguments], run)

        attributes = {**self.call.attributes, "body": body}
        return list(REPEAT.kernel(np, most, True, *carried, *unchanging, **attributes))
