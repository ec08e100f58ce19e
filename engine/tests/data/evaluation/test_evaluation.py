import io
import json

import numpy as np
import onnx
import pytest

import graphmill_engine as gm
from data_models import WEIGHTS, as_ctf, classifier, error_and_loss, labelled
from data_samples import htk, png, saved
from graphmill_engine.data import blocks
from graphmill_engine.graph.reductions import REDUCTIONS

FEATURES, CLASSES = labelled(12)
SCORES = FEATURES @ WEIGHTS
LENGTHS = [3, 1, 5, 3]
SEQUENCES = as_ctf(FEATURES, CLASSES, np.repeat([9, 4, 7, 5], LENGTHS))
SEQUENCE_AXES = ("batch", "sequence")


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(model, content, reader=None, **options):
        (tmp_path / "d").write_bytes(content.encode() if isinstance(content, str) else content)
        lines, graph = [], model if isinstance(model, gm.Graph) else gm.load(model)
        options = {"device": "numpy", "write": lines.append} | options
        summary = gm.data.evaluate(graph, {"file": "d", **(reader or {})}, root=tmp_path, **options)
        records = map(json.loads, b"".join(lines).splitlines())
        return summary, {record["key"]: record["outputs"] for record in records}

    return evaluate


def steps(outputs, name="z"):
    return [step for sequence in outputs.values() for step in sequence[name]]


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("axes", [("batch",), SEQUENCE_AXES])
def test_outputs_come_in_order_with_the_error_rate_and_loss(evaluate, axes, device):
    summaries = []
    for batch_size in 1, 4, None:
        summary, outputs = evaluate(classifier(axes), SEQUENCES, batch_size=batch_size, device=device)
        assert [(key, len(value["z"])) for key, value in outputs.items()] == list(zip("9475", LENGTHS, strict=True))
        assert steps(outputs) == SCORES.tolist()
        summaries.append(summary)
    assert summaries[0] == summaries[1] == summaries[2]
    assert (summary.sequences, summary.samples, summary.bindings, summary.labels) == (4, 12, {"x": "F"}, "L")
    assert (summary.error_rate, summary.loss) == pytest.approx(error_and_loss(FEATURES, CLASSES), 1e-12)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("axis", ["all", "batch", ("batch", -1), ("batch", "sequence")], ids=str)
def test_reductions_equal_those_of_one_batch(evaluate, axis, keep):
    graph = gm.load(classifier(SEQUENCE_AXES))
    reductions = [gm.Reduction(op, "z", op, axis, keep_dimensions=keep) for op in REDUCTIONS]
    request = gm.Request({"x": gm.Sequences(FEATURES, LENGTHS)}, [], reductions=reductions)
    expected = gm.compile(graph, "numpy").evaluate(request).reductions
    small, whole = (
        evaluate(graph, SEQUENCES, reductions=reductions, batch_size=size)[0].reductions for size in (1, 99)
    )
    for op in REDUCTIONS:
        np.testing.assert_array_equal(small[op], whole[op], op)
        np.testing.assert_allclose(small[op], expected[op], 1e-5, err_msg=op, strict=True)


def test_reductions_within_a_sequence_are_written(evaluate):
    reductions = [gm.Reduction("tag", "", "Argmax", -1), gm.Reduction("sum", "z", "Sum", "sequence")]
    _, outputs = evaluate(classifier(SEQUENCE_AXES), SEQUENCES, reductions=reductions, batch_size=4)
    assert steps(outputs, "tag") == SCORES.argmax(1).tolist()
    assert outputs["9"] == {"tag": SCORES[:3].argmax(1).tolist(), "sum": [SCORES[:3].sum(0).tolist()]}


def table(rows, header=""):
    return header + "".join(",".join(map(str, row)) + "\n" for row in rows)


