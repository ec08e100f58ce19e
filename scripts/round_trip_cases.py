"""Show that CNTK models give the same values after being saved as graph JSON and loaded again.

Each archive is a zip with a folder for each case: graph.model, case.json and arrays.npz. The variables must keep their
uids, names and types, and the outputs and gradients their bits.
"""

import argparse
import io
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import graphmill_engine as gm


def value_of(entry, arrays):
    array = arrays[entry["key"]]
    return gm.Sequences(array, entry["lengths"]) if entry["kind"] == "sequences" else array


def evaluate(graph, case, arrays):
    """Each value's shape, dtype and bytes, by what it is."""
    program = gm.compile(graph, "numpy", threads=1)
    inputs = {entry["uid"]: value_of(entry, arrays) for entry in case["inputs"]}
    values = program.run(inputs, [entry["uid"] for entry in case["outputs"]])
    if wanted := case["gradient"]:
        uids = [entry["uid"] for entry in wanted["wrt"]]
        gradients = program.gradients(inputs, wanted["of"], uids, value_of(wanted["seed"], arrays))
        values |= {f"the gradient for {uid}": gradient for uid, gradient in gradients.items()}
    return {
        key: [(part.shape, part.dtype, part.tobytes()) for part in (value if isinstance(value, list) else [value])]
        for key, value in values.items()
    }


def describe(graph):
    variables = {f"the variable {v.uid}": (v.name, v.shape, v.dtype, v.dynamic_axes, v.sparse) for v in graph.variables}
    return {**variables, "the list of outputs": graph.output_keys, "the list of inputs": [v.uid for v in graph.inputs]}


def difference(model, case, arrays, folder):
    original = gm.load(model)
    original.save(folder / "graph.json")
    copy = gm.load(folder / "graph.json")
    before, after = ({**describe(graph), **evaluate(graph, case, arrays)} for graph in (original, copy))
    return next((f"{key} changed" for key in {**before, **after} if before.get(key) != after.get(key)), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", nargs="+", type=Path)
    passed = failed = 0
    for archive in parser.parse_args().archives:
        with zipfile.ZipFile(archive) as bundle, tempfile.TemporaryDirectory() as folder:
            for name in sorted(
                name.removesuffix("case.json") for name in bundle.namelist() if name.endswith("case.json")
            ):
                case = json.loads(bundle.read(f"{name}case.json"))
                arrays = dict(np.load(io.BytesIO(bundle.read(f"{name}arrays.npz"))))
                try:
                    problem = difference(bundle.read(f"{name}graph.model"), case, arrays, Path(folder))
                except Exception as error:
                    problem = f"{type(error).__name__}: {error}"
                if problem:
                    print(f"{archive.stem}/{case['id']}: {problem[:300]}", flush=True)
                passed, failed = passed + (not problem), failed + bool(problem)
    print(f"{passed} the same after a round trip, {failed} not")
    return int(failed > 0 or passed == 0)


if __name__ == "__main__":
    sys.exit(main())
