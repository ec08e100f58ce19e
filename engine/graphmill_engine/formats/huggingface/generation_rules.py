"""What a folder's `generation_config.json` asks of generated tokens."""

from graphmill_engine.core.token_choice import Rules
from graphmill_engine.formats.huggingface.files import ModelFiles
from graphmill_engine.formats.huggingface.settings import Settings
from graphmill_engine.formats.huggingface.tokens import model_length
from graphmill_engine.ops.attributes import COUNT, COUNTS, NULL, NUMBER, either, list_of
from graphmill_engine.support.errors import ModelError, UnsupportedError, listing

GENERATION_CONFIG = "generation_config.json"
_NOT_FOLLOWED = {
    "constraints": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "sequence_bias": None,
    "stop_strings": None,
}
"""Settings that would change even greedy tokens, each with the value that turns it off."""


def generation_settings(files: ModelFiles) -> Settings:
    """Older models keep them in `config.json`."""
    return files.settings(GENERATION_CONFIG) if GENERATION_CONFIG in files.names else files.config


def forced_tokens(settings: Settings) -> dict[int, int]:
    """By position. The file may leave some open."""
    pairs = settings.get("forced_decoder_ids", list_of(list_of(either(COUNT, NULL))), ())
    if any(len(pair) != 2 or pair[0] is None for pair in pairs):
        raise ModelError(f"Expected pairs of a position and a token for 'forced_decoder_ids' in {settings.file!r}.")
    return {position: token for position, token in pairs if token is not None}


def read_rules(files: ModelFiles) -> Rules:
    settings = generation_settings(files)
    if unknown := [name for name, off in _NOT_FOLLOWED.items() if settings.values.get(name) not in (None, off)]:
        raise UnsupportedError(f"The file {settings.file!r} has settings that are not supported: {listing(unknown)}.")
    stop, forced = settings.get("eos_token_id", COUNTS, ()), forced_tokens(settings)
    if (first := settings.get("forced_bos_token_id", COUNT)) is not None:
        forced[1] = first
    if not 0 < (penalty := settings.get("repetition_penalty", NUMBER, 1.0)) < float("inf"):
        raise ModelError(f"Expected a positive 'repetition_penalty' in {settings.file!r}, but got {penalty}.")
    banned = settings.get("bad_words_ids", list_of(COUNTS), ())
    return Rules(
        stop=stop,
        start=settings.get("bos_token_id", COUNT),
        forced=tuple(forced.items()),
        forced_last=settings.get("forced_eos_token_id", COUNTS, ()),
        suppressed=settings.get("suppress_tokens", COUNTS, ()),
        suppressed_first=settings.get("begin_suppress_tokens", COUNTS, ()),
        banned=tuple(run for run in banned if run and not (len(run) == 1 and run[0] in stop)),
        unique_runs=settings.get("no_repeat_ngram_size", COUNT, 0),
        repetition_penalty=penalty,
        least_length=settings.get("min_length", COUNT, 0),
        least_new=settings.get("min_new_tokens", COUNT, 0),
        top_k=settings.get("top_k", COUNT, 0),
        positions=files.config.get("max_target_positions", COUNT) or model_length(files),
    )


def start_token(files: ModelFiles) -> int:
    """The one from which the decoder of an encoder starts."""
    for settings in generation_settings(files), files.config:
        if (token := settings.get("decoder_start_token_id", COUNT)) is not None:
            return int(token)
    raise ModelError(f"Neither {GENERATION_CONFIG!r} nor {files.config.file!r} has a 'decoder_start_token_id'.")