ROWS = list(zip(FEATURES.tolist(), CLASSES.tolist(), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        table([*row, label] for row, label in ROWS),
        table([label, *row] for row, label in ROWS),
        table(([a, label, b, c] for (a, b, c), label in ROWS), "a,Label,b,c\n"),
        table(([*row, 1 - label, label] for row, label in ROWS), "a,b,c,y0,y1\n"),
        "".join(f"{2 * label - 1} 1:{a} 2:{b} 3:{c}\n" for (a, b, c), label in ROWS),
        "".join(f"|labels {label} |in {a} {b} {c}\n" for (a, b, c), label in ROWS),
        saved(np.savez, X=FEATURES, y=CLASSES),
    ],
    ids=["label last", "label first", "named", "one-hot", "libsvm", "class numbers", "npz"],
)
def test_the_model_supplies_the_layout(evaluate, content):
    summary, outputs = evaluate(classifier(), content)
    assert steps(outputs) == SCORES.tolist()
    assert (summary.error_rate, summary.loss) == pytest.approx(error_and_loss(FEATURES, CLASSES))


def test_labels_are_not_needed_to_score(evaluate):
    for content, options in (table(FEATURES), {}), (saved(np.save, FEATURES), {}), (SEQUENCES, {"labels": False}):
        summary, outputs = evaluate(classifier(), content, **options)
        assert steps(outputs) == SCORES.tolist() and summary.loss is None


def test_a_model_that_includes_its_loss(evaluate):
    nodes = [
        {"name": "ce", "op": "CrossEntropyWithSoftmax", "inputs": ["z", "truth"]},
        {"name": "errs", "op": "ClassificationError", "inputs": ["z", "truth"]},
    ]
    model = classifier(nodes=nodes, inputs=[{"name": "truth", "shape": [2]}], outputs=["ce", "errs"])
    error, loss = error_and_loss(FEATURES, CLASSES)
    summary, outputs = evaluate(model, SEQUENCES, batch_size=5)
    assert summary.reductions == pytest.approx({"ce": 12 * loss, "errs": 12 * error})
    assert summary.error_rate == error and steps(outputs) == SCORES.tolist()
    summary, outputs = evaluate(model, table(FEATURES))
    assert summary.reductions == {} and steps(outputs) == SCORES.tolist()


def test_the_loss_follows_the_last_op(evaluate):
    model = classifier(nodes=[{"name": "p", "op": "Softmax", "inputs": ["z"]}], outputs=["p"])
    summary, _ = evaluate(model, SEQUENCES)
    assert (summary.loss_name, summary.loss) == ("CrossEntropy", pytest.approx(error_and_loss(FEATURES, CLASSES)[1]))
    summary, _ = evaluate(classifier(), saved(np.savez, x=FEATURES, target=SCORES + 1))
    assert (summary.loss_name, summary.loss, summary.error_rate) == ("SquaredError", 2, None)


def test_binding(evaluate):
    assert evaluate(classifier(), "|a 1 2 3 |x 1")[0].bindings == {"x": "x"}
    assert evaluate(classifier(sparse=True), "|a 0:1 |b 1:1 |c 7:1")[0].bindings == {"x": "b"}
    assert evaluate(classifier(), "|a 1 2 3 |b 0 0 1", bind={"x": "b"})[1] == {"0": {"z": [[-2, 0.25]]}}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("|a 1 2 3 |b 1 2 3", {}, r"not clear which stream feeds the input 'x'.*'a' \(3\), 'b' \(3\).*--bind x="),
        ("|a 1 2 3 4", {}, "No stream fits the input 'x'"),
        ("|x 1 2 3 4", {}, r"'x' \(4\) does not fit 'x', of dimension 3"),
        ("|a 1 2 3", {"bind": {"x": "aa"}}, "Did you mean 'a'"),
        ("0 |x 1 2 3 |y 0\n1 |y 1", {}, "Sequence '1': it has no sample of the stream 'x'"),
        ("1,2,3,0\n1,2,3,5\n", {"reader": {"label_column": -1}}, "Sequence '1': expected a class from 0 to 1"),
        ("1,2,3,0\n0,2,3,1\n", {}, "not clear which holds the labels"),
        ("1,2\n", {}, "the model takes 3 values, but there are 2"),
        ("", {}, "no sequences"),
        ("1,2,3\n", {"write": None, "outputs": ["z"]}, "must be saved or streamed"),
        ("1,2,3\n", {"outputs": "z"}, "a list of outputs"),
        ("1,2,3\n", {"reductions": ["Mean"]}, "a list of gm.Reduction"),
        ("1,2,3\n", {"loss": "SquaredError"}, "A loss needs a prediction and its labels"),
        ("1,2,3\n", {"batch_size": 2.5}, "batch size of at least 1"),
        ("1,2,3\n", {"max_errors": -1}, "whole number from 0"),
        ("1,2,3\n", {"write": None}, "nothing to compute"),
        ("1,2,3\n", {"reductions": [gm.Reduction("r", "z", "Average")]}, "Expected one of 'Sum'"),
        ("1,2,3\n", {"reductions": [gm.Reduction("r", "z", "Sum", ("batch", 1))]}, "one of 1 axes"),
        ("1,2,3\n", {"cancellation": gm.Cancellation(0)}, "deadline"),
    ],
)
def test_what_is_unclear_is_an_error(evaluate, content, options, message):
    with pytest.raises(gm.GraphmillError, match=message):
        evaluate(classifier(), content, **options)


