"""One node for each kind of work that runs on the host, on operands of many blocks.

Each maker takes a function that turns an array into an operand. A test keeps these tables complete.
"""

import ml_dtypes
import numpy as np

from graphmill_engine.core import elementwise, forests, indexing, movement, products, reductions
from graphmill_engine.core.calls import host_call
from graphmill_engine.core.node import FLOAT32, OPS
from graphmill_engine.formats.onnx.ops import (
    casts,
    detection,
    distinct,
    elimination,
    features,
    fourier,
    linear_models,
    ngrams,
    random,
    resampling,
    strings,
)
from graphmill_engine.formats.onnx.ops import indexing as onnx_indexing
from graphmill_engine.ops import images, scoring, sequences, stateful
from graphmill_engine.ops.lattices import paths, phones
from graphmill_engine.passes import loops
from lattice_files import LISTS, SENONES, as_floats, random_lattice

N = 200_000


def floats(*shape, dtype="f4"):
    return np.random.default_rng(shape).uniform(-2, 2, shape).astype(dtype)


def integers(top, *shape, dtype="i8"):
    return np.random.default_rng(shape).integers(0, top, shape).astype(dtype)


def tied(*shape):
    """Few different values, with NaN and both zeros among them."""
    return np.float32([np.nan, -0.0, 0.0, np.inf, *range(-20, 20)])[integers(44, *shape)]


def stretched(array, *shape):
    return np.broadcast_to(array, shape)


def boxes(*shape, side=30):
    corners = integers(side, *shape, 2)
    return np.concatenate([corners, corners + 1 + integers(8, *shape, 2)], -1).astype("f4")


def lengths(rows, count):
    return np.diff(np.sort(integers(rows, count - 1)), prepend=0, append=rows)


def call(function, *arrays, **parameters):
    return lambda given: host_call(function, *(given(make()) for make in arrays), **parameters)


def lattices(words, width, minimum_risk=False, realign=False):
    def make(given):
        lattice = random_lattice(np.random.default_rng(0), words, width)
        frames, stored = lattice.times[-1], as_floats(lattice.content())
        arrays = floats(frames, SENONES), np.full(frames, 8), [frames], stored, [len(stored)]
        settings = paths.Settings(14, 14, 0, 0.1, minimum_risk, realign)
        parameters = {"phones": phones.read_phones(LISTS), "settings": settings, "with_gradient": True}
        return host_call(paths.score_lattices, *map(given, arrays), **parameters)

    return make


def plain(op):
    whole = op.name.startswith(("bitwise", "invert")) or op.name.endswith("shift")
    count = 1 if op.name == "negate" else getattr(getattr(np, op.name, None), "nin", 1)
    return lambda given: op(*[given(integers(9, N) if whole else floats(N))] * count)


def product(left, right):
    return lambda given: given(left()) @ given(right())


