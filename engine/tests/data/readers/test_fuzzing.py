import pytest

from data_fuzzing import compare_ctf_parsers, fuzz, fuzz_evaluation
from data_samples import SAMPLES


@pytest.mark.parametrize("name", SAMPLES)
def test_damage_gives_values_or_a_clear_error(name, tmp_path):
    assert fuzz(name, tmp_path, seed=0, rounds=25) > 0
    fuzz_evaluation(name, tmp_path, seed=0, rounds=10)


def test_the_native_ctf_parser_agrees_with_the_plain_one():
    assert compare_ctf_parsers(seed=0, rounds=1500) > 150