def test_skipped_records_are_counted_and_keys_keep_their_places(evaluate):
    summary, outputs = evaluate(classifier(), "|x 1 2 3 |y 0\n|x ? |y 0\n|x 1 |y 7\n|x 1 |y 1\n", max_errors=2)
    assert list(outputs) == ["0", "3"] and summary.skipped == {"damaged records": 2}
    assert "d, line 2" in summary.warnings[0]


def test_frames_get_the_context_that_the_model_implies(evaluate, tmp_path):
    (tmp_path / "f").write_bytes(htk([[1], [2]]))
    _, outputs = evaluate(classifier(), "u=f[0,1]\n")
    assert outputs == {"u": {"z": ([[1, 1, 2], [1, 2, 2]] @ WEIGHTS).tolist()}}


def test_images_are_scaled_to_the_model(evaluate, tmp_path):
    (tmp_path / "a.png").write_bytes(png(np.full((5, 7, 3), [10, 20, 30])))
    mean = {"reductionOpName": "Mean", "axisVec": [1, 2], "reductionKeepDimensions": False}
    nodes = [{"name": "z", "op": "ReduceElements", "inputs": ["x"], "attributes": mean}]
    model = {"version": 1, "inputs": [{"name": "x", "shape": [3, 2, 2]}], "nodes": nodes, "outputs": ["z"]}
    summary, outputs = evaluate(model, "a.png\t0\na.png\t1\n")
    assert steps(outputs) == [[30, 20, 10]] * 2 and summary.error_rate == 0.5


