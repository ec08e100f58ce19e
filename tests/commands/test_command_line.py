"""`graphmill run`, `inspect`, `bench`, `convert`, and the flags of `eval` and `serve`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill import cli
from graphmill.dataplane import plane
from graphmill.settings import Settings
from graphmill.web import server
from graphmill_engine.targets import checking, probes
from graphmill_engine.targets.cuda import opening
from graphs import SEQUENCE, WITH_DEFAULT, X, Z, embedding, graph, node, scaled, upload, values
from onnx_models import normal, parse
from servers import EXAMPLES

AFFINE_FILE = EXAMPLES / "affine.json"


@pytest.fixture
def graphmill(monkeypatch, capfd, tmp_path):
    """Run the program in a folder of its own. Gives its output, or with `fails` its one line of error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["graphmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert bool(stop.value.code) == fails, (stop.value.code, capfd.readouterr())
        assert not fails or "\n" not in stop.value.code
        return stop.value.code if fails else capfd.readouterr().out

    return run


def test_run_takes_npy_files_json_files_and_json(graphmill):
    np.save("x.npy", np.float32(X))
    Path("x.json").write_text(json.dumps(X), encoding="utf-16")
    for argument in ("x=x.npy", "x.npy", "x=x.json", f"x={X}"):
        assert values(json.loads(graphmill("run", AFFINE_FILE, "-i", argument))["outputs"]["z"]) == Z


def test_run_with_sequences_a_request_and_a_binary_result(graphmill):
    np.save("x.npy", np.ones((3, 2)))
    Path("request.json").write_text('{"reductions": [{"name": "total", "of": "sum", "op": "Sum"}]}')
    model = EXAMPLES / "running_sum.json"
    graphmill("run", model, "-i", "x=x.npy", "-l", "x=[2,1]", "-o", "before", "-r", "request.json", "--save", "out.npz")
    assert {key: array.tolist() for key, array in np.load("out.npz").items()} == {
        "outputs/before": [[0, 0], [1, 1], [0, 0]],
        "lengths/outputs/before": [2, 1],
        "reductions/total": 8,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.model"], "absent.model"),
        (
            ["run", AFFINE_FILE, "-i", "x=absent.npy"],
            "Input 'x' should be JSON or the name of a file, but is 'absent.npy'",
        ),
        (["run", AFFINE_FILE, "-i", "x=1e-3"], "[batch, 3]"),
        (["run", AFFINE_FILE, "-i", f"x={X}", "--save", "z.npy"], "a .json or .npz file"),
        (["run", AFFINE_FILE, "-i", f"x={X}", "--save", "absent/z.npz"], "there is no folder absent"),
        (["run", AFFINE_FILE, "-r", "{"], "--request: "),
        (["run", AFFINE_FILE, "-i", "x=[[1, 2]]"], "[batch, 3]"),
        (["run", AFFINE_FILE, "-i", "x=[[1, 2"], "Input 'x' should be an .npy file or JSON"),
        (["run", AFFINE_FILE, "--device", "tpu"], "'tpu'"),
        (["inspect", __file__], "test_command_line.py: Expected"),
        (["inspect", AFFINE_FILE, "--json", "--svg"], "not both"),
        (["eval", __file__, AFFINE_FILE], "test_command_line.py: Expected"),
        (["convert", AFFINE_FILE, "affine.onnx", "-o", "absent"], "no variable 'absent'"),
        (["convert", AFFINE_FILE, "copy.json", "-o", "z"], "only for an .onnx file"),
        (["serve", "--host", "0.0.0.0"], "--allow-anonymous"),
        (["serve", "--port", "eighty"], "--port (GRAPHMILL_PORT) should be a valid integer, but is 'eighty'."),
        (["serve", "--max-body-size", "lots"], "a size such as"),
    ],
)
def test_errors_are_one_line(graphmill, arguments, message):
    assert message in graphmill(*arguments, fails=True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert", "model.json", "link.json"],
        ["run", "model.json", "-i", "x.json", "--save", "model.json"],
        ["run", "model.json", "-i", "x=x.json", "--save", "x.json"],
        ["run", "model.json", "-i", "x.json", "-r", "request.json", "--save", "request.json"],
        ["eval", "model.json", "data.ctf", "--save", "./data.ctf"],
        ["eval", "model.json", "data.ctf", "--writer", "file=link.json", "--writer", "type=jsonl"],
    ],
)
def test_no_command_writes_over_a_file_that_it_reads(graphmill, arguments):
    files = {"model.json": AFFINE_FILE.read_text(), "x.json": str(X), "request.json": "{}", "data.ctf": "|x 1 2 3\n"}
    for name, text in files.items():
        Path(name).write_text(text)
    Path("link.json").symlink_to("model.json")
    assert re.search("a file that this command reads|would replace the data", graphmill(*arguments, fails=True))
    assert {name: Path(name).read_text() for name in files} == files


