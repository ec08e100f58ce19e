"""Fuzz the ONNX importer with damaged bytes, attributes, tensors and wiring.

The seeds are the tests' own models and the standard's cases. With ONNX_FUZZ_SEEDS=own, only the former.
"""

import functools
import os
import sys
import warnings

import harness
import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import onnx_models

NUMBERS = (0, 1, 1, 2, 2, 3, 5, -1, -1, -2, -5, 64, 2**16, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63))
REALS = (0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 1e30, float("inf"), float("nan"))
OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


@functools.cache
def seeds():
    """Groups of a model and values for its inputs. Ops have very different numbers of cases, so each is a group."""
    own = (
        onnx_models.attention_block,
        onnx_models.image_block,
        onnx_models.loop_with_branch,
        onnx_models.local_functions,
    )
    groups = {make.__name__: [(make(), ())] for make in own}
    if os.environ.get("ONNX_FUZZ_SEEDS") != "own":
        with warnings.catch_warnings(action="ignore"):
            for case in load_model_tests(kind="node"):
                if len(nodes := case.model.graph.node) == 1:
                    groups.setdefault(nodes[0].op_type, []).append((case.model, case.data_sets[0][0]))
    return list(groups.values())


def all_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def change_list(items, choices, random):
    match random.randrange(6) if items else 0:
        case 0:
            items.append(random.choice(choices))
        case 1:
            del items[random.randrange(len(items))]
        case _:
            items[random.randrange(len(items))] = random.choice(choices)


def change_attribute(node, random):
    formals = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    if unset := sorted(formals.keys() - {attribute.name for attribute in node.attribute}):
        name = random.choice(unset)
        if not node.attribute or random.random() < 0.4:
            node.attribute.add(name=name, type=int(formals[name].type))
    if not node.attribute:
        return
    attribute = node.attribute[random.choice((-1, random.randrange(len(node.attribute))))]
    match attribute.type if random.random() < 0.95 else None:
        case AttributeProto.INT:
            attribute.i = random.choice(NUMBERS)
        case AttributeProto.INTS:
            change_list(attribute.ints, NUMBERS, random)
        case AttributeProto.FLOAT:
            attribute.f = random.choice(REALS)
        case AttributeProto.FLOATS:
            change_list(attribute.floats, REALS, random)
        case AttributeProto.STRING:
            attribute.s = harness.mutate_bytes(attribute.s, random)
        case AttributeProto.TENSOR:
            change_tensor(attribute.t, random)
        case AttributeProto.GRAPH:
            if side := random.choice((attribute.g.input, attribute.g.output)):
                del side[random.randrange(len(side))]
        case _:
            attribute.type = random.randrange(15)


def change_tensor(tensor, random):
    if random.random() < 0.1:
        change_list(tensor.dims, NUMBERS, random)
        return
    try:
        array = numpy_helper.to_array(tensor).copy()
    except (ValueError, TypeError):  # An earlier change has broken it.
        return
    if array.size and array.dtype.kind in "if" and random.random() < 0.7:
        with np.errstate(all="ignore"):
            value = np.array(random.choice(NUMBERS if array.dtype.kind == "i" else REALS)).astype(array.dtype)
        array.flat[random.randrange(array.size)] = value
    else:
        array = random.choice((array[None], array.ravel(), array.ravel()[:0], array.ravel()[1:], array.T))
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def change_input(tensor, random):
    dimensions = tensor.shape.dim
    match random.randrange(6) if dimensions else random.randrange(2):
        case 0:
            tensor.elem_type = random.randrange(28)
        case 1:
            dimensions.add(dim_value=random.choice((0, 1, 2)))
        case 2:
            del dimensions[random.randrange(len(dimensions))]
        case 3:
            random.choice(dimensions).dim_param = random.choice("nm?")
        case _:
            random.choice(dimensions).dim_value = random.choice(NUMBERS)


def make_mutant(random):
    seed, values = random.choice(random.choice(seeds()))
    model = onnx.ModelProto.FromString(seed.SerializeToString())
    graph = model.graph
    for index, value in reversed(list(enumerate(values))):
        if isinstance(value, np.ndarray) and value.size < 2000 and random.random() < (0.7 if index else 0.2):
            graph.initializer.append(numpy_helper.from_array(value, graph.input.pop(index).name))
    if random.random() < 0.1:
        return harness.mutate_bytes(model.SerializeToString(), random)
    nodes = list(all_nodes([*graph.node, *(node for function in model.functions for node in function.node)]))
    names = ["", *(name for node in nodes for name in (*node.input, *node.output))]
    for _ in range(random.choice((1, 1, 2, 3))):
        node = random.choice(nodes)
        match random.randrange(14):
            case 0:
                node.op_type = random.choice(OPS)
            case 1:
                model.opset_import[0].version = random.randrange(31)
            case 2 | 3:
                change_list(random.choice((node.input, node.input, node.output)), names, random)
            case 4 | 5 | 6 if graph.initializer:
                change_tensor(random.choice(graph.initializer), random)
            case 7 | 8 | 9 if graph.input:
                change_input(random.choice(graph.input).type.tensor_type, random)
            case _:
                change_attribute(node, random)
    return model.SerializeToString()


if __name__ == "__main__":
    sys.exit(harness.main(__doc__, make_mutant))