@pytest.mark.parametrize("batch", ["n", 1, 5])
def test_onnx_models_with_any_batch(evaluate, batch):
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[{batch}, 3] x) => (float[{batch}, 2] z)
        <float[3, 2] W = {{1, -1, 0.5, 2, -2, 0.25}}> {{ z = MatMul(x, W) }}"""
    graph = gm.load(onnx.parser.parse_model(text).SerializeToString())
    summary, outputs = evaluate(graph, SEQUENCES, reductions=[gm.Reduction("top", "z", "Argmax", 0)])
    assert steps(outputs) == SCORES.tolist() and summary.error_rate == error_and_loss(FEATURES, CLASSES)[0]
    assert summary.reductions["top"].tolist() == SCORES.argmax(0).tolist()


def test_labels_that_are_not_used_may_be_any_class(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_RECORDS", 1)
    (tmp_path / "a.png").write_bytes(png(np.full((1, 1, 3), 7)))
    nodes = [{"name": "z", "op": "Negate", "inputs": ["x"]}]
    model = {"version": 1, "inputs": [{"name": "x", "shape": [3, 1, 1]}], "nodes": nodes, "outputs": ["z"]}
    _, outputs = evaluate(model, "".join(f"a.png\t{label}\n" for label in range(5)), labels=False)
    assert steps(outputs) == [[[[-7]]] * 3] * 5


def test_large_integers_reach_an_integer_input_whole(evaluate):
    text = """<ir_version: 8, opset_import: ["": 17]> g (int32[n, 1] x) => (int32[n, 1] z) { z = Neg(x) }"""
    _, outputs = evaluate(onnx.parser.parse_model(text).SerializeToString(), "|x 16777217\n")
    assert steps(outputs) == [[-16777217]]


WHOLE_NUMBERS = '<ir_version: 8, opset_import: ["": 17]> g (int64[n, 1] x) => (int64[n, 1] z) { z = Neg(x) }'


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_float_in_a_binary_file_is_an_exact_integer(evaluate, dtype):
    np.save(file := io.BytesIO(), np.array([[2**60]], dtype))
    _, outputs = evaluate(onnx.parser.parse_model(WHOLE_NUMBERS).SerializeToString(), file.getvalue())
    assert steps(outputs) == [[-(2**60)]]


@pytest.mark.parametrize("text", ["|x {}\n", "|x 0:{}\n", "x\n{}\n", "1:{}\n", "a [\n{} ]\n"])
def test_a_large_number_in_text_that_is_read_as_a_narrow_float_is_refused(evaluate, text):
    model = onnx.parser.parse_model(WHOLE_NUMBERS).SerializeToString()
    with pytest.raises(gm.InputError, match="may have lost its last digits"):
        evaluate(model, text.format(2**53 + 1), {"precision": "float"})


def test_the_outputs_cannot_replace_the_data(evaluate, tmp_path):
    with pytest.raises(gm.DataError, match="would replace the data"):
        evaluate(classifier(), SEQUENCES, write={"type": "ctf", "file": tmp_path / "d"})
    assert (tmp_path / "d").read_text() == SEQUENCES


@pytest.mark.parametrize("axis", ["all", "batch", ("batch", "sequence")], ids=str)
def test_masked_reductions_equal_those_of_one_batch(evaluate, axis):
    nodes = [{"name": "mask", "op": "ReLU", "inputs": ["z"]}]
    graph = gm.load(classifier(SEQUENCE_AXES, nodes=nodes, outputs=("z", "mask")))
    reductions = [gm.Reduction(op, "z", op, axis, mask="mask") for op in (*REDUCTIONS, "L2")]
    request = gm.Request({"x": gm.Sequences(FEATURES, LENGTHS)}, [], reductions=reductions)
    expected = gm.compile(graph, "numpy").evaluate(request).reductions
    for size in 1, 99:
        found = evaluate(graph, SEQUENCES, reductions=reductions, batch_size=size, labels=False)[0].reductions
        for op, value in expected.items():
            np.testing.assert_allclose(found[op], value, 1e-5, err_msg=op, strict=True)


@pytest.mark.parametrize("size", [1, 5, 99])
def test_the_top_of_each_sample_and_of_the_whole_set(evaluate, size):
    reductions = [gm.Reduction("own", "z", "TopK", -1, k=1), gm.Reduction("best", "z", "TopK", "batch", k=3)]
    summary, outputs = evaluate(classifier(), as_ctf(FEATURES, CLASSES), reductions=reductions, batch_size=size)
    assert steps(outputs, "own.indices") == SCORES.argmax(1)[:, None].tolist()
    assert summary.reductions["best.indices"].tolist() == np.argsort(-SCORES, 0, "stable")[:3].tolist()
    assert summary.reductions["best"].tolist() == np.sort(SCORES, 0)[:-4:-1].tolist()


@pytest.mark.parametrize(
    ("reduction", "message"),
    [
        (gm.Reduction("r", op="L2", gradient="x"), "no gradients are taken over a data set"),
        (gm.Reduction("r", "z", "TopK", k=2), "one axis"),
        (gm.Reduction("r", "z", "TopK", "batch", k=13), "top 13 of 12"),
        (gm.Reduction("r", "z", "Sum", mask="x"), "leading axes"),
    ],
)
def test_reductions_without_a_meaning_for_a_data_set(evaluate, reduction, message):
    with pytest.raises(gm.InputError, match=message):
        evaluate(classifier(), as_ctf(FEATURES, CLASSES), reductions=[reduction])


def test_a_stream_can_feed_a_node(evaluate):
    model = classifier(nodes=[{"name": "minus", "op": "Negate", "inputs": ["z"]}], outputs=["minus"])
    for asked in None, ["m*"]:
        _, outputs = evaluate(model, "|S 1 2\n|S 3 4\n", bind={"z": "S"}, outputs=asked)
        assert steps(outputs, "minus") == [[-1, -2], [-3, -4]]
