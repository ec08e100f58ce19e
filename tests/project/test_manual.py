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
_READERS_OWN_FILE = re.compile(r"\.(model|onnx|zip)\b(?!\.ml)")
# test_graph_docs.py runs the first, whose examples build on each other. The second has the benchmarks.
_NOT_RUN = ("python.md", "performance.md")


def examples():
    pages = ["../README.md", *sorted(path.name for path in (ROOT / "docs").glob("*.md"))]
    for page in (page for page in pages if page not in _NOT_RUN):
        for index, example in enumerate(_EXAMPLE.findall((ROOT / "docs" / page).read_text())):
            if not _READERS_OWN_FILE.search(example[1]):
                slow = [pytest.mark.slow] * ("curl" not in example[1])
                yield pytest.param(*example, id=f"{page}-{index}", marks=slow)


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


def test_every_link_between_pages_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}

    broken = []
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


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
