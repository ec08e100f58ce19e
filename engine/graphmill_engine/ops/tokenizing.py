"""Between text and tokens, by the `tokenizers` library."""

import json
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core.blocks import spans
from graphmill_engine.core.calls import host, host_call, result
from graphmill_engine.core.elementwise import cast
from graphmill_engine.core.node import BOOL, INT64, STRING, Array, Node, show_shape
from graphmill_engine.core.sequences import check_lengths
from graphmill_engine.core.strings import STRING_OVERHEAD, string_array, text_of
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import BOOLEAN, OBJECT, POSITIVE, REQUIRED, TEXT, Attribute, choice, either
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.operands import outside_loops, packing_of
from graphmill_engine.ops.sequences import new_sequence
from graphmill_engine.support.budget import checkpoint, require_room, reserve
from graphmill_engine.support.errors import GraphmillError, InputError, ModelError, UnsupportedError

_TOKENIZER = Attribute("tokenizer", either(TEXT, OBJECT), REQUIRED, "The content of a `tokenizer.json`.")
_TEXTS_PER_CHECKPOINT = 32
_BYTES_PER_CHARACTER = 256
"""What the library may need while it works on a text."""
_CHARACTERS_PER_TOKEN = 8
"""More than most text has. A longer text than this allows for is shortened before it is tokenised."""
_SPARE_TOKENS = 128
"""Cutting a text changes the tokens of its last word, so that must lie well beyond those that are kept."""
_TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@contextmanager
def _failing_as(kind: type[GraphmillError], problem: str) -> Iterator[None]:
    """The library raises plain exceptions, and reports its own faults with one that is no `Exception`."""
    try:
        yield
    except BaseException as error:
        if type(error) not in (Exception, TypeError) and type(error).__name__ != "PanicException":
            raise
        raise kind(f"{problem}: {str(error)[:300]}") from None


class Tokenizer:
    """It never changes once it is made, so threads share it."""

    def __init__(self, definition: str, most: int | None, side: str) -> None:
        try:
            import tokenizers
        except ImportError:
            raise UnsupportedError("Text needs the extra 'text': pip install 'graphmill[text]'.") from None
        with _failing_as(ModelError, "The content of 'tokenizer.json' cannot be read"):
            self._library = tokenizers.Tokenizer.from_str(definition)
        self._most, self._side = most, side
        self._library.no_padding()
        self._library.no_truncation()
        if most and most <= (special := self._library.num_special_tokens_to_add(True)):
            raise ModelError(f"Expected room for more than the {special} special tokens, but the most is {most}.")
        if most:
            self._library.enable_truncation(most, direction=side)

    def encode(self, texts: Sequence[Sequence[str]], special: bool) -> list[Any]:
        """Each entry is one text or a pair."""
        with _failing_as(InputError, "The text cannot be tokenised"):
            entries = [tuple(map(self._shortened, entry)) for entry in texts]
            require_room(sum(map(len, chain(*entries))) * _BYTES_PER_CHARACTER, "the tokens of some texts")
            return self._encode([entry if len(entry) > 1 else entry[0] for entry in entries], special)

    def decode(self, ids: list[int], special: bool) -> str:
        with _failing_as(InputError, "The tokens cannot be decoded"):
            return str(self._library.decode(ids, skip_special_tokens=not special))

    def _encode(self, entries: list[Any], special: bool) -> list[Any]:
        # Unlike `encode`, this lets go of the GIL.
        return list(self._library.encode_batch(entries, add_special_tokens=special))

    def _shortened(self, text: str) -> str:
        """A part that still has more tokens than are kept, so that a book costs no more than a page."""
        if self._most is None:
            return text
        size = (self._most + _SPARE_TOKENS) * _CHARACTERS_PER_TOKEN
        while 2 * size < len(text):
            checkpoint()
            require_room(size * _BYTES_PER_CHARACTER, "the tokens of a long text")
            part = text[:size] if self._side == "right" else text[-size:]
            (found,) = self._encode([part], False)
            if sum(map(len, found.overflowing)) >= _SPARE_TOKENS:
                return part
            size *= 4
        return text


_IN_USE: weakref.WeakValueDictionary[Hashable, Tokenizer] = weakref.WeakValueDictionary()
"""Every lowering of a graph gets the same one, which its nodes keep alive."""
_MAKING = threading.Lock()


def _tokenizer_of(call: Call) -> Tokenizer:
    definition = call["tokenizer"]
    if isinstance(definition, Mapping):
        definition = json.dumps(definition, default=repr)
    key = definition, call["maxLength"], call["truncationSide"] or "right"
    with _MAKING:
        return _IN_USE.get(key) or _IN_USE.setdefault(key, Tokenizer(*key))


