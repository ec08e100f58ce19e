"""Recognising a Hugging Face folder, and choosing its ONNX file."""

import pytest

import graphmill_engine as gm
from graphmill_engine.formats.huggingface.assembly import Assembly
from graphmill_engine.formats.huggingface.files import ModelFiles
from graphmill_engine.formats.huggingface.tokens import detokenize, tokenize
from graphmill_engine.hosting import Folder
from hub_folders import tokenizer, write_folder
from onnx_models import parse


def adding(number):
    return parse(f"(float[n] x) => (float[n] y) <float k = {{{number}}}> {{ y = Add(x, k) }}")


VARIANTS = {"config.json": {}, "onnx/model_int8.onnx": adding(1), "onnx/model.fp16.onnx": adding(2)}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"onnx/model.onnx": adding(3)}, 3),
        ({"onnx/model.onnx": adding(3), "model.onnx": adding(4)}, 4),
        ({"onnx/model.onnx": adding(3), "graphmill.json": {"variant": "int8"}}, 1),
        ({"onnx/model_int8.onnx": None}, 2),
    ],
)
def test_the_variant_is_the_chosen_the_plain_or_the_only_one(tmp_path, files, expected):
    graph = gm.load(write_folder(tmp_path, VARIANTS | files))
    assert gm.compile(graph, "numpy").run({"x": [0]})["y"] == [expected]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"no plain 'model.onnx'. Choose one of 'fp16', 'int8' .* 'graphmill.json'"),
        ({"graphmill.json": {"variant": "q4"}}, "no variant 'q4'"),
        ({"graphmill.json": {"varient": "q4"}}, "'graphmill.json' has settings that are not supported: 'varient'"),
        ({"graphmill.json": {"variant": 4}}, "'graphmill.json': Expected a string for the setting 'variant'"),
        ({"graphmill.json": b"{"}, "'graphmill.json' is not valid JSON"),
        ({"model.onnx": b"version https://git-lfs"}, "The file 'model.onnx'"),
        (dict.fromkeys(VARIANTS) | {"config.json": {}, "model.safetensors": b""}, "no ONNX file.*optimum-cli"),
    ],
)
def test_errors_name_the_file(tmp_path, files, message):
    with pytest.raises(gm.ModelError, match=message):
        gm.load(write_folder(tmp_path, VARIANTS | files))


def test_text_goes_to_tokens_and_back(tmp_path):
    files = {"tokenizer.json": tokenizer(), "tokenizer_config.json": {"clean_up_tokenization_spaces": True}}
    write_folder(tmp_path, files | {"config.json": {"n_positions": 6}})
    assembly = Assembly(ModelFiles(Folder(tmp_path)), gm.Limits(), None)
    graph = assembly.graph([detokenize(assembly, "again", tokenize(assembly).ids)])
    found = gm.compile(graph).run({"text": ["Cats sat.", "", "a dog ran on the mat"]}, ["again", "truncated"])
    assert found["again"].tolist() == ["cats sat.", "", "a dog ran on"]
    assert found["truncated"].tolist() == [False, False, True]
