"""The manifests fit Kubernetes' schemas, each other and the server."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from graphmill.settings import Settings
from servers import EXAMPLES, connect, eventually

DEPLOY = Path(__file__).parent.parent
KUBERNETES = "1.34"


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())


RESOURCES = {name: read(f"kubernetes/{name}") for name in read("kubernetes/kustomization.yaml")["resources"]}
POD = RESOURCES["deployment.yaml"]["spec"]["template"]
RUNTIME = read("kserve.yaml")["spec"]


def validate(resource):
    kubernetes_validate.validate(resource, KUBERNETES, strict=True)


@pytest.mark.parametrize("name", RESOURCES)
def test_a_resource_fits_its_schema(name):
    validate(RESOURCES[name])


def test_a_misspelled_key_does_not():
    service = RESOURCES["service.yaml"]
    with pytest.raises(kubernetes_validate.ValidationError):
        validate({**service, "spec": {**service["spec"], "selecter": {}}})


def test_the_runtimes_container_fits_a_pod():
    validate({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": RUNTIME["containers"]}})


def test_the_resources_find_each_other():
    files = {path.name for path in (DEPLOY / "kubernetes").iterdir()}
    assert files == {*RESOURCES, "kustomization.yaml"}
    assert RESOURCES["service.yaml"]["spec"]["selector"] == POD["metadata"]["labels"]
    deployment, claim = (RESOURCES[name]["metadata"]["name"] for name in ("deployment.yaml", "store.yaml"))
    assert RESOURCES["autoscaler.yaml"]["spec"]["scaleTargetRef"]["name"] == deployment
    assert {"name": "store", "persistentVolumeClaim": {"claimName": claim}} in POD["spec"]["volumes"]


def test_a_rollout_needs_no_spare_gpu():
    assert RESOURCES["deployment.yaml"]["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_a_container_without_a_working_device_is_restarted():
    for container in POD["spec"]["containers"] + RUNTIME["containers"]:
        assert container["livenessProbe"]["httpGet"]["path"] == "/v2/health/live"


def test_every_variable_is_a_setting():
    used = {
        each["name"] for container in POD["spec"]["containers"] + RUNTIME["containers"] for each in container["env"]
    }
    used |= read("../docker-compose.yml")["x-server"]["environment"].keys()
    assert used <= {f"GRAPHMILL_{name.upper()}" for name in Settings.model_fields}


def test_the_runtimes_command_serves_the_file_under_the_services_name(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "any file.json").write_bytes((EXAMPLES / "affine.json").read_bytes())
    (container,) = RUNTIME["containers"]
    filled = {"{{.Name}}": "my-service", "/mnt/models": tmp_path / "models"}
    environment = {each["name"]: each["value"] for each in container["env"]} | {
        "GRAPHMILL_PORT": "0",
        "GRAPHMILL_STORE": tmp_path / "store",
        "HOME": tmp_path,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = [*container["command"], *(filled[word] for word in container["args"])]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            announcement = next(line for line in process.stderr if "Serving on " in line)
            with connect(announcement.partition("Serving on ")[2].partition('"')[0]) as client:
                eventually(lambda: client.get(container["readinessProbe"]["httpGet"]["path"]).is_success)
                tensor = {"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}
                reply = client.post("/v2/models/my-service/infer", json={"inputs": [tensor]})
        finally:
            process.send_signal(signal.SIGTERM)
    assert reply.json()["outputs"][0]["data"] == [4.5, 4.5]
