"""What has been released must keep working. Add a line to the two lists for what is new; never change or remove one."""

import dataclasses
import inspect
import json
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import graphmill_engine as gm

NAMES = Path(__file__).with_name("names.txt").read_text().splitlines()
OPS = [json.loads(line) for line in Path(__file__).with_name("ops.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def instances():
    """Of the classes that set attributes in their constructors."""
    graph = gm.Graph(-gm.input(1))
    pool = gm.Pool(["numpy"])
    made = graph, gm.compile(graph, "numpy"), pool, pool.add(graph), gm.Cancellation(), gm.LimitError("")
    yield {type(item): item for item in made}
    pool.close()


def differences(released, function):
    """The ways in which a call that fitted the released parameters could now fail or mean something else."""
    before = inspect.signature(eval(f"lambda {released}: None", {"np": np})).parameters
    now, found = inspect.signature(function).parameters, []
    for place, (name, old) in enumerate(before.items()):
        if (new := now.get(name)) is None:
            found.append(f"{name} has gone")
        elif new.kind != old.kind and (old.kind, new.kind) != (old.KEYWORD_ONLY, old.POSITIONAL_OR_KEYWORD):
            found.append(f"{name} is passed differently")
        elif old.kind < old.KEYWORD_ONLY and list(now).index(name) != place:
            found.append(f"{name} has moved")
        elif old.default is not old.empty and new.default != old.default:
            found.append(f"{name} has another default")
    added = (new for name, new in now.items() if name not in before and new.default is new.empty)
    return found + [f"{new.name} is required" for new in added if new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD)]


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line.partition("(")[0])
def test_a_released_name_is_still_there(line, instances):
    path, called, parameters = line.partition("(")
    module = gm.data if path.startswith("data.") else gm
    name, _, member = path.removeprefix("data.").partition(".")
    assert name in module.__all__
    if called:
        assert differences(parameters[:-1], attrgetter(path)(gm)) == []
    elif member:
        owner = getattr(module, name)
        fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
        assert member in fields or hasattr(instances.get(owner, owner), member)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b=1, c=2, d=3, **more: None, []),
        (lambda a, *, c=2: None, ["b has gone"]),
        (lambda a, *, b=1, c=2: None, ["b is passed differently"]),
        (lambda a, c=2, b=1: None, ["b has moved"]),
        (lambda a, b=1, *, c=3, d: None, ["c has another default", "d is required"]),
    ],
)
def test_the_comparison_allows_additions_and_nothing_else(function, expected):
    assert differences("a, b=1, *, c=2", function) == expected


def test_errors_are_caught_as_they_were():
    errors = [getattr(gm, name) for name in gm.__all__ if name.endswith("Error")]
    assert all(issubclass(error, gm.GraphmillError) for error in errors)
    assert issubclass(gm.UnsupportedError, gm.ModelError) and issubclass(gm.BusyError, gm.DeviceError)


def test_released_ops_keep_their_operands_and_defaults():
    """A saved graph leaves out every attribute that has its default, so a new default would change what it means."""
    catalogue = {op["name"]: op for op in gm.op_catalogue()}
    for old in OPS:
        op, count = catalogue[old["op"]], len(old["operands"])
        operands = [item["name"] + "..." * item["repeated"] + "?" * item["optional"] for item in op["operands"]]
        defaults = {attribute["name"]: attribute["default"] for attribute in op["attributes"]}
        required = {attribute["name"] for attribute in op["attributes"] if attribute["required"]}
        assert operands[:count] == old["operands"] and all(name.endswith("?") for name in operands[count:]), old["op"]
        assert op["outputs"][: len(old["outputs"])] == old["outputs"], old["op"]
        assert required <= set(old["required"]) <= set(defaults), old["op"]
        assert old["defaults"].items() <= defaults.items(), old["op"]
