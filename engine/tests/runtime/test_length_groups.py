"""Texts run in groups of about one length, and requests merge, only where no answer can change."""

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill_engine.pool.batching import plan_merger
from graphmill_engine.runtime.length_groups import HOST_COSTS, groups_of
from hub_folders import embedding_alone, file_bytes, picture_folder, text_folder, text_model
from pool_helpers import FakeDevice, held

TEXTS = ["a " * count for count in (1, 60, 2, 58, 1)]
LONG = {"max_position_embeddings": 100}


def shapes_run(folder, monkeypatch, **asked):
    """Those of the padded ids that the model got as a stage of its own."""
    program, shapes = gm.compile(gm.load(folder), "numpy"), []
    evaluate = program._evaluator.evaluate

    def noting(prepared, request, run):
        shapes.extend(value.shape for key, value in request.inputs.items() if key == "padded")
        return evaluate(prepared, request, run)

    monkeypatch.setattr(program._evaluator, "evaluate", noting)
    program.evaluate(gm.Request({"text": TEXTS}, **asked))
    return shapes


def test_little_work_goes_to_padding():
    lengths = np.random.default_rng(0).integers(5, 201, 160)
    groups = list(groups_of(lengths, HOST_COSTS))
    assert sorted(text for group in groups for text in group) == list(range(160))
    assert sum(len(group) * lengths[group].max() for group in groups) < 1.04 * lengths.sum()
    assert len(groups) < 32


def test_texts_of_about_one_length_share_a_run(tmp_path, monkeypatch):
    assert shapes_run(text_folder(tmp_path, config=LONG), monkeypatch) == [(2, 62), (3, 4)]


def test_a_group_has_one_length_where_padding_could_matter(tmp_path, monkeypatch):
    expected, options = [(1, 62), (1, 60), (1, 4), (2, 3)], gm.Options(force_deterministic_algorithms=True)
    assert shapes_run(text_folder(tmp_path, config=LONG), monkeypatch, options=options) == expected
    assert shapes_run(text_folder(tmp_path, config=LONG | {"model_type": "convbert"}), monkeypatch) == expected
    assert plan_merger(gm.load(tmp_path), gm.Request({"text": TEXTS})) is None


def test_each_text_runs_alone_where_its_neighbours_could_matter(tmp_path, monkeypatch):
    model = text_model(after="top = ReduceMax(states)  last_hidden_state = Add(states, top)")
    folder = text_folder(tmp_path, config=LONG, **{"model.onnx": model})
    assert [rows for rows, _ in shapes_run(folder, monkeypatch)] == [1] * 5
    assert plan_merger(gm.load(folder), gm.Request({"text": TEXTS})) is None


@pytest.mark.parametrize(
    "asked",
    [
        {"outputs": ["last_hidden_state"]},
        {"outputs": ["embedding"], "reductions": [gm.Reduction("mean", "last_hidden_state", "Mean", 0)]},
    ],
)
def test_a_request_that_sees_the_padding_runs_whole_and_alone(tmp_path, monkeypatch, asked):
    assert shapes_run(text_folder(tmp_path), monkeypatch, **asked) == []
    assert plan_merger(gm.load(tmp_path), gm.Request({"text": TEXTS}, **asked)) is None


def test_what_follows_the_groups_sees_the_whole_batch(tmp_path):
    reductions = [gm.Reduction("total", "embedding", "Sum", "batch")]
    request = gm.Request({"text": TEXTS}, ["token_count", "pooled"], reductions=reductions)
    result = gm.compile(gm.load(text_folder(tmp_path)), "numpy").evaluate(request)
    np.testing.assert_allclose(result.reductions["total"], sum(map(embedding_alone, TEXTS)), atol=1e-5)
    assert result.outputs["token_count"].tolist() == [3, 12, 4, 12, 3]


@pytest.mark.parametrize("kind", ["encoder", "classifier", "pairs", "pictures"])
def test_merged_requests_get_their_own_answers(tmp_path, kind):
    if kind == "pictures":
        folder, parts = picture_folder(tmp_path), [{"image": [file_bytes(colour)]} for colour in ("red", "blue")]
    else:
        folder, parts = text_folder(tmp_path, 0 if kind == "encoder" else 3), [{"text": TEXTS}, {"text": ["cats"]}]
    requests = [gm.Request(part | ({"text_pair": part["text"][::-1]} if kind == "pairs" else {})) for part in parts]
    program = gm.compile(gm.load(folder), "numpy")
    merger = plan_merger(program.graph, requests[0])
    whole, counts = merger.merge(requests)
    for request, found in zip(requests, merger.split(program.evaluate(whole), counts), strict=True):
        alone = program.evaluate(request)
        np.testing.assert_equal(found.truncated, alone.truncated)
        np.testing.assert_equal(found.outputs.pop("labels", None), alone.outputs.pop("labels", None))
        np.testing.assert_allclose(*found.outputs.values(), *alone.outputs.values(), atol=1e-6)


def test_waiting_requests_of_the_nearest_lengths_share_a_run(tmp_path):
    device = FakeDevice()
    with gm.Pool([device], max_batch=3) as pool, held(pool, device):
        model = pool.add(gm.load(text_folder(tmp_path)))
        futures = [pool.submit(model, gm.Request({"text": np.array([text], object)})) for text in TEXTS]
    assert [future.result().batch_size for future in futures] == [3, 2, 3, 2, 3]
    for future, text in zip(futures, TEXTS, strict=True):
        np.testing.assert_allclose(future.result().result.outputs["embedding"], [embedding_alone(text)], atol=1e-6)
