"""The KServe runtime's command, on each thing that KServe may put at /mnt/models, called by KServe's own client."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import onnx
import pytest
import yaml

from servers import connect, eventually
from triton_repository import classifier, example_files, write

DEPLOY = Path(__file__).parent.parent
(CONTAINER,) = yaml.safe_load((DEPLOY / "kserve.yaml").read_text())["spec"]["containers"]
CLIENTS_PYTHON = DEPLOY.parent / "build" / "kserve" / "bin" / "python"
"""Made by .ci/deployment."""
X = {"x": ["FP32", [[1, 2, 3]]]}


@contextmanager
def runtime(folder, *arguments):
    """The process and its log. KServe puts a service's arguments after the runtime's."""
    filled = [word.replace("{{.Name}}", "my-service").replace("/mnt", str(folder)) for word in CONTAINER["args"]]
    environment = {each["name"]: each["value"] for each in CONTAINER["env"]} | {
        "GRAPHMILL_PORT": "0",
        "GRAPHMILL_STORE": folder / "store",
        "HOME": folder,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    command, log = [*CONTAINER["command"], *filled, *arguments], folder / "log"
    with log.open("w") as file, subprocess.Popen(command, env=environment, stderr=file) as process:
        try:
            yield process, log
        finally:
            process.terminate()


def url_when_ready(log):
    url = eventually(lambda: log.read_text().partition("Serving on ")[2].partition('"')[0], 60)
    with connect(url) as client:
        eventually(lambda: client.get(CONTAINER["readinessProbe"]["httpGet"]["path"]).is_success)
    return url


def ask(url, model, inputs):
    command = [CLIENTS_PYTHON, Path(__file__).with_name("kserve_client.py"), url, model, json.dumps(inputs)]
    return json.loads(subprocess.run(command, env={}, stdout=subprocess.PIPE, check=True).stdout)


def with_external_data(folder):
    folder.mkdir()
    onnx.save(classifier(2), folder / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)


LAYOUTS = {
    "one file in a folder": lambda path: write(path, {"any name.onnx": classifier(2), "lost+found": None}),
    "one file from a volume": lambda path: write(path.parent, {path.name: classifier(2)}),
    "external data": with_external_data,
    "one model of a repository": lambda path: write(path, {f"{n}/model.onnx": classifier(n) for n in (1, 2)}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_is_served_under_the_services_name(tmp_path, layout):
    LAYOUTS[layout](tmp_path / "models")
    with runtime(tmp_path) as (_, log):
        assert ask(url_when_ready(log), "my-service", X) == {"scores": [[2, 4, 6, -12]]}


def test_a_repository_that_appears_late(tmp_path):
    with runtime(tmp_path) as (_, log):
        eventually(lambda: "Waiting up to" in log.read_text(), 60)
        (tmp_path / "models").symlink_to(write(tmp_path / "image", example_files()))
        inputs = {"RAW": ["INT16", [[1, 2, 3]]], "GAIN": ["FP32", [[2]]]}
        assert ask(url_when_ready(log), "pipeline", inputs) == {"SCORES": [[20, 40, 60, -120]], "TOTAL": [[12]]}


def test_a_services_arguments_take_effect(tmp_path):
    write(tmp_path, {"models": classifier(1)})
    with runtime(tmp_path, "--device=numpy") as (_, log), connect(url_when_ready(log)) as client:
        assert [device["name"] for device in client.get("/v1/devices").json()["devices"]] == ["numpy"]


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [("--strict-model-config=false", "--strict-model-config"), ("--wait-seconds=1", "missing")],
)
def test_it_stops_with_the_reason(tmp_path, argument, complaint):
    with runtime(tmp_path, argument) as (process, log):
        assert process.wait(60) != 0 and complaint in log.read_text()
