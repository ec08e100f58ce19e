"""Folders that answer with text give the tokens of a loop in numpy that keeps no cache."""

import io

import numpy as np
import pytest
from PIL import Image

import graphmill_engine as gm
from decoder_folders import (
    POSITIONS,
    WEIGHTS,
    WIDTH,
    decoder,
    greedy,
    logits_after,
    picture_encoder,
    sound_file,
    text_encoder,
    text_folder,
    whisper_folder,
)
from graphmill_engine.core import generation, token_choice
from hub_folders import WORDS, write_folder

TEXTS = ["the cat sat on a mat", "dog"]
PROMPTS = [[WORDS.index(word) for word in text.split()] for text in TEXTS]
DEVICES = ["numpy", "cpu"]


def listed(result):
    return [ids.tolist() for ids in result["generated_ids"]]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return gm.load(text_folder(tmp_path_factory.mktemp("decoder")))


@pytest.fixture(scope="module")
def compiled(graph):
    return gm.compile(graph)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return gm.compile(gm.load(whisper_folder(tmp_path_factory.mktemp("whisper"))), "numpy")


def test_text_goes_in_and_comes_out(compiled):
    result = compiled.run({"text": TEXTS})
    assert list(result) == ["generated_text", "generated_ids"]
    assert listed(result) == [greedy(prompt, 64) for prompt in PROMPTS]
    assert len(set(listed(result)[0])) > 5
    words = [WORDS[token] for token in listed(result)[1] if token > 3]
    assert result["generated_text"][1] == " ".join(words).replace(" ##", "")


def test_the_cache_is_written_in_place_and_never_joined(compiled):
    fused = [op for step in compiled.explain() for op in step.fused]
    assert fused.count("write_rows") == 4
    assert "concatenate" not in fused


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_that_outgrows_its_room(graph, compiled, device, monkeypatch):
    monkeypatch.setattr(generation, "_SPARE_ROWS", 2)
    program = compiled if device == "cpu" else gm.compile(graph, device)
    assert listed(program.run({"text": TEXTS, "max_new_tokens": 20})) == [greedy(prompt, 20) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("models", "device"),
    [
        ({"decoder_model_merged": {"merged": True}}, "numpy"),
        ({"decoder_model": {"past": False}, "decoder_with_past_model": {}}, "numpy"),
        ({"model": {"past": False, "keeps": False}}, "numpy"),
        ({"model": {"copies": True}}, "numpy"),
        ({"model": {"copies": True}}, "cpu"),
    ],
)
def test_other_forms_of_decoder(tmp_path, models, device):
    folder = text_folder(tmp_path, **{stem: decoder(**form) for stem, form in models.items()})
    result = gm.compile(gm.load(folder), device).run({"text": TEXTS, "max_new_tokens": 9})
    assert listed(result) == [greedy(prompt, 9) for prompt in PROMPTS]


@pytest.mark.parametrize(("merged", "device"), [(True, "cpu"), (False, "numpy")])
def test_an_encoder_and_a_decoder_ignore_padding(tmp_path, merged, device):
    apart = {"decoder_model": decoder(cross=True, past=False), "decoder_with_past_model": decoder(cross=True)}
    models = {"decoder_model_merged": decoder(cross=True, merged=True)} if merged else apart
    folder = text_folder(tmp_path, {"decoder_start_token_id": 2}, encoder_model=text_encoder(), **models)
    result = gm.compile(gm.load(folder), device).run({"text": TEXTS, "max_new_tokens": 9})
    assert listed(result) == [greedy([2], 9, WEIGHTS["E"][prompt]) for prompt in PROMPTS]


def test_an_encoder_of_pictures(tmp_path):
    models = {"encoder_model": picture_encoder(), "decoder_model_merged": decoder(cross=True, merged=True)}
    text_folder(tmp_path, {"decoder_start_token_id": 2}, **models)
    write_folder(tmp_path, {"preprocessor_config.json": {"size": WIDTH}})
    grey = np.random.default_rng(0).integers(0, 256, (WIDTH, WIDTH), np.uint8)
    Image.fromarray(grey).save(file := io.BytesIO(), "PNG")
    result = gm.compile(gm.load(tmp_path), "numpy").run({"image": [file.getvalue()], "max_new_tokens": 9})
    assert listed(result) == [greedy([2], 9, grey / 127.5 - 1)]


def test_the_files_own_inputs_outputs_and_weights_are_nodes(graph):
    program, prompt = gm.compile(graph, "numpy"), PROMPTS[0]
    first = program.run({"text": TEXTS[:1]}, ["logits", "present.*"])
    np.testing.assert_allclose(first.pop("logits")[0, -1], logits_after(prompt), atol=1e-5)
    cache = {name.replace("present", "past_key_values"): value for name, value in first.items()}
    second = program.run({"input_ids": [[9]], **cache}, ["logits"])
    np.testing.assert_allclose(second["logits"][0, 0], logits_after([*prompt, 9]), atol=1e-5)

    padded = {"input_ids": [[0, *prompt]], "attention_mask": [[0] + [1] * len(prompt)], "max_new_tokens": 5}
    assert listed(program.run(padded)) == [greedy(prompt, 5)]
    other = {"V0": -WEIGHTS["V0"]}
    found = listed(program.run({"token_ids": [prompt], "model/V0": other["V0"], "max_new_tokens": 9}))
    assert found == [greedy(prompt, 9, weights=WEIGHTS | other)] != [greedy(prompt, 9)]


