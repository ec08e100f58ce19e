"""Tiny decoders in the forms that optimum exports, and the same arithmetic in numpy without a cache."""

import io

import numpy as np
import soundfile
from onnx import numpy_helper, parser

from hub_folders import WORDS, tokenizer, write_folder

WIDTH, HEADS, LAYERS, POSITIONS, BANDS = 8, 2, 2, 400, 5
_random = np.random.default_rng(3)
_shapes = {"E": (len(WORDS), WIDTH), "P": (POSITIONS, WIDTH), "out": (WIDTH, len(WORDS)), "mel": (BANDS, WIDTH)}
_shapes |= {f"{kind}{layer}": (WIDTH, WIDTH) for kind in "QKVXY" for layer in range(LAYERS)}
WEIGHTS = {name: _random.normal(0, 1 if name in "EP" else 0.4, shape).astype("f4") for name, shape in _shapes.items()}
_CONSTANTS = {"split": [0, 0, HEADS, -1], "join": [0, 0, WIDTH], "zero": 0, "one": 1, "two": 2, "column": [1]}
_CACHE = f"float[batch, {HEADS}, {{}}, {WIDTH // HEADS}]"


def logits_after(tokens, states=None, weights=WEIGHTS):
    def attend(x, keys, values, mask):
        q, k, v = (part.reshape(len(part), HEADS, -1).swapaxes(0, 1) for part in (x, keys, values))
        scores = np.where(mask, q @ k.swapaxes(1, 2), -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        return (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)

    x = weights["E"][tokens].astype("f8") + weights["P"][: len(tokens)]
    for n in range(LAYERS):
        x = np.tanh(x + attend(*(x @ weights[f"{kind}{n}"] for kind in "QKV"), np.tri(len(x), dtype=bool)))
        if states is not None:
            x = np.tanh(x + attend(x, states @ weights[f"X{n}"], states @ weights[f"Y{n}"], True))
    return x[-1] @ weights["out"]


def greedy(prompt, count, states=None, weights=WEIGHTS):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens, states, weights).argmax()))
    return tokens[len(prompt) :]


