import gc
import sys
import weakref

import pytest

from graphmill_engine.core import sizes
from graphmill_engine.support.bulk import bulk_work, remembered


@pytest.fixture(autouse=True)
def usual_collector():
    before = gc.get_threshold()
    gc.set_threshold(700, 10, 10)
    yield
    gc.set_threshold(*before)


def test_answers_are_remembered_only_while_the_work_lasts():
    asked = []
    double = remembered(lambda number: asked.append(number) or 2 * number)
    with bulk_work():
        with bulk_work():
            assert [double(1), double(2)] == [2, 4]
        assert double(1) == 2
    assert double(1) == 2 and asked == [1, 2, 1]


def test_no_node_outlives_the_work():
    with bulk_work():
        size = weakref.ref(sizes.symbol() * 3)
        assert size() is not None
    assert size() is None


def test_the_collector_is_left_as_it_was_found():
    with pytest.raises(KeyError), bulk_work():
        assert gc.get_threshold()[0] > 700
        raise KeyError
    assert gc.get_threshold() == (700, 10, 10)


def test_other_threads_get_the_interpreter_sooner_only_while_the_work_lasts():
    usual = sys.getswitchinterval()
    for _ in range(3):
        with bulk_work():
            assert sys.getswitchinterval() < 0.001
        assert sys.getswitchinterval() == usual


def test_a_threshold_that_the_application_sets_meanwhile_stays():
    with bulk_work():
        gc.set_threshold(123)
    assert gc.get_threshold()[0] == 123
