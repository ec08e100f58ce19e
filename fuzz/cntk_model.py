"""Fuzz the reader of CNTK v2 files with damaged bytes, values of the wrong kind and rewired networks."""

import copy
import sys

import harness  # It puts the tests' helpers on the path.

# isort: split
import numpy as np

import cntk_files
from cntk_files import Axis, Shape
from graphmill_engine.formats.cntk.file_order import OPS
from graphmill_engine.ops.declarations import DECLARATIONS

NETWORKS = (cntk_files.nested_blocks, cntk_files.running_sum, cntk_files.image_network, cntk_files.assorted)
NUMBERS = (0, 0, 1, 1, 1, 2, 2, 3, 4, 7, -1, -2, -3, 1000, 2**31 - 1, 2**31 - 3, 2**31, 2**62, 2**64 - 1)
WORDS = ("", "Sum", "Prod", "Argmax", "lstm", "gru", "normal", "UserDefinedFunction", "{}", "x_Output_²")


def any_value(random, uids, like=None):
    """Mostly of the same kind as `like`, which gets further."""
    kinds = (bool, int, float, str, Shape, Axis, list, dict, np.ndarray, type(None))
    kind = type(like) if like is not None and random.random() < 0.85 else random.choice(kinds)
    count = random.randrange(5)
    return {
        bool: lambda: random.random() < 0.5,
        int: lambda: random.choice(NUMBERS),
        float: lambda: random.choice((0.0, 0.5, -1.0, 1e300, float("inf"), float("nan"))),
        str: lambda: random.choice(uids if isinstance(like, str) and like in uids else WORDS),
        Shape: lambda: Shape(random.choices(NUMBERS, k=count)),
        Axis: lambda: Axis(random.choice(NUMBERS), random.choice(WORDS), random.random() < 0.5),
        list: lambda: [any_value(random, uids, like[0] if type(like) is list and like else 1) for _ in range(count)],
        dict: dict,
        np.ndarray: lambda: np.ones(random.choices((0, 1, 2, 3), k=count), random.choice(list(cntk_files.TYPES))),
        type(None): lambda: None,
    }[kind]()


def places(entries):
    """Every container and key in a model."""
    pending, found = [entries], []
    while pending:
        container = pending.pop()
        for key in container if isinstance(container, dict) else range(len(container)):
            found.append((container, key))
            if isinstance(container[key], dict | list):
                pending.append(container[key])
    return found


def change_op(function, random, uids):
    declaration = DECLARATIONS[op := random.choice(OPS)]
    names = [name for name in declaration.attributes if random.random() < 0.5]
    function["op"], function["inputs"] = OPS.index(op), random.choices(uids, k=len(declaration.operands))
    function["attributes"] |= {name: any_value(random, uids, random.choice((1, Shape(), Axis(0)))) for name in names}


def make_mutant(random):
    file = random.choice(NETWORKS)()
    if random.random() < 0.25:
        return harness.mutate_bytes(random.choice((file.content, file.large_content))(), random)
    uids = [variable["uid"] for variable in file.variables] + [f"{f['uid']}_Output_0" for f in file.functions]
    if random.random() < 0.25:
        change_op(random.choice(file.functions), random, uids)
        return file.content()
    entries = copy.deepcopy(file.entries())
    attributes = [function["attributes"] for function in entries["primitive_functions"]]
    for container, key in random.choices(places(random.choice((entries, attributes))), k=random.choice((1, 1, 2, 3))):
        if isinstance(container, dict) and random.random() < 0.15:
            container.pop(key, None)
        elif isinstance(container, list) or key in container:
            container[key] = any_value(random, uids, container[key])
    return cntk_files.encode(entries)


if __name__ == "__main__":
    sys.exit(harness.main(__doc__, make_mutant))
