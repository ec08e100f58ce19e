"""Damages the samples at random. A reader must then give values or a GraphmillError, soon and in little memory."""

import copy
import functools
import itertools
import random
import time
import tracemalloc
import warnings
from contextlib import suppress

import numpy as np

import graphmill_engine as gm
from data_samples import SAMPLES
from graphmill_engine.data.readers import READERS, ctf, read_blocks
from graphmill_engine.data.readers.source import Source
from graphmill_engine.graph.reductions import REDUCTIONS

MOST_MEMORY, MOST_SECONDS = 256 << 20, 20
PIECES = [
    *(bytes([byte]) for byte in b"|#:,;.-+e[]\"'=@/\\ \t\n\r\v\0\xff019_"),
    *(b"nan", b"inf", b"1e999", b"1e-400", b"-0", b"9" * 9, b"9" * 30, b"9" * 5000, b"2147483647", b"\xff\xfe", b"..."),
    *("\u0663".encode(), "\u00b2".encode(), "\u2028".encode()),
]
WORDS = [
    b"\xff\xff\xff\x7f",
    b"\x7f\xff\xff\xff",
    b"\xff" * 4,
    b"\0\0\0\x80",
    bytes(4),
    b"\xff" * 8,
    b"\xff\x7f",
    b"\1",
]
OPTIONS = [
    *("type", "streams", "dim", "sparse", "field", "context", "start", "columns", "label_dim", "label_type"),
    *("label_column", "delimiter", "decimal", "header", "crop", "scale_mode", "mean_file", "precision", "state_list"),
]
SETTINGS = [
    *(None, True, False, 0, 1, 2, -1, 1000, 2**31 - 1, 2**70, 0.5, "", ",", " ", "\\", "\0", "\ud800", "d", "x" * 5000),
    *("pad", "none", "category", "double", [], [0], [9, 9], [[]], {}, {"x": {}}, {"x": {}, "labels": {}}, {"x": 1}),
    *READERS,
]


def mutate(content, draw):
    content = bytearray(content)
    for _ in range(draw.choice((1, 1, 2, 4))):
        at = draw.randint(0, len(content))
        end = min(len(content), at + draw.choice((1, 1, 4, 30)))
        match draw.randrange(7):
            case 0:
                content[at:at] = draw.choice(PIECES)
            case 1:
                content[at:end] = draw.choice(PIECES)
            case 2:
                word = draw.choice(WORDS)
                content[at : at + len(word)] = word
            case 3:
                content[at : at + 1] = draw.randbytes(1)
            case 4:
                del content[at:end]
            case 5:
                content[at:at] = content[at:end] * draw.choice((1, 2, 50))
            case 6:
                del content[at:]
    return bytes(content)


def fuzz(name, folder, seed, rounds):
    """Returns how many damaged copies were refused."""
    sample, draw, refused = SAMPLES[name], random.Random(f"{name} {seed}"), 0
    sample.save(folder)
    list(gm.data.read(sample.readers, root=folder))
    for _ in range(rounds):
        path = folder / draw.choice(list(sample.files))
        original = path.read_bytes()
        path.write_bytes(damaged := mutate(original, draw))
        source = Source(folder, confined=True, max_errors=draw.choice((0, 5)))
        started = time.process_time()
        tracemalloc.start()
        try:
            try:
                with warnings.catch_warnings(action="error", category=RuntimeWarning):
                    for block in read_blocks(sample.readers, source):
                        _check(block)
            except gm.GraphmillError:
                refused += 1
            assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY, "A huge allocation."
            assert time.process_time() - started < MOST_SECONDS, "A hang."
        except Exception as error:
            error.add_note(f"{name}, seed {seed}: {path.name} held {damaged[:2000]!r}")
            raise
        finally:
            tracemalloc.stop()
            path.write_bytes(original)
    return refused


def _check(block):
    for column in block.columns.values():
        assert len(column.lengths) == len(block) and column.lengths.sum() == len(column.rows)
        if isinstance(column.rows, gm.Sparse):
            try:
                column.rows.rows()
            except gm.InputError as error:
                raise AssertionError("A reader made an invalid sparse value.") from error


def compare_ctf_parsers(seed, rounds):
    """Whatever the native parser accepts, the plain one must read alike. Returns how many texts it accepted."""
    draw, accepted = random.Random(seed), 0
    streams = [ctf.Stream(b"x", 3, False), ctf.Stream(b"Y", 30, True)]
    for _ in range(rounds):
        numbers = [
            f"{draw.gauss(0, 1) * 10.0 ** draw.randint(-9, 9):.{draw.randint(0, 20)}{draw.choice('efg')}}" for _ in "ab"
        ]
        text = f"{SAMPLES['ctf'].files['d']}8 |x {numbers[0]} |Y 4:{numbers[1]}".encode()
        text, exact = mutate(text, draw) + b"\n", draw.random() < 0.5
        if (quick := ctf.parse_quickly(text, streams, exact)) is None:
            continue
        accepted += 1
        plain = ctf.parse(text, streams, Source(), repr(text), 1)
        assert quick.ids.tolist() == plain.ids.tolist(), text
        for (lines, fields), (plain_lines, plain_fields) in zip(quick.streams, plain.streams, strict=True):
            for got, expected in zip((lines, *fields[:2]), (plain_lines, *plain_fields[:2]), strict=True):
                assert got.tolist() == expected.tolist(), text
            np.testing.assert_allclose(fields.values, plain_fields.values, 0 if exact else 5e-16, err_msg=repr(text))
    return accepted


def _places(value):
    """Each map or list in a configuration, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def fuzz_evaluation(name, folder, seed, rounds):
    """The same for a whole evaluation, with a damaged configuration or a damaged file."""
    sample, draw = SAMPLES[name], random.Random(f"{name} {seed}")
    graphs = [_doubler(*kind) for kind in itertools.product(((2,), (3,), (None,), (3, 1, 2)), (1, 2))]
    for _ in range(rounds):
        readers = [{"file": reader} if isinstance(reader, str) else copy.deepcopy(reader) for reader in sample.readers]
        files = {file: text.encode() if isinstance(text, str) else text for file, text in sample.files.items()}
        holder, key = draw.choice(list(_places(readers)))
        if (choice := draw.random()) < 0.4:
            file = draw.choice(list(files))
            files[file] = mutate(files[file], draw)
        elif choice < 0.9:
            key = draw.choice([key, key, draw.choice(OPTIONS)]) if isinstance(holder, dict) else key
            holder[key] = copy.deepcopy(draw.choice(SETTINGS))
        sample._replace(files=files).save(folder)
        graph, reductions = draw.choice(graphs), [gm.Reduction("r", "z", draw.choice(REDUCTIONS))]
        try:
            with suppress(gm.GraphmillError):
                options = {"device": "numpy", "write": len, "limits": gm.Limits(memory=1 << 24), "max_errors": 2}
                gm.data.evaluate(graph, readers, root=folder, reductions=reductions, **options)
        except Exception as error:
            error.add_note(f"{name}, seed {seed}: {graph.inputs} {readers} {str(files)[:2000]}")
            raise


@functools.cache
def _doubler(shape, axes):
    inputs = [{"name": "x", "shape": list(shape), "dynamicAxes": ["batch", "sequence"][:axes]}]
    nodes = [{"name": "z", "op": "Plus", "inputs": ["x", "x"]}]
    return gm.load({"version": 1, "inputs": inputs, "nodes": nodes, "outputs": ["z"]})
