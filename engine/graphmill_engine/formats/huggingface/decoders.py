"""A decoder as optimum exports it, lowered to the two bodies of a GENERATE: one for the prompt, one for each token.

The file takes the cache as `past_key_values.*`, and gives it back one row longer as `present.*`. Here the past is a
slice of a buffer with room, and the join of past and new rows becomes a write into that buffer.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import Body, enclose
from graphmill_engine.core.elementwise import cast, checked
from graphmill_engine.core.generation import WRITE_ROWS
from graphmill_engine.core.movement import CONCATENATE, SLICE, full, iota, replace, reshape, slice_axis
from graphmill_engine.core.node import FLOAT32, INT64, Node, Shape, Size, as_node, constant, placeholder, show_shape
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.core.walk import in_order, rebuild
from graphmill_engine.graph.graph import Graph, components_of
from graphmill_engine.graph.guesses import Guesses
from graphmill_engine.graph.lowering import Lowering, Mode
from graphmill_engine.graph.variables import Variable
from graphmill_engine.passes.last_position import last_position
from graphmill_engine.support.errors import ModelError, UnsupportedError
from graphmill_engine.support.limits import Limits

PAST, PRESENT, STATES = "past_key_values", "present", "encoder_hidden_states"


def is_cache(variable: Variable) -> bool:
    return variable.uid.startswith(PAST + ".")


def grows(cache: Variable) -> bool:
    """What a decoder keeps of its encoder's states stays as it is."""
    return ".encoder." not in cache.uid


def length_axis(cache: Variable) -> int:
    free = [axis for axis, size in enumerate(cache.shape or ()) if size is None and axis]
    if len(free) != 1:
        shape = "none" if cache.shape is None else show_shape(cache.shape)
        raise UnsupportedError(
            f"Expected a batch and one free length in the shape of {cache.uid!r}, but it is {shape}."
        )
    return free[0]


def cache_shape(cache: Variable, batch: Size, length: Size) -> Shape:
    return replace(replace(cache.shape or (), length_axis(cache), length), 0, batch)


def _present(cache: Variable) -> str:
    return PRESENT + cache.uid.removeprefix(PAST)


@dataclass(frozen=True)
class Reading:
    """Some tokens for a decoder to read, after `before` others. It has no padding."""

    ids: Node
    before: Size
    states: Node | None

    def value_for(self, variable: Variable) -> Node:
        """For any of the decoder's inputs. A cache is empty."""
        batch, count = self.ids.shape
        if is_cache(variable):
            return full(cache_shape(variable, batch, 0), 0, variable.dtype)
        positions = iota(size=count) + as_node(self.before)
        values = {
            "input_ids": self.ids,
            "attention_mask": full((batch, self.before + count), 1, INT64),
            "position_ids": reshape(positions, (1, count)) + full((batch, 1), 0, INT64),
            "cache_position": positions,
            "use_cache_branch": constant([self.before != 0]),
            "num_logits_to_keep": constant(0, INT64),
        }
        if self.states is not None:
            values |= {STATES: self.states, "encoder_attention_mask": full(self.states.shape[:2], 1, INT64)}
        if variable.uid not in values:
            raise UnsupportedError(f"The decoder has the input {variable.uid!r}, and generation has no value for it.")
        return cast(values[variable.uid], variable.dtype)


