"""The manifests fit Kubernetes' schemas, each other and the server."""

import os
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from graphmill.settings import Settings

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


def test_the_s3_overlay_leaves_no_shared_disk():
    command = [os.environ.get("KUBECTL", "kubectl"), "kustomize", DEPLOY / "kubernetes-s3"]
    resources = {each["kind"]: each for each in yaml.safe_load_all(subprocess.check_output(command))}
    for resource in resources.values():
        validate(resource)
    pod = resources["Deployment"]["spec"]["template"]["spec"]
    assert "PersistentVolumeClaim" not in resources and {"name": "store", "emptyDir": {}} in pod["volumes"]
    flags = {each["name"].removeprefix("GRAPHMILL_").lower(): each["value"] for each in pod["containers"][0]["env"]}
    assert flags.keys() <= Settings.model_fields.keys() and Settings(**flags).store.startswith("s3://")
    assert {"name": "store", "mountPath": flags["store_cache"]} in pod["containers"][0]["volumeMounts"]


def test_every_variable_is_a_setting():
    used = {
        each["name"] for container in POD["spec"]["containers"] + RUNTIME["containers"] for each in container["env"]
    }
    used |= read("../docker-compose.yml")["x-server"]["environment"].keys()
    assert used <= {f"GRAPHMILL_{name.upper()}" for name in Settings.model_fields}
