"""Fuzz graph JSON with damaged text, damaged documents, and random uses of every op in the catalogue."""

import json
import sys

import harness

import graphmill_engine as gm
import json_documents

CATALOGUE = gm.op_catalogue()
ODD_NUMBERS = (0, 1, 2, 3, -1, -2, 5, 0.5, -0.0, 1e30, 1e300, 1000, 10**5, 2**31 - 1, -(2**31) + 1, 2**63, 10**400)
ODD_VALUES = (*ODD_NUMBERS, None, True, "", "x", "z:9", "NaN", "\ud800", [], [[]], {}, [1, [2]], [None], [1] * 70)
SHAPES = ([], [1], [2], [3], [4], [2, 2], [3, 2], [2, 3], [2, 8], [None], [None, 2], [2, 4, 4], [4, 2, 2], [2, 2, 3, 3])
DYNAMIC_AXES = ([], ["batch"], ["batch"], ["batch", "sequence"], ["batch", "sequence"], ["batch", "sequence:other"])


def value_for(schema, random):
    if "anyOf" in schema:
        return value_for(random.choice(schema["anyOf"]), random)
    if "enum" in schema:
        return random.choice(schema["enum"])
    match schema.get("type"):
        case "array":
            return [value_for(schema.get("items", {}), random) for _ in range(random.choice((0, 1, 1, 2, 2, 3, 4)))]
        case "integer" | "number":
            return random.choice(ODD_NUMBERS if random.random() < 0.2 else (0, 1, 1, 2, 2, 3, -1))
        case "boolean":
            return random.random() < 0.5
        case "string":
            return random.choice(("batch", "sequence", "sequence:other", "text"))
    return random.choice(ODD_VALUES)


def random_document(random):
    shapes, axes = random.sample(SHAPES, 2), random.sample(DYNAMIC_AXES, 2)
    dtypes = random.choice((["float32"], ["float32"], ["float64"], ["float16", "float32", "float64"]))
    leaves = [{"name": f"v{i}", "shape": random.choice(shapes), "dtype": random.choice(dtypes)} for i in range(4)]
    inputs = [{**leaf, "dynamicAxes": random.choice(axes), "sparse": random.random() < 0.1} for leaf in leaves[:2]]
    if random.random() < 0.05:
        inputs[0]["shape"] = [2**31 - 1] * random.randint(1, 4) + inputs[0]["shape"]
    parameters = [
        {**leaf, "shape": [size or 2 for size in leaf["shape"]], "value": random.choice(ODD_NUMBERS[:10])}
        for leaf in leaves[2:]
    ]
    count, nodes = random.choice((1, 1, 1, 2, 3, 4)), []
    for index in range(count):
        op = random.choice(CATALOGUE)
        reach = 4 + (count if random.random() < 0.1 else index)
        operands = [
            f"v{random.randrange(reach)}"
            for operand in op["operands"]
            for _ in range(random.randint(not operand["optional"], 3 if operand["repeated"] else 1))
        ]
        chosen = [attribute for attribute in op["attributes"] if attribute["required"] or random.random() < 0.3]
        attributes = {attribute["name"]: value_for(attribute["schema"], random) for attribute in chosen}
        nodes.append({"name": f"v{4 + index}", "op": op["name"], "inputs": operands, "attributes": attributes})
    if random.random() < 0.1:
        delay = random.choice(("PastValue", "FutureValue"))
        nodes.append({"name": inputs.pop()["name"], "op": delay, "inputs": [nodes[-1]["name"]]})
    return {"version": 1, "inputs": inputs, "parameters": parameters, "nodes": nodes, "outputs": [f"v{3 + count}"]}


def damage(document, random):
    places, pending = [], [document]
    while pending:
        container = pending.pop()
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], dict | list):
                pending.append(container[key])
    (container, key), (other, other_key) = random.sample(places, 2)
    if random.random() < 0.2:
        del container[key]
    else:
        container[key] = json.loads(json.dumps(random.choice((other[other_key], random.choice(ODD_VALUES)))))


def make_mutant(random):
    if random.random() < 0.7:
        return json.dumps(random_document(random)).encode()
    document = random.choice((json_documents.every_feature, json_documents.dense))()
    if random.random() < 0.3:
        return harness.mutate_bytes(
            json.dumps(document).encode(random.choice(("utf-8", "utf-8-sig", "utf-16"))), random
        )
    for _ in range(random.randint(1, 2)):
        damage(document, random)
    return json.dumps(document).encode()


if __name__ == "__main__":
    sys.exit(harness.main(__doc__, make_mutant))
