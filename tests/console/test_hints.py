"""What the console works out about a model's pictures, words and labels."""

import pytest

import graphmill_engine as gm
from console_models import PICTURE_LABELS, picture_classifier, text_classifier
from drawn_graphs import layers
from graphmill.console.hints import hints, words
from hub_folders import WORDS


def test_a_picture_classifier(tmp_path):
    found = hints(gm.load(picture_classifier(tmp_path)))
    assert (found["files"], found["pixels"]) == ([("image", "picture")], "pixels")
    assert found["labels"] == PICTURE_LABELS
    assert (found["logits"], found["tokens"]) == ("logits", None)


def test_the_words_are_the_vectors_that_are_looked_up(tmp_path):
    graph = gm.load(text_classifier(tmp_path))
    assert hints(graph)["embedded"] == "model/vectors"
    assert hints(gm.load(tmp_path / "model.onnx"))["embedded"] == "vectors"
    assert words(graph, map(WORDS.index, ["[CLS]", "猫"])) == ["[CLS]", "猫"]


def test_a_plain_graph_has_none():
    graph = gm.load(layers())
    assert not any(hints(graph).values())
    with pytest.raises(gm.InputError, match="no tokeniser"):
        words(graph, [1])