def test_run_takes_a_request_as_json(graphmill):
    reply = json.loads(graphmill("run", AFFINE_FILE, "-r", json.dumps({"inputs": {"x": X}, "outputs": ["b"]})))
    assert values(reply["outputs"]["b"]) == [0.5, -0.5]


def test_flags_come_before_variables(graphmill, monkeypatch):
    seen = []
    monkeypatch.setattr(server, "serve", seen.append)
    variables = {"DEVICE": "cpu, numpy", "WORKERS": "3", "TRAINING": "1", "MAX_NODES": "5", "PORT": "tcp://10.0.0.1:80"}
    for name, value in variables.items():
        monkeypatch.setenv(f"GRAPHMILL_{name}", value)
    graphmill("serve")
    graphmill(
        "serve", "a,b.json", "--device", "cuda:0", "--device", "cuda:1", "--no-training", "--max-body-size", "1MiB"
    )
    assert [(each.device, each.workers, each.options.training, each.limits.nodes, each.port) for each in seen] == [
        (["cpu", "numpy"], 3, True, 5, 8000),
        (["cuda:0", "cuda:1"], 3, False, 5, 8000),
    ]
    assert (seen[1].files, seen[1].max_body_size) == ([Path("a,b.json")], 1 << 20)


def test_inspect(graphmill):
    rows = [line.split() for line in graphmill("inspect", AFFINE_FILE).splitlines()]
    assert rows[0] == ["affine.json:", "json,", "2", "nodes,", "8", "parameters"]
    assert ["x", "float32", "[3]", "batch"] in rows
    assert ["xW", "float32", "[2]", "batch", "Times"] in rows
    assert json.loads(graphmill("inspect", AFFINE_FILE, "--json"))["parameterCount"] == 8


def test_names_stay_text_in_the_terminal(graphmill):
    Path("m.json").write_text(
        json.dumps(graph([{"name": "[red]\x1b[2J", "shape": [1]}], node("y", "Exp", "[red]\x1b[2J")))
    )
    printed = graphmill("inspect", "m.json")
    assert "[red]\\x1b[2J" in printed and "\x1b" not in printed


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("model", [scaled(2, [3]), scaled(2, [3, 32, 32], dynamicAxes=SEQUENCE), embedding(SEQUENCE)])
def test_the_request_that_inspect_prints_works(graphmill, server, model):
    Path("pasted.json").write_text(json.dumps(model))
    upload(server.client, "pasted", model)
    commands = graphmill("inspect", "pasted.json").partition("`\n")[2].replace("http://127.0.0.1:8000", server.url)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    pasted = subprocess.run(
        ["sh", "-e"], input=commands, capture_output=True, text=True, env={"PATH": path}, check=True
    )
    assert set(json.loads(pasted.stdout)["outputs"]["y"]["data"]) == {0}


def test_convert(graphmill):
    graphmill("convert", AFFINE_FILE, "copy.json")
    assert values(json.loads(graphmill("run", "copy.json", "-i", f"x={X}"))["outputs"]["z"]) == Z


