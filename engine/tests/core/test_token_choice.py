"""The rules by which tokens are chosen, for a model whose logits never change."""

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill_engine.core.token_choice import Answer, Rules, Wishes


def answer(count=5, logits=(4, 3, 2, 1), temperature=0.0, top_p=1.0, **rules):
    made = Answer([3], Rules(**rules), Wishes(count, temperature, top_p, 0))
    while not made.is_over:
        made.add(np.float32(logits))
    return made.new_tokens


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"stop": (0,)}, [0]),
        ({"stop": (0,), "keeps_stop": False}, []),
        ({"stop": (0,), "least_new": 2}, [1, 1, 0]),
        ({"stop": (0,), "least_length": 2}, [1, 0]),
        ({"suppressed": (0, 1)}, [2, 2, 2, 2, 2]),
        ({"suppressed_first": (0,)}, [1, 0, 0, 0, 0]),
        ({"suppressed_first": (0,), "forced": ((1, 2),)}, [2, 1, 0, 0, 0]),
        ({"forced_last": (3,)}, [0, 0, 0, 0, 3]),
        ({"banned": ((0, 0), (1,))}, [0, 2, 0, 2, 0]),
        ({"unique_runs": 2}, [0, 0, 1, 0, 2]),
        ({"repetition_penalty": 2.5}, [0, 1, 2, 0, 0]),
        ({"opening": ((3,), (2, 1)), "banned": ((1, 0),)}, [1, 1, 1, 1, 1]),
        ({"positions": 3}, [0, 0, 0]),
    ],
)
def test_rules(rules, expected):
    assert answer(**rules) == expected


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"temperature": 1}, [0.4, 0.1, 0.3, 0.2]),
        ({"temperature": 0.5}, [16 / 30, 1 / 30, 9 / 30, 4 / 30]),
        ({"temperature": 1, "top_p": 0.65}, [4 / 7, 0, 3 / 7, 0]),
        ({"temperature": 1, "top_k": 3}, [4 / 9, 0, 3 / 9, 2 / 9]),
    ],
)
def test_samples_have_the_right_shares(settings, shares):
    counts = np.bincount(answer(3000, np.log([0.4, 0.1, 0.3, 0.2]), **settings), minlength=4)
    np.testing.assert_allclose(counts / 3000, shares, atol=0.03)
    assert (counts == 0).tolist() == [share == 0 for share in shares]


def test_logits_that_allow_no_choice():
    with pytest.raises(gm.InputError, match="nan"):
        answer(logits=[1, np.nan])
