"""Export CNTK models to ONNX, run them in ONNX Runtime, and compare with the values that CNTK recorded.

Each archive is a zip with a folder for each case: graph.model, case.json and arrays.npz. It fails if a model is
written and wrong, if one in an archive named public* is refused, or if more than a tenth of the float32 ones are.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

import graphmill_engine as gm


def read_cases(archive, every):
    with zipfile.ZipFile(archive) as bundle:
        folders = sorted(name.removesuffix("case.json") for name in bundle.namelist() if name.endswith("case.json"))
        for folder in folders[::every]:
            arrays = dict(np.load(io.BytesIO(bundle.read(f"{folder}arrays.npz"))))
            yield json.loads(bundle.read(f"{folder}case.json")), bundle.read(f"{folder}graph.model"), arrays


def recorded(graph, entries, arrays):
    values = {}
    for entry in entries:
        key = graph.key(graph.find(entry["uid"]))
        values[key] = arrays[entry["key"]]
        if entry["kind"] == "sequences":
            values[f"{key}.lengths"] = np.array(entry["lengths"], np.int64)
    return values


def difference(graph, case, arrays, path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs, expected = (recorded(graph, case[side], arrays) for side in ("inputs", "outputs"))
    results = session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})
    found = dict(zip((port.name for port in session.get_outputs()), results, strict=True))
    for key, wanted in expected.items():
        if key.endswith(".lengths") and key not in found:
            continue  # No op acts along that axis.
        if found[key].shape != wanted.shape:
            return f"{key} has the shape {found[key].shape}, not {wanted.shape}"
        if not np.allclose(found[key], wanted, case["rtol"], case["atol"], equal_nan=True):
            return f"{key} differs by up to {np.abs(found[key] - wanted).max():.3g}"
    return None


def outcome(case, model, arrays, path):
    graph = gm.load(model)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            graph.save(path, outputs=[entry["uid"] for entry in case["outputs"]])
    except gm.GraphmillError as error:
        return "refused", str(error)
    problem = difference(graph, case, arrays, path)
    return "wrong" if problem else "right", problem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", nargs="+", type=Path)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth case that is not public")
    parser.add_argument("-k", default="", help="only cases whose id holds this text")
    arguments, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for archive in arguments.archives:
            is_public = archive.stem.startswith("public")
            for case, model, arrays in read_cases(archive, 1 if is_public else arguments.every):
                if arguments.k not in case["id"]:
                    continue
                try:
                    verdict, reason = outcome(case, model, arrays, Path(folder, "model.onnx"))
                except Exception as error:
                    verdict, reason = "wrong", f"{type(error).__name__}: {error}"
                counts["public" if is_public else case["dtype"], verdict] += 1
                if reason:
                    print(f"{case['id']} ({case['dtype']}) is {verdict}: {' '.join(reason.split())[:300]}", flush=True)
    kinds = sorted({kind for kind, _ in counts})
    for kind in kinds:
        print(f"{kind}:", ", ".join(f"{counts[kind, verdict]} {verdict}" for verdict in ("right", "refused", "wrong")))
    too_few = counts["public", "refused"] or 9 * counts["float32", "refused"] > counts["float32", "right"]
    return int(not counts or too_few or any(counts[kind, "wrong"] for kind in kinds))


if __name__ == "__main__":
    sys.exit(main())