def convolution(dtype, groups):
    return lambda given: products.convolution(
        given(integers(5, 2, 70, 50, 8, dtype=dtype)),
        given(integers(5, 5, 3, 8 // groups, 16, dtype=dtype)),
        strides=(1, 2),
        dilations=(2, 1),
        groups=groups,
    )


def scattering(combine):
    return lambda given: indexing.scatter(
        given(floats(3, 50, 7)),
        given(stretched(integers(50, 900), 9, 900)),
        given(stretched(1 + floats(900, 7) / 100, 3, 9, 900, 7)),
        1,
        combine,
    )


def drawing(draw, *arrays, offset=0, **settings):
    return call(stateful._run, lambda: offset, *arrays, draw=draw, seed=3, **settings)


def filling(kind, *arguments, offset=0):
    return drawing(stateful._fill, offset=offset, kind=kind, arguments=arguments, extent=(3, 20_001), stored_as=FLOAT32)


def resizing(count, size, **method):
    region = (lambda: np.arange(count), lambda: count / size, lambda: 0.0, lambda: 1.0)
    return call(resampling._taps, *region, size=size, method=resampling._Method(**method))


def aligning(count, bins, ratio, mode):
    operands = (lambda: floats(2, 8, 40, 40), lambda: boxes(count), lambda: integers(2, count))
    return call(detection._align, *operands, bins=bins, scale=1.0, ratio=ratio, mode=mode, shift=0.5)


def suppressing(classes, count, side):
    operands = (lambda: boxes(2, count, side=side), lambda: tied(2, classes, count))
    return call(detection._suppress, *operands, lambda: 4, lambda: np.float32(0.3), lambda: -15.0, centred=False)


def pooling(locate):
    operands = (lambda: floats(2, 300, 30, 30), lambda: boxes(2, 20))
    return call(images._pool_regions, *operands, bins=(3, 4), scale=1.0, relative=False, locate=locate)


def ranking(function, *groups):
    numbers = np.arange(len(groups), dtype="f8").repeat(groups)
    gains = np.concatenate([np.sort(integers(5, size, dtype="f8"))[::-1] for size in groups])
    return call(function, lambda: floats(len(gains), dtype="f8"), lambda: gains, lambda: numbers)


def editing(first, second):
    tokens = [lambda steps=steps: integers(5, sum(steps), 1) for steps in (first, second)]
    settings = {"costs": (1.0, 1.0, 1.0), "squash": True, "ignored": (2,)}
    return call(scoring.edit_distance_error, *tokens, lambda: first, lambda: second, **settings)


def singular(size):
    matrix = floats(size, size, dtype="f8") / 4
    matrix[5] = 0
    return matrix


WINDOWS = {"axes": (0, 1), "window": (5, 4), "strides": (1, 2), "dilations": (2, 1)}


def words(*shape):
    return integers(50, *shape).astype(str).astype(object)


def stumps(count):
    """Trees of one branch and two leaves."""
    children = np.tile([count, count + 1, count], (count, 1))
    return forests.Forest(np.arange(count), integers(3, count), floats(count), children, 2)


IN_BLOCKS = {
    "trees": call(forests.find_leaves, lambda: floats(2000, 3), forest=stumps(50)),
    "RegexFullMatch": call(strings.match_strings, lambda: words(500), pattern=strings.compiled_pattern("1.")),
    "Cast from strings": call(strings.read_numbers, lambda: words(10_000), whole=True),
    "categories": call(features.find_positions, lambda: words(50_000), keys=features.Keys({"7": 0}, 1)),
    "TfIdfVectorizer": call(
        ngrams.count_ngrams, lambda: words(100, 20), vocabulary=ngrams.Vocabulary({2: {("1", "2"): 5}}, 2000, 1)
    ),
    "DictVectorizer": call(
        features.spread_maps,
        lambda: np.full(100, '{"a": 1}', object),
        keys=features.Keys({"a": 3}, None),
        width=1000,
        text=False,
    ),
    "SVM probabilities": call(linear_models.couple_pairs, lambda: floats(2000, 3) / 5 + 0.5, classes=3),
    **{name: plain(op) for name, op in OPS.items() if op.elementwise and name not in ("select", "cast")},
    "integer power": lambda given: elementwise.power(given(integers(5, 400, 1) - 2), given(integers(9, 500) - 3)),
    "float product": product(lambda: floats(300, 400), lambda: floats(400, 350)),
    "deep product": product(lambda: stretched(floats(2, 1), 2, N), lambda: stretched(floats(3), N, 3)),
    "batched product": product(lambda: floats(40, 1, 20, 30), lambda: floats(9, 30, 25)),
    "product of a view": product(lambda: stretched(floats(50, 40), 100, 50, 40), lambda: floats(40, 30)),
    "float16 product": product(lambda: integers(3, 300, 400, dtype="f2"), lambda: integers(3, 400, 350, dtype="f2")),
    "bfloat16 product": product(*[lambda: integers(3, 300, 300, dtype=ml_dtypes.bfloat16)] * 2),
    "int8 product": product(*[lambda: integers(256, 300, 300, dtype="i1")] * 2),
    "int64 product": product(*[lambda: integers(2**62, 200, 200)] * 2),
    "convolution": convolution("f4", 1),
    "integer convolution in groups": convolution("i4", 4),
    "sum of a broadcast": lambda given: reductions.reduce(given(stretched(floats(999), 999, 999)), "sum", [0, 1]),
    "sum to many values": lambda given: reductions.reduce(given(floats(N, 2)), "sum", [1]),
    "integer sum": lambda given: reductions.reduce(given(integers(256, 2, N, dtype="i1")), "sum", [0]),
    "largest element": lambda given: reductions.reduce(given(stretched(floats(7, 99), 9, 99, 7, 99)), "max", [0, 2]),
    "argmax of lines": lambda given: reductions.argreduce(given(tied(20, 100, 100)), kind="max", axis=1),
    "argmin of long lines": lambda given: reductions.argreduce(given(floats(N, 2).round(3)), kind="min", axis=0),
    "argmax with NaNs": lambda given: reductions.argreduce(given(np.sort(tied(N))), kind="max", axis=0),
    "sort of lines": lambda given: reductions.argsort(given(tied(300, 400)), 0),
    "sort of long lines": lambda given: reductions.argsort(given(tied(2, N // 4)), 1),
    "least of a broadcast": lambda given: reductions.argsort(given(stretched(1.0, N)), 0, 5),
    "least of a long line": lambda given: reductions.argsort(given(floats(N)), 0, 5000),
    "gather from a broadcast": lambda given: indexing.gather(
        given(stretched(floats(90, 3), 700, 90, 3)), given(integers(90, 5, 20)), 1
    ),
    **{f"scatter, {combine}": scattering(combine) for combine in ("add", "multiply", "maximum", "replace")},
    "densify": lambda given: indexing.densify(*map(given, [*integers(600, 2, N), floats(N)]), shape=(600, 600)),
    "fold": lambda given: movement.fold(given(floats(92, 49, 5, 4)), shape=(100, 100), **WINDOWS),
    "cast to a power of two": call(casts._to_power_of_two, lambda: floats(N), saturate=True, round_mode="up"),
    "many boxes": suppressing(1, N // 4, 30),
    "many classes": suppressing(60, 20, 10),
    "many regions": aligning(100, (7, 7), 0, "avg"),
    "many samples": aligning(1, (2, 2), 100, "max"),
    "ONNX regions": call(
        detection._pool,
        lambda: floats(2, 300, 40, 40),
        lambda: np.column_stack([integers(2, 40), boxes(40)]).astype("f4"),
        bins=(4, 3),
        scale=1.0,
    ),
    "NonZero": call(onnx_indexing._places_of_true, lambda: floats(30, 40, 100) > -1),
    "Unique": call(distinct.find_distinct, lambda: tied(N // 4), axis=0, by_value=True),
    "Unique, unsorted": call(distinct.find_distinct, lambda: integers(N, N // 4), axis=0, by_value=False),
    "Unique slices": call(distinct.find_distinct, lambda: tied(3, N // 4), axis=1, by_value=True),
    "Unique wide slices": call(distinct.find_distinct, lambda: integers(3, 40, 4000), axis=0, by_value=True),
    "DFT of lines": call(fourier.fast_transform, lambda: floats(500, 200, 2), inverse=False),
    "DFT of a long line": call(fourier.fast_transform, lambda: floats(2, 60_000, 2, dtype="f8"), inverse=True),
    "DFT of a prime length": call(fourier.fast_transform, lambda: floats(20_011, 2, dtype="f8"), inverse=False),
    "determinants": call(elimination.determinants, lambda: floats(4, 1000, 5, 5)),
    "large determinant": call(elimination.determinants, lambda: floats(2, 300, 300, dtype="f8") / 12),
    "cofactors": call(elimination.cofactors, lambda: floats(2000, 5, 5)),
    "large cofactors": call(elimination.cofactors, lambda: floats(200, 200, dtype="f8") / 10),
    "singular cofactors": call(elimination.cofactors, lambda: singular(70)),
    "cofactors of a shift": call(elimination.cofactors, lambda: np.eye(70, k=1)),
    "ONNX normal": call(random._numbers, lambda: 1, extent=(2, N), seed=(1,), distribution="standard_normal"),
    "ONNX uniform": call(random._numbers, lambda: 1, extent=(2, N), seed=(1,), distribution="random"),
    "nearest taps": resizing(N // 2, 70, mode="nearest", coordinate_transformation_mode="align_corners"),
    "cubic taps": resizing(20_000, 70, mode="cubic", coordinate_transformation_mode="half_pixel_symmetric"),
    "antialiasing taps": resizing(20, N // 4, mode="cubic", antialias=1),
    "CNTK normal": filling("normal", 1, 2),
    "CNTK gumbel": filling("gumbel", 1, 2, offset=2**21 + 60_000),
    "sample with repeats": drawing(stateful._sample, lambda: floats(N) + 2, count=60_000, repeats=True),
    "sample": drawing(stateful._sample, lambda: floats(N) + 2, count=20_000, repeats=False),
    "inclusion": drawing(stateful._inclusion, lambda: floats(N) + 2, count=2000, repeats=False),
    "CNTK regions": pooling(locate=False),
    "places in CNTK regions": pooling(locate=True),
    "NDCG": ranking(scoring.ndcg_at_one, *[5] * 100),
    "lambda rank": ranking(scoring.lambda_rank, N // 4, 5),
    "lambdas": ranking(scoring.lambdas, 500, 3, 200),
    "edit distance": editing([200, 0, 90], [150, 9, 120]),
    "CTC": call(
        scoring.ctc,
        lambda: np.eye(6)[integers(5, 800)] * (1 + (np.arange(800) % 4 == 0))[:, None],
        lambda: floats(800, 6, dtype="f8") - 2,
        lambda: [500, 0, 300],
        blank=5,
        delay=30,
    ),
    "CNTK lattices": lattices(words=60, width=12),
    "CNTK lattices, aligned again": lattices(words=200, width=2, minimum_risk=True, realign=True),
    "minibatch layout": call(sequences._lay_out, lambda: lengths(N, 100), rows=N),
    "fractional Where": call(sequences._repeat_steps, lambda: floats(N) + 2, lambda: lengths(N, 50), single=False),
    "schedule": call(loops._schedule, lambda: lengths(N, N // 4), rows=N, reverse=True),
}
"""Each must reach a checkpoint many times."""

ONE_PASS = {
    "StringConcat": call(strings.join_strings, lambda: words(10_000), lambda: words(10_000)),
    "StringSplit": call(strings.split_strings, lambda: words(3000) + " ab cd", delimiter=" ", most=-1),
    "case": call(strings.change_case, lambda: words(10_000) + "a", change=str.upper),
    "stop words": call(strings.drop_words, lambda: words(30_000), words=frozenset("7"), spelling=str),
    "Tokenizer": call(
        strings.tokenise,
        lambda: words(500) + " ab cd" * 5,
        token=strings.compiled_pattern("[a-z]+"),
        separators=(),
        shortest=1,
        mark=False,
        padding="#",
    ),
    "Cast to strings": call(strings.write_numbers, lambda: floats(10_000)),
    "CastMap": call(features.order_maps, lambda: np.full(1000, '{"2": 1.5, "1": 2.5, "3": 3.5}', object)),
    "select": lambda given: elementwise.select(*map(given, [floats(N) > 0, floats(N), floats(1)])),
    "cast": lambda given: elementwise.cast(given(stretched(floats(500), 400, 500)), "f8"),
    "iota": lambda given: movement.iota(size=N),
    "reshape": lambda given: movement.reshape(given(floats(400, 500).T), [N]),
    "pad": lambda given: movement.pad_axis(given(floats(400, 500)), 1, 5, 90),
    "concatenate": lambda given: movement.concatenate([given(stretched(floats(500), 400, 500))] * 2, 1),
    "cumulative sum": lambda given: reductions.cumulative_sum(given(stretched(floats(500), 400, 500)), axis=0),
    "gather": lambda given: indexing.gather(given(floats(90, 30)), given(integers(90, 10_000))),
    "BitCast": call(casts._view, lambda: integers(3, 4 * N, dtype="u1"), dtype_name="bool"),
    "Where": call(sequences._repeat_steps, lambda: integers(9, N, dtype="f4"), lambda: [N], single=False),
    "schedule of one sequence": call(loops._schedule, lambda: [N], rows=N, reverse=True),
}
"""Their time is a small constant times the memory that they fill."""

OPS_WITHOUT_CASES = {
    "make a view, or pass a value on": "broadcast checked constant slice transpose windows with_gradient",
    "work on sizes and conditions": "distinct polynomial require result_size",
    "have no kernel": "placeholder scan state",
    "are tested in whole plans": "branch generate loop recurrence result write_rows",
}

FUNCTIONS_WITHOUT_CASES = {
    "take their memory from Pillow, where it cannot be traced": "decode_picture decode_pictures",
    "take their memory from the tokeniser, where it cannot be traced": "find_tokens join_tokens",
    "work on a shape, or do nothing": "_axis_mask function _has_run _refuse",
    "make one pass, and reserve their results": "_cumulative_product locate_rows pad_tokens",
    "are tested with whole folders and sound files": "decode_sounds language_prompt split_sounds",
    "call a kernel that the operator has installed": "forward _backward",
}