def test_the_folders_settings_stop_and_force_tokens(tmp_path):
    (first,) = greedy([2], 1)
    expected = [9, *greedy([2, 9], 3)]
    settings = {"bos_token_id": 2, "forced_bos_token_id": 9, "eos_token_id": [expected[-1]]}
    program = gm.compile(gm.load(text_folder(tmp_path, settings)), "numpy")
    result = program.run({"text": [""]}, ["generated_ids", "finished"])
    assert first != 9
    assert listed(result) == [expected[: expected.index(expected[-1]) + 1]]
    assert result["finished"].tolist() == [True]
    assert program.run({"text": [""], "max_new_tokens": 0}, ["finished"])["finished"].tolist() == [False]


def test_an_answer_ends_at_the_models_last_position(compiled):
    result = compiled.run({"text": ["cat " * (POSITIONS - 2)], "max_new_tokens": 2**62})
    assert len(listed(result)[0]) == 3


def test_sampling_follows_the_seed_whatever_else_is_in_the_batch(compiled):
    def sample(texts, seed):
        return listed(compiled.run({"text": texts, "temperature": 1.5, "top_p": 0.95, "seed": seed}))

    assert sample(TEXTS, 1)[1] == sample(TEXTS[1:], 1)[0] != sample(TEXTS[1:], 2)[0]


def test_it_stops_between_tokens(compiled, monkeypatch):
    cancellation, add, added = gm.Cancellation(), token_choice.Answer.add, []

    def add_and_cancel(answer, logits):
        added.append(add(answer, logits))
        if len(added) == 3:
            cancellation.cancel()

    monkeypatch.setattr(token_choice.Answer, "add", add_and_cancel)
    with pytest.raises(gm.CancelledError):
        compiled.evaluate(gm.Request({"text": TEXTS}, cancellation=cancellation))
    assert len(added) == 3


def test_the_cache_counts_towards_the_memory_limit(graph):
    program = gm.compile(graph, "numpy", limits=gm.Limits(memory=20_000))
    assert len(listed(program.run({"text": ["cat"], "max_new_tokens": 3}))[0]) == 3
    with pytest.raises(gm.LimitError, match="the cache"):
        program.run({"text": ["cat"], "max_new_tokens": 300})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"seed": -1}, "seed"),
        ({"text": [""]}, "no tokens"),
    ],
)
def test_bad_requests(compiled, inputs, message):
    with pytest.raises(gm.InputError, match=message):
        compiled.run({"text": TEXTS} | inputs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"sequence_bias": [[[4], 1.0]]}, "sequence_bias"), ({"suppress_tokens": [99]}, "the token 99")],
)
def test_settings_that_cannot_be_followed(tmp_path, settings, message):
    with pytest.raises(gm.ModelError, match=message):
        gm.load(text_folder(tmp_path, settings))


def test_saving_is_refused(graph, tmp_path):
    with pytest.raises(gm.UnsupportedError, match="Keep the folder"):
        graph.save(tmp_path / "saved")


def noise(seconds):
    return sound_file(np.random.default_rng(0).uniform(-1, 1, int(seconds * 2000)), 2000)


def heard(states, language=None):
    """The model has 10 positions, of which the opening takes 4."""
    language = language or 4 + int(logits_after([2], states)[4:6].argmax())
    return greedy([2, language, 6, 7], 6, states)


def test_whisper_joins_the_windows_of_each_clip(whisper):
    clips = [noise(2.5), noise(0), noise(0.5)]
    result = whisper.run({"audio": clips}, ["generated_ids", "last_hidden_state", "input_features"])
    windows = list(map(heard, result["last_hidden_state"]))
    assert listed(result) == [[*windows[0], *windows[1], *windows[2]], [], windows[3]]
    assert listed(whisper.run({"input_features": result["input_features"]})) == windows
    assert whisper.run({"audio": [noise(0)]})["generated_text"].tolist() == [""]


def test_whisper_writes_the_language_that_is_asked_for(whisper):
    for code, token in ("en", 4), ("de", 5):
        result = whisper.run({"audio": [noise(1)], "language": code}, ["generated_ids", "last_hidden_state"])
        assert listed(result) == [heard(result["last_hidden_state"][0], token)]
    with pytest.raises(gm.InputError, match=r"'de', 'en'.*'fr'"):
        whisper.run({"audio": [noise(1)], "language": "fr"})


def test_an_unknown_setting_for_sound_is_named(tmp_path):
    with pytest.raises(gm.ModelError, match="do_normalize"):
        gm.load(whisper_folder(tmp_path, do_normalize=True))
