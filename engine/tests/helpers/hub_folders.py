"""Tiny Hugging Face folders."""

import json

import onnx
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
WORDS = [*SPECIAL, "a", "the", "cat", "dog", "sat", "ran", "on", "mat", "##s", ".", "猫", "кот"]
"""A token's id is its place here."""


def tokenizer(marks=True):
    """Like BERT's. Without `marks`, it adds no special tokens."""
    made = Tokenizer(models.WordPiece({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    made.decoder = decoders.WordPiece(cleanup=False)
    made.add_special_tokens(SPECIAL)
    if marks:
        made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return made


def write_folder(path, files):
    """Each file is an ONNX model, a tokeniser, bytes, or a value for JSON. One that is None is left out."""
    for name, content in files.items():
        if content is None:
            continue
        if isinstance(content, onnx.ModelProto):
            content = content.SerializeToString()
        elif not isinstance(content, bytes):
            content = (content.to_str() if isinstance(content, Tokenizer) else json.dumps(content)).encode()
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path
