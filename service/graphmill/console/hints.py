"""What the page cannot tell from a model's description: which strings are pictures, and where the words are."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import graphmill_engine as gm

_FILE_KINDS = {"DecodePicture": "picture", "ImageDecoder": "picture", "DecodeAudio": "sound"}
_RENAMING = ("NoOp", "Identity", "Call", "CallOperand", "Cast")
_LOOKING_UP = ("Gather", "DequantizeLinear")
_BEFORE_PROBABILITIES = ("Softmax", "Sigmoid", "Cast")


def hints(graph: gm.Graph) -> dict[str, Any]:
    """Variables are given by their keys, and whatever the graph lacks is None."""
    first = {function.op: function for function in reversed(graph.functions)}
    decoding, padding, labelling = (first.get(op) for op in ("DecodePicture", "PadTokens", "TopLabels"))
    embedded = _embedded(graph, padding.outputs[:1] if padding else _integer_inputs(graph)[:1])
    scores = labelling.operands[0] if labelling else None
    return {
        "files": list(_file_inputs(graph).items()),
        "pixels": graph.key(decoding.outputs[0]) if decoding else None,
        "tokens": graph.key(padding.outputs[0]) if padding and "Tokenize" in first else None,
        "mask": graph.key(padding.outputs[1]) if padding else None,
        "embedded": graph.key(embedded) if embedded else None,
        "logits": graph.key(_logits(scores)) if scores else None,
        "labels": list(labelling.attributes["labels"]) if labelling else None,
    }


def words(graph: gm.Graph, ids: Iterable[int]) -> list[str]:
    """The text of each token, by the graph's first tokeniser."""
    tokenizing = next((function for function in graph.functions if function.op == "Tokenize"), None)
    if tokenizing is None:
        raise gm.InputError("The model has no tokeniser.")
    import tokenizers  # The graph has loaded, so this is installed.

    definition = tokenizing.attributes["tokenizer"]
    text = json.dumps(definition, default=dict) if isinstance(definition, Mapping) else definition
    decoded: list[str] = tokenizers.Tokenizer.from_str(text).decode_batch([[each] for each in ids], False)
    return decoded


def _file_inputs(graph: gm.Graph) -> dict[str, str]:
    kinds = {}
    for function in graph.functions:
        if function.op in _FILE_KINDS and (operand := function.operands[0]):
            kinds[graph.key(_before(operand, _RENAMING))] = _FILE_KINDS[function.op]
    return kinds


def _logits(probabilities: gm.Variable) -> gm.Variable:
    """A probability close to 1 has hardly any gradient, but the score that it came from does."""
    return _before(probabilities, _BEFORE_PROBABILITIES)


def _before(variable: gm.Variable, ops: tuple[str, ...]) -> gm.Variable:
    while (owner := variable.owner) and owner.op in ops and owner.operands[0]:
        variable = owner.operands[0]
    return variable


def _integer_inputs(graph: gm.Graph) -> list[gm.Variable]:
    return [variable for variable in graph.inputs if "int" in str(variable.dtype)]


def _embedded(graph: gm.Graph, ids: Iterable[gm.Variable]) -> gm.Variable | None:
    """The vectors that are looked up for the tokens. Ids have no gradient, so these stand for the words."""
    carrying = set(ids)
    for function in graph.functions:
        if function.op in (*_RENAMING, "Reshape", *_LOOKING_UP) and not carrying.isdisjoint(function.operands):
            result = function.outputs[0]
            if function.op in _LOOKING_UP and "float" in str(result.dtype):
                return result
            carrying.add(result)
    return None
