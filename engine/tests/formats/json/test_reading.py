import base64
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphmill_engine as gm
from graphmill_engine.formats.json import fields
from json_documents import EVERY_FEATURE, dense, every_feature


def run(graph, inputs, outputs=None):
    return gm.compile(graph, "numpy").run(inputs, outputs)


def test_a_stored_version_1_document_keeps_its_meaning():
    graph = gm.load(EVERY_FEATURE.encode())
    words = [np.eye(4)[[0, 3, 1]], np.eye(4)[[2]]]
    result = run(
        graph,
        {"x": [[1, 0, 2]], "words": words, "labels": [np.array([1.0, 2.0]), np.array([5.0])]},
        ["running", "last", "rest"],
    )
    assert [steps.tolist() for steps in result["rest"]] == [[[7], [6], [2]], [[3]]]
    assert [steps.tolist() for steps in result["running"]] == [[[11], [15], [17]], [[13]]]
    assert (result["last"].tolist(), result["last"].dtype) == ([3, 5], np.float64)

    result = run(graph, {"x": [[1, 0, 2]]}, ["z", "total", "top", "top:1", "Times9", "Constant3", "U", "N"])
    assert result["z"].tolist() == [[11.5, 13.5]]
    assert result["total"].tolist() == 25
    assert (result["top"].tolist(), result["top:1"].tolist()) == ([[2, 1]], [[2, 0]])
    assert result["Times9"].tolist() == [[11, 14]]
    assert_array_equal(result["Constant3"], [[-np.inf, np.nan, np.inf]])
    # What CNTK 2.7 draws for these initialisers.
    assert_allclose(
        result["U"],
        [[-0.36612334847450256, -0.3635929524898529], [-0.048785097897052765, -0.478975772857666]],
        rtol=1e-6,
    )
    assert_allclose(result["N"], [1.926564690178416, -3.312769056551709, -0.23071925091822593], rtol=1e-12)

    assert_array_equal(graph.find("unseeded").value, result["U"])

    assert (graph.name, graph.format) == ("every feature", "json")
    assert graph.output_keys == ("z", "total", "top", "top:1", "running", "last")
    assert [(v.uid, v.shape, v.dtype.name, v.dynamic_axes, v.sparse) for v in graph.inputs] == [
        ("x", (3,), "float32", ("batch",), False),
        ("Input7", (4,), "float32", ("batch", "sequence"), True),
        ("labels", (), "float64", ("batch", "sequence:labels"), False),
        ("free", (None, 2), "float16", (), False),
    ]
    assert graph.find("unused").shape == (None, 2)
    assert graph.find("total").owner.attributes["customAttributes"] == {"note": ["kept"]}


def test_that_document_uses_every_field():
    records = (fields.DOCUMENT, fields.INPUT, fields.PARAMETER, fields.NODE, fields.BINARY)
    document = every_feature()
    stored = [*document["parameters"], *document["constants"]]
    entries = [document], document["inputs"], stored, document["nodes"], [document["parameters"][2]["value"]]
    assert [set(record.fields) for record in records] == [set().union(*listed) for listed in entries]


def test_null_is_the_same_as_leaving_a_field_out():
    document = {**dense(), "name": None, "constants": None}
    document["inputs"][0] |= {"dtype": None, "dynamicAxes": None}
    document["nodes"][0] |= {"uid": None, "attributes": {"outputRank": None}}
    assert run(gm.load(document), {"x": [[1, 0, 0]]})["z"].tolist() == [[1.5, 1.5]]


def test_a_later_version_is_refused_as_such_whatever_it_holds():
    with pytest.raises(gm.UnsupportedError, match="has version 2, but this release reads 1"):
        gm.load(b'{"version": 2, "functions": [], "nodes": {}}')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_line_ending_reads(encoding):
    text = "\r\n " + json.dumps(dense(), indent=1).replace("\n", "\r\n").replace('"z"', '"größe"')
    assert run(gm.load(text.encode(encoding)), {"x": [[1, 0, 0]]})["größe"].tolist() == [[1.5, 1.5]]


def test_a_parsed_document_is_neither_changed_nor_shared():
    document = dense()
    document["parameters"][1]["value"] = bias = np.array([1, 2], np.float32)
    graph = gm.load(document)
    bias[:] = 0
    assert document["nodes"] == dense()["nodes"]
    assert run(graph, {"x": [[0, 0, 0]]})["z"].tolist() == [[1, 2]]


