"""Graph JSON for tests and for the fuzzer."""

import json

# Users have stored documents like this one, so it must load for ever. Add to it; never change what it says.
EVERY_FEATURE = """
{"version": 1,
 "name": "every feature",
 "inputs": [{"name": "x", "shape": [3]},
            {"name": "words", "uid": "Input7", "shape": [4], "dynamicAxes": ["batch", "sequence"], "sparse": true},
            {"name": "labels", "shape": [], "dtype": "float64", "dynamicAxes": ["batch", "sequence:labels"]},
            {"name": "free", "shape": [null, 2], "dtype": "float16", "dynamicAxes": []}],
 "parameters": [{"name": "W", "shape": [3, 2], "value": [1, 2, 3, 4, 5, 6]},
                {"name": "b", "value": [0.5, -0.5]},
                {"name": "table", "value": {"dtype": "float32", "shape": [4, 1], "base64": "AACAPwAAAEAAAEBAAACAQA=="}},
                {"name": "U", "shape": [2, 2], "init": {"type": "uniform", "range": 0.5, "seed": 1}},
                {"name": "unseeded", "shape": [2, 2], "init": {"type": "uniform", "range": 0.5}},
                {"name": "N", "shape": [3], "dtype": "float64", "init": {"type": "normal", "stdDev": 2, "seed": 7}}],
 "constants": [{"name": "start", "shape": [1], "value": 10},
               {"uid": "Constant3", "value": [["-Infinity", "NaN", "Infinity"]]}],
 "nodes": [{"name": "total", "op": "ReduceElements", "inputs": ["z"],
            "attributes": {"reductionOpName": "Sum", "axis": "all", "customAttributes": {"note": ["kept"]}}},
           {"name": "z", "op": "Plus", "inputs": ["Times9", "b"]},
           {"uid": "Times9", "op": "Times", "inputs": ["x", "W"]},
           {"name": "top", "op": "TopK", "inputs": ["x"], "attributes": {"numItems": 2}},
           {"name": "twin", "uid": "Times1", "op": "Embedding", "inputs": ["Input7", "table"]},
           {"name": "twin", "uid": "PastValue2", "op": "PastValue", "inputs": ["running", "start"]},
           {"name": "running", "op": "Plus", "inputs": ["PastValue2_Output_0", "Times1"]},
           {"name": "last", "op": "ReduceElements", "inputs": ["labels"],
            "attributes": {"reductionOpName": "Sum", "axis": "sequence", "reductionKeepDimensions": false}},
           {"name": "next", "op": "FutureValue", "inputs": ["rest"], "shape": [1]},
           {"name": "rest", "op": "Plus", "inputs": ["next", "Times1"]},
           {"name": "unused", "op": "Negate", "inputs": ["free"]}],
 "outputs": ["z", "total", "top", "top:1", "running", "last"]}
"""


def dense():
    return {
        "version": 1,
        "inputs": [{"name": "x", "shape": [3]}],
        "parameters": [{"name": "W", "value": [[1, 2], [3, 4], [5, 6]]}, {"name": "b", "value": [0.5, -0.5]}],
        "nodes": [
            {"name": "xW", "op": "Times", "inputs": ["x", "W"]},
            {"name": "z", "op": "Plus", "inputs": ["xW", "b"]},
        ],
        "outputs": ["z"],
    }


def every_feature():
    return json.loads(EVERY_FEATURE)