def test_convert_to_onnx(graphmill):
    assert "The largest difference is" in graphmill("convert", AFFINE_FILE, "copy.onnx")
    assert values(json.loads(graphmill("run", "copy.onnx", "-i", f"x={X}"))["outputs"]["z"]) == Z
    assert "Outputs: 'xW', 'z'." in graphmill("convert", AFFINE_FILE, "copy.onnx", "-o", "xW", "-o", "z")
    assert "is an ONNX model" in graphmill("convert", "copy.onnx", "again.onnx", fails=True)


def test_bench_reports_each_batch_size_and_the_users_nodes(graphmill):
    lines = graphmill("bench", AFFINE_FILE, "-b", 2, "-b", 7, "--seconds", 0.01).splitlines()
    assert [line.split()[0] for line in lines[2:4]] == ["2", "7"]
    assert lines[-1].split()[1:] == ["100%", "matmul", "cpu", "xW,", "z"]
    assert "scan" in graphmill("bench", EXAMPLES / "running_sum.json", "--seconds", 0)
    assert graphmill("bench", AFFINE_FILE, "-i", f"x={X}", "--seconds", 0).splitlines()[2].split()[0] == str(len(X))


@pytest.mark.parametrize(
    ("model", "output"), [(AFFINE_FILE, "z"), (EXAMPLES / "running_sum.json", "sum")], ids=["dense", "sequences"]
)
def test_bench_compares_bfloat16_with_float32(graphmill, monkeypatch, model, output):
    """The device here rounds nothing, so its bfloat16 answers are made a quarter too large."""
    evaluate = gm.Program.evaluate

    def inexact(program, request):
        result = evaluate(program, request)
        if program.options.precision == "bfloat16":
            for value in result.outputs.values():
                for row in value:
                    row *= 1.25
        return result

    monkeypatch.setattr(gm.Program, "evaluate", inexact)
    flags = "-b", 2, "-b", 7, "--seconds", 0, "--top", 0, "--device", "numpy"
    assert "float32" not in graphmill("bench", model, *flags)
    rows = [line.split() for line in graphmill("bench", model, *flags, "--precision", "bfloat16").splitlines()[-2:]]
    assert [(row[0], row[3], row[4]) for row in rows] == [(batch, output, "0.25") for batch in "27"]


@pytest.mark.parametrize(
    "command",
    [("run", AFFINE_FILE, "-i", f"x={X}"), ("eval", AFFINE_FILE, "x.ctf"), ("bench", AFFINE_FILE, "--seconds", 0)],
)
def test_precision_is_a_flag_and_a_variable(graphmill, monkeypatch, precisions_compiled, command):
    Path("x.ctf").write_text("|x 1 2 3\n")
    graphmill(*command)
    assert set(precisions_compiled) == {"float32"}
    graphmill(*command, "--precision", "bfloat16")
    assert precisions_compiled.count("bfloat16") == 1
    monkeypatch.setenv("GRAPHMILL_PRECISION", "bfloat16")
    graphmill(*command)
    assert precisions_compiled.count("bfloat16") == 2
    assert "should be 'float32' or 'bfloat16'" in graphmill(*command, "--precision", "half", fails=True)


