"""ONNX's `Loop` and `Scan` as native code, if no shape changes and all that does change has a kernel.

The body's kernels lie between two rows of control. A carried value has two buffers, which the iterations write in
turn, and a collected one goes straight to its place. One native call does a **stretch** of iterations, which bounds the
memory that is set aside for a loop that may end at any time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphmill_engine.compiler.body_calls import BodyCall, MakePlan
from graphmill_engine.compiler.control_steps import LoopStep
from graphmill_engine.compiler.forms import buffer_of, with_own_buffers
from graphmill_engine.compiler.loop_bodies import LoopBody, changing_with
from graphmill_engine.compiler.plan import Run, bytes_of, holds_a_size
from graphmill_engine.compiler.schedule import Schedule
from graphmill_engine.compiler.target import CompiledTarget
from graphmill_engine.core import sizes
from graphmill_engine.core.footprint import check_shape
from graphmill_engine.core.node import BOOL, INT64, PLACEHOLDER, Array, Node, map_nodes, placeholder
from graphmill_engine.core.walk import in_order, substitute
from graphmill_engine.support.budget import checkpoint, require_room, reserve, room
from graphmill_engine.targets.cpu.frame import Argument, KernelFunction, Source
from graphmill_engine.targets.cpu.ir import Type, Value
from graphmill_engine.targets.cpu.rows import Row
from graphmill_engine.targets.cpu.segment import Segment

_FIRST_STRETCH, _GROWTH, _LONGEST_STRETCH = 32, 8, 1 << 16
_STRETCH_POINTS = 1 << 32
_STRETCH_BYTES = 1 << 20
"""What a stretch may set aside for collected values, unless the number of iterations is known."""


def native_schedule(target: CompiledTarget, body: LoopBody) -> tuple[Schedule, list[Node], list[Node]] | None:
    """The body's schedule, its outputs in buffers of their own, and the sizes and checks that must come before it.

    None if an iteration needs the host.
    """
    outputs = with_own_buffers(body.outputs, target.has_kernel)
    changing = changing_with(body.own, outputs)
    if any(not changing.isdisjoint(node.needs[len(node.inputs) :]) for node in changing):
        return None

    def is_inside(node: Node) -> bool:
        return node in changing or not holds_a_size(node)

    schedule = target.schedule(outputs, lambda node: is_inside(node) and target.has_kernel(node))
    schedule.order = in_order(outputs, is_inside, schedule.needs)
    for node in schedule.order:
        if not (node in schedule.kernels or node.is_constant or node.op is PLACEHOLDER or buffer_of(node) is not node):
            return None
    if not all(x.is_constant or (buffer_of(x) in schedule.kernels) for x in outputs):
        return None
    scalars = [need for node in schedule.order for need in schedule.needs(node) if not is_inside(need)]
    return schedule, outputs, scalars


class Iterations:
    """The rows of a loop, and the buffers through which the host gives it a stretch to do.

    `outputs` are the body's: whether to proceed, the carried values, then the collected ones. Each has its own buffer.
    """

    def __init__(self, own: Sequence[Node], outputs: Sequence[Node], body: Sequence[Row]) -> None:
        self.number, *self._carried = own
        self._outputs = list(map(buffer_of, outputs))
        self.first, self.count = placeholder(INT64, (1,)), sizes.symbol()
        alike = ([placeholder(x.dtype, x.shape) for x in self._carried] for _ in range(3))
        self.initials, self._even, self._odd = alike
        self.proceed = placeholder(BOOL, ())
        self.collected = [placeholder(x.dtype, (self.count, *x.shape)) for x in outputs[len(own) :]]
        self.writes = [self.number, self.proceed, *self._even, *self._odd, *self.collected]
        self.own = {Argument("buffer", node) for node in (*self._carried, *self._outputs)}
        self.spaces = [row.space for row in body]
        inner = [
            replace(
                row,
                writes={node: shape for node, shape in row.writes.items() if node not in self._outputs},
                space=(*row.space, self.count),
            )
            for row in body
        ]
        enter, advance = self._write_control(entering=True), self._write_control(entering=False)
        self.rows = [
            Row(enter.text, enter.arguments, None, {node: node.shape for node in self.writes}, jump=1),
            *inner,
            Row(advance.text, advance.arguments, None, jump=-len(inner)),
        ]

    def _write_control(self, *, entering: bool) -> Source:
        """It points the body's buffers at the next iteration's memory, and returns 1 to make the runner jump back."""
        function = KernelFunction()
        buffer, first = function.buffer, function.field(function.buffer(self.first), 0)

        def assign(node: Node, address: Value) -> None:
            function.set_field(function.frame, function.slot(Argument("buffer", node)), address)

        number = first if entering else function.field(buffer(self.number), 0) + 1
        function.set_field(buffer(self.number), 0, number)
        done = number - first
        if entering:  # No kernel writes a flag that is constant.
            function.store(buffer(self.proceed), function.constant(1, Type("i8")))
        else:
            function.return_if(done.compare("eq", function.size(self.count)))
            function.return_if(function.load(Type("i8"), buffer(self.proceed)).compare("eq", 0))
        proceed, *outputs = self._outputs
        assign(proceed, buffer(self.proceed))
        is_even = (done & 1).compare("eq", 0)
        for at, parameter in enumerate(self._carried):
            even, odd = buffer(self._even[at]), buffer(self._odd[at])
            assign(parameter, buffer(self.initials[at]) if entering else function.select(is_even, odd, even))
            assign(outputs[at], function.select(is_even, even, odd))
        for output, whole in zip(outputs[len(self._carried) :], self.collected, strict=True):
            assign(output, buffer(whole) + done * math.prod(map(function.size, whole.shape[1:])) * whole.dtype.itemsize)
        return function.source(int(not entering))


class NativeLoopStep(LoopStep):
    """The segment has the rows of `iterations`. `scalars` are the sizes and checks that must come before it."""

    backend = "cpu"

    def __init__(
        self,
        call: Node,
        picks: Sequence[Node],
        leaving: Sequence[Node],
        body: LoopBody,
        iterations: Iterations,
        segment: Segment,
        scalars: Sequence[Node],
        make_plan: MakePlan,
    ) -> None:
        own = {iterations.first, iterations.count, *iterations.initials}
        self._given = [node for node in dict.fromkeys((*scalars, *segment.reads)) if node not in own]
        self._iterations, self._segment = iterations, segment
        self._is_counted = body.outputs[0].is_constant
        before = BodyCall(body.captured, substitute(self._given, body.hoisted), make_plan)
        super().__init__(call, picks, leaving, body, before, segment)

    def iterate(self, run: Run, most: int, carried: Sequence[Array], unchanging: Sequence[Array]) -> list[Array]:
        loop, segment = self._iterations, self._segment
        known = dict(zip(self._given, unchanging, strict=True)) | {loop.count: 1}

        def size_of(size: Node) -> int:
            return int(known[size])

        points = sum(math.prod(filter(None, map_nodes(space, size_of))) for space in loop.spaces)
        collected_bytes = sum(bytes_of(node, size_of) for node in loop.collected)
        carried_bytes = sum(value.nbytes for value in carried)
        longest = min(_LONGEST_STRETCH, _STRETCH_POINTS // points)
        if not self._is_counted:
            longest = min(longest, min(_STRETCH_BYTES, room() // 16) // max(collected_bytes, 1))
        first, wanted, proceed = 0, most if self._is_counted else _FIRST_STRETCH, True
        stretches: list[list[Array]] = []
        while proceed and first < most:
            checkpoint()
            known[loop.first], known[loop.count] = np.array([first], INT64), max(min(wanted, longest, most - first), 1)
            known.update(zip(loop.initials, carried, strict=True))
            reserve(known[loop.count] * collected_bytes, "what a loop has collected")
            # Two buffers for each value, and those of the stretch before. The run counts the initial values.
            require_room((4 if first else 2) * carried_bytes + segment.scratch_bytes(size_of), "a loop's values")
            number, proceed, *found = segment(run, *[known[node] for node in segment.reads])
            done, count = number.item() - first, len(carried)
            carried = found[:count] if done % 2 else found[count : 2 * count]
            stretches += [[whole[:done] for whole in found[2 * count :]]] if loop.collected else []
            first, wanted = first + done, done * _GROWTH
        if len(stretches) == 1:
            return [*carried, *stretches[0]]
        reserve(first * collected_bytes, "what a loop has collected")
        for node in loop.collected:
            check_shape((first, *map_nodes(node.shape[1:], size_of)))
        return [*carried, *map(np.concatenate, zip(*stretches, strict=True))]