def test_base64_may_be_wrapped():
    document = dense()
    wrapped = base64.encodebytes(np.arange(60, dtype="<f4").tobytes()).decode()
    document["parameters"][0]["value"] = {"dtype": "float32", "shape": [3, 20], "base64": wrapped}
    document["parameters"][1]["value"] = 0
    assert_array_equal(gm.load(document).find("W").value, np.arange(60).reshape(3, 20))


def test_the_constant_seed_switch_redraws_with_seed_1():
    document = every_feature()
    forced = gm.compile(gm.load(document), "numpy", options=gm.Options(force_constant_random_seed=True))
    drawn = gm.load(document).find("N").value
    document["parameters"][-1]["init"]["seed"] = 1
    assert_array_equal(forced.run({}, ["N"])["N"], gm.load(document).find("N").value)
    assert not np.array_equal(drawn, gm.load(document).find("N").value)


def chain(length):
    nodes = [{"name": f"n{index + 1}", "op": "Negate", "inputs": [f"n{index}"]} for index in range(length)]
    return {"version": 1, "inputs": [{"name": "n0", "shape": [1]}], "nodes": nodes[::-1], "outputs": [f"n{length}"]}


@pytest.mark.parametrize("length", [3001, pytest.param(99_999, marks=pytest.mark.slow)])
def test_a_long_chain_needs_no_recursion(length):
    assert run(gm.load(chain(length)), {"n0": [[2]]})[f"n{length}"].tolist() == [[-2]]


def changed(path, value):
    document = container = dense()
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        container = container[key]
    container[last] = value
    return document


def drawn(**fields):
    return {"name": "W", "shape": [3, 2], "init": {"type": "uniform", "range": 1}, **fields}


def binary(**fields):
    return {"dtype": "float32", "shape": [2], "base64": "AACAPwAAAEA=", **fields}


@pytest.mark.parametrize(
    ("path", "value", "fragments"),
    [
        ("version", None, ["'version' is missing"]),
        ("version", 2, ["version 2", "reads 1"]),
        ("version", "1", ["Expected 1 for the field 'version', but got '1'"]),
        ("node", [], ["no field 'node'", "Did you mean 'nodes'?"]),
        ("nodes", {}, ["Expected a list of objects for the field 'nodes'"]),
        ("nodes.1", 5, ["Entry 1 of 'nodes'", "Expected an object", "got 5"]),
        ("nodes.1.op", "Pluss", ["Node 'z'", "no op 'Pluss'", "Did you mean 'Plus'?"]),
        ("nodes.0.attributes", {"outputrank": 1}, ["Node 'xW'", "Did you mean 'outputRank'?"]),
        ("nodes.0.attributes", {"outputRank": "1"}, ["Node 'xW'", "'outputRank'", "got '1'"]),
        ("nodes.0.outputRank", 1, ["Node 'xW'", "no field 'outputRank'"]),
        ("nodes.1.inputs", ["xW"], ["Node 'z'", "but got 1"]),
        ("nodes.1.inputs", ["xw", "b"], ["Node 'z'", "Nothing is named 'xw'", "Did you mean 'xW'?"]),
        ("nodes.1.inputs", ["xW:1", "b"], ["Node 'z'", "no 'xW:1'", "last output is number 0"]),
        ("nodes.1.inputs", ["xW", 2], ["Node 'z'", "Expected a list of names"]),
        ("nodes.0.inputs", ["z", "W"], ["'xW'", "'z'", "cycle with no delay"]),
        ("nodes.1.name", "xW", ["Two entries are called 'xW'"]),
        ("nodes.1.name", None, ["Entry 1 of 'nodes'", "'name' or a 'uid'"]),
        ("nodes.1.name", "\ud800", ["surrogate"]),
        ("nodes.1.shape", [3], ["Node 'z'", "Expected the shape [3], but got [2]"]),
        ("outputs", [], ["at least one"]),
        ("outputs", ["Z"], ["'outputs'", "Did you mean 'z'?"]),
        ("inputs.0.shape", [-1, 3], ["Input 'x'", "null for a free dimension", "[-1, 3]"]),
        ("inputs.0.shape", [4], ["Node 'xW'", "[4]", "[3, 2]"]),
        ("inputs.0.dtype", "float", ["Input 'x'", "got 'float'", "Did you mean"]),
        ("inputs.0.dynamicAxes", ["sequence"], ["Input 'x'", '["batch", "sequence"]']),
        ("parameters.0.value", [[1, 2, 3], [4, 5, 6]], ["Node 'xW'", "reverse"]),
        ("parameters.0.shape", [2, 3], ["Parameter 'W'", "[2, 3], but got [3, 2]", "reverse"]),
        ("parameters.0.value", [[1, 2], [3], [5, 6]], ["Parameter 'W'", "ragged", "[1] has 1 items"]),
        ("parameters.0.value", [[1, 2], [3, [4]], [5, 6]], ["ragged", "[1][1]"]),
        ("parameters.1.value", [1, "2"], ["Parameter 'b'", "at [1]", "'2'"]),
        ("parameters.1.value", [1, None], ["got null", "at [1]"]),
        ("parameters.1.value", [True, 1], ["got true", "at [0]"]),
        ("parameters.1.value", [], ["Expected numbers"]),
        ("parameters.1.value", [1, 1e39], ["float32", "largest", "got 1e+39"]),
        ("parameters.1.value", [10**400, 1], ["largest", "beyond 1e308"]),
        ("parameters.1.value", None, ["'value' or 'init'", "neither"]),
        ("parameters.1.value", binary(shape=[3]), ["Expected 12 bytes", "holds 8"]),
        ("parameters.1.value", binary(base64="AAC*"), ["'base64' text is damaged"]),
        ("parameters.1", {"name": "b", "dtype": "float64", "value": binary()}, ["float64", "is float32"]),
        ("parameters.0", drawn(value=1), ["both"]),
        ("parameters.0", drawn(shape=None), ["'shape' is missing"]),
        ("parameters.0", drawn(dtype="float16"), ["Parameter 'W'", "not as float16"]),
        ("parameters.0", drawn(dtype="int32"), ["Parameter 'W'", "'int32'"]),
        ("parameters.0", drawn(init={"type": "Normal"}), ["Did you mean 'normal'?"]),
        ("parameters.0", drawn(init={"type": "normal", "stddev": 1}), ["Did you mean 'stdDev'?"]),
        ("parameters.0", drawn(init={"type": "uniform", "range": -1}), ["not negative", "'range'"]),
        ("parameters.0", drawn(init={"type": "uniform", "range": 1e300}), ["overflow float32"]),
    ],
)
def test_a_fault_is_named(path, value, fragments):
    for source in (changed(path, value), json.dumps(changed(path, value)).encode()):
        with pytest.raises(gm.ModelError) as caught:
            gm.load(source)
        assert [fragment for fragment in fragments if fragment not in str(caught.value)] == [], str(caught.value)


