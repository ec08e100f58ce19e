import pytest

from data.fuzzing import compare_ctf_parsers, fuzz
from data.samples import SAMPLES


@pytest.mark.parametrize("name", SAMPLES)
def test_damage_gives_values_or_a_clear_error(name, tmp_path):
    assert fuzz(name, tmp_path, seed=0, rounds=40) > 0


def test_the_native_ctf_parser_agrees_with_the_plain_one():
    assert compare_ctf_parsers(seed=0, rounds=1500) > 150