def _model(inputs, outputs, body):
    header = f'<ir_version: 9, opset_import: ["": 18]> tiny ({", ".join(inputs)}) => ({", ".join(outputs)})'
    model = parser.parse_model(f"{header} {{ {body} }}")
    for name, value in (WEIGHTS | _CONSTANTS | {"hidden": np.float32(-np.inf)}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def _heads(name, x, weights):
    return f"""{name}_flat = MatMul({x}, {weights}) {name}_split = Reshape({name}_flat, split)
        {name} = Transpose<perm = [0, 2, 1, 3]>({name}_split) """


def _attention(name, x, queries, keys, values, mask):
    masking = f"Where({mask}, {name}_scores, hidden)" if mask else f"Identity({name}_scores)"
    return f"""{name}_keys = Transpose<perm = [0, 1, 3, 2]>({keys}) {name}_scores = MatMul({queries}, {name}_keys)
        {name}_masked = {masking} {name}_shares = Softmax({name}_masked) {name}_mixed = MatMul({name}_shares, {values})
        {name}_back = Transpose<perm = [0, 2, 1, 3]>({name}_mixed) {name}_joined = Reshape({name}_back, join)
        {name}_sum = Add({x}, {name}_joined) {name} = Tanh({name}_sum) """


def _decoding(past, cross):
    """The nodes. They make `logits`, and `k0`, `v0`, `x0`, `y0` and so on for the caches."""
    body = "shape = Shape(input_ids) count = Gather(shape, one) "
    body += "past_shape = Shape(past_k0) before = Gather(past_shape, two) " if past else "before = Identity(zero) "
    body += """total = Add(before, count) places = Range(before, total, one) all = Range(zero, total, one)
        rows = Unsqueeze(places, column) causal = LessOrEqual(all, rows)
        words = Gather(E, input_ids) positions = Gather(P, places) h0 = Add(words, positions) """
    for n in range(LAYERS):
        body += _heads(f"q{n}", f"h{n}", f"Q{n}")
        for kind in "kv":
            joined = f"Concat<axis = 2>(past_{kind}{n}, new_{kind}{n})" if past else f"Identity(new_{kind}{n})"
            body += _heads(f"new_{kind}{n}", f"h{n}", f"{kind.upper()}{n}") + f"joined_{kind}{n} = {joined} "
            body += f"{kind}{n} = Identity(joined_{kind}{n}) "
        body += _attention(f"a{n}" if cross else f"h{n + 1}", f"h{n}", f"q{n}", f"k{n}", f"v{n}", "causal")
        if cross:
            for kind in "xy":
                made = _heads(f"{kind}{n}", "encoder_hidden_states", f"{kind.upper()}{n}")
                body += f"{kind}{n} = Identity(past_{kind}{n}) " if past else made
            body += f"r{n}_split = Reshape(a{n}, split) r{n} = Transpose<perm = [0, 2, 1, 3]>(r{n}_split) "
            body += _attention(f"h{n + 1}", f"a{n}", f"r{n}", f"x{n}", f"y{n}", None)
    return body + f"logits = MatMul(h{LAYERS}, out) "


def decoder(*, past=True, cross=False, merged=False, keeps=True, copies=False):
    """With `copies`, the join of past and new rows is hidden behind other ops. Without `keeps`, it has no cache."""
    kinds = {"k": "decoder.key", "v": "decoder.value", "x": "encoder.key", "y": "encoder.value"}
    kinds = kinds if cross else {"k": "key", "v": "value"}
    caches = {f"{kind}{n}": f"{n}.{name}" for n in range(LAYERS) for kind, name in kinds.items() if keeps}
    inputs = ["int64[batch, length] input_ids"]
    inputs += [f"{_CACHE.format('past' if x[0] in 'kv' else 'source')} past_{x}" for x in caches if past]
    inputs += [f"float[batch, source, {WIDTH}] encoder_hidden_states"] * (cross and (merged or not past))
    body = _decoding(past, cross)
    if copies:
        body = body.replace("= Identity(joined_", "= Neg(negated_").replace("joined_", "whole_")
        for name in caches:
            body = body.replace(f"{name} = Neg(", f"negated_{name} = Neg(whole_{name}) {name} = Neg(")
    results = ["logits", *caches]
    if merged:
        inputs.append("bool[1] use_cache_branch")
        sides = [f"side () => ({', '.join(results)}) {{ {_decoding(side, cross)} }}" for side in (True, False)]
        body = f"{', '.join(results)} = If(use_cache_branch) <then_branch = {sides[0]}, else_branch = {sides[1]}>"
    model = _model(inputs, results, body)
    names = {f"past_{short}": f"past_key_values.{name}" for short, name in caches.items()}
    _rename(model.graph, names | {short: f"present.{name}" for short, name in caches.items()})
    return model


def _rename(graph, names):
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for side in node.input, node.output:
            side[:] = [names.get(name, name) for name in side]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def text_folder(path, generation=None, **models):
    """`models` are the ONNX files by their stems."""
    files = {f"{stem}.onnx": model for stem, model in (models or {"model": decoder()}).items()}
    config = {"architectures": ["TinyForCausalLM"], "max_position_embeddings": POSITIONS}
    settings = {"config.json": config, "generation_config.json": generation or {}, "tokenizer.json": tokenizer(False)}
    return write_folder(path, files | settings)


def text_encoder():
    inputs = ["int64[batch, length] input_ids", "int64[batch, length] attention_mask"]
    return _model(inputs, ["last_hidden_state"], "last_hidden_state = Gather(E, input_ids)")


def picture_encoder():
    """Each row of a picture with `WIDTH` columns is a state."""
    body = "last_hidden_state = ReduceMean<keepdims = 0>(pixel_values, column)"
    return _model([f"float[batch, 3, {WIDTH}, {WIDTH}] pixel_values"], ["last_hidden_state"], body)


def whisper_folder(path, **processor):
    """Its windows have 1 second of 2,000 samples. The tokens 4 and 5 are its languages."""
    body = "frames = Transpose<perm = [0, 2, 1]>(input_features) last_hidden_state = MatMul(frames, mel)"
    generation = {"decoder_start_token_id": 2, "lang_to_id": {"<|en|>": 4, "<|de|>": 5}, "no_timestamps_token_id": 7}
    generation |= {"task_to_id": {"transcribe": 6}, "forced_decoder_ids": [[1, None], [2, 6]]}
    sizes = {"chunk_length": 1, "feature_size": BANDS, "hop_length": 100, "n_fft": 128, "sampling_rate": 2000}
    files = {
        "encoder_model.onnx": _model([f"float[batch, {BANDS}, 20] input_features"], ["last_hidden_state"], body),
        "decoder_model_merged.onnx": decoder(cross=True, merged=True),
        "config.json": {"model_type": "whisper", "max_target_positions": 10},
        "generation_config.json": generation,
        "preprocessor_config.json": sizes | processor,
        "tokenizer.json": tokenizer(False),
    }
    return write_folder(path, files)


def sound_file(samples, rate, format="WAV", subtype="FLOAT"):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()
