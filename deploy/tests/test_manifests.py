"""The manifests fit Kubernetes' schemas, each other and the server."""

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


def test_every_variable_is_a_setting():
    used = {
        each["name"] for container in POD["spec"]["containers"] + RUNTIME["containers"] for each in container["env"]
    }
    used |= read("../docker-compose.yml")["x-server"]["environment"].keys()
    assert used <= {f"GRAPHMILL_{name.upper()}" for name in Settings.model_fields}
