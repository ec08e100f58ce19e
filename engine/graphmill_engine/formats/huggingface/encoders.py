"""The models that answer in one pass: encoders and classifiers, of text or of pictures."""

from dataclasses import replace

from graphmill_engine.formats.huggingface.assembly import Assembly
from graphmill_engine.formats.huggingface.embeddings import STATES, pool, with_length_one
from graphmill_engine.formats.huggingface.files import CONFIG, ModelFiles
from graphmill_engine.formats.huggingface.pictures import prepare_picture
from graphmill_engine.formats.huggingface.tokens import tokenize
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable
from graphmill_engine.ops.attributes import INTEGER, OBJECT
from graphmill_engine.support.errors import ModelError

_PADDED = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
"""In the order of the outputs of `PadTokens`."""
_SEE_PADDING = ("big_bird", "canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "xlnet", "yoso")
"""The types of model in which padding reaches the answer despite the mask, by a convolution for instance."""
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")


def build_encoder(assembly: Assembly) -> Graph | None:
    files, model = assembly.files, assembly.model()
    inputs = {variable.uid: variable for variable in model.inputs if variable.value is None}
    reads_text, reads_pictures = "input_ids" in inputs, "pixel_values" in inputs
    if not reads_text and not reads_pictures:
        return None
    classifies = "logits" in model.output_keys and files.architecture.endswith(_CLASSIFIERS)
    embeds = not classifies and not reads_pictures and any(name in model.output_keys for name in STATES)

    prepared = _padded_tokens(assembly, inputs["input_ids"], pair=not embeds) if reads_text else {}
    if reads_pictures:
        prepared["pixel_values"] = prepare_picture(assembly)
    # Any other input stays one.
    operands = {name: prepared.get(name) or assembly.add(replace(inputs[name], owner=None)) for name in inputs}
    per_text = {"ignoresPadding": "attention_mask" in inputs and _ignores_padding(files)}
    outputs = assembly.call(operands, unnamed=["logits"] if classifies else [])

    if embeds:
        pooled = assembly.node("pooled", "PerText", pool(assembly, outputs, prepared["attention_mask"]), **per_text)
        return assembly.graph([with_length_one(assembly, pooled)])
    if classifies:
        op, attributes = ("PerText", per_text) if reads_text else ("NoOp", {})
        return assembly.graph(_best_labels(assembly, assembly.node("logits", op, outputs["logits"], **attributes)))
    return assembly.graph(list(outputs.values()))


def _padded_tokens(assembly: Assembly, declared: Variable, *, pair: bool) -> dict[str, Variable]:
    length = declared.shape[-1] if declared.shape else None
    tokens = tokenize(assembly, pair=pair, most=length)
    pad_id = max(assembly.files.config.get("pad_token_id", INTEGER, 0), 0)
    # A single text's tokens all have type 0, so giving `token_ids` is enough.
    padded = assembly.node_outputs("padded", "PadTokens", *tokens[: 1 + pair], padId=pad_id, length=length)
    return {name: assembly.named(name, variable) for name, variable in zip(_PADDED, padded, strict=True)}


def _ignores_padding(files: ModelFiles) -> bool:
    """A classifier on a decoder finds its last token by the padding's id, so it needs one."""
    values = files.config.values
    lacks_padding = values.get("pad_token_id") is None and files.architecture.endswith(_CLASSIFIERS)
    return values.get("model_type") not in _SEE_PADDING and not lacks_padding


def _best_labels(assembly: Assembly, logits: Variable) -> list[Variable]:
    """`labels` and `scores`, by way of the `probabilities` of all the classes."""
    config, shape = assembly.files.config, assembly.model().find("logits").shape
    if shape is None or len(shape) != 2 or not (count := shape[1]):
        raise ModelError(f"Expected a classifier's 'logits' to have the shape [batch, classes], but got {shape}.")
    names = config.get("id2label", OBJECT) or {str(index): f"LABEL_{index}" for index in range(count)}
    if names.keys() != set(map(str, range(count))):
        raise ModelError(f"The file {CONFIG!r}: Expected 'id2label' to name the model's classes 0 to {count - 1}.")
    separate = count == 1 or config.values.get("problem_type") == "multi_label_classification"
    widened = assembly.node("logits/float32", "Cast", logits, newDataType="float32")
    probabilities = assembly.node("probabilities", "Sigmoid" if separate else "Softmax", widened)
    labels = [str(names[str(index)]) for index in range(count)]
    best = assembly.node_outputs("best", "TopLabels", probabilities, labels=labels)
    return [assembly.named(name, variable) for name, variable in zip(("labels", "scores"), best, strict=True)]
