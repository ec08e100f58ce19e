"""Tokens a second for 64 tokens after a prompt of 500: over HTTP, against an ONNX Runtime loop in process.

The folder is a decoder as `optimum-cli export onnx --task text-generation-with-past` writes it. Every figure counts
the time for the prompt too.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from serving_tools import connect, graphmill
from tokenizers import Tokenizer

from graphmill_engine.support.machine import host_cores

PROMPT, NEW, TARGET = 500, 64, 1.5
STORY = "On day {} the miller carried {} sacks of wheat down to the river, and wrote the number in his book. "


def prompts(folder, count):
    """Texts with their tokens. Each is a token longer than the last, so that no run is just like an earlier one."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode("".join(STORY.format(day, day * 7 % 23) for day in range(1, 60))).ids
    texts = [tokenizer.decode(ids[: PROMPT - count // 2 + number]) for number in range(count)]
    return [(text, tokenizer.encode(text).ids) for text in texts]


def onnx_runtime_loop(session, prompt):
    declared = {value.name: value for value in session.get_inputs()}
    pasts = [name for name in declared if name.startswith("past_key_values")]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
    cache = [np.zeros((1, declared[name].shape[1], 0, declared[name].shape[3]), np.float32) for name in pasts]
    tokens, read = list(prompt), 0
    for _ in range(NEW):
        feeds = {
            "input_ids": np.array([tokens[read:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(read, len(tokens))[None],
            **dict(zip(pasts, cache, strict=True)),
        }
        logits, *cache = session.run(wanted, {name: feeds[name] for name in declared})
        read = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def over_http(client, text):
    reply = client.post("/v1/models/decoder/evaluate", json={"inputs": {"text": [text], "max_new_tokens": NEW}})
    return reply.raise_for_status().json()["outputs"]["generated_ids"]["data"]


def timed(call):
    time.sleep(0.2)  # The other's idle threads spin for a while.
    started = time.perf_counter()
    tokens = call()
    if len(tokens) != NEW:
        raise SystemExit(f"The model stopped after {len(tokens)} tokens.")
    return tokens, time.perf_counter() - started


def compare(folder, variant, rounds, work):
    """Ours and ONNX Runtime's tokens a second, and the share of their tokens that agree."""
    file, served = folder / f"model{variant and '.'}{variant}.onnx", work / f"decoder{variant}"
    served.mkdir()
    for source in file, *folder.glob("*.json"):
        (served / source.name).write_bytes(source.read_bytes())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = host_cores(), 3
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    ours, theirs, agreeing = [], [], []
    with graphmill(work, f"decoder={served}", store=work / f"store{variant}") as server, connect(server) as client:
        for text, ids in prompts(folder, 1 + rounds):
            found, seconds = timed(partial(over_http, client, text))
            expected, their_seconds = timed(partial(onnx_runtime_loop, session, ids))
            ours.append(NEW / seconds)
            theirs.append(NEW / their_seconds)
            agreeing += np.equal(found, expected).tolist()
    return statistics.median(ours[1:]), statistics.median(theirs[1:]), statistics.mean(agreeing)


def write_gguf(config, path):
    """A Llama of the same shapes in float32. Its weights are random, as are the tokens that llama-bench gives it."""
    import gguf

    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    shared_width = width // heads * config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (shared_width, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width)),
        "ffn_down": (width, inner),
    }
    shapes = {f"blk.{n}.{name}": shape for n in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in {"token_embd": (config["vocab_size"], width), "output_norm": (width,), **shapes}.items():
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, np.float32) / 25)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(program, folder, rounds, work):
    write_gguf(json.loads((folder / "config.json").read_text()), path := work / "model.gguf")
    work_flags = ["-p", 0, "-n", 0, "-pg", f"{PROMPT},{NEW}", "-r", rounds]
    command = [program, "-m", path, *work_flags, "-t", host_cores(), "-o", "json"]
    (result,) = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    return NEW / (statistics.median(result["samples_ns"]) / 1e9)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--variants", nargs="*", default=[], help="Also time model.VARIANT.onnx, such as int8.")
    parser.add_argument("--llama-bench", help="The path of llama.cpp's llama-bench. It needs the package gguf.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{host_cores()} cores. The target for float32 is {TARGET} times ONNX Runtime.\n")
    print("| Weights | graphmill over HTTP | ONNX Runtime in process | Ratio | Equal tokens |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as work:
        for variant in "", *arguments.variants:
            ours, theirs, agreeing = compare(arguments.folder, variant, arguments.rounds, Path(work))
            cells = variant or "float32", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", f"{agreeing:.0%}"
            print("|", " | ".join(cells), "|", flush=True)
        if arguments.llama_bench:
            rate = llama_cpp(arguments.llama_bench, arguments.folder, arguments.rounds, Path(work))
            print(f"\nllama.cpp in process, float32 weights: {rate:.1f}")


if __name__ == "__main__":
    main()