@per_sequence
def find_tokens(*columns: Array, tokenizer: Tokenizer, special: bool, lower: bool) -> tuple[Array, ...]:
    """The ids and types of all the texts' tokens; and for each text their number, and whether some were left out."""
    texts, *pairs = columns
    if pairs and len(pairs[0]) not in (0, len(texts)):
        raise InputError(f"Expected a second text for each of the {len(texts)} texts, but got {len(pairs[0])}.")
    reserve(len(texts) * 2 * INT64.itemsize, "the numbers of tokens")
    counts, truncated = np.zeros(len(texts), INT64), np.zeros(len(texts), BOOL)
    ids, types = [np.zeros(0, INT64)], [np.zeros(0, INT64)]
    for span in spans(len(texts), _TEXTS_PER_CHECKPOINT):
        cells = zip(*(column[span] for column in columns if len(column)), strict=True)
        entries = [[text_of(cell).lower() if lower else text_of(cell) for cell in entry] for entry in cells]
        found = tokenizer.encode(entries, special)
        counts[span], truncated[span] = list(map(len, found)), [bool(each.overflowing) for each in found]
        reserve(4 * int(counts[span].sum()) * INT64.itemsize, "the tokens")
        ids.append(np.fromiter(chain.from_iterable(each.ids for each in found), INT64))
        types.append(np.fromiter(chain.from_iterable(each.type_ids for each in found), INT64))
    return np.concatenate(ids), np.concatenate(types), counts, truncated


def one_string_each(x: Tensor, what: str) -> Node:
    if x.node.dtype != STRING or x.node.rank != 1 or x.sequence:
        got = f"{x.node.dtype} with the axes {list(x.dynamic_axes)} and the shape {show_shape(x.sample_shape)}"
        raise ModelError(f"Expected {what} as one string for each entry of the batch, but got {got}.")
    return x.node


def token_numbers(x: Tensor) -> Node:
    outside_loops(x)
    packing_of(x)
    if x.sample_shape or x.node.dtype.kind not in "iu":
        raise ModelError(f"Expected one integer for each token, but got {x.node.dtype} {show_shape(x.sample_shape)}.")
    return cast(x.node, INT64)


@declare(
    "Tokenize",
    "text pair?",
    "Each text's tokens, as a sequence of ids and one of types; their number; and whether any were cut off.",
    _TOKENIZER,
    Attribute(
        "maxLength", POSITIVE, None, "The most tokens, special ones included. A pair's longer text is cut first."
    ),
    Attribute("truncationSide", choice("right", "left"), "right", "The end of a long text that is cut off."),
    Attribute("addSpecialTokens", BOOLEAN, True, "Whether to add those that mark the start and the end."),
    Attribute("lowerCase", BOOLEAN, False, "Whether to make all letters small first."),
    outputs="ids types count truncated",
)
def _tokenize(call: Call, text: Tensor, pair: Tensor | None = None) -> list[Tensor]:
    columns = [one_string_each(x, "text") for x in (text, pair) if x]
    tokenizer, batch = _tokenizer_of(call), text.node.shape
    found = host_call(
        find_tokens, *columns, tokenizer=tokenizer, special=call["addSpecialTokens"], lower=call["lowerCase"]
    )
    counts = result(found, 2, INT64, batch)
    sequence = new_sequence(call, counts)
    ids, types = (Tensor(result(found, index, INT64, (sequence.packing.rows,)), True, sequence) for index in (0, 1))
    return [ids, types, Tensor(counts, batched=True), Tensor(result(found, 3, BOOL, batch), batched=True)]


@per_sequence
def join_tokens(ids: Array, lengths: Array, *, tokenizer: Tokenizer, special: bool, tidy: bool) -> Array:
    check_lengths(lengths, len(ids))
    if ids.size and not 0 <= ids.min() <= ids.max() < 2**32:
        raise InputError(f"Expected the ids of tokens, but got numbers from {ids.min()} to {ids.max()}.")
    texts = []
    for start, end in pairwise([0, *lengths.cumsum().tolist()]):
        checkpoint()
        require_room((end - start) * _BYTES_PER_CHARACTER, "the text of some tokens")
        text = tokenizer.decode(ids[start:end].tolist(), special)
        for spaced in _TIDIED if tidy else ():
            text = text.replace(spaced, spaced.strip())
        reserve(len(text) + STRING_OVERHEAD, "the text of the tokens")
        texts.append(text)
    return string_array(texts)


@declare(
    "Detokenize",
    "ids",
    "The text of each sequence of token ids.",
    _TOKENIZER,
    Attribute("keepSpecialTokens", BOOLEAN, False, "Whether those that mark the start, the end and so on are written."),
    Attribute(
        "cleanUpSpaces", BOOLEAN, False, "Whether to drop the space before punctuation and English contractions."
    ),
)
def _detokenize(call: Call, ids: Tensor) -> Tensor:
    numbers, packing = token_numbers(ids), packing_of(ids)
    settings = {"tokenizer": _tokenizer_of(call), "special": call["keepSpecialTokens"], "tidy": call["cleanUpSpaces"]}
    return Tensor(host(join_tokens, STRING, (packing.batch,), numbers, packing.lengths, **settings), batched=True)
