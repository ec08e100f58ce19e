"""The pages about the service, and the committed OpenAPI document, say what the service does."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graphmill.commands.serve import shown_default
from graphmill.settings import Settings
from graphmill.web import evaluating
from graphmill.web.app import create_api
from servers import EXAMPLES

ROOT = EXAMPLES.parent
# A command or program, and the JSON that it prints if the page shows that next.
_EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```\n(?:\n```json\n(.*?)```)?", re.DOTALL)


def examples():
    for page in ("../README.md", "architecture.md", "http.md", "clients.md", "from-triton.md", "command-line.md"):
        for index, example in enumerate(_EXAMPLE.findall((ROOT / "docs" / page).read_text())):
            yield pytest.param(*example, id=f"{page}-{index}", marks=[pytest.mark.slow] * ("curl" not in example[1]))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(("language", "code", "printed"), list(examples()))
def test_examples(server, tmp_path, language, code, printed):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    code = code.replace("127.0.0.1:8000", server.address).replace("curl ", "curl -s " if printed else "curl -sf ")
    command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.run(command, cwd=tmp_path, env={"PATH": path}, stdout=subprocess.PIPE, check=True).stdout
    if printed:
        # Python 3.13 renamed the phrase for status 422.
        assert json.loads(output.replace(b"Unprocessable Content", b"Unprocessable Entity")) == json.loads(printed)


def test_every_setting_is_listed_with_its_default():
    listed = dict(
        re.findall(r"^\| `--([a-z0-9-]+)` \| ([^ |]*)", (ROOT / "docs" / "settings.md").read_text(), re.MULTILINE)
    )
    fields = {name: field for name, field in Settings.model_fields.items() if name != "files"}
    assert listed == {name.replace("_", "-"): shown_default(field) for name, field in fields.items()}


def test_the_openapi_document_is_current(client):
    committed = json.loads((ROOT / "openapi" / "openapi.json").read_text())
    assert committed == client.get("/openapi.json").json(), "Run: python openapi/generate.py"


def test_the_openapi_document_suits_generators():
    document = create_api().openapi()
    assert evaluating.ROUTES.keys() <= document["paths"].keys()
    operations = [operation for path in document["paths"].values() for operation in path.values()]
    assert len({operation["operationId"] for operation in operations}) == len(operations)
    assert all(len(each["requestBody"]["content"]) == 1 for each in operations if "requestBody" in each)
    referred = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert referred == document["components"]["schemas"].keys()