@dataclass(frozen=True)
class Decoder:
    """`first` reads a prompt. `later` reads a token and the cache, and may be the same model."""

    first: Graph
    later: Graph
    limits: Limits

    @property
    def growing(self) -> list[Variable]:
        return [variable for variable in self.later.inputs if is_cache(variable) and grows(variable)]

    @property
    def steady(self) -> list[Variable]:
        return [variable for variable in self.later.inputs if is_cache(variable) and not grows(variable)]

    def bodies(self, states: Node | None, weights: Mapping[Variable, Node]) -> tuple[dict[str, Any], list[Node]]:
        """The attributes for a GENERATE over such encoder's states, and what it captures of these given weights."""
        context: list[Node] = []
        if states is not None:
            if states.rank != 3 or not isinstance(width := states.shape[2], int):
                raise ModelError(f"Expected states of shape [batch, length, width], not {show_shape(states.shape)}.")
            length = sizes.symbol()
            context = [placeholder(states.dtype, (1, length, width)), length]
        first, captured = self._closed(*self._for_prompt(context, weights), context, weights)
        step = self._closed(*self._for_token(context, weights), context, weights)[0] if self.growing else None
        return {"first": first, "step": step, "axes": list(map(length_axis, self.growing))}, captured

    def _closed(
        self, own: Sequence[Node], outputs: Sequence[Node], context: Sequence[Node], weights: Mapping[Variable, Node]
    ) -> tuple[Body, list[Node]]:
        given = list(weights.values())  # As outputs too, so that both bodies capture the same, in the same order.
        body, captured = enclose([*own, *context], given, [*given, *outputs])
        return Body(body.parameters, body.outputs[len(given) :]), captured

    def _for_prompt(self, context: Sequence[Node], weights: Mapping[Variable, Node]) -> tuple[list[Node], list[Node]]:
        count = sizes.symbol()
        reading = Reading(placeholder(INT64, (1, count)), 0, context[0] if context else None)
        output = self._lowered(self.first, reading, weights)
        caches = [_shaped(output(_present(cache)), cache, count) for cache in self.growing]
        caches += [_shaped(output(_present(cache)), cache, _length_of(context)) for cache in self.steady]
        logits = last_position(_logits(output), 1, set(in_order(caches)))
        return [reading.ids, count], [_as_vector(logits), *caches]

    def _for_token(self, context: Sequence[Node], weights: Mapping[Variable, Node]) -> tuple[list[Node], list[Node]]:
        used, room = sizes.symbol(), sizes.symbol()
        reading = Reading(placeholder(INT64, (1, 1)), used, context[0] if context else None)
        buffers = {cache: placeholder(cache.dtype, cache_shape(cache, 1, room)) for cache in self.growing}
        pasts = {cache: slice_axis(buffer, length_axis(cache), 0, used) for cache, buffer in buffers.items()}
        steady = {cache: placeholder(cache.dtype, cache_shape(cache, 1, _length_of(context))) for cache in self.steady}
        output = self._lowered(self.later, reading, {**weights, **pasts, **steady})
        in_place: dict[Node, Node] = {}
        unread = []
        for cache, buffer in buffers.items():
            present, axis = output(_present(cache)), length_axis(cache)
            if present.op is CONCATENATE and present["axis"] == axis and present.inputs[:-1] == (pasts[cache],):
                rows = _shaped(present.inputs[-1], cache, 1)
                in_place[present] = slice_axis(WRITE_ROWS(buffer, rows, axis=axis, start=used), axis, 0, used + 1)
            else:
                # The model makes its copy, and the new row is kept from that. An element of it keeps the write alive.
                rows = slice_axis(_shaped(present, cache, used + 1), axis, used, 1)
                ones = (1,) * buffer.rank
                written = WRITE_ROWS(buffer, rows, axis=axis, start=used)
                unread.append(SLICE(written, starts=(0,) * buffer.rank, steps=ones, shape=ones))
        outputs = _replacing([_as_vector(_logits(output)), *unread], in_place)
        return [reading.ids, used, room, *buffers.values(), *steady.values()], outputs

    def _lowered(self, model: Graph, reading: Reading, given: Mapping[Variable, Node]) -> Callable[[str], Node]:
        """Gives the model's outputs by name."""
        guesses = Guesses()
        needed = [variable for variable in model.inputs if variable not in given and variable.value is None]

        def attempt() -> Lowering:
            lowering = Lowering(Mode(), self.limits, model.functions, guesses)
            for variable, node in {**given, **{variable: reading.value_for(variable) for variable in needed}}.items():
                lowering.bind(variable, Tensor(node))
            lowering.lower(components_of(model))
            return lowering

        lowering = guesses.search(attempt)
        outputs = {variable.uid: variable for variable in model.outputs}
        assumed = [check for checks in lowering.assumptions.values() for check in checks]

        def output(name: str) -> Node:
            if name not in outputs:
                raise ModelError(f"The decoder has no output {name!r}, which generation needs.")
            return checked(lowering.tensor(outputs[name]).node, checks=assumed if name == "logits" else ())

        return output


def _length_of(context: Sequence[Node]) -> Size:
    if not context:
        raise ModelError("The decoder keeps a cache of an encoder's states, but the folder has no encoder.")
    return context[0].shape[1]


def _shaped(value: Node, cache: Variable, length: Size) -> Node:
    """Native code trusts the shapes of the caches, so each is checked."""
    shape = cache_shape(cache, 1, length)
    message = "Expected the decoder to give a cache of shape {}, but got {}."
    checks = sizes.require_equal(value.shape, shape, message, shape, value.shape)
    return cast(reshape(checked(value, checks=checks), shape), cache.dtype)


def _logits(output: Callable[[str], Node]) -> Node:
    if (logits := output("logits")).rank != 3 or not isinstance(logits.shape[2], int):
        raise ModelError(f"Expected logits of shape [batch, length, tokens], but got {show_shape(logits.shape)}.")
    return logits


def _as_vector(logits: Node) -> Node:
    return cast(reshape(logits, logits.shape[2:]), FLOAT32)


def _replacing(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """As `substitute`, where a replacement is itself built on nodes that are replaced."""
    done: dict[Node, Node] = {}
    for node in in_order(outputs, needs=lambda node: (replacements[node],) if node in replacements else node.needs):
        done[node] = done[replacements[node]] if node in replacements else rebuild(node, done)
    return [done[output] for output in outputs]
