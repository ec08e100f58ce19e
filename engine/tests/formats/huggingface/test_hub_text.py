"""Text encoders and classifiers, from their folders."""

import sys

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill_engine.ops.tokenizing import Tokenizer
from hub_folders import answer_alone, embedding_alone, text_folder, text_model, tokenizer
from onnx_models import DEVICES, parse

TEXTS = ["The cat sat on the mat.", "", "猫 кот 🙂", "a dog ran. " * 5000, "cats"]


def run(folder, inputs, outputs=None):
    return gm.compile(gm.load(folder), "numpy").run(inputs, outputs)


@pytest.mark.parametrize("device", DEVICES)
def test_each_embedding_is_what_it_would_be_alone(tmp_path, device):
    graph = gm.load(text_folder(tmp_path))
    assert [variable.name for variable in (*graph.inputs, *graph.outputs)] == ["text", "embedding"]
    result = gm.compile(graph, device).evaluate(gm.Request({"text": TEXTS}))
    np.testing.assert_allclose(result.outputs["embedding"], list(map(embedding_alone, TEXTS)), atol=1e-6)
    assert result.truncated["text"].tolist() == [False, False, False, True, False]


def test_no_texts_have_no_embeddings(tmp_path):
    assert run(text_folder(tmp_path), {"text": []})["embedding"].shape == (0, 4)


def test_the_onnx_values_can_be_asked_for_given_and_differentiated(tmp_path):
    program = gm.compile(gm.load(text_folder(tmp_path)), "numpy")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    found = program.run({"text": ["a cat", ""]}, [*names, "last_hidden_state", "model/shares", "token_count"])
    assert found["input_ids"].tolist() == [[2, 4, 6, 3], [2, 3, 0, 0]]
    assert found["token_count"].tolist() == [4, 2]
    np.testing.assert_allclose(found["last_hidden_state"][0], answer_alone("a cat"), atol=1e-6)
    expected = [embedding_alone("a cat"), embedding_alone("")]
    for given in {name: found[name] for name in names}, {"token_ids": [[2, 4, 6, 3], [2, 3]]}:
        np.testing.assert_allclose(program.run(given)["embedding"], expected, atol=1e-6)
    gradient = program.gradients({"text": ["a cat", ""]}, "embedding", ["model/words"])["model/words"]
    assert (gradient != 0).any(2).tolist() == (found["attention_mask"] == 1).tolist()


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode": "weightedmean"}, lambda x: np.arange(1, len(x) + 1) @ x),
        ({"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": True}, lambda x: np.r_[x.max(0), x.mean(0)]),
        ({"pooling_mode": ["cls", "mean_sqrt_len_tokens"]}, lambda x: np.r_[x[0], x.sum(0) / len(x) ** 0.5]),
    ],
)
def test_pooling_follows_its_file(tmp_path, settings, pool):
    found = run(text_folder(tmp_path, **{"1_Pooling/config.json": settings}), {"text": TEXTS})["embedding"]
    expected = np.array([pool(answer_alone(text)) for text in TEXTS])
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"tokenizer_config.json": {"model_max_length": 7}}, 7),
        ({"tokenizer_config.json": {"model_max_length": 1e30}}, 12),
        ({"tokenizer_config.json": {"model_max_length": 7}, "sentence_bert_config.json": {"max_seq_length": 9}}, 9),
        ({"config": {"model_type": "roberta", "pad_token_id": 1}}, 10),
    ],
)
def test_the_length_is_the_one_that_the_files_state(tmp_path, files, count):
    assert run(text_folder(tmp_path, **files), {"text": ["a " * 50]}, ["token_count"])["token_count"] == [count]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_text_is_not_tokenised_whole(monkeypatch, side):
    text = "cat" + " " * 20_000 + "the dog sat. " * 100_000 + " " * 20_000 + "mat"
    whole, cutting, sizes = tokenizer(), Tokenizer(tokenizer().to_str(), 8, side), []
    whole.enable_truncation(8, direction=side)
    encode = cutting._encode
    monkeypatch.setattr(cutting, "_encode", lambda texts, special: sizes.append(len(*texts)) or encode(texts, special))
    expected = whole.encode(text[:30_000] if side == "right" else text[-30_000:]).ids
    assert cutting.encode([[text]], True)[0].ids == expected
    assert sum(sizes) < len(text) / 5


