"""Generation keeps its cache on the card."""

import graphmill_engine as gm
from decoder_folders import WEIGHTS, decoder, greedy, text_encoder, text_folder


def test_the_tokens_are_those_of_the_reference(machine, tmp_path):
    models = {"encoder_model": text_encoder(), "decoder_model_merged": decoder(cross=True, merged=True)}
    program = gm.compile(gm.load(text_folder(tmp_path, {"decoder_start_token_id": 2}, **models)), "cuda:0")
    for _ in range(3):  # A third run would be a replay.
        found = program.run({"text": ["the cat", "dog"], "max_new_tokens": 4})["generated_ids"]
        assert [ids.tolist() for ids in found] == [greedy([2], 4, WEIGHTS["E"][ids]) for ids in ([5, 6], [7])]
