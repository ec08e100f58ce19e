"""Graphs for the tests of the drawing and of the console."""

HOSTILE_NAMES = [
    "<img src=x onerror=alert(1)>",
    '" href="javascript:alert(1)',
    "&lt;b&gt; &bad; &#1;",
    r"\N\G it's $HOME",
]


def graph(nodes, **rest):
    inputs = [{"name": "x", "shape": [3]}]
    return {"version": 1, "inputs": inputs, "nodes": nodes, "outputs": [nodes[-1]["name"]], **rest}


def layers():
    """Three layers in scopes, as an ONNX exporter names them. Each doubles its input and takes the tanh."""
    nodes, last = [], "x"
    for layer in range(3):
        product = f"/body/layer{layer}/Times"
        nodes.append({"name": product, "op": "Times", "inputs": [last, "W"]})
        nodes.append({"name": (last := f"/body/layer{layer}/Tanh"), "op": "Tanh", "inputs": [product]})
    nodes.append({"name": "y", "op": "Negate", "inputs": [last]})
    return graph(nodes, parameters=[{"name": "W", "value": [[2, 0, 0], [0, 2, 0], [0, 0, 2]]}])


def chain(count, names=()):
    """Residual steps of five nodes each, with no scopes."""
    names = ["x", *(names or (f"n{index}" for index in range(count)))]
    nodes = [
        {"name": names[index], "op": "Tanh", "inputs": [names[index - 1]]}
        if index % 5
        else {"name": names[index], "op": "Plus", "inputs": [names[index - 1], names[index - 5]]}
        for index in range(1, count + 1)
    ]
    return graph(nodes)
