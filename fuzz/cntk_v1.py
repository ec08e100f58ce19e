"""Fuzz the reader of CNTK v1 files with damaged bytes, damaged nodes and rewired networks."""

import sys

import harness

import v1_files
from graphmill_engine.formats.cntk.v1.layouts import LAYOUTS, NEWEST_VERSION
from graphmill_engine.formats.cntk.v1.translations import TRANSLATIONS

TYPES_WITHOUT_FIELDS = [*sorted(TRANSLATIONS.keys() - LAYOUTS.keys()), "DynamicAxis", "Unheard"]


def windows_network(version):
    file = v1_files.V1File(max(version, 5))
    x = file.input("x", 4, 4, 2)
    stored = file.windows((3, 3, 2), 2, (1, 1, 2), (True, True, False)) + b"\0" + file.since(18, v1_files.shape(1))
    file.add("Convolution", "features", file.parameter("W", [[0.5] * 2] * 18), x, stored=stored)
    stored = file.windows((2, 2, 1), 1, (2, 2, 1), (False,), pooling=1)
    file.add("MaxUnpooling", "spread", file.add("Pooling", "pooled", "features", stored=stored), x, stored=stored)
    file.add("Crop", "cropped", x, "pooled", stored=v1_files.pack("dd", 1, 1))
    return file


def sequence_network(version):
    file = v1_files.V1File(version)
    x, flag = file.input("x", 2), file.input("flag", 1)
    where = file.add("Where", "where", flag, stored=file.since(11, v1_files.text("picked")))
    file.add("GatherPacked", "picked", file.add("PackedIndex", "index", x, where), x)
    file.add("ScatterPacked", "spread", flag, "index", "picked")
    operands = (file.parameter("W", [[0.1, 0.2]] * 6), x)[:: 1 if version >= 14 else -1]
    stored = v1_files.pack("3Q", 0, 1, 2) + v1_files.text("rnnTanh") + file.since(14, v1_files.pack("i", -1))
    file.add("OptimizedRNNStack", "stack", *operands, stored=stored)
    return file


NETWORKS = (
    lambda version: v1_files.recurrent_tagger(version)[0],
    lambda version: v1_files.image_classifier(version)[0],
    lambda version: v1_files.image_classifier(version, v1_files.HWC)[0],
    v1_files.assorted,
    windows_network,
    sequence_network,
)


def make_mutant(random):
    file = random.choice(NETWORKS)(random.randint(1, NEWEST_VERSION))
    if random.random() < 0.2:
        return harness.mutate_bytes(file.content(), random)
    names = sorted(file.nodes)
    for name in random.sample(names, random.choice((1, 1, 2))):
        kind, inputs, stored = file.nodes[name]
        if stored and random.random() < 0.7:
            # The fields are at the start; the rest is a matrix.
            stored = harness.mutate_bytes(stored[:140], random)[: min(140, len(stored))] + stored[140:]
        elif random.random() < 0.5:
            count = len(inputs) if random.random() < 0.8 else random.randrange(5)
            inputs = [random.choice(names) for _ in range(count)]
        else:
            kind, stored = random.choice(TYPES_WITHOUT_FIELDS), b""
        file.nodes[name] = (kind, inputs, stored)
    return file.content(random.choice(names))


if __name__ == "__main__":
    sys.exit(harness.main(__doc__, make_mutant))
