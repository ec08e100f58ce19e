"""From a text encoder's states to one vector of length 1, pooled as sentence-transformers would."""

from collections.abc import Mapping

from graphmill_engine.formats.huggingface.assembly import Assembly
from graphmill_engine.formats.huggingface.files import ModelFiles
from graphmill_engine.formats.huggingface.settings import Settings, parse_json
from graphmill_engine.graph.variables import Variable
from graphmill_engine.ops.attributes import BOOLEAN, choice, list_of
from graphmill_engine.support.errors import ModelError, UnsupportedError, listing

_POOLED = "sentence_embedding"
STATES = (_POOLED, "last_hidden_state", "token_embeddings")
"""An encoder has one of these outputs."""
_MODULES = "modules.json"
_POOLING = "1_Pooling/config.json"
_MODES = (
    ("cls", "pooling_mode_cls_token", "first"),
    ("max", "pooling_mode_max_tokens", "max"),
    ("mean", "pooling_mode_mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", "meanSqrtLength"),
    ("weightedmean", "pooling_mode_weightedmean_tokens", "weightedMean"),
    ("lasttoken", "pooling_mode_lasttoken", "last"),
)
"""Each one's name in newer files, its switch in older ones, and our name. Several are joined in this order."""
_WITHOUT_EFFECT = ("word_embedding_dimension", "embedding_dimension", "include_prompt")


def pool(assembly: Assembly, outputs: Mapping[str, Variable], mask: Variable) -> Variable:
    if _POOLED in outputs:  # The export has every module in it.
        return outputs[_POOLED]
    _check_modules(assembly.files)
    states = next(outputs[name] for name in STATES if name in outputs)
    modes = _modes(assembly.files.settings(_POOLING, optional=True))
    parts = [assembly.node(f"pooled/{mode}", "PoolTokens", states, mask, mode=mode) for mode in modes]
    return parts[0] if len(parts) == 1 else assembly.node("pooled/all", "Splice", *parts, axis=-1)


def with_length_one(assembly: Assembly, pooled: Variable) -> Variable:
    x = assembly.node("embedding/float32", "Cast", pooled, newDataType="float32")
    squares = assembly.node("embedding/squares", "ElementTimes", x, x)
    total = assembly.node("embedding/total", "ReduceElements", squares, reductionOpName="Sum", axis=-1)
    positive = assembly.node("embedding/positive", "Plus", total, assembly.constant("embedding/least", 1e-24))
    return assembly.node("embedding", "ElementDivide", x, assembly.node("embedding/length", "Sqrt", positive))


def _modes(settings: Settings) -> list[str]:
    settings.refuse_others({"pooling_mode", *_WITHOUT_EFFECT, *(switch for _, switch, _ in _MODES)})
    by_name = {name: mode for name, _, mode in _MODES}
    if names := settings.get("pooling_mode", list_of(choice(*by_name))):
        return [by_name[name] for name in dict.fromkeys(names)]
    modes = [mode for _, switch, mode in _MODES if settings.get(switch, BOOLEAN, mode == "mean")]
    if not modes:
        raise ModelError(f"The file {_POOLING!r} turns every mode of pooling off.")
    return modes


def _check_modules(files: ModelFiles) -> None:
    """Any other module, such as a dense layer, has weights that are not in the ONNX file."""
    modules = parse_json(_MODULES, files.text(_MODULES)) if _MODULES in files.names else []
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise ModelError(f"Expected a list of objects in the file {_MODULES!r}.")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if others := [kind for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")]:
        raise UnsupportedError(
            f"The file {_MODULES!r} lists {listing(others)}, which the ONNX file lacks. "
            "Export the whole model with `optimum-cli export onnx --library-name sentence_transformers`."
        )
    if "Pooling" in kinds:
        files.text(_POOLING)  # Without it, the mean would be a guess.
