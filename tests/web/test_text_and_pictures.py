"""Hugging Face folders over HTTP, through our routes and through OpenAI's and Cohere's clients."""

import base64
import shutil

import cohere
import numpy as np
import openai
import pytest

import graphmill
from hub_folders import answer_alone, embedding_alone, file_bytes, picture_folder, text_folder, tokenizer
from servers import connect, start_server

TEXTS = ["The cat sat.", "", "a dog ran. " * 50]
EMBEDDINGS = np.array(list(map(embedding_alone, TEXTS)))
SCORES = 1 / (1 + np.exp([-answer_alone("a cat", text, 1)[0] for text in TEXTS]))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    top = tmp_path_factory.mktemp("folders")
    folders = [text_folder(top / "encoder"), text_folder(top / "reranker", 1), picture_folder(top / "colours")]
    with start_server(top, files=folders) as running:
        yield running


@pytest.fixture(scope="module")
def embeddings(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.embeddings


def test_a_reply_says_which_texts_were_cut(server, client):
    short = client.post("/v1/models/encoder/evaluate", json={"inputs": {"text": TEXTS[:2]}}).json()
    assert list(short) == ["outputs", "reductions", "gradients"]
    long = client.post("/v1/models/encoder/evaluate", json={"inputs": {"text": TEXTS}}).json()
    assert long["truncated"]["text"]["data"] == [False, False, True]
    with graphmill.Client(server.url) as ours:
        result = ours.evaluate("encoder", {"text": TEXTS})
    np.testing.assert_allclose(result.outputs["embedding"], EMBEDDINGS, atol=1e-6)
    assert result.truncated["text"].tolist() == [False, False, True]
    inputs = [{"name": name, "datatype": "BYTES", "shape": [3], "data": TEXTS} for name in ("text", "text_pair")]
    assert client.post("/v2/models/reranker/infer", json={"inputs": inputs}).json()["parameters"] == {"truncated": 1}


def test_pictures_come_as_base64_as_parts_or_as_a_data_file(client, tmp_path):
    path, red, blue = "/v1/models/colours/evaluate", file_bytes("red", "JPEG"), file_bytes("blue")
    as_text = client.post(path, json={"inputs": {"image": [base64.b64encode(file).decode() for file in (red, blue)]}})
    assert as_text.json()["outputs"]["labels"]["data"][::3] == ["red", "blue"]
    assert client.post(path, files=[("inputs/image", red), ("inputs/image", blue)]).json() == as_text.json()
    assert client.post(path, files={"inputs/image": b"P4 9000 9000 \xff"}).status_code == 413
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.jpg").write_bytes(red)
    shutil.make_archive(tmp_path / "all", "zip", tmp_path / "in")
    for content in red, (tmp_path / "all.zip").read_bytes():
        assert '[["red",' in client.post(f"{path}-data?stream=true", content=content).text


def test_a_folder_is_uploaded_as_an_archive(client, tmp_path):
    archive = shutil.make_archive(tmp_path / "model", "gztar", tmp_path, text_folder(tmp_path / "top").name)
    with open(archive, "rb") as file:
        assert client.put("/v1/models/uploaded", content=file.read()).status_code == 201
    reply = client.post("/v1/embeddings", json={"model": "uploaded", "input": TEXTS})
    np.testing.assert_allclose([each["embedding"] for each in reply.json()["data"]], EMBEDDINGS, atol=1e-6)
    assert reply.headers["graphmill-truncated"] == "1"


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "ann"}])
def test_openai_embeds_texts(embeddings, options):
    reply = embeddings.create(model="encoder", input=TEXTS, **options)
    np.testing.assert_allclose([each.embedding for each in reply.data], EMBEDDINGS, atol=1e-6)
    assert [each.index for each in reply.data] == [0, 1, 2]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("encoder", 20, 20)


def test_openai_takes_one_text_tokens_and_dimensions(embeddings):
    ids = [tokenizer().encode(text).ids for text in TEXTS[:2]]
    for given, count, tokens in (TEXTS[0], 1, 6), (ids[0], 1, 6), (ids, 2, 8):
        reply, kept = embeddings.create(model="encoder", input=given, dimensions=3), EMBEDDINGS[:count, :3]
        expected = kept / np.linalg.norm(kept, axis=1, keepdims=True)
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
        assert reply.usage.total_tokens == tokens


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": "missing"}, openai.NotFoundError, "missing"),
        ({"model": "../no name"}, openai.NotFoundError, "no name"),
        ({"model": "colours"}, openai.BadRequestError, "makes no embeddings"),
        ({"dimensions": 5}, openai.BadRequestError, "at most the model's 4"),
        ({"dimensions": 0}, openai.BadRequestError, "dimensions"),
        ({"input": []}, openai.BadRequestError, "empty"),
        ({"input": ["a", [1]]}, openai.BadRequestError, "a list of either"),
        ({"input": [1, 2.5]}, openai.BadRequestError, "2.5"),
        ({"input": [1] * 13}, openai.BadRequestError, "at most 12 tokens"),
        ({"input": [1, 999]}, openai.BadRequestError, "999"),
    ],
)
def test_openai_reads_our_errors(embeddings, changes, error, message):
    with pytest.raises(error) as raised:
        embeddings.create(**{"model": "encoder", "input": "a"} | changes)
    assert message in raised.value.body["message"]
    assert raised.value.type == "invalid_request_error"


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere_reranks(server, kind):
    with connect(server.url) as connection:
        client = kind(api_key="unused", base_url=server.url, httpx_client=connection)
        reply = client.rerank(model="reranker", query="a cat", documents=TEXTS, top_n=2)
        assert [each.index for each in reply.results] == np.argsort(-SCORES)[:2].tolist()
        np.testing.assert_allclose([each.relevance_score for each in reply.results], -np.sort(-SCORES)[:2], atol=1e-6)
        assert reply.meta.warnings == ["The documents [2] were cut to the model's length."]
        with pytest.raises(cohere.BadRequestError) as raised:
            client.rerank(model="encoder", query="a cat", documents=TEXTS)
        assert "no reranker" in raised.value.body["message"]


def test_cohere_gets_its_documents_back(server):
    documents = [{"text": text} for text in TEXTS]
    with connect(server.url) as connection:
        client = cohere.Client(api_key="unused", base_url=server.url, httpx_client=connection)
        reply = client.rerank(model="reranker", query="a cat", documents=documents, return_documents=True)
    assert [each.document.text for each in reply.results] == [TEXTS[at] for at in np.argsort(-SCORES)]
