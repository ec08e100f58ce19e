"""The models that answer with text: decoders, and decoders of an encoder that reads text, pictures or sound."""

from dataclasses import replace

from graphmill_engine.core.movement import full
from graphmill_engine.core.node import INT64
from graphmill_engine.formats.huggingface.assembly import Assembly
from graphmill_engine.formats.huggingface.decoders import STATES, is_cache
from graphmill_engine.formats.huggingface.generating import decoder_part, generate, own_node
from graphmill_engine.formats.huggingface.generation_rules import read_rules, start_token
from graphmill_engine.formats.huggingface.pictures import prepare_picture
from graphmill_engine.formats.huggingface.tokens import tokenize
from graphmill_engine.formats.huggingface.whisper import build_whisper
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable
from graphmill_engine.support.errors import UnsupportedError, listing

_ENCODER = "encoder_model"
_CAUSAL = ("ForCausalLM", "LMHeadModel")


def build_generator(assembly: Assembly) -> Graph | None:
    files, part = assembly.files, decoder_part(assembly.files)
    if files.has_part(_ENCODER):
        if part == "model":
            files.onnx_file("decoder_model")  # Says what is missing.
        return (
            build_whisper(assembly) if files.config.values.get("model_type") == "whisper" else _with_encoder(assembly)
        )
    model = assembly.model(part)
    is_causal = files.architecture.endswith(_CAUSAL) or part != "model" or any(map(is_cache, model.inputs))
    if not is_causal or "logits" not in model.output_keys or "input_ids" not in map(model.key, model.inputs):
        return None
    return generate(
        assembly, read_rules(files), _padded_tokens(assembly, "input_ids", "attention_mask", "position_ids")
    )


def _padded_tokens(assembly: Assembly, *names: str) -> dict[str, Variable]:
    padded = assembly.node_outputs("padded", "PadTokens", tokenize(assembly).ids)
    by_name = dict(zip(("input_ids", "attention_mask", "token_type_ids", "position_ids"), padded, strict=True))
    return {name: assembly.named(name, by_name[name]) for name in names}


def _with_encoder(assembly: Assembly) -> Graph:
    inputs = sorted(variable.uid for variable in assembly.model(_ENCODER).inputs if variable.value is None)
    if inputs == ["pixel_values"]:
        operands = {"pixel_values": prepare_picture(assembly)}
    elif inputs == ["attention_mask", "input_ids"]:
        operands = _padded_tokens(assembly, *inputs)
    else:
        raise UnsupportedError(
            f"Expected an encoder of text or pictures, or Whisper's, but it takes {listing(inputs)}."
        )
    states, *_ = assembly.call(operands, _ENCODER).values()
    start = start_token(assembly.files)
    ids = own_node(assembly, "decoder_input_ids", "StartTokens", lambda x: full((x.shape[0], 1), start, INT64), states)
    prepared = {"input_ids": ids, STATES: states}
    if "attention_mask" in operands:
        prepared["encoder_attention_mask"] = operands["attention_mask"]
    return generate(assembly, replace(read_rules(assembly.files), start=start), prepared)
