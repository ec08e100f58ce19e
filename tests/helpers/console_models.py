"""Tiny classifiers whose answers and gradients are known, as folders, for the console's tests."""

import numpy as np
from onnx import numpy_helper, parser

from hub_folders import WORDS, tokenizer, write_folder

SIDE = 16
PICTURE_LABELS = ["red at the left", "blue at the right"]
TEXT_LABELS = ["<b>cats</b>", "dogs"]


def _model(text, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def _config(architecture, labels):
    return {"architectures": [architecture], "id2label": dict(enumerate(labels))}


def picture_classifier(path):
    """Each class looks at one colour in one half of the picture."""
    weights = np.zeros((3, SIDE, SIDE, 2), np.float32)
    weights[0, :, : SIDE // 2, 0] = weights[2, :, SIDE // 2 :, 1] = 1 / SIDE**2
    model = _model(
        f"""halves (float[N, 3, {SIDE}, {SIDE}] pixel_values) => (float[N, 2] logits) {{
            flat = Flatten(pixel_values)
            logits = MatMul(flat, weights)
        }}""",
        weights=weights.reshape(-1, 2),
    )
    files = {
        "config.json": _config("ViTForImageClassification", PICTURE_LABELS),
        "preprocessor_config.json": {"image_processor_type": "ViTImageProcessor", "size": SIDE},
        "model.onnx": model,
    }
    return write_folder(path, files)


def text_classifier(path):
    """A class's score is the sum of the squares of one feature, which only "cat" or only "dog" has."""
    table = np.zeros((len(WORDS), 2), np.float32)
    table[WORDS.index("cat"), 0], table[WORDS.index("dog"), 1] = 2, 1
    model = _model(
        """pets (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 2] logits, float[N, T, T] attention) {
            vectors = Gather(table, input_ids)
            turned = Transpose<perm = [0, 2, 1]>(vectors)
            likeness = MatMul(vectors, turned)
            attention = Softmax(likeness)
            squares = Mul(vectors, vectors)
            logits = ReduceSum<keepdims = 0>(squares, along)
        }""",
        table=table,
        along=np.array([1]),
    )
    config = _config("BertForSequenceClassification", TEXT_LABELS) | {"pad_token_id": 0}
    return write_folder(path, {"config.json": config, "tokenizer.json": tokenizer(), "model.onnx": model})
