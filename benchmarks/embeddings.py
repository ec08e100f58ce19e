"""Embeddings a second over HTTP, beside ONNX Runtime in process and infinity-emb.

    hf download Xenova/all-MiniLM-L6-v2 --exclude '*quantized*' --local-dir minilm
    python -m venv peer && peer/bin/pip install 'infinity-emb[server,optimum]==0.0.78' 'optimum[onnxruntime]==2.1.0'
    python benchmarks/embeddings.py minilm --infinity peer/bin/infinity_emb

The texts have from 5 to 200 tokens. ONNX Runtime tokenises them, sorts them all by length, runs batches of 32 on every
core and pools. The servers get them unsorted at OpenAI's route: 32 in a request from one client, and one in a request
from 32 clients, which share the servers' cores. All run the same float32 file, and every answer is checked. They take
turns, and each figure is the median of the rounds. The exit status is 1 if graphmill is slower than ONNX Runtime.
"""

import argparse
import base64
import http.client
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from serving_tools import free_port, graphmill, running
from tokenizers import Tokenizer

from graphmill_engine.hosting import Folder, host_cores, model_file

BATCH = 32
LOADS = {"batches of 32": (BATCH, 1), "32 clients": (1, 32)}
"""The texts in a request, and the clients."""
IN_PROCESS = "ONNX Runtime, in process"
_OFFLINE = dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")


def make_texts(tokenizer, count):
    """Of words that are one token each."""
    random = np.random.default_rng(0)
    words = [word for word in sorted(tokenizer.get_vocab()) if word.isascii() and word.isalpha()]
    words = [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]
    lengths = random.integers(5, 201, count) - tokenizer.num_special_tokens_to_add(False)
    return [" ".join(words[at] for at in random.integers(len(words), size=length)) for length in lengths]


def embed_in_process(session, tokenizer, texts):
    found = tokenizer.encode_batch(texts)
    order, vectors = sorted(range(len(texts)), key=lambda at: len(found[at])), {}
    for start in range(0, len(texts), BATCH):
        batch = order[start : start + BATCH]
        mask = np.arange(len(found[batch[-1]])) < np.array([[len(found[at])] for at in batch])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([found[at].ids for at in batch])
        feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        states = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})[0]
        sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
        vectors.update(zip(batch, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True))
    return np.array([vectors[at] for at in range(len(texts))])


def embed_over_http(server, path, size, clients, texts):
    starts, vectors = iter(range(0, len(texts), size)), [None] * len(texts)

    def send(_):
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
            for start in starts:
                body = json.dumps(
                    {"model": "encoder", "input": texts[start : start + size], "encoding_format": "base64"}
                )
                connection.request("POST", path, body.encode(), {"Content-Type": "application/json"})
                reply = json.loads(connection.getresponse().read())
                if "data" not in reply:
                    sys.exit(f"{server.url} answers {reply}")
                for each in reply["data"]:
                    vectors[start + each["index"]] = np.frombuffer(base64.b64decode(each["embedding"]), "<f4")

    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(send, range(clients)))
    return np.array(vectors)


def infinity(command, model, onnx_file, folder):
    """It runs inside a copy with one variant, since it prefers a quantised one, and optimum refuses its full paths."""
    copy, port = folder / "infinity", free_port()
    shutil.copytree(model, copy, ignore=shutil.ignore_patterns("*.onnx", "*.safetensors", ".cache"))
    shutil.copy(onnx_file, copy / "model.onnx")
    # It would fuse the model's layers itself, but asks for that in a way that optimum no longer takes.
    fuse = [command.absolute().with_name("optimum-cli"), "onnxruntime", "optimize", "-O2", "--onnx_model", copy]
    subprocess.run([*fuse, "-o", folder / "fused"], check=True, capture_output=True, env=os.environ | _OFFLINE)
    shutil.copy(folder / "fused" / "model_optimized.onnx", copy / "model.onnx")
    flags = ["--model-id", ".", "--served-model-name", "encoder", "--engine", "optimum", "--pooling-method", "mean"]
    flags += ["--device", "cpu", "--host", "127.0.0.1", "--port", port, "--no-model-warmup", "--log-level", "warning"]
    return running(
        [command.absolute(), "v2", *flags, "--onnx-disable-optimize"], port, "/health", copy / "log", **_OFFLINE
    )


def measure(entrants, texts, rounds):
    """Each entrant's embeddings a second."""
    expected, rates = entrants[IN_PROCESS](texts), {name: [] for name in entrants}
    for embed in entrants.values():
        embed(texts[: 2 * BATCH])
    for _ in range(rounds):
        for name, embed in entrants.items():
            time.sleep(0.3)  # The last one's idle threads spin for a while.
            started = time.perf_counter()
            found = embed(texts)
            rates[name].append(len(texts) / (time.perf_counter() - started))
            if not (error := np.abs(found - expected).max()) < 1e-3:
                sys.exit(f"{name} differs from ONNX Runtime by {error}.")
    return {name: statistics.median(each) for name, each in rates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="The folder of an encoder that is pooled by the mean.")
    parser.add_argument("--infinity", type=Path, help="The command infinity_emb.")
    parser.add_argument("--texts", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    model = arguments.model.absolute()
    onnx_file, tokenizer = model / model_file(Folder(model)), Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = host_cores()
    entrants = {IN_PROCESS: partial(embed_in_process, onnxruntime.InferenceSession(onnx_file, options), tokenizer)}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {"graphmill": (stack.enter_context(graphmill(folder, f"encoder={model}")), "/v1/embeddings")}
        if arguments.infinity:
            peer = stack.enter_context(infinity(arguments.infinity, model, onnx_file, folder))
            servers["infinity-emb"] = peer, "/embeddings"
        for name, (server, path) in servers.items():
            entrants |= {f"{name}, {load}": partial(embed_over_http, server, path, *LOADS[load]) for load in LOADS}
        rates = measure(entrants, make_texts(tokenizer, arguments.texts), arguments.rounds)

    for name, rate in rates.items():
        print(f"{name:32}{rate:8.1f} a second")
    for load in LOADS:
        ours = rates[f"graphmill, {load}"]
        print(f"{load}: {ours / rates[IN_PROCESS]:.2f} times ONNX Runtime (target 1)")
        if arguments.infinity:
            print(f"{load}: {ours / rates[f'infinity-emb, {load}']:.2f} times infinity-emb (aim 1.5)")
    return any(rates[f"graphmill, {load}"] < rates[IN_PROCESS] for load in LOADS)


if __name__ == "__main__":
    sys.exit(main())