@pytest.mark.parametrize("classes", [1, 2, 7])
def test_a_classifier_gives_its_best_labels(tmp_path, classes):
    program = gm.compile(gm.load(text_folder(tmp_path, classes)), "numpy")
    for pairs in None, TEXTS[::-1]:
        found = program.run({"text": TEXTS} | ({"text_pair": pairs} if pairs else {}))
        raised = np.exp([answer_alone(*each, classes) for each in zip(TEXTS, pairs or [None] * 5, strict=True)])
        chances = raised / (raised.sum(1, keepdims=True) + (classes == 1))
        assert found["labels"].tolist() == [[f"class {at}" for at in np.argsort(-row)[:5]] for row in chances]
        np.testing.assert_allclose(found["scores"], -np.sort(-chances)[:, :5], atol=1e-6)
    with pytest.raises(gm.InputError, match="a second text for each of the 5 texts, but got 1"):
        program.run({"text": TEXTS, "text_pair": ["a"]})


def test_another_model_keeps_its_outputs_and_its_other_inputs(tmp_path):
    model = parse("(int64[n, 5] input_ids, int64 shift) => (int64[n, 5] tags) { tags = Add(input_ids, shift) }")
    found = run(text_folder(tmp_path, **{"model.onnx": model}), {"text": ["a", "a a a a"], "shift": 10})
    assert {key: value.tolist() for key, value in found.items()} == {
        "tags": [[12, 14, 13, 10, 10], [12, 14, 14, 14, 13]]
    }


def test_a_graph_can_call_it_and_it_can_be_saved(tmp_path):
    model = gm.load(text_folder(tmp_path / "model"))
    calls = [{"name": f"of_{name}", "op": "Call", "inputs": [name], "attributes": {"model": "m"}} for name in "ab"]
    inputs = [{"name": name, "shape": [], "dtype": "string"} for name in "ab"]
    nodes = [*calls, {"name": "alike", "op": "CosDistance", "inputs": ["of_a", "of_b"]}]
    graph = gm.load({"version": 1, "inputs": inputs, "nodes": nodes, "outputs": ["alike"]}, models={"m": model})
    graph.save(tmp_path / "saved")
    found = run(tmp_path / "saved", {"a": ["a cat"], "b": ["dogs ran"]})["alike"]
    np.testing.assert_allclose(found.ravel(), embedding_alone("a cat") @ embedding_alone("dogs ran"), atol=1e-6)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": None}, "The folder has no 'tokenizer.json'"),
        ({"tokenizer.json": {"model": 3}}, "'tokenizer.json' cannot be read"),
        ({"1_Pooling/config.json": {"pooling_mode_median": True}}, "not supported: 'pooling_mode_median'"),
        ({"modules.json": [{"type": "sentence_transformers.models.Dense"}]}, "lists 'Dense', which the ONNX file"),
        ({"modules.json": [{"type": "sentence_transformers.models.Pooling"}]}, "no '1_Pooling/config.json'"),
        ({"tokenizer_config.json": {"model_max_length": "long"}}, "'tokenizer_config.json'.*'model_max_length'"),
        ({"classes": 2, "model.onnx": text_model(3)}, "'id2label' to name the model's classes 0 to 2"),
    ],
)
def test_errors_name_what_is_wrong(tmp_path, files, message):
    with pytest.raises(gm.ModelError, match=message):
        gm.load(text_folder(tmp_path, **files))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    text_folder(tmp_path, config={"max_position_embeddings": 11})
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(gm.UnsupportedError, match=r"graphmill\[text\]"):
        gm.load(tmp_path)


def test_bytes_that_are_no_text_are_refused(tmp_path):
    with pytest.raises(gm.InputError, match="UTF-8"):
        run(text_folder(tmp_path), {"text": [b"\xff\xfe"]})


def test_a_table_feeds_both_texts_and_counts_those_that_are_cut(tmp_path):
    (tmp_path / "pairs.csv").write_text(f"text,text_pair\na cat,dogs\na cat,{'mat ' * 20}\n")
    options = {"root": tmp_path, "outputs": ["logits"], "write": {"file": str(tmp_path / "out.npz")}, "device": "numpy"}
    summary = gm.data.evaluate(text_folder(tmp_path / "model", 1), "pairs.csv", **options)
    expected = [answer_alone("a cat", pair, 1) for pair in ("dogs", "mat " * 20)]
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["logits"], expected, atol=1e-6)
    assert summary.warnings == ["Texts that were cut to the model's length: 1."]
