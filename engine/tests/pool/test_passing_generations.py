"""While every worker generates text, other models still get their answers."""

import threading

import graphmill_engine as gm
from decoder_folders import text_folder
from graphmill_engine.core.token_choice import Answer
from pool_helpers import dense, random, wait_until


def test_other_models_pass_a_queue_of_generations(tmp_path, monkeypatch):
    gate, add, answers = threading.Event(), Answer.add, set()

    def add_slowly(answer, logits):
        answers.add(answer)
        assert gate.wait(60)
        add(answer, logits)

    monkeypatch.setattr(Answer, "add", add_slowly)
    with gm.Pool(["numpy"], workers=1) as pool:
        writer, other = pool.add(gm.load(text_folder(tmp_path))), pool.add(dense())
        generations = [pool.submit(writer, gm.Request({"text": ["cat"], "max_new_tokens": 2})) for _ in range(3)]
        try:
            wait_until(lambda: answers)
            for future in [pool.submit(other, gm.Request({"x": random(0, rows, 3)})) for rows in (1, 2, 3)]:
                assert future.result(20).result.outputs["z"].shape[1] == 4
            assert len(answers) == 1  # The model's own requests wait their turn.
        finally:
            gate.set()
        assert [len(future.result(20).result.outputs["generated_ids"][0]) for future in generations] == [2, 2, 2]
