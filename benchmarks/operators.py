"""Time lone operators and control flow beside ONNX Runtime, check that their outputs agree, and print the ratios.

python benchmarks/operators.py [--threads 1 2] [-k TEXT]
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx.parser
from measuring import alternate, timer
from networks import check, session_for
from onnx import numpy_helper
from onnx_workloads import normal

import graphmill_engine as gm


class Case(NamedTuple):
    name: str
    graph: str
    """In ONNX's text syntax."""
    inputs: dict[str, np.ndarray]
    weights: dict[str, np.ndarray] | None = None

    def model(self) -> bytes:
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> benchmark {self.graph}')
        model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in (self.weights or {}).items())
        return model.SerializeToString()


def orderings() -> Iterator[Case]:
    graph = "(float[rows, n] x) => (float[rows, k] y, int64[rows, k] places) { y, places = TopK(x, count) }"
    few = (1, 1000, 5), (1000, 1000, 5), (1000, 1000, 50), (64, 30_000, 5), (64, 30_000, 50), (1, 150_000, 50)
    for rows, length, count in *few, (64, 30_000, 5000), (1000, 100, 100), (1, 150_000, 150_000):
        name = f"TopK, {count:,} of {rows:,} x {length:,}"
        yield Case(name, graph, normal(rows, length), {"count": np.int64([count])})


def running_sums() -> Iterator[Case]:
    for shape, axis, backwards in (
        ((1, 150_000), 1, 0),
        ((1000, 1000), 1, 0),
        ((1000, 1000), 0, 0),
        ((1000, 1000), 1, 1),
    ):
        node = f"y = CumSum<exclusive = {backwards}, reverse = {backwards}>(x, axis)"
        name = f"CumSum of {shape[0]:,} x {shape[1]:,}, axis {axis}{', exclusive and reversed' * backwards}"
        yield Case(name, f"(float[a, b] x) => (float[a, b] y) {{ {node} }}", normal(*shape), {"axis": np.array(axis)})


def poolings() -> Iterator[Case]:
    layers = (64, 112, 3, 2, 1), (128, 56, 2, 2, 0), (256, 28, 3, 1, 1), (512, 14, 3, 2, 1), (256, 20, 5, 1, 2)
    for op in "MaxPool", "AveragePool":
        for channels, side, window, stride, pad in layers:
            node = f"y = {op}<kernel_shape = {[window] * 2}, strides = {[stride] * 2}, pads = {[pad] * 4}>(x)"
            graph = f"(float[batch, {channels}, {side}, {side}] x) => (float[batch, c, h, w] y) {{ {node} }}"
            name = f"{op} {window}x{window}, stride {stride}, of {channels} x {side} x {side}"
            yield Case(name, graph, normal(1, channels, side, side))


def products() -> Iterator[Case]:
    for rows, depth in (30_000, 384), (4096, 4096):
        graph = f"""(float[1, {depth}] x, float[n, {depth}] table) => (float[1, n] y) {{
            turned = Transpose(table)  y = MatMul(x, turned)
        }}"""
        inputs = normal(1, depth) | {"table": normal(rows, depth)["x"]}
        yield Case(f"A row times a transposed input of {rows:,} x {depth:,}", graph, inputs)


def control_flow() -> Iterator[Case]:
    for width in 16, 256:
        row, weights = f"float[1, {width}]", {"w": normal(width, width, scale=0.5 / width**0.5)["x"]}
        cell = "product = MatMul(h, w)  total = Add(product, x)  next = Tanh(total)"
        graph = f"""({row} x, bool[1] flag) => ({row} y) {{
            y = If(flag) <else_branch = other () => ({row} negated) {{ negated = Neg(x) }},
                then_branch = chosen () => ({row} next) {{ h = Relu(x)  {cell} }}>
        }}"""
        yield Case(f"If around a layer of {width}", graph, normal(1, width) | {"flag": np.array([True])}, weights)
        graph = f"""({row} x, int64 limit) => ({row} y, float[steps, 1, {width}] all) <bool yes = {{1}}> {{
            y, all = Loop(, yes, x) <body = step (int64 i, bool on, {row} h) => (bool go, {row} next, {row} seen) {{
                {cell}  seen = Identity(next)  go = Less(i, limit)
            }}>
        }}"""
        inputs = normal(1, width) | {"limit": np.array(199)}
        yield Case(f"Loop, 200 times round a layer of {width}", graph, inputs, weights)
        tall, taller = f"float[n, {width}]", f"float[m, {width}]"
        graph = f"""({row} x) => (float[steps, {width}] y) <int64 most = {{200}}, int64[1] first = {{0}}> {{
            y = Loop(most, , x) <body = step (int64 i, bool on, {tall} kept) => (bool go, {taller} grown) {{
                h = ReduceMean(kept, first)  {cell}  grown = Concat<axis = 0>(kept, next)  go = Identity(on)
            }}>
        }}"""
        yield Case(f"Loop, 200 times round a layer of {width} and a growing value", graph, normal(1, width), weights)


def cases() -> Iterator[Case]:
    for family in orderings, running_sums, poolings, products, control_flow:
        yield from family()


def beside_onnx_runtime(case: Case, counts: list[int]) -> str:
    model, cells = case.model(), []
    graph = gm.load(model)
    for threads in counts:
        program, session = gm.compile(graph, threads=threads), session_for(model, threads)
        for found, expected in zip(program.run(case.inputs).values(), session.run(None, case.inputs), strict=True):
            check(case.name, found, expected)
        ours = timer(lambda program=program: program.run(case.inputs))
        seconds, theirs = alternate(ours, timer(lambda session=session: session.run(None, case.inputs)))
        cells.append((f"{theirs * 1e3:.3g}", f"{seconds / theirs:.2f}"))
    theirs, ratios = (" / ".join(column) for column in zip(*cells, strict=True))
    return f"| {case.name} | {theirs} | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("-k", default="", help="only workloads whose name holds this text")
    arguments = parser.parse_args()
    print(f"Cells are for {' / '.join(map(str, arguments.threads))} threads.\n")
    print("| Workload | ONNX Runtime, ms | Our time over its |\n" + "| --- " * 3 + "|")
    for case in cases():
        if arguments.k in case.name:
            print(beside_onnx_runtime(case, arguments.threads), flush=True)


if __name__ == "__main__":
    main()