def test_a_size_beyond_64_bits_is_refused():
    document = changed("inputs.0.shape", [2**31 - 1] * 3)
    document["nodes"] = [{"name": "z", "op": "Reshape", "inputs": ["x"], "attributes": {"newShape": [-1]}}]
    with pytest.raises(gm.ModelError, match=r"'z'.*overflows"):
        gm.load(document)


def test_an_ambiguous_name_lists_the_uids():
    document = every_feature()
    document["outputs"] = ["twin"]
    with pytest.raises(gm.ModelError, match=r"'twin' is ambiguous.*'Times1', 'PastValue2'"):
        gm.load(document)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(dense()).encode()[:-20], "cut short"),
        (b'{"version": 1,\n "outputs": ["z",]}', "line 2.*trailing comma"),
        (b'// a model\n{"version": 1}', "no comments"),
        (b'```json\n{"version": 1}\n```', "Markdown fence"),
        (b"", "empty"),
        (b'{"name": "caf\xe9"}', "not valid utf-8 at byte 13"),
        (b'{"name": "z", "op": "Plus", "op": "Minus"}', "'op' appears twice in an object named 'z'"),
        (b'{"version": 1e999}', "1e999 overflows"),
        (b'{"version": ' + b"9" * 5000 + b"}", "digits"),
        (b"[1, 2]", "Expected an object"),
        (b"hello", "none of these"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_text_is_explained(content, message):
    with pytest.raises(gm.ModelError, match=message):
        gm.load(content)


def self_containing():
    document = dense()
    document["nodes"] += [document, document]
    return document


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        (lambda: chain(11), "nodes"),
        (lambda: b"[" * 100 + b"]" * 100, "nesting"),
        (lambda: b"[" * 500_000, "nesting"),
        (self_containing, "nesting"),
        (lambda: changed("inputs.0.shape", [1] * 33), "rank"),
        (lambda: changed("parameters.0", drawn(shape=[2**31 - 1] * 4)), "memory"),
        (lambda: changed("constants", [{"name": name, "shape": [150], "value": 0} for name in "pq"]), "memory"),
    ],
)
def test_limits_hold(source, limit):
    with pytest.raises(gm.LimitError) as caught:
        gm.load(source(), limits=gm.Limits(nodes=10, memory=1000))
    assert caught.value.limit == limit
