"""Strings in ONNX models: the ops on them, and what is refused."""

import io

import numpy as np
import pytest
from onnx import TensorProto

import graphmill_engine as gm
from onnx_models import DEVICES, load, run, single
from table_models import assert_matches_peer, parse, texts

LINES = texts("The  café, the bar", "", "x,,y z", "Öl")
TOKENIZER = {"domain": "com.microsoft", "pad_value": "#"}
NGRAMS = {"pool_strings": ["a", "b", "a", "b", "b", "b"], "ngram_counts": [0, 2], "ngram_indexes": [3, 2, 1, 0]}
NGRAMS |= {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1, "weights": [0.5, 2.0, 3.0, 4.0]}


@pytest.mark.parametrize(
    ("op", "inputs", "keywords"),
    [
        ("StringConcat", [LINES[:, None], texts("", "!")], {}),
        ("StringSplit", [LINES], {"outputs": 2, "delimiter": ","}),
        ("StringSplit", [LINES], {"outputs": 2, "maxsplit": 1}),
        ("RegexFullMatch", [LINES], {"pattern": r"\p{Lu}.*"}),
        ("Equal", [LINES[:, None], LINES[::-1]], {}),
        ("Where", [np.array([True, False, True, False]), LINES, texts("-")], {}),
        ("Concat", [LINES, LINES], {"axis": 0}),
        ("Gather", [LINES, np.array(-1)], {}),
        ("StringNormalizer", [LINES], {"case_change_action": "UPPER", "stopwords": ["öl"], "locale": "C.UTF-8"}),
        ("Tokenizer", [LINES], {"tokenexp": "[a-zA-Zé]+", "mark": 0, "mincharnum": 2, **TOKENIZER}),
        ("Tokenizer", [LINES], {"separators": [" ", ","], "mark": 1, "mincharnum": 1, **TOKENIZER}),
        ("Tokenizer", [LINES], {"separators": [""], "mark": 0, "mincharnum": 1, **TOKENIZER}),
        *(("TfIdfVectorizer", [texts([*"abbxb"], [*"xaxbx"])], {"mode": m, **NGRAMS}) for m in ("TF", "IDF", "TFIDF")),
        ("Cast", [np.float32([1.5, -0.1, np.nan, -np.inf, 1e20])], {"to": TensorProto.STRING}),
        ("Cast", [texts("1.5", "-2e3", "INF")], {"to": TensorProto.FLOAT}),
        ("Cast", [texts("9007199254740993", "-4")], {"to": TensorProto.INT64}),
    ],
)
def test_ops_agree_with_the_peer(op, inputs, keywords):
    assert_matches_peer(*single(op, inputs, opset=20, **keywords))


def test_a_pattern_that_backtracks_without_end_is_answered():
    model, feeds = single("RegexFullMatch", [texts("a" * 5000 + "!")], opset=20, pattern="(a+)+")
    assert run(model, feeds)[0].tolist() == [False]
    with pytest.raises(gm.ModelError, match="RE2 cannot read"):
        load(single("RegexFullMatch", [LINES], opset=20, pattern=r"(a)\1")[0])


@pytest.mark.parametrize("device", DEVICES)
def test_text_and_bytes_with_one_content_are_one_string(device):
    program = gm.compile(load(single("Equal", [LINES, LINES], opset=20)[0]), device)
    found = program.run({"x0": ["é", b"\xff", "a\0"], "x1": texts("é".encode(), b"\xff", "a")}, ["y0", "x1"])
    assert (found["y0"].tolist(), found["x1"].tolist()) == ([True, True, False], ["é", b"\xff", "a"])


@pytest.mark.parametrize("value", [["a", 1], texts("a", None), np.zeros(2), ["\ud800"], [["a"], "b"]])
def test_what_is_no_string_is_refused(value):
    with pytest.raises(gm.InputError, match="Input 'x0'"):
        run(single("Identity", [LINES])[0], {"x0": value})


def test_strings_are_no_numbers():
    with pytest.raises(gm.ModelError, match="string"):
        load(single("Add", [LINES, LINES])[0])
    program = gm.compile(load(single("Identity", [LINES])[0]))
    for op in "Sum", "Argmax", "Any", "Mean":
        with pytest.raises(gm.GraphmillError, match="string"):
            program.evaluate(gm.Request({"x0": LINES}, reductions=[gm.Reduction("r", "y0", op)]))
    with pytest.raises(gm.GraphmillError):
        program.gradients({"x0": LINES}, "y0", ["x0"])


def test_stored_strings_never_come_from_raw_bytes():
    model = parse("() => (string[1] y) {y = Identity(w)}")
    model.graph.initializer.append(TensorProto(name="w", data_type=TensorProto.STRING, dims=[1], raw_data=b"12345678"))
    with pytest.raises(gm.ModelError, match="do not fill"):
        load(model)


@pytest.mark.parametrize(
    "body",
    [
        "a = StringConcat(x, x) b = StringConcat(a, a) c = StringConcat(b, b) y = StringConcat(c, c)",
        "n = Constant<value_ints = [100]>() y = Expand(x, n)",
    ],
)
def test_the_characters_count_towards_the_memory_limit(body):
    program = gm.compile(load(parse(f"(string[1] x) => (string[N] y) {{ {body} }}")), limits=gm.Limits(memory=1 << 20))
    assert program.run({"x": ["a"]})["y"].size
    with pytest.raises(gm.LimitError):
        program.run({"x": ["a" * 100_000]})


def test_pictures_are_decoded_within_the_limit():
    image = pytest.importorskip("PIL.Image")
    pixels, file = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8), io.BytesIO()
    image.fromarray(pixels).save(file, "PNG")
    model, feeds = single("ImageDecoder", [np.frombuffer(file.getvalue(), np.uint8)], opset=20, pixel_format="BGR")
    np.testing.assert_array_equal(run(model, feeds)[0], pixels[..., ::-1], strict=True)
    with pytest.raises(gm.InputError, match="whole picture"):
        run(model, {"x0": feeds["x0"][:200]})
    with pytest.raises(gm.LimitError, match="decoded picture"):
        gm.compile(load(model), limits=gm.Limits(memory=10_000)).run(feeds)
