"""The pages about graphs say what the engine does."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill_engine.formats.cntk.v1.translations import TRANSLATIONS


def page(name):
    return (Path(__file__).parents[2] / "docs" / name).read_text(encoding="utf-8")


def examples(name, language):
    found = re.findall(f"```{language}\n(.*?)```", page(name), re.DOTALL)
    assert found
    return found


def test_the_op_reference_is_up_to_date():
    script = Path(__file__).parents[2] / "scripts" / "write_op_reference.py"
    assert subprocess.run([sys.executable, script, "--check"]).returncode == 0, f"Run {script.name}."


@pytest.mark.parametrize("text", examples("graph-json.md", "json"), ids=lambda text: text.split('"')[-2])
def test_each_graph_json_example_runs(text):
    graph = gm.load(text.encode())
    (x,) = graph.inputs
    batch = [np.ones((3, *x.shape))] if len(x.dynamic_axes) == 2 else np.ones((3, *x.shape))
    first = gm.compile(graph, "numpy").run({x.name: batch})[graph.output_keys[0]]
    assert np.shape(first) == (*np.shape(batch)[:-1], *graph.outputs[0].shape)


def test_the_python_examples_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples("python.md", "python")), {})
    assert (tmp_path / "model.json").exists()


def test_the_v1_page_lists_the_supported_types():
    table = page("cntk-v1.md").partition("| Family | Types |")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in row.split("|")[2].strip().split(", ")}
    assert listed == {*TRANSLATIONS, "DynamicAxis"}
