"""Tiny Hugging Face folders."""

import io
import json

import numpy as np
import onnx
from PIL import Image
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from onnx_models import normal, parse, run_peer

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


MOST_TOKENS = 12


def text_model(classes=0, after="last_hidden_state = Identity(states)"):
    """One layer of attention. With `classes`, it classifies by the first token."""
    output = f"float[batch, {classes}] logits" if classes else "float[batch, length, 4] last_hidden_state"
    return parse(
        f"""(int64[batch, length] input_ids, int64[batch, length] attention_mask, int64[batch, length] token_type_ids)
        => ({output}) <int64[1] one = {{1}}, int64 zero = {{0}}, float low = {{-10000}}> {{
            words = Gather(table, input_ids)
            kinds = Gather(types, token_type_ids)
            x = Add(words, kinds)
            keys = Transpose<perm = [0, 2, 1]>(x)
            products = MatMul(x, keys)
            mask = Unsqueeze(attention_mask, one)
            kept = Cast<to = 9>(mask)
            masked = Where(kept, products, low)
            shares = Softmax(masked)
            states = MatMul(shares, x)
            {"first = Gather<axis = 1>(states, zero)  logits = MatMul(first, head)" if classes else after}
        }}""",
        table=normal(len(WORDS), 4) / 2,
        types=normal(2, 4) / 2,
        head=normal(4, max(classes, 1)),
    )


def text_folder(path, classes=0, config=None, **files):
    settings = {"max_position_embeddings": MOST_TOKENS, "pad_token_id": 0}
    if classes:
        names = {str(index): f"class {index}" for index in range(classes)}
        settings |= {"architectures": ["BertForSequenceClassification"], "id2label": names}
    usual = {"config.json": settings | (config or {}), "tokenizer.json": tokenizer(), "model.onnx": text_model(classes)}
    return write_folder(path, usual | files)


def answer_alone(text, pair=None, classes=0):
    """What ONNX Runtime makes of one text's tokens, without the batch axis."""
    cutting = tokenizer()
    cutting.enable_truncation(MOST_TOKENS)
    found = cutting.encode(text, pair)
    feeds = {"input_ids": found.ids, "attention_mask": found.attention_mask, "token_type_ids": found.type_ids}
    return run_peer(text_model(classes), {name: np.int64([row]) for name, row in feeds.items()})[0][0]


def embedding_alone(text):
    mean = answer_alone(text).mean(0)
    return mean / np.linalg.norm(mean)


def picture_model():
    """Its logits are the means of red, green and blue."""
    return parse(
        """(float[batch, 3, height, width] pixel_values) => (float[batch, 3] logits) {
            means = GlobalAveragePool(pixel_values)
            logits = Flatten(means)
        }"""
    )


def picture_folder(path, **processor):
    config = {"architectures": ["ViTForImageClassification"], "id2label": {"0": "red", "1": "green", "2": "blue"}}
    settings = {"image_processor_type": "ViTImageProcessor", "size": 4} | processor
    return write_folder(
        path, {"config.json": config, "preprocessor_config.json": settings, "model.onnx": picture_model()}
    )


def file_bytes(picture, kind="PNG", **options):
    """`picture` is an image, or the name of a colour."""
    file = io.BytesIO()
    (Image.new("RGB", (8, 6), picture) if isinstance(picture, str) else picture).save(file, kind, **options)
    return file.getvalue()
