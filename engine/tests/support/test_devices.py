import pytest

import graphmill_engine as gm
from graphmill_engine.support.devices import full_name, parse_device


@pytest.mark.parametrize(
    ("name", "parsed", "full"),
    [("cpu", ("cpu", 0), "cpu"), ("cuda", ("cuda", 0), "cuda:0"), ("cuda:012", ("cuda", 12), "cuda:12")],
)
def test_names(name, parsed, full):
    assert (parse_device(name), full_name(name)) == (parsed, full)


@pytest.mark.parametrize("name", ["auto", "cuda:", "cuda:-1", "cuda:\N{ARABIC-INDIC DIGIT ONE}", "cuda:12345", "CPU"])
def test_any_other_name_is_refused(name):
    assert full_name(name) == name
    with pytest.raises(gm.DeviceError, match="Unknown device"):
        parse_device(name)
