"""The nodes around a folder's decoder: the options, the `Generate` node, and the text that it makes.

The decoder is in the graph twice. A plain call of it on the prompt has the file's own inputs and outputs, and the
`Generate` node runs it in a loop on the same weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import result
from graphmill_engine.core.compositions import nonzero
from graphmill_engine.core.elementwise import cast, checked
from graphmill_engine.core.generation import GENERATE
from graphmill_engine.core.indexing import scatter
from graphmill_engine.core.movement import full
from graphmill_engine.core.node import BOOL, FLOAT32, INT64, Node, constant
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.core.token_choice import Rules, Wishes
from graphmill_engine.formats.huggingface.assembly import Assembly
from graphmill_engine.formats.huggingface.decoders import STATES, Decoder, Reading, cache_shape, grows, is_cache
from graphmill_engine.formats.huggingface.files import ModelFiles
from graphmill_engine.formats.huggingface.generation_rules import generation_settings
from graphmill_engine.formats.huggingface.tokens import detokenize
from graphmill_engine.graph.graph import Graph, feeding
from graphmill_engine.graph.lowering import Lowering
from graphmill_engine.graph.variables import Definition, Function, Variable
from graphmill_engine.ops.attributes import NUMBER
from graphmill_engine.ops.declarations import Call
from graphmill_engine.ops.sequences import new_sequence
from graphmill_engine.support.errors import ModelError, UnavailableError

USUAL_NEW_TOKENS = 64
_WITH_PAST = "decoder_with_past_model"


def decoder_part(files: ModelFiles) -> str:
    """The part that reads a prompt. A merged one holds the weights only once."""
    return next((part for part in ("decoder_model_merged", "decoder_model") if files.has_part(part)), "model")


def own_node(assembly: Assembly, name: str, op: str, rule: Callable[..., Node], *operands: Variable) -> Variable:
    """A node of an op that only folders have. As in an ONNX file, its value has no dynamic axes."""

    def lower(lowering: Lowering, function: Function, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [Tensor(rule(*(tensor.node for tensor in tensors)))]

    function = Function(op, name, Definition(lower), name, list(operands))
    function.outputs.append(Variable("output", name, name, owner=function))
    return assembly.add(function.outputs[0])


def generate(
    assembly: Assembly,
    rules: Rules,
    prepared: Mapping[str, Variable],
    *,
    new_tokens: int = USUAL_NEW_TOKENS,
    windows: Sequence[Variable] = (),
) -> Graph:
    """`prepared` has some of the decoder's inputs by name, and at least `input_ids`.

    `windows` may be a sequence and its steps as plain rows. The answers for a sequence's rows are then joined.
    """
    files, part = assembly.files, decoder_part(assembly.files)
    first = assembly.model(part)
    later = assembly.model(_WITH_PAST) if part == "decoder_model" and files.has_part(_WITH_PAST) else first
    outputs = assembly.call(_decoder_operands(assembly, first, prepared), part)
    copies = {variable.uid: variable for variable in feeding(outputs.values())}
    weights = {variable: copies[uid] for variable in first.parameters if (uid := f"{part}/{variable.uid}") in copies}

    top_p = generation_settings(files).get("top_p", NUMBER, 1.0)
    defaults = np.array(new_tokens, INT64), np.array(0, FLOAT32), np.array(top_p, FLOAT32), np.array(0, INT64)
    operands: list[Variable | None] = [
        *map(prepared.get, ("input_ids", "attention_mask", STATES, "encoder_attention_mask")),
        *(windows or (None, None)),
        *map(assembly.optional_input, Wishes._fields, defaults),
        *weights.values(),
    ]
    generation = _Generation(Decoder(first, later, assembly.limits), rules, list(weights))
    own_weights = [variable.value for variable in later.variables if variable.value is not None]
    definition = Definition(generation.lower, weights=own_weights)
    function = Function("Generate", "generated_ids", definition, "generated_ids", operands)
    for name in "generated_ids", "finished":
        function.outputs.append(assembly.add(Variable("output", name, name, owner=function)))
    return assembly.graph([detokenize(assembly, "generated_text", function.outputs[0]), function.outputs[0]])


def _decoder_operands(assembly: Assembly, decoder: Graph, prepared: Mapping[str, Variable]) -> dict[str, Variable]:
    sources = [prepared[name] for name in ("input_ids", STATES) if name in prepared]
    taken = {variable.uid for variable in feeding(prepared.values())}

    def made(variable: Variable) -> Variable:
        name = f"decoder_{variable.uid}" if variable.uid in taken else variable.uid
        op = "EmptyCache" if is_cache(variable) else "DecoderInput"
        return own_node(assembly, name, op, partial(_for_prompt, variable), *sources)

    return {x.uid: prepared.get(x.uid) or made(x) for x in decoder.inputs if x.value is None}


def _for_prompt(variable: Variable, ids: Node, states: Node | None = None) -> Node:
    if not is_cache(variable):
        return Reading(ids, 0, states).value_for(variable)
    # The length counts as free, so that a request can give a cache that is not empty.
    length = sizes.distinct(0, ids if grows(variable) or states is None else states)
    return full(cache_shape(variable, ids.shape[0], length), 0, variable.dtype)


def _mask_of(rows: Node, mask: Tensor | None, batch: Node) -> Node:
    """Which positions of the rows count. There must be as many rows as in `batch`."""
    shape = (batch.shape[0], rows.shape[1])
    found = full(rows.shape[:2], True, BOOL) if mask is None else nonzero(mask.node)
    message = "Expected tokens or states of shape {} with a mask of that shape, but got {} and {}."
    checks = sizes.require_equal((*rows.shape[:2], *found.shape), shape * 2, message, shape, rows.shape, found.shape)
    return checked(found, checks=checks)


@dataclass(eq=False)
class _Generation:
    """What a `Generate` node means. Its last operands stand for the decoder's `weights`."""

    decoder: Decoder
    rules: Rules
    weights: Sequence[Variable]
    _usual: dict[str, Any] = field(default_factory=dict)
    """The bodies for the file's own weights, which every lowering shares."""

    def lower(self, lowering: Lowering, function: Function, operands: Sequence[Any]) -> list[Tensor]:
        ids, mask, states, state_mask, windows, rows, *rest = operands
        options, weights = [x.node for x in rest[: len(Wishes._fields)]], rest[len(Wishes._fields) :]
        pairs = zip(self.weights, weights, strict=True)
        given = {variable: x.node for variable, x in pairs if x.node is not constant(lowering.initial_value(variable))}
        bodies, captured = self._bodies(states and states.node, given)
        prompts = cast(ids.node, INT64)
        context = [states.node, _mask_of(states.node, state_mask, prompts)] if states else []
        operands = [prompts, _mask_of(prompts, mask, prompts), *options, *context, *captured]
        call = GENERATE(*operands, rules=self.rules, attends=bool(context), **bodies)
        lengths, finished = result(call, 1, INT64, prompts.shape[:1]), result(call, 2, BOOL, prompts.shape[:1])
        # If the request gave the rows, they belong to no sequence.
        if windows and rows.node.shape[0] is windows.node.shape[0]:
            packing = windows.sequence.packing
            zeros = full((packing.batch,), 0, INT64)
            lengths = scatter(zeros, packing.owners, lengths)
            finished = ~nonzero(scatter(zeros, packing.owners, cast(~finished, INT64)))
        sequence = new_sequence(Call(lowering, function), lengths)
        return [Tensor(result(call, 0, INT64, (sequence.packing.rows,)), True, sequence), Tensor(finished, True)]

    def _bodies(self, states: Node | None, given: Mapping[Variable, Node]) -> tuple[dict[str, Any], list[Node]]:
        if given and self.decoder.first is not self.decoder.later:
            raise UnavailableError("Generation can take given weights only from a decoder that is one file.")
        if given:
            return self.decoder.bodies(states, given)
        if not self._usual:
            bodies, _ = self.decoder.bodies(states, {})
            (count,) = bodies["first"].outputs[0].shape
            if (largest := max(self.rules.named_tokens(), default=0)) >= count:
                raise ModelError(f"The settings for generation name the token {largest}, but the model has {count}.")
            self._usual = bodies
        return self._usual, []
