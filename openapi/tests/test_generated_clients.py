"""The clients that `openapi/make-sdks` wrote, against a running server that needs a key."""

import importlib
import json
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from servers import EXAMPLES, start_server

SDK = EXAMPLES.parent / "build" / "sdk"
MODEL = EXAMPLES / "affine.json"
KEY = "sdk-key"
sys.path.append(str(SDK / "python"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdk")
    (folder / "keys").write_text(f"admin {KEY}\n")
    with start_server(folder, keys=folder / "keys") as running:
        yield running


def operations():
    paths = json.loads((EXAMPLES.parent / "openapi" / "openapi.json").read_text())["paths"]
    return {operation["operationId"] for path in paths.values() for operation in path.values()}


def test_python_has_a_module_that_imports_for_every_operation():
    import graphmill_sdk

    modules = [each.name for each in pkgutil.walk_packages(graphmill_sdk.__path__, "graphmill_sdk.")]
    assert operations() <= {importlib.import_module(name).__name__.rpartition(".")[2] for name in modules}


def test_python(server):
    from graphmill_sdk import AuthenticatedClient, models
    from graphmill_sdk.api.evaluation import evaluate_graph, evaluate_model
    from graphmill_sdk.api.models import delete_model, list_models, upload_model
    from graphmill_sdk.api.server import list_devices, list_ops
    from graphmill_sdk.types import File

    with AuthenticatedClient(server.url, token=KEY) as client, MODEL.open("rb") as file:
        description = upload_model.sync("python", client=client, body=File(file))
        assert (description.version, description.inputs[0].shape) == (1, [3])

        inputs = {"x": {"shape": [2, 3], "data": [1, 2, 3, 4, 5, 6]}}
        request = models.EvaluationRequest.from_dict({"inputs": inputs})
        request.reductions = [models.Reduction("total", "z", models.ReductionOp.SUM)]
        reply = evaluate_model.sync("python", client=client, body=request)
        assert (reply.outputs["z"].data, reply.reductions["total"].data) == ([4.5, 4.5, 10.5, 10.5], [30])

        request.gradients = models.Gradients("z", ["x"])
        request.reductions = [models.Reduction("steepest", op=models.ReductionOp.MAX, gradient="x")]
        assert evaluate_model.sync("python", client=client, body=request).reductions["steepest"].data == [2]

        inline = models.GraphEvaluationRequest.from_dict({"graph": json.loads(MODEL.read_text()), "inputs": inputs})
        assert evaluate_graph.sync(client=client, body=inline).outputs["z"] == reply.outputs["z"]

        wrong = models.EvaluationRequest.from_dict({"inputs": {"x": [[1, 2]]}})
        problem = evaluate_model.sync("python", client=client, body=wrong)
        assert isinstance(problem, models.Problem) and (problem.status, problem.code) == (422, "input")

        assert list_devices.sync(client=client).devices[0].state == "ready"
        assert "Times" in [op.name for op in list_ops.sync(client=client).ops]
        delete_model.sync("python", client=client)
        assert "python" not in [model.name for model in list_models.sync(client=client).models]


def test_typescript(server, tmp_path):
    folder = shutil.copytree(SDK / "typescript", tmp_path / "sdk", ignore=shutil.ignore_patterns("node_modules"))
    (folder / "node_modules").symlink_to(SDK / "typescript" / "node_modules")
    shutil.copy(Path(__file__).with_name("drive.ts"), folder)
    compiler = ["node_modules/.bin/tsc", "--strict", "--target", "ES2022", "--module", "NodeNext", "drive.ts"]
    subprocess.run(compiler, cwd=folder, check=True)
    script = """import { drive } from "./drive.js"; import fs from "node:fs"; const [, url, key, path] = process.argv;
        console.log(JSON.stringify(await drive(url, key, fs.readFileSync(path))));"""
    printed = subprocess.check_output(["node", "--input-type=module", "-e", script, server.url, KEY, MODEL], cwd=folder)
    expected = {"version": 1, "z": [4.5, 4.5, 10.5, 10.5], "total": [30], "inline": [-1, -2], "error": [422, "input"]}
    assert json.loads(printed) == expected


@pytest.mark.parametrize(("language", "files"), [("java", "*Api.java"), ("csharp", "*Api.cs")])
def test_a_method_was_generated_for_every_operation(language, files):
    source = "".join(path.read_text() for path in (SDK / language).rglob(files)).lower()
    assert [name for name in operations() if f" {name.replace('_', '')}(" not in source] == []


def test_java_and_csharp_are_free_of_what_has_kept_them_from_compiling():
    java, csharp = (
        "".join(path.read_text() for path in (SDK / language).rglob(files))
        for language, files in (("java", "*.java"), ("csharp", "*.cs"))
    )
    assert "class Reduction " in java and ">.class" not in java
    assert "class Reduction " in csharp and f"(long){2**64 - 1}" not in csharp
