"""Whisper: from a sound file to the features of its windows, and the tokens that say which language to write."""

from dataclasses import replace
from functools import partial

from graphmill_engine.core.calls import host
from graphmill_engine.core.movement import broadcast
from graphmill_engine.core.node import INT64, STRING, Array, Node
from graphmill_engine.core.strings import string_array, text_of
from graphmill_engine.core.token_choice import Tokens
from graphmill_engine.formats.huggingface.assembly import Assembly
from graphmill_engine.formats.huggingface.decoders import STATES
from graphmill_engine.formats.huggingface.generating import USUAL_NEW_TOKENS, generate, own_node
from graphmill_engine.formats.huggingface.generation_rules import (
    forced_tokens,
    generation_settings,
    read_rules,
    start_token,
)
from graphmill_engine.formats.huggingface.settings import Settings
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Variable
from graphmill_engine.ops.attributes import BOOLEAN, COUNT, OBJECT, POSITIVE, REQUIRED, TEXT, choice, integer
from graphmill_engine.support.errors import InputError, ModelError, listing

_PROCESSOR = "preprocessor_config.json"
_FOLLOWED = ("chunk_length", "feature_size", "hop_length", "n_fft", "sampling_rate")
_ONE_CHOICE = {"dither": integer(0, 0), "padding_value": integer(0, 0), "padding_side": choice("right")}
_WITHOUT_EFFECT = (
    *("feature_extractor_type", "processor_class", "return_attention_mask"),
    *("mel_filters", "n_samples", "nb_max_frames"),  # These follow from the others.
)
Languages = tuple[tuple[str, int], ...]
"""Codes such as "en", each with its token."""


def build_whisper(assembly: Assembly) -> Graph:
    files, settings = assembly.files, generation_settings(assembly.files)
    windows, features = _features(assembly, files.settings(_PROCESSOR))
    states, *_ = assembly.call({"input_features": features}, "encoder_model").values()
    start, languages = start_token(files), _languages(settings)
    language = assembly.optional_input("language", string_array([""], ()))
    ids = own_node(assembly, "decoder_input_ids", "StartTokens", partial(_prompts, start, languages), states, language)
    opening = ((start,), *_opening(settings, languages))
    rules = replace(read_rules(files), start=start, opening=opening, forced=(), keeps_stop=False)
    # Half a minute of speech has more tokens than other models are asked for.
    most = max(rules.positions - len(opening), 0) if rules.positions else USUAL_NEW_TOKENS
    return generate(assembly, rules, {"input_ids": ids, STATES: states}, new_tokens=most, windows=(windows, features))


def _features(assembly: Assembly, settings: Settings) -> tuple[Variable, Variable]:
    """The sequence of each clip's `windows`, and `input_features`, which has a row for each of them."""
    settings.refuse_others({*_FOLLOWED, *_ONE_CHOICE, *_WITHOUT_EFFECT})
    for name, kind in _ONE_CHOICE.items():
        settings.get(name, kind)
    seconds, bands, hop, frame, rate = (settings.get(name, POSITIVE, REQUIRED) for name in _FOLLOWED)
    samples = assembly.node("samples", "DecodeAudio", assembly.input("audio", STRING), sampleRate=rate)
    windows = assembly.node("windows", "SplitAudio", samples, windowLength=seconds * rate)
    geometry = {"sampleRate": rate, "frameLength": frame, "hopLength": hop, "bands": bands}
    levels = assembly.node("log_mel", "LogMelSpectrogram", windows, **geometry, dynamicRange=8)
    return windows, own_node(assembly, "input_features", "WhisperFeatures", lambda x: (x + 4) / 4, levels)


def _named_tokens(settings: Settings, name: str) -> dict[str, int]:
    named = Settings(settings.file, settings.get(name, OBJECT, {}))
    return {key.strip("<|>"): named.get(key, COUNT, REQUIRED) for key in named.values}


def _languages(settings: Settings) -> Languages:
    is_multilingual = settings.get("is_multilingual", BOOLEAN, True)
    return tuple(sorted(_named_tokens(settings, "lang_to_id").items())) if is_multilingual else ()


def _opening(settings: Settings, languages: Languages) -> list[Tokens]:
    """After the start: the language, the task, and that no times are wanted. A model for English has only the last."""
    forced, no_times = forced_tokens(settings), settings.get("no_timestamps_token_id", COUNT)
    if not languages:
        if sorted(forced) != list(range(1, len(forced) + 1)):
            raise ModelError(f"The file {settings.file!r} leaves the language open, but has no 'lang_to_id'.")
        return [(token,) for token in dict.fromkeys([*map(forced.get, sorted(forced)), no_times]) if token is not None]
    codes, tasks = dict(languages), _named_tokens(settings, "task_to_id")
    if (code := settings.get("language", TEXT, "").strip("<|>")) and code not in codes:
        raise ModelError(f"The file {settings.file!r}: {_unknown(code, languages)}")
    stated = codes[code] if code else forced.get(1)
    task = settings.get("task", choice(*tasks))
    rest = tasks[task] if task else forced.get(2, tasks.get("transcribe")), no_times
    return [tuple(codes.values()) if stated is None else (stated,), *((token,) for token in rest if token is not None)]


def _unknown(code: str, languages: Languages) -> str:
    known = f"one of {listing(dict(languages), len(languages))}" if languages else "nothing, with this model,"
    return f"Expected {known} for 'language', but got {code[:40]!r}."


def language_prompt(language: Array, *, start: int, languages: Languages) -> list[list[list[int]]]:
    """One row: the start, and the language's token if a request names one."""
    if not (code := text_of(language.item())) or (code == "en" and not languages):
        return [[[start]]]
    if code not in dict(languages):
        raise InputError(_unknown(code, languages))
    return [[[start, dict(languages)[code]]]]


def _prompts(start: int, languages: Languages, states: Node, language: Node) -> Node:
    row = host(language_prompt, INT64, (1, None), language, start=start, languages=languages)
    return broadcast(row, (states.shape[0], row.shape[1]))