def test_bench_chooses_its_device_as_the_other_commands_do(graphmill, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_DEVICE", "numpy")
    assert "compiled for numpy" in graphmill("bench", AFFINE_FILE, "--seconds", 0)
    assert "compiled for cpu" in graphmill("bench", AFFINE_FILE, "--seconds", 0, "--device", "cpu")


def test_check_runs_each_family_of_kernels(graphmill, monkeypatch):
    monkeypatch.setattr(checking, "_TIMED_RUNS", 1)
    monkeypatch.setattr(checking, "LARGE_PROBES", {"dense layers, int8": probes.LARGE_PROBES["dense layers, int8"]})
    report = graphmill("check", "--device", "cpu")
    assert [line[:26].strip() for line in report.splitlines() if line.endswith(" ok")] == [
        *probes.SMALL_PROBES,
        "dense layers, int8",
    ]
    assert f"numpy {np.__version__}" in report and report.endswith("All agree with the reference.\n")


def test_check_runs_a_model_on_made_up_or_given_inputs(graphmill):
    assert re.search(r"batch 1 .* ok\nbatch 4 .* ok\n", graphmill("check", EXAMPLES / "running_sum.json"))
    assert re.search(r"the given inputs .* ok\n", graphmill("check", AFFINE_FILE, "-i", f"x={X}"))
    assert "none is named" in graphmill("check", "-i", f"x={X}", fails=True)


@pytest.mark.parametrize(("factor", "verdict"), [(1.01, "DIFFERS"), (np.nan, "DIFFERS"), (None, "FAILED: TypeError")])
def test_check_exits_with_1_if_a_later_run_goes_wrong(monkeypatch, capfd, factor, verdict):
    evaluate, runs = gm.Program.evaluate, []

    def spoiled(program, request):
        result = evaluate(program, request)
        runs.append(program.device)
        if program.device == "cpu" and runs.count("cpu") == 3:
            result.outputs["z"] = result.outputs["z"] * factor
        return result

    monkeypatch.setattr(gm.Program, "evaluate", spoiled)
    monkeypatch.setattr(sys, "argv", ["graphmill", "check", str(AFFINE_FILE), "--device", "cpu"])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    report = capfd.readouterr().out
    assert stop.value.code == 1 and re.search(f"batch 1 .*{verdict}", report) and report.endswith("1 failed.\n")


def test_a_server_with_cupy_but_no_card_says_that_it_uses_the_cpu(tmp_path, monkeypatch, caplog):
    def no_driver():
        raise gm.DeviceError("The driver is missing.")

    monkeypatch.setattr(opening, "_survey", no_driver)
    for installed, device, warns in ((True, "auto", True), (True, "cpu", False), (False, "auto", False)):
        caplog.clear()
        monkeypatch.setattr(plane, "find_spec", {"cupy": installed}.get)
        plane.DataPlane(Settings(device=device, store=tmp_path / "store"), tmp_path).pool.close()
        assert ("Serving from the CPU. Cannot use cuda:0. The driver is missing." in caplog.text) == warns


def test_an_input_with_a_default_is_left_at_it(graphmill, monkeypatch):
    Path("m.onnx").write_bytes(WITH_DEFAULT)
    assert json.loads(graphmill("run", "m.onnx", "-i", "[[1]]"))["outputs"]["y"]["data"] == [11]
    assert json.loads(graphmill("run", "m.onnx", "-i", "[[1]]", "-i", "w=[[2]]"))["outputs"]["y"]["data"] == [3]
    printed = graphmill("inspect", "m.onnx")
    assert re.search(r"optional\n +x .*\]\n +w .* yes\n", printed) and """-d '{"inputs": {"x": [[0]]}}'""" in printed
    assert [each["optional"] for each in json.loads(graphmill("inspect", "m.onnx", "--json"))["inputs"]] == [
        False,
        True,
    ]
    fed = set()
    monkeypatch.setattr(gm.Program, "run", lambda program, inputs, outputs: fed.update(inputs))
    graphmill("bench", "m.onnx", "--seconds", 0)
    assert fed == {"x"}


def test_channels_that_the_graph_fixes_are_described_and_made_up(graphmill):
    model = parse("(float[n, c, h, w] picture) => (float[] y) { y = Conv(picture, k) }", k=normal(2, 3, 5, 5))
    Path("m.onnx").write_bytes(model.SerializeToString())
    assert "convolution" in graphmill("bench", "m.onnx", "--seconds", 0, "--steps", 2)
    printed = graphmill("inspect", "m.onnx")
    assert "[?, 3, ?, ?]" in printed and "(1, 3, 64, 64)" in printed
