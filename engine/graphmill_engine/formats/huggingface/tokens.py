"""The nodes that turn text into a folder's tokens, and tokens into text."""

from typing import Any, NamedTuple

from graphmill_engine.core.node import STRING
from graphmill_engine.core.strings import string_array
from graphmill_engine.formats.huggingface.assembly import Assembly
from graphmill_engine.formats.huggingface.files import ModelFiles
from graphmill_engine.graph.variables import Provenance, Variable, set_provenance
from graphmill_engine.ops.attributes import BOOLEAN, COUNT, NUMBER, POSITIVE, choice

TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SENTENCE_CONFIG = "sentence_bert_config.json"
_NO_LIMIT = 10**8
"""A tokeniser without a limit is saved with a huge one."""
_POSITIONS_AFTER_PADDING = ("camembert", "data2vec-text", "longformer", "mpnet", "roberta", "xlm-roberta")
"""The types of model whose first position is the one after the padding token's id."""


class Tokens(NamedTuple):
    ids: Variable
    """A sequence for each text, as `types` is."""
    types: Variable


def tokenize(assembly: Assembly, *, pair: bool = False, most: int | None = None) -> Tokens:
    """From the input `text`, and the optional `text_pair`, to `token_ids`, `token_count` and `truncated`.

    Texts are cut to the model's length, or to `most` tokens if that is less.
    """
    files = assembly.files
    texts = [assembly.input("text", STRING)]
    if pair:
        texts.append(assembly.optional_input("text_pair", string_array([])))
        set_provenance(texts[1:], Provenance(batch_first=True))
    settings = files.settings(_TOKENIZER_CONFIG, optional=True)
    attributes: dict[str, Any] = {
        "tokenizer": files.text(TOKENIZER),
        "maxLength": min(filter(None, (model_length(files), most)), default=None),
        "truncationSide": settings.get("truncation_side", choice("right", "left")),
        "lowerCase": files.settings(_SENTENCE_CONFIG, optional=True).get("do_lower_case", BOOLEAN),
    }
    ids, types, count, truncated = assembly.node_outputs("token_ids", "Tokenize", *texts, **attributes)
    assembly.named("token_count", count)
    assembly.named("truncated", truncated)
    return Tokens(ids, types)


def detokenize(assembly: Assembly, name: str, ids: Variable) -> Variable:
    """The text of each sequence of ids, without special tokens."""
    files = assembly.files
    tidy = files.settings(_TOKENIZER_CONFIG, optional=True).get("clean_up_tokenization_spaces", BOOLEAN)
    return assembly.node(name, "Detokenize", ids, tokenizer=files.text(TOKENIZER), cleanUpSpaces=tidy)


def model_length(files: ModelFiles) -> int | None:
    """The most tokens that the model takes: the least of the limits that its files state."""
    config = files.config
    positions = config.get("max_position_embeddings", NUMBER) or config.get("n_positions", NUMBER)
    if positions and config.values.get("model_type") in _POSITIONS_AFTER_PADDING:
        positions -= config.get("pad_token_id", COUNT, 1) + 1
    stated = files.settings(_SENTENCE_CONFIG, optional=True).get("max_seq_length", POSITIVE)
    stated = stated or files.settings(_TOKENIZER_CONFIG, optional=True).get("model_max_length", NUMBER)
    return min((int(limit) for limit in (positions, stated) if limit and 0 < limit < _NO_LIMIT), default=None)
