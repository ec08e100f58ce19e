"""CNTK's side of data_files.py, for the Python that CNTK is installed in. Each command prints JSON."""

import json
import sys
import time

import cntk
import numpy as np
from cntk.io import CTFDeserializer, HTKFeatureDeserializer, MinibatchSource, StreamDef, StreamDefs


def minibatches(deserializer):
    source = MinibatchSource(deserializer, randomize=False, max_sweeps=1)
    while True:
        minibatch = source.next_minibatch(4096)
        if not minibatch:
            return
        yield minibatch[source.streams.x]


def ctf(path, field, dim, sparse):
    return CTFDeserializer(path, StreamDefs(x=StreamDef(field, shape=dim, is_sparse=sparse)))


def parse(path, dim, sparse):
    started = time.perf_counter()
    samples = sum(data.num_samples for data in minibatches(ctf(path, "x", dim, sparse)))
    return {"seconds": time.perf_counter() - started, "samples": samples}


def read_back(path, field, dim):
    is_htk = path.endswith(".scp")
    reader = (
        HTKFeatureDeserializer(StreamDefs(x=StreamDef(shape=dim, scp=path))) if is_htk else ctf(path, field, dim, False)
    )
    like = cntk.sequence.input_variable(dim)
    return [np.asarray(steps).tolist() for data in minibatches(reader) for steps in data.as_sequences(like)]


def tags(model_path, path, field):
    model = cntk.load_model(model_path)
    (words,) = model.arguments
    batches = minibatches(ctf(path, field, words.shape[0], True))
    return [scores.argmax(1).tolist() for data in batches for scores in model.eval({words: data})]


if __name__ == "__main__":
    command, *arguments = json.loads(sys.argv[1])
    print(json.dumps({"parse": parse, "read_back": read_back, "tags": tags}[command](*arguments)))
